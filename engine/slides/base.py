"""What every format provides: a pyramid whose levels are grids of chunks that decode one by one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from slidewise.engine.core.errors import BrokenChunkError, SlideError, cause

WHITE = 255
MAX_SIDE_PX = 1_000_000
MAX_AREA_PX = 10**11
MAX_CHUNKS = 8_000_000
MAX_CHUNK_PX = 64_000_000

XY = tuple[float, float]


@dataclass(eq=False)
class Level(ABC):
    """One resolution. Its chunks are numbered row by row, and all have the same size, those at the edges too."""

    width: int
    height: int
    chunk_width: int
    chunk_height: int
    downsample: XY  # level-0 pixels per pixel of this level

    def __post_init__(self) -> None:
        check_size(self.width, self.height)
        check_chunk(self.chunk_width, self.chunk_height)
        check_count(self.chunks)

    @property
    def chunk_px(self) -> int:
        return self.chunk_width * self.chunk_height

    @property
    def rows(self) -> int:
        return -(-self.height // self.chunk_height)

    @property
    def columns(self) -> int:
        return -(-self.width // self.chunk_width)

    @property
    def chunks(self) -> int:
        return self.columns * self.rows

    def origin(self, index: int) -> tuple[int, int]:
        row, column = divmod(index, self.columns)
        return column * self.chunk_width, row * self.chunk_height

    def chunks_in(self, x: int, y: int, width: int, height: int) -> list[int]:
        """Those under a box of this level's pixels, which may reach past the right and bottom edges."""
        rows = range(y // self.chunk_height, (min(y + height, self.height) - 1) // self.chunk_height + 1)
        columns = range(x // self.chunk_width, (min(x + width, self.width) - 1) // self.chunk_width + 1)
        return [row * self.columns + column for row in rows for column in columns]

    def is_absent(self, index: int) -> bool:
        """Whether the scanner is known to have skipped this chunk."""
        return False

    @abstractmethod
    def decode(self, index: int) -> np.ndarray:
        """(h, w, 3 or 4) uint8. A chunk at the right or bottom edge may stop where the image does."""

    def read(self, index: int) -> np.ndarray:
        """(chunk_height, chunk_width, 3) uint8 RGB, white where nothing was scanned."""
        shape = (self.chunk_height, self.chunk_width, 3)
        if self.is_absent(index):
            return np.full(shape, WHITE, np.uint8)
        try:
            pixels = on_white(self.decode(index))
        except SlideError:
            raise
        except Exception as error:  # codecs raise anything at all on damaged data
            raise BrokenChunkError(cause(error)) from error
        if pixels.shape == shape:
            return pixels
        x, y = self.origin(index)
        if pixels.shape[0] < min(shape[0], self.height - y) or pixels.shape[1] < min(shape[1], self.width - x):
            raise BrokenChunkError(f"a stored tile has {pixels.shape[1]} x {pixels.shape[0]} px, which is too few")
        padded = np.full(shape, WHITE, np.uint8)
        padded[: pixels.shape[0], : pixels.shape[1]] = pixels[: shape[0], : shape[1]]
        return padded

    def read_box(self, x: int, y: int, width: int, height: int, read: Callable[[int], np.ndarray]) -> np.ndarray:
        """(height, width, 3) uint8, white past the level's edges. `read` is `self.read`, or a cache of it."""
        pixels = np.full((height, width, 3), WHITE, np.uint8)
        right, bottom = min(x + width, self.width), min(y + height, self.height)
        for index in self.chunks_in(x, y, width, height):
            left, top = self.origin(index)
            part = read(index)[max(y - top, 0) : bottom - top, max(x - left, 0) : right - left]
            pixels[max(top - y, 0) :, max(left - x, 0) :][: part.shape[0], : part.shape[1]] = part
        return pixels


@dataclass(frozen=True)
class StatedScale:
    """What a file says about its scale, believable or not."""

    mpp: XY | None
    raw: str  # the tag and its value, for messages and provenance


@dataclass(frozen=True)
class Slide:
    path: Path
    format: str
    levels: list[Level]  # finest first
    scale: StatedScale
    icc_profile: bytes | None = None
    doubts: list[str] = field(default_factory=list)


def stated(x: float, y: float, raw: str) -> StatedScale:
    return StatedScale((x, y) if all(math.isfinite(mpp) and mpp > 0 for mpp in (x, y)) else None, raw)


def number(text: str | None) -> float:
    """Scanners write decimal commas in some locales."""
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        return math.nan


def check_size(width: int, height: int) -> None:
    if not (0 < width <= MAX_SIDE_PX and 0 < height <= MAX_SIDE_PX and width * height <= MAX_AREA_PX):
        raise SlideError(
            f"its header claims {width:,} x {height:,} px, and the limits are {MAX_SIDE_PX:,} px a side "
            f"and {MAX_AREA_PX // 10**9} gigapixels"
        )


def check_chunk(width: int, height: int) -> None:
    if min(width, height) <= 0 or width * height > MAX_CHUNK_PX:
        raise SlideError(
            f"it is stored in pieces of {width:,} x {height:,} px, and the limit is {MAX_CHUNK_PX:,} px a piece; "
            "save it as a tiled TIFF"
        )


def check_count(chunks: int) -> None:
    if chunks > MAX_CHUNKS:
        raise SlideError(f"its header claims {chunks:,} stored tiles, and the limit is {MAX_CHUNKS:,}")


def on_white(pixels: np.ndarray) -> np.ndarray:
    """(h, w, 3 or 4) -> (h, w, 3): transparency is background."""
    if pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or pixels.dtype != np.uint8:
        raise ValueError(f"the pixels are {pixels.dtype} {pixels.shape}, not 8-bit RGB")
    if pixels.shape[2] == 3:
        return pixels
    rgb, alpha = pixels[..., :3], pixels[..., 3:]
    if alpha.min() == 255:
        return np.ascontiguousarray(rgb)
    return (WHITE - ((WHITE - rgb) * alpha.astype(np.uint16) + 127) // 255).astype(np.uint8)


def unreadable(error: Exception) -> SlideError:
    return SlideError(f"it cannot be read: {cause(error)}")


def not_brightfield(what: str) -> SlideError:
    return SlideError(f"it is not brightfield RGB: {what}")


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"
