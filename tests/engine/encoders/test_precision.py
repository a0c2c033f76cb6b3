"""The lossy precisions: close to float32, measured truthfully, and never mixed with it."""

import copy
import hashlib
import os
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch
from conftest import QUICK_ENCODER
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import nn

from slidewise.engine import Embedder, Runtime, Settings, SlidewiseError
from slidewise.engine.encoders.agreement import Agreement, sampled_tiles
from slidewise.engine.encoders.cpu import lossy
from slidewise.engine.encoders.cpu.calibration import ChannelStatistics, calibration_tiles
from slidewise.engine.encoders.cpu.int8_layers import Int8Linear
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.encoders.networks import randomise
from slidewise.engine.slides.svs import write_svs
from slidewise.kernels import onednn
from slidewise.kernels.quantise import quantise_rows, restore_rows

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
BFLOAT16 = pytest.param("bfloat16", marks=pytest.mark.skipif(not onednn.has_bfloat16(), reason="no AVX-512 BF16"))
VIT = "timm:test_vit@random"


def test_rows_are_rounded_to_half_a_step_and_restored():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(40, 37)) * 10.0 ** rng.integers(-6, 6, (40, 1))).astype("f")
    x[0], x[1], x[2], x[-1, 5] = 0, np.abs(x[1]), -np.abs(x[2]), np.nan
    integers, spans, zeros = np.empty(x.shape, np.uint8), np.empty((40, 2), "f"), np.zeros(37, "f")
    quantise_rows(x, zeros, zeros + 1, integers, spans)
    restore_rows(restored := integers.astype("f"), spans, zeros + 1, zeros, False)
    assert (np.abs(restored - x)[:-1] <= np.ptp(x[:-1], axis=1, keepdims=True) / 509).all()
    assert np.isnan(restored[-1]).all()


def test_the_fused_gelu_is_torchs():
    x = torch.cat([torch.linspace(-9, 9, 5000), torch.tensor([-1e4, 1e4])])
    zeros = np.zeros(len(x), "f")
    restore_rows(ours := x.numpy()[None].copy(), np.array([[1, 0]], "f"), zeros, zeros, True)
    assert ours[0] == pytest.approx(nn.functional.gelu(x).numpy(), abs=1e-3, rel=1e-4)


@torch.no_grad()
def test_a_token_far_outside_the_calibration_neither_clips_nor_harms_the_others():
    torch.manual_seed(0)
    linear, x = nn.Linear(96, 64), torch.randn(2, 50, 96) + 3
    layer = Int8Linear(linear, ChannelStatistics.of(x))
    x[0, 0] *= 1000
    assert ((layer(x) - linear(x)).norm(dim=-1) < 0.03 * linear(x).norm(dim=-1)).all()


