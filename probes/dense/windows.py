"""Run a model over a canvas of any size, in overlapping windows whose joins leave no trace."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree

from slidewise.engine.core.errors import SlideError
from slidewise.probes.dense.canvas import Canvas
from slidewise.probes.dense.detector import SAME_OBJECT_IOU
from slidewise.probes.dense.examples import Boxes
from slidewise.probes.dense.model import Model
from slidewise.probes.dense.settings import STRIDE

Wanted = Callable[[int, int, int, int], bool]  # of a window's x, y, width and height
Cell = tuple[int, int, np.ndarray]  # x, y and (h, w) probabilities
NOT_FINITE = "the model's output is not finite on it"


@dataclass(frozen=True)
class Windows:
    """The step is a multiple of 224, so that a Swin's attention windows fall alike in all of them."""

    step: int = 896
    overlap: int = 224

    def starts(self, length: int) -> range:
        return range(0, max(length - self.overlap, 1), self.step)

    def weights(self, start: int, length: int) -> np.ndarray:
        """A window's say along one axis: none in the outer quarter of an overlap, all in the inner quarter."""
        places = np.arange(min(self.step + self.overlap, length - start), dtype=np.float32) + 0.5
        rising = places if start else places + np.inf
        falling = places[::-1] if start != self.starts(length)[-1] else places + np.inf
        return (2 * np.minimum(rising, falling) / self.overlap - 0.5).clip(0, 1)

    def over(self, canvas: Canvas, wanted: Wanted | None) -> Iterator[tuple[int, int, np.ndarray]]:
        side = self.step + self.overlap
        for y in self.starts(canvas.height):
            for x in self.starts(canvas.width):
                if wanted is None or wanted(x, y, side, side):
                    yield x, y, canvas.read(x, y, side, side)


@torch.no_grad()
def chances(model: Model, pixels: np.ndarray) -> np.ndarray:
    """(H, W) probabilities of foreground, from one window."""
    height, width = pixels.shape[:2]
    pixels = np.pad(pixels, ((0, -height % STRIDE), (0, -width % STRIDE), (0, 0)), "symmetric")
    found = model(model.images(pixels[None]))[0, :height, :width].sigmoid().cpu().numpy()
    if not np.isfinite(found).all():
        raise SlideError(NOT_FINITE)
    return found


def segment(model: Model, canvas: Canvas, windows: Windows = Windows(), wanted: Wanted | None = None) -> Iterator[Cell]:
    """Cells that do not overlap, row by row. Windows fade into each other."""
    step = windows.step
    owed: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)  # to later cells, at their top-left corners
    for x, y, pixels in windows.over(canvas, wanted):
        say = np.outer(windows.weights(y, canvas.height), windows.weights(x, canvas.width))
        votes = np.stack([chances(model, pixels) * say, say])
        down, across = (
            [slice(0, None)] if start == windows.starts(length)[-1] else [slice(0, step), slice(step, None)]
            for start, length in ((y, canvas.height), (x, canvas.width))
        )
        for rows in down:
            for columns in across:
                owed[y + rows.start, x + columns.start].append(votes[:, rows, columns].copy())
        *earlier, own = owed[y, x]
        for part in earlier:
            own[:, : part.shape[1], : part.shape[2]] += part
        for corner in [corner for corner in owed if corner <= (y, x)]:
            del owed[corner]
        yield x, y, own[0] / np.maximum(own[1], 1e-6)


@torch.no_grad()
def objects(model: Model, pixels: np.ndarray) -> Boxes:
    """From one window, in its pixels."""
    found = {key: value.cpu().numpy() for key, value in model(model.images(pixels[None]))[0].items()}
    return Boxes(found["boxes"].astype(float), found["labels"] - 1, found["scores"])


def detect(
    model: Model, canvas: Canvas, least: float, windows: Windows = Windows(), wanted: Wanted | None = None
) -> Boxes:
    """Objects that score at least `least`, in level-0 pixels, each once.

    A window answers for its half of an overlap and a little more, lest an object on the line be left to each other.
    """
    parts, shared, slack = [Boxes(np.empty((0, 4)), np.empty(0, int), np.empty(0))], [np.empty(0, bool)], 0.25
    for x, y, pixels in windows.over(canvas, wanted):
        boxes = objects(model, pixels)
        columns, rows = np.minimum(boxes.centres.astype(int), np.array(pixels.shape[1::-1]) - 1).T
        say = np.minimum(windows.weights(x, canvas.width)[columns], windows.weights(y, canvas.height)[rows])
        kept = (say > 0.5 - slack) & (boxes.scores >= least)
        parts.append(Boxes(boxes.corners + np.array([x, y, x, y]), boxes.classes, boxes.scores)[kept])
        shared.append(say[kept] < 1)
    found = Boxes(*(np.concatenate([getattr(part, key) for part in parts]) for key in ("corners", "classes", "scores")))
    keep = np.ones(len(found), bool)
    joins = np.flatnonzero(np.concatenate(shared))
    keep[joins] = _distinct(found[joins])
    return Boxes(found.corners * np.tile(canvas.factor, 2), found.classes, found.scores)[keep]


def _distinct(boxes: Boxes) -> np.ndarray:
    """Non-maximum suppression that compares only neighbours, so that its time grows as the number of boxes."""
    keep, sides = np.ones(len(boxes), bool), boxes.corners[:, 2:] - boxes.corners[:, :2]
    if not len(boxes):
        return keep
    tree, areas = KDTree(boxes.centres), sides.prod(1)
    reach = sides.max(1) / SAME_OBJECT_IOU  # any box that overlaps it so much has its centre nearer than this
    for row in np.argsort(-boxes.scores, kind="stable"):
        if keep[row]:
            near = np.array(tree.query_ball_point(tree.data[row], reach[row], p=np.inf))
            own, theirs = boxes.corners[row], boxes.corners[near]
            common = (np.minimum(own[2:], theirs[:, 2:]) - np.maximum(own[:2], theirs[:, :2])).clip(0).prod(1)
            same = common > SAME_OBJECT_IOU * (areas[row] + areas[near] - common)
            keep[near[same & (boxes.classes[near] == boxes.classes[row]) & (near != row)]] = False
    return keep
