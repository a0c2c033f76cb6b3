"""Keep a bounded number of slides open, and open the others again quickly."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from slidewise.engine.core.errors import SlideError
from slidewise.engine.inputs.fingerprint import fingerprint
from slidewise.engine.inputs.source import Source
from slidewise.engine.slides.base import Level, unreadable
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.images import ArrayLevel
from slidewise.engine.slides.stored import CodedLevel, Extents

MAX_OPEN = 64
BYTES_A_SLIDE = 32 << 20  # a plain image is decoded whole, and counts as one more slide for each so many bytes


@dataclass(frozen=True)
class SlideLevel:
    """The level of a slide that is trained on."""

    source: Source
    fingerprint: str
    number: int
    icc: bool  # whether colours are converted through the slide's profile


Key = tuple[SlideLevel, int, int]  # with its size and date, so that a file that is written to is checked again


@dataclass
class OpenLevel:
    """An entry of the cache. It is filled, under its lock, by the first thread that needs it."""

    resources: ExitStack = field(default_factory=ExitStack)
    lock: threading.Lock = field(default_factory=threading.Lock)
    users: int = 0
    weight: int = 1
    level: Level | None = None
    profile: bytes | None = None  # where colours are to be converted
    gpu_decoder: Any = None


@dataclass(frozen=True)
class ParsedLevel:
    """A TIFF's level without its table of stored tiles, which is read back without parsing the file again."""

    level: CodedLevel
    profile: bytes | None

    @classmethod
    def of(cls, level: CodedLevel, profile: bytes | None) -> "ParsedLevel | None":
        """None where the table is not just what the file says, since a reader has mended it."""
        extents = level.extents
        nothing = np.zeros(0, np.uint64)
        bare = copy(level)
        bare.extents = Extents(extents.descriptor, nothing, nothing, extents.tables)
        with suppress(SlideError):
            again = extents.reread(extents.descriptor)
            if np.array_equal(again.offsets, extents.offsets) and np.array_equal(again.lengths, extents.lengths):
                return cls(bare, profile)
        return None

    def open(self, descriptor: int) -> Level:
        return replace(self.level, extents=self.level.extents.reread(descriptor))


class SlideCache:
    """Closes the least recently used slides that are idle. Safe to use from many threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: OrderedDict[Key, OpenLevel] = OrderedDict()
        self._parsed: dict[Key, ParsedLevel | None] = {}
        self._profiles: dict[bytes | None, bytes | None] = {}  # a scanner's slides share one, which can be large

    @contextmanager
    def borrow(self, slide: SlideLevel) -> Iterator[OpenLevel]:
        """The level stays open until the block ends. Raises SlideError if the file has gone or changed."""
        with failing_the_slide():
            status = slide.source.path.stat()
        key = (slide, status.st_size, status.st_mtime_ns)
        with self._lock:
            opened = self._open.get(key) or self._open.setdefault(key, OpenLevel())
            self._open.move_to_end(key)
            opened.users += 1
        try:
            with opened.lock:
                if opened.level is None:
                    self._load(key, opened)
            yield opened
        except SlideError:
            opened.weight = MAX_OPEN + 1  # closed as soon as it is idle: a fault of the disk may pass
            raise
        finally:
            with self._lock:
                opened.users -= 1
                self._trim(MAX_OPEN)

    def close(self) -> None:
        with self._lock:
            self._trim(0)

    def _trim(self, limit: int) -> None:
        excess = sum(opened.weight for opened in self._open.values()) - limit
        if excess <= 0:
            return
        for key, opened in sorted(self._open.items(), key=lambda item: item[1].weight <= MAX_OPEN):
            if excess > 0 and not opened.users:
                self._open.pop(key).resources.close()
                excess -= opened.weight

    def _load(self, key: Key, opened: OpenLevel) -> None:
        wanted = key[0]
        path = wanted.source.path
        parsed = self._parsed.get(key)
        if parsed:
            with failing_the_slide():
                file = opened.resources.enter_context(path.open("rb", buffering=0))
            opened.profile = parsed.profile
            opened.level = parsed.open(file.fileno())
            return
        if fingerprint(wanted.source) != wanted.fingerprint:
            raise SlideError("its file has changed since the run began")
        slide = opened.resources.enter_context(open_slide(*wanted.source.files))
        level = slide.levels[wanted.number]
        profile = slide.icc_profile if wanted.icc else None
        opened.profile = self._profiles.setdefault(profile, profile)
        opened.level = level
        if isinstance(level, ArrayLevel):
            opened.weight = min(1 + level.pixels.nbytes // BYTES_A_SLIDE, MAX_OPEN)
        elif isinstance(level, CodedLevel) and level.extents.tables:
            with failing_the_slide():
                own_file = os.path.samestat(os.fstat(level.extents.descriptor), path.stat())
            self._parsed[key] = ParsedLevel.of(level, opened.profile) if own_file else None


@contextmanager
def failing_the_slide() -> Iterator[None]:
    """Turn the system's error into a SlideError."""
    try:
        yield
    except OSError as error:
        raise unreadable(error) from error
