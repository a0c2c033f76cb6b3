"""A container's share of the CPU and of the memory. It sees all of its host's, and is held to its share."""

import math
from contextlib import suppress
from pathlib import Path

OWN_GROUPS = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")


def cpu_quota() -> int | None:
    """The tightest quota on this process's control group and those above it, rounded up to whole cores."""
    return min(filter(None, map(_quota_of, _own_groups("cpu"))), default=None)


def memory_quota() -> int | None:
    """The tightest limit on the memory of this process's control group and those above it, in bytes."""
    return min(filter(None, map(_memory_limit_of, _own_groups("memory"))), default=None)


def _own_groups(controller: str) -> list[Path]:
    try:
        lines = OWN_GROUPS.read_text().splitlines()
    except OSError:
        return []
    groups = []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root = GROUPS / controller if controllers else GROUPS  # version 1 has a tree for each controller
        below = Path(group.lstrip("/"))
        # A container may be told its group's name on the host, and see that group as the root.
        groups += [root / folder for folder in (below, *below.parents)]
    return groups


def _memory_limit_of(group: Path) -> int | None:
    for name in ("memory.max", "memory.limit_in_bytes"):  # versions 2 and 1
        with suppress(OSError):
            limit = (group / name).read_text().strip()
            return None if limit == "max" else int(limit)
    return None


def _quota_of(group: Path) -> int | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
        with suppress(OSError):
            quota, period = " ".join((group / name).read_text() for name in names).split()
            return None if quota in ("max", "-1") else math.ceil(int(quota) / int(period))
    return None
