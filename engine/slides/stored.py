"""Levels whose tiles are read straight from the file, so that each is decoded once and any decoder can take them."""

import os
from dataclasses import dataclass
from typing import Literal

import numpy as np

from slidewise.engine.errors import SlideError
from slidewise.engine.slides.base import Level
from slidewise.kernels import jpeg, jpeg2000


@dataclass(frozen=True, eq=False)
class Extents:
    """Where in an open file each stored piece lies."""

    descriptor: int
    offsets: np.ndarray
    lengths: np.ndarray

    def __post_init__(self) -> None:
        size = os.fstat(self.descriptor).st_size
        if len(self.offsets) != len(self.lengths):
            raise SlideError("its table of stored tiles is damaged")
        if (end := (self.offsets.astype(float) + self.lengths)[self.lengths > 0].max(initial=0)) > size:
            raise SlideError(f"it is truncated: its pixels run to byte {end:,.0f}, but it has {size:,} bytes")

    def __getitem__(self, index: int) -> bytes:
        return os.pread(self.descriptor, self.lengths.item(index), self.offsets.item(index))

    def first(self) -> bytes:
        return self[int((self.lengths > 0).argmax())]


@dataclass(eq=False)
class StoredLevel(Level):
    extents: Extents

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.extents.offsets) < self.chunks:
            raise SlideError(
                f"its header claims {self.chunks:,} stored tiles, but it lists {len(self.extents.offsets):,}"
            )

    def is_absent(self, index: int) -> bool:
        return not self.extents.lengths.item(index)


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
        sampling = (jpeg.sampling if self.codec == "jpeg" else jpeg2000.sampling)(self.extents.first())
        colours, tables = "ycbcr" if self.ycbcr else "rgb", "shared" if self.jpeg_tables else "own"
        return f"{self.codec} {colours} {sampling.hex()} {tables} {self.chunk_width}x{self.chunk_height}"

    def stream(self, index: int) -> bytes:
        """A tile as a file that stands alone."""
        return self._header + jpeg.body(self.extents[index]) if self.codec == "jpeg" else self.extents[index]

    def decode(self, index: int) -> np.ndarray:
        stream = self.stream(index)
        return jpeg.decode(stream) if self.codec == "jpeg" else jpeg2000.decode(stream, self.ycbcr)


def jpeg_is_ycbcr(extents: Extents, tagged_ycbcr: bool, trust_markers: bool) -> bool:
    """The container's tag decides, as in OpenSlide, unless the tiles have subsampled chroma, which RGB never has."""
    first = extents.first()
    return tagged_ycbcr or len(set(jpeg.sampling(first))) > 1 or (trust_markers and jpeg.declares_ycbcr(first))
