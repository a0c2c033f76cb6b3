"""The command that classifies slides from their tiles' features."""

from pathlib import Path
from typing import Annotated, get_args

from typer import Option

from slidewise.cli import options
from slidewise.cli.options import LABELS, SPLIT, TRAINING, panel
from slidewise.probes.mil.settings import HEATMAPS, BagKind, Mil, ModelName


def mil(
    store: options.StorePath,
    labels: Annotated[
        list[Path], panel(LABELS, "A table of slides or patients. Repeat it to join several.", metavar="TABLE")
    ],
    out: Annotated[Path, Option(help="The folder for the report, the predictions and the saved model.")],
    model: Annotated[ModelName, Option(metavar="NAME", help=f"{', '.join(get_args(ModelName))}.")] = Mil.model,
    encoders: options.StoredEncoders = None,
    examples: Annotated[int, Option(help="Slides to picture with their attention; 0 shows no tissue.")] = HEATMAPS,
    label_column: options.LabelColumn = None,
    bag: Annotated[BagKind, panel(LABELS, "patient makes one bag of all of a patient's slides.")] = Mil.bag,
    folds: Annotated[int, panel(SPLIT, "Of the cross-validation, which keeps patients apart.")] = Mil.folds,
    split_files: Annotated[
        list[Path] | None,
        panel(SPLIT, "A split file in CLAM's form, or a folder of them. Repeat it.", "--split-file", metavar="FILE"),
    ] = None,
    held_out: Annotated[float, panel(SPLIT, "The share drawn for val, which decides when to stop.")] = Mil.held_out,
    seed: options.Seed = Mil.seed,
    epochs: Annotated[int, panel(TRAINING, "At most this many.")] = Mil.epochs,
    min_epochs: Annotated[int, panel(TRAINING, "Before it may stop early.")] = Mil.min_epochs,
    patience: Annotated[int, panel(TRAINING, "Epochs without a lower validation loss.")] = Mil.patience,
    lr: Annotated[float | None, panel(TRAINING, "The learning rate.", show_default="the model's")] = None,
    weight_decay: Annotated[float, panel(TRAINING, "Of the optimiser.")] = Mil.weight_decay,
    subtyping: Annotated[
        bool | None, panel(TRAINING, "CLAM: a slide holds one class only.", show_default="with three classes or more")
    ] = Mil.subtyping,
    standardise: Annotated[bool, panel(TRAINING, "Each feature, on the training bags.")] = Mil.standardise,
    device: options.OneDevice = "auto",
) -> None:
    """Learn to classify slides from one label each, cross-validate it, and show where the model looks.

    Example: slidewise mil store/ --labels labels.csv --out run/
    """
    from slidewise.cli.display import note, print_scores, warn
    from slidewise.engine.core.text import printable
    from slidewise.probes.mil import classify_slides
    from slidewise.probes.report import summary

    training = (epochs, min_epochs, patience, lr, weight_decay, subtyping, standardise)
    done = classify_slides(
        *(store, labels, out, Mil(model, bag, folds, held_out, *training, seed)),
        encoders=encoders,
        label_column=label_column,
        split_files=split_files or (),
        examples=examples,
        device=device,
        note=note,
    )
    print_scores(*summary.headline(done.result))
    warn(*done.result.warnings)
    print(printable(f"Open {done.report}"))


COMMANDS = (mil,)
