"""TensorBoard's log, which is written where the `tensorboard` extra is installed."""

import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from slidewise.engine.core.errors import writing
from slidewise.engine.training.runs.report import LogEntry


class TensorBoardLog:
    """It is written by the caller's thread, where a full disk is an error like any other."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog

        self.path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._write(file_version="brain.Event:2")
        self._write(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def add(self, entry: LogEntry) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        values = [Summary.Value(tag=key, simple_value=entry[key]) for key in entry.keys() - {"step", "epoch"}]
        self._write(step=int(entry["step"]), summary=Summary(value=values))

    def _write(self, **event: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with writing(self.path):
            self.path.parent.mkdir(exist_ok=True)
            with self.path.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())


def open_tensorboard_log(folder: Path, first_step: int) -> TensorBoardLog | None:
    """A new log, which hides what an earlier start logged from `first_step` on. None without TensorBoard."""
    return TensorBoardLog(folder, first_step) if find_spec("tensorboard") else None
