"""What the probes read: the same tiles as one or more encoders see them, with their classes, patients and slides."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.core.validation import check_range
from slidewise.engine.inputs.patients import id_in, is_missing, patient_in, patient_of, site_of
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.records import Record
from slidewise.kernels.arrays import (
    NUMPY,
    Array,
    ArrayDevice,
    as_type,
    device_type,
    is_tensor,
    lengths,
    library,
    on_device,
    on_host,
)
from slidewise.kernels.topk import Rows
from slidewise.probes.cohort.identity import merge_patients
from slidewise.probes.cohort.label_tables import split_in
from slidewise.probes.cohort.table import Categorical, Cohort

BLOCK_ROWS = 8192
MEMORY_SHARE = 0.8
FLOATS = (np.float16, np.float32, np.float64)  # that torch reads without a copy


@dataclass(frozen=True)
class Origin:
    """A slide or a part of a patch folder, and what is needed to show its tiles."""

    id: str
    record: Record | None
    tile_level0: tuple[int, int] = (0, 0)
    patches: Sequence[str] | None = None
    fingerprints: tuple[str, ...] = ()  # by which a saved model knows the slide again
    patch_fingerprints: np.ndarray | None = field(default=None, compare=False)  # bytes, in the order of `patches`

    @property
    def lacks_coords(self) -> bool:
        """Whether it is a slide that was imported without coordinates. Its tiles then go by their rows' numbers."""
        return self.patches is None and not any(self.tile_level0)


@dataclass(frozen=True)
class Places:
    """Where each row came from."""

    origins: Sequence[Origin]
    table: np.ndarray  # (N, 3): its origin, then its level-0 x and y, or its row's number and 0

    def name(self, row: int) -> str:
        """A tile's slide and corner, or a patch's path."""
        number, x, y = self.table[row].tolist()
        origin = self.origins[number]
        if origin.lacks_coords:
            return f"{origin.id}, row {x}"
        return f"{origin.id} at {x}, {y}" if origin.patches is None else origin.patches[x]

    def patch_fingerprints(self, rows: np.ndarray) -> list[str]:
        """The fingerprints of the patches among these rows, where the store has them."""
        stored = [origin.patch_fingerprints for origin in self.origins]
        if all(marks is None for marks in stored):
            return []
        places = self.table[rows, :2].tolist()
        return [marks[row].decode() for number, row in places if (marks := stored[number]) is not None]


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


@dataclass(frozen=True, kw_only=True)
class Dataset(Cohort):
    """A cohort with features: row i is the same tile in every matrix. `from_arrays` and `from_store` make one."""

    features: Mapping[str, Rows] = field(default_factory=dict)  # by encoder
    places: Places | None = None
    source: str = ""  # the name of the store, for a report
    made_by: Mapping[str, FittedOn] = field(default_factory=dict)  # by encoder, where the features are a store's
    trained_on: Mapping[str, np.ndarray] = field(default_factory=dict)  # (N,) bool, for encoders that saw any row

    def take(self, rows: np.ndarray) -> Self:
        """These rows, in this order. No feature is read."""
        if np.array_equal(rows, np.arange(len(self))):
            return self
        return replace(
            super().take(rows),
            features={encoder: Selection(matrix, rows) for encoder, matrix in self.features.items()},
            places=self.places and Places(self.places.origins, self.places.table[rows]),
            trained_on={encoder: seen[rows] for encoder, seen in self.trained_on.items()},
        )

    def sample(self, most: int | None, seed: int = 0) -> "Dataset":
        """At most `most` rows, drawn at random."""
        check_range("max_tiles", most, 2)
        if most is None or len(self) <= most:
            return self
        rows = np.sort(np.random.default_rng(seed).choice(len(self), most, replace=False))
        return self.take(rows).noting(f"A random sample of {most:,} of the {len(self):,} tiles is used.")

    def place(self, row: int) -> str:
        """A row in words, for messages."""
        if self.places:
            return self.places.name(row)
        return f"row {row}, of the slide {self.slides[row]}" if self.slides[row] else f"row {row}"

    def check_classes(self) -> None:
        """Refuse labels that a probe cannot learn."""
        if not self.labels.names:
            raise SlidewiseError("No tile has a label: give --labels TABLE or --annotations DIR.")
        if (self.labels.codes < 0).any():
            first = self.place(int(self.labels.codes.argmin()))
            raise SlidewiseError(f"Some rows have no label, the first being {first}.")
        self.check_class_count()

    def check_finite(self, encoder: str) -> None:
        """Refuse features that hold NaN or infinity."""
        for start in range(0, len(self), BLOCK_ROWS):
            self._block(encoder, start, NUMPY)

    def matrix(self, encoder: str, device: ArrayDevice) -> Array:
        """(N, D) float32, whole, and checked. The probes need room for it twice."""
        shape = tuple(self.features[encoder].shape)
        needed = 8 * shape[0] * shape[1]
        limit = MEMORY_SHARE * memory_bytes(device)
        if needed > limit:
            raise SlidewiseError(
                f"{shape[0]:,} tiles of {encoder} need {needed / 1e9:,.1f} GB, and the limit on this device is "
                f"{limit / 1e9:,.1f} GB. Take a sample with --max-tiles."
            )
        first = self._block(encoder, 0, device)
        matrix = library(first).empty(shape, dtype=first.dtype, device=first.device)
        matrix[:BLOCK_ROWS] = first
        for start in range(BLOCK_ROWS, len(self), BLOCK_ROWS):
            matrix[start : start + BLOCK_ROWS] = self._block(encoder, start, device)
        return matrix

    def _block(self, encoder: str, start: int, device: ArrayDevice) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            block = as_type(on_device(self.features[encoder][start : start + BLOCK_ROWS], device), "float32")
            is_finite = np.isfinite(on_host(lengths(block)))
        if not is_finite.all():
            row = int(is_finite.argmin())
            fault = "NaN" if np.isnan(on_host(block[row])).any() else "infinite or huge values"
            raise SlidewiseError(f"The features of {encoder} hold {fault}, first in {self.place(start + row)}.")
        return block


