"""Choose the device and the library for each probe. A GPU library must first match the plain CPU path."""

from collections.abc import Callable, Iterator
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.devices import choose_device
from slidewise.engine.core.errors import SlidewiseError, cause, missing_extra
from slidewise.kernels.topk import Backend, faiss_problem, top_k
from slidewise.probes.settings import Compute, Linear, Tsne
from slidewise.probes.solvers import rapids
from slidewise.probes.solvers.logistic import fit_logistic, logits
from slidewise.probes.solvers.rbf import fit_predict
from slidewise.probes.solvers.tsne_solver import lay_out

if TYPE_CHECKING:
    from slidewise.engine.doctor import Check

CPU = torch.device("cpu")
TRIAL_ROWS, TRIAL_WIDTH = 900, 16


def choose(compute: Compute, probe: str) -> tuple[torch.device, bool]:
    """The device, and whether cuML does the fitting."""
    device = choose_device(compute.device)
    if compute.backend == "cuml":
        if not find_spec("cuml"):
            raise missing_extra("cuML", "gpu")
        if problem := "it needs a GPU" if device == CPU else mismatch(probe, device, True):
            raise SlidewiseError(f"--backend cuml cannot be used: {problem}.")
    usable = compute.backend != "torch" and device != CPU and find_spec("cuml") is not None
    return device, usable and not mismatch(probe, device, True)


def choose_search(compute: Compute) -> tuple[torch.device, Backend]:
    device = choose_device(compute.device)
    if compute.search == "faiss" and not find_spec("faiss"):
        raise missing_extra("FAISS", "cpu" if device == CPU else "gpu")
    if compute.search == "faiss" and (problem := faiss_problem(device)):
        raise SlidewiseError(f"--search faiss cannot be used: {problem}.")
    return device, "torch" if compute.search == "torch" or faiss_problem(device) else "faiss"


def describe(device: torch.device, library: str) -> str:
    return f"{library} on the {'CPU' if device == CPU else 'GPU'}"


def _linear_trial(features: Tensor, labels: np.ndarray, cuml: bool) -> np.ndarray:
    """Probabilities. cuML's are its own, before `fit_logistic` would have finished its work."""
    rows, estimator = np.arange(len(labels)), rapids.logistic_regression(Linear(c=0.02)) if cuml else None
    settings = Linear(c=0.02, tolerance=1e-2 if cuml else Linear.tolerance)
    models = fit_logistic(features, torch.as_tensor(labels, device=features.device), [rows], settings, estimator)
    return logits(models, features)[0].softmax(1).cpu().numpy()


def _svm_trial(features: Tensor, labels: np.ndarray, cuml: bool) -> np.ndarray:
    return fit_predict(features[::2], labels[::2], features[1::2], labels.max() + 1, 1.0, cuml)[1]


def _tsne_trial(features: Tensor, labels: np.ndarray, cuml: bool) -> np.ndarray:
    """The share of each point's ten nearest that stay so. No two maps are the same, so only that is compared."""
    features, own = torch.nn.functional.normalize(features), torch.arange(len(features))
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
        rng, labels = np.random.default_rng(0), np.arange(TRIAL_ROWS) // 2 % classes
        rows = rng.normal(size=(TRIAL_ROWS, TRIAL_WIDTH)) + rng.normal(0, 0.5, (classes, TRIAL_WIDTH))[labels]
        features = torch.tensor(rows, dtype=torch.float32)
        try:
            found = trial(features.to(device), labels, cuml)
        except Exception as error:  # each library has errors of its own
            return f"it fails on a small problem: {cause(error)}"
        if not (difference := np.abs(found - trial(features, labels, False)).mean()) <= allowed:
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
            yield Check(name, "unused" if (problem := faiss_problem(each)) else "ok", problem or "matches torch")
    if not find_spec("cuml"):
        yield Check("cuML", "absent", "it comes with the gpu extra")
    elif device == CPU:
        yield Check("cuML", "unused", "it needs a GPU")
    for probe in TRIALS if device != CPU else ():
        for cuml in (False, True) if find_spec("cuml") else (False,):
            name, problem = (
                f"{probe} probe, {describe(device, 'cuML' if cuml else 'torch')}",
                mismatch(probe, device, cuml),
            )
            yield Check(name, ("unused" if cuml else "FAILED") if problem else "ok", problem or "matches the CPU path")
