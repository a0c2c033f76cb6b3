"""Make a network's probabilities fit the class shares of its training cohort."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

PRIOR_VARIANCE = 1.0  # of each adjustment, so that a few validation bags cannot move it far


def adjustments(log_probabilities: np.ndarray, truth: np.ndarray, shares: Sequence[float]) -> np.ndarray:
    """(classes,): what to add to the logits for the lowest cross-entropy on the validation bags, under a normal prior.

    A network learns the few bags of a rare class by heart, and so gives that class too little on new bags. The bags
    are weighted to the training shares. Where they lack a class, nothing is adjusted.

    Args:
        log_probabilities: (n, classes), of the validation bags.
        truth: (n,) their classes.
        shares: Of each class in the training bags.
    """
    counts = np.bincount(truth, minlength=len(shares))
    if not counts.all():
        return np.zeros(len(shares))
    expected = len(truth) * np.array(shares)
    weights = (expected / counts)[truth]

    def loss_and_gradient(added: np.ndarray) -> tuple[float, np.ndarray]:
        adjusted = log_softmax(log_probabilities + added, 1)
        loss = -weights @ adjusted[np.arange(len(truth)), truth] + added @ added / (2 * PRIOR_VARIANCE)
        return loss, weights @ np.exp(adjusted) - expected + added / PRIOR_VARIANCE

    return minimize(loss_and_gradient, np.zeros(len(shares)), jac=True).x
