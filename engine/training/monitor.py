"""Readings of a run as it goes, and the alarm that they raise."""

import time
from collections.abc import Sequence
from itertools import takewhile

import torch
from torch import Tensor

from slidewise.engine.training import ranks
from slidewise.engine.training.methods.base import Course
from slidewise.engine.training.report import Reading

READINGS, LONGEST_GAP = 100, 100  # about so many in a run, and at most so many steps apart
ALARM_READINGS = 3
LEAST_SPREAD = 0.01
NEAR_CHANCE = 0.002
PATIENCE, PATIENT_EPOCHS = 0.2, 2  # a falling loss passes through chance: it may stay for this share, or so many epochs


class Monitor:
    """Sums the gauges on the device, and waits for it only to take a reading."""

    def __init__(self, course: Course, history: list[Reading]) -> None:
        self.course, self.history = course, history
        self.gap = max(1, min(course.steps // READINGS, LONGEST_GAP))
        self._gauges: list[Tensor] = []
        self._since, self._waited_s = time.perf_counter(), 0.0

    def add(self, gauges: dict[str, Tensor], done: int, lr: float, waited_s: float) -> Reading | None:
        """The means since the last reading, if one is due after `done` steps."""
        self._gauges.append(torch.stack(list(gauges.values())))
        if done % self.gap and done % self.course.epoch_steps:
            return None
        means = dict(zip(gauges, ranks.mean(torch.stack(self._gauges).mean(0)).tolist(), strict=True))
        seconds = time.perf_counter() - self._since
        rate = len(self._gauges) * self.course.training.batch / seconds
        reading = {"step": done, "epoch": done / self.course.epoch_steps, **means, "lr": lr, "tiles_per_s": rate}
        self.history.append(reading | {"waiting": (waited_s - self._waited_s) / seconds})
        self._gauges, self._since, self._waited_s = [], self._since + seconds, waited_s
        return self.history[-1]


def collapse(history: Sequence[Reading], epochs: int, chance: float | None) -> str | None:
    """Why the latest readings look like collapse, if they do."""
    if len(latest := history[-ALARM_READINGS:]) < ALARM_READINGS:
        return None
    if all(reading["spread"] < LEAST_SPREAD for reading in latest):
        return f"all tiles get nearly the same output (their spread is {latest[-1]['spread']:.1g})"
    since = min(latest[0]["epoch"], latest[-1]["epoch"] - min(PATIENCE * epochs, PATIENT_EPOCHS))
    recent = takewhile(lambda reading: reading["epoch"] >= since, reversed(history))
    if chance and since > PATIENCE * epochs and all(abs(r["loss"] / chance - 1) < NEAR_CHANCE for r in recent):
        return f"the loss is stuck at chance ({chance:.2f})"
    return None
