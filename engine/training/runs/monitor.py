"""The log of a run as it goes, and the checks for collapse."""

import math
import time
from collections.abc import Callable, Sequence
from itertools import takewhile

import torch
from torch import Tensor

from slidewise.engine.training import ranks
from slidewise.engine.training.methods.base import Schedule
from slidewise.engine.training.runs.report import LogEntry

LOG_ENTRIES = 100  # about so many in a run
LONGEST_GAP = 100  # steps between two entries
COLLAPSE_ENTRIES = 3
LEAST_SPREAD = 0.01
NEAR_CHANCE = 0.002
# A falling loss passes through chance. It may stay there for this share of the run, or for so many epochs.
PATIENCE = 0.2
PATIENT_EPOCHS = 2
LEAST_RANK_SHARE = 0.5  # of the highest effective rank so far


class Monitor:
    """Sums the metrics on the device, and waits for it only to write an entry of the log."""

    def __init__(self, schedule: Schedule, history: list[LogEntry], measurements: int) -> None:
        self.schedule = schedule
        self.history = history
        self.gap = max(1, min(schedule.steps // LOG_ENTRIES, LONGEST_GAP))
        self._measuring_gap = self.gap * math.ceil(schedule.steps / measurements / self.gap)
        self._metrics: list[Tensor] = []
        self._since = time.perf_counter()
        self._waited_s = 0.0

    def add(self, metrics: dict[str, Tensor], done: int, lr: float, waited_s: float) -> LogEntry | None:
        """The means since the last entry, if one is due after `done` steps."""
        self._metrics.append(torch.stack(list(metrics.values())))
        if done % self.gap and done % self.schedule.epoch_steps:
            return None
        means = dict(zip(metrics, ranks.mean(torch.stack(self._metrics).mean(0)).tolist(), strict=True))
        seconds = time.perf_counter() - self._since
        rate = len(self._metrics) * self.schedule.training.batch / seconds
        entry = {"step": done, "epoch": done / self.schedule.epoch_steps, **means, "lr": lr, "tiles_per_s": rate}
        self.history.append(entry | {"waiting": (waited_s - self._waited_s) / seconds})
        self._metrics = []
        self._since += seconds
        self._waited_s = waited_s
        return self.history[-1]

    def measure_if_due(self, entry: LogEntry, measure: Callable[[], LogEntry]) -> LogEntry:
        """Add a measurement of the encoder to an entry, and return it. Its time does not count as training's."""
        if entry["step"] % self._measuring_gap and entry["step"] < self.schedule.steps:
            return {}
        began = time.perf_counter()
        measured = measure()
        entry |= measured
        self._since += time.perf_counter() - began
        return measured


def partial_collapse(history: Sequence[LogEntry]) -> str | None:
    """How far the features' effective rank has fallen, if that is far."""
    measured = [entry for entry in history if "rank" in entry]
    if not measured:
        return None
    highest = max(max(entry["rank"], entry["rank_before"]) for entry in measured)
    latest = measured[-1]["rank"]
    if latest >= LEAST_RANK_SHARE * highest:
        return None
    return f"the features' effective rank has fallen from {highest:.3g} to {latest:.3g}"


def collapse(history: Sequence[LogEntry], epochs: int, chance: float | None) -> str | None:
    """Why the latest entries look like collapse, if they do."""
    latest = history[-COLLAPSE_ENTRIES:]
    if len(latest) < COLLAPSE_ENTRIES:
        return None
    if all(entry["spread"] < LEAST_SPREAD for entry in latest):
        return f"all tiles get nearly the same output (their spread is {latest[-1]['spread']:.1g})"
    since = min(latest[0]["epoch"], latest[-1]["epoch"] - min(PATIENCE * epochs, PATIENT_EPOCHS))
    recent = takewhile(lambda entry: entry["epoch"] >= since, reversed(history))
    if chance and since > PATIENCE * epochs and all(abs(r["loss"] / chance - 1) < NEAR_CHANCE for r in recent):
        return f"the loss is stuck at chance ({chance:.2f})"
    return None