def memory_bytes(device: ArrayDevice) -> int:
    """All of the device's, or the container's share of it."""
    if device_type(device) == "cuda":
        import torch

        return torch.cuda.get_device_properties(device).total_memory
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def from_arrays(
    features: Any,
    labels: Any = None,
    *,
    patients: Any = None,
    slides: Any = None,
    sites: Any = None,
    split: Any = None,
) -> Dataset:
    """Make a dataset from your own features. Every argument but the first gives one value for each row.

    Args:
        features: An (N, D) array or tensor, or a dictionary of them by encoder.
        labels: The classes.
        patients: The patients' ids. Spellings such as `007` and `7` are one patient, and `NA` is none.
        slides: The slides' ids.
        sites: The hospitals or laboratories. Each is kept on one side of a split, where the classes allow it.
        split: `train`, `val` or `test`, to supply a split.
    """
    named = features if isinstance(features, Mapping) else {"features": features}
    matrices = {str(encoder): _as_matrix(str(encoder), matrix) for encoder, matrix in named.items()}
    counts = {matrix.shape[0] for matrix in matrices.values()}
    if len(counts) != 1:
        raise SlidewiseError(f"Every encoder needs the same rows, and their numbers are {sorted(counts)}.")
    count = counts.pop()

    def column(name: str, values: Any, read: Callable[[str], str | None] = str) -> Categorical:
        if values is None:
            return Categorical.empty(count)
        shape = tuple(np.shape(values))
        if shape != (count,):
            raise SlidewiseError(f"{name} must have one value for each of the {count:,} rows, not the shape {shape}.")
        return Categorical.of(values).renamed(read)

    slide_ids = column("slides", slides)
    barcodes = slide_ids.renamed(lambda name: patient_of(name, None))
    stated = column("patients", patients, lambda name: patient_in(name, "patients"))
    pairs = stated.codes * (len(barcodes.names) + 1) + barcodes.codes
    _, first_rows, pair_of_row = np.unique(pairs, return_index=True, return_inverse=True)
    ids = [tuple(filter(None, (stated[row], barcodes[row]))) for row in first_rows]
    merged, patient_keys, notes = merge_patients(ids)
    merged = merged.take(pair_of_row)
    return Dataset(
        features=matrices,
        labels=column("labels", labels, lambda name: None if is_missing(name) else name),
        patients=merged,
        slides=slide_ids,
        sites=merged.renamed(site_of) if sites is None else column("sites", sites, id_in),
        splits=column("split", split, lambda name: id_in(name) and split_in(name, "split")),
        copies=Categorical.empty(count),
        patient_keys=patient_keys,
        sites_named=sites is not None,
        notes=tuple(notes),
    )


def _as_matrix(encoder: str, matrix: Any) -> Rows:
    try:
        if not is_tensor(matrix) and not (isinstance(matrix, np.ndarray) and matrix.dtype in FLOATS):
            matrix = np.asarray(matrix, np.float32)
    except (TypeError, ValueError) as error:
        raise SlidewiseError(f"The features of {encoder} are not a matrix of numbers: {cause(error)}.") from error
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise SlidewiseError(f"The features of {encoder} must be (rows, width), not {tuple(matrix.shape)}.")
    return matrix
