"""Segmentation: foreground against background, scored by each image's Dice."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import some
from slidewise.engine.slides.supervised import SlideReader
from slidewise.probes.dense.crops import TrainingImages, flip_and_rotate, measure, padded, random_corner
from slidewise.probes.dense.examples import Example, Found
from slidewise.probes.dense.masks import read_mask
from slidewise.probes.dense.model import TaskModel
from slidewise.probes.dense.scaled import ScaledImage
from slidewise.probes.dense.settings import Segment
from slidewise.probes.dense.task import Assessment, TuningTask, estimates, evenly_ranked, resamples_of
from slidewise.probes.dense.unet import bce_and_dice
from slidewise.probes.dense.windows import Cell, segment
from slidewise.probes.report.overlays import BLACK, GREEN, Overlay
from slidewise.probes.scoring.intervals import Resamples, Score

PICTURE_PX = 800


def dice(predicted: np.ndarray, truth: np.ndarray) -> float:
    """The Dice coefficient of two bool masks. It is 1 where both are empty."""
    total = np.count_nonzero(predicted) + np.count_nonzero(truth)
    return float(2 * np.count_nonzero(predicted & truth) / total) if total else 1.0


def whole_mask(cells: Iterable[Cell], image: ScaledImage) -> np.ndarray:
    """The cells' foreground as one (H, W) bool mask, on the image's own pixels."""
    probabilities = np.zeros((image.height, image.width), np.float32)
    for x, y, cell in cells:
        probabilities[y : y + cell.shape[0], x : x + cell.shape[1]] = cell
    resized = Image.fromarray(probabilities).resize((image.slide.width, image.slide.height), Image.Resampling.BILINEAR)
    return np.asarray(resized) > 0.5


class SegmentationTask(TuningTask):
    """Tell foreground from background, pixel by pixel."""

    metric = "dice"
    method = (
        "A U-Net on the encoder, trained whole with binary cross-entropy plus Dice loss. Dice is counted on each "
        "image's own pixels, is 1 where both masks are empty, and is averaged over the images."
    )
    legend = "Green: predicted foreground. Black outline: the mask."

    def __init__(self, found: Found, settings: Segment, reader: SlideReader) -> None:
        mpp = measure(found, settings, reader)
        self.found = found
        self.settings = settings
        self.spec_fields = {"mpp": mpp}
        self.training = found.subset("train")
        self.images = TrainingImages(self.training, mpp, reader)
        self._targets: dict[str, np.ndarray] = {}
        self._check_masks()

    def _check_masks(self) -> None:
        shares = {}
        several = []
        for example in self.found.examples:
            labels = self._labels(example)
            shares[example.id] = np.count_nonzero(labels) / labels.size
            if ((labels > 0) & (labels < labels.max())).any():
                several.append(example.id)
        share = float(np.mean([shares[example.id] for example in self.training]))
        if share in (0, 1):
            kind = "foreground" if share else "background"
            raise SlidewiseError(f"The training masks are all {kind}: see --foreground.")
        self.found.notes.append(f"Foreground covers {share:.0%} of the training images.")
        if several and not self.settings.foreground:
            text = (
                f"{len(several):,} masks hold several values ({some(several, 3)}), and all but zero count as "
                "foreground. That is right for instance labels. If they are classes, choose with --foreground."
            )
            self.found.warnings.append(Notice("several-mask-values", text))

    def _labels(self, example: Example) -> np.ndarray:
        assert example.mask
        return read_mask(example.mask, example.size, self.settings.foreground_texts)

    def _target(self, example: Example) -> np.ndarray:
        """(h, w) uint8 at the working scale: 255 times the share of foreground."""
        target = self._targets.get(example.id)
        if target is None:
            mask = Image.fromarray((self._labels(example) > 0) * np.uint8(255))
            target = np.asarray(mask.resize(self.images.size(example), Image.Resampling.BILINEAR))
            if example.id in self.images.kept:
                self._targets[example.id] = target
        return target

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        example = self.training[rng.integers(len(self.training))]
        side = self.settings.crop
        x, y = random_corner(self.images.size(example), side, rng)
        orientation = int(rng.integers(8))
        mask = padded(self._target(example)[y : y + side, x : x + side], side, 0)
        return flip_and_rotate(self.images.crop(example, x, y, side), orientation), flip_and_rotate(mask, orientation)

    def loss(self, model: TaskModel, images: Tensor, targets: list[Any]) -> Tensor:
        return bce_and_dice(model(images), model.tensor(np.stack(targets)) / 255)

    def assess(
        self, model: TaskModel, examples: list[Example], tune_threshold: bool = False, pictures: int = 0
    ) -> Assessment:
        lines = []
        trivial = []  # the scores of calling every pixel foreground
        for example in examples:
            with self.images.open(example) as image:
                predicted = whole_mask(segment(model, image), image)
            truth = self._labels(example) > 0
            lines.append((dice(predicted, truth), float(truth.mean()), float(predicted.mean())))
            trivial.append(dice(np.ones_like(truth), truth))
        each = [line[0] for line in lines]

        def rescore(resamples: Resamples, rows: np.ndarray) -> dict[str, Score]:
            return {"dice": resamples.share(rows, np.array(each)[rows])}

        scores = estimates({("dice", None): rescore(resamples_of(examples), np.arange(len(each)))["dice"]})
        assessment = Assessment(scores, ("dice", "foreground", "predicted_foreground"), list(lines), each, rescore)
        assessment.details["dice_of_all_foreground"] = float(np.mean(trivial))
        for row in evenly_ranked(each, pictures):
            with self.images.open(examples[row]) as image:
                picture = Overlay.of_slide(image.slide, PICTURE_PX)
                picture.mask(whole_mask(segment(model, image), image), GREEN)
            picture.mask(self._labels(examples[row]) > 0, BLACK, outline=True)
            assessment.pictures.append((f"{examples[row].id}: Dice {each[row]:.3f}", picture.jpeg()))
        return assessment
