"""An overview averaged over small squares, called cells, and the morphology of masks on their grid."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy
from PIL import Image

CELL_UM = 32
BAND_CELLS = 128  # rows counted at a time, as bincount copies its input to 64 bits
DIRECTIONS = ((0, 1), (1, 2), (1, 1), (2, 1), (1, 0), (2, -1), (1, -1), (1, -2))  # steps down and across


@dataclass(frozen=True)
class Cells:
    """The mean colour of each square of `side` pixels, which is `um` microns wide."""

    colour: np.ndarray  # (3, h, w) int16
    side: int
    um: float

    @classmethod
    def of(cls, image: Image.Image, side: int, mpp: float) -> "Cells":
        """Average an RGB image at `mpp` microns a pixel."""
        colour = np.array([np.asarray(band) for band in image.reduce(side).split()], np.int16)
        return cls(colour, side, side * mpp)

    def count(self, um: float) -> int:
        """How many cells span `um`: one at least."""
        return max(1, round(um / self.um))

    def grow(self, mask: np.ndarray, um: float = 0) -> np.ndarray:
        """Dilate by `um`, and by one cell at least."""
        return spread(mask, self.count(um), np.maximum)

    def shrink(self, mask: np.ndarray, um: float = 0) -> np.ndarray:
        """Erode by `um`, and by one cell at least."""
        return spread(mask, self.count(um), np.minimum)

    def grow_within(self, mask: np.ndarray, within: np.ndarray, um: float) -> np.ndarray:
        """Grow by up to `um` without leaving `within`."""
        if not mask.any():
            return mask
        for _ in range(self.count(um)):
            mask = mask | (self.grow(mask) & within)
        return mask

    def to_pixels(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Give each pixel of an image of this `shape` its cell's value."""
        return enlarge(values, self.side, shape)


class Pieces:
    """The connected pieces of a mask. Each measure is an array with one value for each piece."""

    def __init__(self, mask: np.ndarray, um: float) -> None:
        self.mask = mask
        self.um = um
        self.labels, self.count = scipy.ndimage.label(mask)

    def areas_mm2(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Each piece's area, with each cell counted in full or by its weight."""
        areas = np.zeros(self.count + 1)
        for top in range(0, len(self.labels), BAND_CELLS):
            band = slice(top, top + BAND_CELLS)
            inside = self.mask[band]
            chosen = None if weights is None else weights[band][inside]
            areas += np.bincount(self.labels[band][inside], chosen, self.count + 1)
        return areas[1:] * self.um**2 / 1e6

    def boxes(self) -> list[tuple[slice, slice]]:
        """The rows and columns of each piece's bounding box."""
        return scipy.ndimage.find_objects(self.labels, self.count) if self.count else []

    def lengths_mm(self) -> np.ndarray:
        """The diagonal of each piece's bounding box."""
        sides = [(rows.stop - rows.start, columns.stop - columns.start) for rows, columns in self.boxes()]
        return np.linalg.norm(np.reshape(sides, (-1, 2)), axis=1) * self.um / 1000

    def overlap(self, other: np.ndarray) -> np.ndarray:
        """Whether each piece has a cell in `other`."""
        return np.bincount(self.labels[other], minlength=self.count + 1)[1:] > 0

    def reach_border(self) -> np.ndarray:
        """Whether each piece touches the image's border."""
        border = np.ones_like(self.mask)
        border[1:-1, 1:-1] = False
        return self.overlap(border)

    def select(self, chosen: np.ndarray) -> np.ndarray:
        """The mask of the pieces for which `chosen` is true."""
        selected = np.zeros_like(self.mask)
        if chosen.any():
            selected[self.mask] = np.append(False, chosen)[self.labels[self.mask]]
        return selected


def spread(image: np.ndarray, radius: int, combine: Callable[..., np.ndarray]) -> np.ndarray:
    """The maximum or minimum over a square around each pixel; slicing is many times faster than scipy's filters."""
    image = image.copy()
    rows = np.empty_like(image)
    for _ in range(radius):
        for source, target in ((image, rows), (rows.T, image.T)):
            target[-1] = source[-1]
            combine(source[:-1], source[1:], out=target[:-1])
            combine(target[1:], source[:-1], out=target[1:])
    return image


def close(image: np.ndarray, radius: int) -> np.ndarray:
    """Fill whatever is dark, or False, and at most twice `radius` wide."""
    return spread(spread(image, radius, np.maximum), radius, np.minimum)


def reduce(image: np.ndarray, side: int) -> np.ndarray:
    """The mean of each square of `side` pixels of a uint8 image."""
    return np.asarray(Image.fromarray(image).reduce(side))


def enlarge(values: np.ndarray, side: int, shape: tuple[int, ...]) -> np.ndarray:
    """The reverse of `reduce`: repeat each value over its square, in an image of this `shape`."""
    return values.repeat(side, 1)[:, : shape[1]].repeat(side, 0)[: shape[0]]


def cell_side(mpp: float) -> int:
    """A cell's side in pixels: two at least, since grain is measured within it."""
    return max(2, round(CELL_UM / mpp))


def roughness(colour: np.ndarray) -> np.ndarray:
    """(3, h, w) int16 -> (h, w) float32 grey levels: the texture around each pixel, in its smoothest direction.

    It is the mean size of the second differences over 3 x 3 pixels. Tissue is rough in every
    direction. A pen stroke, its streaks and a glass edge are smooth along their length.
    """
    grey = np.pad(colour[0] + 2 * colour[1] + colour[2], 3, "reflect")
    height = grey.shape[0] - 4
    width = grey.shape[1] - 4

    def shifted(down: int, across: int) -> np.ndarray:
        return grey[2 + down :, 2 + across :][:height, :width]

    twice = 2 * shifted(0, 0)
    least = np.full(colour.shape[1:], np.iinfo(np.int16).max, np.int16)
    for down, across in DIRECTIONS:
        bend = np.abs(twice - shifted(down, across) - shifted(-down, -across))
        bend = bend[:-2] + bend[1:-1] + bend[2:]
        np.minimum(least, bend[:, :-2] + bend[:, 1:-1] + bend[:, 2:], out=least)
    return least * np.float32(1 / (4 * 9))
