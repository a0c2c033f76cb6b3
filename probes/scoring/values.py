"""Scores of predicted values. Each takes (R, n) weights, such as those of resamples, and gives R scores."""

import numpy as np

from slidewise.probes.scoring.intervals import ratio

NO_SPREAD = 1e-12  # a variance this small, beside the mean square, is rounding


def pearson(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The correlation of two (n,) or (R, n) arrays. It is NaN where either is constant."""
    total = weights.sum(1, dtype=float)

    def mean(values: np.ndarray) -> np.ndarray:
        return ratio(weights @ values if values.ndim == 1 else np.einsum("rn,rn->r", weights, values), total)

    def variance(values: np.ndarray) -> np.ndarray:
        square = mean(values**2)
        found = square - mean(values) ** 2
        return np.where(found > NO_SPREAD * square, found, np.nan)

    truth = truth - np.median(truth[..., :100])  # near the mean, so that little is lost to rounding
    predicted = predicted - np.median(predicted[..., :100])
    covariance = mean(truth * predicted) - mean(truth) * mean(predicted)
    return np.clip(covariance / np.sqrt(variance(truth) * variance(predicted)), -1, 1)


def spearman(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The correlation of the ranks."""
    return pearson(_ranks(truth, weights), _ranks(predicted, weights), weights)


def mean_absolute_error(truth: np.ndarray, predicted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """In the values' own units."""
    return ratio(weights @ np.abs(truth - predicted), weights.sum(1, dtype=float))


def _ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(R, n): the ranks if each value were repeated as often as its weight says. Ties share their mean rank."""
    order = np.argsort(values)
    below = np.zeros((len(values) + 1, len(weights)))
    np.cumsum(weights.T[order], 0, out=below[1:])
    lower, not_higher = (np.searchsorted(values[order], values, side) for side in ("left", "right"))
    return (below[lower] + below[not_higher] + 1).T / 2