@pytest.mark.parametrize("precision", ["int8", BFLOAT16])
@pytest.mark.parametrize(("block", "depths"), [(BasicBlock, (1, 2, 1, 1)), (Bottleneck, (1, 3, 1, 2))])
@torch.no_grad()
def test_a_lossy_resnet_is_close_and_each_tile_is_its_own(block, depths, precision):
    randomise(net := ResNet(block, depths, num_classes=0, channels=(16, 16, 32, 32)).eval())
    calibration, x = torch.randn(2, 8, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    rewritten = lossy.rewrite_lossily(copy.deepcopy(net), precision, calibration, 8)
    assert 1e-4 < (rewritten(x) - net(x)).norm() / net(x).norm() < 0.03
    assert torch.allclose(rewritten(x[3:4]), rewritten(x)[3:4], rtol=1e-2 if precision == "bfloat16" else 1e-6)


@pytest.mark.slow
def test_int8_is_right_on_a_processor_whose_sums_saturate():
    code = (
        "import torch; from slidewise.engine.encoders.cpu.int8_layers import *; "
        "w, s = round_weights(torch.ones(64, 64)); "
        "x = torch.full((16, 64), 255).byte(); assert not onednn.int8_problem(); "
        "print(weight_bits(), onednn.int8_linear(x, onednn.pack_int8_linear(w, s)).mean().round().item())"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "7 16320.0\n"


def test_what_cannot_run_is_refused_with_its_reason(monkeypatch, tmp_path):
    with pytest.raises(SlidewiseError, match="precision must be one of"):
        Settings(precision="int4")
    with pytest.raises(SlidewiseError, match="only on a CPU"):
        Embedder(VIT, Runtime(device="cuda")).embed(tmp_path, tmp_path / "store", Settings(precision="int8"))
    with pytest.raises(SlidewiseError, match="neither a plain ResNet nor"):
        lossy.approximate(load_encoder(QUICK_ENCODER), "int8", 8)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    with pytest.raises(SlidewiseError, match="needs a processor with AVX-512 BF16"):
        lossy.approximate(load_encoder(VIT), "bfloat16", 8)


@pytest.mark.parametrize(("total", "count"), [(1, 1), (7, 7), (9, 8), (1000, 20), (100_000, 64)])
def test_the_sample_is_spread_over_the_slide(total, count):
    gaps = np.diff([-1, *sorted(sampled_tiles(total)), total])
    assert (len(gaps) - 1, gaps.min() > 0, gaps.max() <= total // count + 1) == (count, True, True)


@pytest.fixture(scope="module")
def run(kidney, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    for name, pixels in (("a", kidney), ("b", kidney[:1024, ::-1].copy())):
        write_svs(folder / f"{name}.svs", pixels, 0.5)
    with Embedder(VIT, Runtime(device="cpu")) as embedder:
        yield lambda out, precision, **options: embedder.embed(folder, out, Settings(precision=precision), **options)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", BFLOAT16])
def test_the_recorded_error_is_the_true_one(run, tmp_path, precision):
    exact, report, everything = run(tmp_path / "exact", "float32"), run(tmp_path / "lossy", precision), []
    for ours, expected in zip(report.store, exact.store, strict=True):
        a, b = (torch.tensor(slide.features).double() for slide in (ours, expected))
        cosines = torch.cosine_similarity(a, b)[sorted(sampled_tiles(len(a)))].tolist()
        everything += cosines
        assert 0.99 < min(cosines) < 1 - 1e-7
        assert ours.provenance["cosine_to_float32"] == pytest.approx(asdict(Agreement.of(cosines)), abs=1e-8)
        assert ours.provenance["precision"].startswith(precision)
        assert Settings.from_stored(ours.provenance["settings"]) == Settings(precision=precision)
    (summary,) = report.agreement.values()
    assert asdict(summary) == pytest.approx(asdict(Agreement.of(everything)), abs=1e-8)
    assert not exact.agreement


def test_a_folder_holds_one_precision_and_float32s_setting_is_as_it_was(run, tmp_path):
    stored = next(iter(run(tmp_path / "exact", "float32", shard="0/2").store)).provenance["settings"]
    assert not {"precision", "lossy_version"} & set(stored)
    assert Settings.from_stored(stored) == Settings()
    with pytest.raises(SlidewiseError, match=r"\(precision is float32, not int8\)"):
        run(tmp_path / "exact", "int8")
    run(tmp_path / "lossy", "int8", shard="0/2")
    with pytest.raises(SlidewiseError, match=r"\(precision is int8, not float32\)"):
        run(tmp_path / "lossy", "float32", overwrite=True)
    assert run(tmp_path / "lossy", "int8").already_done == 1


def test_the_calibration_tiles_are_those_that_existing_stores_were_made_with():
    pixels = b"".join(tile.tobytes() for tile in calibration_tiles())
    assert hashlib.sha256(pixels).hexdigest().startswith("96bd60b40e11214b")


def test_calibrating_again_gives_the_same_features():
    encoder, x = load_encoder(VIT), torch.randn(2, 3, 160, 160, generator=torch.Generator().manual_seed(0))
    first = lossy.approximate(encoder, "int8", 8).module(x)
    calibration_tiles.cache_clear()
    assert torch.equal(lossy.approximate(encoder, "int8", 8).module(x), first)
