"""The command that trains an encoder."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from slidewise import engine
from slidewise.cli import options
from slidewise.cli.settings_options import Offer, expand_settings
from slidewise.engine.core.settings import DEFAULT_ENCODER, TILES, Settings
from slidewise.engine.training.defaults import PUBLISHED
from slidewise.engine.training.settings import Hardware, MethodName, Training

Method = Annotated[MethodName, Argument(metavar="METHOD", help=f"The method: {', '.join(PUBLISHED)}.")]
TilesFrom = Annotated[
    Path | None,
    Option(
        metavar="STORE",
        help="A store of these slides. Train on the tiles that `embed` cut for it, without a new search for tissue.",
        rich_help_panel=TILES,
    ),
]
MaxTiles = Annotated[
    int | None,
    Option(help="Train on a random sample of so many tiles of each slide.", show_default="all", rich_help_panel=TILES),
]


@expand_settings
def train(
    method: Method,
    inputs: options.Inputs,
    out: Annotated[Path, Option(help="The run's folder: a new one, or one whose run is to be resumed.")],
    training: Annotated[Training, Offer(without=("method",))],
    tiles: Annotated[Settings, Offer(without=("dtype", "precision"))],
    hardware: Hardware,
    encoder: options.StartEncoder = DEFAULT_ENCODER,
    masks: options.Masks = None,
    tiles_from: TilesFrom = None,
    max_tiles: MaxTiles = None,
    slide_mpp: options.SlideMpp = None,
    kind: options.Kind = "auto",
) -> None:
    """Train an encoder without labels, straight from slides or patches. Run it again to resume.

    Example: slidewise train srcl slides/ --encoder resnet18 --out run/
    """
    from slidewise.cli.display import Display, print_run

    with Display() as display:
        run = engine.train(
            inputs,
            out,
            encoder,
            training,
            tiles,
            hardware,
            slide_mpp=slide_mpp,
            kind=kind,
            masks=masks,
            tiles_from=tiles_from,
            max_tiles=max_tiles,
            observer=display,
        )
    # torchrun ends every process as soon as one exits with an error, so only the first reports one.
    if os.environ.get("RANK", "0") == "0":
        print_run(run)
        raise Exit(bool(run.failed or run.collapsed))
