"""Threads for work that waits on a network or a disk. Unlike an executor's, they do not keep Python from exiting."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def in_background(function: Callable[[], R]) -> Future[R]:
    """Start `function` on a thread of its own."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_parallel(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`function` of each item, on so many threads. After an error or Ctrl-C, no further item is started."""
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}

    def work() -> None:
        try:
            while True:
                try:
                    number, item = waiting.popleft()
                except IndexError:
                    return
                results[number] = function(item)
        finally:
            waiting.clear()

    helpers = [in_background(work) for _ in range(min(threads, len(items)) - 1)]
    work()
    for helper in helpers:
        helper.result()
    return [results[number] for number in range(len(items))]
