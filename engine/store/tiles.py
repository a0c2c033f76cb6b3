"""Read single tiles from their slides, with the pixels that `embed` gives an encoder."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from slidewise.engine.core.cache import Cache
from slidewise.engine.core.errors import BrokenChunkError, SlideError, SlidewiseError
from slidewise.engine.core.settings import Settings
from slidewise.engine.core.validation import check_range
from slidewise.engine.inputs.source import Source
from slidewise.engine.slides.base import Slide
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.images import ArrayLevel, read_patch, to_srgb
from slidewise.engine.store.features import SlideFeatures, tile_level0
from slidewise.engine.store.records import Record
from slidewise.engine.store.sources import checked_source
from slidewise.engine.tissue.overview import read_overview
from slidewise.engine.tissue.scale import choose_level, resolve_scale
from slidewise.engine.tissue.tiling import Tiling, tile_slide

CHUNK_CACHE_BYTES = 128 << 20  # room for the decoded chunks under a row or two of tiles
MAX_OPEN_SLIDES = 64
MAX_PICTURE_SIDE_PX = 4096

Opener = Callable[..., Slide]  # `open_slide`, or `SlideReader.open` to decode in a child process


@dataclass(frozen=True)
class SlideTiles:
    """Where a slide's tiles are, and how they are read. It holds nothing open, so it can go to another process."""

    source: Source
    coords: np.ndarray  # (N, 2) int64, in level-0 pixels
    tile_level0: tuple[float, float]
    level: int  # the one to read
    size: int  # a tile's own side, in pixels at its own scale
    icc: bool  # whether the colours go through the slide's profile

    @classmethod
    def of_stored(cls, file: SlideFeatures, record: Record | None) -> Self:
        """The tiles of a feature file. It is an error if its slide is unknown, out of reach or changed."""
        coords = file.placed_coords()
        try:
            source = checked_source(record or Record(file.id, ""), file.provenance["fingerprint"])
        except SlideError as error:
            raise SlideError(f"The tiles of {file.id} cannot be read. {error}") from error
        attrs = file.attrs
        icc = bool(file.provenance["settings"].get("icc"))
        return cls(source, coords, tile_level0(attrs), int(attrs["level"]), int(attrs["patch_size"]), icc)

    def open(self, opener: Opener = open_slide) -> Slide:
        """Open the slide."""
        try:
            return opener(*self.source.files)
        except SlideError as error:
            raise SlideError(f"{self.source.path} cannot be opened: {error}.") from error

    def read(self, slide: Slide, row: int, chunks: Cache[np.ndarray]) -> np.ndarray:
        """(H, W, 3) uint8: one tile as its level stores it. `chunks` spares neighbours a second decode."""
        level = slide.levels[self.level]
        by_x, by_y = level.downsample
        x, y = self.coords[row].tolist()
        width, height = self.tile_level0
        profile = slide.icc_profile if self.icc else None

        def decode(index: int) -> np.ndarray:
            return to_srgb(level.read(index), profile)

        def read_chunk(index: int) -> np.ndarray:
            return chunks.get((self.source.id, index), partial(decode, index))

        box = (round(x / by_x), round(y / by_y), max(1, round(width / by_x)), max(1, round(height / by_y)))
        try:
            return level.read_box(*box, read_chunk)
        except BrokenChunkError as error:
            raise SlideError(f"The tile of {self.source.id} at {x}, {y} is damaged: {error}.") from error
        except SlideError as error:
            raise SlideError(f"The tile of {self.source.id} at {x}, {y} cannot be read: {error}.") from error


class TileReader:
    """One process's open slides and decoded chunks."""

    def __init__(self, opener: Opener = open_slide) -> None:
        self._opener = opener
        self._slides = Cache[Slide](MAX_OPEN_SLIDES, _share_of_cache)
        self._chunks = Cache[np.ndarray](CHUNK_CACHE_BYTES, lambda chunk: chunk.nbytes)

    def read(self, tiles: SlideTiles, row: int) -> np.ndarray:
        """(H, W, 3) uint8: one tile as its level stores it."""

        def open_until_dropped() -> Slide:
            slide = tiles.open(self._opener)
            weakref.finalize(slide, slide.open_files.close)
            return slide

        return tiles.read(self._slides.get(tiles.source.id, open_until_dropped), row, self._chunks)


def _share_of_cache(slide: Slide) -> float:
    """A plain image is decoded as a whole, so only a few may be open."""
    return MAX_OPEN_SLIDES / 4 if isinstance(slide.levels[0], ArrayLevel) else 1


def cut_slide(
    source: Source,
    settings: Settings,
    slide_mpp: float | None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Tiling:
    """Open a slide and choose its tiles as `embed` does. `on_progress` is called as long as the reading goes on."""

    def each_block(function: Callable, blocks: Iterable) -> None:
        for block in blocks:
            function(block)
            on_progress(0, 0)

    with open_slide(*source.files) as slide:
        scale = resolve_scale(slide.scale, source.mpp, slide_mpp)
        level = choose_level(slide, scale, settings.mpp)
        overview = read_overview(slide, scale, level, each_block)
        if overview.unreadable.all():
            raise SlideError("it is damaged: none of its stored tiles can be read")
        return tile_slide(slide, scale, overview, settings, source.mask, level)


def find_tiles(source: Source, settings: Settings, slide_mpp: float | None) -> tuple[SlideTiles, list[str]]:
    """The tiles that `embed` would cut from a slide, and its warnings. It is an error if there are none."""
    tiling = cut_slide(source, settings, slide_mpp)
    if tiling.why_empty:
        raise SlideError(tiling.why_empty)
    grid = tiling.grid
    tiles = SlideTiles(source, grid.coords, grid.tile_level0, grid.level, settings.tile, settings.icc)
    return tiles, list(tiling.doubts)


def stored_pictures(
    file: SlideFeatures,
    record: Record | None,
    rows: Iterable[int],
    size: int | None = None,
    opener: Opener = open_slide,
) -> Iterator[Image.Image]:
    """The pictures of some tiles or patches of one feature file.

    Args:
        file: The features.
        record: Their record, which says where the source is.
        rows: The rows of the features.
        size: The pictures' side in pixels. By default a tile has its own size, and a patch is not resized.
        opener: Opens the slide.
    """
    check_range("size", size, 1, MAX_PICTURE_SIDE_PX)

    def pictures(read: Callable[[int], np.ndarray], side: int | None) -> Iterator[Image.Image]:
        for row in rows:
            if not 0 <= row < len(file):
                raise SlidewiseError(f"{file.id} has the rows 0 to {len(file) - 1}, and no row {row}.")
            picture = Image.fromarray(read(row))
            yield picture.resize((side, side), Image.Resampling.BICUBIC) if side else picture

    if file.holds_patches:
        yield from pictures(partial(_read_stored_patch, file, record, file.paths or []), size)
        return
    tiles = SlideTiles.of_stored(file, record)
    yield from pictures(partial(TileReader(opener).read, tiles), size or tiles.size)


def _read_stored_patch(file: SlideFeatures, record: Record | None, paths: list[str], row: int) -> np.ndarray:
    if record is None:
        raise SlideError(f"The store does not say where the patches of {file.id} are.")
    path = Path(record.source, paths[row])
    try:
        return read_patch(path, bool(file.provenance["settings"].get("icc")))
    except BrokenChunkError as error:
        raise SlideError(f"{path} cannot be read: {error}.") from error
