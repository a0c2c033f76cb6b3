"""The one reader of feature rows. It refuses a file that has been replaced since its header was read.

It goes past HDF5, which takes longer to open a file than a small slide takes to read, and lets in one thread at a time.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import h5py
import numpy as np

from slidewise.engine.core.errors import SlidewiseError, reading

Rows = slice | Sequence[int] | np.ndarray
BLOCK_ROWS = 1024
FEW_ROWS = 16  # reading so many one by one is quicker than finding their runs; a search reads a few of many files


def file_stamp(file: str | Path | int) -> str:
    """A text that differs after any write to a file, and after a copy. It is empty where there is no such file."""
    with suppress(OSError, ValueError):  # a record may hold a path that the locale cannot
        facts = os.stat(file)  # noqa: PTH116 - it takes an open file too
        return f"{facts.st_ino}-{facts.st_size}-{facts.st_ctime_ns}"
    return ""


def check_unchanged(path: str | Path, stamp: str, descriptor: int | None = None) -> None:
    """Refuse the file, or the open `descriptor` of it, if it no longer has the `file_stamp` that it had."""
    if file_stamp(path if descriptor is None else descriptor) != stamp:
        raise SlidewiseError(f"{path} was replaced or changed while it was in use. Run this again.")


@dataclass(frozen=True, slots=True)
class FeatureRows:
    """The (N, D) features of one file, from `SlideFeatures.rows`. No file stays open, and threads may share it."""

    path: str
    stamp: str
    shape: tuple[int, int]
    dtype: str
    offset: int | None  # of the features in the file; None where another tool has compressed them

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Rows) -> np.ndarray:
        """(n, D) float32, in the order asked for. Only these rows are read, and no page stays resident."""
        runs = _runs(rows, len(self))
        if not runs:
            return np.empty((0, self.shape[1]), np.float32)
        if any(first < 0 or first + count > self.shape[0] for first, count in runs):
            raise IndexError(f"{self.path} has only {len(self)} rows.")
        if self.offset is None:
            return self._decompressed(np.arange(len(self))[rows]).astype(np.float32, copy=False)
        found = np.empty((sum(count for _, count in runs), self.shape[1]), self.dtype)
        row_bytes = found.strides[0]
        buffer = found.data.cast("B")
        filled = 0
        with self._opened() as file:
            for first, count in runs:
                position = self.offset + first * row_bytes
                stop = filled + count * row_bytes
                while filled < stop:  # one call reads at most 2 GiB
                    size = os.preadv(file, [buffer[filled:stop]], position)
                    if not size:
                        raise SlidewiseError(f"{self.path} ends before its features do.")
                    filled += size
                    position += size
        return found.astype(np.float32, copy=False)

    def blocks(self) -> Iterator[np.ndarray]:
        """All rows in order, as (n, D) float32 blocks of bounded size."""
        for start in range(0, len(self), BLOCK_ROWS):
            yield self[start : start + BLOCK_ROWS]

    def mapped(self, writable: bool = False) -> np.ndarray:
        """All rows in their stored type, memory-mapped. torch needs `writable`; nothing written reaches the file."""
        if self.offset is None:
            return self._decompressed(np.arange(len(self)))
        with self._opened() as descriptor, open(descriptor, "rb", closefd=False) as file:
            return np.memmap(file, self.dtype, "c" if writable else "r", self.offset, self.shape)

    def prefetch(self) -> None:
        """Have the system start to read the file from the disk, unless it is in memory."""
        if hasattr(os, "posix_fadvise"):
            with self._opened() as file:
                os.posix_fadvise(file, 0, 0, os.POSIX_FADV_WILLNEED)

    @contextmanager
    def _opened(self) -> Iterator[int]:
        with reading(self.path):
            file = os.open(self.path, os.O_RDONLY)
            try:
                check_unchanged(self.path, self.stamp, file)
                yield file
                check_unchanged(self.path, self.stamp, file)
            finally:
                os.close(file)

    def _decompressed(self, numbers: np.ndarray) -> np.ndarray:
        with self._opened(), h5py.File(self.path, "r", locking=False) as file:
            if not len(numbers):
                return file["features"][:0]
            first = numbers.min()
            return file["features"][first : numbers.max() + 1][numbers - first]


def _runs(rows: Rows, length: int) -> list[tuple[int, int]]:
    """The rows in order, as runs of consecutive ones, each (first, count). A slice is of `length` rows."""
    if isinstance(rows, slice):
        start, stop, step = rows.indices(length)
        if step == 1:
            return [(start, stop - start)] if start < stop else []
        rows = range(start, stop, step)
    numbers = np.asarray(rows, np.int64)
    if len(numbers) <= FEW_ROWS:
        return [(number, 1) for number in numbers.tolist()]
    starts = np.flatnonzero(np.diff(numbers, prepend=numbers[0]) != 1)
    return list(zip(numbers[starts].tolist(), np.diff(starts, append=len(numbers)).tolist(), strict=True))


def gather_rows(files: Sequence[FeatureRows], file_numbers: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """(n, D) float32: row `rows[i]` of `files[file_numbers[i]]`. Each file is opened once."""
    if len(rows) and (file_numbers == file_numbers[0]).all():  # which spares a copy
        return files[file_numbers[0]][rows]
    found = np.empty((len(rows), files[0].shape[1]), np.float32)
    order = np.argsort(file_numbers, kind="stable")
    edges = np.flatnonzero(np.diff(file_numbers[order], prepend=-1, append=-1)).tolist()
    for start, stop in pairwise(edges):
        chosen = order[start:stop]
        found[chosen] = files[file_numbers[chosen[0]]][rows[chosen]]
    return found


class StackedRows:
    """Chosen rows of many feature files as one matrix, which is read only when it is indexed.

    Args:
        files: The files, in order.
        rows: For each file, the numbers of its rows that belong to the matrix.
    """

    def __init__(self, files: Sequence[FeatureRows], rows: Sequence[np.ndarray]) -> None:
        self._files = files
        self._rows = np.concatenate(rows)
        self._ends = np.cumsum([len(each) for each in rows])
        self.shape: tuple[int, ...] = (len(self._rows), files[0].shape[1])

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        numbers = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        return gather_rows(self._files, np.searchsorted(self._ends, numbers, "right"), self._rows[numbers])
