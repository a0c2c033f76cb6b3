"""A container's share of the CPU. It sees all of its host's cores, and is paused whenever it has used its share."""

import math
from contextlib import suppress
from pathlib import Path

OWN_GROUPS = Path("/proc/self/cgroup")
GROUPS = Path("/sys/fs/cgroup")


def cpu_quota() -> int | None:
    """The tightest quota on this process's control group and those above it, rounded up to whole cores."""
    try:
        lines = OWN_GROUPS.read_text().splitlines()
    except OSError:
        return None
    quotas = []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        root = GROUPS / "cpu" if controllers else GROUPS  # version 1 has a tree for each controller
        below = Path(group.lstrip("/"))
        # A container may be told its group's name on the host, and see that group as the root.
        quotas += [_quota_of(root / folder) for folder in (below, *below.parents)]
    return min(filter(None, quotas), default=None)


def _quota_of(group: Path) -> int | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
        with suppress(OSError):
            quota, period = " ".join((group / name).read_text() for name in names).split()
            return None if quota in ("max", "-1") else math.ceil(int(quota) / int(period))
    return None
