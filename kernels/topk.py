"""Exact nearest neighbours by cosine, in bounded memory: the one search behind retrieval, t-SNE and memory banks.

FAISS or torch shortlists in float32. Scores too close for float32 to order are settled in float64, so that
every back end, block size and device gives the same neighbours, and equal rows come in order of index.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from slidewise.kernels.products import products

SPARE = 3  # shortlisted beyond k, so that a tie at the k-th place is seen
TOO_CLOSE = 4e-6  # more than float32 loses on a dot product of unit vectors
SMALL_GROUP = 16  # up to this size, a query's own group is fetched with the rest and dropped
FAISS_GPU_MAX_K = 2048
BLOCK_ROWS = {"cpu": 4096, "cuda": 65_536}
QUERY_ROWS = 4096

Backend = Literal["auto", "faiss", "torch"]


class Rows(Protocol):
    """An (N, D) matrix that need not be in memory: a tensor, an array, a memory map or a view of a store."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Any, /) -> Any: ...


class Hits(NamedTuple):
    """(Q, k), best first. Where fewer than k rows may be returned, the rest are -inf and -1."""

    scores: Tensor
    indices: Tensor


Search = Callable[[Tensor, Tensor, int], Hits]


@torch.no_grad()
def top_k(
    queries: Tensor,
    database: Rows,
    k: int,
    groups: tuple[Tensor, Tensor] | None = None,
    backend: Backend = "auto",
) -> Hits:
    """The k rows of `database` with the largest cosine to each query, on the queries' device.

    Args:
        queries: (Q, D), all finite.
        database: (N, D), all finite. It is read block by block, so it may be a memory map.
        k: How many rows to find for each query.
        groups: An integer for each query, and one for each row. A query is never given a row of its own group.
        backend: The library that shortlists the rows. All of them give the same result.
    """
    if k < 1 or queries.ndim != 2 or tuple(database.shape[1:]) != queries.shape[1:]:
        raise ValueError(f"cannot find {k} of {tuple(database.shape)} rows for {tuple(queries.shape)} queries")
    if groups is not None:
        if (len(groups[0]), len(groups[1])) != (len(queries), database.shape[0]):
            raise ValueError("there must be one group for each query and one for each row")
        groups = groups[0].to(queries.device), groups[1].to(queries.device)
    with torch.autocast(queries.device.type, enabled=False):
        return _search(queries, database, k, groups, choose_search(backend, queries.device))


def read_rows(matrix: Rows, rows: slice | np.ndarray) -> Tensor:
    """Without a copy where there need be none, so the result must not be written to."""
    found = matrix[rows]
    if isinstance(found, Tensor):
        return found.detach()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about read-only memory maps
        return torch.from_numpy(np.ascontiguousarray(found))


def choose_search(backend: Backend, device: torch.device) -> Search:
    """The function that shortlists one block of rows on `device`. Under `auto` it is FAISS, if that is usable."""
    if backend == "torch":
        return _torch_search
    problem = faiss_problem(device)
    if problem and backend == "faiss":
        raise RuntimeError(f"FAISS cannot be used: {problem}")
    return _torch_search if problem else _faiss_search


@cache
def faiss_problem(device: torch.device) -> str | None:
    """Why FAISS cannot serve this device, if it cannot. It must first match torch on a small problem."""
    try:
        import faiss
    except (ImportError, OSError, RuntimeError) as error:  # the GPU build loads CUDA's libraries
        return f"it cannot be imported: {error}"
    if device.type != "cpu" and not hasattr(faiss, "StandardGpuResources"):
        return "this build has no GPU support"
    rows = _unit(torch.randn(1100, 48, generator=torch.Generator().manual_seed(0))).to(device)
    queries = rows[:100]
    database = rows[100:]
    try:
        found = _faiss_search(queries, database, 8)
        truth = queries.double() @ database.double().T
        errors = torch.cat([truth.topk(8).values - found.scores, truth.gather(1, found.indices) - found.scores])
    except Exception as error:  # SWIG passes on whatever CUDA raised
        return f"it fails on a small problem: {error}"
    return None if errors.abs().max() < TOO_CLOSE else "it finds other neighbours than torch"


