"""The processes that torchrun starts, and what passes between them. With one process, nothing does."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from slidewise.engine.core.devices import usable_gpus
from slidewise.engine.core.settings import Device

TISSUE_WAIT = timedelta(hours=48)  # the others wait while the first process finds tissue in the whole archive


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@contextmanager
def joined(asked: Device) -> Iterator[torch.device]:
    """This process's device, within torchrun's group if there is one."""
    device = torch.device("cpu")
    if usable_gpus(asked):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if ours := dist.is_torchelastic_launched() and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        if ours:
            dist.destroy_process_group()


@contextmanager
def first_rank_first() -> Iterator[None]:
    """The other processes enter the block when the first has left it."""
    group: Any = dist.new_group(backend="gloo", timeout=TISSUE_WAIT) if world() > 1 else None
    if group and rank() > 0:
        dist.barrier(group)
    yield
    if group and rank() == 0:
        dist.barrier(group)


def poll() -> Callable[[bool], bool]:
    """A function that tells whether any process says yes. It passes between hosts, and so waits for no GPU."""
    if world() == 1:
        return bool
    hosts: Any = dist.new_group(backend="gloo")

    def anyone(yes: bool) -> bool:
        dist.all_reduce(votes := torch.tensor([int(yes)]), group=hosts)
        return bool(votes)

    return anyone


def everyone(value: Any) -> list[Any]:
    """Each process's value."""
    values = [value] * world()
    if world() > 1:
        dist.all_gather_object(values, value)
    return values


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, rows: Tensor) -> Tensor:
        dist.all_gather(parts := [torch.empty_like(rows) for _ in range(world())], rows)
        return torch.cat(parts)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        dist.all_reduce(gradient := gradient.clone(memory_format=torch.contiguous_format))
        return own(gradient)


def gather(rows: Tensor) -> Tensor:
    """(b, ...) -> (B, ...), in order of rank. Every process's gradient flows back to the rows' owner."""
    return _Gather.apply(rows.contiguous()) if world() > 1 else rows


def own(rows: Tensor) -> Tensor:
    """(B, ...) -> (b, ...): this process's share."""
    return rows.chunk(world())[rank()]


def mean(values: Tensor) -> Tensor:
    """Over the processes, without a gradient."""
    return gather(values.detach()[None]).mean(0)
