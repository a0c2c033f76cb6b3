"""What the training loop needs of a task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from slidewise.probes.dense.examples import Example, Found
from slidewise.probes.dense.model import Model
from slidewise.probes.scoring.intervals import Estimate


@dataclass
class Verdict:
    """How a model did on some images."""

    scores: dict[tuple[str, str | None], Estimate]  # by metric and class; None is the whole
    columns: tuple[str, ...]
    lines: list[tuple[Any, ...]]  # one for each image
    each: list[float]  # each image's own score
    pictures: list[tuple[str, bytes]] = field(default_factory=list)  # captions and JPEGs
    details: dict[str, Any] = field(default_factory=dict)


class Task(ABC):
    metric: str  # which chooses the model
    method: str  # for the report, as is `legend`
    legend: str
    found: Found
    shape: dict[str, Any]  # the task's part of a `Blueprint`

    @abstractmethod
    def draw(self, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        """One random training example: (S, S, 3) uint8, and its target."""

    @abstractmethod
    def loss(self, model: Model, images: Tensor, targets: list[Any]) -> Tensor: ...

    @abstractmethod
    def judge(self, model: Model, examples: list[Example], tune: bool = False, pictures: int = 0) -> Verdict:
        """With `tune`, which is for validation images, a task may set the model's threshold."""


def unit(examples: list[Example]) -> str:
    return "image" if all(example.group == example.id for example in examples) else "patient"


def spaced(scores: list[float], count: int) -> list[int]:
    """Rows from the worst to the best, evenly spaced in rank, so that the pictures flatter nobody."""
    ranks = np.linspace(0, len(scores) - 1, min(count, len(scores))).round().astype(int)
    return np.argsort(scores, kind="stable")[ranks].tolist()
