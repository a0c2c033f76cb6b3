"""Tell a hung call from a slow one, and from one that only waits for its turn."""

import time
from dataclasses import dataclass

TICK_S = 0.5
MAX_OVERTAKEN = 32  # twice as many slides as a worker ever holds


@dataclass
class Watch:
    silent_s: float = 0
    overtaken: int = 0  # later calls that have had their turn and ended during this silence
    had_turn: bool = False


class Watchdog:
    """A silent call has hung if all the others are silent too, or if later ones keep passing it."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s, self._silent_s, self._last = timeout_s, 0.0, time.monotonic()
        self._watches: dict[int, Watch] = {}

    def began(self, number: int) -> None:
        self._watches[number] = Watch()

    def advanced(self, number: int, tiles: int) -> None:
        self._silent_s, self._watches[number] = 0, Watch(had_turn=tiles > 0)

    def ended(self, number: int) -> None:
        self._silent_s = 0
        if self._watches.pop(number, Watch()).had_turn:
            for other, watch in self._watches.copy().items():
                watch.overtaken += other < number

    def finds_hang(self) -> bool:
        """Ask at least every `TICK_S`. A longer gap means that the job was suspended, and does not count."""
        now = time.monotonic()
        passed_s, self._last = min(now - self._last, 2 * TICK_S), now
        self._silent_s += passed_s
        watches = self._watches.copy().values()
        for watch in watches:
            watch.silent_s += passed_s
        return any(
            watch.silent_s > self.timeout_s and (self._silent_s > self.timeout_s or watch.overtaken >= MAX_OVERTAKEN)
            for watch in watches
        )
