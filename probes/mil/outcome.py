"""What a cross-validation found, before it is written down."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from slidewise.probes.cohort.folds import Fold
from slidewise.probes.mil.cutoffs import called
from slidewise.probes.mil.labelled import LabelledBags
from slidewise.probes.mil.models import Ensemble
from slidewise.probes.scoring.classes import Outcome
from slidewise.probes.scoring.measured import Answers, by_patient
from slidewise.probes.scoring.results import Result


@dataclass(frozen=True)
class Fit:
    """One model's networks on one encoder's features. Each list has an entry for each fold."""

    entry: tuple[str, str | None]  # the encoder, and the model where the run has several
    ensemble: Ensemble
    tested: list[np.ndarray]  # (test bags, classes) log-probabilities, or (test bags, 1) values or risks
    losses: list[np.ndarray]  # (epochs, 2): training, validation
    best_epochs: list[int]
    cutoffs: list[float | None]  # the threshold for `sensitivity`, or the training patients' median risk
    cutoff: float | None  # the same for the mean answer of all folds' networks


@dataclass(frozen=True)
class CrossValidation:
    """The bags, their folds, the networks, and the scores."""

    cohort: LabelledBags
    folds: list[Fold]
    fits: dict[str, Fit]  # by the name in the result: "ENCODER", or with several models "ENCODER, MODEL"
    result: Result

    @property
    def tests(self) -> np.ndarray:
        """(n, 2): the fold and the bag of each prediction, in the order of `Fit.tested`."""
        return np.array([(number, bag) for number, fold in enumerate(self.folds) for bag in fold.test])

    def outcomes(self, name: str) -> list[Outcome]:
        """A classifier's predictions in each fold."""
        labels = self.cohort.dataset.labels
        fit = self.fits[name]
        found = []
        networks = fit.ensemble.networks
        for fold, tested, cutoff, network in zip(self.folds, fit.tested, fit.cutoffs, networks, strict=True):
            probabilities = np.exp(tested)
            predicted = called(probabilities, labels.names, cutoff, network.objective.shares)
            found.append(Outcome(labels.codes[fold.test], predicted, log_odds(tested), probabilities=probabilities))
        return found

    def answers(self, name: str) -> list[Answers]:
        """The predicted value or risk of each patient, in each fold."""
        assert self.result.design
        fit = self.fits[name]
        found = []
        for fold, tested, cutoff in zip(self.folds, fit.tested, fit.cutoffs, strict=True):
            own = by_patient(self.cohort.dataset, self.result.design.groups, fold.test, tested[:, 0])
            found.append(own if cutoff is None else Answers(own.rows, own.predicted, own.predicted > cutoff))
        return found


def log_odds(log_probabilities: np.ndarray) -> np.ndarray:
    """Each class's log-odds against the rest. They rank bags as probabilities do, but do not tie near 1."""
    classes = range(log_probabilities.shape[1])
    return log_probabilities - np.stack([logsumexp(np.delete(log_probabilities, c, 1), 1) for c in classes], 1)
