"""Many multinomial logistic regressions on one matrix, fitted together by L-BFGS.

Each fit standardises on its own rows and minimises scikit-learn's objective. Its scaling is folded into its weights,
so one step of every fit costs two matrix products in all, and the line search works on the logits alone.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slidewise.kernels.products import products
from slidewise.probes.solvers.linear_model import LinearModel
from slidewise.probes.solvers.moments import moments
from slidewise.probes.solvers.settings import Linear

HISTORY = 12
LINE_STEPS = 20
RANK, SAMPLE_ROWS = 128, 4096  # of the preconditioner
MAX_OFFSET_SD = 20
FEATURE_COPIES, LOGIT_COPIES = 3, 8  # held at the peak of a fit
MAX_LOGITS = 40_000_000  # rows x fits x classes at a time: about 1 GB of working memory


def working_bytes(rows: int, width: int, classes: int, fits: int) -> tuple[int, int]:
    """The peak memory of `fit_logistic` with its features, at most: some bytes in any case, and more for each row."""
    logits_held = 4 * LOGIT_COPIES * min(MAX_LOGITS, rows * classes * fits)
    parameters = 4 * (3 * HISTORY + 8) * fits * classes * width  # the history is copied when a fit ends
    blocks = 4 * width * 6 * SAMPLE_ROWS
    return logits_held + parameters + blocks, 4 * (FEATURE_COPIES * width + LOGIT_COPIES * classes)


def fit_logistic(
    features: Tensor, labels: Tensor, trains: Sequence[np.ndarray], settings: Linear, estimator: Any = None
) -> list[LinearModel]:
    """One model for each set of rows in `trains`. It has converged when no gradient exceeds the tolerance.

    `estimator` is another library's LogisticRegression, whose solutions are checked by that rule and finished.
    """
    classes = int(labels.max()) + 1
    together = max(1, MAX_LOGITS // (len(features) * classes))
    models: list[LinearModel] = []
    for first in range(0, len(trains), together):
        batch = trains[first : first + together]
        problem = _Problem(features, labels, batch, classes, settings.c)
        # A small fit may see a column that barely varies, far from the shared centre. It needs a centre of its own.
        alone = ((problem.mean * problem.scale).abs().amax((1, 2)) > MAX_OFFSET_SD) & (len(batch) > 1)
        problem.keep(~alone)
        shared = iter([] if alone.all() else _minimise(problem, problem.start(estimator), settings))
        del problem
        for train, apart in zip(batch, alone.tolist(), strict=True):
            models += fit_logistic(features, labels, [train], settings, estimator) if apart else [next(shared)]
    return models


class _Problem:
    """The fits that are still running. Parameters are (fits, classes, D + 1), standardised, with the bias last."""

    def __init__(self, features: Tensor, labels: Tensor, trains: Sequence[np.ndarray], classes: int, c: float) -> None:
        members = torch.zeros(len(trains), len(features), dtype=torch.bool, device=features.device)
        for row, train in zip(members, trains, strict=True):
            row[train] = True
        used = members.any(0).nonzero()[:, 0]
        # Any shift gives the same models. The median keeps float32 exact on sparse columns and on offset ones.
        self.centre = features[used[:: max(1, len(used) // 256)]].median(0).values
        self.rows = features[used].sub_(self.centre)
        members = members[:, used]
        self.mean, self.scale = (each.float()[:, None] for each in moments(self.rows, members))
        counts = members.sum(1).view(-1, 1, 1)
        self.share = members[:, None] / counts  # (fits, 1, N)
        self.truth = torch.nn.functional.one_hot(labels[used], classes).T.float().contiguous()
        # For two classes scikit-learn fits one logit, which a softmax splits in halves at half the penalty.
        self.penalty = (2 if classes == 2 else 1) / (c * counts)

    def keep(self, fits: Tensor) -> None:
        self.mean, self.scale, self.share, self.penalty = (
            each[fits] for each in (self.mean, self.scale, self.share, self.penalty)
        )

    def unscaled(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        weights = parameters[..., :-1] * self.scale
        return weights, parameters[..., -1] - (weights * self.mean).sum(2)

    def logits(self, parameters: Tensor) -> Tensor:
        """(fits, classes, N)"""
        weights, bias = self.unscaled(parameters)
        found = products(self.rows, weights.flatten(0, 1)).T.contiguous()
        return found.view(*bias.shape, -1).add_(bias[..., None])

    def gradient(self, parameters: Tensor, logits: Tensor) -> Tensor:
        errors = logits.softmax(1).sub_(self.truth).mul_(self.share)
        of_bias = errors.sum(2, keepdim=True)
        of_weights = products(errors.flatten(0, 1), self.rows.T).view(*errors.shape[:2], -1)
        of_weights = (of_weights - of_bias * self.mean) * self.scale + self.penalty * parameters[..., :-1]
        return torch.cat([of_weights, of_bias], 2)

    def step(self, parameters: Tensor, direction: Tensor, logits: Tensor, change: Tensor, descent: Tensor) -> Tensor:
        """How far each fit goes along its direction, whose slope is `descent`: Newton's method within a bracket."""
        along = self.penalty * _dot(parameters[..., :-1], direction[..., :-1])
        stiffness = self.penalty * _dot(direction[..., :-1], direction[..., :-1])
        change = change - (change * self.truth).sum(1, keepdim=True)
        step = torch.ones_like(along)
        found = torch.zeros_like(along, dtype=torch.bool)
        low = torch.zeros_like(step)
        high = torch.full_like(step, torch.inf)
        for _ in range(LINE_STEPS):
            weighted = torch.addcmul(logits, change, step).softmax(1).mul_(change)
            expected = weighted.sum(1, keepdim=True)
            spread = weighted.mul_(change).sum(1, keepdim=True) - expected**2
            slope = _dot(expected, self.share) + along + step * stiffness
            newton = step - slope / (_dot(spread, self.share).clamp(min=0) + stiffness)
            low = torch.where(slope < 0, step, low)
            high = torch.where(slope < 0, high, step)
            inside = (newton >= low.maximum(step / 4)) & (newton <= high.minimum(4 * step))
            halfway = torch.where(low > 0, (low * high).sqrt().minimum(4 * step), high / 4)
            step = torch.where(found, step, torch.where(inside, newton, halfway))
            if (found := found | (inside & (slope.abs() <= descent.abs() / 2))).all():
                break
        return torch.where(found, step, low)

    def start(self, estimator: Any) -> Tensor:
        """Zeros, or what `estimator` finds for each fit that has every class."""
        parameters = self.rows.new_zeros(len(self.share), len(self.truth), self.rows.shape[1] + 1)
        for fit in range(len(parameters) if estimator is not None else 0):
            own = self.share[fit, 0] > 0
            if self.truth[:, own].any(1).all():
                rows = (self.rows[own] - self.mean[fit]) * self.scale[fit]
                estimator.fit(rows.cpu().numpy(), self.truth[:, own].argmax(0).cpu().numpy())
                found = torch.as_tensor(np.column_stack([estimator.coef_, estimator.intercept_]))
                parameters[fit] = found if len(found) > 1 else torch.cat([-found, found]) / 2
        return parameters


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2), keepdim=True)


