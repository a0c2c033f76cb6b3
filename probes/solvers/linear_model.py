"""A fitted logistic regression, on NumPy's arrays or torch's tensors. Applying a saved one needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from slidewise.kernels.arrays import Array, library, products, split

BLOCK_ROWS = 2048


@dataclass(frozen=True)
class LinearModel:
    """logits = (features - centre) @ weights.T + bias, on features as they are stored."""

    centre: Array  # (D,)
    weights: Array  # (classes, D)
    bias: Array  # (classes,)
    converged: bool
    iterations: int


def logits(models: Sequence[LinearModel], features: Array) -> Array:
    """(models, N, classes), in one pass over `features`."""
    xp = library(features)
    centre = models[0].centre
    weights = xp.concat([model.weights for model in models])
    bias = xp.concat([model.bias + model.weights @ (centre - model.centre) for model in models])
    found = xp.concat([products(block - centre, weights) + bias for block in split(features, BLOCK_ROWS)])
    return found.reshape(len(features), len(models), -1).swapaxes(0, 1)


def probabilities(model: LinearModel, features: Array) -> Array:
    """(N, classes): the softmax of the logits."""
    xp = library(features)
    found = logits([model], features)[0]
    odds = xp.exp(found - xp.amax(found, 1)[:, None])
    return odds / odds.sum(1)[:, None]
