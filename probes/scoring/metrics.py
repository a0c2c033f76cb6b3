"""Scores of predictions and of retrieved neighbours. NaN stands for a score that the rows cannot give."""

import numpy as np

Scores = dict[tuple[str, int | None], float]  # by metric and class; None is the whole


def confusion(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """(true class, predicted class) counts."""
    return np.bincount(truth * classes + predicted, minlength=classes**2).reshape(classes, classes)


def ranks(values: np.ndarray) -> np.ndarray:
    """From 1, and ties share their mean: SciPy's `rankdata`, without the third of a second that it takes to import."""
    distinct, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.full(len(values), np.nan) if np.isnan(distinct).any() else (counts.cumsum() - (counts - 1) / 2)[places]


def auc(positive: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive outscores a negative, a tie counting half."""
    if not 0 < (count := int(positive.sum())) < len(positive):
        return np.nan
    return float((ranks(scores)[positive].sum() - count * (count + 1) / 2) / (count * (len(positive) - count)))


def classification(truth: np.ndarray, predicted: np.ndarray, scores: np.ndarray) -> Scores:
    """`scores` is (N, classes). AUC is one against the rest; macro means are over the classes that `truth` holds."""
    matrix = confusion(truth, predicted, scores.shape[1])
    right, actual, called = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
    present = np.flatnonzero(actual).tolist()
    by_class = {
        "precision": [right[c] / max(called[c], 1) for c in present],
        "recall": [right[c] / actual[c] for c in present],
        "f1": [2 * right[c] / (actual[c] + called[c]) for c in present],
        "auc": [auc(truth == c, scores[:, c]) for c in present],
    }
    found: Scores = {("accuracy", None): float(right.sum() / len(truth))}
    for metric, values in by_class.items():
        found[metric, None] = float(np.mean(values))
        found |= {(metric, c): float(value) for c, value in zip(present, values, strict=True)}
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
