"""LARS, SGD and AdamW as each method uses them, and their schedules."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from slidewise.engine.training.settings import Training

MOMENTUM = 0.9
TRUST = 0.001  # LARS's trust coefficient
LONGEST_HEAD_WARM_UP = 500  # steps


def cosine(start: float, end: float, progress: float) -> float:
    """From `start` at a progress of 0 to `end` at 1."""
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def warm_cosine(step: int, steps: int, warm_up: float, final: float = 0.0) -> float:
    """The share of the peak rate: a line up over `warm_up` steps, then one cosine down to `final`."""
    if step < warm_up:
        return min(1.0, (step + 1) / warm_up)
    return cosine(1, final, (step - warm_up) / (steps - warm_up))


class Lars(torch.optim.Optimizer):
    """You et al. 2017. Groups that are not `adapted` take plain momentum steps."""

    def __init__(self, groups: Iterable[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0, "adapted": True})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if not weights:
                continue
            gradients = [weight.grad for weight in weights]
            if group["adapted"]:
                torch._foreach_add_(gradients, weights, alpha=group["weight_decay"])
                weight_norms = torch.stack(torch._foreach_norm(weights))
                gradient_norms = torch.stack(torch._foreach_norm(gradients))
                usable = (weight_norms > 0) & (gradient_norms > 0)
                torch._foreach_mul_(gradients, torch.where(usable, TRUST * weight_norms / gradient_norms, 1).unbind())
            for weight in weights:
                if not self.state[weight]:
                    self.state[weight]["velocity"] = torch.zeros_like(weight)
            velocities = [self.state[weight]["velocity"] for weight in weights]
            torch._foreach_mul_(velocities, MOMENTUM)
            torch._foreach_add_(velocities, gradients)
            torch._foreach_add_(weights, velocities, alpha=-group["lr"])


def make_optimiser(
    model: nn.Module,
    training: Training,
    constant_lr: Iterable[nn.Parameter] = (),
    encoder_rates: Mapping[nn.Parameter, float] = {},
) -> torch.optim.Optimizer:
    """LARS and AdamW spare biases and norms their decay.

    The `constant_lr` parameters keep the peak rate. Those in `encoder_rates` take that share of the rate, and wait
    for the heads' warm-up.
    """
    kind = training.method_defaults.optimiser
    constant = set(constant_lr)
    groups: dict[tuple[bool, bool, float | None], dict[str, Any]] = {}
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        decays = kind == "sgd" or weight.ndim > 1
        keeps_rate = weight in constant
        share = encoder_rates.get(weight)
        empty = {"params": [], "adapted": decays, "steady": keeps_rate, "encoder": share}  # checkpoints hold these keys
        groups.setdefault((decays, keeps_rate, share), empty)["params"].append(weight)
    if kind == "lars":
        return Lars(groups.values(), training.peak_lr)
    if kind == "sgd":
        sgd = torch.optim.SGD(groups.values(), training.peak_lr, MOMENTUM, fused=True)
        for weight in (weight for group in groups.values() for weight in group["params"]):
            # torch leaves these as arbitrary memory if the first step overflows in float16, and is skipped.
            sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return sgd
    return torch.optim.AdamW(groups.values(), training.peak_lr, fused=True)


def apply_schedule(optimiser: torch.optim.Optimizer, training: Training, step: int, epoch_steps: int) -> float:
    """Set the rate and the decay of this step, and return the heads' rate."""
    defaults = training.method_defaults
    steps = training.epochs * epoch_steps
    warm_up = training.scaled(defaults.warm_up, training.warm_up) * epoch_steps
    share = warm_cosine(step, steps, warm_up, defaults.final_lr)
    if defaults.milestones and step >= warm_up:
        share = 0.1 ** sum(step >= training.scaled(epoch) * epoch_steps for epoch in defaults.milestones)
    encoder_share = share
    if defaults.adapting:
        waits = int(min(defaults.adapting.head_warm_up * steps, LONGEST_HEAD_WARM_UP))
        encoder_share = warm_cosine(step - waits, steps - waits, warm_up, defaults.final_lr) if step >= waits else 0.0
        share = warm_cosine(step, steps, min(warm_up, waits / 4), defaults.final_lr)
    decay = cosine(defaults.decay, defaults.final_decay or defaults.decay, step / steps)
    for group in optimiser.param_groups:
        scheduled = share if group.get("encoder") is None else encoder_share * group["encoder"]
        group["lr"] = training.peak_lr * (1 if group["steady"] else scheduled)
        group["weight_decay"] = decay if group["adapted"] else 0.0
    return training.peak_lr * share
