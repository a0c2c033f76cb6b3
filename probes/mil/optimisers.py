"""Lookahead (Zhang et al. 2019) around RAdam (Liu et al. 2020), on Adam's fused kernel: torch has none for RAdam."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

SYNC_EVERY, SLOW_STEP = 6, 0.5


class LookaheadRAdam(torch.optim.Adam):
    """RAdam is Adam at a rectified rate, after a few steps of plain momentum."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        self._fast = list(parameters)
        super().__init__(self._fast, lr, weight_decay=weight_decay, fused=True)
        self._slow = [parameter.detach().clone() for parameter in self._fast]
        self._rate, self._steps = lr, 0

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        self._steps = steps = self._steps + 1
        first, second = self.defaults["betas"]
        limit = 2 / (1 - second) - 1
        length = limit - 2 * steps * second**steps / (1 - second**steps)
        rectified = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        self.param_groups[0]["lr"] = self._rate * rectified**0.5 if length > 5 else 0.0
        super().step()
        for parameter in self._fast if length <= 5 else ():
            parameter.sub_(self.state[parameter]["exp_avg"], alpha=self._rate / (1 - first**steps))
        for slow, fast in zip(self._slow, self._fast, strict=True) if steps % SYNC_EVERY == 0 else ():
            fast.copy_(slow.lerp_(fast, SLOW_STEP))
