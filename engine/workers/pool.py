"""Share tasks among workers, in order, and hand them on again when a worker is lost."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import as_completed
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Generic, TypeVar

from slidewise.engine.core.threads import in_background
from slidewise.engine.workers.process import OnProgress
from slidewise.engine.workers.worker import WorkerLostError

MAX_TASKS_AT_ONCE = 16  # for one worker

T = TypeVar("T")  # a task
R = TypeVar("R")  # its result
W = TypeVar("W")  # a worker


@dataclass(frozen=True)
class Event(Generic[T, R]):
    """A worker has started (no task), has come further with a task, has ended it (`outcome`), or is `lost`."""

    task: T | None = None
    progress: tuple[int, int] = (0, 0)  # how much of the task is done, and its total
    outcome: R | None = None
    lost: str | None = None


def dispatch(
    tasks: Iterable[T],
    count: int,
    workers: Mapping[W, int],
    prepare: Callable[[W], None],
    run: Callable[[W, T, OnProgress], R],
) -> Generator[Event[T, R], None, None]:
    """Do the tasks. Events arrive on the calling thread, which is therefore the only one that writes records or draws.

    Args:
        tasks: In the order in which they are to be started. They may be slow to come, as while slides are fetched.
        count: How many there are.
        workers: Each worker, and how many tasks it takes at once.
        prepare: Waits until a worker is ready. Each of the worker's threads calls it.
        run: Does one task. If it raises `WorkerLostError`, the task goes to another worker; any other error, or the
            loss of the last worker, ends the run.
    """
    waiting: deque[T] = deque()
    changed = threading.Condition()
    over = threading.Event()
    events: SimpleQueue[Event[T, R] | tuple[W | None, BaseException]] = SimpleQueue()

    def report(task: T, done: int, total: int) -> None:
        events.put(Event(task, (done, total)))

    def take_in() -> None:
        try:
            for task in tasks:
                with changed:
                    waiting.append(task)
                    changed.notify()
        except BaseException as error:
            events.put((None, error))

    def serve(worker: W) -> None:
        task = None
        try:
            prepare(worker)
            events.put(Event())
            while True:
                with changed:
                    changed.wait_for(lambda: waiting or over.is_set())
                    if over.is_set():
                        return
                    task = waiting.popleft()
                outcome = run(worker, task, partial(report, task))
                events.put(Event(task, outcome=outcome))
        except BaseException as error:
            if task is not None and isinstance(error, WorkerLostError):
                with changed:
                    waiting.appendleft(task)
                    changed.notify()
            events.put((worker, error))

    # Round by round, so that the first and largest tasks go to different workers.
    turns = [worker for turn in range(MAX_TASKS_AT_ONCE) for worker, at_once in workers.items() if turn < at_once]
    unfinished = count
    alive = set(workers)
    try:
        threading.Thread(target=take_in, daemon=True).start()
        for worker in turns[: max(count, len(workers))]:
            threading.Thread(target=serve, args=[worker], daemon=True).start()
        while unfinished:
            event = events.get()
            if isinstance(event, Event):
                if event.outcome is not None:
                    unfinished -= 1
                yield event
                continue
            failed, error = event
            if not isinstance(error, WorkerLostError) or alive == {failed}:
                raise error
            if failed in alive:
                alive.remove(failed)
                yield Event(lost=f"{error} The other workers take over its slides.")
    finally:
        over.set()
        with changed:
            changed.notify_all()


def first_answer(questions: Iterable[Callable[[], R]]) -> R:
    """Ask several workers at once, and return the first answer from one that is not lost."""
    for answer in as_completed([in_background(question) for question in questions]):
        if not isinstance(answer.exception(), WorkerLostError):
            break
    return answer.result()
