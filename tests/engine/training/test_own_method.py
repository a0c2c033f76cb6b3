"""Training with the user's own method, and from the user's own network."""

import json
from dataclasses import replace

import pytest
import torch
from conftest import QUICK_ENCODER
from PIL import Image
from torch.nn import functional as F

from slidewise.engine import Hardware, SlidewiseError, Training, train
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.training.defaults import PUBLISHED
from slidewise.engine.training.methods import METHODS, Branch, Method, mlp
from slidewise.engine.training.methods.simclr import SimClr

pytestmark = pytest.mark.usefixtures("warm_reader")


class Pull(Method):
    strength = 1.0

    def build(self, backbone, width):
        self.online = Branch(backbone, mlp(width, 16, 8))

    def forward(self, batch, step):
        first, second = self.online.of_crops(batch.views)
        return self.strength * F.mse_loss(first, second) + F.relu(1 - first.std(0)).mean()


@pytest.fixture
def run(tmp_path, kidney):
    (tmp_path / "patches").mkdir()
    for number in range(8):
        Image.fromarray(kidney[500 + 40 * number :][:48, 700:748]).save(tmp_path / f"patches/{number}.png")

    def run(method, out="run", encoder=QUICK_ENCODER):
        training = Training(method, epochs=2, batch=4, size=32)
        return train(tmp_path / "patches", tmp_path / out, encoder, training, hardware=Hardware(device="cpu"))

    return run


def test_a_class_trains_and_resumes_only_as_it_was(run, monkeypatch):
    finished = run(Pull)
    assert load_encoder(finished.encoder).weights_hash != load_encoder(finished.snapshots[0]).weights_hash
    assert json.loads((finished.root / "run.json").read_text())["settings"]["method"].startswith("Pull ")
    assert run(Pull).history == finished.history
    monkeypatch.setattr(Pull, "strength", 2.0)
    with pytest.raises(SlidewiseError, match="holds a run with other settings"):
        run(Pull)


def test_a_subclass_inherits_the_published_recipe(run):
    class Same(SimClr):
        pass

    assert load_encoder(run(Same).encoder).weights_hash == load_encoder(run("simclr", "other").encoder).weights_hash
    assert all(method.defaults is PUBLISHED[name] for name, method in METHODS.items())


def test_a_class_that_is_no_method_is_explained(run):
    class Empty(Pull):
        defaults = replace(Pull.defaults, lr=1.0)

        def build(self, backbone, width):
            self.backbone = backbone

    with pytest.raises(SlidewiseError, match="must be a subclass of Method"):
        run(torch.nn.Linear)
    with pytest.raises(SlidewiseError, match=r"Empty\.build must set self\.online"):
        run(Empty)


def test_a_network_of_ones_own_trains_and_its_snapshots_load(run, tmp_path):
    source = "from torch import nn\ndef build(): return nn.Sequential(nn.Conv2d(3, 8, 4), nn.AdaptiveAvgPool2d(1))"
    (tmp_path / "trained_nets.py").write_text(source)
    spec = f"py:{tmp_path}/trained_nets.py:build"
    finished = run(Pull, encoder=spec)
    start, first, last = map(load_encoder, (spec, finished.snapshots[0], finished.encoder))
    assert start.weights_hash == first.weights_hash != last.weights_hash
    assert (last.size, len(last.seen.marks)) == (32, 8)
