"""One worker process, and calls into it from many threads."""

import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.pipeline.task import OnProgress
from slidewise.engine.workers.watchdog import TICK_S, Watchdog

ENVIRONMENT = {
    # Every stream has one core. Freed activations are kept for the next batch, not faulted in again.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
EXIT_WAIT_S = 5


class ProcessDiedError(Exception):
    """The process crashed, hung or was stopped before it answered."""


class Process:
    """A fresh interpreter, not a fork or a re-import of the caller's script, so it is safe in notebooks too."""

    def __init__(self, timeout_s: float, environment: dict[str, str]) -> None:
        self._calls: dict[int, tuple[Future, OnProgress | None]] = {}
        self._numbers, self._lock, self._watchdog = itertools.count(), threading.Lock(), Watchdog(timeout_s)
        self.death: str | None = None
        self._spawned, self._ended = Future[None](), threading.Event()
        threading.Thread(target=self._supervise, args=[environment], daemon=True).start()
        self._spawned.result()

    def submit(self, method: str, *arguments: object, on_progress: OnProgress | None = None) -> Future:
        """A call with `on_progress` is watched: the process is killed if that call hangs."""
        future: Future[Any] = Future()
        with self._lock:
            if self.death:
                future.set_exception(ProcessDiedError(self.death))
                return future
            number = next(self._numbers)
            self._calls[number] = (future, on_progress)
            if on_progress:
                self._watchdog.began(number)
            with suppress(OSError):  # the listener reports why
                self._connection.send((number, method, arguments))
        return future

    def kill(self) -> None:
        self._process.kill()
        self._ended.wait()

    def _supervise(self, environment: dict[str, str]) -> None:
        """The process's whole life, on one thread, since Linux ends it with the thread that started it."""
        try:
            self._spawn(environment)
        except OSError as error:
            self._spawned.set_exception(SlidewiseError(f"Cannot start a worker process: {cause(error)}."))
            return
        self._spawned.set_result(None)
        death = "sent an answer that could not be read"
        try:
            death = self._listen()
        finally:
            self._process.kill()  # which also frees a thread that holds the lock while it sends
            self._process.wait()
            with self._lock:
                self.death = death
                self._connection.close()
            for future, _ in self._calls.values():
                future.set_exception(ProcessDiedError(death))
            self._ended.set()

    def _spawn(self, environment: dict[str, str]) -> None:
        # Terminals and schedulers signal every process. This one inherits the mask, and leaves stopping to us.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "slidewise.engine.workers.server", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **ENVIRONMENT, **environment},
            )
            self._connection = Connection(ours.detach())

    def _listen(self) -> str:
        """Deliver answers for as long as they come, then say why they stopped."""
        with suppress(EOFError, OSError):
            while True:
                if self._connection.poll(TICK_S):
                    number, kind, value = self._connection.recv()
                    if kind == "fault":
                        return f"crashed ({value[0]})"
                    self._deliver(number, kind, value)
                elif self._process.poll() is not None:
                    break
                if self._watchdog.finds_hang():
                    return f"hung, with no progress for {self._watchdog.timeout_s:g} s"
        with suppress(subprocess.TimeoutExpired):
            return describe_exit(self._process.wait(EXIT_WAIT_S))
        return "stopped answering"

    def _deliver(self, number: int, kind: str, value: tuple) -> None:
        future, on_progress = self._calls[number]
        if kind != "progress":
            self._watchdog.ended(number)
            del self._calls[number]
            (future.set_result if kind == "result" else future.set_exception)(*value)
        elif on_progress:
            self._watchdog.advanced(number, value[0])
            on_progress(*value)


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, most likely for want of memory"
    return f"crashed ({signal.Signals(-code).name if -code in set(signal.Signals) else f'exit status {code}'})"
