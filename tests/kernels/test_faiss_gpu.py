"""The GPU's search, with FAISS's CPU search in place of the one call that needs a card."""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import needs
from simulated_gpu import GPU, simulated_gpu

from slidewise.kernels import topk

# pytest imports every test file before it runs any, so all the search tests run after the GPU branch's imports.
faiss = needs("faiss")
faiss_gpu = needs("slidewise.kernels.faiss_gpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU's own tests run instead")
def test_it_finds_the_neighbours_on_torchs_stream_and_leaves_faiss_as_it_was(monkeypatch):
    needs("triton")
    streams = []
    resources = SimpleNamespace(setDefaultStream=lambda device, stream: streams.append(stream))

    def at(pointer, kind, *shape):
        return np.ctypeslib.as_array(ctypes.cast(int(pointer), ctypes.POINTER(kind)), shape)

    def search(_, asked):
        queries = at(asked.queries, ctypes.c_float, asked.numQueries, asked.dims)
        rows = at(asked.vectors, ctypes.c_float, asked.numVectors, asked.dims)
        scores, indices = faiss.knn(queries, rows, asked.k, asked.metric)
        at(asked.outDistances, ctypes.c_float, *scores.shape)[:] = scores
        at(asked.outIndices, ctypes.c_int64, *indices.shape)[:] = indices

    of_the_gpu_build = {
        "GpuDistanceParams": SimpleNamespace,
        "DistanceDataType_F32": 1,
        "IndicesDataType_I64": 1,
        "cast_integer_to_cudastream_t": int,
    }
    for name, value in of_the_gpu_build.items():
        if not hasattr(faiss, name):
            monkeypatch.setattr(faiss, name, value, raising=False)
    monkeypatch.setattr(faiss, "bfKnn", search, raising=False)
    monkeypatch.setattr(faiss_gpu, "_resources", lambda device: resources)

    rows = torch.randn(60, 8, generator=torch.Generator().manual_seed(0))
    with simulated_gpu(), torch.cuda.stream(torch.cuda.Stream()):
        on_gpu = rows.to(GPU)
        hits = [each.cpu() for each in topk._faiss_search(on_gpu[50:], on_gpu[5:50], 3)]
        assert [int(stream) for stream in streams] == [torch.cuda.current_stream().cuda_stream]
    torch.testing.assert_close(hits, list((rows[50:] @ rows[5:50].T).topk(3)))

    assert "faiss.contrib.torch_utils" not in sys.modules
    index = faiss.IndexFlatIP(8)
    index.add(rows.numpy())
    assert index.search(rows[:1].numpy(), 1, params=faiss.SearchParameters())[1].shape == (1, 1)
