"""The pixels that training sees: images at one scale, kept in memory while they fit, with random augmentation."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import some
from slidewise.engine.slides.base import WHITE
from slidewise.engine.slides.supervised import SlideReader
from slidewise.engine.tissue.scale import choose_level, is_believable, resolve_scale
from slidewise.probes.dense.examples import Example, Found
from slidewise.probes.dense.scaled import ScaledImage, scaled_size
from slidewise.probes.dense.settings import CropTuning

MEMORY_BYTES = 2_000_000_000  # of decoded images; the others are read again for each crop
DENSITY_JITTER = 0.3
TINT_JITTER = 0.12
SATURATION_JITTER = 0.3
HOW_TO_GIVE = "Give it with --slide-mpp, or in the mpp column of a table for --labels."


@contextmanager
def _stopping_at_fault(example: Example) -> Iterator[None]:
    """A model that had skipped an image would not be the one asked for, so one bad image stops the run."""
    try:
        yield
    except SlideError as error:
        raise SlidewiseError(f"{example.source.path} cannot be used: {error}.") from error


def measure(found: Found, settings: CropTuning, reader: SlideReader) -> float | None:
    """Give every example its size and scale. Returns the scale to work at, or None where no image has one."""
    slides = {}
    for row, example in enumerate(found.examples):
        with _stopping_at_fault(example):
            slide = reader.open(*example.source.files)
            is_known = example.source.mpp or settings.slide_mpp or is_believable(slide.scale)
            scale = resolve_scale(slide.scale, example.source.mpp, settings.slide_mpp) if is_known else None
        if example.size not in ((0, 0), (slide.width, slide.height)):
            raise SlidewiseError(
                f"{example.source.path} has {slide.width} x {slide.height} px, and its boxes were drawn on "
                f"{example.size[0]} x {example.size[1]}."
            )
        slides[example.id] = slide
        found.examples[row] = replace(example, size=(slide.width, slide.height), scale=scale)

    unknown = [example.id for example in found.examples if example.scale is None]
    if len(unknown) == len(found.examples) and settings.mpp is None:
        text = f"The images state no scale, so this model will refuse whole slides. {HOW_TO_GIVE}"
        found.warnings.append(Notice("unknown-scale", text))
        return None
    if unknown:
        raise SlidewiseError(f"The scale of {len(unknown):,} images is unknown: {some(unknown)}. {HOW_TO_GIVE}")
    training_scales = [max(example.scale.mpp) for example in found.subset("train") if example.scale]
    mpp = settings.mpp or float(np.median(training_scales))
    for example in found.examples:
        assert example.scale
        with _stopping_at_fault(example):
            choose_level(slides[example.id], example.scale, mpp)  # refuses an image that is too coarse
    found.notes.append(f"The model works at {mpp:.4g} µm/px.")
    return mpp


class TrainingImages:
    """Reads examples at the model's scale, and keeps the decoded training images as far as they fit in memory.

    Args:
        training: The examples that crops are drawn from.
        mpp: The model's scale, or None to take every image as it is.
        reader: Decodes the files.
    """

    def __init__(self, training: list[Example], mpp: float | None, reader: SlideReader) -> None:
        self.mpp = mpp
        self.reader = reader
        sizes = np.cumsum([4 * np.prod(self.size(example)) for example in training])  # with a byte for the mask
        self.kept = {example.id for example, total in zip(training, sizes, strict=True) if total <= MEMORY_BYTES}
        self._pixels: dict[str, np.ndarray] = {}

    def size(self, example: Example) -> tuple[int, int]:
        """The example's width and height at the model's scale."""
        return scaled_size(example.size, example.scale, self.mpp)

    @contextmanager
    def open(self, example: Example) -> Iterator[ScaledImage]:
        """The example at the model's scale. Damage in any part that is read stops the run."""
        with _stopping_at_fault(example):
            image = ScaledImage(self.reader.open(*example.source.files), example.scale, self.mpp)
            yield image
            if image.reader.broken:
                raise SlideError(f"it is damaged ({next(iter(image.reader.broken.values()))})")

    def crop(self, example: Example, x: int, y: int, side: int) -> np.ndarray:
        """(side, side, 3) uint8, white beyond the image."""
        if example.id not in self._pixels:
            with self.open(example) as image:
                if example.id not in self.kept:
                    return padded(image.read(x, y, side, side), side, WHITE)
                self._pixels[example.id] = image.read(0, 0, image.width, image.height)
        return padded(self._pixels[example.id][y : y + side, x : x + side], side, WHITE)


def padded(values: np.ndarray, side: int, fill: int) -> np.ndarray:
    """`values` in the top left corner of a square that is otherwise `fill`."""
    whole = np.full((side, side, *values.shape[2:]), fill, values.dtype)
    whole[: values.shape[0], : values.shape[1]] = values
    return whole


def random_corner(
    size: tuple[int, int], side: int, rng: np.random.Generator, around: np.ndarray | None = None
) -> list[int]:
    """The corner of a random crop that holds the point `around`, or a random point, so that edges are seen as often."""
    point = rng.uniform(0, size) if around is None else around
    corner = point - rng.uniform(0.15, 0.85, 2) * side
    last = np.maximum(np.subtract(size, side), 0)
    return np.clip(corner, 0, last).astype(int).tolist()


def flip_and_rotate(values: np.ndarray, orientation: int) -> np.ndarray:
    """A square array in one of its eight orientations, numbered from 0."""
    if orientation & 1:
        values = values[:, ::-1]
    if orientation & 2:
        values = values[::-1]
    return values.swapaxes(0, 1) if orientation & 4 else values


def flip_and_rotate_boxes(corners: np.ndarray, side: int, orientation: int) -> np.ndarray:
    """Move (N, 4) boxes in a square of `side` as `flip_and_rotate` moves its pixels."""
    x = corners[:, 0::2]
    y = corners[:, 1::2]
    if orientation & 1:
        x = side - x[:, ::-1]
    if orientation & 2:
        y = side - y[:, ::-1]
    return np.stack((y, x) if orientation & 4 else (x, y), axis=2).reshape(-1, 4)


def colour_jitter(images: Tensor) -> Tensor:
    """(B, 3, H, W) images in [0, 1], with more or less stain and other hues. White stays white."""

    def factors(jitter: float, channels: int) -> Tensor:
        return 1 + jitter * (2 * torch.rand(len(images), channels, 1, 1, device=images.device) - 1)

    images = images ** (factors(DENSITY_JITTER, 1) * factors(TINT_JITTER, 3))
    grey = images.mean(1, keepdim=True)
    return (grey + (images - grey) * factors(SATURATION_JITTER, 1)).clamp(0, 1)
