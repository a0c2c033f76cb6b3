"""One job's sole right to write in a folder. It needs no file locks, which shared file systems often lack.

A job makes a claim file of its own, and then looks for others. Of two jobs that start at once, at least one therefore
sees the other, and steps back. A claim is touched every few seconds, so that a dead job's can be told from any machine.
"""

import os
import random
import re
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

from slidewise.engine.core.atomic import has_ended, is_local, writer_name
from slidewise.engine.core.errors import SlidewiseError, StoppedError, writing

PREFIX = "UNFINISHED."  # not hidden, so that a killed job's folder does not look finished
CLAIM_NAME = re.compile(r"UNFINISHED\.[0-9a-f]{8}\.[\w-]+-\d{1,9}")
HEARTBEAT_S = 3.0
ABANDONED_S = 60.0  # without a heartbeat
ATTEMPTS = 8
BACK_OFF_S = 0.1


class Claim:
    """Takes the existing folder `folder`, or raises because a living job has it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path = folder / f"{PREFIX}{secrets.token_hex(4)}.{writer_name()}"
        self._released = threading.Event()
        try:
            with writing(folder):
                self._take()
        except BaseException:
            self.release()
            raise
        threading.Thread(target=self._beat, daemon=True).start()

    def check(self) -> None:
        """Stop if another job has taken the folder, as it may while this one is suspended."""
        if not self.path.exists():
            raise StoppedError(f"This job no longer holds {self.folder}: another took it, or {self.path} was deleted.")

    def release(self) -> None:
        self._released.set()
        with suppress(OSError):
            self.path.unlink()

    def _take(self) -> None:
        for _ in range(ATTEMPTS):
            self.path.touch()
            others = [path for path in claims_in(self.folder) if path != self.path]
            living = [path for path in others if self._is_alive(path)]
            if not living:
                for path in others:
                    path.unlink(missing_ok=True)
                return
            self.path.unlink(missing_ok=True)
            time.sleep(random.SystemRandom().uniform(0, BACK_OFF_S))  # both may have stepped back
            if not is_local(_writer(living[0])) and living[0].exists():
                break  # each further attempt would wait for its next heartbeat
        raise SlidewiseError(
            f"Another Slidewise job ({_writer(living[0])}) is writing to {self.folder}. "
            "Wait for it to end, or choose another --out."
        )

    def _is_alive(self, other: Path) -> bool:
        """Another machine's claim is watched until it is touched or grows old, so that a requeued job can start."""
        if has_ended(_writer(other)):
            return False
        try:
            first_touched = other.stat().st_mtime
            while other.stat().st_mtime == first_touched:
                self.path.touch()
                if self.path.stat().st_mtime - first_touched > ABANDONED_S:  # both dates are the file system's
                    return False
                if is_local(_writer(other)):
                    break
                time.sleep(BACK_OFF_S)
        except FileNotFoundError:
            return False
        return True

    def _beat(self) -> None:
        while not self._released.wait(HEARTBEAT_S):
            with suppress(OSError):
                os.utime(self.path)


def claims_in(folder: Path) -> list[Path]:
    """The claim files of living and dead jobs."""
    return [path for path in folder.glob(f"{PREFIX}*") if CLAIM_NAME.fullmatch(path.name)]


def _writer(claim: Path) -> str:
    return claim.name.rpartition(".")[2]
