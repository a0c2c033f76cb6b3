"""What a network's outputs mean for each kind of target: its loss in training, and its answer afterwards.

The `truths` of a cohort are (N,) class numbers, (N,) values, or (N, 2) times and events. A `Label` is one bag's truth
in the form that the loss takes. It is made of Python numbers, so that no step copies to a GPU or waits for it.
"""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from slidewise.probes.cohort.targets import TargetKind

Label = Any
TIME_BINS = 4


class Objective(nn.Module):
    """Logits have a bag's outputs along their last axis. Any axes before it are tiles or bags."""

    outputs: ClassVar[int | None] = None  # None is one for each class
    shares: list[float] | None = None  # of each class in the training bags
    offsets: list[float] | None = None  # added to the classes' logits. A model of version 0.2.0 has neither

    def fit(self, truths: np.ndarray, train: np.ndarray) -> list[Label]:
        """Adapt to the training bags alone, and return every bag's label."""
        raise NotImplementedError

    def loss(self, logits: Tensor, label: Label) -> Tensor:
        """The loss of each row of logits."""
        raise NotImplementedError

    def validation_loss(self, logits: Tensor, label: Label) -> Tensor:
        """The loss by which the best epoch is chosen."""
        return self.loss(logits, label)

    def answers(self, logits: Tensor) -> Tensor:
        """Float64: the classes' log-probabilities, the value in its own units, or the risk."""
        raise NotImplementedError

    def average(self, answers: Tensor) -> Tensor:
        """The joint answer of several networks, which lie along the first axis."""
        return answers.mean(0)

    def output_of(self, label: Label) -> int:
        """The output that a label is most about, for networks with a branch for each."""
        return 0

    def epoch(self, truths: np.ndarray, train: np.ndarray, rng: np.random.Generator) -> list[int]:
        """The bags of one epoch, in order."""
        return rng.permutation(train).tolist()


class Classes(Objective):
    """Cross-entropy, with every class drawn equally often.

    The logits are therefore those of a balanced cohort. By Bayes' rule, adding the logarithm of each class's share
    gives those of the training cohort. These offsets are adjusted on the validation bags once training has ended.
    """

    def fit(self, truths: np.ndarray, train: np.ndarray) -> list[int]:
        self.shares = (np.bincount(truths[train]) / len(train)).tolist()
        self.offsets = np.log(self.shares).tolist()
        return truths.tolist()

    def loss(self, logits: Tensor, label: int) -> Tensor:
        return -logits.log_softmax(-1)[..., label]

    def validation_loss(self, logits: Tensor, label: int) -> Tensor:
        """Of the corrected probabilities. The raw ones would favour an epoch that neglects the rare class."""
        return -self.answers(logits)[..., label]

    def answers(self, logits: Tensor) -> Tensor:
        logits = logits.double()
        if self.offsets is not None:
            logits = logits + logits.new_tensor(self.offsets)
        return logits.log_softmax(-1)

    def average(self, answers: Tensor) -> Tensor:
        """The mean probabilities."""
        return answers.exp().mean(0)

    def output_of(self, label: int) -> int:
        return label

    def epoch(self, truths: np.ndarray, train: np.ndarray, rng: np.random.Generator) -> list[int]:
        weights = 1 / np.bincount(truths[train])[truths[train]]
        return rng.choice(train, len(train), p=weights / weights.sum()).tolist()


class Value(Objective):
    """Squared error, on the value standardised over the training bags."""

    outputs = 1
    mean: Tensor
    sd: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros((), dtype=torch.float64))
        self.register_buffer("sd", torch.ones((), dtype=torch.float64))

    def fit(self, truths: np.ndarray, train: np.ndarray) -> list[float]:
        mean = float(truths[train].mean())
        sd = float(truths[train].std())
        self.mean.fill_(mean)
        self.sd.fill_(sd)
        return ((truths - mean) / sd).tolist()

    def loss(self, logits: Tensor, label: float) -> Tensor:
        return (logits[..., 0] - label).square()

    def answers(self, logits: Tensor) -> Tensor:
        return logits.double() * self.sd + self.mean


class Survival(Objective):
    """Discrete-time hazards (Zadeh and Schmid 2021), in bins cut at the quartiles of the training bags' event times."""

    outputs = TIME_BINS

    def fit(self, truths: np.ndarray, train: np.ndarray) -> list[tuple[int, bool]]:
        times = truths[:, 0]
        events = truths[:, 1] > 0
        edges = np.quantile(times[train][events[train]], np.arange(1, TIME_BINS) / TIME_BINS)
        return list(zip(np.searchsorted(edges, times).tolist(), events.tolist(), strict=True))

    def loss(self, logits: Tensor, label: tuple[int, bool]) -> Tensor:
        """The negative log-likelihood of surviving the earlier bins, and of the event, or of none, in the last."""
        last, event = label
        survived = logsigmoid(-logits[..., :last]).sum(-1)
        return -(survived + logsigmoid(logits[..., last] if event else -logits[..., last]))

    def answers(self, logits: Tensor) -> Tensor:
        """Minus the sum of the probabilities of surviving each bin: from -4, the lowest risk, to 0."""
        return -logsigmoid(-logits.double()).cumsum(-1).exp().sum(-1, keepdim=True)

    def output_of(self, label: tuple[int, bool]) -> int:
        return label[0]


OBJECTIVES: dict[TargetKind, type[Objective]] = {"class": Classes, "value": Value, "survival": Survival}
