"""Small synthetic problems, on which a GPU library must match the plain CPU path, and be faster, before it is used."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.devices import choose_device
from slidewise.engine.core.errors import cause
from slidewise.engine.core.timings import fastest
from slidewise.kernels.topk import faiss_problem, top_k
from slidewise.probes.solvers import rapids
from slidewise.probes.solvers.linear_model import logits
from slidewise.probes.solvers.logistic import fit_logistic
from slidewise.probes.solvers.rbf import fit_predict
from slidewise.probes.solvers.settings import Linear, Tsne
from slidewise.probes.solvers.tsne_solver import lay_out

if TYPE_CHECKING:
    from slidewise.engine.doctor import Check

CPU = torch.device("cpu")
TRIAL_SHAPE = (900, 16)
TIMED_SHAPE = (4000, 768)
TIMED_CLASSES = 4
SWEEP_FRACTIONS = (0.01, 0.02, 0.05, 0.1, 0.5, 1.0)
SWEEP_DRAWS = 5


def _synthetic(shape: tuple[int, int], classes: int) -> tuple[Tensor, np.ndarray]:
    """Features and labels of classes that overlap, whatever the number of columns."""
    rng = np.random.default_rng(0)
    labels = np.arange(shape[0]) // 2 % classes
    rows = rng.normal(size=shape) + rng.normal(0, 2 / np.sqrt(shape[1]), (classes, shape[1]))[labels]
    return torch.tensor(rows, dtype=torch.float32), labels


def _linear_sweep(features: Tensor, labels: np.ndarray, cuml: bool) -> None:
    """The 30 fits of a sweep, which torch does together and cuML one by one."""
    counts = [max(2 * TIMED_CLASSES, round(fraction * len(labels))) for fraction in SWEEP_FRACTIONS]
    trains = [np.roll(np.arange(len(labels)), 100 * draw)[:count] for count in counts for draw in range(SWEEP_DRAWS)]
    estimator = rapids.logistic_regression(Linear()) if cuml else None
    fit_logistic(features, torch.as_tensor(labels, device=features.device), trains, Linear(), estimator)


def _tsne_map(features: Tensor, labels: np.ndarray, cuml: bool) -> None:
    (rapids.lay_out if cuml else lay_out)(torch.nn.functional.normalize(features), Tsne(), 0)


TIMED: dict[str, Callable[[Tensor, np.ndarray, bool], None]] = {"linear": _linear_sweep, "tsne": _tsne_map}


@cache
def cuml_is_faster(probe: str, device: torch.device) -> bool:
    """Whether cuML beats torch on this machine, on a synthetic problem of a usual size."""
    features, labels = _synthetic(TIMED_SHAPE, TIMED_CLASSES)
    work = partial(TIMED[probe], features.to(device), labels)
    return fastest(f"{probe} probe", {"torch": partial(work, False), "cuml": partial(work, True)}, device) == "cuml"


def _linear_trial(features: Tensor, labels: np.ndarray, cuml: bool) -> np.ndarray:
    """Probabilities. cuML's are its own, before `fit_logistic` would have finished its work."""
    rows = np.arange(len(labels))
    estimator = rapids.logistic_regression(Linear(c=0.02)) if cuml else None
    settings = Linear(c=0.02, tolerance=1e-2 if cuml else Linear.tolerance)
    models = fit_logistic(features, torch.as_tensor(labels, device=features.device), [rows], settings, estimator)
    return logits(models, features)[0].softmax(1).cpu().numpy()


def _svm_trial(features: Tensor, labels: np.ndarray, cuml: bool) -> np.ndarray:
    return fit_predict(features[::2], labels[::2], features[1::2], labels.max() + 1, 1.0, cuml)[1]


def _tsne_trial(features: Tensor, labels: np.ndarray, cuml: bool) -> np.ndarray:
    """The share of each point's ten nearest that stay so. No two maps are the same, so only that is compared."""
    features = torch.nn.functional.normalize(features)
    own = torch.arange(len(features))
    points = torch.as_tensor((rapids.lay_out if cuml else lay_out)(features, Tsne(perplexity=15), 0))
    mapped = torch.cdist(points, points).fill_diagonal_(torch.inf).topk(10, largest=False).indices
    true = top_k(features.cpu(), features.cpu(), 10, (own, own), "torch").indices
    return np.array((mapped[:, :, None] == true[:, None]).any(2).float().mean().item())


# Each probe's trial, its numbers of classes, and the mean difference that it may show.
TRIALS: dict[str, tuple[Callable[[Tensor, np.ndarray, bool], np.ndarray], tuple[int, ...], float]] = {
    "linear": (_linear_trial, (2, 3), 1e-3),
    "svm": (_svm_trial, (2, 3), 1e-2),
    "tsne": (_tsne_trial, (6,), 0.04),
}


@cache
def mismatch(probe: str, device: torch.device, cuml: bool) -> str | None:
    """How a back end differs from the plain CPU path on a small synthetic problem, if it does."""
    trial, class_counts, allowed = TRIALS[probe]
    for classes in class_counts:
        features, labels = _synthetic(TRIAL_SHAPE, classes)
        try:
            found = trial(features.to(device), labels, cuml)
        except Exception as error:  # each library has errors of its own
            return f"it fails on a small problem: {cause(error)}"
        difference = np.abs(found - trial(features, labels, False)).mean()
        if not difference <= allowed:  # which NaN fails too
            return f"it differs from the CPU path by {difference:.3g} on a small problem"
    return None


def run_checks() -> Iterator["Check"]:
    """The probes' lines for `slidewise doctor`."""
    from slidewise.engine.doctor import Check

    device = choose_device()
    for each in dict.fromkeys([CPU, device]):
        name = f"FAISS on the {'CPU' if each == CPU else 'GPU'}"
        if not find_spec("faiss"):
            yield Check(name, "absent", "it comes with the cpu or the gpu extra; torch searches instead")
        else:
            problem = faiss_problem(each)
            yield Check(name, "unused" if problem else "ok", problem or "matches a plain search")
    if not find_spec("cuml"):
        yield Check("cuML", "absent", "it comes with the gpu extra")
    elif device == CPU:
        yield Check("cuML", "unused", "it needs a GPU")
    if device == CPU:
        return
    for probe in TRIALS:
        problem = mismatch(probe, device, False)
        yield Check(
            f"{probe} probe, torch on the GPU", "FAILED" if problem else "ok", problem or "matches the CPU path"
        )
        if find_spec("cuml"):
            problem = mismatch(probe, device, True)
            if not problem and probe in TIMED and not cuml_is_faster(probe, device):
                problem = "it matches the CPU path, but torch is faster"
            yield Check(
                f"{probe} probe, cuML on the GPU", "unused" if problem else "ok", problem or "matches the CPU path"
            )
