"""What is darker than glass and is not tissue: black margins, pen ink and coverslip edges."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

# Colours and grain are in grey levels of 255.
MARGIN_LEVEL = 20  # no channel of a black margin is brighter
BLACK_INK_LEVEL = 50  # below this in every channel, hue means nothing
INK_DARKNESS = 40  # ink is at least this much darker than glass
INK_GRAIN = 3  # and has at most this much more grain than glass
INK_EDGE_UM = 120  # how far ink is followed beyond its smooth middle
LINE_WIDTH_UM = 220  # a coverslip edge is narrower than this
LINE_LENGTH_UM = 1000  # and longer than this
LINE_DARKNESS = 12  # fainter lines are strands of fat


@dataclass(frozen=True)
class Cells:
    """An overview averaged over squares of `um` microns, and the morphology of masks on that grid."""

    colour: np.ndarray  # (3, h, w) int16
    grain: np.ndarray  # (h, w) uint8: the mean depth of dark detail, which a plain edge does not have
    um: float

    def grow(self, mask: np.ndarray, um: float = 0) -> np.ndarray:
        """Dilate by `um`, and by one cell at least."""
        return spread(mask, max(1, round(um / self.um)), np.maximum)

    def shrink(self, mask: np.ndarray, um: float = 0) -> np.ndarray:
        """Erode by `um`, and by one cell at least."""
        return ~self.grow(~mask, um)

    def follow(self, mask: np.ndarray, within: np.ndarray, um: float) -> np.ndarray:
        """Grow by up to `um` without leaving `within`, and then by the one cell that an edge partly covers."""
        if not mask.any():
            return mask
        for _ in range(round(um / self.um)):
            mask = self.grow(mask) & within
        return self.grow(mask)


def spread(image: np.ndarray, radius: int, pick: np.ufunc) -> np.ndarray:
    """The maximum or minimum over a square around each pixel; slicing is many times faster than scipy's filters."""
    image, rows = image.copy(), np.empty_like(image)
    for _ in range(radius):
        for source, target in ((image, rows), (rows.T, image.T)):
            target[-1] = source[-1]
            pick(source[:-1], source[1:], out=target[:-1])
            pick(target[1:], source[:-1], out=target[1:])
    return image


def pieces_where(mask: np.ndarray, test: Callable[[np.ndarray, int], np.ndarray]) -> np.ndarray:
    """The connected pieces of `mask` that pass `test(labels, count)`, which gives one verdict per label from 1."""
    if not mask.any():
        return mask
    labels, count = ndimage.label(mask)
    chosen = np.zeros_like(mask)
    chosen[mask] = np.append(False, test(labels, count))[labels[mask]]
    return chosen


def reaches_border(labels: np.ndarray, count: int) -> np.ndarray:
    """For each label from 1, whether its piece touches the image's border."""
    border = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    return np.bincount(border, minlength=count + 1)[1:] > 0


def black_margins(cells: Cells) -> np.ndarray:
    """Flat black regions that reach the image's border, with the cells they partly cover."""
    black = (cells.colour.max(0) <= MARGIN_LEVEL) & (cells.grain <= MARGIN_LEVEL // 2)
    return cells.grow(pieces_where(black, reaches_border))


def pen_coloured(shade: np.ndarray, colour: np.ndarray) -> np.ndarray:
    """Cells whose `shade`, (3, h, w) levels below glass, has the hue of grey, black, blue, green or red ink."""
    red, green, blue = shade
    darkness = shade.max(0)
    grey = (darkness - shade.min(0) <= 5 + darkness // 10) | (colour.max(0) < BLACK_INK_LEVEL)
    blue_ink = (red - blue >= 45) & (green - red <= (green - blue) // 10)  # haematoxylin passes more red than green
    green_ink = (red - green >= 25) & (green - blue <= 10)
    red_ink = (green - red >= 60) & (np.abs(green - blue) <= (green - red) // 6)  # eosin passes blue; DAB stops it
    return grey | blue_ink | green_ink | red_ink


def pen_ink(cells: Cells, inky: np.ndarray, glass_grain: float) -> np.ndarray:
    """The smooth parts of the `inky` cells, followed out to their edges: stains of the same colours have grain."""
    return cells.follow(cells.shrink(inky & (cells.grain <= glass_grain + INK_GRAIN)), inky, INK_EDGE_UM)


def thin_lines(cells: Cells, solid: np.ndarray, coloured: np.ndarray) -> np.ndarray:
    """Long, thin, pen-coloured parts of `solid`: coverslip edges, the rims of bubbles and fine pen strokes."""

    def is_long(labels: np.ndarray, count: int) -> np.ndarray:
        spans = [np.hypot(y.stop - y.start, x.stop - x.start) for y, x in ndimage.find_objects(labels, count)]
        return np.array(spans) * cells.um >= LINE_LENGTH_UM

    broad = cells.grow(cells.shrink(solid, LINE_WIDTH_UM / 2), LINE_WIDTH_UM / 2)
    thin = coloured & cells.grow(solid) & ~cells.grow(broad)
    # Following takes in the corners where two edges meet, which are broad.
    return cells.follow(pieces_where(cells.grow(thin), is_long) & thin, coloured, LINE_WIDTH_UM)
