"""A lock that many threads may share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    """Lets many threads in together, or one alone; one that waits to be alone goes first."""

    def __init__(self) -> None:
        self._entrance, self._changed, self._inside = threading.Lock(), threading.Condition(), 0

    @contextmanager
    def enter(self, alone: bool) -> Iterator[None]:
        with self._entrance, self._changed:
            if alone:
                self._changed.wait_for(lambda: not self._inside)
                yield
                return
            self._inside += 1
        try:
            yield
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()
