"""Read slides in a child process, so that a native decoder's crash or hang is an error about one slide."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from slidewise.engine.core.cache import Cache
from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import Level, OpenFiles, Slide, unreadable
from slidewise.engine.workers.worker import TIMEOUT_S, Worker

MAX_OPEN = 8
MAX_IMAGE_BYTES = 1 << 30  # of all the open plain images, which are decoded as a whole

T = TypeVar("T")


@dataclass(frozen=True)
class SlideFiles:
    """A slide's files as they were at one moment. A new child opens them again only if they are still the same."""

    paths: tuple[Path, ...]
    stamps: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, paths: Sequence[str | Path]) -> Self:
        """The files as they are now."""
        absolute = tuple(Path(path).absolute() for path in paths)
        try:
            found = [path.stat() for path in absolute]
        except OSError as error:
            raise unreadable(error) from error
        return cls(absolute, tuple((each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in found))


class SlideReader:
    """One child process that keeps a few slides open, for any number of threads. Use it in a `with` block.

    A slide that crashes or hangs the child raises `CrashError`, which is a `SlideError`, then and at each later read.

    Args:
        timeout_s: How long one call may take before it counts as hung.
    """

    def __init__(self, timeout_s: float = TIMEOUT_S) -> None:
        self.worker = Worker(timeout_s)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        """Start the child ahead of the first call, so that it loads the readers while the caller does other work."""
        self.worker.preload(_load_readers)

    def call(self, files: Sequence[str | Path] | SlideFiles, function: Callable[..., T], *arguments: object) -> T:
        """Run `function(slide, *arguments)` in the child, as in `reader.call([path], Slide.thumbnail, 512)`.

        Args:
            files: The slide's file, and the other files of a DICOM series.
            function: A function at the top level of a module. It, its arguments and its result are pickled.
        """
        if not isinstance(files, SlideFiles):
            files = SlideFiles.of(files)
        return self.worker.call(_call_with_slide, files, function, *arguments, subject=files)

    def open(self, *files: str | Path) -> Slide:
        """Like `open_slide`, but each stored tile is decoded in the child. For very many tiles, `call` is quicker."""
        call = partial(self.call, SlideFiles.of(files))
        slide, geometries = call(_describe)
        levels: list[Level] = [SupervisedLevel(**each, number=n, call=call) for n, each in enumerate(geometries)]
        return replace(slide, levels=levels)

    def close(self) -> None:
        """End the child process."""
        self.worker.close()


@dataclass(eq=False, kw_only=True)
class SupervisedLevel(Level):
    """A level whose pixels come from the child."""

    number: int
    call: Callable[..., Any]
    _absent: dict[int, list[bool]] = field(default_factory=dict)  # by row of chunks

    def is_absent(self, index: int) -> bool:
        row, column = divmod(index, self.columns)
        if row not in self._absent:
            self._absent[row] = self.call(_absent_in_row, self.number, row)
        return self._absent[row][column]

    def decode(self, index: int) -> np.ndarray:
        return self.read(index)

    def read(self, index: int) -> np.ndarray:
        return self.call(_read_chunk, self.number, index)


# All that follows runs in the child, which alone imports the readers.


def _load_readers() -> None:
    import_module("slidewise.engine.slides.formats")


def _share_of_cache(slide: Slide) -> float:
    from slidewise.engine.slides.images import ArrayLevel

    base = slide.levels[0]
    if isinstance(base, ArrayLevel):
        return max(1, base.pixels.nbytes / MAX_IMAGE_BYTES * MAX_OPEN)
    return 1


_open_slides = Cache[Slide](MAX_OPEN, _share_of_cache)


def _call_with_slide(files: SlideFiles, function: Callable[..., T], *arguments: object) -> T:
    slide = _open_slides.get(files, partial(_open, files))
    return function(slide, *arguments)


def _open(files: SlideFiles) -> Slide:
    from slidewise.engine.slides.formats import open_slide

    slide = open_slide(*files.paths)
    weakref.finalize(slide, slide.open_files.close)  # once the cache has dropped it, and its last call has ended
    if SlideFiles.of(files.paths) != files:
        raise SlideError("its file changed while it was being read")
    return slide


def _describe(slide: Slide) -> tuple[Slide, list[dict[str, Any]]]:
    geometries = [{each.name: getattr(level, each.name) for each in fields(Level)} for level in slide.levels]
    return replace(slide, levels=[], open_files=OpenFiles()), geometries


def _absent_in_row(slide: Slide, number: int, row: int) -> list[bool]:
    level = slide.levels[number]
    return [level.is_absent(row * level.columns + column) for column in range(level.columns)]


def _read_chunk(slide: Slide, number: int, index: int) -> np.ndarray:
    return slide.levels[number].read(index)
