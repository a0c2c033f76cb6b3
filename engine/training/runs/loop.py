"""The training loop, which every method shares."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import asdict, dataclass, replace

from slidewise.engine.core.checkpoint import deferred_signals
from slidewise.engine.core.errors import StoppedError
from slidewise.engine.core.progress import Notice, Observer
from slidewise.engine.training import ranks
from slidewise.engine.training.data.feed import Feed, ViewBatch
from slidewise.engine.training.runs.folder import TENSORBOARD, TrainingFolder, TrainingState
from slidewise.engine.training.runs.monitor import Monitor, collapse, partial_collapse
from slidewise.engine.training.runs.report import LogEntry
from slidewise.engine.training.runs.tensorboard_log import open_tensorboard_log
from slidewise.engine.training.runs.trainer import Trainer
from slidewise.engine.training.runs.watch import Watch, measurement_count

MAX_SHARE_OUT_OF_REACH = 0.1  # of the tiles: a long run outlives a lost slide, but not a lost disk


@dataclass
class TrainingLoop:
    """Takes the steps that `state` still lacks. Every process runs it, and only the first one writes."""

    trainer: Trainer
    feed: Feed
    folder: TrainingFolder
    state: TrainingState
    write_snapshot: Callable[[int], None]
    watch: Watch | None  # in the first process
    observer: Observer

    def run(self) -> None:
        schedule = self.trainer.schedule
        state = self.state
        self._prepare()
        vote = ranks.voting()  # hosts run ahead of their GPUs, so one signal finds them at different steps
        with deferred_signals() as signals, closing(self._batches()) as batches:
            while state.done < schedule.steps:
                try:
                    batch = next(batches)
                    why_stop = "Training was stopped." if signals else self._data_out_of_reach()
                except StoppedError as error:
                    why_stop = str(error)
                if vote(bool(why_stop)):
                    raise self._stop(why_stop, vote)
                metrics = self.trainer.step(batch, state.done)
                state.done += 1
                entry = self._monitor.add(metrics, state.done, self.trainer.lr, self.feed.waited_s)
                if entry:
                    self._log(entry)
                latest = self._measured | state.history[-1] if state.history else None
                self.observer.stepped(state.done, schedule.steps, latest)
                self._save_what_is_due()
            # torchrun ends all processes when one fails, so none leaves before the last snapshot is written.
            vote(False)

    def _prepare(self) -> None:
        state = self.state
        if state.trainer:
            self.trainer.load_state_dict(state.trainer)
            state.trainer = None
        elif ranks.is_first():
            self.write_snapshot(0)
        schedule = self.trainer.schedule
        self._monitor = Monitor(schedule, state.history, measurement_count(schedule, ranks.world()))
        before = self.watch.before if self.watch else {}
        latest = next((entry for entry in reversed(state.history) if "rank" in entry), before)
        self._measured = {key: latest[key] for key in before.keys() & latest.keys()}
        self._saved_step = state.done
        self._collapsed = False
        self._rank_has_fallen = False
        self._tensorboard = None
        if ranks.is_first():
            self._tensorboard = open_tensorboard_log(
                self.folder.root / TENSORBOARD, state.done + 1 if state.done else 0
            )
        if self._tensorboard and not state.done:
            self._tensorboard.add({"step": 0, **before})

    def _batches(self) -> Generator[ViewBatch, None, None]:
        schedule = self.trainer.schedule
        first_epoch, first_step = divmod(self.state.done, schedule.epoch_steps)
        for epoch in range(first_epoch, schedule.training.epochs):
            yield from self.feed.batches(epoch, first_step if epoch == first_epoch else 0)

    def _data_out_of_reach(self) -> str | None:
        """Why the run must not go on with substitutes, if so much of its data has gone."""
        share = self.feed.tiles_out_of_reach / len(self.feed.corpus)
        if share <= MAX_SHARE_OUT_OF_REACH:
            return None
        name, reason = next(reversed(self.feed.failed.items()))
        return (
            f"At least {share:.0%} of the tiles can no longer be read, and the limit is {MAX_SHARE_OUT_OF_REACH:.0%} "
            f"({name}: {reason}). Put the files back."
        )

    def _stop(self, why: str | None, vote: Callable[[bool], bool]) -> StoppedError:
        """Every process comes here at the same step, though only some may know why."""
        why = next(filter(None, ranks.gather_objects(why)))
        if ranks.is_first() and self.state.done > self._saved_step:
            self._save()
        vote(True)  # the first process needs the others until its checkpoint is written
        return StoppedError(f"{why} The same command goes on from step {self.state.done:,}.")

    def _save_what_is_due(self) -> None:
        schedule = self.trainer.schedule
        epoch, step_in_epoch = divmod(self.state.done, schedule.epoch_steps)
        snapshot_is_due = step_in_epoch == 0 and epoch in schedule.training.snapshots
        if ranks.is_first() and (snapshot_is_due or self.folder.checkpoint.is_due):
            self._save(epoch if snapshot_is_due else None)

    def _save(self, snapshot_epoch: int | None = None) -> None:
        """A snapshot goes before the checkpoint, so that a resumed run never lacks one."""
        if not self.trainer.is_finite():
            raise self._diverged()
        self.folder.check_held()
        if snapshot_epoch is not None:
            self.write_snapshot(snapshot_epoch)
        finished = self.state.done == self.trainer.schedule.steps
        self.folder.save(replace(self.state, trainer=None if finished else self.trainer.state_dict()))
        self._saved_step = self.state.done

    def _log(self, entry: LogEntry) -> None:
        if not math.isfinite(entry["loss"]):
            raise self._diverged()
        self._record_unreadable()
        if self.watch:
            self._measure(self.watch, entry)
        if self._tensorboard:
            self._tensorboard.add(entry)
        schedule = self.trainer.schedule
        why = collapse(self.state.history, schedule.training.epochs, self.trainer.method.chance(schedule))
        if why and not self._collapsed:
            self.observer.warn(Notice("collapse", f"COLLAPSE at epoch {entry['epoch']:.3g}: {why}. Try a lower --lr."))
        self._collapsed = bool(why)

    def _measure(self, watch: Watch, entry: LogEntry) -> None:
        self._measured |= self._monitor.measure_if_due(entry, watch.measure)
        why = partial_collapse(self.state.history)
        if why and not self._rank_has_fallen:
            text = f"Partial collapse at epoch {entry['epoch']:.3g}: {why}. Unless it recovers, try a lower --lr."
            self.observer.warn(Notice("partial-collapse", text))
        self._rank_has_fallen = bool(why)
        if self.state.done == self.trainer.schedule.steps:
            self.state.verdict = asdict(watch.verdict(entry))

    def _record_unreadable(self) -> None:
        """Collect what any process has failed to read."""
        state = self.state
        for damaged, failed in ranks.gather_objects((self.feed.damaged, self.feed.failed)):
            state.damaged = sorted({*state.damaged, *(f"{name}: {reason}" for name, reason in damaged.items())})
            for name, reason in failed.items():
                if name not in state.failed:
                    state.failed[name] = reason
                    self.observer.warn(Notice("slide-failed", f"{name} is left out from now on: {reason}."))

    def _diverged(self) -> StoppedError:
        return StoppedError(
            f"Training diverged by step {self.state.done:,}: the loss or the weights are not finite. "
            "Earlier snapshots are kept. Try a lower --lr, in another --out."
        )
