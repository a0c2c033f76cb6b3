"""Write one slide's feature file."""

import io
from contextlib import suppress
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
        self.path, self.width, self.dtype, self.rows = path, width, np.dtype(dtype), 0
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        self._spool = SpooledTemporaryFile(SPOOL_BYTES, dir=str(path.parent))  # noqa: SIM115

    def append(self, features: np.ndarray) -> None:
        """(n, width), in row order."""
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
        """`places` says where each row came from, and is stored as `name`: coords or paths.

        HDF5 does not recover from a failed write, so it only lays the file out in memory, with the features last.
        """
        head = io.BytesIO()
        with h5py.File(head, "w", alignment_interval=ALIGNMENT_BYTES) as layout:
            layout.attrs.update(attributes | {"format_version": FORMAT_VERSION})
            dtype = h5py.string_dtype() if places.dtype == object else places.dtype
            layout.create_dataset(name, data=places, dtype=dtype).attrs.update(place_attributes)
            unwritten = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            unwritten.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
            features = layout.create_dataset(
                "features", (self.rows, self.width), self.dtype, dcpl=unwritten, fill_time="never"
            )
            offset, size = features.id.get_offset(), layout.id.get_filesize()
        with atomic_file(self.path) as file:
            file.write(head.getvalue())
            file.seek(offset)
            self._spool.seek(0)
            copyfileobj(self._spool, file, SPOOL_BYTES)
            file.truncate(max(size, file.tell()))

    def close(self) -> None:
        with suppress(OSError):  # rows that a full disk refused
            self._spool.close()
