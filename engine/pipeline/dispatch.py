"""Hand tasks to workers, largest first, and hand them on again when a worker is lost."""

import threading
from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from slidewise.engine.errors import SlidewiseError
from slidewise.engine.pipeline.task import Loaded, Outcome, Task
from slidewise.engine.pipeline.worker import Worker, WorkerLostError


@dataclass(frozen=True)
class Event:
    """A worker has started (no task), has come further with a task, or has ended it (`outcome`)."""

    task: Task | None = None
    tiles: tuple[int, int] = (0, 0)
    outcome: Outcome | None = None


def slides_at_once(threads: int) -> int:
    """One being encoded, one being written, and enough being opened to keep the cores busy on small slides."""
    return min(16, 2 + threads)


def first_loaded(workers: Sequence[Worker]) -> Loaded:
    """What the first worker to be ready has loaded. On a busy cluster the others may still wait for a place."""
    answers: SimpleQueue[Loaded | Exception] = SimpleQueue()

    def load(worker: Worker) -> None:
        try:
            answers.put(worker.load())
        except Exception as error:
            answers.put(error)

    for worker in workers:
        threading.Thread(target=load, args=[worker], daemon=True).start()
    for _ in workers:
        if not isinstance(answer := answers.get(), WorkerLostError):
            break
    if isinstance(answer, Exception):
        raise answer
    return answer


def dispatch(tasks: Sequence[Task], workers: Sequence[Worker], expected: Loaded) -> Generator[Event, None, None]:
    """Events arrive on the calling thread, which is therefore the only one that writes records or draws."""
    waiting, changed, over = deque(tasks), threading.Condition(), threading.Event()
    events: SimpleQueue[Event | BaseException] = SimpleQueue()

    def serve(worker: Worker) -> None:
        task = None
        try:
            if worker.load().encoders != expected.encoders:
                raise SlidewiseError("The workers have loaded different weights for the same encoder.")
            worker.start()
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
            events.put(error)

    def report(task: Task, done: int, total: int) -> None:
        events.put(Event(task, (done, total)))

    # Round by round, so that the first and largest slides go to different workers.
    most = max(slides_at_once(worker.threads) for worker in workers)
    lanes = [worker for lane in range(most) for worker in workers if lane < slides_at_once(worker.threads)]
    del lanes[max(len(tasks), len(workers)) :]
    for worker in lanes:
        threading.Thread(target=serve, args=[worker], daemon=True).start()

    left, alive = len(tasks), len(lanes)
    try:
        while left:
            event = events.get()
            if isinstance(event, BaseException):
                alive -= 1
                if not alive or not isinstance(event, WorkerLostError):
                    raise event
            else:
                left -= event.outcome is not None
                yield event
    finally:
        over.set()
        with changed:
            changed.notify_all()
