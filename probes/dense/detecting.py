"""Detection: boxes around objects, scored by the distance between centres."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.inputs.splits import SPLITS
from slidewise.probes.dense import pictures as drawing
from slidewise.probes.dense.crops import HOW_TO_GIVE, Images, measure, place, turned, turned_boxes
from slidewise.probes.dense.detector import LEAST_SCORE
from slidewise.probes.dense.examples import Boxes, Example, Found
from slidewise.probes.dense.masks import boxes_in, read_mask
from slidewise.probes.dense.matching import Pairing, best_threshold, pooled, rates
from slidewise.probes.dense.model import Model
from slidewise.probes.dense.settings import Detect
from slidewise.probes.dense.task import Task, Verdict, spaced, unit
from slidewise.probes.dense.windows import Windows, detect

ON_A_BOX = 0.7  # the share of crops that hold an object or a look-alike, since mitoses are rare
ANCHOR_PX = (8.0, 32.0)
PICTURE_PX = 1000


class Detecting(Task):
    metric = "f1"
    legend = "Green: found. Yellow: a false detection. Blue: missed."

    def __init__(self, found: Found, settings: Detect) -> None:
        mpp = measure(found, settings)
        if mpp is None and settings.radius_px is None:
            raise SlidewiseError(
                f"Detections are matched within {settings.radius_um:g} µm, and the images state no scale. "
                f"{HOW_TO_GIVE} Or match in pixels, with --radius-px."
            )
        self.found, self.settings = found, settings
        found.examples = [replace(example, boxes=self._boxes(example)) for example in found.examples]
        self.training = found.subset("train")
        self.images = Images(self.training, mpp)
        self.shape = {"mpp": mpp, "anchor_px": self._check_boxes()}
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

    def _working(self, example: Example) -> Boxes:
        boxes = self._boxes(example)
        return replace(boxes, corners=boxes.corners * np.tile(np.divide(self.images.size(example), example.size), 2))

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
        corners = np.concatenate([boxes.corners[boxes.classes >= 0] for boxes in map(self._working, self.training)])
        sides, most = corners[:, 2:] - corners[:, :2], min(self.settings.crop, Windows.overlap)
        if (large := (sides.max(1) > most).mean()) > 0.02:
            self.found.warnings.append(
                f"{large:.0%} of the objects span more than {most} px, so that crops or windows cut them: "
                "work at a larger --mpp."
            )
        return float(np.clip(np.percentile(np.sqrt(sides.prod(1)), 10), *ANCHOR_PX))

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        example, side = self.training[rng.integers(len(self.training))], self.settings.crop
        boxes = self._working(example)
        around = boxes.centres[rng.integers(len(boxes))] if len(boxes) and rng.random() < ON_A_BOX else None
        (x, y), way = place(self.images.size(example), side, rng, around), int(rng.integers(8))
        inside = ((boxes.centres >= (x, y)) & (boxes.centres <= (x + side, y + side))).all(1) & (boxes.classes >= 0)
        corners = turned_boxes((boxes.corners[inside] - (x, y, x, y)).clip(0, side), side, way).astype(np.float32)
        solid = (corners[:, 2:] > corners[:, :2]).all(1)
        target = {"boxes": corners[solid], "labels": boxes.classes[inside][solid].astype(np.int64) + 1}
        return turned(self.images.crop(example, x, y, side), way), target

    def loss(self, model: Model, images: Tensor, targets: list[Any]) -> Tensor:
        losses = model(images, [{key: model.put(value) for key, value in each.items()} for each in targets])
        return torch.stack(list(losses.values())).sum()

    def _pair(self, model: Model, example: Example) -> Pairing:
        with self.images.canvas(example) as canvas:
            found = detect(model, canvas, LEAST_SCORE)
        if self.settings.radius_px or not example.scale:
            radius = np.full(2, self.settings.radius_px)
        else:
            radius = self.settings.radius_um / np.array(example.scale.mpp)
        truth = self._boxes(example)
        return Pairing(found, truth[truth.classes >= 0], radius)

    def judge(self, model: Model, examples: list[Example], tune: bool = False, pictures: int = 0) -> Verdict:
        pairings = [self._pair(model, example) for example in examples]
        if tune:
            model.threshold = best_threshold(pairings)
        counts = np.array([pairing.counts(model.threshold) for pairing in pairings])
        each = np.where(counts.any(1), rates(counts)[:, 0], 1.0).tolist()
        lines = [(f1, *line) for f1, line in zip(each, counts.tolist(), strict=True)]
        verdict = Verdict({}, ("f1", "found", "false", "missed"), lines, each, details={"threshold": model.threshold})
        groups, classes = [example.group for example in examples], self.found.classes
        for code, name in [(None, None), *(enumerate(classes) if len(classes) > 1 else ())]:
            if (own := np.array([pairing.counts(model.threshold, code) for pairing in pairings])).any():
                verdict.scores |= {(key, name): value for key, value in pooled(own, groups, unit(examples)).items()}
        for row in spaced(each, pictures):
            caption = "{}: F1 {:.3f}; {:,} found, {:,} false, {:,} missed".format(examples[row].id, *lines[row])
            verdict.pictures.append((caption, self._picture(examples[row], pairings[row], model.threshold)))
        return verdict

    def _picture(self, example: Example, pairing: Pairing, threshold: float) -> bytes:
        with self.images.canvas(example) as canvas:
            picture = drawing.Picture.of(canvas.slide, PICTURE_PX)
        found, partners = pairing.partners(threshold)
        picture.boxes(np.delete(pairing.truth.corners, partners[partners >= 0], axis=0), drawing.BLUE)
        picture.boxes(found.corners[partners < 0], drawing.YELLOW)
        picture.boxes(found.corners[partners >= 0], drawing.GREEN)
        return picture.jpeg()
