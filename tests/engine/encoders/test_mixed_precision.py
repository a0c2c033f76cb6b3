"""The default precision on a CPU: int16 where it keeps the features of float32, and float32 where it does not."""

import copy
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import nn

from slidewise.engine import Embedder, Encoder, Runtime, Settings
from slidewise.engine.encoders.cpu.int16_layers import Int16Conv, Int16Linear
from slidewise.engine.encoders.cpu.mixed import MIN_COSINE, mix_precisions
from slidewise.engine.encoders.cpu.rewrite import rewrite
from slidewise.engine.encoders.networks import randomise
from slidewise.engine.slides.svs import write_svs
from slidewise.kernels import int16

pytestmark = pytest.mark.skipif(not int16.is_faster(), reason="this processor gains nothing from int16")
VIT = "timm:test_vit@random"
SMALL = {"img_size": 64, "num_classes": 0}
NETWORKS = {
    "basic": lambda: ResNet(BasicBlock, (1, 1, 1, 1), num_classes=0, channels=(64, 72, 96, 128)),
    "bottleneck": lambda: ResNet(Bottleneck, (1, 2, 1, 1), num_classes=0, channels=(16, 64, 64, 64)),
    "vit": lambda: timm.create_model("vit_small_patch14_dinov2", depth=2, embed_dim=72, **SMALL | {"img_size": 70}),
    "swiglu": lambda: timm.create_model("vit_giant_patch14_dinov2", depth=2, embed_dim=96, **SMALL | {"img_size": 70}),
    "swin": lambda: timm.create_model("swin_tiny_patch4_window7_224", depths=(2, 1), window_size=4, **SMALL),
    "convnext": lambda: timm.create_model("convnext_atto", depths=(1, 1, 1, 1), num_classes=0),
}


def cosines(first, second):
    return torch.cosine_similarity(torch.as_tensor(first).double(), torch.as_tensor(second).double())


def rounded_layers(net):
    return [name for name, layer in net.named_modules() if isinstance(layer, Int16Conv | Int16Linear)]


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_the_mixed_network_gives_the_plain_ones_features_and_leaves_the_float32_one_alone(name):
    net = NETWORKS[name]().eval()
    randomise(net)
    size = 70 if name in ("vit", "swiglu") else 64
    calibration, x = torch.randn(2, 4, 3, size, size, generator=torch.Generator().manual_seed(0))
    tuned = rewrite(copy.deepcopy(net), x[:1], 4)
    before = tuned(x)
    mixed = mix_precisions(tuned, calibration)
    assert rounded_layers(mixed)
    assert not torch.equal(mixed(x), before)
    assert cosines(mixed(x), net(x)).min() > 0.999995
    assert torch.equal(tuned(x), before)


class Unbalanced(nn.Module):
    """Its middle layer ignores one of its inputs, which is huge for a tile as green as `green`, or greener."""

    def __init__(self, green):
        super().__init__()
        torch.manual_seed(0)
        self.green = green
        self.first, self.middle, self.last = nn.Linear(192, 64), nn.Linear(64, 64), nn.Linear(64, 64)
        self.middle.weight.data[:, 0] = 0

    def forward(self, x):
        hidden = self.first(nn.functional.adaptive_avg_pool2d(x, 8).flatten(1))
        is_green = (x[:, 1] - (x[:, 0] + x[:, 2]) / 2).mean((1, 2)) >= self.green
        return self.last(self.middle(torch.cat([1e4 * is_green[:, None], hidden[:, 1:]], 1)))


