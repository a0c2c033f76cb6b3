"""Where a probability becomes a positive call, and a risk a high one. Test bags never decide either."""

import math
from collections.abc import Sequence

import numpy as np

from slidewise.probes.scoring.metrics import positive_class


def threshold_for(sensitivity: float, probabilities: np.ndarray, truth: np.ndarray, classes: Sequence[str]) -> float:
    """The highest probability from which this share of the positive bags is called positive.

    Args:
        sensitivity: The share.
        probabilities: (n, 2), of validation bags.
        truth: (n,) their classes, of which at least one is positive.
        classes: The two classes' names.
    """
    positive = positive_class(classes)
    falling = np.sort(probabilities[truth == positive, positive])[::-1]
    return float(falling[math.ceil(round(sensitivity * len(falling), 9)) - 1])


def called(probabilities: np.ndarray, classes: Sequence[str], threshold: float | None) -> np.ndarray:
    """The class of each row of (..., classes): the likeliest, or the positive one from `threshold` on."""
    positive = positive_class(classes)
    if threshold is None or positive is None:
        return probabilities.argmax(-1)
    return np.where(probabilities[..., positive] >= threshold, positive, 1 - positive)


def answer_columns(kind: str, classes: tuple[str, ...]) -> list[str]:
    """The columns in which a model of this kind of target answers."""
    return ["risk", "risk_group"] if kind == "survival" else ["predicted", *(f"p_{name}" for name in classes)]


def risk_group(is_high: bool) -> str:
    """The cell under `risk_group`."""
    return "high" if is_high else "low"
