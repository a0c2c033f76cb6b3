"""NumPy's side of each shared function, against torch's."""

import numpy as np
import pytest
import torch

from slidewise.kernels import arrays


@pytest.mark.parametrize("k", [1, 3, 40])
def test_the_largest_are_torchs(k):
    values = np.random.default_rng(k).standard_normal((25, 40), np.float32)
    for ours, theirs in zip(arrays.largest(values, k), torch.tensor(values).topk(k), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_an_empty_group_sums_to_zero(convert):
    sums = arrays.sums_by_group(convert([[1.0, 2], [10, 20], [100, 200]]), convert([2, 0, 2]), 4)
    assert sums.tolist() == [[10, 20], [0, 0], [101, 202], [0, 0]]


def test_a_bfloat16_tensor_with_a_gradient_reaches_numpy():
    found = arrays.on_device(torch.tensor([1.5, -2], dtype=torch.bfloat16, requires_grad=True), arrays.NUMPY)
    assert found.dtype == np.float32 and found.tolist() == [1.5, -2]
