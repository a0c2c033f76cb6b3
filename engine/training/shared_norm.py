"""Batch norm over the batches of all processes, in a form that `torch.compile` keeps in one graph.

torch's `SyncBatchNorm` allows for shares of different sizes, so it reads their sizes back from the GPU at every layer,
and each such wait ends a compiled graph. Our shares are equal, so averaging each channel's two moments is enough.
"""

from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch import distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.nn.modules.batchnorm import _BatchNorm


def _mean_over_processes(values: Tensor) -> Tensor:
    assert dist.group.WORLD is not None
    total = collectives.all_reduce(values.contiguous(), "sum", dist.group.WORLD)
    return collectives.wait_tensor(total) / dist.get_world_size()


class _SharedMean(torch.autograd.Function):
    """The mean over the processes. Each process's loss depends on it, so the gradients are averaged in the same way."""

    @staticmethod
    def forward(_: Any, values: Tensor) -> Tensor:
        return _mean_over_processes(values)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return _mean_over_processes(gradient)


class SharedBatchNorm(_BatchNorm):
    """Takes the place of `BatchNorm1d` or `BatchNorm2d`. Every process must give it the same number of rows."""

    def _check_input_dim(self, inputs: Tensor) -> None:
        """Any shape (b, C, ...) will do."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return super().forward(inputs)
        values = inputs.float()
        own_variance, own_mean = torch.var_mean(values, [0, *range(2, inputs.ndim)], correction=0)
        # In float64, since the variance comes back as the difference of two numbers that may be nearly equal.
        moments = torch.stack([own_mean.double(), own_variance.double() + own_mean.double().square()])
        shared = _SharedMean.apply(moments)
        mean = shared[0].float()
        variance = (shared[1] - shared[0].square()).clamp(min=0).float()
        self._track(mean.detach(), variance.detach(), inputs.numel() // inputs.shape[1] * dist.get_world_size())

        by_channel = (-1, *[1] * (inputs.ndim - 2))
        normalised = (values - mean.view(by_channel)) * (variance + self.eps).rsqrt().view(by_channel)
        if self.affine:
            normalised = normalised * self.weight.view(by_channel) + self.bias.view(by_channel)
        return normalised.to(inputs.dtype)

    def _track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        """Update the running statistics as torch does, with the unbiased variance of `count` values."""
        if self.running_mean is None or self.running_var is None or self.num_batches_tracked is None:
            return
        self.num_batches_tracked.add_(1)
        share = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
        self.running_mean.add_(share * (mean - self.running_mean))
        self.running_var.add_(share * (variance * count / (count - 1) - self.running_var))


class SharedBatchNormAct(SharedBatchNorm):
    """Takes the place of timm's `BatchNormAct2d`, which also holds a dropout and an activation."""

    drop: nn.Module
    act: nn.Module

    def forward(self, inputs: Tensor) -> Tensor:
        return self.act(self.drop(super().forward(inputs)))


SHARED_FORMS: dict[type, type] = {
    nn.BatchNorm1d: SharedBatchNorm,
    nn.BatchNorm2d: SharedBatchNorm,
    BatchNormAct2d: SharedBatchNormAct,
}


def share_batch_norms(module: nn.Module) -> None:
    """Make the batch norms in `module` use the statistics of all processes, in place and with the same `state_dict`."""
    for layer in module.modules():
        if type(layer) in SHARED_FORMS:
            layer.__class__ = SHARED_FORMS[type(layer)]
