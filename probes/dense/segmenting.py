"""Segmentation: foreground against background, scored by each image's Dice."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import some
from slidewise.probes.dense import pictures as drawing
from slidewise.probes.dense.canvas import Canvas
from slidewise.probes.dense.crops import Images, measure, padded, place, turned
from slidewise.probes.dense.examples import Example, Found
from slidewise.probes.dense.masks import read_mask
from slidewise.probes.dense.model import Model
from slidewise.probes.dense.settings import Segment
from slidewise.probes.dense.task import Task, Verdict, spaced, unit
from slidewise.probes.dense.unet import bce_and_dice
from slidewise.probes.dense.windows import Cell, segment
from slidewise.probes.scoring.intervals import over_groups

PICTURE_PX = 800


def dice(predicted: np.ndarray, truth: np.ndarray) -> float:
    total = np.count_nonzero(predicted) + np.count_nonzero(truth)
    return float(2 * np.count_nonzero(predicted & truth) / total) if total else 1.0


def whole_mask(cells: Iterable[Cell], canvas: Canvas) -> np.ndarray:
    """(H, W) bool, on the image's own pixels."""
    chances = np.zeros((canvas.height, canvas.width), np.float32)
    for x, y, cell in cells:
        chances[y : y + cell.shape[0], x : x + cell.shape[1]] = cell
    return np.asarray(Image.fromarray(chances).resize(canvas.native.tolist(), Image.Resampling.BILINEAR)) > 0.5


class Segmenting(Task):
    metric = "dice"
    method = (
        "A U-Net on the encoder, trained whole with binary cross-entropy plus Dice loss. Dice is counted on each "
        "image's own pixels, is 1 where both masks are empty, and is averaged over the images."
    )
    legend = "Green: predicted foreground. Black outline: the mask."

    def __init__(self, found: Found, settings: Segment) -> None:
        mpp = measure(found, settings)
        self.found, self.settings, self.shape = found, settings, {"mpp": mpp}
        self.training = found.subset("train")
        self.images = Images(self.training, mpp)
        self._targets: dict[str, np.ndarray] = {}
        self._check_masks()

    def _check_masks(self) -> None:
        shares, several = {}, []
        for example in self.found.examples:
            labels = self._labels(example)
            shares[example.id] = np.count_nonzero(labels) / labels.size
            if ((labels > 0) & (labels < labels.max())).any():
                several.append(example.id)
        share = float(np.mean([shares[example.id] for example in self.training]))
        if share in (0, 1):
            raise SlidewiseError(f"The training masks are all {'fore' if share else 'back'}ground: see --foreground.")
        self.found.notes.append(f"Foreground covers {share:.0%} of the training images.")
        if several and not self.settings.foreground:
            self.found.warnings.append(
                f"{len(several):,} masks hold several values ({some(several, 3)}), and all but zero count as "
                "foreground. That is right for instance labels. If they are classes, choose with --foreground."
            )

    def _labels(self, example: Example) -> np.ndarray:
        assert example.mask
        return read_mask(example.mask, example.size, self.settings.foreground_texts)

    def _target(self, example: Example) -> np.ndarray:
        """(h, w) uint8 at the working scale: 255 times the share of foreground."""
        if (target := self._targets.get(example.id)) is None:
            mask = Image.fromarray((self._labels(example) > 0) * np.uint8(255))
            target = np.asarray(mask.resize(self.images.size(example), Image.Resampling.BILINEAR))
            if example.id in self.images.kept:
                self._targets[example.id] = target
        return target

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        example, side = self.training[rng.integers(len(self.training))], self.settings.crop
        (x, y), way = place(self.images.size(example), side, rng), int(rng.integers(8))
        mask = padded(self._target(example)[y : y + side, x : x + side], side, 0)
        return turned(self.images.crop(example, x, y, side), way), turned(mask, way)

    def loss(self, model: Model, images: Tensor, targets: list[Any]) -> Tensor:
        return bce_and_dice(model(images), model.put(np.stack(targets)) / 255)

    def judge(self, model: Model, examples: list[Example], tune: bool = False, pictures: int = 0) -> Verdict:
        lines, trivial = [], []
        for example in examples:
            with self.images.canvas(example) as canvas:
                predicted, truth = whole_mask(segment(model, canvas), canvas), self._labels(example) > 0
            lines.append((dice(predicted, truth), float(truth.mean()), float(predicted.mean())))
            trivial.append(dice(np.ones_like(truth), truth))
        each = [line[0] for line in lines]
        mean = over_groups(np.array(each), np.array([example.group for example in examples]), unit(examples))
        verdict = Verdict({("dice", None): mean}, ("dice", "foreground", "predicted_foreground"), list(lines), each)
        verdict.details["dice_of_all_foreground"] = float(np.mean(trivial))
        for row in spaced(each, pictures):
            with self.images.canvas(examples[row]) as canvas:
                picture = drawing.Picture.of(canvas.slide, PICTURE_PX)
                picture.mask(whole_mask(segment(model, canvas), canvas), drawing.GREEN)
            picture.mask(self._labels(examples[row]) > 0, drawing.BLACK, outline=True)
            verdict.pictures.append((f"{examples[row].id}: Dice {each[row]:.3f}", picture.jpeg()))
        return verdict
