"""Run a model over an image of any size, in overlapping windows whose joins leave no trace."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial import KDTree

from slidewise.engine.core.errors import SlideError
from slidewise.probes.dense.detector import SAME_OBJECT_IOU
from slidewise.probes.dense.examples import Boxes
from slidewise.probes.dense.model import TaskModel
from slidewise.probes.dense.scaled import ScaledImage
from slidewise.probes.dense.settings import STRIDE

Wanted = Callable[[int, int, int, int], bool]  # of a window's x, y, width and height
Cell = tuple[int, int, np.ndarray]  # x, y and (h, w) probabilities of foreground
MIN_DETECTION_WEIGHT = 0.25  # under a half, or an object on the line between two windows could be lost to both


@dataclass(frozen=True)
class Windows:
    """How an image is cut into overlapping squares.

    The step is a multiple of 224, so that a Swin's attention windows fall alike in all of them.
    """

    step: int = 896
    overlap: int = 224

    def starts(self, length: int) -> range:
        """Where the windows begin along an axis of this length."""
        return range(0, max(length - self.overlap, 1), self.step)

    def weights(self, start: int, length: int) -> np.ndarray:
        """How much a window counts along one axis: not in the outer quarter of an overlap, and fully in the inner."""
        positions = np.arange(min(self.step + self.overlap, length - start), dtype=np.float32) + 0.5
        rising = positions if start else positions + np.inf
        falling = positions[::-1] if start != self.starts(length)[-1] else positions + np.inf
        return (2 * np.minimum(rising, falling) / self.overlap - 0.5).clip(0, 1)

    def cells(self, start: int, length: int) -> list[slice]:
        """Along one axis, a window's own part and then the part that it shares with the next window, if any."""
        if start == self.starts(length)[-1]:
            return [slice(0, None)]
        return [slice(0, self.step), slice(self.step, None)]

    def over(self, image: ScaledImage, wanted: Wanted | None) -> Iterator[tuple[int, int, np.ndarray]]:
        """The x, y and pixels of each window that is wanted, row by row."""
        side = self.step + self.overlap
        for y in self.starts(image.height):
            for x in self.starts(image.width):
                if wanted is None or wanted(x, y, side, side):
                    yield x, y, image.read(x, y, side, side)


@torch.no_grad()
def segment_window(model: TaskModel, pixels: np.ndarray) -> np.ndarray:
    """The (H, W) probabilities of foreground in one window."""
    height, width = pixels.shape[:2]
    pixels = np.pad(pixels, ((0, -height % STRIDE), (0, -width % STRIDE), (0, 0)), "symmetric")
    probabilities = model(model.images(pixels[None]))[0, :height, :width].sigmoid().cpu().numpy()
    if not np.isfinite(probabilities).all():
        raise SlideError("the model's output is not finite on it")
    return probabilities


def segment(
    model: TaskModel, image: ScaledImage, windows: Windows = Windows(), wanted: Wanted | None = None
) -> Iterator[Cell]:
    """The probabilities of foreground, in cells that do not overlap, row by row. Windows fade into each other."""
    pending: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)  # the votes for each cell, by its y and x
    for x, y, pixels in windows.over(image, wanted):
        weights = np.outer(windows.weights(y, image.height), windows.weights(x, image.width))
        votes = np.stack([segment_window(model, pixels) * weights, weights])
        for rows in windows.cells(y, image.height):
            for columns in windows.cells(x, image.width):
                pending[y + rows.start, x + columns.start].append(votes[:, rows, columns].copy())
        *earlier, own = pending[y, x]
        for part in earlier:
            own[:, : part.shape[1], : part.shape[2]] += part
        for corner in [corner for corner in pending if corner <= (y, x)]:
            del pending[corner]
        yield x, y, own[0] / np.maximum(own[1], 1e-6)


@torch.no_grad()
def detect_window(model: TaskModel, pixels: np.ndarray) -> Boxes:
    """The objects in one window, in its own pixels."""
    found = {key: value.cpu().numpy() for key, value in model(model.images(pixels[None]))[0].items()}
    return Boxes(found["boxes"].astype(float), found["labels"] - 1, found["scores"])


def detect(
    model: TaskModel, image: ScaledImage, min_score: float, windows: Windows = Windows(), wanted: Wanted | None = None
) -> Boxes:
    """The objects that score at least `min_score`, in level-0 pixels, each once."""
    parts = [Boxes(np.empty((0, 4)), np.empty(0, int), np.empty(0))]
    near_join = [np.empty(0, bool)]
    for x, y, pixels in windows.over(image, wanted):
        boxes = detect_window(model, pixels)
        height, width = pixels.shape[:2]
        columns, rows = np.minimum(boxes.centres.astype(int), (width - 1, height - 1)).T
        weights = np.minimum(windows.weights(x, image.width)[columns], windows.weights(y, image.height)[rows])
        kept = (weights > MIN_DETECTION_WEIGHT) & (boxes.scores >= min_score)
        parts.append(Boxes(boxes.corners + np.array([x, y, x, y]), boxes.classes, boxes.scores)[kept])
        near_join.append(weights[kept] < 1)
    found = Boxes(
        np.concatenate([part.corners for part in parts]),
        np.concatenate([part.classes for part in parts]),
        np.concatenate([part.scores for part in parts]),
    )
    keep = np.ones(len(found), bool)
    joins = np.flatnonzero(np.concatenate(near_join))
    keep[joins] = _distinct(found[joins])
    return Boxes(found.corners * np.tile(image.downsample, 2), found.classes, found.scores)[keep]


def _distinct(boxes: Boxes) -> np.ndarray:
    """Non-maximum suppression that compares only neighbours, so that its time grows as the number of boxes."""
    keep = np.ones(len(boxes), bool)
    if not len(boxes):
        return keep
    sides = boxes.corners[:, 2:] - boxes.corners[:, :2]
    areas = sides.prod(1)
    tree = KDTree(boxes.centres)
    reach = sides.max(1) / SAME_OBJECT_IOU  # any box that overlaps it so much has its centre nearer than this
    for row in np.argsort(-boxes.scores, kind="stable"):
        if keep[row]:
            near = np.array(tree.query_ball_point(tree.data[row], reach[row], p=np.inf))
            own = boxes.corners[row]
            theirs = boxes.corners[near]
            common = (np.minimum(own[2:], theirs[:, 2:]) - np.maximum(own[:2], theirs[:, :2])).clip(0).prod(1)
            same = common > SAME_OBJECT_IOU * (areas[row] + areas[near] - common)
            keep[near[same & (boxes.classes[near] == boxes.classes[row]) & (near != row)]] = False
    return keep
