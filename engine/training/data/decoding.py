"""What the child process of a `TileReader` runs: all the decoding on the CPU. It does not import torch."""

from pathlib import Path

import numpy as np

from slidewise.engine.core.errors import BrokenChunkError, SlideError
from slidewise.engine.pipeline.batches import Batch, cut, slide_batches
from slidewise.engine.slides.images import read_patch, to_srgb
from slidewise.engine.slides.stored import CodedLevel
from slidewise.engine.tissue.grid import Grid
from slidewise.engine.training.data.slide_cache import SlideCache, SlideLevel

_slides = SlideCache()


def read_tiles(slide: SlideLevel, grid: Grid) -> list[np.ndarray | str]:
    """Each tile of `grid` as (H, W, 3) uint8, or why it cannot be read. A stored tile is decoded only once."""
    chunks: dict[int, np.ndarray] = {}
    broken: dict[int, str] = {}
    with _slides.borrow(slide) as opened:
        assert opened.level is not None
        (batch,) = slide_batches(opened.level, grid, len(grid))
        for index in batch.fresh:
            try:
                chunks[index] = to_srgb(opened.level.read(index), opened.profile)
            except BrokenChunkError as error:
                broken[index] = str(error)
    return [fault or cut(batch, row, chunks) for row, fault in enumerate(faults_in(batch, broken))]


def faults_in(batch: Batch, broken: dict[int, str]) -> list[str | None]:
    """For each tile, why the first broken chunk under it is broken."""
    under_each = batch.chunks.reshape(len(batch), -1).tolist()
    return [next((broken[index] for index in under if index in broken), None) for under in under_each]


def read_chunk(slide: SlideLevel, index: int) -> np.ndarray:
    """One stored tile, by the strict decoder that a GPU's is held against."""
    with _slides.borrow(slide) as opened:
        assert opened.level is not None
        return opened.level.read(index)


def gpu_obstacle(slide: SlideLevel) -> str | None:
    """Why no GPU library can decode this slide, if none can."""
    with _slides.borrow(slide) as opened:
        if opened.profile is not None:
            return "its colours are converted through its ICC profile"
        return None if isinstance(opened.level, CodedLevel) else "its tiles are not stored as JPEG or JPEG 2000"


def read_patches(paths: list[Path], icc: bool) -> list[np.ndarray | str]:
    """Each as (H, W, 3) uint8, or why it cannot be read."""
    patches: list[np.ndarray | str] = []
    for path in paths:
        try:
            patches.append(read_patch(path, icc))
        except SlideError as error:
            patches.append(str(error))
    return patches
