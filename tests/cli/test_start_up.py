"""A command imports only what it needs: each of these would add a tenth of a second or more."""

import subprocess
import sys
from ctypes.util import find_library

import numpy as np
import pytest
from conftest import needs
from feature_files import put_slide

SLIDE_READERS = {"openslide", "pydicom", "scipy", "torch"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "unneeded"),
    [
        ("cli.display", SLIDE_READERS),
        ("engine.store.export", SLIDE_READERS),
        ("engine.inspection", {"openslide", "pydicom", "scipy.ndimage", "torch"}),
        ("engine.pipeline.embedder", {"numba", "scipy.ndimage", "torch"}),
        ("engine.training.data.gallery", {"timm", "torchvision"}),
        ("probes.evaluation", {"scipy.stats", "sklearn", "timm"}),
        ("probes.predict.run", {"scipy.stats", "sklearn", "timm"}),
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
