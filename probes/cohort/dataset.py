"""What the probes read: the same tiles as one or more encoders see them, with their classes, patients and slides."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.core.text import some
from slidewise.engine.core.validation import check_range
from slidewise.engine.inputs.splits import SPLIT_WORDS
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.records import Record
from slidewise.kernels.topk import Rows, read_rows

BLOCK_ROWS = 8192
MAX_CLASSES = 200
MEMORY_SHARE = 0.8
FLOATS = (np.float16, np.float32, np.float64)  # that torch reads without a copy


@dataclass(frozen=True)
class Column:
    """A name for each row, as an index into `names`; -1 where a row has none."""

    codes: np.ndarray
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, values: Any) -> Self:
        """None, NaN and the empty string are no name. Numbers keep their numeric order."""
        values = values.tolist() if hasattr(values, "tolist") else list(values)
        values = [os.fsdecode(value) if isinstance(value, bytes) else value for value in values]  # as HDF5 gives text
        distinct = [value for value in set(values) if str(value) not in ("", "<NA>") and value is not None]
        distinct = [value for value in distinct if value == value]
        distinct.sort(key=lambda value: (0, value) if isinstance(value, int | float) else (1, str(value)))
        names = {name: code for code, name in enumerate(dict.fromkeys(map(str, distinct)))}
        codes = {value: names[str(value)] for value in distinct}
        return cls(np.fromiter((codes.get(value, -1) for value in values), np.int64, len(values)), tuple(names))

    def take(self, rows: np.ndarray) -> "Column":
        """Names that no row has any more are dropped."""
        codes = self.codes[rows]
        used = np.bincount(codes + 1, minlength=len(self.names) + 1)[1:] > 0
        renumbered = np.append(used.cumsum() - 1, -1)
        return Column(renumbered[codes], tuple(name for name, kept in zip(self.names, used, strict=True) if kept))

    def rows(self, name: str) -> np.ndarray:
        return np.flatnonzero(self.codes == self.names.index(name)) if name in self.names else np.empty(0, np.int64)

    def __getitem__(self, row: int) -> str | None:
        return self.names[code] if (code := self.codes[row]) >= 0 else None


@dataclass(frozen=True)
class Origin:
    """A slide or a part of a patch folder, and what is needed to show its tiles."""

    id: str
    record: Record | None
    tile_level0: tuple[int, int] = (0, 0)
    patches: Sequence[str] | None = None


@dataclass(frozen=True)
class Places:
    """Where each row came from."""

    origins: Sequence[Origin]
    table: np.ndarray  # (N, 3): its origin, then its level-0 x and y, or its number among the patches and 0

    def name(self, row: int) -> str:
        number, x, y = self.table[row].tolist()
        origin = self.origins[number]
        return f"{origin.id} at {x}, {y}" if origin.patches is None else origin.patches[x]


@dataclass(frozen=True)
class Selection:
    """Some rows of a matrix, read only when they are asked for."""

    matrix: Rows
    chosen: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.chosen), self.matrix.shape[1]

    def __getitem__(self, rows: slice | np.ndarray) -> Any:
        return self.matrix[self.chosen[rows]]


@dataclass(frozen=True)
class FittedOn:
    """The features that a linear probe or a MIL model was fitted on."""

    settings: dict[str, Any]  # the store's: the weights' hash, preprocessing, scale and tiling
    spec: str | None = None  # what --encoder said, where the store records it
    patches: bool = False  # patch images, whose scale nobody knows

    @classmethod
    def of(cls, *files: SlideFeatures) -> Self:
        """`files` are of one folder of a store."""
        spec = next(filter(None, (file.provenance.get("spec") for file in files)), None)
        patches = all(file.holds_patches for file in files)
        return cls(files[0].provenance["settings"], spec, patches)

    def as_stored(self) -> dict[str, Any]:
        """The keys and their order are fixed: a folder of predictions knows its model by a hash of these bytes."""
        return {"settings": self.settings, "spec": self.spec, "patches": self.patches}


@dataclass(frozen=True)
class Dataset:
    """Row i is the same tile in every matrix and every column. `from_arrays` and `from_store` make one."""

    features: Mapping[str, Rows]
    labels: Column
    patients: Column
    slides: Column
    splits: Column  # train, val or test, where a split was supplied
    places: Places | None = None
    notes: tuple[str, ...] = ()
    made_by: Mapping[str, FittedOn] = field(default_factory=dict)  # by encoder, where the features are a store's
    trained_on: Mapping[str, np.ndarray] = field(default_factory=dict)  # (N,) bool, for encoders that saw any row

    def __len__(self) -> int:
        return len(self.labels.codes)

    def take(self, rows: np.ndarray) -> "Dataset":
        if np.array_equal(rows, np.arange(len(self))):
            return self
        return Dataset(
            {encoder: Selection(matrix, rows) for encoder, matrix in self.features.items()},
            self.labels.take(rows),
            self.patients.take(rows),
            self.slides.take(rows),
            self.splits.take(rows),
            self.places and Places(self.places.origins, self.places.table[rows]),
            self.notes,
            self.made_by,
            {encoder: seen[rows] for encoder, seen in self.trained_on.items()},
        )

    def noting(self, *notes: str) -> "Dataset":
        return replace(self, notes=(*self.notes, *notes))

    def sample(self, most: int | None, seed: int = 0) -> "Dataset":
        """At most `most` rows, drawn at random."""
        check_range("max_tiles", most, 2)
        if most is None or len(self) <= most:
            return self
        rows = np.sort(np.random.default_rng(seed).choice(len(self), most, replace=False))
        return self.take(rows).noting(f"A random sample of {most:,} of the {len(self):,} tiles is used.")

    def place(self, row: int) -> str:
        return self.places.name(row) if self.places else f"row {row}"

    def check_classes(self) -> None:
        if not (classes := self.labels.names):
            raise SlidewiseError("No tile has a label: give --labels TABLE or --annotations DIR.")
        if (self.labels.codes < 0).any():
            raise SlidewiseError(
                f"Some rows have no label, the first being {self.place(int(self.labels.codes.argmin()))}."
            )
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise SlidewiseError(
                f"The labels name {len(classes):,} class{'es' * (len(classes) > 1)} ({some(classes)}), "
                f"and a probe needs 2 to {MAX_CLASSES}."
            )

    def check_finite(self, encoder: str) -> None:
        for start in range(0, len(self), BLOCK_ROWS):
            self._block(encoder, start)

    def matrix(self, encoder: str, device: torch.device) -> Tensor:
        """(N, D) float32, whole, and checked. The probes need room for it twice."""
        shape = tuple(self.features[encoder].shape)
        if (needed := 8 * shape[0] * shape[1]) > (limit := MEMORY_SHARE * memory_bytes(device)):
            raise SlidewiseError(
                f"{shape[0]:,} tiles of {encoder} need {needed / 1e9:,.1f} GB, and the limit on this device is "
                f"{limit / 1e9:,.1f} GB. Take a sample with --max-tiles."
            )
        matrix = torch.empty(shape, dtype=torch.float32, device=device)
        for start in range(0, len(self), BLOCK_ROWS):
            matrix[start : start + BLOCK_ROWS] = self._block(encoder, start)
        return matrix

    def _block(self, encoder: str, start: int) -> Tensor:
        block = read_rows(self.features[encoder], slice(start, start + BLOCK_ROWS)).float()
        if len(bad := block.norm(dim=1).isfinite().logical_not().nonzero()):
            row = int(bad[0])
            fault = "NaN" if block[row].isnan().any() else "infinite or huge values"
            raise SlidewiseError(f"The features of {encoder} hold {fault}, first in {self.place(start + row)}.")
        return block


def memory_bytes(device: torch.device) -> int:
    """All of the device's, or the container's share of it."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def part_name(text: str, place: str) -> str:
    if (name := SPLIT_WORDS.get(text.strip().lower())) is None:
        raise SlidewiseError(f"{place}: the split is {text!r}, and it must be train, val or test.")
    return name


