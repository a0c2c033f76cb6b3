"""The linear layer, attention and activations, against torch in float64."""

import pytest
import torch
from torch.nn import functional

from slidewise.kernels.activations import swiglu
from slidewise.kernels.attention import Windows, attend
from slidewise.kernels.linear import add_linear_, linear, pack
from slidewise.kernels.vector_maths import LANES


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_close(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found.double(), expected, atol=tolerance, rtol=tolerance)


# The last has more weights than are cached at once.
@pytest.mark.parametrize(("rows", "inputs", "panels"), [(1, 1, 1), (6, 7, 2), (13, 96, 3), (7, 1500, 5)])
def test_linear_is_torchs_with_its_gelu_or_its_residual(rows, inputs, panels):
    outputs = panels * LANES
    x = drawn(2, inputs, rows).mT
    weight = drawn(outputs, inputs) / inputs**0.5
    bias, scale = drawn(2, outputs)
    residual = drawn(2, rows, outputs)
    expected = functional.linear(x.double(), weight.double(), bias.double())
    layer = (pack(weight), bias.numpy())
    assert_close(linear(x, *layer), expected)
    assert_close(linear(x, *layer, with_gelu=True), functional.gelu(expected))
    assert_close(add_linear_(residual.clone(), x, *layer, scale), residual + scale * expected)
    assert torch.equal(linear(x[1, -1:], *layer), linear(x, *layer)[1, -1:])


def test_the_gelu_holds_over_the_whole_range_and_keeps_nan():
    x = torch.cat([torch.linspace(-12, 12, 20_001), torch.tensor([-1e9, -300, 300, 1e9, torch.nan])])[:, None]
    found = linear(x, pack(torch.ones(LANES, 1)), torch.zeros(LANES).numpy(), with_gelu=True)
    assert_close(found[:-1, :1], functional.gelu(x[:-1].double()), 1e-6)
    assert found[-1].isnan().all()


@pytest.mark.parametrize("width", [3, LANES, 3 * LANES + 8])
def test_swiglu_is_torchs(width):
    x = drawn(2, 5, 2 * width) * torch.logspace(-2, 2.5, 5)[:, None]
    gate, values = x.double().chunk(2, -1)
    assert_close(swiglu(x), functional.silu(gate) * values, 2e-6)


def plain_attention(qkv, heads, bias=None):
    queries, keys, values = qkv.double().unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return functional.scaled_dot_product_attention(queries, keys, values, bias).transpose(1, 2).flatten(2)


@pytest.mark.parametrize(("tokens", "heads", "depth"), [(1, 1, 1), (5, 3, 7), (64, 2, 32), (197, 2, 64), (37, 2, 80)])
@pytest.mark.parametrize("gain", [1, 12])  # the second gives scores of several hundred
def test_attention_is_torchs(tokens, heads, depth, gain):
    qkv = gain * drawn(2, tokens, 3 * heads * depth)
    found = attend(qkv, heads)
    assert_close(found, plain_attention(qkv, heads), 1e-5 * gain**2)
    assert torch.equal(attend(qkv, heads, first_only=True), found[:, :1])


@pytest.mark.parametrize("biases", [1, 4])
def test_attention_stays_within_its_windows(biases):
    tokens = torch.randperm(4 * 49, generator=torch.Generator().manual_seed(0)).view(4, 49)
    qkv = drawn(2, 4 * 49, 3 * 3 * 32)
    bias = drawn(biases, 3, 49, 49)
    bias[..., 5:20] -= 100
    found = attend(qkv, 3, Windows(tokens, bias))
    for number, window in enumerate(tokens):
        assert_close(found[:, window], plain_attention(qkv[:, window], 3, bias[number % biases].double()))


@pytest.mark.parametrize("channel", [8, 16])  # of a key, and of a value
def test_nan_reaches_its_whole_tile_and_no_other(channel):
    qkv = drawn(2, 9, 3 * 8)
    qkv[0, 4, channel] = torch.nan
    found = attend(qkv, 1)
    assert found[0].isnan().any(1).all()
    assert torch.equal(found[1:], attend(qkv[1:], 1))


def test_inputs_of_the_wrong_shape_are_refused_and_never_read():
    layer = (pack(drawn(LANES, 8)), drawn(LANES).numpy())
    with pytest.raises(RuntimeError, match="cannot map"):
        linear(drawn(3, 9), *layer)
    with pytest.raises(RuntimeError, match="cannot map"):
        add_linear_(drawn(2, LANES), drawn(3, 8), *layer, drawn(LANES))
    with pytest.raises(RuntimeError, match="all of 4 tokens"):
        attend(drawn(1, 3, 6), 1, Windows(torch.arange(4)[None], drawn(1, 1, 4, 4)))
