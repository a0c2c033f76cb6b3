"""The features' three main components, fitted once on the whole store so that a colour means the same everywhere."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.probes.search.vectors import unit
from slidewise.viewer.catalog import Catalog

SLIDES = 128  # in the sample, which takes the same number of rows from each
ROWS = 8192  # in the whole sample
BLOCK_ROWS = 4096
CLIPPED = 0.01  # the share of the sample beyond each end of a colour's range


@dataclass(frozen=True)
class Components:
    """Three principal axes, and the range of each that the colours span."""

    axes: np.ndarray  # (D, 3)
    low: np.ndarray  # (3,)
    high: np.ndarray
    shares: np.ndarray  # of the sample's variance

    def colours(self, features: np.ndarray) -> np.ndarray:
        """(N, D) -> (N, 3) between 0 and 1."""
        projected = np.concatenate([unit(block) @ self.axes for block in in_blocks(features)])
        return ((projected - self.low) / np.maximum(self.high - self.low, 1e-6)).clip(0, 1)


def in_blocks(features: np.ndarray) -> Iterator[np.ndarray]:
    """The (N, D) features as float32 blocks, so that a whole slide's are never in memory."""
    return (np.asarray(features[at : at + BLOCK_ROWS], np.float32) for at in range(0, len(features), BLOCK_ROWS))


def sample(catalog: Catalog) -> np.ndarray:
    """(n, D): unit-length features from all over the store. The same store gives the same rows."""
    rng = np.random.default_rng(0)
    slides = []
    names = catalog.scan()
    for number in rng.permutation(len(names)):
        with suppress(SlidewiseError):
            slides.append(catalog.entry(names[number]).features)
        if len(slides) == SLIDES:
            break
    each = ROWS // max(len(slides), 1)
    rows = [slide.features[np.sort(rng.permutation(len(slide))[:each])] for slide in slides]
    if len({block.shape[1] for block in rows}) != 1:
        raise SlidewiseError("The store's feature files are missing, or were made with different settings.")
    return unit(np.concatenate(rows, dtype=np.float32))


def fit_components(rows: np.ndarray) -> Components:
    """The first three principal components of (n, D) rows, and the range of each."""
    from sklearn.utils.extmath import randomized_svd

    centred = rows - rows.mean(axis=0)
    _, values, found = randomized_svd(centred, 3, random_state=0)
    axes = np.zeros((rows.shape[1], 3), np.float32)  # a tiny store may have fewer than three
    shares = np.zeros(3)
    axes[:, : len(found)] = found.T
    shares[: len(found)] = values**2 / max(float(np.square(centred).sum()), 1e-12)
    low, high = np.quantile(rows @ axes, [CLIPPED, 1 - CLIPPED], axis=0)
    return Components(axes, low, high, shares)
