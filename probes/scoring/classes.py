"""A classifier's predictions, scored on every resample of the patients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from slidewise.probes.scoring import metrics
from slidewise.probes.scoring.intervals import RESAMPLES, Resamples, Score, known_mean
from slidewise.probes.scoring.results import Calibration

ScoreKey = tuple[str, str | None]  # the metric and the class; None is the whole

MAX_STEPS = 128  # of a resampled ROC or precision-recall curve. The headline value is always exact
OF_THE_POSITIVE_CLASS = ("auprc", "sensitivity", "specificity")
# The means over classes whose parts differ much between a rare class and a common one, with the metric of those parts.
CLASS_MEANS = {name: name for name in ("precision", "recall", "f1", *OF_THE_POSITIVE_CLASS)}
CLASS_MEANS["balanced_accuracy"] = "recall"
CALIBRATION_BINS = 10
FEWEST_IN_A_BIN = 10  # a bin with fewer predictions, or with under 1% of all, joins the next


@dataclass(frozen=True)
class Outcome:
    """What one fit predicted for its test rows."""

    truth: np.ndarray  # (n,) classes, numbered from 0
    predicted: np.ndarray  # (n,)
    scores: np.ndarray  # (n, classes), which rank the rows for each class
    converged: bool | None = None
    probabilities: np.ndarray | None = None  # (n, classes), where the model gives them

    def take(self, rows: np.ndarray) -> "Outcome":
        """These predictions, without their probabilities."""
        return Outcome(self.truth[rows], self.predicted[rows], self.scores[rows], self.converged)


def together(outcomes: Sequence[Outcome]) -> Outcome:
    """Several fits' predictions as one. It has converged if all have."""
    known = [each.probabilities for each in outcomes if each.probabilities is not None]
    return Outcome(
        np.concatenate([each.truth for each in outcomes]),
        np.concatenate([each.predicted for each in outcomes]),
        np.concatenate([each.scores for each in outcomes]),
        None if outcomes[0].converged is None else all(each.converged for each in outcomes),
        np.concatenate(known) if known else None,
    )


def class_scores(
    resamples: Resamples, tests: Sequence[np.ndarray], outcomes: Sequence[Outcome], classes: Sequence[str]
) -> dict[ScoreKey, Score]:
    """Every score of a classifier, as the mean over its fits. Those of the whole come first.

    Args:
        resamples: They must cover the rows of all `tests`.
        tests: The rows that each fit was tested on.
        outcomes: What each fit predicted for them.
        classes: The classes' names.
    """
    fits = [_resampled(resamples, test, outcome) for test, outcome in zip(tests, outcomes, strict=True)]
    trials = _trials(resamples, np.concatenate(tests), np.concatenate([each.truth for each in outcomes]))
    missing = np.full(1 + RESAMPLES, np.nan)
    keys = sorted({key: None for fit in fits for key in fit}, key=lambda key: -1 if key[1] is None else key[1])
    lines = {key: np.array([fit.get(key, missing) for fit in fits]) for key in keys}
    for mean, part in CLASS_MEANS.items():
        by_class = [_filled(own) for (metric, code), own in lines.items() if metric == part and code is not None]
        lines[mean, None] = known_mean(np.array(by_class))
    found: dict[ScoreKey, Score] = {}
    for (metric, code), values in lines.items():
        label = None if code is None else classes[code]
        found[metric, label] = resamples.score(values, trials=trials.get((metric, code)))
    for mean, part in CLASS_MEANS.items():
        parts = tuple(found[part, name] for name in classes if (part, name) in found)
        found[mean, None] = replace(found[mean, None], parts=parts)
    positive = metrics.positive_class(classes)
    if positive is not None:
        for metric in OF_THE_POSITIVE_CLASS:
            found[metric, None] = found.get((metric, classes[positive])) or resamples.score(missing)
    return found


def _resampled(resamples: Resamples, test: np.ndarray, outcome: Outcome) -> metrics.Scores:
    """The resamples' curves are coarse, so their areas are moved by what that does to the data's own."""
    predictions = outcome.truth, outcome.predicted, outcome.scores
    exact = metrics.classification(*predictions)
    coarse = metrics.classification(*predictions, partial(resamples.tally, test), MAX_STEPS)
    return {key: values - values[0] + exact[key] for key, values in coarse.items()}


def _filled(lines: np.ndarray) -> np.ndarray:
    """One class's (fits, 1 + RESAMPLES) scores, also for the resamples that lack the class in some fit.

    The class's mean over the other fits stands in, or else its score on the data. Leaving it out would turn a balanced
    accuracy into the recall of the common class.
    """
    of_data = lines[:, :1]
    of_others = known_mean(lines)
    stand_in = np.where(np.isnan(of_others) | np.isnan(of_data), of_data, of_others)
    return np.where(np.isnan(lines), stand_in, lines)


def _trials(resamples: Resamples, rows: np.ndarray, truth: np.ndarray) -> dict[tuple[str, int | None], int]:
    """How many independent patients, or pairs of them, each score rests on. The rarest class limits a mean."""
    present = np.unique(truth).tolist()
    found: dict[tuple[str, int | None], int] = {}
    for code in present:
        own = resamples.groups_in(rows[truth == code])
        others = resamples.groups_in(rows[truth != code])
        found |= {(metric, code): own for metric in ("precision", "recall", "sensitivity", "f1")}
        found |= {("specificity", code): others, ("auc", code): min(own, others), ("auprc", code): min(own, others)}
    balanced = len(present) * min(found["recall", code] for code in present)
    for metric in ("precision", "recall", "sensitivity", "specificity", "f1", "balanced_accuracy"):
        found[metric, None] = min(resamples.count, balanced)
    for metric in ("auc", "auprc"):
        found[metric, None] = min(resamples.count, balanced // 2)
    return found


def calibration(outcome: Outcome, classes: Sequence[str]) -> Calibration | None:
    """Of the positive class's probability or, with more than two classes, of the likeliest class's."""
    if outcome.probabilities is None:
        return None
    positive = metrics.positive_class(classes)
    about = outcome.probabilities.argmax(1) if positive is None else np.full(len(outcome.truth), positive)
    stated = outcome.probabilities[np.arange(len(about)), about]
    bins = _calibration_bins(stated)
    counts = np.bincount(bins)
    observed = np.bincount(bins, outcome.truth == about) / counts
    label = None if positive is None else classes[positive]
    return Calibration(np.bincount(bins, stated) / counts, observed, counts, label)


def _calibration_bins(stated: np.ndarray) -> np.ndarray:
    """Each probability's bin, numbered from 0. The share that came true among a handful would be only noise."""
    bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], stated)
    fewest = max(min(FEWEST_IN_A_BIN, len(stated) // 3), len(stated) // 100, 1)
    starts = []  # of the joined bins, but for the first
    done = 0
    for number, so_far in enumerate(np.bincount(bins).cumsum().tolist()):
        if so_far - done >= fewest and len(stated) - so_far >= fewest:
            starts.append(number + 1)
            done = so_far
    return np.searchsorted(starts, bins, "right")
