"""TensorBoard's log. It is written by the caller's thread, where a full disk is an error like any other."""

import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from slidewise.engine.core.errors import writing
from slidewise.engine.training.report import Reading


class Board:
    def __init__(self, folder: Path, first_step: int) -> None:
        """It hides what an earlier start logged from `first_step` on."""
        self.path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, reading: Reading) -> None:
        values = [Summary.Value(tag=key, simple_value=reading[key]) for key in reading.keys() - {"step", "epoch"}]
        self._write(step=int(reading["step"]), summary=Summary(value=values))

    def _write(self, **event: Any) -> None:
        with writing(self.path):
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())
