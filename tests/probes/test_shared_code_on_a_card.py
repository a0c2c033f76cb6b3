"""The code that NumPy and torch share gives NumPy's results on a simulated GPU, whose memory NumPy cannot read."""

import numpy as np
import pytest
import torch
from conftest import needs
from simulated_gpu import GPU, simulated_gpu

from slidewise.kernels import onednn
from slidewise.kernels.arrays import NUMPY, on_device, on_host
from slidewise.kernels.topk import top_k
from slidewise.probes import from_arrays
from slidewise.probes.cohort import dataset
from slidewise.probes.search import quantiser
from slidewise.probes.solvers import rbf

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU's own tests run instead")
LABELS = np.arange(300) % 2
ROWS = np.random.default_rng(0).standard_normal((300, 8), np.float32) + np.eye(8, dtype=np.float32)[LABELS] * 4


def neighbours(device):
    database = np.vstack([ROWS, ROWS[:40], np.repeat(ROWS[:1], 9, 0)])  # with ties, some of them beyond the shortlist
    groups = np.arange(len(database)) // 20
    return on_host(top_k(on_device(ROWS, device), database, 3, (groups[: len(ROWS)], groups), "torch").indices)


def svm_scores(device):
    features = from_arrays({"encoder": ROWS}, LABELS).matrix("encoder", device)
    return rbf.fit_predict(features[:200], LABELS[:200], features[200:], 2, 1)[1]


def indexed_rows(device):
    needs("faiss")
    index = quantiser.train(lambda count: ROWS[:count], len(ROWS), 0, device)
    quantiser.adder(index, device)(ROWS, np.arange(len(ROWS)))
    found = index.search(ROWS, 1)[1][:, 0]
    assert found.tolist() == list(range(len(ROWS)))
    return found


@pytest.mark.parametrize("job", [neighbours, svm_scores, indexed_rows])
def test_a_card_gives_what_numpy_gives(job, monkeypatch):
    needs("triton")
    expected = job(NUMPY)
    monkeypatch.setattr(dataset, "memory_bytes", lambda device: 1 << 30)
    monkeypatch.setattr(onednn, "is_usable", lambda: False)  # its trial would fail on the card, for the whole process
    with simulated_gpu():
        found = job(GPU)
    np.testing.assert_allclose(found, expected, atol=5e-3)
