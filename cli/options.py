"""The arguments that several commands share."""

from collections.abc import Callable, Sequence
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from slidewise.engine.core.settings import (
    DEFAULT_ENCODER,
    LABELS,
    SPEED,
    SPLIT,
    TILES,
    TRAINING,
    Device,
    FeatureType,
    InputKind,
)

__all__ = ["LABELS", "SPEED", "SPLIT", "TILES", "TRAINING"]


def panel(name: str, text: str, *flags: str, **more: Any) -> Any:
    return Option(*flags, help=text, rich_help_panel=name, **more)


def taking(parameters: Sequence[Parameter], command: Callable[..., None]) -> Callable[..., None]:
    """Give these options to a command of `**given`. Typer reads options from a signature, so one is assembled."""
    command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {}
    return command


# As text: a Path would turn "" into the current folder, and one unreadable file would stop the run.
Inputs = Annotated[
    list[str], Argument(metavar="INPUT...", help="Slides, folders of slides or of patches, or manifest tables.")
]
StorePath = Annotated[Path, Argument(metavar="STORE", help="The folder that `embed` wrote.")]
Encoders = Annotated[
    list[str] | None,
    Option(
        "--encoder",
        metavar="NAME",
        help="NAME or NAME@WEIGHTS. Repeat it to run several on one decode.",
        show_default=DEFAULT_ENCODER,
    ),
]
StartEncoder = Annotated[
    str, Option("--encoder", metavar="NAME", help="NAME or NAME@WEIGHTS to start from; NAME@random is from scratch.")
]
StoredEncoder = Annotated[
    str | None, Option("--encoder", metavar="NAME", help="Its folder in the store, where there are several.")
]
StoredEncoders = Annotated[
    list[str] | None,
    Option("--encoder", metavar="NAME", help="Its folder in the store. Repeat it to compare.", show_default="all"),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Kind = Annotated[InputKind, Option("--as", help="Whether small plain images are slides or patches.")]
SlideMpp = Annotated[float | None, Option(help="Microns per pixel of slides that state no believable scale.")]
Mpp = Annotated[float, Option(help="Microns per pixel of the tiles.", rich_help_panel=TILES)]
Tile = Annotated[int, Option(help="A tile's side, in pixels at --mpp.", rich_help_panel=TILES)]
Overlap = Annotated[int, Option(help="Pixels that neighbouring tiles share.", rich_help_panel=TILES)]
MinTissue = Annotated[float, Option(help="The share of a tile that must be tissue.", rich_help_panel=TILES)]
Masks = Annotated[
    Path | None, Option(help="A folder of your own tissue masks, named by slide id.", rich_help_panel=TILES)
]
Icc = Annotated[bool, Option("--icc", help="Convert to sRGB by each file's profile.", rich_help_panel=TILES)]
Dtype = Annotated[FeatureType, Option(help="How features are stored.")]
Regions = Annotated[
    Path | None,
    Option(
        metavar="DIR",
        help="A folder of annotations, named by slide id. Only the tissue inside their regions is used.",
        rich_help_panel=TILES,
    ),
]
RegionClasses = Annotated[
    list[str] | None,
    Option(
        "--region-class",
        metavar="NAME",
        help="Use only the regions of this class in --regions. Repeat it for several classes.",
        show_default="all",
        rich_help_panel=TILES,
    ),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Redo slides whose file, mask or scale has changed.")]
Seed = Annotated[int, Option(help="Of every random choice.")]
EveryDevice = Annotated[Device, panel(SPEED, "auto takes every GPU there is.", "--device")]
OneDevice = Annotated[Device, panel(SPEED, "auto takes a GPU if there is one.", "--device")]
Batch = Annotated[int | None, panel(SPEED, "Tiles a batch.", show_default="by device")]
Threads = Annotated[int | None, panel(SPEED, "Cores to use.", show_default="all")]
