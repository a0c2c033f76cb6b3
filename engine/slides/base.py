"""What every format provides: a pyramid whose levels are grids of chunks that decode one by one.

A chunk is one of the file's own stored tiles or strips, as opposed to the tiles that are embedded.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from slidewise.engine.core.errors import BrokenChunkError, SlideError, cause, missing_extra
from slidewise.engine.core.settings import MICROSCOPE_MPP

if TYPE_CHECKING:
    from PIL import Image

WHITE = 255
MAX_SIDE_PX = 1_000_000
MAX_AREA_PX = 10**11
MAX_CHUNKS = 8_000_000
MAX_CHUNK_PX = 64_000_000
MAX_PICTURE_PX = 250_000_000  # of a region or a thumbnail

XY = tuple[float, float]


@dataclass(eq=False)
class Level(ABC):
    """One resolution. Its chunks are numbered row by row, and all have the same size, those at the edges too."""

    width: int
    height: int
    chunk_width: int
    chunk_height: int
    downsample: XY  # level-0 pixels per pixel of this level
    # Its reader cannot give the stored pixels as they are. It serves pictures, and tiles come from a finer level.
    interpolated: bool = field(default=False, kw_only=True)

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
        """The x and y of a chunk's top left corner, in this level's pixels."""
        row, column = divmod(index, self.columns)
        return column * self.chunk_width, row * self.chunk_height

    def chunks_in(self, x: int, y: int, width: int, height: int) -> list[int]:
        """The chunks under a box of this level's pixels, which may reach past its edges."""
        right = min(x + width, self.width)
        bottom = min(y + height, self.height)
        if x >= right or y >= bottom:
            return []
        rows = range(max(y, 0) // self.chunk_height, (bottom - 1) // self.chunk_height + 1)
        columns = range(max(x, 0) // self.chunk_width, (right - 1) // self.chunk_width + 1)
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
        right = min(x + width, self.width)
        bottom = min(y + height, self.height)
        for index in self.chunks_in(x, y, width, height):
            left, top = self.origin(index)
            part = read(index)[max(y - top, 0) : bottom - top, max(x - left, 0) : right - left]
            row = max(top - y, 0)
            column = max(left - x, 0)
            pixels[row : row + part.shape[0], column : column + part.shape[1]] = part
        return pixels


@dataclass(frozen=True)
class StatedScale:
    """What a file says about its scale, believable or not."""

    mpp: XY | None
    raw: str  # the tag and its value, for messages and provenance


class OpenFiles(ExitStack):
    """What a slide holds open. Reading after it is closed could reach another file that took the same descriptor."""

    closed = False

    def close(self) -> None:
        self.closed = True
        super().close()

    def check(self) -> None:
        if self.closed:
            raise ValueError("The slide is closed.")


@dataclass(frozen=True)
class Slide:
    """An open slide, as `open_slide` returns it. Several threads may read it at once.

    Positions are in level-0 pixels: those of the full resolution, counted from the top left corner.
    """

    path: Path
    format: str
    levels: list[Level] = field(repr=False)  # finest first
    scale: StatedScale
    icc_profile: bytes | None = field(default=None, repr=False)
    doubts: list[str] = field(default_factory=list)  # what the user should know about how the file was read
    bounds: tuple[int, int, int, int] | None = None  # x, y, width and height of the scanned area, if the file says
    open_files: OpenFiles = field(default_factory=OpenFiles, repr=False, compare=False)

    @property
    def width(self) -> int:
        """The width in level-0 pixels."""
        return self.levels[0].width

    @property
    def height(self) -> int:
        """The height in level-0 pixels."""
        return self.levels[0].height

    @property
    def mpp(self) -> XY | None:
        """Microns per level-0 pixel, across and down. None unless the file states what a microscope could give."""
        low, high = MICROSCOPE_MPP
        if self.scale.mpp is not None and all(low <= mpp <= high for mpp in self.scale.mpp):
            return self.scale.mpp
        return None

    def level_for(self, downsample: XY, tolerance: float = 1.01) -> int:
        """The number of the coarsest level that is fine enough, or else 0.

        Args:
            downsample: Level-0 pixels for each pixel that is wanted, across and down.
            tolerance: How many times coarser than that the level may be.
        """
        for number in reversed(range(len(self.levels))):
            if max(np.divide(self.levels[number].downsample, downsample)) <= tolerance:
                return number
        return 0

    def exact_level(self, number: int) -> int:
        """That level, or else the nearest finer one whose pixels are read without interpolation, as tiles must be."""
        while number > 0 and self.levels[number].interpolated:
            number -= 1
        return number

    def read_region(
        self,
        x: float,
        y: float,
        width: float,
        height: float,
        *,
        size: tuple[int, int] | None = None,
        mpp: float | None = None,
        level: int | None = None,
    ) -> "Image.Image":
        """Read a rectangle as an RGB image. It is white outside the slide and wherever nothing was scanned.

        The image has the full resolution unless one of `size`, `mpp` and `level` is given. Memory grows with the
        image that is returned, not with the rectangle.

        Args:
            x: The left edge, in level-0 pixels.
            y: The top edge, in level-0 pixels.
            width: The rectangle's width, in level-0 pixels.
            height: The rectangle's height, in level-0 pixels.
            size: Resize to this width and height, from the coarsest level that is fine enough.
            mpp: Resize to this many microns per pixel. The file must state its scale.
            level: Return the nearest whole pixels of this level as they are stored, with no resizing.

        Raises:
            SlideError: A stored tile in the rectangle is damaged, or `mpp` was given and the scale is unknown.
            ValueError: The arguments describe no image, or one of over 250 megapixels.
        """
        from PIL import Image

        from slidewise.engine.slides.regions import RegionReader

        self.open_files.check()
        if sum(choice is not None for choice in (size, mpp, level)) > 1:
            raise ValueError("Give at most one of size, mpp and level.")
        if not (width > 0 and height > 0 and math.isfinite(x + y + width + height)):
            raise ValueError(f"There is no rectangle of {width} x {height} px at ({x}, {y}).")
        if mpp is not None:
            size = self._size_at(width, height, mpp)
        if size is not None:
            size = checked_picture_size(size)
            nearest = self.levels[self.level_for((width / size[0], height / size[1]))]
            by_x, by_y = nearest.downsample
            box = (x / by_x, y / by_y, (x + width) / by_x, (y + height) / by_y)
            return Image.fromarray(RegionReader(nearest).read_resized(box, size))

        if level is not None and level not in range(len(self.levels)):
            raise ValueError(f"There is no level {level}: the slide's levels are 0 to {len(self.levels) - 1}.")
        chosen = self.levels[level or 0]
        by_x, by_y = chosen.downsample
        size = checked_picture_size((max(1, round(width / by_x)), max(1, round(height / by_y))))
        return Image.fromarray(chosen.read_box(round(x / by_x), round(y / by_y), *size, chosen.read))

    def thumbnail(self, size: int | tuple[int, int] = 1024) -> "Image.Image":
        """A small RGB image of the whole slide, made in bounded memory even where the file has no pyramid.

        Stored tiles that are damaged are white.

        Args:
            size: The length of the longer side in pixels; a smaller slide is not enlarged. Or the exact width and
                height, for a picture that must fit under an overlay.
        """
        from slidewise.engine.slides.regions import shrink_level

        self.open_files.check()
        if not isinstance(size, tuple | list):
            zoom = min(1, size / max(self.width, self.height))
            size = (math.ceil(round(self.width * zoom, 6)), math.ceil(round(self.height * zoom, 6)))
        size = checked_picture_size(size)
        level = self.levels[self.level_for((self.width / size[0], self.height / size[1]))]
        return shrink_level(level, (self.width / level.downsample[0], self.height / level.downsample[1]), size)

    def close(self) -> None:
        """Close the slide's files. Leaving a `with` block does this too."""
        self.open_files.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _size_at(self, width: float, height: float, mpp: float) -> tuple[int, int]:
        if not mpp > 0:
            raise ValueError(f"mpp must be above 0, not {mpp}.")
        if self.mpp is None:
            raise SlideError(f"The scale of {self.path} is unknown ({self.scale.raw}). Give size in place of mpp.")
        return max(1, round(width * self.mpp[0] / mpp)), max(1, round(height * self.mpp[1] / mpp))


def checked_picture_size(size: tuple[int, int]) -> tuple[int, int]:
    """`size` as two Python integers, if a picture may have it."""
    width, height = map(int, size)
    if min(width, height) < 1 or width * height > MAX_PICTURE_PX:
        raise ValueError(f"An image of {width:,} x {height:,} px was asked for; it must have 1 to {MAX_PICTURE_PX:,}.")
    return width, height


def stated(x: float, y: float, raw: str) -> StatedScale:
    """A scale in microns per pixel, which is unknown unless both values are positive numbers."""
    return StatedScale((x, y) if all(math.isfinite(mpp) and mpp > 0 for mpp in (x, y)) else None, raw)


def number(text: str | None) -> float:
    """The number in a text, or NaN. A decimal comma is understood, since scanners write it in some locales."""
    try:
        return float((text or "").replace(",", "."))
    except ValueError:
        return math.nan


def have_same_shape(size: tuple[int, int], full_size: tuple[int, int]) -> bool:
    """Whether one factor reduces both sides of `full_size` to those of `size`, to within rounding."""
    return abs(size[0] * full_size[1] - size[1] * full_size[0]) <= 1.5 * max(full_size)


def check_size(width: int, height: int) -> None:
    """Refuse a level that is empty or absurdly large."""
    if not (0 < width <= MAX_SIDE_PX and 0 < height <= MAX_SIDE_PX and width * height <= MAX_AREA_PX):
        raise SlideError(
            f"its header claims {width:,} x {height:,} px, and the limits are {MAX_SIDE_PX:,} px a side "
            f"and {MAX_AREA_PX // 10**9} gigapixels"
        )


def check_chunk(width: int, height: int) -> None:
    """Refuse stored tiles or strips that are too large to decode in bounded memory."""
    if min(width, height) <= 0 or width * height > MAX_CHUNK_PX:
        raise SlideError(
            f"it is stored in pieces of {width:,} x {height:,} px, and the limit is {MAX_CHUNK_PX:,} px a piece; "
            "save it as a tiled TIFF"
        )


def check_count(chunks: int) -> None:
    """Refuse a level with an absurd number of stored tiles."""
    if chunks > MAX_CHUNKS:
        raise SlideError(f"its header claims {chunks:,} stored tiles, and the limit is {MAX_CHUNKS:,}")


def on_white(pixels: np.ndarray) -> np.ndarray:
    """(h, w, 3 or 4) -> (h, w, 3): transparency is background."""
    if pixels.ndim != 3 or pixels.shape[2] not in (3, 4) or pixels.dtype != np.uint8:
        raise ValueError(f"the pixels are {pixels.dtype} {pixels.shape}, not 8-bit RGB")
    if pixels.shape[2] == 3:
        return pixels
    rgb = pixels[..., :3]
    alpha = pixels[..., 3:]
    if alpha.min() == 255:
        return np.ascontiguousarray(rgb)
    return (WHITE - ((WHITE - rgb) * alpha.astype(np.uint16) + 127) // 255).astype(np.uint8)


def unreadable(error: Exception) -> SlideError:
    """A library's or the disk's error as the slide's."""
    return SlideError(f"it cannot be read: {cause(error)}")


def not_brightfield(what: str) -> SlideError:
    """The refusal of an image that no encoder here was made for. `what` gives the reason."""
    return SlideError(f"it is not brightfield RGB: {what}")


def needs_extra(package: str, extra: str) -> SlideError:
    """A missing reader fails the slides of its format, and no others."""
    return SlideError(f"its reader is missing: {missing_extra(package, extra)}".removesuffix("."))


def is_dicom(path: Path) -> bool:
    """Whether the file starts as DICOM does, whatever its name."""
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"