@torch.no_grad()
def test_only_a_layer_that_int16_would_spoil_stays_float32():
    net = Unbalanced(green=-100).eval()
    calibration, x = torch.randn(2, 4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    mixed = mix_precisions(rewrite(copy.deepcopy(net), x[:1], 4), calibration)
    assert rounded_layers(mixed) == ["first", "last"]
    assert cosines(mixed(x), net(x)).min() > MIN_COSINE


@torch.no_grad()
def test_a_layer_with_too_many_inputs_for_int16_stays_float32(monkeypatch):
    monkeypatch.setattr(int16, "MAX_INPUTS", 500)
    layers = (nn.Conv2d(3, 64, 4, 4), nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(576, 64), nn.Linear(64, 64))
    x = torch.randn(2, 3, 20, 20, generator=torch.Generator().manual_seed(0))
    mixed = mix_precisions(rewrite(nn.Sequential(*layers).eval(), x[:1], 2), x)
    assert rounded_layers(mixed) == ["4"]


@pytest.mark.slow
def test_int16_is_never_stored_unchecked_where_the_sampled_patch_is_unreadable(kidney, tmp_path):
    """Of 100 patches, number 50 is sampled. It is in the batch of numbers 48 to 55."""
    green = np.full((32, 32, 3), (20, 220, 20), np.uint8)
    pink = kidney[700:732, 700:732]
    cases = [(green, [50], "float32"), (pink, [50], "int16"), (pink, range(48, 56), "float32")]
    with Embedder(Encoder(Unbalanced(green=2.5), size=32), Runtime(device="cpu")) as embedder:
        for case, (pixels, unreadable, precision) in enumerate(cases):
            folder = tmp_path / str(case)
            folder.mkdir()
            for number in range(100):
                Image.fromarray(pixels).save(folder / f"{number:03}.png")
            for number in unreadable:
                (folder / f"{number:03}.png").write_bytes(b"not an image")
            (part,) = embedder.embed(folder, folder.with_suffix(".store")).store
            assert len(part.features) == 100 - len(unreadable)
            assert part.provenance["precision"] == precision
            assert ("cosine_to_float32" in part.provenance) == (precision == "int16")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["slides", "patches"])
def test_an_input_that_fails_its_check_is_redone_in_float32_and_no_other(kidney, tmp_path, kind):
    green = np.random.default_rng(0).integers(0, 60, (1024, 1024, 3), np.uint8) + np.array([0, 190, 0], np.uint8)
    inputs = []
    for name, pixels in (("green", green), ("pink", kidney[256:1280, 256:1280].copy())):
        (folder := tmp_path / name).mkdir()
        inputs.append(folder)
        if kind == "slides":
            write_svs(folder / f"{name}.svs", pixels, 0.5)
        else:
            for top in range(0, 1000, 50):
                Image.fromarray(pixels[top : top + 64, 480:544]).save(folder / f"{top}.png")
    masks = {}
    if kind == "slides":  # or the green would be left out as ink
        (tmp_path / "masks").mkdir()
        masks["masks"] = tmp_path / "masks"
        for name in ("green", "pink"):
            Image.new("L", (64, 64), 255).save(tmp_path / "masks" / f"{name}.png")

    with Embedder([Encoder(Unbalanced(green=2.5), size=32), VIT], Runtime(device="cpu")) as embedder:
        for folder, expected in zip(inputs, ["float32", "int16"], strict=True):
            report = embedder.embed(folder, folder.with_suffix(".auto"), **masks)
            strict = embedder.embed(folder, folder.with_suffix(".strict"), Settings(precision="float32"), **masks)
            for name in report.store.encoders:
                (ours,), (exact,) = report.store.slides(name), strict.store.slides(name)
                precision = "int16" if "vit" in name else expected
                assert ours.provenance["precision"] == precision
                assert ("cosine_to_float32" in ours.provenance) == (precision == "int16")
                assert np.array_equal(ours.features, exact.features) == (precision == "float32")
                assert cosines(np.array(ours.features), np.array(exact.features)).min() > 0.99999


@pytest.mark.slow
def test_a_store_resumes_in_either_precision_and_a_tile_is_the_same_in_any_run(kidney, tmp_path):
    (slides := tmp_path / "slides").mkdir()
    write_svs(slides / "a.svs", kidney, 0.5)
    with Embedder(VIT, Runtime(device="cpu")) as embedder:
        embedder.embed(slides, tmp_path / "store", Settings(precision="float32"))
        write_svs(slides / "b.svs", kidney[::-1].copy(), 0.5)
        report = embedder.embed(slides, tmp_path / "store")
    assert report.already_done == 1
    assert [slide.provenance["precision"] for slide in report.store] == ["float32", "int16"]

    (alone := tmp_path / "alone").mkdir()
    shutil.copy(slides / "b.svs", alone)
    with Embedder(VIT, Runtime(device="cpu", threads=1)) as embedder:
        (again,) = embedder.embed(alone, tmp_path / "other").store
    assert np.array_equal(again.features, list(report.store)[1].features)
