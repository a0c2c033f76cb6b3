"""The share of a run that is done, from which the time left is worked out."""

import pytest
from stores import put

from slidewise.engine import Observer
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.progress import Progress
from slidewise.engine.pipeline.report import Report
from slidewise.engine.pipeline.task import Outcome, Task
from slidewise.engine.workers.pool import Event


class Fractions(Observer, list):
    def progress(self, tiles, slides, total_slides, fraction):
        self.append(fraction)


def test_a_slide_weighs_its_bytes_only_until_its_tiles_are_known(tmp_path):
    large, small = (
        Task(Source(name, put(tmp_path / name, bytes(size))), None, None, [], "", None)
        for name, size in (("40x", 8000), ("20x", 2000))
    )
    progress = Progress([large, small], Report(None, "cpu"), seen := Fractions())
    for event in (
        Event(large, (50, 100)),
        Event(small, (0, 400)),
        Event(large, outcome=Outcome("done", tiles=100)),
        Event(small, outcome=Outcome("done", tiles=400)),
    ):
        progress.add(event)
    assert seen == pytest.approx([0.4, 0.1, 0.2, 1])
