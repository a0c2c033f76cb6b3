"""The linear probe that the clicked labels teach."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.store.features import SlideFeatures

TOLERANCE = 1e-4  # looser than that of `probe linear`, since somebody is waiting
MAX_ITERATIONS = 300
BLOCK_VALUES = 1 << 18  # of features, which stay in a core's cache from their reading to their product


@dataclass(frozen=True)
class Classifier:
    """logits = (features - centre) @ weights.T + bias"""

    classes: tuple[str, ...]
    centre: np.ndarray  # (D,)
    weights: np.ndarray  # (classes, D)
    bias: np.ndarray  # (classes,)

    def logits(self, slide: SlideFeatures) -> np.ndarray:
        """(N, classes) float32, for every tile of the slide."""
        rows = slide.rows
        if rows.shape[1] != len(self.centre):
            raise SlidewiseError(f"{slide.id} was embedded with other settings than the labelled slides.")
        logits = np.empty((len(rows), len(self.classes)), np.float32)
        step = max(1, BLOCK_VALUES // len(self.centre))
        for start in range(0, len(rows), step):
            block = rows[start : start + step]
            block -= self.centre
            logits[start : start + step] = block @ self.weights.T
        return logits + self.bias

    def probabilities(self, slide: SlideFeatures) -> np.ndarray:
        """(N, classes) float32, for every tile of the slide."""
        from scipy.special import softmax

        return softmax(self.logits(slide), axis=1)


def fit_classifier(features: Sequence[np.ndarray], labels: Sequence[str], classes: Sequence[str]) -> Classifier:
    """Fit the model of `probe linear`, with its default penalty, on a (D,) row of `features` for each label."""
    import torch

    from slidewise.probes.solvers.logistic import fit_logistic
    from slidewise.probes.solvers.settings import Linear

    if len({len(row) for row in features}) > 1:
        raise SlidewiseError("The labelled slides were embedded with different settings.")
    codes = torch.tensor([classes.index(label) for label in labels])
    settings = Linear(tolerance=TOLERANCE, max_iterations=MAX_ITERATIONS)
    [model] = fit_logistic(torch.from_numpy(np.stack(features)), codes, [np.arange(len(labels))], settings)
    return Classifier(tuple(classes), model.centre.numpy(), model.weights.numpy(), model.bias.numpy())


def load_libraries() -> None:
    """Import what a fit needs. That takes seconds, which a viewer that only shows slides never spends."""
    import scipy.special  # noqa: F401

    import slidewise.probes.solvers.logistic  # noqa: F401
