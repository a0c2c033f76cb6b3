"""A cache in memory, of bounded size, that threads can share."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from threading import Lock
from typing import Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """Forgets the least recently used values once their weights pass `limit`, though never the newest."""

    def __init__(self, limit: float, weigh: Callable[[T], float] = lambda _: 1) -> None:
        self._limit = limit
        self._weigh = weigh
        self._weight = 0.0
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._making: dict[Hashable, Future[T]] = {}
        self._lock = Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Threads that ask for one key at once share one call of `make`. Its errors are not remembered."""
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
            theirs = self._making.get(key)
            if theirs is None:
                ours = self._making[key] = Future()
        if theirs is not None:
            return theirs.result()
        try:
            value = make()
            self._keep(key, value)
            ours.set_result(value)
        except BaseException as error:
            ours.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._making[key]
        return value

    def _keep(self, key: Hashable, value: T) -> None:
        with self._lock:
            self._values[key] = value
            self._weight += self._weigh(value)
            while self._weight > self._limit and len(self._values) > 1:
                _, oldest = self._values.popitem(last=False)
                self._weight -= self._weigh(oldest)
