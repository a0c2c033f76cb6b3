"""A command imports only what it needs: each of these would add a tenth of a second or more."""

import hashlib
import json
import subprocess
import sys
from ctypes.util import find_library

import numpy as np
import pytest
from bag_stores import cohort
from conftest import needs
from feature_files import put_slide

from slidewise import probes

SLIDE_READERS = {"openslide", "pydicom", "scipy", "torch"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "unneeded"),
    [
        ("cli.display", {*SLIDE_READERS, "h5py", "rich"}),
        ("engine.inputs.collect", {"asyncio", "tifffile"}),
        ("engine.slides.supervised", {*SLIDE_READERS, "tifffile"}),
        ("engine.store.export", SLIDE_READERS),
        ("engine.inspection", {"openslide", "pydicom", "scipy.ndimage", "torch"}),
        ("engine.pipeline.embedder", {"numba", "scipy.ndimage", "torch"}),
        ("engine.training.data.gallery", {"timm", "torchvision"}),
        ("probes.evaluation", {"scipy.stats", "sklearn", "timm"}),
        ("probes.predict.run", {"scipy.special", "sklearn", "timm", "torch"}),
    ],
)
def test_a_module_leaves_out_what_it_does_not_need(module, unneeded):
    code = f"import sys, slidewise.{module}; print(*sys.modules, flush=True); import os; os._exit(0)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert f"slidewise.{module}" in loaded and not unneeded & set(loaded)


WITHOUT_TORCH = """
import sys
from slidewise import probes
from slidewise.probes.search import Indexing, build_index

store, out = sys.argv[1:]
tiles = probes.from_store(store, f"{store}/labels.csv")
probes.evaluate(tiles, f"{out}/tiles", "retrieval", examples=0)
probes.evaluate(tiles, f"{out}/slides", probes.Retrieval(level="slide"), examples=0)
assert "matplotlib" not in sys.modules
probes.evaluate(tiles, f"{out}/svm", probes.Svm(folds=2))
build_index(store, settings=Indexing("compressed"))
assert "torch" not in sys.modules
"""


@pytest.mark.skipif(bool(find_library("cuda")), reason="torch is asked whether the driver has a GPU")
def test_retrieval_the_svm_and_the_index_need_no_torch(tmp_path):
    needs("faiss")
    store = tmp_path / "store"
    for number, rows in enumerate(np.random.default_rng(0).standard_normal((8, 10, 6), np.float32)):
        put_slide(store, f"s{number}", rows, f"p{number}")
    (store / "labels.csv").write_text("slide_id,label\n" + "".join(f"s{n},{'ab'[n % 2]}\n" for n in range(8)))
    done = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, store, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


PREDICT_WITHOUT_TORCH = """
import atexit, sys
from slidewise.cli.main import main

atexit.register(lambda: print(*sys.modules))
main()
"""


@pytest.mark.skipif(bool(find_library("cuda")), reason="torch is asked whether the driver has a GPU")
def test_predict_with_a_linear_probe_loads_neither_torch_nor_the_other_commands(tmp_path):
    store, labels = cohort(tmp_path, 8)
    linear = probes.Linear(fractions=(0.5,), draws=1)
    done = probes.evaluate(probes.from_store(store, labels), tmp_path / "run", linear)
    arguments = ["predict", tmp_path / "run", store, "--out", tmp_path / "out"]
    ran = subprocess.run([sys.executable, "-c", PREDICT_WITHOUT_TORCH, *arguments], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    loaded = set(ran.stdout.split())
    assert "slidewise.cli.predict" in loaded and not {"torch", "slidewise.cli.training"} & loaded

    [fitted] = done.results["linear"].models  # it holds torch's tensors, and an earlier version hashed those
    about = json.loads((tmp_path / "out/predictions.json").read_text())
    assert about["model_sha256"] == hashlib.sha256(fitted.as_bytes()).hexdigest()
