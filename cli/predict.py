"""The command that applies a saved model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from slidewise.cli import options
from slidewise.cli.options import TILES
from slidewise.engine.core.settings import Runtime
from slidewise.probes.predict.settings import Reading


def predict(
    run: Annotated[
        Path, Argument(metavar="RUN", help="The --out of `probe linear`, `mil` or `finetune`, or one model's file.")
    ],
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Slides, folders of slides or patches, manifests, or one store.")
    ],
    out: Annotated[Path, Option(help="The folder for the tables, overlays and GeoJSON.")],
    encoder: Annotated[str | None, Option(metavar="NAME", help="Whose model, where the run has several.")] = None,
    weights: Annotated[str | None, Option(metavar="FILE", help="The encoder's weights, if they have moved.")] = None,
    mpp: Annotated[
        float | None, Option(help="Microns per pixel of the images that the model learnt from.", rich_help_panel=TILES)
    ] = None,
    tile: Annotated[int | None, Option(help="The side of those images, in pixels.", rich_help_panel=TILES)] = None,
    masks: options.Masks = None,
    slide_mpp: options.SlideMpp = None,
    kind: options.Kind = "auto",
    overwrite: options.Overwrite = False,
    device: options.EveryDevice = Runtime.device,
    batch: options.Batch = None,
    threads: options.Threads = None,
) -> None:
    """Apply a saved model to new slides or images. Run it again to resume.

    Example: slidewise predict run/ new_slides/ --out predictions/
    """
    from slidewise.cli.display import Display, warn
    from slidewise.engine.core.text import printable
    from slidewise.probes.predict import predict as apply

    reading = Reading(slide_mpp, kind, masks, mpp, tile, weights, overwrite)
    with Display() as display:
        found = apply(
            run,
            inputs,
            out,
            reading,
            Runtime(device=device, batch=batch, threads=threads),
            encoder=encoder,
            observer=display,
        )
    warn(*found.warnings)
    failed = f", {len(found.failed):,} not done" * bool(found.failed)
    print(printable(f"{found.done:,} done{failed}: {found.table}"))
    raise Exit(bool(found.failed))


COMMANDS = (predict,)
