"""Matrix products through oneDNN, which on AMD processors is twice as fast as torch's default, MKL."""

from typing import Any

import torch
from torch import Tensor, nn


def products(left: Tensor, right: Tensor) -> Tensor:
    """left (M, D) @ right (N, D).T, on any device, without a gradient."""
    if left.device.type == "cpu" and left.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    return left @ right.T


class Product(torch.autograd.Function):
    """rows @ weight.T + bias, with the backward pass through `products` too."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        found = products(rows, weight)
        return found if bias is None else found.add_(bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (of_rows, _, of_bias) = context.saved_tensors, context.needs_input_grad
        return (
            products(gradient, weight.T) if of_rows else None,
            products(gradient.T, rows.T),
            gradient.sum(0) if of_bias else None,
        )


class Dense(nn.Linear):
    """A linear layer that takes that way on a CPU in float32, and torch's own otherwise."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or not input.numel() or torch.is_autocast_enabled("cpu"):
            return super().forward(input)
        if input.ndim == 2:
            return Product.apply(input, self.weight, self.bias)
        return Product.apply(input.reshape(-1, self.in_features), self.weight, self.bias).unflatten(0, input.shape[:-1])
