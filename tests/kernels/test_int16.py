"""The int16 kernel against torch's convolution in float64."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional

from slidewise.kernels import int16

ACTIVATIONS = {int16.NONE: lambda y: y, int16.RELU: functional.relu, int16.GELU: functional.gelu}


def reference(x, weight, bias, stride=1, padding=0):
    return functional.conv2d(x.double().permute(0, 3, 1, 2), weight.double(), bias, stride, padding).permute(0, 2, 3, 1)


def error(found, expected):
    assert found.shape == expected.shape
    return (found - expected).norm() / expected.norm()


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_gives_torchs_convolution(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    kernel, stride, padding = (tuple(rng.integers(low, high, 2).tolist()) for low, high in ((1, 5), (1, 4), (0, 5)))
    channels, outputs = rng.integers(32, 150, 2).tolist()
    x = torch.randn(int(rng.integers(1, 4)), *rng.integers(4, 20, 2).tolist(), channels)
    weight = torch.randn(outputs, channels, *kernel)
    bias = torch.randn(outputs) if seed % 2 else None
    activation = seed % 3
    found = int16.convolve(x, int16.pack(weight, bias), stride, padding, activation)
    expected = reference(x, weight, None if bias is None else bias.double(), stride, padding)
    assert error(found, ACTIVATIONS[activation](expected)) < 6e-4


def test_the_scaled_result_is_added_to_the_residual_in_place():
    torch.manual_seed(0)
    x, weight, bias, scale = torch.randn(1, 9, 70, 2000), torch.randn(96, 2000, 1, 1), torch.randn(96), torch.randn(96)
    residual = 30 * torch.randn(1, 9, 70, 96)
    expected = (residual + scale * reference(x, weight, bias.double())).relu()
    int16.convolve(x, int16.pack(weight, bias), activation=int16.RELU, residual=residual, scale=scale)
    assert error(residual, expected) < 6e-4


@pytest.mark.parametrize("channels", [32, 33, 1000, 65_536])
@pytest.mark.parametrize("size", [1e-9, 1.0, 1e12])
def test_the_largest_possible_sums_do_not_overflow(channels, size):
    """Each row meets itself and its opposite, where the Cauchy-Schwarz inequality is an equality."""
    torch.manual_seed(0)
    rows = torch.stack([torch.ones(channels), torch.randn(channels), torch.eye(1, channels)[0]])
    weight = torch.cat([rows, -rows])[..., None, None]
    found = int16.convolve(size * rows[None, None], int16.pack(weight, None))[0, 0]
    expected = size * rows.double().square().sum(1)
    assert torch.allclose(found.diagonal().double(), expected, rtol=0.01, atol=0)
    assert torch.allclose(found.diagonal(3).double(), -expected, rtol=0.01, atol=0)


def test_each_row_is_its_own_and_what_is_not_finite_stays_so():
    torch.manual_seed(0)
    x, bias = torch.randn(1, 1, 500, 640), torch.randn(64)
    weight = int16.pack(torch.randn(64, 640, 1, 1), bias)
    before = int16.convolve(x, weight, activation=int16.RELU)
    x[0, 0, 0] = 0
    x[0, 0, 1, 5] = torch.nan
    x[0, 0, 2, 5] = torch.inf
    x[0, 0, 3] *= 1e6
    after = int16.convolve(x, weight, activation=int16.RELU)
    assert torch.equal(after[0, 0, 0], bias.relu())
    assert after[0, 0, 1:3].isnan().all()
    assert torch.equal(after[:, :, 4:], before[:, :, 4:])
    assert torch.equal(int16.convolve(x[:, :, 77:78], weight, activation=int16.RELU), before[:, :, 77:78])
    assert int16.convolve(x[:0], weight).shape == (0, 1, 500, 64)


def test_shapes_that_do_not_fit_are_refused():
    weight = int16.pack(torch.ones(64, 64, 1, 1), None)
    with pytest.raises(RuntimeError, match="cannot map"):
        int16.convolve(torch.ones(1, 2, 2, 65), weight)
    with pytest.raises(RuntimeError, match="cannot map"):
        int16.convolve(torch.ones(1, 2, 2, 64), weight, residual=torch.ones(1, 2, 1, 64))
    with pytest.raises(RuntimeError, match="too few or too many inputs"):
        int16.pack(torch.ones(64, 3, 7, 7), None)


@pytest.mark.slow
@pytest.mark.skipif("+avx512f" not in int16.FEATURES, reason="the tests above have run without AVX-512")
def test_it_is_right_with_avx2_alone():
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not slow", __file__]
    done = subprocess.run(tests, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
