"""The command that shows what a method trains on."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from slidewise.cli import options, training
from slidewise.cli.options import panel
from slidewise.engine.core.settings import Settings
from slidewise.engine.training.data.recipes import Gallery
from slidewise.engine.training.settings import Training, views_of


def preview(
    method: training.Method,
    inputs: options.Inputs,
    out: Annotated[Path, Option(help="The picture: a .png or .jpg file.")],
    size: Annotated[int, panel(training.VIEWS, "A view's side in pixels.")] = 224,
    recipe: training.Recipe = None,
    stain: training.Stain = Training.stain,
    rows: Annotated[int, Option(help="Tiles to show.")] = Gallery.rows,
    draws: Annotated[int, Option(help="Sets of views for each tile.")] = Gallery.draws,
    seed: options.Seed = Gallery.seed,
    mpp: options.Mpp = Settings.mpp,
    tile: options.Tile = Settings.tile,
    min_tissue: options.MinTissue = Settings.min_tissue,
    masks: options.Masks = None,
    icc: options.Icc = Settings.icc,
    slide_mpp: options.SlideMpp = None,
    kind: options.Kind = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the picture if it exists.")] = False,
) -> None:
    """Draw a grid of the augmented views that a method would train on, a row for each tile.

    Example: slidewise preview srcl slides/ --out grid.png --stain 0.05
    """
    chosen, gallery = views_of(method, size, stain, recipe), Gallery(rows, draws, seed)
    settings = Settings(mpp=mpp, tile=tile, min_tissue=min_tissue, icc=icc)
    from slidewise.cli.display import Display
    from slidewise.engine.core.text import printable
    from slidewise.engine.training.data.gallery import show_views

    with Display() as display:
        shown = show_views(
            *(inputs, out, chosen, settings, gallery),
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


COMMANDS = (preview,)
