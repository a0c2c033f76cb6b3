"""The commands that train a whole encoder for a task: finetune classify, detect and segment."""

from typing import Annotated

from typer import Argument, Option, Typer

from slidewise.cli import options
from slidewise.cli.settings_options import expand_settings
from slidewise.engine.core.settings import DEFAULT_ENCODER
from slidewise.probes.dense.settings import Classify, Detect, Segment, Tuning

EXAMPLE = "Example: slidewise finetune {} --encoder resnet18 --out run/"

app = Typer(
    name="finetune",
    no_args_is_help=True,
    help=f"Train a whole encoder to classify, detect or segment.\n\n{EXAMPLE.format('classify patches/')}",
)


def add_command(kind: type[Tuning], summary: str, example: str) -> None:
    """Register the command of one task, with an option for each of its settings."""

    def run(
        data: Annotated[str, Argument(metavar="DATA", help="The folder of labelled images.")],
        out: Annotated[str, Option(metavar="<path>", help="The folder for the model and its report.")],
        settings: Tuning,
        encoder: options.StartEncoder = DEFAULT_ENCODER,
        overwrite: Annotated[bool, Option("--overwrite", help="Replace another fine-tuning run in --out.")] = False,
    ) -> None:
        from slidewise.cli.display import Display, print_scores
        from slidewise.engine.core.text import printable
        from slidewise.probes.dense.finetuning import finetune

        with Display() as display:
            result = finetune(settings.name, data, encoder, out, settings, overwrite=overwrite, observer=display)
        print_scores(*result.grid())
        print(printable(f"Open {result.report}"))

    run.__annotations__["settings"] = kind
    help_text = f"{summary} Run it again to resume.\n\n{EXAMPLE.format(f'{kind.name} {example}')}"
    app.command(kind.name, help=help_text)(expand_settings(run))


add_command(Classify, "Train a patch classifier, from a folder of patches for each class.", "patches/")
add_command(Detect, "Train a Faster R-CNN, from COCO or MIDOG JSON, or from images/ and masks/.", "midog/")
add_command(Segment, "Train a U-Net, from images/ and masks/.", "glands/ --slide-mpp 0.62")
