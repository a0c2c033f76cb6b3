"""Change a library's process-wide setting only while a file is being read, and put it back afterwards."""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager


class SharedChange:
    """A `with` block that threads may overlap in: the first to enter makes the change, and the last to leave undoes it.

    Args:
        change: Returns a context manager that makes the change and undoes it.
    """

    def __init__(self, change: Callable[[], AbstractContextManager]) -> None:
        self._change = change
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@SharedChange
@contextmanager
def no_pillow_limit() -> Iterator[None]:
    """Pillow's limit on an image's size is lower than ours, which is checked before anything is decoded."""
    from PIL import Image

    limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = None
    try:
        yield
    finally:
        if Image.MAX_IMAGE_PIXELS is None:  # otherwise the caller has chosen another meanwhile
            Image.MAX_IMAGE_PIXELS = limit


@SharedChange
@contextmanager
def quiet_parsers() -> Iterator[None]:
    """Damage that tifffile logs is reported as an error here. pydicom warns of odd values, patients' names included."""

    def drop(_: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(drop)
    warnings.filterwarnings("ignore", module=r"pydicom(\.|$)")
    # `catch_warnings` would also undo what other threads do to the filters meanwhile.
    ours = warnings.filters[0]
    try:
        yield
    finally:
        logger.removeFilter(drop)
        if ours in warnings.filters:
            warnings.filters.remove(ours)  # type: ignore[attr-defined]
