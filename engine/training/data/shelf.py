"""Keep a bounded number of slides open, and open the others again quickly."""

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace

import numpy as np

from slidewise.engine.core.errors import SlideError
from slidewise.engine.inputs.fingerprint import fingerprint
from slidewise.engine.pipeline.decoders import LibraryDecoder
from slidewise.engine.slides.base import Level, unreadable
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.images import ArrayLevel
from slidewise.engine.slides.stored import CodedLevel, Extents
from slidewise.engine.training.data.members import Member

MAX_OPEN = 64
BYTES_A_PLACE = 32 << 20  # a plain image is decoded whole, and takes the place of several slides

Key = tuple[Member, int, int]  # with its size and date, so that a file that is written to is checked again


@dataclass
class Opened:
    resources: ExitStack = field(default_factory=ExitStack)
    lock: threading.Lock = field(default_factory=threading.Lock)
    users: int = 0
    weight: int = 1
    level: Level | None = None
    profile: bytes | None = None  # where colours are to be converted
    library: LibraryDecoder | None = None


@dataclass(frozen=True)
class Bookmark:
    """A TIFF's level without its table of stored tiles, which is read back without parsing the file again."""

    level: CodedLevel
    profile: bytes | None

    @classmethod
    def of(cls, level: CodedLevel, profile: bytes | None) -> "Bookmark | None":
        """None where the table is not just what the file says, since a reader has mended it."""
        extents, bare, nothing = level.extents, copy(level), np.zeros(0, np.uint64)
        bare.extents = Extents(extents.descriptor, nothing, nothing, extents.tables)
        with suppress(SlideError):
            again = extents.reread(extents.descriptor)
            if np.array_equal(again.offsets, extents.offsets) and np.array_equal(again.lengths, extents.lengths):
                return cls(bare, profile)
        return None

    def open(self, descriptor: int) -> Level:
        return replace(self.level, extents=self.level.extents.reread(descriptor))


class Shelf:
    def __init__(self, icc: bool) -> None:
        self.icc, self._lock = icc, threading.Lock()
        self._open: OrderedDict[Key, Opened] = OrderedDict()
        self._bookmarks: dict[Key, Bookmark | None] = {}
        self._profiles: dict[bytes | None, bytes | None] = {}  # a scanner's slides share one, which can be large

    @contextmanager
    def borrow(self, member: Member, level: int) -> Iterator[Opened]:
        with failing_the_slide():
            status = member.source.path.stat()
        key = (member, status.st_size, status.st_mtime_ns)
        with self._lock:
            opened = self._open.get(key) or self._open.setdefault(key, Opened())
            self._open.move_to_end(key)
            opened.users += 1
        try:
            with opened.lock:
                if opened.level is None:
                    self._load(key, level, opened)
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
        for key, opened in sorted(self._open.items(), key=lambda item: item[1].weight <= MAX_OPEN):
            if excess > 0 and not opened.users:
                self._open.pop(key).resources.close()
                excess -= opened.weight

    def _load(self, key: Key, number: int, opened: Opened) -> None:
        member = key[0]
        if bookmark := self._bookmarks.get(key):
            with failing_the_slide():
                file = opened.resources.enter_context(member.source.path.open("rb", buffering=0))
            opened.profile, opened.level = bookmark.profile, bookmark.open(file.fileno())
            return
        if fingerprint(member.source) != member.fingerprint:
            raise SlideError("its file has changed since the run began")
        slide = opened.resources.enter_context(open_slide(*member.source.files))
        level, profile = slide.levels[number], slide.icc_profile if self.icc else None
        opened.profile, opened.level = self._profiles.setdefault(profile, profile), level
        if isinstance(level, ArrayLevel):
            opened.weight = min(1 + level.pixels.nbytes // BYTES_A_PLACE, MAX_OPEN)
        elif isinstance(level, CodedLevel) and level.extents.tables:
            with failing_the_slide():
                own_file = os.path.samestat(os.fstat(level.extents.descriptor), member.source.path.stat())
            self._bookmarks[key] = Bookmark.of(level, opened.profile) if own_file else None


@contextmanager
def failing_the_slide() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(error) from error
