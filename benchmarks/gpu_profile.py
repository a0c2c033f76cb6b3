"""What a torch profile of some work shows: where the card's time goes, and what is copied to and from the host."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

MARKER_BYTES = 123_457
LONGEST = 6
NAME_LETTERS = 70
ON_THE_CARD = ("kernel", "gpu_memcpy", "gpu_memset")


def summarise(events: list[dict[str, Any]]) -> dict[str, Any]:
    """Of a Chrome trace. `busy` is the share of the time from the card's first work to its last in which it had any."""
    work = sorted((event for event in events if event.get("cat") in ON_THE_CARD), key=lambda event: event["ts"])
    times = Counter[str]()
    busy = 0.0
    reached = 0.0
    for event in work:
        times[event["name"][:NAME_LETTERS]] += event["dur"]
        end = max(reached, event["ts"] + event["dur"])
        busy = busy + end - max(reached, event["ts"])
        reached = end
    down, up = ([event["args"]["bytes"] for event in work if way in event["name"]] for way in ("DtoH", "HtoD"))
    return {
        "busy": round(busy / (reached - work[0]["ts"]), 3) if busy else None,
        "longest": {name: round(time / times.total(), 3) for name, time in times.most_common(LONGEST)},
        "bytes_to_the_card": sum(up),
        "bytes_to_the_host": sum(down) - MARKER_BYTES * (MARKER_BYTES in down),
        "sees_copies": MARKER_BYTES in down,
    }


@contextmanager
def profiled(device: str) -> Iterator[dict[str, Any]]:
    """The summary, which is filled on leaving. Another thread copies a marker back, to show that copies are seen."""
    found: dict[str, Any] = {}
    marker = torch.ones(MARKER_BYTES, dtype=torch.uint8, device=device)
    driver = torch.get_device_module(device)
    driver.synchronize()
    with profile(activities=[ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU]) as profiler:
        yield found
        driver.synchronize()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(marker.cpu).result()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        found |= summarise(json.loads(path.read_text(errors="replace"))["traceEvents"])
