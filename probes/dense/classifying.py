"""Patch classification with every weight trained: the baseline that the probes are held against."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import some
from slidewise.engine.encoders.presets import Preset
from slidewise.engine.inputs.splits import SPLITS
from slidewise.engine.slides.images import read_patch
from slidewise.engine.slides.supervised import SlideReader
from slidewise.probes.cohort.classes import check_spelling
from slidewise.probes.cohort.table import MAX_CLASSES, Categorical
from slidewise.probes.dense.crops import flip_and_rotate
from slidewise.probes.dense.examples import Example, Found
from slidewise.probes.dense.model import TaskModel
from slidewise.probes.dense.settings import Classify
from slidewise.probes.dense.task import Assessment, TuningTask, estimates, evenly_ranked, resamples_of
from slidewise.probes.report.overlays import Overlay
from slidewise.probes.scoring import metrics
from slidewise.probes.scoring.classes import Outcome, calibration, class_scores
from slidewise.probes.scoring.intervals import Resamples, Score
from slidewise.probes.scoring.rows import PAIRED

BATCH = {"cpu": 8, "cuda": 32}  # a CPU is faster while the activations stay in its cache
PICTURE_PX = 224
SAME_SIZE = 1.05  # patches whose spans differ by less than this factor have the same scale


def _resized(pixels: np.ndarray, preset: Preset) -> np.ndarray:
    """Resized once to the encoder's input, as `embed` does."""
    interpolation = Image.Resampling[preset.interpolation.upper()]
    return np.asarray(Image.fromarray(pixels).resize((preset.size, preset.size), interpolation))


@torch.no_grad()
def classify_patches(model: TaskModel, patches: Iterable[np.ndarray]) -> np.ndarray:
    """The (N, classes) probabilities of patches, which may have any size."""
    resized = (_resized(pixels, model.spec.preset) for pixels in patches)
    found = [torch.empty(0, len(model.spec.classes), device=model.device)]
    while batch := list(islice(resized, BATCH[model.device.type])):
        found.append(model(model.images(np.stack(batch))).softmax(1))
    whole = torch.cat(found).cpu()
    if not whole.isfinite().all():
        raise SlideError("the model's output is not finite")
    return whole.numpy()


def _read(example: Example, reader: SlideReader | None = None) -> np.ndarray:
    """With a `reader`, the patch is decoded in its child process. A patch that has once passed there needs none."""
    try:
        return reader.worker.call(read_patch, example.source.path) if reader else read_patch(example.source.path)
    except SlideError as error:
        raise SlidewiseError(f"{example.source.path} cannot be read: {error}.") from error


class ClassificationTask(TuningTask):
    """Give each patch one class."""

    metric = "accuracy"
    method = (
        "A linear layer on the encoder, trained whole with cross-entropy on patches resized to the encoder's input."
    )
    legend = "Each caption gives the true class, then the predicted one and its probability."

    def __init__(self, found: Found, settings: Classify, preset: Preset, reader: SlideReader) -> None:
        self.found = found
        self.preset = preset
        found.examples = [replace(example, size=_read(example, reader).shape[1::-1]) for example in found.examples]
        found.classes = classes = Categorical.of([example.label for example in found.examples]).names
        check_spelling(classes)
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise SlidewiseError(
                f"There must be 2 to {MAX_CLASSES} classes, and there are {len(classes):,}: {some(classes)}. "
                "A patch's class is its folder, unless --labels gives it."
            )
        for part in SPLITS:
            lacking = sorted(set(classes) - {example.label for example in found.subset(part)})
            if lacking:
                if part == "train":
                    raise SlidewiseError(f"No training image has the class {some(lacking)}.")
                text = f"No {part} image has the class {some(lacking)}, so means leave it out."
                found.warnings.append(Notice("missing-class", text))
        self.training = found.subset("train")
        self.codes = {name: code for code, name in enumerate(classes)}
        self.spec_fields = self._scale(settings.slide_mpp)

    def _scale(self, slide_mpp: float | None) -> dict[str, Any]:
        """A slide can be cut into tiles like the patches only if they all span the same microns."""
        scales = np.array([example.source.mpp or slide_mpp or np.nan for example in self.training])
        microns = np.array([example.size for example in self.training]) * scales[:, None]
        if microns.max() <= SAME_SIZE * microns.min():  # never true of NaN
            mpp = float(np.median(scales))
            return {"mpp": mpp, "tile": round(float(np.median(microns)) / mpp)}
        why = "state no scale (see --slide-mpp)" if np.isnan(scales).any() else "are not squares of one size"
        self.found.notes.append(f"The patches {why}, so this model will take patches and refuse whole slides.")
        return {"mpp": None}

    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        example = self.training[rng.integers(len(self.training))]
        pixels = _resized(_read(example), self.preset)
        return flip_and_rotate(pixels, int(rng.integers(8))), self.codes[example.label or ""]

    def loss(self, model: TaskModel, images: Tensor, targets: list[Any]) -> Tensor:
        return functional.cross_entropy(model(images).float(), model.tensor(np.array(targets)))

    def assess(
        self, model: TaskModel, examples: list[Example], tune_threshold: bool = False, pictures: int = 0
    ) -> Assessment:
        classes = self.found.classes
        probabilities = classify_patches(model, map(_read, examples))
        truth = np.array([self.codes[example.label or ""] for example in examples])
        predicted = probabilities.argmax(1)
        outcome = Outcome(truth, predicted, probabilities, probabilities=probabilities)
        scores = estimates(class_scores(resamples_of(examples), [np.arange(len(truth))], [outcome], classes))

        def rescore(resamples: Resamples, rows: np.ndarray) -> dict[str, Score]:
            found = class_scores(resamples, [rows], [outcome.take(rows)], classes)
            return {metric: found[metric, None] for metric in PAIRED}

        right = (predicted == truth).astype(float)
        lines = [
            (example.label, classes[code], *row)
            for example, code, row in zip(examples, predicted, probabilities.tolist(), strict=True)
        ]
        assessment = Assessment(
            scores, ("class", "predicted", *(f"p_{name}" for name in classes)), lines, right.tolist(), rescore
        )
        assessment.calibration = calibration(outcome, classes)
        assessment.details["confusion"] = metrics.confusion(truth, predicted, len(classes)).tolist()
        for row in evenly_ranked(probabilities[np.arange(len(truth)), truth].tolist(), pictures):
            example = examples[row]
            caption = f"{example.id}: {example.label} → {classes[predicted[row]]} ({probabilities[row].max():.2f})"
            picture = Overlay(Image.fromarray(_read(example)), example.size, PICTURE_PX)
            assessment.pictures.append((caption, picture.jpeg()))
        return assessment
