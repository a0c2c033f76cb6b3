"""A command imports only what it needs: each of these would add a tenth of a second or more."""

import subprocess
import sys

import pytest

SLIDE_READERS = {"openslide", "pydicom", "scipy", "torch"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "unneeded"),
    [
        ("cli.display", SLIDE_READERS),
        ("engine.store.export", SLIDE_READERS),
        ("engine.inspection", {"pydicom", "torch"}),
        ("engine.training.data.gallery", {"timm", "torchvision"}),
        ("probes.evaluation", {"scipy.stats", "sklearn", "timm"}),
        ("probes.predict.run", {"scipy.stats", "sklearn", "timm"}),
    ],
)
def test_a_module_leaves_out_what_it_does_not_need(module, unneeded):
    code = f"import sys, slidewise.{module}; print(*sys.modules, flush=True); import os; os._exit(0)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert f"slidewise.{module}" in loaded and not unneeded & set(loaded)
