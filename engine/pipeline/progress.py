"""Add up the events of a run, for its observer and its report."""

import time

from slidewise.engine.core.progress import Observer
from slidewise.engine.core.settings import usable_cores
from slidewise.engine.inputs.shards import size_of
from slidewise.engine.pipeline.report import Report
from slidewise.engine.pipeline.task import Outcome, Task
from slidewise.engine.workers.pool import Event


class Progress:
    """Adds up the events of a run, for its observer and its report."""

    def __init__(self, tasks: list[Task], report: Report, observer: Observer) -> None:
        self.report = report
        self.observer = observer
        self.sizes = {task.source.id: max(1, size_of(task.source)) for task in tasks}
        self.started: float | None = None  # when the first worker was ready
        self.kept_own_scale = 0  # slides whose scale came from their file
        self._slides = 0
        self._done_bytes = 0
        self._all_bytes = sum(self.sizes.values())
        self._under_way: dict[str, tuple[int, int]] = {}
        self._fetches = any(task.source.remote for task in tasks)
        self._last_event = 0.0

    def add(self, event: Event[Task, Outcome]) -> None:
        """Take in one event from the workers, and tell the observer."""
        if event.lost:
            self.observer.note(event.lost)
            return
        now = time.perf_counter()
        if self._fetches and self.started and not self._under_way:  # every core has waited for a download
            self.report.stage_seconds["fetch"] += (now - self._last_event) * usable_cores()
        self._last_event = now
        self.started = self.started or now
        if event.task and event.outcome:
            self._under_way.pop(event.task.source.id, None)
            self._slides += 1
            self._done_bytes += self.sizes[event.task.source.id]
            if event.outcome.mpp_source == "file":
                self.kept_own_scale += 1
            if event.outcome.same_tiles and not event.outcome.tiles:
                self.report.same_tiles.add(event.task.source.id)
            self.report.tiles += event.outcome.tiles
            for stage, seconds in event.outcome.seconds.items():
                self.report.stage_seconds[stage] += seconds
            for name, found in event.outcome.agreement.items():
                earlier = self.report.agreement.get(name)
                self.report.agreement[name] = earlier + found if earlier else found
            if event.outcome.note:
                self.observer.note(event.outcome.note)
        elif event.task:
            self._under_way[event.task.source.id] = event.progress
        tiles = self.report.tiles + sum(done for done, _ in self._under_way.values())
        self.observer.progress(tiles, self._slides, len(self.sizes), self._fraction(tiles))

    def _fraction(self, tiles: int) -> float:
        """The share of all tiles that is done. Unopened slides are taken to hold as many tiles a byte as the others."""
        laid = {name: total for name, (_, total) in self._under_way.items() if total}
        known_tiles = self.report.tiles + sum(laid.values())
        known_share = (self._done_bytes + sum(self.sizes[name] for name in laid)) / self._all_bytes
        return known_share * (tiles / known_tiles if known_tiles else 1)
