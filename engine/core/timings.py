"""Time several ways of doing one job against each other, and keep the result for the machine.

A kept result spares later runs the timing, and makes them choose alike. Each is a small JSON file, and deleting the
folder has everything timed again.
"""

import hashlib
import json
import os
import platform
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from time import perf_counter

import torch

from slidewise.engine.core.atomic import write_atomically
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import usable_cores

ROUNDS = 3
TIMED_LIBRARIES = ("slidewise", "torch", "triton", "simplejpeg", "imagecodecs", "cuml", "nvidia")  # by their prefixes


def timings_folder() -> Path:
    """Where the results are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "slidewise", "timings")  # noqa: PTH111


def fastest(
    job: str,
    contenders: Mapping[str, Callable[[], object]],
    device: torch.device,
    quiet: Callable[[], AbstractContextManager] = nullcontext,
) -> str:
    """The name of the contender that does a job most quickly on this machine.

    Args:
        job: Describes the work, with whatever about it may change the outcome.
        contenders: By name, a function that does the work once.
        device: Where they work. The timing waits for it.
        quiet: Gives a context within which the caller's other work stands still. It is entered only to time them.
    """
    if len(contenders) == 1:
        return next(iter(contenders))
    key = {"job": job, "contenders": sorted(contenders), "machine": _machine(device)}
    path = timings_folder() / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]}.json"
    try:
        kept = json.loads(path.read_text())["seconds"]
        seconds = {name: float(kept[name]) for name in contenders}
    except (OSError, ValueError, KeyError, TypeError):
        with quiet():
            seconds = _time_in_turns(contenders, device)
        with suppress(SlidewiseError):  # a home folder that cannot be written only costs the next run a timing
            write_atomically(path, json.dumps(key | {"seconds": seconds}, indent=1).encode())
    return min(seconds, key=seconds.__getitem__)


def _time_in_turns(contenders: Mapping[str, Callable[[], object]], device: torch.device) -> dict[str, float]:
    """Each one's best time, after a round to warm up. They take turns, so that a busy moment favours none of them."""
    driver = torch.get_device_module(device)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + ROUNDS):
        for name, work in contenders.items():
            driver.synchronize(device)
            start = perf_counter()
            work()
            driver.synchronize(device)
            times[name].append(perf_counter() - start)
    return {name: min(found[1:]) for name, found in times.items()}


@cache
def _machine(device: torch.device) -> dict[str, object]:
    """What a timing depends on. The host's name is left out, since a container has a new one every time."""
    libraries = {
        f"{each.name} {each.version}" for each in distributions() if str(each.name).startswith(TIMED_LIBRARIES)
    }
    return {
        "card": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "cores": usable_cores(),
        "libraries": sorted(libraries),
    }
