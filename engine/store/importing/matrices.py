"""Read a matrix from another tool's HDF5 or PyTorch file, in blocks, without running anything in the file."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from slidewise.engine.core.errors import SlideError, cause
from slidewise.engine.store.importing.chunk_index import row_chunk_offsets
from slidewise.engine.store.rows import FeatureRows, file_stamp

BLOCK_BYTES = 1 << 20  # so that a block stays in the processor's cache from its reading to its writing
SAMPLED_ROWS = 16
MAX_ROWS = 20_000_000
MAX_WIDTH = 65_536


@dataclass(frozen=True)
class Matrix:
    """(N, D) numbers that are read only when `blocks` is called. Each block holds only until the next is asked for."""

    shape: tuple[int, int]
    dtype: np.dtype
    sample: np.ndarray  # a few evenly spaced rows
    blocks: Callable[[], Iterator[np.ndarray]]
    stamp: str  # the `file_stamp` of its file

    @property
    def fingerprint(self) -> str:
        """Recognises these values in any file format."""
        with np.errstate(over="ignore"):
            values = self.sample.astype("<f4")
        return hashlib.sha256(repr(self.shape).encode() + values.tobytes()).hexdigest()[:32]

    def equals(self, stored: FeatureRows) -> bool:
        """Whether every row is as it is stored. Both are read in full."""
        if stored.shape != self.shape:
            return False
        start = 0
        for block in self.blocks():
            stop = start + len(block)
            with np.errstate(over="ignore"):
                if not np.array_equal(block.astype(np.float32, copy=False), stored[start:stop]):
                    return False
            start = stop
        return True

    def read(self) -> np.ndarray:
        """All of it."""
        return np.concatenate([self.sample[:0], *(block.copy() for block in self.blocks())])


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Any fault of the file, also inside the block, is a SlideError."""
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise SlideError(f"{path} is damaged, or cannot be read as HDF5: {cause(error)}") from error


def hdf5_matrix(path: Path, file: h5py.File, name: str) -> Matrix:
    """One dataset of an open file. The matrix can be read after the file is closed."""
    dataset = file[name]
    if not isinstance(dataset, h5py.Dataset):
        raise SlideError(f"its `{name}` is a group, not an array")
    shape = _checked_shape(name, dataset.shape or (), dataset.dtype)
    stamp = file_stamp(path)
    sample = np.array([dataset[row] for row in _sampled_rows(shape[0])], dataset.dtype).reshape(-1, shape[1])
    return Matrix(shape, dataset.dtype, sample, partial(_hdf5_blocks, path, stamp, name, shape, dataset.dtype), stamp)


def _hdf5_blocks(path: Path, stamp: str, name: str, shape: tuple[int, int], dtype: np.dtype) -> Iterator[np.ndarray]:
    if not shape[0]:
        return
    step = _block_rows(shape[1], dtype)
    with open_hdf5(path) as file:
        dataset = file[name]
        _check_written(dataset)
        offsets = _row_offsets(dataset) if Path(dataset.file.filename) == path else None  # it may be a link
        if offsets is None:
            yield from (dataset[start : start + step] for start in range(0, shape[0], step))
        else:
            yield from _read_rows(path, offsets, np.empty((step, shape[1]), dtype))
    if file_stamp(path) != stamp:
        raise SlideError(f"{path} changed while it was being read")


def _check_written(dataset: h5py.Dataset) -> None:
    """HDF5 gives zeros, and no error, for rows that were never written or whose own file is missing."""
    if dataset.is_virtual or dataset.external:
        raise SlideError("its rows are kept in other files; save them in this one")
    if dataset.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:
        raise SlideError(f"not all of its {len(dataset):,} rows were written")


def _row_offsets(dataset: h5py.Dataset) -> np.ndarray | None:
    """Where each row starts in the file, or None if it is for HDF5 to read them, as when they are compressed."""
    count, width = dataset.shape
    row_bytes = width * dataset.dtype.itemsize
    if dataset.id.get_type() != h5py.h5t.py_create(dataset.dtype) or dataset.file.userblock_size:
        return None
    if dataset.chunks is None:
        start = dataset.id.get_offset()
        return None if start is None else start + row_bytes * np.arange(count)
    if dataset.chunks != (1, width) or dataset.id.get_create_plist().get_nfilters():
        return None
    return row_chunk_offsets(dataset)


