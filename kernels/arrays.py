"""Let one piece of code run on NumPy's arrays or on torch's tensors.

Importing torch takes longer than many a whole job. So retrieval, the SVM, the index and a saved linear probe use NumPy
on a CPU, and torch on a GPU. They call `library(array)` for the functions that the two spell alike, and this module for
the rest.
"""

import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Final, Literal, TypeAlias

import numpy as np

if TYPE_CHECKING:
    import torch

Array: TypeAlias = Any  # an `np.ndarray` or a `torch.Tensor`
ArrayDevice: TypeAlias = "Literal['cpu'] | torch.device"  # an array's `device`

NUMPY: Final = "cpu"  # the `device` of NumPy's arrays. That of a tensor on the CPU is `torch.device("cpu")`


def is_tensor(value: object) -> bool:
    """Whether this is one of torch's tensors. Asking does not import torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def library(array: Array) -> Any:
    """The module `numpy` or `torch`, whichever made the array."""
    return sys.modules["torch"] if is_tensor(array) else np


def device_type(device: ArrayDevice) -> str:
    """`cpu` or `cuda`."""
    return device if isinstance(device, str) else device.type


def on_device(array: Array, device: ArrayDevice) -> Array:
    """The array on `device`, without a gradient. It may share the array's memory, so must not be written to."""
    if isinstance(device, str):
        return on_host(array)
    if is_tensor(array):
        return array.detach().to(device)
    import torch

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about read-only memory maps
        return torch.from_numpy(np.ascontiguousarray(array)).to(device)


def on_host(array: Array) -> np.ndarray:
    """The array as NumPy's. bfloat16, which NumPy lacks, becomes float32."""
    if not is_tensor(array):
        return np.asarray(array)
    tensor = array.detach().cpu()
    return (tensor.float() if tensor.dtype == library(tensor).bfloat16 else tensor).numpy()


def as_type(array: Array, name: Literal["float32", "float64", "int64"]) -> Array:
    """The array in that type. It is copied only if it has another."""
    return array.to(getattr(library(array), name)) if is_tensor(array) else array.astype(name, copy=False)


def without_autocast(array: Array) -> AbstractContextManager[Any]:
    """A block in which float32 stays float32 on the array's device, whatever the caller has turned on."""
    return library(array).autocast(array.device.type, enabled=False) if is_tensor(array) else nullcontext()


def split(array: Array, size: int) -> list[Array]:
    """Views of `size` rows each; the last may have fewer."""
    return [array[start : start + size] for start in range(0, len(array), size)]


def products(left: Array, right: Array) -> Array:
    """left (M, D) @ right (N, D).T."""
    if not is_tensor(left):
        return left @ right.T
    from slidewise.kernels.products import products as of_tensors

    return of_tensors(left, right)


def lengths(rows: Array) -> Array:
    """(N,): the Euclidean length of each of the (N, D) rows."""
    return rows.norm(dim=1) if is_tensor(rows) else np.sqrt(np.vecdot(rows, rows))


def gather(values: Array, places: Array) -> Array:
    """(N, k): of each row of `values`, the entries at that row's k `places`."""
    return values.gather(1, places) if is_tensor(values) else np.take_along_axis(values, places, 1)


def largest(values: Array, k: int) -> tuple[Array, Array]:
    """The k largest values of each row, in falling order, and their places. Equal ones come in any order."""
    if is_tensor(values):
        return values.topk(k)
    if k == 1:
        places = values.argmax(1, keepdims=True)
    else:
        places = np.argpartition(values, -k, axis=1)[:, -k:]
        places = gather(places, gather(values, places).argsort(1)[:, ::-1])
    return gather(values, places), places


def sums_by_group(rows: Array, groups: Array, count: int) -> Array:
    """(count, D): the sum of the (N, D) rows in each of the groups 0 to count - 1."""
    if is_tensor(rows):
        return rows.new_zeros(count, rows.shape[1]).index_add_(0, groups, rows)
    members = np.split(groups.argsort(stable=True), np.bincount(groups, minlength=count).cumsum()[:-1])
    return np.stack([rows[own].sum(0) for own in members])
