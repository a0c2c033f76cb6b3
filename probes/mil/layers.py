"""The few operations that a step's time goes into, in their fastest exact form."""

from typing import Any

import torch
from torch import Generator, Tensor, nn

from slidewise.kernels.topk import products


class _Product(torch.autograd.Function):
    """rows @ weight.T, with the backward pass through `products` too."""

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
    """A linear layer on (N, width) rows."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) if input.is_cuda else _Product.apply(input, self.weight, self.bias)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Of two stacks of matrices, (B, n, k) and (B, k, m)."""
    if left.is_cuda:
        return left @ right
    return torch.stack([_Product.apply(one, other.T, None) for one, other in zip(left, right, strict=True)])


def dropout(values: Tensor, noise: Generator | None) -> Tensor:
    """Of a quarter of (N, a multiple of 8) values. One draw serves eight, where torch's takes a draw for each."""
    if noise is None:
        return values
    draws = torch.empty(values.numel() // 8, dtype=torch.int64, device=values.device).random_(generator=noise)
    kept = draws.view(torch.uint8).view(values.shape).bitwise_and_(3).clamp_(max=1)
    return values * kept.float().mul_(4 / 3)


def tanh(values: Tensor) -> Tensor:
    """On AMD processors torch's own takes ten times as long as its sigmoid."""
    return values.tanh() if values.is_cuda else (2 * values).sigmoid_().mul(2).sub_(1)