def from_arrays(
    features: Any, labels: Any = None, *, patients: Any = None, slides: Any = None, split: Any = None
) -> Dataset:
    """`features` is (N, D), NumPy or torch, or a dict of such by encoder. The rest give one value for each row."""
    named = features if isinstance(features, Mapping) else {"features": features}
    matrices = {str(encoder): _as_matrix(str(encoder), matrix) for encoder, matrix in named.items()}
    if len(counts := {matrix.shape[0] for matrix in matrices.values()}) != 1:
        raise SlidewiseError(f"Every encoder needs the same rows, and their numbers are {sorted(counts)}.")
    count = counts.pop()
    columns = []
    for name, values in {"labels": labels, "patients": patients, "slides": slides, "split": split}.items():
        if values is not None and (shape := tuple(np.shape(values))) != (count,):
            raise SlidewiseError(f"{name} must have one value for each of the {count:,} rows, not the shape {shape}.")
        columns.append(Column(np.full(count, -1)) if values is None else Column.of(values))
    given = columns.pop()
    parts = Column.of([*(part_name(name, "split") for name in given.names), None]).take(given.codes)
    return Dataset(matrices, columns[0], columns[1], columns[2], parts)


def _as_matrix(encoder: str, matrix: Any) -> Rows:
    try:
        if not isinstance(matrix, Tensor) and not (isinstance(matrix, np.ndarray) and matrix.dtype in FLOATS):
            matrix = np.asarray(matrix, np.float32)
    except (TypeError, ValueError) as error:
        raise SlidewiseError(f"The features of {encoder} are not a matrix of numbers: {cause(error)}.") from error
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise SlidewiseError(f"The features of {encoder} must be (rows, width), not {tuple(matrix.shape)}.")
    return matrix
