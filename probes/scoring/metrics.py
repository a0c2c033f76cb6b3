"""Scores of predictions and of retrieved neighbours. NaN stands for a score that the rows cannot give."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from slidewise.probes.scoring.intervals import known_mean, ratio

Scores = dict[tuple[str, int | None], np.ndarray]  # by metric and class; None is the whole
# Counts rows by their bins: (bins, size) -> (size,) for the data, or (size, resamples) for many resamples at once.
Tally = Callable[[np.ndarray, int], np.ndarray]

NEGATIVE_CLASS = re.compile(
    r"(0|0\.0|-|-1|n|no|false|neg|negative|normal|benign|healthy|control|absent|mss|pmmr|low|other)"
    r"|(no|not|normal|benign|low)[ _-].*|non.+|.*[ _-](neg|negative|low|normal)|.*-"
    r"|.*(wt|wild[ _-]?type)|un(methylated|mutated|amplified)|living|alive|msi[ _-]?l|hrp",
    re.IGNORECASE,
)


def count_rows(bins: np.ndarray, size: int) -> np.ndarray:
    """The `Tally` of the data as they are."""
    return np.bincount(bins, minlength=size).astype(float)


def positive_class(classes: Sequence[str]) -> int | None:
    """Of two classes, the one that sensitivity is about: the second, unless only its name says normal or negative."""
    if len(classes) != 2:
        return None
    first, second = (bool(NEGATIVE_CLASS.fullmatch(name)) for name in classes)
    return 0 if second and not first else 1


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """(true class, predicted class) counts."""
    return np.bincount(truth * classes + predicted, minlength=classes**2).reshape(classes, classes)


def ranks(values: np.ndarray) -> np.ndarray:
    """From 1, and ties share their mean: SciPy's `rankdata`, without the third of a second that it takes to import."""
    distinct, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.full(len(values), np.nan) if np.isnan(distinct).any() else (counts.cumsum() - (counts - 1) / 2)[places]


def auc(positive: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive outscores a negative, a tie counting half."""
    return float(areas(positive, scores)[0])


def areas(
    positive: np.ndarray, scores: np.ndarray, tally: Tally = count_rows, max_steps: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The areas under the ROC curve and under the precision-recall curve, the second as average precision.

    Args:
        positive: (N,) bool.
        scores: (N,), higher for the rows that seem more positive.
        tally: Counts the rows.
        max_steps: Join neighbouring scores until the curves have at most so many steps, which is quicker to resample.
    """
    distinct, steps = np.unique(-scores, return_inverse=True)
    if max_steps and len(distinct) > max_steps:
        steps = _joined_steps(positive, steps, max_steps)
    size = int(steps.max()) + 1
    counts = tally(steps + size * positive, 2 * size)
    if np.isnan(distinct[-1]):
        counts = counts * np.nan
    negatives, positives = counts[:size], counts[size:]
    found = positives.cumsum(0)
    false = negatives.cumsum(0)
    pairs = found[-1] * false[-1]
    roc = ratio((negatives * (found - positives / 2)).sum(0), pairs)
    precision = found / np.maximum(found + false, 1)
    return roc, ratio((positives * precision).sum(0), np.where(pairs > 0, found[-1], 0))


def auprc_by_chance(positive: np.ndarray) -> float:
    """The mean average precision of random scores. On few rows it is far above the positives' share."""
    rows = len(positive)
    count = int(positive.sum())
    if not 0 < count < rows:
        return np.nan
    harmonic = (1 / np.arange(1, rows + 1)).sum()
    return float((count - 1 + harmonic * (rows - count) / rows) / (rows - 1))


def _joined_steps(positive: np.ndarray, steps: np.ndarray, most: int) -> np.ndarray:
    """Steps are cut only where the classes meet, so that the few errors of a good model stay apart."""
    shares = np.bincount(steps, positive) / np.bincount(steps)
    cuts = 1 + np.flatnonzero((np.diff(shares) != 0) | (shares[1:] % 1 != 0))
    if len(cuts) >= most:
        cuts = cuts[np.linspace(0, len(cuts) - 1, most - 1).round().astype(int)]
    return np.searchsorted(cuts, steps, "right")


def classification(
    truth: np.ndarray,
    predicted: np.ndarray,
    scores: np.ndarray,
    tally: Tally = count_rows,
    max_steps: int | None = None,
) -> Scores:
    """Each class's scores against the rest, and their means over the classes that `truth` holds.

    Args:
        truth: (N,) classes, numbered from 0.
        predicted: (N,) the same.
        scores: (N, classes), which rank the rows for each class.
        tally: Counts the rows.
        max_steps: As for `areas`.
    """
    classes = scores.shape[1]
    present = np.unique(truth).tolist()
    wrong, right = np.split(tally(truth + classes * (truth == predicted), 2 * classes).astype(float), 2)
    total = (right + wrong).sum(0)
    found: Scores = {("accuracy", None): ratio(right.sum(0), total)}

    actual = (right + wrong)[present]
    right = right[present]
    called = tally(predicted, classes)[present]
    curves = np.array([areas(truth == code, scores[:, code], tally, max_steps) for code in present])
    by_class = {
        "precision": right / np.maximum(called, 1),
        "recall": ratio(right, actual),
        "specificity": 1 - ratio(called - right, total - actual),
        "f1": ratio(2 * right, actual + called),
        "auc": curves[:, 0],
        "auprc": curves[:, 1],
    }
    by_class["sensitivity"] = by_class["recall"]
    for metric, values in by_class.items():
        values = np.where(actual > 0, values, np.nan)  # a resample may lack a class
        found[metric, None] = known_mean(values)
        found |= {(metric, code): value for code, value in zip(present, values, strict=True)}
    found["balanced_accuracy", None] = found["recall", None]
    return found


def retrieval(truth: np.ndarray, neighbours: np.ndarray, k: int) -> dict[str, np.ndarray]:
    """Whether each query succeeds. `neighbours` is (Q, k or more) classes, nearest first, and -1 where none is left.

    The strict majority is of the neighbours that exist. A tie for the plurality goes to the nearest.
    """
    top = neighbours[:, :k]
    exists, same = top >= 0, top == truth[:, None]
    width = int(top.max(initial=0)) + 2
    cells = np.arange(len(top))[:, None] * width + top + 1
    votes = np.bincount(cells.ravel(), exists.ravel(), len(top) * width)[cells]
    return {
        f"acc@{k}": same.any(1),
        f"mmv@{k}": 2 * same.sum(1) > exists.sum(1),
        f"mmv_plurality@{k}": same[np.arange(len(top)), votes.argmax(1)],
    }


def best_marginal_fraction(accuracies: dict[float, float]) -> tuple[float, float] | None:
    """The fraction reached by the steepest step in accuracy, and that step's slope."""
    if len(fractions := sorted(accuracies)) < 2:
        return None
    slopes = np.diff([accuracies[fraction] for fraction in fractions]) / np.diff(fractions)
    return fractions[slopes.argmax() + 1], float(slopes.max())
