"""The commands that train a whole encoder for a task: finetune classify, detect and segment."""

import inspect
from dataclasses import fields
from typing import Annotated, Any

from typer import Argument, Option, Typer

from slidewise.cli import options
from slidewise.cli.options import LABELS, SPLIT, TRAINING, panel
from slidewise.engine.core.settings import DEFAULT_ENCODER
from slidewise.probes.dense.settings import BoxForm, Classify, Detect, Segment, Tuning

SCALE, SCORING = "Scale", "Scoring"
Texts = list[str] | None

# The option for each field of the settings, whose defaults they take.
OPTIONS: dict[str, Any] = {
    "labels": Annotated[Texts, panel(LABELS, "A table of images: patient_id, split, mpp or label.", metavar="TABLE")],
    "label_column": options.LabelColumn,
    "annotations": Annotated[str | None, panel(LABELS, "A COCO file that is not in DATA.", metavar="FILE")],
    "boxes": Annotated[BoxForm, panel(LABELS, "corners: x1, y1, x2, y2, as MIDOG's. coco: x, y, width, height.")],
    "categories": Annotated[
        Texts,
        panel(
            LABELS, "A category to detect. Repeat it.", "--category", metavar="NAME", show_default="all but look-alikes"
        ),
    ],
    "keep_empty": Annotated[bool, panel(LABELS, "Use images without any box, as having no object.", "--keep-empty")],
    "foreground": Annotated[
        Texts,
        panel(
            LABELS,
            "A value in the masks, or a colour as #rrggbb. Repeat it.",
            metavar="VALUE",
            show_default="all but zero",
        ),
    ],
    "slide_mpp": Annotated[float | None, panel(SCALE, "Microns per pixel of images that state no believable scale.")],
    "mpp": Annotated[float | None, panel(SCALE, "Microns per pixel for the model.", show_default="the images'")],
    "test": Annotated[Texts, panel(SPLIT, "The test images, as in 'case1*'. Repeat it.", metavar="PATTERN")],
    "val": Annotated[Texts, panel(SPLIT, "The validation images, likewise.", metavar="PATTERN")],
    "split_file": Annotated[str | None, panel(SPLIT, "A split file in CLAM's form.", metavar="FILE")],
    "group": Annotated[str | None, panel(SPLIT, "Finds the patient in a name, as in '(case\\d+)'.", metavar="REGEX")],
    "held_out": Annotated[float, panel(SPLIT, "The share drawn for test or val, where nothing supplies it.")],
    "steps": Annotated[int, panel(TRAINING, "Batches to learn from.")],
    "batch": Annotated[int, panel(TRAINING, "Crops or patches a step.")],
    "crop": Annotated[int, panel(TRAINING, "A crop's side, in pixels at --mpp: a multiple of 32.")],
    "lr": Annotated[float, panel(TRAINING, "The peak learning rate of the new layers.")],
    "encoder_lr": Annotated[float, panel(TRAINING, "That of the encoder.")],
    "weight_decay": Annotated[float, panel(TRAINING, "Of the optimiser.")],
    "validations": Annotated[int, panel(TRAINING, "How often to score the val images. The best weights are kept.")],
    "seed": options.Seed,
    "radius_um": Annotated[float, panel(SCORING, "How near a detection's centre must be to the true one.")],
    "radius_px": Annotated[float | None, panel(SCORING, "The same in the images' own pixels, in its place.")],
    "examples": Annotated[int, Option(help="Test images to picture; 0 shows no tissue.")],
    "device": options.OneDevice,
}

EXAMPLE = "Example: slidewise finetune {} --encoder resnet18 --out run/"

app = Typer(
    name="finetune",
    no_args_is_help=True,
    help=f"Train a whole encoder to classify, detect or segment.\n\n{EXAMPLE.format('classify patches/')}",
)


def run(
    settings: Tuning,
    data: Annotated[str, Argument(metavar="DATA", help="The folder of labelled images.")],
    out: Annotated[str, Option(metavar="<path>", help="The folder for the model and its report.")],
    encoder: options.StartEncoder = DEFAULT_ENCODER,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another run in --out.")] = False,
) -> None:
    from slidewise.cli.display import note, print_scores
    from slidewise.engine.core.text import printable
    from slidewise.probes.dense.finetuning import finetune

    result = finetune(settings.name, data, encoder, out, settings, overwrite=overwrite, note=note)
    print_scores(*result.grid())
    print(printable(f"Open {result.report}"))


def command(kind: type[Tuning], summary: str, example: str) -> None:
    """Register `run` with an option for each setting."""
    defaults = {field.name: None if field.default == () else field.default for field in fields(kind)}

    def invoke(**given: Any) -> None:
        run(kind(**{name: given.pop(name) for name in defaults}), **given)

    own = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=option)
        for name, option in OPTIONS.items()
        if name in defaults
    ]
    parameters = [*list(inspect.signature(run).parameters.values())[1:], *own]
    example = EXAMPLE.format(f"{kind.name} {example}")
    app.command(kind.name, help=f"{summary} Run it again to resume.\n\n{example}")(options.taking(parameters, invoke))


command(Classify, "A patch classifier, from a folder for each class.", "patches/")
command(Detect, "Faster R-CNN, from COCO or MIDOG JSON, or from images/ and masks/.", "midog/")
command(Segment, "A U-Net, from images/ and masks/.", "glands/ --slide-mpp 0.62")

COMMANDS = (app,)
