"""Lookahead (Zhang et al. 2019) around RAdam (Liu et al. 2020), on Adam's fused kernel: torch has none for RAdam."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

SYNC_EVERY = 6  # steps between two updates of the slow weights
SLOW_STEP = 0.5
MIN_LENGTH = 5  # of the moving average, below which its variance is too uncertain to divide by


class LookaheadRAdam(torch.optim.Adam):
    """RAdam is Adam at a rectified learning rate, after a few steps of plain momentum."""

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        self._fast = list(parameters)
        super().__init__(self._fast, lr, weight_decay=weight_decay, fused=True)
        self._slow = [parameter.detach().clone() for parameter in self._fast]
        self._lr = lr
        self._steps = 0

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        self._steps += 1
        steps = self._steps
        beta1, beta2 = self.defaults["betas"]
        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * steps * beta2**steps / (1 - beta2**steps)
        if length > MIN_LENGTH:
            rectifier = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
            self.param_groups[0]["lr"] = self._lr * rectifier**0.5
            super().step()
        else:
            self.param_groups[0]["lr"] = 0.0  # Adam only updates its moments
            super().step()
            for parameter in self._fast:
                parameter.sub_(self.state[parameter]["exp_avg"], alpha=self._lr / (1 - beta1**steps))
        if steps % SYNC_EVERY == 0:
            for slow, fast in zip(self._slow, self._fast, strict=True):
                fast.copy_(slow.lerp_(fast, SLOW_STEP))

    def state_dict(self) -> dict[str, Any]:
        return {"adam": super().state_dict(), "slow": self._slow, "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state["adam"])
        for slow, saved in zip(self._slow, state["slow"], strict=True):
            slow.copy_(saved)
        self._steps = state["steps"]
