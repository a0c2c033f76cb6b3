"""FAISS's exact search on a GPU, called on torch's tensors where they lie.

`faiss.contrib.torch_utils` offers the same, but must never be imported. It replaces `Index.search` for the whole
process with a version that takes no `params`, which the search index needs.
"""

from functools import cache
from threading import Lock
from typing import Any

import faiss as _faiss
import torch
from torch import Tensor

faiss: Any = _faiss  # the CPU build, which type checkers may see, lacks the GPU's names

SCRATCH_BYTES = 256 << 20

_searching = Lock()  # FAISS's resources serve one thread at a time


def largest_products(queries: Tensor, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Queue the search on torch's current stream. Returns the (Q, k) largest dot products, and their rows' numbers.

    Args:
        queries: (Q, D) float32 on a GPU.
        rows: (N, D) float32 on the same GPU.
        k: How many rows to find for each query, at most 2,048.
    """
    device = queries.device
    queries = queries.float().contiguous()
    rows = rows.float().contiguous()
    scores = torch.empty(len(queries), k, dtype=torch.float32, device=device)
    indices = torch.empty(len(queries), k, dtype=torch.int64, device=device)

    search = faiss.GpuDistanceParams()
    search.metric = faiss.METRIC_INNER_PRODUCT
    search.k = k
    search.dims = rows.shape[1]
    search.device = device.index
    search.vectors = faiss.cast_integer_to_float_ptr(rows.data_ptr())
    search.vectorType = faiss.DistanceDataType_F32
    search.vectorsRowMajor = True
    search.numVectors = len(rows)
    search.queries = faiss.cast_integer_to_float_ptr(queries.data_ptr())
    search.queryType = faiss.DistanceDataType_F32
    search.queriesRowMajor = True
    search.numQueries = len(queries)
    search.outDistances = faiss.cast_integer_to_float_ptr(scores.data_ptr())
    search.outIndices = faiss.cast_integer_to_idx_t_ptr(indices.data_ptr())
    search.outIndicesType = faiss.IndicesDataType_I64

    with _searching, torch.cuda.device(device):
        resources = _resources(device)
        stream = faiss.cast_integer_to_cudastream_t(torch.cuda.current_stream().cuda_stream)
        resources.setDefaultStream(device.index, stream)
        faiss.bfKnn(resources, search)
    return scores, indices


@cache
def _resources(device: torch.device) -> Any:
    resources = faiss.StandardGpuResources()
    resources.setTempMemory(SCRATCH_BYTES)
    return resources
