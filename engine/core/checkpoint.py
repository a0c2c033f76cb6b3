"""The checkpoint of every training loop: self-supervised training, fine-tuning and MIL."""

import math
import signal
import threading
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from slidewise.engine.core.atomic import atomic_file, remove, remove_abandoned
from slidewise.engine.core.errors import SlidewiseError, check_format, reading

FORMAT_VERSION = 1
ECHO_S = 1  # a wrapper such as torchrun repeats a Ctrl-C within this time


class Checkpoint:
    """One file with all that a training loop needs to go on. It is replaced whole or not at all.

    The state is a dictionary of tensors and plain values, nested as `state_dict()` nests them. Reading it runs no code.

    Args:
        path: The file.
        every_s: How many seconds may pass after a save before `is_due` is true.
        advice: What the error about a damaged file tells the user to do.
    """

    def __init__(
        self, path: Path, every_s: float = math.inf, advice: str = "Delete it to train from the start."
    ) -> None:
        self.path = path
        self._every_s = every_s
        self._advice = advice
        self._saved_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        """Whether it is time to save again."""
        return time.monotonic() - self._saved_at >= self._every_s

    def load(self) -> dict[str, Any] | None:
        """The saved state, with its tensors on the CPU, or None if nothing has been saved."""
        with reading(self.path):
            if not self.path.exists():
                return None
        try:
            with zipfile.ZipFile(self.path) as archive:
                if archive.testzip():  # torch writes checksums and never reads them
                    raise zipfile.BadZipFile("a checksum is wrong")
            state = dict(torch.load(self.path, map_location="cpu", weights_only=True))
        except Exception as error:  # a damaged archive can raise nearly anything
            raise SlidewiseError(f"{self.path} is damaged or cannot be read. {self._advice}") from error
        check_format(self.path, state.pop("format_version", 1), FORMAT_VERSION)
        return state

    def save(self, state: Mapping[str, Any]) -> None:
        """Replace the file with `state`, and remove what a killed job left of an earlier attempt."""
        remove_abandoned(self.path)
        with atomic_file(self.path) as file:
            try:
                torch.save({"format_version": FORMAT_VERSION, **state}, file)
            except RuntimeError as error:  # torch's writer hides the system's error behind one of its own
                raise error.__context__ or error from None
        self._saved_at = time.monotonic()

    def remove(self) -> None:
        """Delete the file, once the run's results are safely written."""
        remove_abandoned(self.path)
        remove(self.path)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Hold back Ctrl-C and a scheduler's SIGTERM, so that a loop can finish its step and save its checkpoint.

    The list that this gives is empty until a signal arrives. When the block ends, the signal does what it would have
    done. A second Ctrl-C acts at once.
    """
    held: list[int] = []
    first_at = math.inf

    def hold(number: int, _: object) -> None:
        nonlocal first_at
        held.append(number)
        first_at = min(first_at, time.monotonic())
        if time.monotonic() - first_at > ECHO_S:
            release()

    def release() -> None:
        while handlers:
            signal.signal(*handlers.popitem())
        if held:
            number = held[0]
            held.clear()
            signal.raise_signal(number)

    handlers: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                handlers[number] = signal.signal(number, hold)
    try:
        yield held
    finally:
        release()
