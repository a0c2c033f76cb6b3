"""What a cross-validation found, before it is written down."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from slidewise.probes.cohort.folds import Fold
from slidewise.probes.mil.labelled import LabelledBags
from slidewise.probes.mil.models import Ensemble
from slidewise.probes.scoring.results import Result


@dataclass(frozen=True)
class EncoderFit:
    """One encoder's networks. Each list has an entry for each fold."""

    ensemble: Ensemble
    tested: list[np.ndarray]  # (test bags, classes) log-probabilities
    losses: list[np.ndarray]  # (epochs, 2): training, validation
    best_epochs: list[int]


@dataclass(frozen=True)
class CrossValidation:
    """The bags, their folds, each encoder's networks, and the scores."""

    cohort: LabelledBags
    folds: list[Fold]
    fits: dict[str, EncoderFit]
    result: Result

    @property
    def tests(self) -> np.ndarray:
        """(n, 2): the fold and the bag of each prediction, in the order of `EncoderFit.tested`."""
        return np.array([(number, bag) for number, fold in enumerate(self.folds) for bag in fold.test])


def log_odds(log_probabilities: np.ndarray) -> np.ndarray:
    """Each class's log-odds against the rest. They rank bags as probabilities do, but do not tie near 1."""
    classes = range(log_probabilities.shape[1])
    return log_probabilities - np.stack([logsumexp(np.delete(log_probabilities, c, 1), 1) for c in classes], 1)
