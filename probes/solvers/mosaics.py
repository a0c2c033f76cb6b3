"""Yottixel's distance between slides (Kalra et al. 2020), on the cosines of features in place of barcodes.

A slide's mosaic is a few tiles that stand for its kinds of tissue. Each tile of the query's mosaic finds its nearest in
the other slide's, and the median of those cosines ranks the slides.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from slidewise.kernels.arrays import on_device
from slidewise.kernels.products import products
from slidewise.kernels.topk import Hits, Rows
from slidewise.probes.solvers.settings import MOSAIC_TILES

CLUSTERED_TILES = 1000  # of a slide, evenly spaced
CLUSTERING_STEPS = 8
MAX_COSINES = 1 << 25  # held at a time


def mosaic(features: Rows, rows: np.ndarray) -> Tensor:
    """(MOSAIC_TILES, D) unit vectors: of these rows, the nearest to each centre that k-means finds.

    A slide with fewer tiles than that repeats them.
    """
    clustered = _evenly(rows, min(len(rows), CLUSTERED_TILES))
    tiles = normalize(on_device(features[clustered], torch.device("cpu")).float())
    centres = tiles[_evenly(np.arange(len(tiles)), MOSAIC_TILES)]
    for _ in range(CLUSTERING_STEPS):
        nearest = (tiles @ centres.T).argmax(1)
        sums = torch.zeros_like(centres).index_add_(0, nearest, tiles)
        centres = torch.where(sums.any(1, keepdim=True), normalize(sums), centres)
    return tiles[(centres @ tiles.T).argmax(1)]


def _evenly(rows: np.ndarray, count: int) -> np.ndarray:
    return rows[np.arange(count) * len(rows) // count]


def nearest_mosaics(queries: Tensor, database: Tensor, k: int, groups: tuple[Tensor, Tensor] | None) -> Hits:
    """As `top_k`, for (Q, MOSAIC_TILES, D) and (N, MOSAIC_TILES, D) mosaics."""
    step = max(1, MAX_COSINES // (len(database) * MOSAIC_TILES**2))
    found = Hits(torch.full((len(queries), k), -torch.inf), torch.full((len(queries), k), -1))
    for start in range(0, len(queries), step):
        rows = slice(start, start + step)
        cosines = products(queries[rows].flatten(0, 1), database.flatten(0, 1))
        scores = cosines.view(-1, MOSAIC_TILES, len(database), MOSAIC_TILES).amax(3).cpu().median(1).values
        if groups is not None:
            scores.masked_fill_(groups[0][rows, None] == groups[1], -torch.inf)
        ranked = scores.sort(dim=1, descending=True, stable=True)
        found.scores[rows, : len(database)] = ranked.values[:, :k]
        found.indices[rows, : len(database)] = ranked.indices[:, :k]
    return Hits(found.scores, found.indices.masked_fill(found.scores.isneginf(), -1))
