"""A dataset of tiles as one of slides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import some
from slidewise.kernels.arrays import on_host
from slidewise.kernels.topk import Rows
from slidewise.probes.cohort.dataset import BLOCK_ROWS, Dataset
from slidewise.probes.cohort.table import Categorical


@dataclass(frozen=True)
class SlideMeans:
    """A matrix whose rows are the slides' mean features. A slide's tiles are read when its row is asked for."""

    tiles: Rows
    members: Sequence[np.ndarray]  # each slide's rows of `tiles`

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.members), self.tiles.shape[1]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        return np.array([self._mean(self.members[slide]) for slide in np.arange(len(self.members))[rows]])

    def _mean(self, rows: np.ndarray) -> np.ndarray:
        blocks = (rows[start : start + BLOCK_ROWS] for start in range(0, len(rows), BLOCK_ROWS))
        sums = [on_host(self.tiles[block]).sum(0, np.float64) for block in blocks]
        return (np.sum(sums, 0) / len(rows)).astype(np.float32)


def by_slide(dataset: Dataset) -> Dataset:
    """A row for each slide, whose features are `SlideMeans`. All of a slide's tiles must have one class."""
    codes = dataset.slides.codes
    if (codes < 0).any():
        raise SlidewiseError(
            f"Slide retrieval needs each tile's slide, and {dataset.place(int(codes.argmin()))} has none. "
            "Give a table with a column slide_id."
        )
    members = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    first_rows = np.array([rows[0] for rows in members])

    def check_shared(column: Categorical, what: str, advice: str) -> None:
        mixed = dataset.slides.take(np.flatnonzero(column.codes != column.codes[first_rows][codes])).names
        if mixed:
            raise SlidewiseError(f"Slide retrieval needs one {what} for each slide, but {some(mixed)} {advice}.")

    check_shared(dataset.labels, "class", "have tiles of several: give --labels a table of slides or patients")
    check_shared(dataset.patients, "patient", "have tiles of several")
    check_shared(dataset.splits, "side of the split", "have tiles on several")
    return replace(
        dataset.take(first_rows),
        features={encoder: SlideMeans(matrix, members) for encoder, matrix in dataset.features.items()},
        places=None,
        trained_on={encoder: np.bincount(codes, seen) > 0 for encoder, seen in dataset.trained_on.items()},
    )
