import numpy as np
import pytest
import torch
from conftest import needs

from slidewise.kernels import topk
from slidewise.kernels.arrays import on_host
from slidewise.kernels.topk import top_k

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=["faiss", "torch"])
def backend(request):
    if request.param == "faiss":
        needs("faiss")
    return request.param


def brute_force(queries, database, k, groups=None):
    queries, database = (
        x / np.linalg.norm(x.astype(float), axis=1, keepdims=True).clip(1e-30) for x in (queries, database)
    )
    scores = (queries[:, None] * database).sum(2).astype(np.float32)
    if groups is not None:
        scores[groups[0][:, None] == groups[1]] = -np.inf
    scores = np.pad(scores, ((0, 0), (0, k)), constant_values=-np.inf)
    order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    scores = np.take_along_axis(scores, order, 1)
    return scores, np.where(np.isinf(scores), -1, order)


@pytest.mark.parametrize("device", ["numpy", *DEVICES])
def test_equals_brute_force_with_duplicates_groups_and_any_block(backend, device, monkeypatch):
    monkeypatch.setattr(topk, "QUERY_ROWS", 32)
    for seed in range(60):
        rng = np.random.default_rng(seed)
        monkeypatch.setitem(topk.BLOCK_ROWS, device.replace("numpy", "cpu"), int(rng.choice([7, 64, 4096])))
        count, width, k = int(rng.integers(1, 200)), int(rng.integers(2, 40)), int(rng.choice([1, 5, 30, 250]))
        distinct = rng.normal(size=(rng.choice([1, 3, count // 2 + 1, 10 * count]), width)).astype(np.float32)
        database = distinct[rng.integers(len(distinct), size=count)]
        database[rng.random(count) < 0.02] = 0
        queries = np.concatenate([database[:20], rng.normal(size=(30, width)).astype(np.float32)])
        many = rng.choice([0, 1, 4, count])
        groups = (rng.integers(many, size=len(queries)), rng.integers(many, size=count)) if many else None
        asked = queries if device == "numpy" else torch.tensor(queries, device=device)
        hits = top_k(asked, database, k, groups and tuple(map(torch.tensor, groups)), backend)
        assert type(hits.scores) is type(hits.indices) is type(asked)
        scores, indices = brute_force(queries, database, k, groups)
        np.testing.assert_array_equal(on_host(hits.indices), indices, f"seed {seed}")
        np.testing.assert_allclose(on_host(hits.scores), scores, atol=2e-6)


def test_hand_worked_ties_and_missing_hits(backend):
    database = torch.tensor([[0.0, 1], [2, 0], [-1, 0], [1, 0], [1, 1]])
    hits = top_k(torch.tensor([[3.0, 0]]), database, 6, backend=backend)
    assert hits.indices.tolist() == [[1, 3, 4, 0, 2, -1]]
    assert hits.scores[0].tolist() == pytest.approx([1, 1, 0.5**0.5, 0, -1, -np.inf])


def test_empty_sides(backend):
    assert top_k(torch.ones(2, 3), torch.ones(0, 3), 2, backend=backend).indices.tolist() == [[-1, -1]] * 2
    assert top_k(torch.ones(0, 3), torch.ones(4, 3), 2, backend=backend).indices.shape == (0, 2)


def test_reads_a_half_precision_memory_map_and_changes_nothing(backend, tmp_path):
    rows = np.random.default_rng(0).normal(size=(300, 16)).astype(np.float16)
    np.save(tmp_path / "rows.npy", rows)
    queries = torch.tensor(rows[:9], dtype=torch.float32, requires_grad=True)
    with torch.autocast("cpu"):
        hits = top_k(queries, np.load(tmp_path / "rows.npy", "r"), 4, backend=backend)
    np.testing.assert_array_equal(hits.indices, brute_force(rows[:9], rows, 4)[1])
    np.testing.assert_array_equal(queries.detach(), rows[:9])


def test_refuses_mismatched_shapes():
    with pytest.raises(ValueError, match="cannot find"):
        top_k(torch.ones(2, 3), torch.ones(4, 5), 1)
    with pytest.raises(ValueError, match="one group"):
        top_k(torch.ones(2, 3), torch.ones(4, 3), 1, (torch.arange(2), torch.arange(3)))


def test_a_search_that_fails_its_trial_is_not_taken(monkeypatch):
    needs("faiss")
    monkeypatch.setattr(topk, "_faiss_search", lambda queries, block, k: topk._plain_search(-queries, block, k))
    monkeypatch.setattr(topk, "faiss_problem", topk.faiss_problem.__wrapped__)
    assert top_k(torch.eye(9), torch.eye(9), 1).indices.flatten().tolist() == list(range(9))
    with pytest.raises(RuntimeError, match="other neighbours"):
        top_k(torch.eye(9), torch.eye(9), 1, backend="faiss")
