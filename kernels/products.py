"""Matrix products through oneDNN, which on AMD processors is twice as fast as torch's default, MKL."""

from typing import Any

import torch
from torch import Tensor, nn

from slidewise.kernels import onednn


def products(left: Tensor, right: Tensor) -> Tensor:
    """left (M, D) @ right (N, D).T, on any device, without a gradient."""
    if left.is_cpu and left.dtype == torch.float32 and onednn.is_usable():
        return onednn.linear(left, right)
    return left @ right.T


class Product(torch.autograd.Function):
    """rows @ weight.T + bias, with the backward pass through `products` too."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        output = products(rows, weight)
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = context.saved_tensors
        rows_need_gradient, _, bias_needs_gradient = context.needs_input_grad
        return (
            products(gradient, weight.T) if rows_need_gradient else None,
            products(gradient.T, rows.T),
            gradient.sum(0) if bias_needs_gradient else None,
        )


class Dense(nn.Linear):
    """`nn.Linear`, computed by `products` when it runs on a CPU in float32."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or not input.numel() or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        if input.ndim == 2:
            return Product.apply(input, self.weight, self.bias)
        rows = input.reshape(-1, self.in_features)
        return Product.apply(rows, self.weight, self.bias).unflatten(0, input.shape[:-1])
