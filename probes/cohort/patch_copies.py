"""Find the patches of a store that are byte copies of others, so that none is both learnt from and tested."""

from pathlib import Path

import numpy as np

from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import some
from slidewise.engine.inputs.copies import full_digest
from slidewise.engine.inputs.source import Source
from slidewise.probes.cohort.dataset import BLOCK_ROWS, Dataset
from slidewise.probes.cohort.leakage import spare_copies

PROJECTED_WIDTH = 6
NEAR = 0.01  # of a row's length. Copies differ by rounding alone, as when they fell in batches of different sizes


def without_copied_patches(dataset: Dataset) -> Dataset:
    """Each file is used once, as in `finetune`. Only the files of patches with almost equal features are read."""
    assert dataset.places
    origins = dataset.places.origins
    is_patch = np.array([origin.patches is not None for origin in origins])
    rows = np.flatnonzero(is_patch[dataset.places.table[:, 0]])
    if len(rows) < 2:
        return dataset
    features = next(iter(dataset.features.values()))
    suspects = rows[_has_near_twin(dataset, rows)]
    contents = []
    for row in suspects.tolist():
        record = origins[dataset.places.table[row, 0]].record
        digest = record and full_digest(Source("", Path(record.source, dataset.place(row))))
        contents.append(digest or np.asarray(features[row : row + 1]).tobytes())  # its file may have gone
    spare = suspects[spare_copies(contents, [dataset.splits[row] for row in suspects])]
    if not len(spare):
        return dataset
    names = some([dataset.place(row) for row in spare])
    note = Notice("copies", f"{len(spare):,} patches are copies of others, and are left out: {names}.")
    return dataset.take(np.setdiff1d(np.arange(len(dataset)), spare)).noting(note)


def _has_near_twin(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """(n,) bool. Equal rows stay equal under a random projection, in which near neighbours are quick to find."""
    from scipy.spatial import KDTree

    features = next(iter(dataset.features.values()))
    directions = np.random.default_rng(0).standard_normal((features.shape[1], PROJECTED_WIDTH), np.float32)
    blocks = []
    with np.errstate(all="ignore"):  # a probe refuses broken features later, by name
        for start in range(0, len(rows), BLOCK_ROWS):
            block = np.asarray(features[rows[start : start + BLOCK_ROWS]])
            blocks.append(block @ directions / np.linalg.norm(block, axis=1, keepdims=True))
    points = np.nan_to_num(np.concatenate(blocks), posinf=0, neginf=0)
    distinct, index, counts = np.unique(points, axis=0, return_inverse=True, return_counts=True)
    distances = KDTree(distinct).query(distinct, 2, distance_upper_bound=NEAR)[0][:, 1]
    return (np.isfinite(distances) | (counts > 1))[index]
