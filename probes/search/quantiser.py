"""Train the compressed index and add tiles to it. The large products run on the device; the result is FAISS's IVFPQ.

FAISS's own training and `add` would go through the OpenBLAS in its wheel, which is slow on newer processors.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from slidewise.kernels.arrays import (
    Array,
    ArrayDevice,
    as_type,
    device_type,
    lengths,
    library,
    on_device,
    on_host,
    products,
    split,
    sums_by_group,
)
from slidewise.kernels.topk import choose_search
from slidewise.probes.search.index import import_faiss
from slidewise.probes.search.shortlist import rotation

CODE_BYTES = 96  # a tile costs these, and 8 for its id
MAX_AXES = 768  # wider features keep this many principal components
MAX_LISTS = 8192
ROWS_A_LIST = 32  # of the sample that k-means is given
SMALL_SAMPLE = 16_384  # for covariances and code books
BLOCK_ROWS = 4096
ITERATIONS = 10


def train(draw: Callable[[int], np.ndarray], tiles: int, seed: int, device: ArrayDevice) -> Any:
    """An empty compressed index: a rotation, the centres of its inverted lists, and its code books.

    Args:
        draw: Gives so many unit rows of the store, in random order.
        tiles: About how many tiles the index will hold.
        seed: The random seed for the code books.
        device: Where the large products run.
    """
    lists = max(1, min(MAX_LISTS, tiles // ROWS_A_LIST, round(1.5 * math.sqrt(tiles))))
    count = min(tiles, max(SMALL_SAMPLE, lists * ROWS_A_LIST))
    axes = _principal_axes(on_device(draw(min(tiles, SMALL_SAMPLE)), device))[:MAX_AXES]
    xp = library(axes)
    parts = min(CODE_BYTES, math.ceil(len(axes) / 2))
    axes = xp.vstack([axes, xp.zeros((-len(axes) % parts, axes.shape[1]), dtype=axes.dtype, device=device)])
    sample = xp.empty((count, len(axes)), dtype=axes.dtype, device=device)
    for block in split(sample, BLOCK_ROWS):
        block[:] = products(on_device(draw(len(block)), device), axes)
    centres = _k_means(sample, lists)
    residuals = sample[:SMALL_SAMPLE] - centres[nearest(sample[:SMALL_SAMPLE], centres)]
    # Dealt out like cards, the residuals' principal axes give each byte of the code a like share of the variance.
    dealt = np.arange(len(axes)).reshape(-1, parts)
    dealt[1::2] = dealt[1::2, ::-1]
    turn = _principal_axes(residuals)[dealt.T.flatten()]
    return _assemble(
        matrix=on_host(turn @ axes),
        centres=on_host(products(centres, turn)),
        residuals=on_host(products(residuals, turn)),
        parts=parts,
        seed=seed,
    )


def _assemble(matrix: np.ndarray, centres: np.ndarray, residuals: np.ndarray, *, parts: int, seed: int) -> Any:
    faiss = import_faiss()
    axes, width = matrix.shape
    transform = faiss.LinearTransform(width, axes, False)
    faiss.copy_array_to_vector(matrix.ravel(), transform.A)
    coarse = faiss.IndexFlatL2(axes)
    coarse.add(centres)
    ivf = faiss.IndexIVFPQ(coarse, axes, len(centres), parts, 8)
    ivf.use_precomputed_table = -1  # it would take as much memory as the codes
    _fit_code_books(ivf.pq, residuals, np.random.default_rng(seed))
    ivf.is_trained = transform.is_trained = True
    return faiss.IndexPreTransform(transform, ivf)


def _fit_code_books(pq: Any, residuals: np.ndarray, rng: np.random.Generator) -> None:
    """k-means for all bytes of the code at once. FAISS's encoder assigns rows far faster than its `train` does."""
    faiss = import_faiss()
    pieces = residuals.reshape(len(residuals), pq.M, pq.dsub)
    columns = np.ascontiguousarray(pieces.reshape(-1, pq.dsub).T)
    first_words = pq.ksub * np.arange(pq.M)  # the code words of all bytes are numbered in one run
    all_words = pq.M * pq.ksub

    def set_words(words: np.ndarray) -> None:
        faiss.copy_array_to_vector(words.astype(np.float32).ravel(), pq.centroids)
        pq.sync_transposed_centroids()

    def random_words() -> np.ndarray:
        return pieces[np.resize(rng.permutation(len(pieces)), pq.ksub)].swapaxes(0, 1).reshape(-1, pq.dsub)

    set_words(random_words())
    for _ in range(ITERATIONS):
        members = (pq.compute_codes(residuals) + first_words).ravel()
        sizes = np.bincount(members, minlength=all_words)[:, None]
        sums = np.stack([np.bincount(members, weights=column, minlength=all_words) for column in columns], axis=1)
        set_words(np.where(sizes > 0, sums / sizes.clip(1), random_words()))


def adder(compressed: Any, device: ArrayDevice) -> Callable[[np.ndarray, np.ndarray], None]:
    """A function that adds (n, D) unit rows, with their (n,) ids, to the index `compressed`."""
    faiss = import_faiss()
    from faiss.contrib.ivf_tools import add_preassigned

    ivf = faiss.downcast_index(compressed.index)
    ivf.pq.sync_transposed_centroids()  # which FAISS encodes faster with
    matrix = on_device(rotation(compressed), device)
    centres = on_device(ivf.quantizer.reconstruct_n(0, ivf.nlist), device)

    def add(rows: np.ndarray, ids: np.ndarray) -> None:
        turned = products(on_device(rows, device), matrix)
        add_preassigned(ivf, on_host(turned), on_host(nearest(turned, centres)), ids)
        compressed.ntotal = ivf.ntotal

    return add


def nearest(rows: Array, centres: Array) -> Array:
    """(n,): each row's nearest centre. One more column turns the least distance into the greatest product."""
    xp = library(rows)
    search = choose_search("torch" if device_type(rows.device) == "cpu" else "auto", rows.device)
    centres = xp.hstack([centres, lengths(centres)[:, None] ** 2 / -2])
    padded = (xp.hstack([block, xp.ones_like(block[:, :1])]) for block in split(rows, BLOCK_ROWS // 4))
    return xp.concat([search(block, centres, 1).indices[:, 0] for block in padded])


def _k_means(rows: Array, count: int) -> Array:
    xp = library(rows)
    centres = rows[:count]
    for _ in range(ITERATIONS):
        members = nearest(rows, centres)
        sizes = as_type(xp.bincount(members, minlength=count), "float32")[:, None]
        centres = xp.where(sizes > 0, sums_by_group(rows, members, count) / sizes.clip(1), centres)
    return centres


def _principal_axes(rows: Array) -> Array:
    """(D, D), an axis a row, the greatest variance first."""
    xp = library(rows)
    centred = (rows - rows.mean(0)).T
    covariance = as_type(products(centred, centred), "float64")
    return as_type(xp.flip(xp.linalg.eigh(covariance).eigenvectors.T, (0,)), "float32")