def _search(queries: Tensor, database: Rows, k: int, groups: tuple[Tensor, Tensor] | None, search: Search) -> Hits:
    hits = _shortlist(_unit(queries.float()), database, k + SPARE, groups, search)
    close = hits.scores[:, :-1] - hits.scores[:, 1:] < TOO_CLOSE  # never between two missing hits, which gives NaN
    open_ended = hits.scores[:, k - 1] - hits.scores[:, -1] < TOO_CLOSE  # rows beyond the shortlist may tie too
    close = torch.nn.functional.pad(close & ~open_ended[:, None], (1, 1))
    hits = _rescore(queries, database, hits, close[:, 1:] | close[:, :-1])
    for rows in _parts(open_ended, QUERY_ROWS // 4):
        own = None if groups is None else (groups[0][rows], groups[1])
        hits.scores[rows, :k], hits.indices[rows, :k] = _settle(queries[rows], database, k, own)
    scores = hits.scores[:, :k].contiguous()
    return Hits(scores, hits.indices[:, :k].masked_fill(scores.isneginf(), -1))


def _shortlist(queries: Tensor, database: Rows, k: int, groups: tuple[Tensor, Tensor] | None, search: Search) -> Hits:
    """Blocks follow the groups, so that most queries have no row of their own in a block and need no mask."""
    device = queries.device
    order = None
    extra = 0
    if groups is not None and len(groups[1]):
        extra = int(groups[1].unique(return_counts=True)[1].max())
        if extra > SMALL_GROUP:
            order = groups[1].argsort(stable=True)
            extra = 0
    best = _no_hits(len(queries), k, device)
    for indices, block in _blocks(database, order, BLOCK_ROWS[device.type], device):
        block = _unit(block.float())
        shared = torch.zeros(len(queries), dtype=torch.bool, device=device)
        if groups is not None and order is not None:
            present = groups[1][indices].unique()
            shared = torch.isin(groups[0], present)
            for rows in _parts(shared & (len(present) > 1), QUERY_ROWS):
                own = groups[0][rows, None] == groups[1][indices]
                found = products(queries[rows], block).masked_fill_(own, -torch.inf).topk(min(k, len(block)))
                _merge(best, rows, found.values, indices[found.indices])
        for rows in _parts(~shared, QUERY_ROWS):
            scores, places = search(_take(queries, rows), block, min(k + extra, len(block)))
            if groups is not None and extra:
                scores.masked_fill_(groups[0][rows, None] == groups[1][indices[places]], -torch.inf)
            _merge(best, rows, scores, indices[places])
    return Hits(best.scores, best.indices.masked_fill(best.scores.isneginf(), -1))


def _rescore(queries: Tensor, database: Rows, hits: Hits, chosen: Tensor) -> Hits:
    """Score the `chosen` (Q, k) hits again in float64, and put all in order."""
    for part in _parts(chosen.flatten(), QUERY_ROWS // 4):
        rows = read_rows(database, hits.indices.flatten()[part].cpu().numpy()).to(queries.device)
        cosines = (_unit(rows.double()) * _unit(queries[part // chosen.shape[1]].double())).sum(1)
        hits.scores.view(-1)[part] = cosines.float()
    for rows in _parts(chosen.any(1), QUERY_ROWS):
        hits.scores[rows], hits.indices[rows] = _in_order(hits.scores[rows], hits.indices[rows], chosen.shape[1])
    return hits


def _settle(queries: Tensor, database: Rows, k: int, groups: tuple[Tensor, Tensor] | None) -> Hits:
    """The whole search again in float64, for queries with more ties than the shortlist holds."""
    queries = _unit(queries.double())
    best = _no_hits(len(queries), k, queries.device)
    for indices, block in _blocks(database, None, BLOCK_ROWS["cpu"], queries.device):
        scores = (queries @ _unit(block.double()).T).float()
        if groups is not None:
            scores.masked_fill_(groups[0][:, None] == groups[1][indices], -torch.inf)
        best = _in_order(
            torch.cat([best.scores, scores], 1), torch.cat([best.indices, indices.expand_as(scores)], 1), k
        )
    return best


def _in_order(scores: Tensor, indices: Tensor, k: int) -> Hits:
    """The best k by score and then by index, through one integer key that holds both."""
    bits = (scores + 0.0).view(torch.int32).long()  # adding zero turns -0 into 0
    keys = torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits) * 2**32 - (indices + 1)
    places = keys.topk(k).indices
    return Hits(scores.gather(1, places), indices.gather(1, places))


def _merge(best: Hits, rows: Tensor, scores: Tensor, indices: Tensor) -> None:
    best.scores[rows], places = torch.cat([best.scores[rows], scores], 1).topk(best.scores.shape[1])
    best.indices[rows] = torch.cat([best.indices[rows], indices], 1).gather(1, places)


def _blocks(database: Rows, order: Tensor | None, size: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    for start in range(0, database.shape[0], size):
        stop = min(start + size, database.shape[0])
        indices = torch.arange(start, stop, device=device) if order is None else order[start:stop].sort().values
        yield indices, _take(database, indices).to(device)


def _take(matrix: Rows, ascending: Tensor) -> Tensor:
    first = int(ascending[0])
    last = int(ascending[-1])
    return read_rows(matrix, slice(first, last + 1) if last - first < len(ascending) else ascending.cpu().numpy())


def _parts(chosen: Tensor, size: int) -> tuple[Tensor, ...]:
    rows = chosen.nonzero()[:, 0]
    return rows.split(size) if len(rows) else ()


def _no_hits(count: int, k: int, device: torch.device) -> Hits:
    scores = torch.full((count, k), -torch.inf, dtype=torch.float32, device=device)
    return Hits(scores, torch.full((count, k), -1, device=device))


def _unit(rows: Tensor) -> Tensor:
    return torch.nn.functional.normalize(rows, dim=1, eps=1e-30).contiguous()


def _torch_search(queries: Tensor, block: Tensor, k: int) -> Hits:
    return Hits(*products(queries, block).topk(k))


def _faiss_search(queries: Tensor, block: Tensor, k: int) -> Hits:
    import faiss

    if queries.device.type == "cpu":  # FAISS's `knn` takes its products from an OpenBLAS that is slow on new processors
        parts = [faiss.kmax(products(part, block).numpy(), k) for part in queries.split(QUERY_ROWS // 4)]
        return Hits(*(torch.from_numpy(np.concatenate(each)) for each in zip(*parts, strict=True)))
    if k > FAISS_GPU_MAX_K:
        return _torch_search(queries, block, k)
    from slidewise.kernels.faiss_gpu import largest_products

    return Hits(*largest_products(queries, block, k))
