"""Ask FAISS for the tiles that are worth scoring exactly. A bitmap of tile ids says which of them are allowed."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from slidewise.probes.search.index import Effort, Index, import_faiss


def without(allowed: np.ndarray, runs: Iterable[tuple[int, int]]) -> np.ndarray:
    """A copy of the bitmap `allowed`, with each run of ids, given as (first, count), cleared."""
    allowed = allowed.copy()
    for first, count in runs:
        touched = slice(first // 8, (first + count + 7) // 8)
        bits = np.unpackbits(allowed[touched], bitorder="little")
        bits[first % 8 : first % 8 + count] = 0
        allowed[touched] = np.packbits(bits, bitorder="little")
    return allowed


def shortlist(index: Index, query: np.ndarray, allowed: np.ndarray, effort: Effort) -> np.ndarray:
    """The ids of the allowed tiles that seem nearest to the unit vector `query`, in ascending order."""
    faiss = import_faiss()
    selector = faiss.IDSelectorBitmap(len(allowed), faiss.swig_ptr(allowed))
    if index.compressed:
        searched = faiss.downcast_index(index.faiss.index)
        query = rotation(index.faiss) @ query
        options = faiss.SearchParametersIVF(sel=selector, nprobe=_lists_to_probe(searched, query, allowed, effort))
    else:
        searched = index.faiss
        options = faiss.SearchParameters(sel=selector)
    _, [ids] = searched.search(query[None], min(effort.shortlist, searched.ntotal), params=options)
    return np.sort(ids[ids >= 0])


def _lists_to_probe(ivf: Any, query: np.ndarray, allowed: np.ndarray, effort: Effort) -> int:
    """Only allowed tiles count towards the effort, so a query looks past the lists that its own slide fills."""
    faiss = import_faiss()
    lists = ivf.invlists
    still_needed = max(effort)
    _, [nearest_first] = ivf.quantizer.search(query[None], ivf.nlist)
    for count, number in enumerate(nearest_first.tolist(), start=1):
        size = lists.list_size(number)
        if size:
            ids = faiss.rev_swig_ptr(lists.get_ids(number), size)
            is_allowed = (allowed[ids >> 3] >> (ids & 7)) & 1
            still_needed -= int(np.count_nonzero(is_allowed))
        if still_needed <= 0:
            return count
    return ivf.nlist


def rotation(compressed: Any) -> np.ndarray:
    """The (d, D) matrix that a compressed index applies to features first. It is a view, not a copy."""
    faiss = import_faiss()
    transform = faiss.downcast_VectorTransform(compressed.chain.at(0))
    return faiss.rev_swig_ptr(transform.A.data(), transform.A.size()).reshape(transform.d_out, transform.d_in)
