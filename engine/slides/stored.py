"""Levels whose tiles are read straight from the file, so that each is decoded once and any decoder can take them."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import mode
from typing import Literal, TypeVar

import numpy as np

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import Level, unreadable
from slidewise.engine.slides.colours import holds_ycbcr
from slidewise.kernels import jpeg, jpeg2000

T = TypeVar("T")

HEADER_BYTES = 2**18
MAX_BYTES_PER_PX = 16
WITNESSES = 5
TRUNCATED = "it was truncated while it was being read"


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
        ends = self.offsets.astype(float) + self.lengths
        end = ends[self.lengths > 0].max(initial=0)
        if end > size:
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
            raise SlideError(TRUNCATED)
        return data

    def read_many(self, indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Read pieces in runs of neighbours. Returns uint8 bytes, and (n, 2) where each starts and stops there."""
        from slidewise.kernels.runs import plan_runs

        runs, spans, size = plan_runs(self.offsets, self.lengths, np.array(indices, np.int64))
        data = np.empty(size, np.uint8)
        room = data.data
        for offset, start, stop in runs.tolist():
            try:
                count = os.preadv(self.descriptor, [room[start:stop]], offset)
            except OSError as error:
                raise unreadable(error) from error
            if count < stop - start:
                raise SlideError(TRUNCATED)
        return data, spans

    def reread(self, descriptor: int) -> "Extents":
        """The same extents, from the `tables` of the same file, opened again."""
        blank = Extents(descriptor, self.offsets[:0], self.lengths[:0])
        offsets, lengths = (
            np.frombuffer(blank.read(at, count * kind.itemsize), kind).astype(np.uint64)
            for at, count, kind in self.tables
        )
        return Extents(descriptor, offsets, lengths, self.tables)

    def witnesses(self) -> list[int]:
        """A few pieces that can speak for all: some from all over the level, and the largest, which has tissue."""
        present = np.flatnonzero(self.lengths)
        return sorted({*spread(present), int(self.lengths.argmax())}) if len(present) else []

    def head(self, index: int) -> bytes:
        """The start of a piece, which is all of it unless it is very large."""
        return self.read(self.offsets.item(index), min(self.lengths.item(index), HEADER_BYTES))


@dataclass(eq=False)
class StoredLevel(Level):
    """A level whose chunks are pieces of one open file."""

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
        missing = self.extents.lengths[: self.chunks] == 0
        if missing.any():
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
        self.jpeg_header = jpeg.header(self.jpeg_tables, self.ycbcr)

    @property
    def kind(self) -> str:
        """Levels of one kind look the same to a decoder."""
        heads = [self.extents.head(index) for index in self.extents.witnesses()]
        sampling = most(heads, jpeg.sampling if self.codec == "jpeg" else jpeg2000.sampling)
        colours = "ycbcr" if self.ycbcr else "rgb"
        tables = "shared" if self.jpeg_tables else "own"
        return f"{self.codec} {colours} {sampling.hex()} {tables} {self.chunk_width}x{self.chunk_height}"

    def with_true_colours(self) -> "CodedLevel":
        """The same level, with `ycbcr` checked against its tiles. For JPEG 2000, this decodes a few of them."""
        stream = self.extents.__getitem__
        witnesses = self.extents.witnesses()
        if self.codec == "jpeg":
            return replace(self, ycbcr=jpeg_is_ycbcr(stream, witnesses, self.ycbcr, self.chunk_px, self.jpeg_tables))
        return replace(self, ycbcr=jpeg2000_is_ycbcr(stream, witnesses, self.chunk_px))

    def stream(self, index: int) -> bytes:
        """A tile as a file that stands alone."""
        if self.codec == "jpeg":
            return self.jpeg_header + jpeg.body(self.extents[index])
        return self.extents[index]

    def decode(self, index: int) -> np.ndarray:
        if self.codec == "jpeg":
            return jpeg.decode(self.stream(index), self.chunk_px)
        return jpeg2000.decode(self.stream(index), self.ycbcr, self.chunk_px)


def jpeg_is_ycbcr(
    stream: Callable[[int], bytes], witnesses: list[int], tagged_ycbcr: bool, limit_px: int, tables: bytes | None = None
) -> bool:
    """Whether JPEG tiles hold YCbCr. Unless the container's tag and the tiles' own markers agree, the pixels decide.

    Args:
        stream: Gives a stored tile by its number.
        witnesses: The numbers of a few tiles to look at.
        tagged_ycbcr: What the container says.
        limit_px: The pixels in a tile.
        tables: The JPEG tables that the tiles share, if any.
    """
    streams = [stream(index) for index in witnesses]
    if most(streams, lambda tile: len(set(jpeg.sampling(tile))) > 1):  # RGB is never subsampled
        return True
    # Aperio's RGB tiles have no marker, and converters copy them under a YCbCr tag.
    if most(streams, jpeg.declares_ycbcr) == tagged_ycbcr:
        return tagged_ycbcr
    as_stored = jpeg.header(tables, ycbcr=False)
    return holds_ycbcr(lambda n: jpeg.decode(as_stored + jpeg.body(streams[n]), limit_px), range(len(streams)))


def jpeg2000_is_ycbcr(stream: Callable[[int], bytes], witnesses: list[int], limit_px: int) -> bool:
    """Whether JPEG 2000 tiles decode to YCbCr, under a tag that writers use for both that and RGB.

    The streams cannot say. Even one with a colour transform of its own may have been given YCbCr, as by libvips.
    """
    streams = [stream(index) for index in witnesses]
    if most(streams, lambda tile: jpeg2000.sampling(tile) in jpeg2000.HALVED):
        return True
    return holds_ycbcr(lambda n: jpeg2000.decode(streams[n], False, limit_px), range(len(streams)))


def most(streams: list[bytes], fact: Callable[[bytes], T]) -> T:
    """What is true of most of a few tiles, so that a damaged one does not speak for the level."""
    return mode(fact(stream) for stream in streams or [b""])


def spread(numbers: Sequence[int] | np.ndarray) -> list[int]:
    """A few of the numbers, evenly spaced."""
    places = np.linspace(0, len(numbers), min(WITNESSES, len(numbers)), endpoint=False)
    return [int(numbers[int(place)]) for place in places]
