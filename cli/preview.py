"""The command that shows what a method trains on."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from slidewise.cli import options
from slidewise.cli.settings_options import Offer, expand_settings
from slidewise.cli.training import Method
from slidewise.engine.core.settings import Settings
from slidewise.engine.training.data.recipes import Gallery
from slidewise.engine.training.settings import VIEWS, Training


@expand_settings
def preview(
    method: Method,
    inputs: options.Inputs,
    out: Annotated[Path, Option(help="The picture to write: a .png or .jpg file.")],
    gallery: Gallery,
    training: Annotated[Training, Offer(only=("defaults", "recipe", "stain"))],
    settings: Annotated[Settings, Offer(only=("mpp", "tile", "min_tissue", "icc"))],
    size: Annotated[int, Option(help="Side of a view, in pixels.", rich_help_panel=VIEWS)] = 224,
    masks: options.Masks = None,
    slide_mpp: options.SlideMpp = None,
    kind: options.Kind = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the picture if it exists.")] = False,
) -> None:
    """Draw a grid of the augmented views that a method would train on, a row for each tile.

    Example: slidewise preview srcl slides/ --out grid.png --stain 0.05
    """
    if training.defaults == "auto":  # there is no encoder to decide it, and most runs start from a trained one
        training = replace(training, defaults="adapting")
    views = training.views(size)
    from slidewise.cli.display import Display
    from slidewise.engine.core.text import printable
    from slidewise.engine.training.data.gallery import show_views

    with Display() as display:
        shown = show_views(
            inputs,
            out,
            views,
            settings,
            gallery,
            slide_mpp=slide_mpp,
            kind=kind,
            masks=masks,
            overwrite=overwrite,
            observer=display,
        )
    for row, name in enumerate(shown.tiles, start=1):
        print(printable(f"Row {row}: {name}"))
    print(printable(f"Open {shown.path}"))
    raise Exit(bool(shown.failed))
