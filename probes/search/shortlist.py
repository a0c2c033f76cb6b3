"""Ask FAISS for the tiles that are worth scoring exactly."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from slidewise.probes.search.index import Effort, Index, import_faiss


def without(allowed: np.ndarray, runs: Iterable[tuple[int, int]]) -> np.ndarray:
    """A copy of a bitmap of tile numbers, with each run (first, count) cleared."""
    allowed = allowed.copy()
    for first, count in runs:
        touched = slice(first // 8, (first + count + 7) // 8)
        bits = np.unpackbits(allowed[touched], bitorder="little")
        bits[first % 8 : first % 8 + count] = 0
        allowed[touched] = np.packbits(bits, bitorder="little")
    return allowed


def shortlist(index: Index, query: np.ndarray, allowed: np.ndarray, effort: Effort) -> np.ndarray:
    """The numbers of the most promising tiles among `allowed`, a bitmap, in ascending order."""
    faiss = import_faiss()
    selector = faiss.IDSelectorBitmap(len(allowed), faiss.swig_ptr(allowed))
    if index.compressed:
        searched = faiss.downcast_index(index.faiss.index)
        query = rotation(index.faiss) @ query
        options = faiss.SearchParametersIVF(sel=selector, nprobe=lists_needed(searched, query, allowed, effort))
    else:
        searched, options = index.faiss, faiss.SearchParameters(sel=selector)
    numbers = searched.search(query[None], min(effort.shortlist, searched.ntotal), params=options)[1][0]
    return np.sort(numbers[numbers >= 0])


def lists_needed(ivf: Any, query: np.ndarray, allowed: np.ndarray, effort: Effort) -> int:
    """Only allowed tiles count, so a query looks past the lists that its own slide fills."""
    faiss, lists, left = import_faiss(), ivf.invlists, max(effort)
    for count, number in enumerate(ivf.quantizer.search(query[None], ivf.nlist)[1][0].tolist(), 1):
        if size := lists.list_size(number):
            tiles = faiss.rev_swig_ptr(lists.get_ids(number), size)
            left -= int(np.count_nonzero(allowed[tiles >> 3] >> (tiles & 7) & 1))
        if left <= 0:
            return count
    return ivf.nlist


def rotation(compressed: Any) -> np.ndarray:
    """(d, D), without a copy."""
    faiss = import_faiss()
    transform = faiss.downcast_VectorTransform(compressed.chain.at(0))
    return faiss.rev_swig_ptr(transform.A.data(), transform.A.size()).reshape(transform.d_out, transform.d_in)
