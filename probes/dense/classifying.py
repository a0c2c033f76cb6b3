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
from slidewise.engine.core.text import some
from slidewise.engine.encoders.presets import Preset
from slidewise.engine.inputs.splits import SPLITS
from slidewise.engine.slides.images import read_patch
from slidewise.probes.cohort.classes import check_spelling
from slidewise.probes.cohort.table import MAX_CLASSES, Categorical
from slidewise.probes.dense.crops import turned
from slidewise.probes.dense.examples import Example, Found
from slidewise.probes.dense.model import Model
from slidewise.probes.dense.pictures import Picture
from slidewise.probes.dense.settings import Classify
from slidewise.probes.dense.task import Task, Verdict, spaced, unit
from slidewise.probes.scoring import metrics
from slidewise.probes.scoring.intervals import Estimate, over_groups

BATCH = {"cpu": 8, "cuda": 32}  # a CPU is faster while the activations stay in its cache
PICTURE_PX = 224
SAME_SIZE = 1.05


def fitted(pixels: np.ndarray, preset: Preset) -> np.ndarray:
    """Resized once to the encoder's input, as `embed` does."""
    size, kind = (preset.size, preset.size), Image.Resampling[preset.interpolation.upper()]
    return np.asarray(Image.fromarray(pixels).resize(size, kind))


@torch.no_grad()
def probabilities(model: Model, patches: Iterable[np.ndarray]) -> np.ndarray:
    """(N, classes), from patches of any size."""
    resized = (fitted(pixels, model.blueprint.preset) for pixels in patches)
    found = [torch.empty(0, len(model.blueprint.classes), device=model.mean.device)]
    while batch := list(islice(resized, BATCH[model.mean.device.type])):
        found.append(model(model.images(np.stack(batch))).softmax(1))
    if not (whole := torch.cat(found).cpu()).isfinite().all():
        raise SlideError("the model's output is not finite")
    return whole.numpy()


def _read(example: Example) -> np.ndarray:
    try:
        return read_patch(example.source.path)
    except SlideError as error:
        raise SlidewiseError(f"{example.source.path} cannot be read: {error}.") from error


class Classifying(Task):
    metric = "accuracy"
    method = (
        "A linear layer on the encoder, trained whole with cross-entropy on patches resized to the encoder's input. "
        "F1 and AUC are means over the classes."
    )
    legend = "Each caption gives the true class, then the predicted one and its probability."

    def __init__(self, found: Found, settings: Classify, preset: Preset) -> None:
        self.found, self.preset = found, preset
        found.examples = [replace(example, size=_read(example).shape[1::-1]) for example in found.examples]
        found.classes = classes = Categorical.of([example.label for example in found.examples]).names
        check_spelling(classes)
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise SlidewiseError(
                f"There must be 2 to {MAX_CLASSES} classes, and there are {len(classes):,}: {some(classes)}. "
                "A patch's class is its folder, unless --labels gives it."
            )
        for part in SPLITS:
            if lacking := sorted(set(classes) - {example.label for example in found.subset(part)}):
                if part == "train":
                    raise SlidewiseError(f"No training image has the class {some(lacking)}.")
                found.warnings.append(f"No {part} image has the class {some(lacking)}, so means leave it out.")
        self.training, self.codes = found.subset("train"), {name: code for code, name in enumerate(classes)}
        self.shape = self._scale(settings.slide_mpp)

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
        return turned(fitted(_read(example), self.preset), int(rng.integers(8))), self.codes[example.label or ""]

    def loss(self, model: Model, images: Tensor, targets: list[Any]) -> Tensor:
        return functional.cross_entropy(model(images).float(), model.put(np.array(targets)))

    def judge(self, model: Model, examples: list[Example], tune: bool = False, pictures: int = 0) -> Verdict:
        classes, chances = self.found.classes, probabilities(model, map(_read, examples))
        truth, predicted = np.array([self.codes[example.label or ""] for example in examples]), chances.argmax(1)
        scores = {
            (metric, None if code is None else classes[code]): Estimate(value)
            for (metric, code), value in metrics.classification(truth, predicted, chances).items()
            if not np.isnan(value)
        }
        right = (predicted == truth).astype(float)
        scores["accuracy", None] = over_groups(right, np.array([each.group for each in examples]), unit(examples))
        lines = [
            (example.label, classes[code], *row)
            for example, code, row in zip(examples, predicted, chances.tolist(), strict=True)
        ]
        verdict = Verdict(scores, ("class", "predicted", *(f"p_{name}" for name in classes)), lines, right.tolist())
        verdict.details["confusion"] = metrics.confusion(truth, predicted, len(classes)).tolist()
        for row in spaced(chances[np.arange(len(truth)), truth].tolist(), pictures):
            example = examples[row]
            caption = f"{example.id}: {example.label} → {classes[predicted[row]]} ({chances[row].max():.2f})"
            verdict.pictures.append((caption, Picture(_read(example), example.size, PICTURE_PX).jpeg()))
        return verdict
