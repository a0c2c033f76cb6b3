"""MIDOG's score: centres are paired one to one within a radius, and the counts are pooled over the images."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial import KDTree

from slidewise.probes.dense.examples import Boxes
from slidewise.probes.scoring.intervals import Resamples, Score

THRESHOLDS = np.arange(5, 100) / 100
METRICS = ("f1", "precision", "recall")


class Pairing:
    """One image's detections against its truth. `radius` is in level-0 pixels, along x and y."""

    def __init__(self, found: Boxes, truth: Boxes, radius: np.ndarray) -> None:
        self.found = found
        self.truth = truth
        trees = [KDTree(boxes.centres / radius) for boxes in (found, truth)]
        near = trees[0].sparse_distance_matrix(trees[1], 1 + 1e-9, output_type="ndarray")
        near = near[found.classes[near["i"]] == truth.classes[near["j"]]]
        self._links = sparse.csr_array((np.ones(len(near), bool), (near["i"], near["j"])), (len(found), len(truth)))

    def partners(self, threshold: float) -> tuple[Boxes, np.ndarray]:
        """The detections that reach `threshold`, and for each its row of the truth, or -1, in a maximum matching."""
        rows = np.flatnonzero(self.found.scores >= threshold)
        return self.found[rows], maximum_bipartite_matching(self._links[rows], perm_type="column")

    def counts(self, threshold: float, only: int | None = None) -> tuple[int, int, int]:
        """True positives, false positives and false negatives, of all classes or of one."""
        found, partners = self.partners(threshold)
        ours = (found.classes == only) | (only is None)
        theirs = (self.truth.classes == only) | (only is None)
        right = int((ours & (partners >= 0)).sum())
        return right, int(ours.sum()) - right, int(theirs.sum()) - right


def rates(counts: np.ndarray) -> np.ndarray:
    """(..., 3) counts -> (..., 3) F1, precision and recall; 0 where there is nothing to count."""
    right, extra, missed = np.moveaxis(counts, -1, 0)
    return np.stack([right / np.maximum(right + wrong, 0.5) for wrong in ((extra + missed) / 2, extra, missed)], -1)


def best_threshold(pairings: Sequence[Pairing]) -> float:
    """The score threshold with the highest pooled F1, or the middle one of several."""
    counts = np.array([[each.counts(threshold) for each in pairings] for threshold in THRESHOLDS])
    f1 = rates(counts.sum(1))[:, 0]
    best = THRESHOLDS[f1 == f1.max()]
    return float(best[len(best) // 2])


def pooled(counts: np.ndarray, resamples: Resamples, rows: np.ndarray) -> dict[str, Score]:
    """F1, precision and recall of some images, from the (N, 3) counts of all images."""
    sums = resamples.sums(rows, counts[rows])
    values = np.where(sums.any(1, keepdims=True), rates(sums), np.nan)
    trials = resamples.groups_in(rows[counts[rows].any(1)])
    return {metric: resamples.score(column, trials=trials) for metric, column in zip(METRICS, values.T, strict=True)}
