"""Add up the events of a run, for its observer and its report."""

import time

from slidewise.engine.core.progress import Observer
from slidewise.engine.inputs.shards import size_of
from slidewise.engine.pipeline.report import Report
from slidewise.engine.pipeline.task import Outcome, Task
from slidewise.engine.workers.pool import Event


class Progress:
    def __init__(self, tasks: list[Task], report: Report, observer: Observer) -> None:
        self.report, self.observer = report, observer
        self.sizes = {task.source.id: max(1, size_of(task.source)) for task in tasks}
        self.started: float | None = None  # when the first worker was ready
        self.kept_own_scale = self._slides = self._done_bytes = 0
        self._all_bytes = sum(self.sizes.values())
        self._under_way: dict[str, tuple[int, int]] = {}

    def add(self, event: Event[Task, Outcome]) -> None:
        if event.lost:
            self.observer.note(event.lost)
            return
        self.started = self.started or time.perf_counter()
        if event.task and event.outcome:
            self._under_way.pop(event.task.source.id, None)
            self._slides += 1
            self._done_bytes += self.sizes[event.task.source.id]
            self.kept_own_scale += event.outcome.mpp_source == "file"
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
        """Of all tiles. Slides whose grid is not yet laid are taken to hold as many tiles a byte as the others."""
        laid = {name: total for name, (_, total) in self._under_way.items() if total}
        known_tiles = self.report.tiles + sum(laid.values())
        known_share = (self._done_bytes + sum(self.sizes[name] for name in laid)) / self._all_bytes
        return known_share * (tiles / known_tiles if known_tiles else 1)
