"""Refuse a run that cannot fit in memory, and name a batch that would."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from rich.filesize import decimal

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.engine.core.quota import memory_quota
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.training import ranks
from slidewise.engine.training.methods.base import Schedule
from slidewise.engine.training.runs.footprint import step_footprint
from slidewise.engine.training.runs.trainer import choose_dtype
from slidewise.engine.training.settings import Hardware, Training

MIN_LOCAL_BATCH = 4  # in each process: batch norm needs two rows, and MoCo halves them
MEMINFO = Path("/proc/meminfo")
MANY_TILES = 10**7

# What a process holds beside its tensors: the libraries, the reader of tiles, or a GPU's context.
LEAST_OVERHEAD = 300e6
LIKELY_OVERHEAD = 1.3e9
# A step's passing memory, as a multiple of that of its tensors.
COMPILED = 0.5  # at the least: a compiled network keeps fewer activations
LIKELY = 1.2  # with the work space of the kernels
RECYCLED = 2.5  # with freed memory kept for the next step, in pieces that do not always suit it
# More than any published encoder and method takes. A run that would fit even so is not estimated.
AMPLE_BYTES_A_PIXEL = 50_000
AMPLE_BYTES_A_WEIGHT = 32
AMPLE_BYTES_OF_HEADS = 3e9


class Room(NamedTuple):
    """The memory that one process has, in bytes."""

    limit: float  # it can never have more
    free: float  # what other programs leave of it now
    whose: str


class Need(NamedTuple):
    """The memory that one process takes, in bytes."""

    least: float
    likely: float
    recycled: float


def room_on(device: torch.device) -> Room:
    """On a CPU, the processes of one machine share its memory. Swap space does not count."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return Room(total, free + torch.cuda.memory_reserved(device), "the GPU has")
    limits = {
        "this machine has": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "this job or container may use": memory_quota(),
        "Slurm gave this job": _slurm_bytes(),
    }
    limit, whose = min((limit, whose) for whose, limit in limits.items() if limit)
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if ranks.world() > 1 else 1
    if processes > 1:
        whose = f"each of the {processes} here has"
    return Room(limit / processes, min(limit, _available_bytes() or limit) / processes, whose)


def _slurm_bytes() -> int | None:
    """Slurm counts in mebibytes, and 0 stands for all of the node."""
    with suppress(KeyError, ValueError):
        if "SLURM_MEM_PER_NODE" in os.environ:
            return int(os.environ["SLURM_MEM_PER_NODE"]) << 20
        return int(os.environ["SLURM_MEM_PER_CPU"]) * int(os.environ["SLURM_CPUS_ON_NODE"]) << 20
    return None


def _available_bytes() -> int | None:
    with suppress(OSError):
        if found := re.search(r"MemAvailable:\s+(\d+) kB", MEMINFO.read_text()):
            return int(found[1]) << 10
    return None


class MemoryPlan(NamedTuple):
    """How a run that was not refused is to go on."""

    recycles: bool = True  # whether there is room to keep freed memory for the next step
    warning: Notice | None = None


@dataclass(frozen=True)
class MemoryCheck:
    """Compares what a run needs with what it has.

    Args:
        start: The encoder to train.
        hardware: The precision, and how the steps are computed.
        device: Where they are computed.
        has_begun: Whether the run's folder holds some training, and so takes no other batch.
    """

    start: Encoder
    hardware: Hardware
    device: torch.device
    has_begun: bool

    def plan(self, training: Training, tiles: int | None = None) -> MemoryPlan:
        """Raises SlidewiseError for a run that cannot fit.

        A longer run may train more of its encoder. So without the number of `tiles`, only what is too much for the
        shortest run is refused, and the batch that is named suits the longest.
        """
        room = room_on(self.device)
        need = None if self._ample(training) < room.free else self.need(training, tiles or training.batch)
        if need is None or need.recycled <= room.free:
            return MemoryPlan()
        each = " in each process" if ranks.world() > 1 else ""
        if need.least > room.limit:
            raise SlidewiseError(
                f"This run needs about {_size(need.likely)} of memory{each}, and {room.whose} {_size(room.limit)}. "
                + self._advice(training, tiles, need, room)
            )
        if need.likely <= room.free or tiles is None:
            return MemoryPlan(recycles=False)
        text = f"Memory may run out: this run needs about {_size(need.likely)}{each}, and {_size(room.free)} is free. "
        return MemoryPlan(False, Notice("low-memory", text + self._advice(training, tiles, need, room)))

    def need(self, training: Training, tiles: int) -> Need | None:
        """What a run on so many tiles takes, if that can be told."""
        world = ranks.world()
        schedule = Schedule(replace(training, batch=training.batch // world), tiles // world)
        dtype = choose_dtype(self.hardware.precision, self.device)
        footprint = step_footprint(self.start, schedule, dtype, self.hardware.gradient_checkpointing)
        if footprint is None:
            return None
        lasting, passing = footprint
        on_cpu = self.device.type == "cpu"
        if on_cpu:
            lasting += sum(weight.nbytes for weight in self.start.module.parameters())
        least = COMPILED if self.hardware.compile and not on_cpu else 1
        return Need(
            least=LEAST_OVERHEAD + lasting + least * passing,
            likely=LIKELY_OVERHEAD + lasting + LIKELY * passing,
            recycled=LIKELY_OVERHEAD + lasting + (RECYCLED if on_cpu else LIKELY) * passing,
        )

    def _ample(self, training: Training) -> float:
        pixels = training.batch // ranks.world() * sum(view.size**2 for view in training.views(self.start.size))
        weights = sum(weight.numel() for weight in self.start.module.parameters())
        return AMPLE_BYTES_OF_HEADS + AMPLE_BYTES_A_WEIGHT * weights + AMPLE_BYTES_A_PIXEL * pixels

    def _advice(self, training: Training, tiles: int | None, need: Need, room: Room) -> str:
        recompute = "" if self.hardware.gradient_checkpointing else "--gradient-checkpointing, "
        if self.has_begun:
            return f"A run that has begun keeps its batch. Try {recompute}more memory or a new run in another --out."
        others = f"{recompute}a smaller --size or a larger --freeze"
        batch = self._fitting_batch(training, tiles or MANY_TILES, need, room.free)
        if batch:
            return f"--batch {batch} would fit. You can also save memory with {others}."
        return f"Even the smallest batch is too much. Try {others}."

    def _fitting_batch(self, training: Training, tiles: int, need: Need, free: float) -> int | None:
        """The largest that gives each process a power of two. The search begins where proportion puts it."""
        world = ranks.world()
        in_proportion = int(training.batch // world * free / need.likely)
        share = 1 << max(in_proportion, MIN_LOCAL_BATCH).bit_length() - 1
        while share >= MIN_LOCAL_BATCH:
            smaller = self.need(replace(training, batch=share * world), tiles)
            if smaller and smaller.likely <= free:
                return share * world
            share //= 2
        return None


def _size(count: float) -> str:
    return decimal(int(count))
