import copy
from dataclasses import replace

import pytest
import torch
from conftest import DEVICES, QUICK_ENCODER
from torch import nn

from slidewise.engine.encoders.cpu.layers import PackedLinear, WinogradConv
from slidewise.engine.encoders.cpu.rewrite import FusedResNet, max_pool, tune_for_cpu
from slidewise.engine.encoders.cuda.replay import HalfEncoder
from slidewise.engine.encoders.load import load_encoder

onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


def tiles(count, size, seed=1):
    return torch.randn(count, size, size, 3, generator=torch.Generator().manual_seed(seed)).permute(0, 3, 1, 2)


@onednn
@pytest.mark.parametrize(
    ("name", "rewritten_with"),
    [
        ("resnet18", WinogradConv),
        ("resnet50", FusedResNet),
        ("timm:resnext26ts", None),
        ("ctranspath", PackedLinear),
        ("timm:test_vit", PackedLinear),
        ("timm:test_convnext", PackedLinear),
        ("timm:test_resnet", None),
        ("timm:test_efficientnet", None),
        ("timm:test_nfnet", None),
    ],
)
def test_the_cpu_rewrite_computes_the_same_and_leaves_its_input_alone(name, rewritten_with):
    encoder = load_encoder(f"{name}@random")
    x = tiles(3, encoder.size)  # not the batch size that it is packed for
    expected = encoder.module(x)
    tuned = tune_for_cpu(encoder, batch=8)
    assert (tuned(x) - expected).norm() < 1e-4 * expected.norm()
    assert torch.equal(x, tiles(3, encoder.size))
    assert rewritten_with is None or any(isinstance(layer, rewritten_with) for layer in tuned.modules())


@onednn
@pytest.mark.parametrize("shape", [(56, 56), (14, 14), (13, 7), (1, 2)])
@torch.no_grad()
def test_winograd_is_a_convolution_with_its_relu_and_residual(shape):
    torch.manual_seed(0)
    conv, (x, residual) = nn.Conv2d(64, 64, 3, padding=1), torch.randn(2, 3, 64, *shape)
    fast = WinogradConv(conv, list(x.shape))
    assert torch.allclose(fast(x), conv(x).relu(), atol=1e-4)
    assert torch.allclose(fast.add_to(residual.clone(), x), (conv(x) + residual).relu(), atol=1e-4)
    assert fast(torch.full_like(x, torch.nan)).isnan().all()


@pytest.mark.parametrize("shape", [(112, 112), (7, 10), (1, 2)])
def test_max_pool_is_torchs(shape):
    x = torch.randn(2, 5, *shape, generator=torch.Generator().manual_seed(0))
    assert torch.equal(max_pool(x), nn.functional.max_pool2d(x, 3, 2, 1))


class Pooled(nn.Module):
    """The mean of each channel, by way of `offset` and `gain`, which cancel out in exact arithmetic."""

    def __init__(self, gain=1.0, offset=0.0):
        super().__init__()
        self.gain, self.offset = gain, offset

    def forward(self, x):
        return (x.mean((2, 3)) * self.gain + self.offset - self.offset) / self.gain


def half_encoder(module, device):
    return HalfEncoder(replace(load_encoder(QUICK_ENCODER), module=module, size=8), torch.device(device), 4, False)


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_that_overflows_float16_is_redone_in_float32(device):
    encoder = half_encoder(Pooled(gain=1000), device)
    small, large = ((tiles(3, 8) + level).half().to(device) for level in (1, 100))
    waits = [encoder.launch(x, check=True) for x in (small, large, small)]
    results = [wait() for wait in waits]
    assert [precision for _, precision in results] == ["float16", "float32", "float16"]
    assert results[1][0] == pytest.approx(large.float().mean((2, 3)).cpu().numpy(), rel=1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_an_encoder_for_which_float16_is_too_coarse_runs_in_float32(device):
    encoder, x = half_encoder(Pooled(offset=500), device), tiles(4, 8).half().to(device)
    waits = [encoder.launch(x, check=first) for first in (True, False)]
    for features, precision in [*(wait() for wait in waits), encoder.launch(x, check=False)()]:
        assert precision == "float32"
        assert features == pytest.approx(x.float().mean((2, 3)).cpu().numpy(), abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet50", "ctranspath"])
def test_200_queued_replays_equal_the_same_batches_one_at_a_time(name):
    encoder = load_encoder(f"{name}@random")
    plain = copy.deepcopy(encoder.module)
    half = HalfEncoder(encoder, torch.device("cuda:0"), 8, compile=True)
    batches = [tiles(1 + seed % 8, encoder.size, seed).half().cuda() for seed in range(200)]
    queued = [wait() for wait in [half.launch(x, check=False) for x in batches]]
    for x, (features, precision) in zip(batches, queued, strict=True):
        assert precision == "float16"
        assert (features == half.launch(x, check=False)()[0]).all()
    assert torch.cosine_similarity(torch.from_numpy(queued[7][0]), plain(batches[7].float().cpu())).min() > 0.999
