import importlib
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from ray_cluster import loopback_network

from slidewise.engine import Embedder, Runtime
from slidewise.engine.sample.kidney import draw_kidney
from slidewise.engine.workers.worker import Worker

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)  # importing cuCIM would leave a log in the checkout

DEVICES = [
    pytest.param("cpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs this instead")),
    pytest.param("cuda:0", marks=pytest.mark.gpu),
]
QUICK_ENCODER = "timm:test_resnet@random"  # a few layers at 160 px: about a millisecond a tile


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def needs(module):
    """Import an optional library, or skip; CI installs them all, so there it fails."""
    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)


def command(*arguments):
    return [str(Path(sys.executable).with_name("slidewise")), *map(str, arguments)]


def run_command(*arguments, **options):
    """Run the real command. One that loads an encoder takes about two seconds; `embedder` takes none."""
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=300, **options)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SLIDEWISE_TEST_DATA"):
        pytest.skip("needs real slides: set SLIDEWISE_TEST_DATA to their folder")
    return Path(os.environ["SLIDEWISE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def embedder():
    """The whole pipeline on the CPU, with its worker process kept warm between tests."""
    with Embedder(QUICK_ENCODER, Runtime(device="cpu")) as warm:
        yield warm


@pytest.fixture(scope="session")
def kidney():
    """(1536, 1536, 3): a synthetic needle core on glass, at 0.5 µm/px."""
    pixels = draw_kidney(1536, 1536, 0.5, seed=0).pixels
    pixels.setflags(write=False)
    return pixels


@pytest.fixture
def narrow_heads(monkeypatch, warm_reader):
    from training_parts import NARROW  # it loads timm, which most tests do without

    for change in NARROW:
        monkeypatch.setattr(*change)


@pytest.fixture(scope="session")
def warm_worker():
    with Worker() as worker:
        yield SimpleNamespace(call=worker.call, close=lambda: None)


@pytest.fixture
def warm_reader(warm_worker, monkeypatch):
    """Training reads its tiles in one real child process that is kept between tests, and not in a new one each time."""
    monkeypatch.setattr("slidewise.engine.training.data.reader.Worker", lambda: warm_worker)


def isolated_network():
    with ExitStack() as stack:
        try:
            network = stack.enter_context(loopback_network())
        except OSError as error:
            pytest.skip(f"needs a loopback-only network namespace: {error}")
        yield network


empty_network = pytest.fixture(isolated_network)
network = pytest.fixture(isolated_network, scope="module")
