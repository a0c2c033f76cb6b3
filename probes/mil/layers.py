"""The few operations that a step's time goes into, in their fastest exact form."""

import torch
from torch import Generator, Tensor

from slidewise.kernels.products import Product


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """The product of two stacks of matrices, (B, n, k) and (B, k, m)."""
    if left.is_cuda:
        return left @ right
    return torch.stack([Product.apply(one, other.T, None) for one, other in zip(left, right, strict=True)])


def dropout(values: Tensor, noise: Generator | None) -> Tensor:
    """Drop a quarter of (N, a multiple of 8) values, or none without `noise`.

    One random number serves eight values, where torch's dropout draws one for each.
    """
    if noise is None:
        return values
    draws = torch.empty(values.numel() // 8, dtype=torch.int64, device=values.device).random_(generator=noise)
    kept = draws.view(torch.uint8).view(values.shape).bitwise_and_(3).clamp_(max=1)
    return values * kept.float().mul_(4 / 3)


def tanh(values: Tensor) -> Tensor:
    """The hyperbolic tangent. On AMD processors torch's own takes ten times as long as its sigmoid."""
    return values.tanh() if values.is_cuda else (2 * values).sigmoid_().mul(2).sub_(1)
