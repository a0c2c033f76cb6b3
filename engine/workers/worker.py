"""A worker outlives its process: a call that crashes or hangs a native decoder fails alone."""

import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Self, TypeVar

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.threads import in_background
from slidewise.engine.workers.process import ChildProcess, OnProgress, Process, ProcessDiedError

TIMEOUT_S = 300.0

T = TypeVar("T")


class WorkerLostError(SlidewiseError):
    """The worker has gone for good, through no fault of the slide; another may do its work."""


class CrashError(SlideError):
    """A slide crashed or hung the process, also when nothing else ran there."""


class Worker:
    """Runs functions in a child process, for any number of threads at once. Use it in a `with` block.

        with Worker() as worker:
            pixels = worker.call(read_patch, path)

    Args:
        timeout_s: How long a call may go without progress before it counts as hung.
        process: The process to begin with. By default, the first call starts one on this machine.
    """

    def __init__(self, timeout_s: float = TIMEOUT_S, process: Process | None = None) -> None:
        self.timeout_s = timeout_s
        self.process = process
        self._closed = False
        self._killers: dict[Hashable, str] = {}  # by subject, how the process died
        self._calling = ReadWriteLock()
        self._starting = threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def call(
        self,
        function: Callable[..., T],
        *arguments: object,
        on_progress: OnProgress | None = None,
        subject: Hashable = None,
    ) -> T:
        """Run `function(*arguments)` in the child, and return its result or raise its `SlidewiseError`.

        When the child dies, each call that was under way is tried again in a new one, with nothing beside it. So the
        function must be safe to run twice.

        Args:
            function: A function at the top level of a module, which the child imports. It, its arguments and its
                result are pickled. NumPy arrays in the result come back through shared memory.
            on_progress: For long work. The function then gets a keyword `on_progress(done, total)`, whose calls
                arrive here and restart the timeout.
            subject: What is being read, such as a slide. Once it has killed the child, its calls fail at once.

        Raises:
            CrashError: This call crashed or hung the child. It is a `SlideError`.
        """

        def attempt() -> T:
            if subject in self._killers:
                raise CrashError(f"the process that read it {self._killers[subject]}")
            return self._attempt(function, *arguments, on_progress=on_progress)

        def retry() -> T:
            try:
                return attempt()
            except ProcessDiedError as error:
                if subject is not None:
                    self._killers[subject] = str(error)
                raise

        return self.isolate(attempt, retry)

    def isolate(self, attempt: Callable[[], T], retry: Callable[[], T]) -> T:
        """Run `attempt` beside other threads' calls. If the process dies, run `retry` while they wait."""
        for alone, function in ((False, attempt), (True, retry)):
            with self._calling.hold(exclusive=alone):
                try:
                    return function()
                except ProcessDiedError as error:
                    self._check_open()
                    death = str(error)
        raise CrashError(f"the process that read it {death}")

    def preload(self, load: Callable[[], None]) -> Future[None]:
        """Start the process now, and let it run `load`, such as slow imports, while the caller goes on."""
        return in_background(partial(self.running().call, load, timed=False))

    def running(self) -> Process:
        """The process, which is started now if there is none or it has died."""
        with self._starting:
            self._check_open()
            if self.process is None:
                self.process = ChildProcess(self.timeout_s)
            elif self.process.death:
                self.process = self.process.successor()
            if self._closed:  # by another thread, which may have missed the new process
                self.process.kill()
            return self.process

    def close(self) -> None:
        """End the process. Calls that are under way raise `WorkerLostError`."""
        self._closed = True
        if self.process:
            self.process.kill()

    def _attempt(self, function: Callable[..., T], *arguments: object, on_progress: OnProgress | None = None) -> T:
        return self.running().call(function, *arguments, on_progress=on_progress)

    def _check_open(self) -> None:
        if self._closed:
            raise WorkerLostError("The worker was stopped.")


class ReadWriteLock:
    """Many threads may share it, or one may hold it alone. One that waits to be alone goes first."""

    def __init__(self) -> None:
        self._entrance = threading.Lock()
        self._changed = threading.Condition()
        self._sharers = 0

    @contextmanager
    def hold(self, exclusive: bool) -> Iterator[None]:
        with self._entrance, self._changed:
            if exclusive:
                self._changed.wait_for(lambda: not self._sharers)
                yield
                return
            self._sharers += 1
        try:
            yield
        finally:
            with self._changed:
                self._sharers -= 1
                self._changed.notify_all()
