"""Read one slide's feature file, lazily."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from slidewise.engine.core.errors import SlidewiseError, cause, check_format
from slidewise.engine.store.rows import FeatureRows, check_unchanged, file_stamp

FORMAT_VERSION = 1
NO_COORDS = (
    "These features were imported without coordinates, so their tiles have no place on the slide. "
    "`slidewise status` says what `slidewise import` needs to place them."
)


class SlideFeatures:
    """The header is read at once, and arrays when they are asked for. No file stays open.

    Once the file has been replaced, asking for an array is an error, so that no array is paired with another's header.
    """

    def __init__(self, path: Path, slide_id: str) -> None:
        self.path = path
        self.id = slide_id
        self._stamp = file_stamp(path)
        with self._reading(), closing(open_unlocked(path)) as file:
            check_format(path, attribute(file, b"format_version", np.int64), FORMAT_VERSION)
            self.provenance: dict[str, Any] = json.loads(attribute(file, b"provenance", h5py.string_dtype()))

    def __repr__(self) -> str:
        return f"SlideFeatures({self.id!r}, {len(self)} rows)"

    def __len__(self) -> int:
        return self.provenance["tiles"]

    @property
    def features(self) -> np.ndarray:
        """(N, D), read-only and memory-mapped."""
        return self.rows.mapped()

    @cached_property
    def rows(self) -> FeatureRows:
        """A reader of chosen rows of the features, which keeps nothing open."""
        with self._open() as file:
            dataset = file["features"]
            return FeatureRows(str(self.path), self._stamp, dataset.shape, dataset.dtype.str, dataset.id.get_offset())

    @property
    def coords(self) -> np.ndarray | None:
        """(N, 2) int64: level-0 x, y of each tile's top-left corner. None unless `has_coords`."""
        return self.dataset("coords")

    @property
    def has_coords(self) -> bool:
        """Whether the tiles have places on a slide. Patches have none, and imported features may have none."""
        return not self.holds_patches and self.provenance.get("imported", {}).get("placed", True)

    def placed_coords(self) -> np.ndarray:
        """The same as `coords`, but it is an error if there are none."""
        if not self.has_coords:
            raise SlidewiseError(f"{self.id} holds patches, not a slide." if self.holds_patches else NO_COORDS)
        return np.asarray(self.coords)

    @property
    def fingerprints(self) -> list[str]:
        """What a model knows this slide by: the slide's fingerprint, and for imported features that of their values."""
        marks = (self.provenance["fingerprint"], self.provenance.get("imported", {}).get("values"))
        return list(dict.fromkeys(filter(None, marks)))

    @cached_property
    def patch_fingerprints(self) -> np.ndarray | None:
        """(N,) bytes: what a model knows each patch by. None for a slide, and for early files."""
        return self.dataset("fingerprints") if self.holds_patches else None

    @property
    def tissue_share(self) -> np.ndarray | None:
        """(N,) float32: the share of each tile that is tissue, from 0 to 1. None for patches and for early files."""
        return self.dataset("tissue_share")

    @property
    def focus(self) -> np.ndarray | None:
        """(N,) float32: each tile's sharpness, from 0 (blurred) to 1. None for patches and for early files."""
        return self.dataset("focus")

    def dataset(self, name: str) -> np.ndarray | None:
        """One of the file's datasets, read whole, or None if it has none of that name."""
        with self._open() as file:
            return file[name][:] if name in file else None

    @property
    def paths(self) -> list[str] | None:
        """Each patch's path below its folder. None for a slide."""
        with self._open() as file:
            return [os.fsdecode(path) for path in file["paths"][:]] if "paths" in file else None

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes of the file and of its `coords`, less the provenance."""
        return dict(self._attrs)

    @cached_property
    def _attrs(self) -> dict[str, Any]:
        with self._open() as file:
            found = {**file.attrs, **(file["coords"].attrs if "coords" in file else {})}
        return {key: value for key, value in found.items() if key != "provenance"}

    @property
    def holds_patches(self) -> bool:
        return self.provenance.get("format") == "patches"

    @contextmanager
    def _open(self) -> Iterator[h5py.File]:
        with self._reading(), h5py.File(self.path, "r", locking=False) as file:
            check_unchanged(self.path, self._stamp)
            yield file

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
            raise SlidewiseError(f"{self.path} is not a readable Slidewise feature file: {cause(error)}") from error


def tile_level0(attrs: Mapping[str, Any]) -> tuple[int, int]:
    """A tile's width and height in level-0 pixels, from a slide's `attrs`."""
    if "patch_size_level0" not in attrs:
        raise SlidewiseError(NO_COORDS)
    return int(attrs["patch_size_level0"]), int(attrs["patch_height_level0"])


def open_unlocked(path: Path) -> h5py.h5f.FileID:
    """A rerun reads every file's header, and h5py's low-level calls take less than half the time."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_file_locking(False, ignore_when_disabled=False)
    return h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, access)


def attribute(file: h5py.h5f.FileID, name: bytes, dtype: Any) -> Any:
    stored = h5py.h5a.open(file, name)
    stored.read(value := np.empty(stored.shape, dtype))
    return value.item()
