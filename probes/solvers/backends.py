"""Choose the device and the library for each probe. A GPU library must first match the plain CPU path."""

from importlib.util import find_spec

from slidewise.engine.core.devices import choose_array_device, choose_device
from slidewise.engine.core.errors import SlidewiseError, missing_extra
from slidewise.kernels.arrays import NUMPY, ArrayDevice, device_type
from slidewise.kernels.topk import Backend, faiss_problem
from slidewise.probes.solvers.settings import Compute


def choose(compute: Compute, probe: str) -> tuple[ArrayDevice, bool]:
    """The device, on which a probe that needs torch calls `torch.device`, and whether cuML does the fitting.

    `auto` takes cuML where it matches the CPU path and is the faster. The SVM is not timed, since cuML takes ten times
    as many rows as libsvm does, and whether a probe can run at all should not depend on a timing.
    """
    device = choose_array_device(compute.device)
    is_asked_for = compute.backend == "cuml"
    if is_asked_for and not find_spec("cuml"):
        raise missing_extra("cuML", "gpu")
    if isinstance(device, str):
        if is_asked_for:
            raise SlidewiseError("--backend cuml cannot be used: it needs a GPU.")
        return device, False
    if compute.backend == "torch" or not find_spec("cuml"):
        return device, False
    from slidewise.probes.solvers.trials import TIMED, cuml_is_faster, mismatch

    problem = mismatch(probe, device, True)
    if problem and is_asked_for:
        raise SlidewiseError(f"--backend cuml cannot be used: {problem}.")
    return device, not problem and (is_asked_for or probe not in TIMED or cuml_is_faster(probe, device))


def choose_search(compute: Compute) -> tuple[ArrayDevice, Backend]:
    """The device, and the library that searches for neighbours."""
    if compute.search == "torch":
        return choose_device(compute.device), "torch"
    device = choose_array_device(compute.device)
    if compute.search == "faiss" and not find_spec("faiss"):
        raise missing_extra("FAISS", "cpu" if device == NUMPY else "gpu")
    problem = faiss_problem(device)
    if problem and compute.search == "faiss":
        raise SlidewiseError(f"--search faiss cannot be used: {problem}.")
    return (choose_device(compute.device), "torch") if problem else (device, "faiss")


def describe(device: ArrayDevice, library: str) -> str:
    """A back end, as a report names it."""
    return f"{library} on the {'CPU' if device_type(device) == 'cpu' else 'GPU'}"
