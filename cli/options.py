"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from slidewise.engine.settings import DEFAULT_ENCODER, Device, FeatureType, InputKind

TILES, SPEED = "Tiles", "Speed"


def panel(name: str, text: str, *flags: str, **more: Any) -> Any:
    return Option(*flags, help=text, rich_help_panel=name, **more)


# As text: a Path would turn "" into the current folder, and one unreadable file would stop the run.
Inputs = Annotated[list[str], Argument(help="Slides, folders of slides or of patches, or manifest tables.")]
StorePath = Annotated[Path, Argument(metavar="STORE", help="The folder that `embed` wrote.")]
Encoders = Annotated[
    list[str] | None,
    Option(
        "--encoder", help="NAME or NAME@WEIGHTS. Repeat it to run several on one decode.", show_default=DEFAULT_ENCODER
    ),
]
StoredEncoder = Annotated[str | None, Option("--encoder", help="Its folder in the store, where there are several.")]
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
DeviceOption = Annotated[Device, Option("--device", help="auto takes every GPU there is.", rich_help_panel=SPEED)]
