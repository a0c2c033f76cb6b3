"""What the training loop needs of a task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from slidewise.probes.dense.examples import Example, Found
from slidewise.probes.dense.model import TaskModel
from slidewise.probes.scoring.intervals import Estimate, Resamples, Score
from slidewise.probes.scoring.results import Calibration
from slidewise.probes.scoring.rows import ScoresOf


@dataclass
class Assessment:
    """How a model did on some images."""

    scores: dict[tuple[str, str | None], Estimate]  # by metric and class; the class None stands for all
    columns: tuple[str, ...]  # of `lines`
    lines: list[tuple[Any, ...]]  # one for each image
    each: list[float]  # each image's own score
    rescore: ScoresOf  # the scores over all classes of some of the images: by site, or to pair with another encoder
    pictures: list[tuple[str, bytes]] = field(default_factory=list)  # captions and JPEGs
    details: dict[str, Any] = field(default_factory=dict)  # plain values, for results.json
    calibration: Calibration | None = None


class TuningTask(ABC):
    """A task's examples, its loss and its score."""

    metric: str  # the score that chooses the weights
    method: str  # for the report: what was trained, and how it is scored
    legend: str  # for the report: what its pictures show
    found: Found
    spec_fields: dict[str, Any]  # the task's part of a `ModelSpec`

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        """One random training example: (S, S, 3) uint8 pixels, and their target."""

    @abstractmethod
    def loss(self, model: TaskModel, images: Tensor, targets: list[Any]) -> Tensor:
        """The loss of a batch of what `draw` gave."""

    @abstractmethod
    def assess(
        self, model: TaskModel, examples: list[Example], tune_threshold: bool = False, pictures: int = 0
    ) -> Assessment:
        """Score the model on some images.

        Args:
            model: The model, in evaluation mode.
            examples: The validation or the test images.
            tune_threshold: Let the task set the model's threshold. This is for validation images only.
            pictures: How many of the images to picture with their predictions.
        """


def group_unit(examples: list[Example]) -> str:
    """What the examples are grouped by, in a word."""
    return "image" if all(example.group == example.id for example in examples) else "patient"


def resamples_of(examples: list[Example]) -> Resamples:
    """The resamples of the examples' patients, which are the same for every encoder."""
    return Resamples(np.array([example.group for example in examples]), group_unit(examples))


def estimates(scores: Mapping[tuple[str, str | None], Score]) -> dict[tuple[str, str | None], Estimate]:
    """The headline values and intervals of the scores that the images give."""
    found = {key: score.estimate() for key, score in scores.items()}
    return {key: estimate for key, estimate in found.items() if estimate}


def evenly_ranked(scores: list[float], count: int) -> list[int]:
    """`count` rows from the worst score to the best, evenly spaced in rank, so that the pictures are a fair sample."""
    ranks = np.linspace(0, len(scores) - 1, min(count, len(scores))).round().astype(int)
    return np.argsort(scores, kind="stable")[ranks].tolist()
