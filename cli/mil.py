"""The command that classifies slides from their tiles' features."""

from pathlib import Path
from typing import Annotated

from typer import Option

from slidewise.cli import options
from slidewise.cli.options import SPEED
from slidewise.cli.probe import LABELS, SPLIT, panel
from slidewise.engine.settings import Device
from slidewise.probes.mil.settings import HEATMAPS, BagKind, Mil, ModelName

TRAINING = "Training"


def mil(
    store: options.StorePath,
    labels: Annotated[list[Path], panel(LABELS, "A table of slides or patients. Repeat it to join several.")],
    out: Annotated[Path, Option(help="The folder for the report, the predictions and the saved model.")],
    model: Annotated[ModelName, Option(help="mean is the baseline without attention.")] = Mil.model,
    encoders: Annotated[
        list[str] | None, Option("--encoder", help="Its folder in the store. Repeat it.", show_default="all")
    ] = None,
    heatmaps: Annotated[int, Option(help="Slides to picture in the report; 0 shows no tissue.")] = HEATMAPS,
    label_column: Annotated[str | None, panel(LABELS, "The column of classes.", show_default="label")] = None,
    bag: Annotated[BagKind, panel(LABELS, "patient makes one bag of all of a patient's slides.")] = Mil.bag,
    folds: Annotated[int, panel(SPLIT, "Of the cross-validation, which keeps patients apart.")] = Mil.folds,
    split_files: Annotated[
        list[Path] | None, panel(SPLIT, "A split file in CLAM's form, or a folder of them. Repeat it.", "--split-file")
    ] = None,
    validation: Annotated[float, panel(SPLIT, "The share of training that decides when to stop.")] = Mil.validation,
    seed: Annotated[int, panel(SPLIT, "Of every random choice.")] = Mil.seed,
    epochs: Annotated[int, panel(TRAINING, "At most this many.")] = Mil.epochs,
    min_epochs: Annotated[int, panel(TRAINING, "Before it may stop early.")] = Mil.min_epochs,
    patience: Annotated[int, panel(TRAINING, "Epochs without a lower validation loss.")] = Mil.patience,
    learning_rate: Annotated[float | None, panel(TRAINING, "Of Adam.", show_default="the model's")] = None,
    weight_decay: Annotated[float, panel(TRAINING, "Of Adam.")] = Mil.weight_decay,
    subtyping: Annotated[
        bool | None, panel(TRAINING, "CLAM: a slide holds one class only.", show_default="with three classes or more")
    ] = Mil.subtyping,
    standardise: Annotated[bool, panel(TRAINING, "Each feature, on the training bags.")] = Mil.standardise,
    device: Annotated[Device, panel(SPEED, "auto takes a GPU if there is one.")] = "auto",
) -> None:
    """Learn to classify slides from one label each, cross-validate it, and show where the model looks.

    Example: slidewise mil store/ --labels labels.csv --out run/
    """
    from slidewise.cli.display import err, print_table, printable
    from slidewise.probes.mil import classify_slides
    from slidewise.probes.report import summary

    training = (epochs, min_epochs, patience, learning_rate, weight_decay, subtyping, standardise)
    done = classify_slides(
        *(store, labels, out, Mil(model, bag, folds, validation, *training, seed)),
        encoders=encoders,
        label_column=label_column,
        split_files=split_files or (),
        heatmaps=heatmaps,
        device=device,
        note=lambda text: err.print(printable(text)),
    )
    headers, lines = summary.headline(done.result)
    print_table(headers, ([*names, *map(summary.score_text, cells)] for names, cells in lines.items()))
    for text in done.result.warnings:
        err.print(printable(text), style="yellow")
    print(printable(f"Open {done.report}"))


COMMANDS = (mil,)
