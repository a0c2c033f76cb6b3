"""The processes that torchrun starts, and what passes between them. With one process, nothing does."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from slidewise.engine.core.devices import usable_gpus
from slidewise.engine.core.settings import Device

TISSUE_WAIT = timedelta(hours=48)  # the others wait while the first process finds tissue in the whole archive

_alone = ContextVar("alone", default=False)


def rank() -> int:
    """This process's number, from 0."""
    return dist.get_rank() if dist.is_initialized() and not _alone.get() else 0


def world() -> int:
    """How many processes there are."""
    return dist.get_world_size() if dist.is_initialized() and not _alone.get() else 1


def is_first() -> bool:
    """Whether this is the process that writes and reports."""
    return rank() == 0


@contextmanager
def joined(asked: Device) -> Iterator[torch.device]:
    """This process's device, within torchrun's group if there is one.

    After an error the group is left as it is. Under NCCL, destroying it waits for the other processes, which wait for
    this one: the job would hang, and the error would never be shown. torchrun ends them once this process has exited.
    """
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if usable_gpus(asked) else torch.device("cpu")
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        starts_group = dist.is_torchelastic_launched() and not dist.is_initialized()
        if starts_group:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        yield device
        if starts_group:
            dist.destroy_process_group()


@contextmanager
def alone() -> Iterator[None]:
    """Within the block this process acts as the only one, so it can run a method while the others do not."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


@contextmanager
def first_rank_first() -> Iterator[None]:
    """The other processes enter the block when the first has left it."""
    group: Any = dist.new_group(backend="gloo", timeout=TISSUE_WAIT) if world() > 1 else None
    if group and not is_first():
        dist.barrier(group)
    yield
    if group and is_first():
        dist.barrier(group)


def voting() -> Callable[[bool], bool]:
    """A function that tells whether any process says yes. It passes between hosts, and so waits for no GPU."""
    if world() == 1:
        return bool
    hosts: Any = dist.new_group(backend="gloo")

    def vote(yes: bool) -> bool:
        votes = torch.tensor([int(yes)])
        dist.all_reduce(votes, group=hosts)
        return bool(votes)

    return vote


def gather_objects(value: Any) -> list[Any]:
    """Each process's value, in order of rank."""
    values = [value] * world()
    if world() > 1:
        dist.all_gather_object(values, value)
    return values


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, rows: Tensor) -> Tensor:
        parts = [torch.empty_like(rows) for _ in range(world())]
        dist.all_gather(parts, rows)
        return torch.cat(parts)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return local_rows(total)


def gather(rows: Tensor) -> Tensor:
    """(b, ...) -> (B, ...), in order of rank. Every process's gradient flows back to the rows' owner."""
    return _Gather.apply(rows.contiguous()) if world() > 1 else rows


def local_rows(rows: Tensor) -> Tensor:
    """(B, ...) -> (b, ...): this process's share."""
    return rows.chunk(world())[rank()]


def mean(values: Tensor) -> Tensor:
    """Over the processes, without a gradient."""
    return gather(values.detach()[None]).mean(0)
