"""The user's own network: as `py:MODULE:FUNCTION`, and as an object."""

import re
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn

from slidewise.engine import Embedder, Encoder, Runtime, Settings, SlidewiseError, embed
from slidewise.engine.encoders.cpu.rewrite import FusedResNet, tune_for_cpu
from slidewise.engine.encoders.load import load_encoder, load_encoders
from slidewise.engine.encoders.spec import absolute_spec, stored_spec
from slidewise.engine.encoders.user_code import PackedNetwork
from slidewise.engine.reference import worst_cosine
from slidewise.engine.slides.svs import write_svs

SOURCE = """
from torch import nn
from slidewise.engine import Encoder

def build():
    return nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1))

def stated():
    return Encoder(build(), size=64, interpolation="bilinear", mean=[0.5] * 3, mpp=1.0, tile=128, name="my net")

def broken():
    return {}["weights"]

def nothing():
    pass
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    """The name of a module in the working folder."""
    name = f"nets_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return name


class Pooled(nn.Module):
    def __init__(self, pool):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 8, 8, 8)
        self.pool = pool

    def forward(self, images):
        return self.pool(self.conv(images))


def loaded(network):
    return load_encoder(PackedNetwork.of(network))


def test_a_function_is_found_by_module_or_by_file(module, tmp_path, monkeypatch):
    first = load_encoder(f"py:{module}:build")
    assert (first.size, first.mean, first.width) == (224, (0.485, 0.456, 0.406), 8)
    assert first.name == f"py-sequential-{first.weights_hash[:8]}"
    assert load_encoder(f"py:{module}.py:build").identity() == first.identity()
    anywhere = absolute_spec(first.spec)
    monkeypatch.chdir("/")
    assert anywhere == f"py:{tmp_path}/{module}:build"
    assert load_encoder(anywhere).identity() == first.identity()


def test_an_encoder_states_its_own_preprocessing_and_takes_other_weights(module, tmp_path):
    encoder = load_encoder(f"py:{module}:stated")
    assert (encoder.size, encoder.interpolation, encoder.mean) == (64, "bilinear", (0.5, 0.5, 0.5))
    assert (encoder.preset.mpp, encoder.preset.tile) == (1.0, 128) and encoder.name.startswith("py-my-net-")
    torch.save({"model": {"0.weight": torch.zeros(8, 3, 8, 8), "0.bias": torch.ones(8)}}, "last.pt")
    assert torch.equal(load_encoder(f"py:{module}:stated@last.pt").module(torch.rand(1, 3, 64, 64)), torch.ones(1, 8))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("py:{}:broken", r"raised KeyError: 'weights' \(.*nets_\w+\.py, line 12\)"),
        ("py:{}:nothing", "must return a torch.nn.Module or an Encoder, and returned a NoneType"),
        ("py:{}:absent", "has no function absent"),
        ("py:{}_absent:build", "No module named"),
        ("py:elsewhere/{}.py:build", "there is no nets_"),
        ("py:__main__:build", "Pass the network itself"),
    ],
)
def test_a_function_that_fails_is_explained(spec, message, module):
    with pytest.raises(SlidewiseError, match=message):
        load_encoder(spec.format(module))


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (Pooled(lambda maps: maps), "gave shape (2, 8, 28, 28)"),
        (Pooled(lambda maps: {"features": maps}), "gave a dict"),
        (Pooled(lambda maps: maps.mean((2, 3)).squeeze()), "not squeeze()"),
        (Pooled(lambda maps: (maps - maps.mean(0)).amax((2, 3))), "depend on the others in its batch"),
        (Pooled(lambda maps: nn.functional.dropout(maps).amax((2, 3))), "random numbers"),
        (Pooled(lambda maps: maps.amin((2, 3)).log()), "finite float32"),
        (nn.Conv2d(1, 1, 1), "given a batch of shape (2, 3, 224, 224), raised RuntimeError"),
        (Encoder(nn.Flatten(), mean=(124, 116, 104)), "scale of 0 to 1"),
        (Encoder(nn.Flatten(), interpolation="lanczos"), "want lanczos"),
        (np.zeros(3), "this one is a ndarray"),
    ],
)
def test_a_network_that_would_give_wrong_features_is_refused(network, message):
    with pytest.raises(SlidewiseError, match=re.escape(message)):
        loaded(network)


def test_the_same_weights_with_other_code_are_another_encoder():
    pools = (lambda maps: maps.mean((2, 3)), lambda maps: maps.amax((2, 3)), lambda maps: 2 * maps.mean((2, 3)))
    encoders = [loaded(Pooled(pool)) for pool in pools]
    assert len({each.name for each in encoders}) == 1 and len({each.architecture for each in encoders}) == 3
    assert loaded(Pooled(lambda maps: maps.flatten(2).mean(2))).identity() == encoders[0].identity()
    with pytest.raises(SlidewiseError, match="another architecture"):
        load_encoders(each.spec for each in encoders)


def test_features_from_a_hook_do_not_mix_between_threads():
    class Hooked(Pooled):
        def __init__(self):
            super().__init__(None)
            self.conv.register_forward_hook(lambda layer, given, output: setattr(self, "maps", output))

        def forward(self, images):
            self.conv(images)
            self.conv.weight.sum()  # another thread gets its turn
            return self.maps.mean((2, 3))

    network = Hooked()
    tuned = tune_for_cpu(loaded(network), 1)
    tiles = torch.randn(64, 1, 3, 64, 64)
    with ThreadPoolExecutor(4) as threads:
        features = torch.cat(list(threads.map(tuned, tiles)))
    torch.testing.assert_close(features, network(tiles[:, 0]))


def test_a_network_cannot_change_the_tiles_that_others_share():
    tiles = -torch.ones(1, 3, 8, 8)
    loaded(Encoder(nn.Sequential(nn.ReLU(inplace=True), nn.Flatten()), size=8)).module(tiles)
    assert tiles.max() == -1


def test_torchvisions_resnet_is_tuned_as_timms_is():
    network = torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])
    network.fc = nn.Identity()
    tuned = tune_for_cpu(loaded(Encoder(network, size=64)), 2)
    assert isinstance(tuned, FusedResNet) and network.training
    tiles = torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(tuned(tiles), network.eval()(tiles), atol=1e-4, rtol=1e-4)


def test_a_store_cannot_make_code_run():
    for recorded in ("py:nets:build", "object:Net"):
        with pytest.raises(SlidewiseError, match="as --weights"):
            stored_spec("py-net-00000000", "0" * 64, [recorded], None)
        assert stored_spec("py-net-00000000", "0" * 64, [recorded], "py:nets:build") == "py:nets:build"
    for folder, weights in (("py:nets:build", None), ("py:nets:build-random", None), ("hf-code:a/b", "last.pt")):
        with pytest.raises(SlidewiseError, match="runs code"):
            stored_spec(folder, "0" * 64, [None], weights)


def test_a_bare_network_that_may_want_other_colours_is_refused():
    halves = timm.create_model("test_vit", num_classes=0, img_size=224)
    assert halves.pretrained_cfg["mean"] == (0.5, 0.5, 0.5)
    for network in (halves, nn.Sequential(halves)):
        with pytest.raises(SlidewiseError, match=r"lists mean \(0.5, 0.5, 0.5\).*Encoder\(network"):
            loaded(network)
    assert loaded(Encoder(halves, mean=(0.5,) * 3, std=(0.5,) * 3)).mean == (0.5, 0.5, 0.5)
    assert loaded(timm.create_model("resnet10t", num_classes=0)).mean == (0.485, 0.456, 0.406)


@pytest.mark.slow
def test_own_networks_embed_and_resume(module, tmp_path, kidney):
    slide = write_svs(tmp_path / "a.svs", kidney, 0.5)
    network = Pooled(lambda maps: maps.amax((2, 3)))
    with Embedder([f"py:{module}:stated", network], Runtime(device="cpu")) as embedder:
        report = embedder.embed(slide, "store")
        assert embedder.embed(slide, "store").already_done == 1
    assert (report.settings.mpp, report.settings.tile) == (1.0, 128)
    for encoder in (load_encoder(f"py:{module}:stated"), loaded(network)):
        (stored,) = report.store.slides(encoder.name)
        assert worst_cosine(slide, stored, encoder) > 0.9999
        assert stored.provenance["spec"] in (f"py:{tmp_path}/{module}:stated", "object:Pooled")
    with pytest.raises(SlidewiseError, match=r"made with other settings.*architecture"):
        embed(slide, "store", Pooled(lambda maps: maps.mean((2, 3))), Settings(), Runtime(device="cpu"))
