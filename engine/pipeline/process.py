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

from slidewise.engine.pipeline.task import OnProgress

ENVIRONMENT = {
    # Every stream has one core. Freed activations are kept for the next batch, not faulted in again.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


class ProcessDiedError(Exception):
    """The process crashed, hung or was stopped before it answered."""


class Process:
    """A fresh interpreter, not a fork or a re-import of the caller's script, so it is safe in notebooks too."""

    def __init__(self, timeout_s: float, environment: dict[str, str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "slidewise.engine.pipeline.server", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **ENVIRONMENT, **environment},
            )
        self._connection, self._timeout_s = Connection(ours.detach()), timeout_s
        self._calls: dict[int, tuple[Future, OnProgress | None]] = {}
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self.death: str | None = None
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def submit(self, method: str, *arguments: object, on_progress: OnProgress | None = None) -> Future:
        """A call with `on_progress` is watched: the process is killed if all such calls fall silent."""
        future: Future[Any] = Future()
        with self._lock:
            if self.death:
                raise ProcessDiedError(self.death)
            number = next(self._numbers)
            self._calls[number] = (future, on_progress)
            with suppress(OSError):  # the listener reports why
                self._connection.send((number, method, arguments))
        return future

    def kill(self) -> None:
        self._process.kill()
        self._listener.join()

    def _listen(self) -> None:
        silent_s, hung = 0, False
        with suppress(EOFError, OSError):
            while not hung:
                if self._connection.poll(1):  # counted in polls, so that a suspended job is not taken for a hung one
                    silent_s = 0
                    self._deliver(*self._connection.recv())
                elif self._process.poll() is not None:
                    break
                else:
                    silent_s = silent_s + 1 if any(watch for _, watch in list(self._calls.values())) else 0
                    hung = silent_s > self._timeout_s
        self._process.kill()
        code = self._process.wait()
        with self._lock:
            self.death = f"hung, with no progress for {self._timeout_s:g} s" if hung else describe_exit(code)
            self._connection.close()
        for future, _ in self._calls.values():
            future.set_exception(ProcessDiedError(self.death))

    def _deliver(self, number: int, kind: str, value: tuple) -> None:
        future, on_progress = self._calls[number]
        if kind != "progress":
            del self._calls[number]
            (future.set_result if kind == "result" else future.set_exception)(*value)
        elif on_progress:
            on_progress(*value)


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, most likely for want of memory"
    return f"crashed ({signal.Signals(-code).name if code < 0 else f'exit status {code}'})"
