"""Train the compressed index and add tiles to it. The large products run on the device; the result is FAISS's IVFPQ.

FAISS's own training and `add` would go through the OpenBLAS in its wheel, which is slow on newer processors.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slidewise.kernels.products import products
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


def train(draw: Callable[[int], np.ndarray], tiles: int, seed: int, device: torch.device) -> Any:
    """An empty compressed index: a rotation, the centres of its inverted lists, and its code books.

    Args:
        draw: Gives so many unit rows of the store, in random order.
        tiles: About how many tiles the index will hold.
        seed: The random seed for the code books.
        device: Where the large products run.
    """
    lists = max(1, min(MAX_LISTS, tiles // ROWS_A_LIST, round(1.5 * math.sqrt(tiles))))
    count = min(tiles, max(SMALL_SAMPLE, lists * ROWS_A_LIST))
    axes = _principal_axes(torch.from_numpy(draw(min(tiles, SMALL_SAMPLE))).to(device))[:MAX_AXES]
    parts = min(CODE_BYTES, math.ceil(len(axes) / 2))
    axes = torch.cat([axes, axes.new_zeros(-len(axes) % parts, axes.shape[1])])
    sample = axes.new_empty(count, len(axes))
    for block in sample.split(BLOCK_ROWS):
        block[:] = products(torch.from_numpy(draw(len(block))).to(device), axes)
    centres = _k_means(sample, lists)
    residuals = sample[:SMALL_SAMPLE] - centres[nearest(sample[:SMALL_SAMPLE], centres)]
    # Dealt out like cards, the residuals' principal axes give each byte of the code a like share of the variance.
    dealt = torch.arange(len(axes)).view(-1, parts)
    dealt[1::2] = dealt[1::2].flip(1)
    turn = _principal_axes(residuals)[dealt.T.flatten()]
    return _assemble(
        matrix=(turn @ axes).cpu().numpy(),
        centres=products(centres, turn).cpu().numpy(),
        residuals=products(residuals, turn).cpu().numpy(),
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


def adder(compressed: Any, device: torch.device) -> Callable[[np.ndarray, np.ndarray], None]:
    """A function that adds (n, D) unit rows, with their (n,) ids, to the index `compressed`."""
    faiss = import_faiss()
    from faiss.contrib.ivf_tools import add_preassigned

    ivf = faiss.downcast_index(compressed.index)
    ivf.pq.sync_transposed_centroids()  # which FAISS encodes faster with
    matrix = torch.tensor(rotation(compressed), device=device)
    centres = torch.tensor(ivf.quantizer.reconstruct_n(0, ivf.nlist), device=device)

    def add(rows: np.ndarray, ids: np.ndarray) -> None:
        turned = products(torch.from_numpy(rows).to(device), matrix)
        add_preassigned(ivf, turned.cpu().numpy(), nearest(turned, centres).cpu().numpy(), ids)
        compressed.ntotal = ivf.ntotal

    return add


def nearest(rows: Tensor, centres: Tensor) -> Tensor:
    """(n,): each row's nearest centre. One more column turns the least distance into the greatest product."""
    search = choose_search("torch" if rows.device.type == "cpu" else "auto", rows.device)
    centres = torch.cat([centres, centres.square().sum(1, keepdim=True) / -2], 1)
    padded = (torch.nn.functional.pad(block, (0, 1), value=1.0) for block in rows.split(BLOCK_ROWS // 4))
    return torch.cat([search(block, centres, 1).indices[:, 0] for block in padded])


def _k_means(rows: Tensor, count: int) -> Tensor:
    centres = rows[:count].clone()
    for _ in range(ITERATIONS):
        members = nearest(rows, centres)
        sizes = torch.bincount(members, minlength=count)[:, None]
        sums = torch.zeros_like(centres).index_add_(0, members, rows)
        centres = torch.where(sizes > 0, sums / sizes, centres)
    return centres


def _principal_axes(rows: Tensor) -> Tensor:
    """(D, D), an axis a row, the greatest variance first."""
    centred = (rows - rows.mean(0)).T.contiguous()
    covariance = products(centred, centred).double()
    return torch.linalg.eigh(covariance).eigenvectors.T.flip(0).float().contiguous()
