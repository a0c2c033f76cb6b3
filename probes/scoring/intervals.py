"""Means with 95% intervals, and what each interval is over."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit


@dataclass(frozen=True)
class Estimate:
    mean: float
    sd: float | None = None
    ci95: tuple[float, float] | None = None
    n: int | None = None
    over: str | None = None  # what there are `n` of: draws, folds, patients, slides or tiles


def _interval(mean: float, error: float, count: int) -> tuple[float, float]:
    half = float(stdtrit(count - 1, 0.975) * error)
    return mean - half, mean + half


def over_repeats(values: Sequence[float] | np.ndarray, over: str) -> Estimate | None:
    """Student's interval over the repeats that have a value. It measures their variation only."""
    known = np.asarray(values)[~np.isnan(values)]
    if len(known) < 2:
        return Estimate(float(known[0])) if len(known) else None
    mean, sd = float(known.mean()), float(known.std(ddof=1))
    return Estimate(mean, sd, _interval(mean, sd / len(known) ** 0.5, len(known)), len(known), over)


def over_groups(values: np.ndarray, groups: np.ndarray, unit: str) -> Estimate:
    """The mean of a value for each row, with a cluster-robust interval: a patient's tiles are not independent."""
    mean = float(values.mean())
    sums = np.bincount(np.unique(groups, return_inverse=True)[1], values - mean)
    if (count := len(sums)) < 2:
        return Estimate(mean)
    error = (count / (count - 1) * np.square(sums).sum()) ** 0.5 / len(values)
    return Estimate(mean, None, _interval(mean, error, count), count, f"{unit}s")
