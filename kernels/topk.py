"""Exact nearest neighbours by cosine, in bounded memory: the one search behind retrieval, t-SNE and memory banks.

FAISS or torch shortlists in float32. Scores too close for float32 to order are settled in float64, so that
every back end, block size and device gives the same neighbours, and equal rows come in order of index.
It runs on NumPy's arrays or on torch's tensors, whichever the queries are.
"""

from collections.abc import Callable, Iterator
from functools import cache
from math import inf
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from slidewise.kernels.arrays import (
    Array,
    ArrayDevice,
    as_type,
    device_type,
    gather,
    largest,
    lengths,
    library,
    on_device,
    on_host,
    products,
    split,
    without_autocast,
)
from slidewise.kernels.faiss_threads import load_faiss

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

    scores: Array
    indices: Array


Search = Callable[[Array, Array, int], Hits]


def top_k(
    queries: Array,
    database: Rows,
    k: int,
    groups: tuple[Array, Array] | None = None,
    backend: Backend = "auto",
) -> Hits:
    """The k rows of `database` with the largest cosine to each query, on the queries' device.

    Args:
        queries: (Q, D), all finite: a tensor or a NumPy array. The hits are of the same kind.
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
        groups = on_device(groups[0], queries.device), on_device(groups[1], queries.device)
    queries = on_device(queries, queries.device)
    with without_autocast(queries), np.errstate(invalid="ignore"):  # one missing hit is subtracted from another
        return _search(queries, database, k, groups, choose_search(backend, queries.device))


def choose_search(backend: Backend, device: ArrayDevice) -> Search:
    """The function that shortlists one block of rows on `device`. Under `auto` it is FAISS, if that is usable."""
    if backend == "torch":
        return _plain_search
    problem = faiss_problem(device)
    if problem and backend == "faiss":
        raise RuntimeError(f"FAISS cannot be used: {problem}")
    return _plain_search if problem else _faiss_search


@cache
def faiss_problem(device: ArrayDevice) -> str | None:
    """Why FAISS cannot serve this device, if it cannot. It must first match a plain search on a small problem."""
    try:
        faiss = load_faiss()
    except (ImportError, OSError, RuntimeError) as error:  # the GPU build loads CUDA's libraries
        return f"it cannot be imported: {error}"
    if device_type(device) != "cpu" and not hasattr(faiss, "StandardGpuResources"):
        return "this build has no GPU support"
    rows = on_device(_unit(np.random.default_rng(0).standard_normal((1100, 48), np.float32)), device)
    queries = rows[:100]
    database = rows[100:]
    try:
        found = _faiss_search(queries, database, 8)
        truth = as_type(queries, "float64") @ as_type(database, "float64").T
        expected = (largest(truth, 8)[0], gather(truth, found.indices))
        matches = all(abs(scores - found.scores).max() < TOO_CLOSE for scores in expected)
    except Exception as error:  # SWIG passes on whatever CUDA raised
        return f"it fails on a small problem: {error}"
    return None if matches else "it finds other neighbours than a plain search"


def _search(queries: Array, database: Rows, k: int, groups: tuple[Array, Array] | None, search: Search) -> Hits:
    xp = library(queries)
    hits = _shortlist(_unit(as_type(queries, "float32")), database, k + SPARE, groups, search)
    close = hits.scores[:, :-1] - hits.scores[:, 1:] < TOO_CLOSE  # never between two missing hits, which gives NaN
    open_ended = hits.scores[:, k - 1] - hits.scores[:, -1] < TOO_CLOSE  # rows beyond the shortlist may tie too
    close &= ~open_ended[:, None]
    in_doubt = xp.zeros_like(hits.scores, dtype=xp.bool)
    in_doubt[:, :-1] = close
    in_doubt[:, 1:] |= close
    hits = _rescore(queries, database, hits, in_doubt)
    for rows in _parts(open_ended, QUERY_ROWS // 4):
        own = None if groups is None else (groups[0][rows], groups[1])
        hits.scores[rows, :k], hits.indices[rows, :k] = _settle(queries[rows], database, k, own)
    scores = xp.asarray(hits.scores[:, :k], copy=True)
    return Hits(scores, xp.where(scores == -inf, -1, hits.indices[:, :k]))


def _shortlist(queries: Array, database: Rows, k: int, groups: tuple[Array, Array] | None, search: Search) -> Hits:
    """Blocks follow the groups, so that most queries have no row of their own in a block and need no mask."""
    xp = library(queries)
    order = None
    extra = 0
    if groups is not None and len(groups[1]):
        extra = int(xp.unique(groups[1], return_counts=True)[1].max())
        if extra > SMALL_GROUP:
            order = groups[1].argsort(stable=True)
            extra = 0
    best = _no_hits(queries, k)
    for indices, block in _blocks(queries, database, order, BLOCK_ROWS[device_type(queries.device)]):
        block = _unit(as_type(block, "float32"))
        shared = xp.zeros(len(queries), dtype=xp.bool, device=queries.device)
        if groups is not None and order is not None:
            present = xp.unique(groups[1][indices])
            shared = xp.isin(groups[0], present)
            for rows in _parts(shared & (len(present) > 1), QUERY_ROWS):
                cosines = products(queries[rows], block)
                cosines[groups[0][rows, None] == groups[1][indices]] = -inf
                scores, places = largest(cosines, min(k, len(block)))
                _merge(best, rows, scores, indices[places])
        for rows in _parts(~shared, QUERY_ROWS):
            scores, places = search(_take(queries, rows), block, min(k + extra, len(block)))
            if groups is not None and extra:
                scores[groups[0][rows, None] == groups[1][indices[places]]] = -inf
            _merge(best, rows, scores, indices[places])
    return Hits(best.scores, xp.where(best.scores == -inf, -1, best.indices))


def _rescore(queries: Array, database: Rows, hits: Hits, chosen: Array) -> Hits:
    """Score the `chosen` (Q, k) hits again in float64, and put all in order."""
    k = chosen.shape[1]
    for part in _parts(chosen.flatten(), QUERY_ROWS // 4):
        askers = part // k
        ranks = part % k
        rows = on_device(database[on_host(hits.indices[askers, ranks])], queries.device)
        cosines = (_unit(as_type(rows, "float64")) * _unit(as_type(queries[askers], "float64"))).sum(1)
        hits.scores[askers, ranks] = as_type(cosines, "float32")
    for rows in _parts(chosen.any(1), QUERY_ROWS):
        hits.scores[rows], hits.indices[rows] = _in_order(hits.scores[rows], hits.indices[rows], k)
    return hits


def _settle(queries: Array, database: Rows, k: int, groups: tuple[Array, Array] | None) -> Hits:
    """The whole search again in float64, for queries with more ties than the shortlist holds."""
    xp = library(queries)
    queries = _unit(as_type(queries, "float64"))
    best = _no_hits(queries, k)
    for indices, block in _blocks(queries, database, None, BLOCK_ROWS["cpu"]):
        scores = as_type(queries @ _unit(as_type(block, "float64")).T, "float32")
        if groups is not None:
            scores[groups[0][:, None] == groups[1][indices]] = -inf
        indices = xp.broadcast_to(indices, scores.shape)
        best = _in_order(xp.hstack([best.scores, scores]), xp.hstack([best.indices, indices]), k)
    return best


def _in_order(scores: Array, indices: Array, k: int) -> Hits:
    """The best k by score and then by index, through one integer key that holds both."""
    xp = library(scores)
    bits = as_type((scores + 0.0).view(xp.int32), "int64")  # adding zero turns -0 into 0
    keys = xp.where(bits < 0, bits ^ 0x7FFFFFFF, bits) * 2**32 - (indices + 1)
    _, places = largest(keys, k)
    return Hits(gather(scores, places), gather(indices, places))


def _merge(best: Hits, rows: Array, scores: Array, indices: Array) -> None:
    xp = library(scores)
    best.scores[rows], places = largest(xp.hstack([best.scores[rows], scores]), best.scores.shape[1])
    best.indices[rows] = gather(xp.hstack([best.indices[rows], indices]), places)


def _blocks(queries: Array, database: Rows, order: Array | None, size: int) -> Iterator[tuple[Array, Array]]:
    """The numbers of each block's rows, and those rows, on the queries' device."""
    xp = library(queries)
    if order is None:
        order = xp.arange(database.shape[0], device=queries.device)
    for indices in split(order, size):
        ascending = indices[indices.argsort()]
        yield ascending, on_device(_take(database, ascending), queries.device)


def _take(matrix: Rows, ascending: Array) -> Array:
    first = int(ascending[0])
    last = int(ascending[-1])
    return matrix[slice(first, last + 1) if last - first < len(ascending) else on_host(ascending)]


def _parts(chosen: Array, size: int) -> list[Array]:
    [rows] = library(chosen).where(chosen)
    return split(rows, size)


def _no_hits(queries: Array, k: int) -> Hits:
    xp = library(queries)
    shape = (len(queries), k)
    scores = xp.full(shape, -inf, dtype=xp.float32, device=queries.device)
    return Hits(scores, xp.full(shape, -1, dtype=xp.int64, device=queries.device))


def _unit(rows: Array) -> Array:
    return rows / lengths(rows).clip(1e-30)[:, None]


def _plain_search(queries: Array, block: Array, k: int) -> Hits:
    return Hits(*largest(products(queries, block), k))


def _faiss_search(queries: Array, block: Array, k: int) -> Hits:
    faiss = load_faiss()
    if device_type(queries.device) == "cpu":  # FAISS's `knn` would use an OpenBLAS that is slow on new processors
        parts = [faiss.kmax(on_host(products(part, block)), k) for part in split(queries, QUERY_ROWS // 4)]
        return Hits(*(on_device(np.concatenate(each), queries.device) for each in zip(*parts, strict=True)))
    if k > FAISS_GPU_MAX_K:
        return _plain_search(queries, block, k)
    from slidewise.kernels.faiss_gpu import largest_products

    return Hits(*largest_products(queries, block, k))
