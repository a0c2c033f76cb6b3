import pytest
import torch
from torch import nn

from slidewise.engine.encoders.cpu.layers import FusingLinear, WinogradConv
from slidewise.engine.encoders.cpu.rewrite import FusedResNet, max_pool, tune_for_cpu
from slidewise.engine.encoders.load import load_encoder

onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


def tiles(count, size, seed=1):
    return torch.randn(count, size, size, 3, generator=torch.Generator().manual_seed(seed)).permute(0, 3, 1, 2)


@pytest.mark.slow
@onednn
@pytest.mark.parametrize(
    ("name", "rewritten_with"),
    [
        ("resnet18", WinogradConv),
        ("resnet50", FusedResNet),
        ("timm:resnext26ts", None),
        ("ctranspath", FusingLinear),
        ("timm:test_vit", FusingLinear),
        ("timm:test_convnext", FusingLinear),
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
