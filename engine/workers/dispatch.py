"""Hand tasks to workers, largest first, and hand them on again when a worker is lost."""

import threading
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.pipeline.task import Loaded, Outcome, Task
from slidewise.engine.workers.worker import Worker, WorkerLostError

MAX_SLIDES_AT_ONCE = 16


@dataclass(frozen=True)
class Event:
    """A worker has started (no task), has come further with a task, has ended it (`outcome`), or is `lost`."""

    task: Task | None = None
    tiles: tuple[int, int] = (0, 0)
    outcome: Outcome | None = None
    lost: str | None = None


def slides_at_once(threads: int) -> int:
    """One being encoded, one being written, and enough being opened to keep the cores busy on small slides."""
    return min(MAX_SLIDES_AT_ONCE, 2 + threads)


def dispatch(tasks: Sequence[Task], workers: Sequence[Worker], expected: Loaded) -> Generator[Event, None, None]:
    """Events arrive on the calling thread, which is therefore the only one that writes records or draws."""
    waiting, changed, over = deque(tasks), threading.Condition(), threading.Event()
    events: SimpleQueue[Event | tuple[Worker, BaseException]] = SimpleQueue()

    def serve(worker: Worker) -> None:
        task = None
        try:
            if worker.load().encoders != expected.encoders:
                raise SlidewiseError("The workers have loaded different weights for the same encoder.")
            worker.start(tasks[0].request.settings.precision)
            events.put(Event())
            while True:
                with changed:
                    changed.wait_for(lambda: waiting or over.is_set())
                    if over.is_set():
                        return
                    task = waiting.popleft()
                outcome = worker.embed(task, partial(report, task))
                events.put(Event(task, outcome=outcome))
        except BaseException as error:
            if task is not None and isinstance(error, WorkerLostError):
                with changed:
                    waiting.appendleft(task)
                    changed.notify()
            events.put((worker, error))

    def report(task: Task, done: int, total: int) -> None:
        events.put(Event(task, (done, total)))

    # Round by round, so that the first and largest slides go to different workers.
    lanes = [w for lane in range(MAX_SLIDES_AT_ONCE) for w in workers if lane < slides_at_once(w.threads)]
    left, alive = len(tasks), set(workers)
    try:
        for worker in lanes[: max(len(tasks), len(workers))]:
            threading.Thread(target=serve, args=[worker], daemon=True).start()
        while left:
            if isinstance(event := events.get(), Event):
                left -= event.outcome is not None
                yield event
                continue
            worker, error = event
            if not isinstance(error, WorkerLostError) or alive == {worker}:
                raise error
            if worker in alive:
                alive.remove(worker)
                yield Event(lost=f"{error} The other workers take over its slides.")
    finally:
        over.set()
        with changed:
            changed.notify_all()
