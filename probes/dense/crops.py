"""The pixels that training sees: images at one scale, kept in memory while they fit, turned and tinted at random."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.text import some
from slidewise.engine.slides.base import WHITE, Slide
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.tissue.scale import choose_level, is_believable, resolve_scale
from slidewise.probes.dense.canvas import Canvas, working_size
from slidewise.probes.dense.examples import Example, Found
from slidewise.probes.dense.settings import CropTuning

MEMORY_BYTES = 2_000_000_000  # of decoded images; the others are read again for each crop
DENSITY_JITTER, TINT_JITTER, GREY_JITTER = 0.3, 0.12, 0.3
HOW_TO_GIVE = "Give it with --slide-mpp, or in the mpp column of a table for --labels."


@contextmanager
def opened(example: Example) -> Iterator[Slide]:
    """A model that had skipped an image would not be the one asked for, so one bad image stops the run."""
    try:
        with open_slide(*example.source.files) as slide:
            yield slide
    except SlideError as error:
        raise SlidewiseError(f"{example.source.path} cannot be used: {error}.") from error


def measure(found: Found, settings: CropTuning) -> float | None:
    """Give every example its size and scale. Returns the scale to work at; None where no image has one."""
    slides = {}
    for row, example in enumerate(found.examples):
        with opened(example) as slide:
            size, listed = (slide.levels[0].width, slide.levels[0].height), example.source.mpp
            known = listed or settings.slide_mpp or is_believable(slide.scale)
            scale = resolve_scale(slide.scale, listed, settings.slide_mpp) if known else None
            slides[example.id] = replace(slide, levels=[])
        if example.size not in ((0, 0), size):
            raise SlidewiseError(
                f"{example.source.path} has {size[0]} x {size[1]} px, and its boxes were drawn on "
                f"{example.size[0]} x {example.size[1]}."
            )
        found.examples[row] = replace(example, size=size, scale=scale)
    unknown = [example.id for example in found.examples if example.scale is None]
    if len(unknown) == len(found.examples) and settings.mpp is None:
        found.warnings.append(f"The images state no scale, so this model will refuse whole slides. {HOW_TO_GIVE}")
        return None
    if unknown:
        raise SlidewiseError(f"The scale of {len(unknown):,} images is unknown: {some(unknown)}. {HOW_TO_GIVE}")
    own = [max(example.scale.mpp) for example in found.subset("train") if example.scale]
    mpp = settings.mpp or float(np.median(own))
    for example in found.examples:
        try:
            choose_level(slides[example.id], example.scale, mpp)  # type: ignore[arg-type]
        except SlideError as error:
            raise SlidewiseError(f"{example.source.path} cannot be used: {error}.") from error
    found.notes.append(f"The model works at {mpp:.4g} µm/px.")
    return mpp


class Images:
    """Reads examples at the working scale. No file stays open."""

    def __init__(self, training: list[Example], mpp: float | None) -> None:
        self.mpp = mpp
        sizes = np.cumsum([4 * np.prod(self.size(example)) for example in training])  # with a byte for the mask
        self.kept = {example.id for example, total in zip(training, sizes, strict=True) if total <= MEMORY_BYTES}
        self._pixels: dict[str, np.ndarray] = {}

    def size(self, example: Example) -> tuple[int, int]:
        return working_size(example.size, example.scale, self.mpp)

    @contextmanager
    def canvas(self, example: Example) -> Iterator[Canvas]:
        with opened(example) as slide:
            yield (canvas := Canvas(slide, example.scale, self.mpp))
            if canvas.broken:
                raise SlideError(f"it is damaged ({next(iter(canvas.broken.values()))})")

    def crop(self, example: Example, x: int, y: int, side: int) -> np.ndarray:
        """(side, side, 3) uint8, white beyond the image."""
        if example.id not in self._pixels:
            with self.canvas(example) as canvas:
                if example.id not in self.kept:
                    return padded(canvas.read(x, y, side, side), side, WHITE)
                self._pixels[example.id] = canvas.read(0, 0, canvas.width, canvas.height)
        return padded(self._pixels[example.id][y : y + side, x : x + side], side, WHITE)


def padded(values: np.ndarray, side: int, fill: int) -> np.ndarray:
    whole = np.full((side, side, *values.shape[2:]), fill, values.dtype)
    whole[: values.shape[0], : values.shape[1]] = values
    return whole


def place(size: tuple[int, int], side: int, rng: np.random.Generator, around: np.ndarray | None = None) -> list[int]:
    """The corner of a random crop that holds the point `around`, or any point: so edges are seen as often."""
    point = rng.uniform(0, size) if around is None else around
    return (
        np.clip(point - rng.uniform(0.15, 0.85, 2) * side, 0, np.maximum(np.subtract(size, side), 0))
        .astype(int)
        .tolist()
    )


def turned(values: np.ndarray, way: int) -> np.ndarray:
    """A square, in one of its eight orientations."""
    values = values[:: -1 if way & 2 else 1, :: -1 if way & 1 else 1]
    return values.swapaxes(0, 1) if way & 4 else values


def turned_boxes(corners: np.ndarray, side: int, way: int) -> np.ndarray:
    x, y = corners[:, 0::2], corners[:, 1::2]
    x, y = side - x[:, ::-1] if way & 1 else x, side - y[:, ::-1] if way & 2 else y
    return np.stack((y, x) if way & 4 else (x, y), axis=2).reshape(-1, 4)


def tinted(images: Tensor) -> Tensor:
    """(B, 3, H, W) in [0, 1], with more or less stain and other hues. White stays white."""

    def spread(width: float, channels: int) -> Tensor:
        return 1 + width * (2 * torch.rand(len(images), channels, 1, 1, device=images.device) - 1)

    images = images ** (spread(DENSITY_JITTER, 1) * spread(TINT_JITTER, 3))
    grey = images.mean(1, keepdim=True)
    return (grey + (images - grey) * spread(GREY_JITTER, 1)).clamp(0, 1)
