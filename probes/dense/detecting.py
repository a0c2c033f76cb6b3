"""Detection: boxes around objects, scored by the distance between centres."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.engine.inputs.splits import SPLITS
from slidewise.engine.slides.supervised import SlideReader
from slidewise.probes.dense.crops import (
    HOW_TO_GIVE,
    TrainingImages,
    flip_and_rotate,
    flip_and_rotate_boxes,
    measure,
    random_corner,
)
from slidewise.probes.dense.detector import MIN_SCORE
from slidewise.probes.dense.examples import Boxes, Example, Found
from slidewise.probes.dense.masks import boxes_in, read_mask
from slidewise.probes.dense.matching import Pairing, best_threshold, pooled, rates
from slidewise.probes.dense.model import TaskModel
from slidewise.probes.dense.settings import Detect
from slidewise.probes.dense.task import Assessment, TuningTask, estimates, evenly_ranked, resamples_of
from slidewise.probes.dense.windows import Windows, detect
from slidewise.probes.report.overlays import BLUE, GREEN, YELLOW, Overlay

ON_A_BOX = 0.7  # the share of crops that hold an object or a look-alike, since mitoses are rare
ANCHOR_PX = (8.0, 32.0)
MAX_CUT_SHARE = 0.02  # of the objects, which may be too large for a crop without a warning
PICTURE_PX = 1000


class DetectionTask(TuningTask):
    """Find objects, each with a box and a class."""

    metric = "f1"
    legend = "Green: found. Yellow: a false detection. Blue: missed."

    def __init__(self, found: Found, settings: Detect, reader: SlideReader) -> None:
        mpp = measure(found, settings, reader)
        if mpp is None and settings.radius_px is None:
            raise SlidewiseError(
                f"Detections are matched within {settings.radius_um:g} µm, and the images state no scale. "
                f"{HOW_TO_GIVE} Or match in pixels, with --radius-px."
            )
        self.found = found
        self.settings = settings
        found.examples = [replace(example, boxes=self._boxes(example)) for example in found.examples]
        self.training = found.subset("train")
        self.images = TrainingImages(self.training, mpp, reader)
        self.spec_fields = {"mpp": mpp, "anchor_px": self._check_boxes()}
        radius = f"{settings.radius_px:g} px" if settings.radius_px else f"{settings.radius_um:g} µm"
        self.method = (
            "Faster R-CNN with a feature pyramid on the encoder, trained whole. The centres of detected and true boxes "
            f"of one class are paired one to one within {radius}, and the counts are pooled over the images. "
            "The score threshold is the one with the best F1 on the val images."
        )

    def _boxes(self, example: Example) -> Boxes:
        if example.boxes is not None:
            return example.boxes
        assert example.mask
        corners = boxes_in(read_mask(example.mask, example.size, self.settings.foreground_texts))
        return Boxes(corners, np.zeros(len(corners), int), np.ones(len(corners)))

    def _scaled_boxes(self, example: Example) -> Boxes:
        """The example's boxes in pixels at the model's scale."""
        boxes = self._boxes(example)
        zoom = np.divide(self.images.size(example), example.size)
        return replace(boxes, corners=boxes.corners * np.tile(zoom, 2))

    def _check_boxes(self) -> float:
        """Returns the side of the smallest anchors, which suits the smaller training objects."""
        counts = {}
        for part in SPLITS:
            classes = np.concatenate([self._boxes(example).classes for example in self.found.subset(part)])
            counts[part] = np.bincount(classes[classes >= 0], minlength=len(self.found.classes))
            if not counts[part].any():
                raise SlidewiseError(f"The {part} images hold no object. Choose others, with --val and --test.")
        if not counts["train"].all():
            raise SlidewiseError(f"No training image holds a {self.found.classes[counts['train'].argmin()]!r}.")
        self.found.notes.append(f"Objects: {', '.join(f'{each.sum():,} {part}' for part, each in counts.items())}.")
        corners = np.concatenate(
            [boxes.corners[boxes.classes >= 0] for boxes in map(self._scaled_boxes, self.training)]
        )
        sides = corners[:, 2:] - corners[:, :2]
        most = min(self.settings.crop, Windows.overlap)
        large = (sides.max(1) > most).mean()
        if large > MAX_CUT_SHARE:
            text = (
                f"{large:.0%} of the objects span more than {most} px, so that crops or windows cut them: "
                "work at a larger --mpp."
            )
            self.found.warnings.append(Notice("large-objects", text))
        return float(np.clip(np.percentile(np.sqrt(sides.prod(1)), 10), *ANCHOR_PX))

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        example = self.training[rng.integers(len(self.training))]
        side = self.settings.crop
        boxes = self._scaled_boxes(example)
        around = boxes.centres[rng.integers(len(boxes))] if len(boxes) and rng.random() < ON_A_BOX else None
        x, y = random_corner(self.images.size(example), side, rng, around)
        orientation = int(rng.integers(8))
        inside = ((boxes.centres >= (x, y)) & (boxes.centres <= (x + side, y + side))).all(1) & (boxes.classes >= 0)
        corners = flip_and_rotate_boxes((boxes.corners[inside] - (x, y, x, y)).clip(0, side), side, orientation).astype(
            np.float32
        )
        solid = (corners[:, 2:] > corners[:, :2]).all(1)
        target = {"boxes": corners[solid], "labels": boxes.classes[inside][solid].astype(np.int64) + 1}
        return flip_and_rotate(self.images.crop(example, x, y, side), orientation), target

    def loss(self, model: TaskModel, images: Tensor, targets: list[Any]) -> Tensor:
        losses = model(images, [{key: model.tensor(value) for key, value in each.items()} for each in targets])
        return torch.stack(list(losses.values())).sum()

    def _pair(self, model: TaskModel, example: Example) -> Pairing:
        with self.images.open(example) as image:
            found = detect(model, image, MIN_SCORE)
        if self.settings.radius_px or not example.scale:
            radius = np.full(2, self.settings.radius_px)
        else:
            radius = self.settings.radius_um / np.array(example.scale.mpp)
        truth = self._boxes(example)
        return Pairing(found, truth[truth.classes >= 0], radius)

    def assess(
        self, model: TaskModel, examples: list[Example], tune_threshold: bool = False, pictures: int = 0
    ) -> Assessment:
        pairings = [self._pair(model, example) for example in examples]
        if tune_threshold:
            model.threshold = best_threshold(pairings)
        counts = np.array([pairing.counts(model.threshold) for pairing in pairings])
        each = np.where(counts.any(1), rates(counts)[:, 0], 1.0).tolist()
        lines = [(f1, *line) for f1, line in zip(each, counts.tolist(), strict=True)]
        assessment = Assessment({}, ("f1", "found", "false", "missed"), lines, each, partial(pooled, counts))
        assessment.details["threshold"] = model.threshold
        resamples = resamples_of(examples)
        names: dict[int | None, str | None] = {None: None}  # all classes together, and each one of several
        if len(self.found.classes) > 1:
            names |= enumerate(self.found.classes)
        for code, name in names.items():
            own = np.array([pairing.counts(model.threshold, code) for pairing in pairings])
            scores = pooled(own, resamples, np.arange(len(own)))
            assessment.scores |= estimates({(metric, name): score for metric, score in scores.items()})
        for row in evenly_ranked(each, pictures):
            caption = "{}: F1 {:.3f}; {:,} found, {:,} false, {:,} missed".format(examples[row].id, *lines[row])
            assessment.pictures.append((caption, self._picture(examples[row], pairings[row], model.threshold)))
        return assessment

    def _picture(self, example: Example, pairing: Pairing, threshold: float) -> bytes:
        with self.images.open(example) as image:
            picture = Overlay.of_slide(image.slide, PICTURE_PX)
        found, partners = pairing.partners(threshold)
        picture.boxes(np.delete(pairing.truth.corners, partners[partners >= 0], axis=0), BLUE)
        picture.boxes(found.corners[partners < 0], YELLOW)
        picture.boxes(found.corners[partners >= 0], GREEN)
        return picture.jpeg()
