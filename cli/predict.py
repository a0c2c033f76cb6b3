"""The command that applies a saved model."""

from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from slidewise.cli import options
from slidewise.cli.options import SPEED, TILES
from slidewise.engine.settings import Runtime
from slidewise.probes.predict.settings import Reading

SHOWN_FAILURES = 5  # the table has them all


def predict(
    run: Annotated[Path, Argument(help="The --out of `probe linear`, `mil` or `finetune`, or one model's file.")],
    inputs: Annotated[list[str], Argument(help="Slides, folders of slides or patches, manifests, or one store.")],
    out: Annotated[Path, Option(help="The folder for the tables, overlays and GeoJSON.")],
    encoder: Annotated[str | None, Option(help="Whose model, where the run has several.")] = None,
    weights: Annotated[str | None, Option(metavar="FILE", help="The encoder's weights, if they have moved.")] = None,
    mpp: Annotated[
        float | None, Option(help="Microns per pixel of the images that the model learnt from.", rich_help_panel=TILES)
    ] = None,
    tile: Annotated[int | None, Option(help="The side of those images, in pixels.", rich_help_panel=TILES)] = None,
    masks: options.Masks = None,
    slide_mpp: options.SlideMpp = None,
    kind: options.Kind = "auto",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Redo slides whose file, mask or scale has changed.")
    ] = False,
    device: options.DeviceOption = Runtime.device,
    batch: Annotated[int | None, Option(help="Tiles a batch.", show_default="by device", rich_help_panel=SPEED)] = None,
    threads: Annotated[int | None, Option(help="Cores to use.", show_default="all", rich_help_panel=SPEED)] = None,
) -> None:
    """Apply a saved model to new slides or images. Run it again to resume.

    Example: slidewise predict run/ new_slides/ --out predictions/
    """
    from slidewise.cli.display import Display, err, printable
    from slidewise.probes.predict import predict as apply

    reading = Reading(slide_mpp, kind, masks, mpp, tile, weights, overwrite)
    with Display() as display:
        found = apply(
            run, inputs, out, reading, Runtime(device, batch=batch, threads=threads), encoder=encoder, observer=display
        )
    for text in found.warnings:
        err.print(printable(text), style="yellow")
    for name, reason in islice(found.failed.items(), SHOWN_FAILURES):
        err.print(printable(f"Not done: {name}: {reason}"), style="red")
    failed = f", {len(found.failed):,} not done" * bool(found.failed)
    print(printable(f"{found.done:,} done{failed}: {found.table}"))
    raise Exit(bool(found.failed))


COMMANDS = (predict,)