class _Preconditioner:
    """Shrinks the few strong directions that correlated features share. It changes the path, never the optimum."""

    def __init__(self, problem: _Problem) -> None:
        sample = problem.rows[:: max(1, len(problem.rows) // SAMPLE_ROWS)]
        sample = (sample - sample.mean(0)) * sample.std(0, correction=0).reciprocal().nan_to_num(posinf=0)
        rank = min(RANK, *sample.shape)
        basis = torch.randn(sample.shape[1], rank, generator=torch.Generator().manual_seed(0)).to(sample)
        for _ in range(2):
            basis = torch.linalg.qr(products(sample.T, products(basis.T, sample))).Q
        projected = products(sample, basis.T).double()
        variances, rotation = torch.linalg.eigh(projected.T @ projected / len(sample))
        self.basis = (basis.double() @ rotation).float()
        floor = variances[0].clamp(min=1)
        self.shrink = (floor / variances.clamp(min=floor)).float() - 1

    def __call__(self, gradient: Tensor) -> Tensor:
        weights = gradient[..., :-1]
        return torch.cat([weights + (weights @ self.basis * self.shrink) @ self.basis.T, gradient[..., -1:]], 2)


def _minimise(problem: _Problem, parameters: Tensor, settings: Linear) -> list[LinearModel]:
    fits = len(parameters)
    precondition = _Preconditioner(problem)
    running = torch.arange(fits)
    logits = problem.logits(parameters)
    gradient = problem.gradient(parameters, logits)
    history: deque[tuple[Tensor, ...]] = deque(maxlen=HISTORY)
    models: dict[int, LinearModel] = {}
    for iteration in range(settings.max_iterations + 1):
        converged = (gradient.abs().amax((1, 2)) <= settings.tolerance).cpu()
        if (ended := converged | (iteration == settings.max_iterations)).any():
            weights, bias = problem.unscaled(parameters)
            for n in ended.nonzero()[:, 0].tolist():
                models[int(running[n])] = LinearModel(
                    problem.centre, weights[n], bias[n], bool(converged[n]), iteration
                )
            if ended.all():
                break
            running, parameters, logits, gradient = (each[~ended] for each in (running, parameters, logits, gradient))
            history = deque((tuple(each[~ended] for each in entry) for entry in history), HISTORY)
            problem.keep(~ended)
        direction = _direction(gradient, history, precondition)
        change = problem.logits(direction)
        step = problem.step(parameters, direction, logits, change, _dot(gradient, direction))
        moved = direction.mul_(step)
        parameters += moved
        logits.addcmul_(change, step)
        previous = gradient
        gradient = problem.gradient(parameters, logits)
        curvature = _dot(moved, turned := gradient - previous)
        history.append((moved, turned, torch.where(curvature > 1e-30, 1 / curvature, 0)))
    return [models[fit] for fit in range(fits)]


def _direction(gradient: Tensor, history: deque[tuple[Tensor, ...]], precondition: _Preconditioner) -> Tensor:
    """The two-loop recursion of L-BFGS (Nocedal 1980), for every fit at once."""
    direction = -gradient
    shares = []
    for moved, turned, inverse in reversed(history):
        shares.append(inverse * _dot(moved, direction))
        direction.addcmul_(turned, shares[-1], value=-1)
    direction = precondition(direction)
    if history:
        _, turned, inverse = history[-1]
        direction *= (inverse * _dot(turned, precondition(turned))).reciprocal().nan_to_num(1, 1)
    for (moved, turned, inverse), share in zip(history, reversed(shares), strict=True):
        direction.addcmul_(moved, share - inverse * _dot(turned, direction))
    return direction
