"""Write one slide's feature file."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import copyfileobj
from tempfile import SpooledTemporaryFile
from typing import Any

import h5py
import numpy as np

from slidewise.engine.core.atomic import atomic_file
from slidewise.engine.core.errors import SlideError, writing
from slidewise.engine.store.features import FORMAT_VERSION

SPOOL_BYTES = 4 << 20
ALIGNMENT_BYTES = 64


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
        with np.errstate(over="ignore"):
            rows = features.astype(self.dtype, copy=False).reshape(len(features), self.width)
        if not np.isfinite(rows).all():
            fault = "do not fit float16; store float32" if np.isfinite(features).all() else "are NaN or infinite"
            raise SlideError(f"some of its features {fault}")
        with writing(self.path):
            self._spool.write(rows.tobytes())
        self.rows += len(rows)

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

        HDF5 does not recover from a failed write, so it only lays the file out in memory, with the features last.

        Args:
            name: The dataset that says where each row came from: `coords` or `paths`.
            places: That dataset's values.
            place_attributes: That dataset's attributes.
            attributes: The file's attributes.
            columns: Other datasets with a value for each row, by name.
        """
        head = io.BytesIO()
        with h5py.File(head, "w", alignment_interval=ALIGNMENT_BYTES) as layout:
            layout.attrs.update(attributes | {"format_version": FORMAT_VERSION})
            dtype = h5py.string_dtype() if places.dtype == object else places.dtype
            layout.create_dataset(name, data=places, dtype=dtype).attrs.update(place_attributes)
            for column, values in columns.items():
                layout.create_dataset(column, data=values)
            unwritten = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            unwritten.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            features = layout.create_dataset(
                "features", (self.rows, self.width), self.dtype, dcpl=unwritten, fill_time="never"
            )
            offset = features.id.get_offset()
            size = layout.id.get_filesize()
        with atomic_file(self.path) as file:
            file.write(head.getvalue())
            file.seek(offset)
            self._spool.seek(0)
            copyfileobj(self._spool, file, SPOOL_BYTES)
            file.truncate(max(size, file.tell()))
            os.fsync(file.fileno())  # now, so that little time passes between the renames
            yield

    def close(self) -> None:
        """Drop the waiting rows."""
        with suppress(OSError):  # rows that a full disk refused
            self._spool.close()
