"""Walk a TIFF's directories before a parser does: it would pass over lost tags, and load absurd ones."""

import os
import struct
from pathlib import Path
from typing import BinaryIO

from tifffile import TIFF

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import MAX_CHUNKS, check_chunk

MAX_PAGES = 2000
MAX_TAGS = 4096
MAX_TEXT_BYTES = 2**27
TILE_WIDTH = 322
TILE_HEIGHT = 323
SUB_DIRECTORIES = 330
NEEDED = (258, 270, 273, 279, 282, 283, 324, 325, 347)  # the long tags that place, decode and scale pixels
TEXT_TYPES = (1, 2, 7)


class Directories:
    """Reads the directories of a classic TIFF or a BigTIFF, in either byte order."""

    def __init__(self, file: BinaryIO) -> None:
        magic = file.read(4)
        self.file = file
        self.size = os.fstat(file.fileno()).st_size
        self.order = "<" if magic.startswith(b"II") else ">"
        is_big = b"+" in magic
        self.counter = "Q" if is_big else "H"  # the struct format of a number of tags
        self.pointer = "Q" if is_big else "I"  # and of a position in the file
        self.first = self.read(self.pointer, self.length(self.pointer))

    def length(self, layout: str) -> int:
        return struct.calcsize(self.order + layout)

    def check_end(self, end: int) -> None:
        if end > self.size:
            raise SlideError(f"it is truncated or damaged: its header runs to byte {end:,}, but it has {self.size:,}")

    def read(self, layout: str, at: int) -> tuple[int, ...]:
        self.check_end(at + self.length(layout))
        self.file.seek(at)
        return struct.unpack(self.order + layout, self.file.read(self.length(layout)))

    def check(self, start: int) -> tuple[int, ...]:
        """Check the directory at `start`, and return the positions of those that it leads to."""
        (tags,) = self.read(self.counter, start)
        if tags > MAX_TAGS:
            raise SlideError(f"it is damaged: its header claims {tags:,} tags for one page")
        entry = "HH" + 2 * self.pointer
        inline = self.length(self.pointer)  # a value of up to so many bytes stands in its entry
        places = [start + self.length(self.counter) + tag * self.length(entry) for tag in range(tags + 1)]
        values = {}
        for place in places[:-1]:
            code, kind, count, offset = self.read(entry, place)
            if count > (MAX_TEXT_BYTES if kind in TEXT_TYPES else MAX_CHUNKS):
                raise SlideError(f"its header claims {count:,} values for {TIFF.TAGS.get(code, str(code))}")
            layout = TIFF.DATA_FORMATS.get(kind, "1B")
            length = count * self.length(layout)
            at = offset if length > inline else place + self.length(entry) - inline
            if code in NEEDED:
                self.check_end(at + length)
            elif code in (TILE_WIDTH, TILE_HEIGHT, SUB_DIRECTORIES) and count:
                values[code] = self.read(f"{min(count, MAX_PAGES)}{layout[1]}", at)
        if TILE_WIDTH in values and TILE_HEIGHT in values:  # OpenSlide aborts when it cannot allocate a tile
            check_chunk(values[TILE_WIDTH][0], values[TILE_HEIGHT][0])
        return self.read(self.pointer, places[-1]) + values.get(SUB_DIRECTORIES, ())


def check_directories(path: Path) -> None:
    """Refuse a TIFF whose directories are cut off, or claim more than any slide has."""
    with path.open("rb") as file:
        directories = Directories(file)
        waiting = set(directories.first) - {0}  # 0 ends a chain
        seen: set[int] = set()
        while waiting:
            start = waiting.pop()
            seen.add(start)
            if len(seen) > MAX_PAGES:
                raise SlideError(f"it has more than {MAX_PAGES:,} pages")
            waiting |= set(directories.check(start)) - seen - {0}
    if not seen:
        raise SlideError("it is truncated or damaged: it lists no image")
