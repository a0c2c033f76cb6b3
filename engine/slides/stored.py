"""Levels whose tiles are read straight from the file, so that each is decoded once and any decoder can take them."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import mode
from typing import Literal, TypeVar

import numpy as np

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import Level, unreadable
from slidewise.kernels import jpeg, jpeg2000

T = TypeVar("T")

HEADER_BYTES = 2**18
MAX_BYTES_PER_PX = 16
WITNESSES = 5


@dataclass(frozen=True, eq=False)
class Extents:
    """Where in an open file each stored piece lies."""

    descriptor: int
    offsets: np.ndarray
    lengths: np.ndarray
    tables: tuple[tuple[int, int, np.dtype], ...] = ()  # where the file lists those two: position, count and type

    def __post_init__(self) -> None:
        size = os.fstat(self.descriptor).st_size
        if len(self.offsets) != len(self.lengths):
            raise SlideError("its table of stored tiles is damaged")
        if (end := (self.offsets.astype(float) + self.lengths)[self.lengths > 0].max(initial=0)) > size:
            raise SlideError(f"it is truncated: its pixels run to byte {end:,.0f}, but it has {size:,} bytes")

    def __getitem__(self, index: int) -> bytes:
        return self.read(self.offsets.item(index), self.lengths.item(index))

    def read(self, offset: int, length: int) -> bytes:
        """A fault of the disk fails the slide, not a tile: a rerun may well get all of it."""
        try:
            data = os.pread(self.descriptor, length, offset) if length else b""
        except OSError as error:
            raise unreadable(error) from error
        if len(data) < length:
            raise SlideError("it was truncated while it was being read")
        return data

    def reread(self, descriptor: int) -> "Extents":
        """From the `tables` of the same file, opened again."""
        blank = Extents(descriptor, self.offsets[:0], self.lengths[:0])
        offsets, lengths = (
            np.frombuffer(blank.read(at, count * kind.itemsize), kind).astype(np.uint64)
            for at, count, kind in self.tables
        )
        return Extents(descriptor, offsets, lengths, self.tables)

    def usual(self, fact: Callable[[bytes], T]) -> T:
        """What the headers of most of a few pieces say, so that a damaged one does not speak for the level."""
        present = np.flatnonzero(self.lengths)
        pieces = present[:: max(1, len(present) // WITNESSES)][:WITNESSES]
        heads = [self.read(self.offsets.item(i), min(self.lengths.item(i), HEADER_BYTES)) for i in pieces]
        return mode(fact(head) for head in heads or [b""])


@dataclass(eq=False)
class StoredLevel(Level):
    extents: Extents
    lost: frozenset[int] = field(default=frozenset(), kw_only=True)  # chunks without bytes that were scanned

    def __post_init__(self) -> None:
        super().__post_init__()
        lengths = self.extents.lengths
        np.minimum(lengths, MAX_BYTES_PER_PX * self.chunk_px + HEADER_BYTES, out=lengths)  # a count may be damaged
        if len(self.extents.offsets) < self.chunks:
            raise SlideError(
                f"its header claims {self.chunks:,} stored tiles, but it lists {len(self.extents.offsets):,}"
            )

    def is_absent(self, index: int) -> bool:
        return not self.extents.lengths.item(index) and index not in self.lost

    def find_lost(self, base: "StoredLevel") -> None:
        """Aperio's encoder sometimes leaves out a tile of a lower level, where level 0 has tissue."""
        if (missing := self.extents.lengths[: self.chunks] == 0).any():
            rows, columns = np.divmod(np.flatnonzero(base.extents.lengths[: base.chunks]), base.columns)
            x = ((columns + 0.5) * base.chunk_width / self.downsample[0]).clip(0, self.width - 1).astype(int)
            y = ((rows + 0.5) * base.chunk_height / self.downsample[1]).clip(0, self.height - 1).astype(int)
            scanned = y // self.chunk_height * self.columns + x // self.chunk_width
            self.lost = frozenset(scanned[missing[scanned]].tolist())


@dataclass(eq=False)
class CodedLevel(StoredLevel):
    """Tiles that are JPEG or JPEG 2000 streams: the ones that a GPU can decode."""

    codec: Literal["jpeg", "jpeg2000"]
    ycbcr: bool
    jpeg_tables: bytes | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._header = jpeg.header(self.jpeg_tables, self.ycbcr)

    @property
    def kind(self) -> str:
        """Levels of one kind look the same to a decoder."""
        sampling = self.extents.usual(jpeg.sampling if self.codec == "jpeg" else jpeg2000.sampling)
        colours, tables = "ycbcr" if self.ycbcr else "rgb", "shared" if self.jpeg_tables else "own"
        return f"{self.codec} {colours} {sampling.hex()} {tables} {self.chunk_width}x{self.chunk_height}"

    def stream(self, index: int) -> bytes:
        """A tile as a file that stands alone."""
        return self._header + jpeg.body(self.extents[index]) if self.codec == "jpeg" else self.extents[index]

    def decode(self, index: int) -> np.ndarray:
        if self.codec == "jpeg":
            return jpeg.decode(self.stream(index), self.chunk_px)
        return jpeg2000.decode(self.stream(index), self.ycbcr, self.chunk_px)


def jpeg_is_ycbcr(extents: Extents, tagged_ycbcr: bool, trust_markers: bool) -> bool:
    """The container's tag decides, as in OpenSlide, unless the tiles have subsampled chroma, which RGB never has."""
    return tagged_ycbcr or extents.usual(
        lambda head: len(set(jpeg.sampling(head))) > 1 or (trust_markers and jpeg.declares_ycbcr(head))
    )


def jpeg2000_is_ycbcr(extents: Extents, tagged_ycbcr: bool) -> bool:
    """Writers also give that tag to RGB that the stream itself transforms, and the decoder restores."""
    return tagged_ycbcr and not extents.usual(jpeg2000.transforms_colour)
