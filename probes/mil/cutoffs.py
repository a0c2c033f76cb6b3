"""Where a probability becomes a positive call, and a risk a high one. Test bags never decide either."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slidewise.probes.scoring.metrics import positive_class

CLASS_SHARES = "class_shares"  # a key of a saved model's details: (folds, classes)
CALLED_BY_SHARE = "The class whose probability is the largest multiple of its share in training is called."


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


def mean_shares(details: Mapping[str, Any]) -> list[float] | None:
    """Each class's share of a saved model's training bags, over all folds. None if its answers are not corrected."""
    return np.mean(details[CLASS_SHARES], 0).tolist() if CLASS_SHARES in details else None


def called(
    probabilities: np.ndarray, classes: Sequence[str], threshold: float | None, shares: Sequence[float] | None = None
) -> np.ndarray:
    """The class that is called for each row of probabilities.

    Args:
        probabilities: (..., classes).
        classes: Their names.
        threshold: If given, the positive one of two classes is called from this probability on.
        shares: Of the classes in training. Without a threshold, the class whose probability is the largest multiple
            of its share is called, so that a rare class is not passed over. None calls the likeliest class.
    """
    positive = positive_class(classes)
    if threshold is None or positive is None:
        return (probabilities if shares is None else probabilities / np.array(shares)).argmax(-1)
    return np.where(probabilities[..., positive] >= threshold, positive, 1 - positive)


def answer_columns(kind: str, classes: tuple[str, ...]) -> list[str]:
    """The columns in which a model of this kind of target answers."""
    return ["risk", "risk_group"] if kind == "survival" else ["predicted", *(f"p_{name}" for name in classes)]


def risk_group(is_high: bool) -> str:
    """The cell under `risk_group`."""
    return "high" if is_high else "low"
