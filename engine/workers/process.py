"""One child process, which runs functions for many threads at once, and is killed if one of them hangs."""

import itertools
import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, BinaryIO, Protocol, Self, TypeVar

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.workers import child

ENVIRONMENT = {
    # Every stream has one core. Freed activations are kept for the next batch, not faulted in again.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}
EXIT_WAIT_S = 5
TICK_S = 0.5
MAX_OVERTAKEN = 32  # twice as many slides as a worker ever holds

T = TypeVar("T")
OnProgress = Callable[[int, int], None]  # how much of one call's work is done, and its total


class ProcessDiedError(Exception):
    """The process crashed, hung or was stopped before it answered."""


class Process(Protocol):
    """A child process on this machine (`ChildProcess`) or on a cluster (`cluster.RayProcess`)."""

    death: str | None  # how it died, such as "crashed (SIGSEGV)"

    def call(
        self, function: Callable[..., T], *arguments: object, on_progress: OnProgress | None = None, timed: bool = True
    ) -> T: ...

    def successor(self) -> Self: ...
    def kill(self) -> None: ...


class ChildProcess:
    """A fresh interpreter, not a fork or a re-import of the caller's script, so it is safe in notebooks too."""

    def __init__(self, timeout_s: float, environment: dict[str, str] | None = None) -> None:
        self.environment = environment or {}
        self.death: str | None = None
        self._watchdog = Watchdog(timeout_s)
        self._calls: dict[int, tuple[Future, OnProgress | None]] = {}
        self._numbers = itertools.count()
        self._free_slots = list(range(child.SLOTS))
        self._lock = threading.Lock()
        self._spawned = Future[None]()
        self._ended = threading.Event()
        threading.Thread(target=self._supervise, daemon=True).start()
        self._spawned.result()

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(
        self, function: Callable[..., T], *arguments: object, on_progress: OnProgress | None = None, timed: bool = True
    ) -> T:
        """Run `function(*arguments)` in the child, and wait for its result or its `SlidewiseError`.

        Args:
            function: A function at the top level of a module. It, its arguments and its result are pickled.
            on_progress: If given, the function gets a keyword `on_progress`, whose calls arrive here.
            timed: Whether the child is killed when this call makes no progress for the timeout.

        Raises:
            ProcessDiedError: The child crashed, hung or was killed.
        """
        future: Future[Any] = Future()
        with self._lock:
            if self.death:
                raise ProcessDiedError(self.death)
            number = next(self._numbers)
            slot = self._free_slots.pop() if self._free_slots else None
            request = ForkingPickler.dumps((number, function, arguments, on_progress is not None, slot))
            self._calls[number] = (future, on_progress)
            if timed:
                self._watchdog.began(number, had_turn=on_progress is None)
            with suppress(OSError):  # the listener reports why
                self._connection.send_bytes(request)
        try:
            result = future.result()
            return result if slot is None else child.unpack(result, self._memory)
        finally:
            if slot is not None and future.done():  # after Ctrl-C, the child may still write there
                self._free_slots.append(slot)

    def successor(self) -> Self:
        """A new process like this one."""
        return type(self)(self._watchdog.timeout_s, self.environment)

    def kill(self) -> None:
        """End the child, and wait until it has gone."""
        self._process.kill()
        self._ended.wait()

    def _supervise(self) -> None:
        """The process's whole life, on one thread, since Linux ends it with the thread that started it."""
        try:
            self._spawn()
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

    def _spawn(self) -> None:
        # Terminals and schedulers signal every process. This one inherits the mask, and leaves stopping to us.
        signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        ours, theirs = socket.socketpair()
        with ours, theirs, nameless_file() as memory:
            try:
                memory.truncate(child.SLOTS * child.SLOT_BYTES)
            except OSError:  # `ulimit -f` forbids a file of this size, so all results go through the socket
                memory.truncate(1)
                self._free_slots.clear()
            self._memory = mmap.mmap(memory.fileno(), 0)
            descriptors = [theirs.fileno(), memory.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", child.__name__, *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                env={**os.environ, **ENVIRONMENT, **self.environment},
            )
            self._connection = Connection(ours.detach())

    def _listen(self) -> str:
        """Deliver answers for as long as they come, then say why they stopped."""
        with suppress(EOFError, OSError):
            while True:
                if self._connection.poll(TICK_S):
                    number, kind, value = self._connection.recv()
                    if kind == "fault":
                        return f"crashed ({value})"
                    self._deliver(number, kind, value)
                elif self._process.poll() is not None:
                    break
                if self._watchdog.finds_hang():
                    return f"hung, with no progress for {self._watchdog.timeout_s:g} s"
        with suppress(subprocess.TimeoutExpired):
            return describe_exit(self._process.wait(EXIT_WAIT_S))
        return "stopped answering"

    def _deliver(self, number: int, kind: str, value: Any) -> None:
        future, on_progress = self._calls[number]
        if kind == "progress":
            assert on_progress is not None
            self._watchdog.advanced(number, value[0])
            on_progress(*value)
            return
        self._watchdog.ended(number)
        del self._calls[number]
        if kind == "result":
            future.set_result(value)
        else:
            future.set_exception(value)


def nameless_file() -> BinaryIO:
    """A file to share memory through. On Linux it is not in /dev/shm, of which containers have very little."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("slidewise"), "r+b")
    return tempfile.TemporaryFile()


def describe_exit(code: int) -> str:
    """How a process with this return code died."""
    if code == -signal.SIGKILL:
        return "was killed, most likely for want of memory"
    if -code in set(signal.Signals):
        return f"crashed ({signal.Signals(-code).name})"
    return f"crashed (exit status {code})"


@dataclass
class Watch:
    """What the watchdog knows of one call."""

    had_turn: bool  # False while it may only be waiting for the device
    silent_s: float = 0
    overtaken: int = 0  # later calls that have had their turn and ended during this silence


class Watchdog:
    """Tells a hung call from a slow one, and from one that only waits for its turn.

    A silent call has hung if all the others are silent too, or if later ones keep passing it.
    """

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._silent_s = 0.0
        self._last_asked = time.monotonic()
        self._watches: dict[int, Watch] = {}

    def began(self, number: int, had_turn: bool = False) -> None:
        self._watches[number] = Watch(had_turn)

    def advanced(self, number: int, done: int) -> None:
        self._silent_s = 0
        self._watches[number] = Watch(had_turn=done > 0)

    def ended(self, number: int) -> None:
        self._silent_s = 0
        ended = self._watches.pop(number, None)
        if ended and ended.had_turn:
            for other, watch in self._watches.copy().items():
                if other < number:
                    watch.overtaken += 1

    def finds_hang(self) -> bool:
        """Ask at least every `TICK_S`. A longer gap means that the job was suspended, and does not count."""
        now = time.monotonic()
        passed_s = min(now - self._last_asked, 2 * TICK_S)
        self._last_asked = now
        self._silent_s += passed_s
        watches = self._watches.copy().values()
        for watch in watches:
            watch.silent_s += passed_s
        all_silent = self._silent_s > self.timeout_s
        return any(
            watch.silent_s > self.timeout_s and (all_silent or watch.overtaken >= MAX_OVERTAKEN) for watch in watches
        )