def _read_rows(path: Path, offsets: np.ndarray, block: np.ndarray) -> Iterator[np.ndarray]:
    """Fill `block` again and again. Rows that follow each other in the file are read in one call."""
    row_bytes = block.strides[0]
    buffer = block.view(np.uint8).reshape(-1).data
    with path.open("rb", buffering=0) as file:
        for first in range(0, len(offsets), len(block)):
            own = offsets[first : first + len(block)]
            breaks = np.flatnonzero(np.diff(own) != row_bytes) + 1
            for start, stop in pairwise([0, *breaks.tolist(), len(own)]):
                run = buffer[start * row_bytes : stop * row_bytes]
                if os.preadv(file.fileno(), [run], own.item(start)) < len(run):
                    raise SlideError(f"{path} is truncated")
            yield block[: len(own)]


class PickledState:
    """Stands in for NumPy's array and dtype while a pickle is read. It keeps what it is given, and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


NUMPY_NAMES = (
    "numpy.ndarray",
    "numpy.dtype",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
)


def torch_matrix(path: Path) -> tuple[Matrix, bool]:
    """The tensor or NumPy array in a `torch.save` file, and whether it was a NumPy array, as TRIDENT saves.

    torch's restricted loader builds nothing but tensors and plain values, so no code in the file runs.
    """
    import torch

    stamp = file_stamp(path)
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        with torch.serialization.safe_globals([(PickledState, name) for name in NUMPY_NAMES]):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
        if isinstance(content, PickledState):
            values = _pickled_array(content)
        elif isinstance(content, torch.Tensor):
            values = (content.float() if content.dtype == torch.bfloat16 else content).detach().numpy()
        else:
            raise SlideError(f"it holds a {type(content).__name__}, where CLAM and TRIDENT save one array of features")
    except SlideError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if refused:
            raise SlideError(f"it holds more than numbers ({refused[1]}), and loading it could run code") from error
        raise SlideError(f"{path} is damaged, or was not written by torch.save: {cause(error)}") from error
    shape = _checked_shape("features", values.shape, values.dtype)
    step = _block_rows(shape[1], values.dtype)

    def blocks() -> Iterator[np.ndarray]:
        return (values[start : start + step] for start in range(0, len(values), step))

    sample = values[_sampled_rows(shape[0])]
    return Matrix(shape, values.dtype, sample, blocks, stamp), isinstance(content, PickledState)


def _pickled_array(array: PickledState) -> np.ndarray:
    _, shape, dtype, is_fortran, content = array.state
    code = dtype.arguments[0]
    byte_order = dtype.state[1]
    if code not in ("f2", "f4", "f8"):
        raise SlideError("it holds an array of something other than floating-point numbers")
    return np.frombuffer(content, byte_order + code).reshape(shape, order="F" if is_fortran else "C")


def _checked_shape(name: str, shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, int]:
    if dtype.kind not in "fiu":
        raise SlideError(f"its `{name}` holds {dtype}, not numbers")
    if shape[:1] == (0,):
        return 0, 2
    if len(shape) == 1 and name != "coords":
        raise SlideError(
            "it holds one vector for the whole slide, as a slide encoder writes; import the tiles' features"
        )
    if len(shape) != 2 or not shape[1]:
        raise SlideError(f"its `{name}` has the shape {shape}, and not one row for each tile")
    if shape[0] > MAX_ROWS or shape[1] > MAX_WIDTH:
        raise SlideError(f"its `{name}` has the shape {shape}, and the limits are {MAX_ROWS:,} by {MAX_WIDTH:,}")
    return shape[0], shape[1]


def _sampled_rows(count: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, SAMPLED_ROWS)).astype(int).tolist()


def _block_rows(width: int, dtype: np.dtype) -> int:
    return max(1, BLOCK_BYTES // (width * dtype.itemsize))
