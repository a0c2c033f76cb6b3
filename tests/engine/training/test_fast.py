"""The layers that `accelerate` swaps in compute what torch's own do."""

import copy

import numpy as np
import pytest
import timm
import torch
from torch import nn

from slidewise.engine.training.fast import WinogradConv2d, accelerate
from slidewise.kernels import stacks, winograd_training


def maps(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def results(module, x):
    """The output, and the gradients of the input and the parameters that want one."""
    y = module(x)
    wanted = [tensor for tensor in (x, *module.parameters()) if tensor.requires_grad]
    return [y, *torch.autograd.grad(y, wanted, maps(*y.shape, seed=1).to(y.dtype))]


def assert_near(found, expected, tolerance=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


def quick_and_exact(module):
    accelerate(quick := copy.deepcopy(module))
    return copy.deepcopy(quick), module.double()


@pytest.fixture(autouse=True)
def seeded_and_threads_restored():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 1, 32), (13, 300, 160), (6, 256, 64)])
def test_stacks_multiply_as_numpy_does(rows, depth, columns):
    left = maps(3, depth, rows).numpy().swapaxes(1, 2)
    right = maps(3, depth, columns, seed=1).numpy()
    out = stacks.empty_stack(3, rows, columns)
    out[:] = np.nan
    stacks.multiply(left, right, out)
    stacks.multiply(left, right, out, add=True)
    np.testing.assert_allclose(out, 2 * left.astype(float) @ right, atol=2e-4)


@pytest.mark.parametrize("threads", [1, 3])
def test_an_error_in_any_thread_is_raised(threads):
    def kernel(values):
        if 5 in values:
            raise KeyboardInterrupt

    torch.set_num_threads(threads)
    with pytest.raises(KeyboardInterrupt):
        stacks.in_parallel(kernel, [np.arange(6)])


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("step", winograd_training.STEPS)
@pytest.mark.parametrize("shape", [(1, 128, 1, 1), (23, 128, 7, 13), (5, 320, 3, 2)])
def test_every_step_is_a_convolution(stride, step, shape, monkeypatch):
    monkeypatch.setattr(winograd_training, "best_step", lambda *_: step)
    quick, exact = quick_and_exact(nn.Conv2d(shape[1], 64, 3, stride, padding=1))
    assert isinstance(quick, WinogradConv2d)
    x = maps(*shape).requires_grad_()
    assert_near(results(quick, x), results(exact, x.double()))


@pytest.mark.parametrize("frozen", ["input", "weight"])
def test_only_one_gradient_is_wanted(frozen):
    conv = nn.Conv2d(64, 64, 3, padding=1, bias=False).requires_grad_(frozen != "weight")
    quick, exact = quick_and_exact(conv)
    x = maps(9, 64, 6, 6).requires_grad_(frozen != "input")
    assert quick(x).grad_fn.name() == "ConvolutionBackward"  # torch's own ends in 0
    assert_near(results(quick, x), results(exact, x.double()))


def test_a_convolution_repeats_exactly():
    quick, exact = quick_and_exact(nn.Conv2d(64, 64, 3, padding=1))
    x = maps(5, 64, 40, 50).requires_grad_()
    torch.set_num_threads(3)
    first = results(quick, x)
    assert_near(first, results(quick, x), tolerance=0)
    assert_near(first, results(exact, x.double()))


@pytest.mark.parametrize(
    "changed", [{"stride": (1, 2)}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}]
)
def test_other_convolutions_are_left_alone(changed):
    accelerate(conv := nn.Conv2d(64, 64, 3, **{"padding": 1} | changed))
    assert not isinstance(conv, WinogradConv2d)


def test_other_precisions_and_wrong_inputs_are_left_to_torch():
    plain = nn.Conv2d(64, 64, 3, padding=1).to(memory_format=torch.channels_last)
    accelerate(quick := copy.deepcopy(plain))
    x = maps(9, 64, 6, 6)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(quick(x), plain(x))
    with pytest.raises(RuntimeError, match="64 channels"):
        quick(maps(9, 128, 6, 6))
    assert torch.equal(quick.double()(x.double()), plain.double()(x.double()))


def test_a_resnet_computes_the_same():
    network = timm.create_model("resnet10t", num_classes=0, zero_init_last=False)
    quick, exact = quick_and_exact(network)
    x = maps(6, 3, 70, 60).contiguous(memory_format=torch.channels_last)
    found, expected = results(quick, x), results(exact, x.double())
    assert_near(found[:1], expected[:1])
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 0.03 * theirs.norm()  # rounding flips the odd ReLU
    assert list(quick.state_dict()) == list(exact.state_dict())
    assert_near(quick.buffers(), exact.buffers())
