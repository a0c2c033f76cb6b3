"""cuML's estimators, set up to solve the problems that the plain paths solve."""

from typing import Any

import numpy as np
from torch import Tensor

from slidewise.probes.solvers.settings import Linear, Tsne
from slidewise.probes.solvers.tsne_solver import EARLY_ITERATIONS, EXAGGERATION, MOMENTUM, learning_rate


def logistic_regression(settings: Linear) -> Any:
    """It also stops when the loss stalls, so `fit_logistic` checks its gradient, and finishes what is left."""
    from cuml import LogisticRegression

    return LogisticRegression(
        C=settings.c, tol=settings.tolerance, max_iter=settings.max_iterations, output_type="numpy"
    )


def svc(c: float, gamma: float) -> Any:
    """In cuML the shape decides how the model is fitted, and `ovo` gives libsvm's machines, scored for each class."""
    from cuml import SVC

    return SVC(C=c, kernel="rbf", gamma=gamma, decision_function_shape="ovo", output_type="numpy")


def tsne(settings: Tsne, count: int, seed: int) -> Any:
    from cuml import TSNE

    return TSNE(
        perplexity=settings.perplexity,
        n_neighbors=min(count, int(3 * settings.perplexity) + 1),  # it counts the point itself
        learning_rate_method="none",  # its default overrides the neighbours, the rate and the exaggeration
        learning_rate=learning_rate(count),
        early_exaggeration=EXAGGERATION,
        exaggeration_iter=EARLY_ITERATIONS,
        pre_momentum=MOMENTUM,
        post_momentum=MOMENTUM,
        max_iter=settings.iterations,
        init="random",
        random_state=seed,
        output_type="numpy",
    )


def lay_out(features: Tensor, settings: Tsne, seed: int) -> np.ndarray:
    return tsne(settings, len(features), seed).fit_transform(features.cpu().numpy())
