"""Write one slide's feature file."""

import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np

from slidewise.engine.core.atomic import atomic_file
from slidewise.engine.core.errors import SlideError, writing
from slidewise.engine.store.features import FORMAT_VERSION

SPOOL_BYTES = 4 << 20
ALIGNMENT_BYTES = 64
HALF_EXPONENT = 0x7C00  # the bits of a float16 that are all set only in NaN and infinity


class Rows(NamedTuple):
    """A matrix that need not fit in memory. `blocks` gives its bytes in order."""

    shape: tuple[int, int]
    dtype: np.dtype
    blocks: Iterable[Any]


class FeatureWriter:
    """Rows wait in a nameless file, so that memory stays flat and a killed job leaves nothing behind."""

    def __init__(self, path: Path, width: int, dtype: str) -> None:
        self.path = path
        self.width = width
        self.dtype = np.dtype(dtype)
        self.rows = 0
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        self._spool = SpooledTemporaryFile(SPOOL_BYTES, dir=str(path.parent))  # noqa: SIM115

    def append(self, features: np.ndarray) -> None:
        """Add (n, width) features, in the order of their tiles."""
        rows = finite_rows(features.reshape(len(features), self.width), self.dtype)
        with writing(self.path):
            self._spool.write(rows.tobytes())
        self.rows += len(rows)

    def clear(self) -> None:
        """Drop the rows so far, to begin again."""
        with writing(self.path):
            self._spool.seek(0)
            self._spool.truncate()
        self.rows = 0

    def publish(
        self, name: str, places: np.ndarray, place_attributes: dict[str, Any], attributes: dict[str, Any]
    ) -> None:
        """Write the file, and give it its final name. The arguments are those of `publishing`."""
        with self.publishing(name, places, place_attributes, attributes, {}):
            pass

    @contextmanager
    def publishing(
        self,
        name: str,
        places: np.ndarray,
        place_attributes: dict[str, Any],
        attributes: dict[str, Any],
        columns: dict[str, np.ndarray],
    ) -> Iterator[None]:
        """Write the file under a temporary name, and rename it when the block ends, so that several appear together.

        Args:
            name: The dataset that says where each row came from: `coords` or `paths`.
            places: That dataset's values.
            place_attributes: That dataset's attributes.
            attributes: The file's attributes.
            columns: Other datasets with a value for each row, by name.
        """
        self._spool.seek(0)
        rows = Rows((self.rows, self.width), self.dtype, iter(partial(self._spool.read, SPOOL_BYTES), b""))
        with atomic_file(self.path) as file:
            write_feature_file(file, rows, attributes, {name: places, **columns}, {name: place_attributes})
            os.fsync(file.fileno())  # now, so that little time passes between the renames
            yield

    def close(self) -> None:
        """Drop the waiting rows."""
        with suppress(OSError):  # rows that a full disk refused
            self._spool.close()


def finite_rows(features: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The features, contiguous and in the type that is stored. NaN and infinity are never stored."""
    with np.errstate(over="ignore"):
        rows = np.ascontiguousarray(features, dtype)
    if dtype == np.float16:  # NumPy's own test of float16 takes longer than writing the file
        is_finite = (rows.view(np.uint16) & HALF_EXPONENT).max(initial=0) < HALF_EXPONENT
    else:
        is_finite = np.isfinite(rows).all()
    if not is_finite:
        fault = f"do not fit {dtype}" if np.isfinite(features).all() else "are NaN or infinite"
        remedy = "; store float32" if fault == "do not fit float16" else ""
        raise SlideError(f"some of its features {fault}{remedy}")
    return rows


def write_feature_file(
    file: BinaryIO,
    rows: Rows,
    attributes: Mapping[str, Any],
    datasets: Mapping[str, np.ndarray],
    dataset_attributes: Mapping[str, Mapping[str, Any]],
) -> None:
    """Write a feature file: its `rows`, its own `attributes`, and its other `datasets` with their attributes."""

    def describe(layout: h5py.File) -> None:
        layout.attrs.update({**attributes, "format_version": FORMAT_VERSION})
        for name, values in datasets.items():
            dtype = h5py.string_dtype() if values.dtype == object else values.dtype
            layout.create_dataset(name, data=values, dtype=dtype).attrs.update(dataset_attributes.get(name, {}))

    write_hdf5(file, "features", rows, describe)


def write_hdf5(file: BinaryIO, name: str, rows: Rows, describe: Callable[[h5py.File], None]) -> None:
    """Write an HDF5 file that ends in one large, contiguous dataset.

    HDF5 does not recover from a failed write, so it only lays the file out in memory, and never sees the rows.

    Args:
        file: An empty file.
        name: The large dataset's name.
        rows: Its content.
        describe: Adds all else to the file, and any attributes to the large dataset, which exists by then.
    """
    head = io.BytesIO()
    with h5py.File(head, "w", alignment_interval=ALIGNMENT_BYTES) as layout:
        dataset = layout.create_dataset(name, rows.shape, rows.dtype, fill_time="never")
        describe(layout)
        dataset[0, 0] = 0  # the first write gives the dataset its place, which is now after all else
        offset = dataset.id.get_offset()
        size = layout.id.get_filesize()
    file.write(head.getbuffer())
    file.seek(offset)
    for block in rows.blocks:
        file.write(block)
    file.truncate(max(size, file.tell()))
