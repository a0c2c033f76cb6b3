"""The arguments that several commands share. Options that are settings come from `settings_options`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from slidewise.engine.core.settings import DEFAULT_ENCODER, TILES, InputKind

ENCODER_HELP = (
    "The encoder, as NAME, NAME@WEIGHTS, timm:NAME, hf:OWNER/REPO or py:MODULE:FUNCTION. "
    "Repeat the option to run several on the same tiles."
)

# As text: a Path would turn "" into the current folder, and one unreadable file would stop the run.
Inputs = Annotated[
    list[str], Argument(metavar="INPUT...", help="Slides, folders of slides or of patches, or manifest tables.")
]
StorePath = Annotated[Path, Argument(metavar="STORE", help="The folder of features that `embed` wrote.")]
Encoders = Annotated[
    list[str] | None,
    Option(
        "--encoder",
        metavar="NAME",
        help=ENCODER_HELP,
        show_default=DEFAULT_ENCODER,
    ),
]
StartEncoder = Annotated[
    str,
    Option(
        "--encoder",
        metavar="NAME",
        help="The encoder to start from, as NAME or NAME@WEIGHTS. NAME@random starts from scratch.",
    ),
]
StoredEncoder = Annotated[
    str | None,
    Option("--encoder", metavar="NAME", help="The encoder whose features to use, if the store holds several."),
]
StoredEncoders = Annotated[
    list[str] | None,
    Option(
        "--encoder",
        metavar="NAME",
        help="The encoder whose features to use, by its folder in the store. Repeat the option to compare several.",
        show_default="all",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, for other programs to read.")]
Kind = Annotated[InputKind, Option("--as", help="Whether small plain images are slides or patches.")]
SlideMpp = Annotated[float | None, Option(help="Microns per pixel of slides that state no believable scale.")]
Masks = Annotated[
    Path | None, Option(help="A folder of your own tissue masks, named by slide id.", rich_help_panel=TILES)
]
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
