"""A picture of the views that a method would train on: a row for each tile."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont

from slidewise.engine.core.atomic import atomic_file
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Notice, Observer
from slidewise.engine.core.settings import InputKind, Settings
from slidewise.engine.core.validation import check_range
from slidewise.engine.inputs.collect import Inputs
from slidewise.engine.training.data.corpus import open_corpus
from slidewise.engine.training.data.feed import Feed
from slidewise.engine.training.data.recipes import Gallery, View, plain

GAP_PX = 6
HEADING_PX = 22
FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
MAX_PICTURE_PX = 100_000_000


@dataclass(frozen=True)
class Preview:
    """The picture that `show_views` drew."""

    path: Path
    tiles: list[str]  # the name of each row's
    failed: dict[str, str]  # slides that were left out and tiles that could not be read, with the reason


def show_views(
    inputs: Inputs,
    out: str | Path,
    views: Sequence[View],
    settings: Settings | None = None,
    gallery: Gallery = Gallery(),
    *,
    slide_mpp: float | None = None,
    kind: InputKind = "auto",
    masks: str | Path | None = None,
    overwrite: bool = False,
    observer: Observer | None = None,
) -> Preview:
    """Each row has a random tile, then its views at their true sizes, drawn `gallery.draws` times.

    Of many slides, only as many are opened as there are rows.
    """
    observer = observer or Observer()
    path = user_path(out)
    whole = plain(max(view.size for view in views))
    if path.suffix.lower() not in FORMATS:
        raise SlidewiseError(f"--out must name a .png or .jpg file, not {out}.")
    if os.path.lexists(path) and not overwrite:
        raise SlidewiseError(f"{out} exists already; --overwrite replaces it.")
    numbered = [(f"view {number}", view) for number, view in enumerate(views, start=1) if view != whole]
    columns = [("tile", whole), *(numbered * gallery.draws)]
    width = GAP_PX + sum(view.size + GAP_PX for _, view in columns)
    check_range("The picture's number of pixels", width * gallery.rows * whole.size, 1, MAX_PICTURE_PX)

    corpus = open_corpus(
        inputs,
        settings,
        slide_mpp=slide_mpp,
        kind=kind,
        masks=masks,
        max_sources=gallery.rows,
        seed=gallery.seed,
        observer=observer,
    )
    rows = min(gallery.rows, len(corpus))
    cpu = torch.device("cpu")
    every = [view for _, view in columns]
    with Feed(corpus, every, mean=[0] * 3, std=[1 / 255] * 3, batch=rows, seed=gallery.seed, device=cpu) as feed:
        batch = next(feed.batches(0))
    unreadable = feed.damaged | feed.failed
    for name, reason in unreadable.items():
        observer.warn(Notice("unreadable-tiles", f"{name} cannot be read, and another tile is shown: {reason}"))

    picture = Image.new("RGB", (width, HEADING_PX + rows * (whole.size + GAP_PX)), "white")
    pen = ImageDraw.Draw(picture)
    font = ImageFont.load_default(min(14, min(view.size for view in every) // 4))
    left = GAP_PX
    for (heading, view), images in zip(columns, batch.views, strict=True):
        pen.text((left + view.size // 2, HEADING_PX // 2), heading, "black", font, anchor="mm")
        for row, pixels in enumerate(images.round().clamp(0, 255).byte().permute(0, 2, 3, 1).numpy()):
            top = HEADING_PX + row * (whole.size + GAP_PX) + (whole.size - view.size) // 2
            picture.paste(Image.fromarray(pixels), (left, top))
        left += view.size + GAP_PX
    with atomic_file(path) as file:
        picture.save(file, FORMATS[path.suffix.lower()], quality=92)
    return Preview(path, [corpus.name(tile) for tile in batch.ids.tolist()], corpus.failed | unreadable)
