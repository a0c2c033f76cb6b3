"""The training loop, which every method shares."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from slidewise.engine.core.errors import StoppedError
from slidewise.engine.training import ranks
from slidewise.engine.training.board import Board
from slidewise.engine.training.data.feed import Feed
from slidewise.engine.training.folder import TENSORBOARD, Checkpoint, RunFolder
from slidewise.engine.training.monitor import Monitor, collapse
from slidewise.engine.training.report import Reading, TrainingObserver
from slidewise.engine.training.trainer import Trainer


@dataclass
class Loop:
    trainer: Trainer
    feed: Feed
    folder: RunFolder
    state: Checkpoint
    snapshot: Callable[[int], None]
    observer: TrainingObserver
    checkpoint_s: float

    def run(self) -> None:
        course, state = self.trainer.course, self.state
        if state.trainer:
            self.trainer.load_state_dict(state.trainer)
            state.trainer = None
        elif not ranks.rank():
            self.snapshot(0)
        self.monitor, self.saved, self.alarmed = Monitor(course, state.history), time.monotonic(), False
        anyone = ranks.poll()  # hosts run ahead of their GPUs, so one signal finds them at different steps
        self.board = None if ranks.rank() else Board(self.folder.root / TENSORBOARD, state.done + 1)
        with _held_signals() as signals:
            while state.done < course.steps:
                with closing(self.feed.batches(*divmod(state.done, course.epoch_steps))) as batches:
                    for batch in batches:
                        gauges = self.trainer.step(batch, state.done)
                        state.done += 1
                        if reading := self.monitor.add(gauges, state.done, self.trainer.lr, self.feed.waited_s):
                            self._log(reading)
                        self.observer.stepped(state.done, course.steps, state.history[-1] if state.history else None)
                        self._keep(stopping := anyone(bool(signals)))
                        if stopping:
                            anyone(stopping)  # the first process needs the others until its checkpoint is written
                            raise StoppedError("Training was stopped. The same call goes on from its checkpoint.")

    def _keep(self, stopping: bool) -> None:
        """Write what is due. A snapshot goes before the checkpoint, so that a resumed run never lacks one."""
        course, state = self.trainer.course, self.state
        epoch, within = divmod(state.done, course.epoch_steps)
        snapshot = not within and epoch in course.training.snapshots
        if ranks.rank() or not (snapshot or stopping or time.monotonic() - self.saved >= self.checkpoint_s):
            return
        if not self.trainer.is_finite():
            raise self._diverged()
        if snapshot:
            self.snapshot(epoch)
        trainer = self.trainer.state_dict() if state.done < course.steps else None
        self.folder.save(Checkpoint(state.done, state.history, state.damaged, trainer))
        self.saved = time.monotonic()

    def _log(self, reading: Reading) -> None:
        if not math.isfinite(reading["loss"]):
            raise self._diverged()
        met = (f"{name}: {why}" for damaged in ranks.everyone(self.feed.damaged) for name, why in damaged.items())
        self.state.damaged = sorted({*self.state.damaged, *met})
        if self.board:
            self.board.add(reading)
        course = self.trainer.course
        why = collapse(self.state.history, course.training.epochs, self.trainer.method.chance(course))
        if why and not self.alarmed:
            self.observer.alarm(f"COLLAPSE at epoch {reading['epoch']:.3g}: {why}. Try a lower --lr.")
        self.alarmed = bool(why)

    def _diverged(self) -> StoppedError:
        return StoppedError(
            f"Training diverged by step {self.state.done:,}: the loss or the weights are not finite. "
            "Earlier snapshots are kept. Try a lower --lr, in another --out."
        )


@contextmanager
def _held_signals() -> Iterator[list[int]]:
    """Ctrl-C or a scheduler's SIGTERM waits for the step and its checkpoint, and then does what it would have done."""
    held: list[int] = []
    since: list[float] = []

    def hold(number: int, _: object) -> None:
        held.append(number)
        since.append(time.monotonic())
        if since[-1] - since[0] > 1:  # a second Ctrl-C, and not a wrapper's echo of the first
            release()

    def release() -> None:
        while earlier:
            signal.signal(*earlier.popitem())
        if held:
            number, held[:] = held[0], []
            signal.raise_signal(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {n: signal.signal(n, hold) for n in numbers if signal.getsignal(n) not in (None, signal.SIG_IGN)}
    try:
        yield held
    finally:
        release()
