"""One file of a DICOM series: what its header says, and where its frames lie."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import parse_fragments

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import (
    StatedScale,
    check_chunk,
    check_count,
    check_size,
    not_brightfield,
    stated,
)
from slidewise.engine.slides.stored import Extents

PIXEL_DATA = b"\xe0\x7f\x10\x00"
ELEMENT_HEADER = 12
ITEM_HEADER = 8
NEEDED = (
    "TotalPixelMatrixColumns",
    "TotalPixelMatrixRows",
    "Columns",
    "Rows",
    "SamplesPerPixel",
    "BitsAllocated",
    "PhotometricInterpretation",
)


class IrregularFramesError(Exception):
    """Frames lie off the grid or are split into fragments, which wsidicom would misread."""


@dataclass(frozen=True)
class Instance:
    """One file of a series. It is open, and positioned at its pixels."""

    path: Path
    file: BinaryIO
    header: pydicom.Dataset

    @property
    def size(self) -> tuple[int, int]:
        return self.header.TotalPixelMatrixColumns, self.header.TotalPixelMatrixRows

    @property
    def grid(self) -> tuple[int, int]:
        """The columns and rows of frames that cover the image."""
        return -(-self.size[0] // self.header.Columns), -(-self.size[1] // self.header.Rows)

    @property
    def frames(self) -> int:
        return int(self.header.get("NumberOfFrames") or 1)

    @property
    def is_full(self) -> bool:
        """Whether the frames cover the image row by row, so that they need not state their positions."""
        if self.header.get("DimensionOrganizationType") == "TILED_FULL":
            return True
        return self.grid == (1, 1) and "PerFrameFunctionalGroupsSequence" not in self.header

    @property
    def scale(self) -> StatedScale:
        for name in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
            measures = first_item(first_item(self.header, name), "PixelMeasuresSequence")
            spacing = np.ravel(measures.get("PixelSpacing") or [])
            if len(spacing) == 2:
                between_rows, between_columns = map(float, spacing)
                raw = f"PixelSpacing = {between_rows:g} x {between_columns:g} mm"
                return stated(1000 * between_columns, 1000 * between_rows, raw)
        return StatedScale(None, "no PixelSpacing")


def first_item(dataset: pydicom.Dataset, sequence: str) -> pydicom.Dataset:
    """The first item of a sequence, or an empty one."""
    return (dataset.get(sequence) or [pydicom.Dataset()])[0]


def check_instance(instance: Instance) -> None:
    """Refuse a level's file if it lacks what is needed to read it, is not 8-bit colour, or is absurdly large."""
    header = instance.header
    missing = [name for name in NEEDED if header.get(name) in (None, "")]
    if not header.file_meta.get("TransferSyntaxUID"):
        missing.append("TransferSyntaxUID")
    if missing:
        raise SlideError(f"{instance.path.name} lacks the DICOM attribute(s) {', '.join(missing)}")
    if header.SamplesPerPixel != 3 or header.BitsAllocated != 8:
        raise not_brightfield(f"it has {header.SamplesPerPixel} channel(s) of {header.BitsAllocated} bits")
    check_size(*instance.size)
    check_chunk(header.Columns, header.Rows)
    check_count(max(instance.grid[0] * instance.grid[1], instance.frames))


def is_plain_rgb(header: pydicom.Dataset) -> bool:
    """Whether the frames are uncompressed RGB, pixel after pixel."""
    is_uncompressed = header.file_meta.TransferSyntaxUID == uid.ExplicitVRLittleEndian
    return is_uncompressed and header.PhotometricInterpretation == "RGB" and not header.get("PlanarConfiguration")


def frame_extents(instance: Instance) -> Extents | None:
    """Where each frame lies, in the file's own order. None for uncompressed frames of an old or rare kind."""
    header = instance.header
    file = instance.file
    syntax = header.file_meta.TransferSyntaxUID
    if syntax in uid.UncompressedTransferSyntaxes and not is_plain_rgb(header):
        if header.PhotometricInterpretation != "RGB" or header.get("PlanarConfiguration"):
            raise SlideError("its frames are uncompressed but not interleaved RGB, which is not supported")
        return None
    if not file.read(ELEMENT_HEADER).startswith(PIXEL_DATA):
        raise SlideError("it is truncated: its pixels are missing")
    if is_plain_rgb(header):
        lengths = np.full(instance.frames, header.Columns * header.Rows * 3)
        return Extents(file.fileno(), file.tell() + lengths.cumsum() - lengths, lengths)
    offsets, lengths = fragments(file, instance.frames)
    if len(offsets) != instance.frames:
        raise IrregularFramesError
    return Extents(file.fileno(), offsets, lengths)


def fragments(file: BinaryIO, frames: int) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and lengths of the compressed pieces, of which a frame has at least one."""
    try:
        items = np.array(parse_fragments(file)[1][1:], np.int64)  # the first item is a table of offsets, often empty
    except ValueError as error:
        raise SlideError("it is truncated or damaged: its list of frames breaks off") from error
    if len(items) < max(frames, 1):
        raise SlideError(f"it is truncated: it has {len(items):,} of its {frames:,} frames")
    file.seek(int(items[-1]) + 4)
    return items + ITEM_HEADER, np.append(np.diff(items) - ITEM_HEADER, struct.unpack("<I", file.read(4)))


def frame_places(instance: Instance) -> np.ndarray:
    """Each frame's number in the grid. Those of different focal planes share their numbers."""
    header = instance.header
    columns, rows = instance.grid
    if instance.is_full:
        return np.arange(instance.frames) % (columns * rows)
    corners = []
    for group in header.get("PerFrameFunctionalGroupsSequence", []):
        position = first_item(group, "PlanePositionSlideSequence")
        corner = [position.get(f"{axis}PositionInTotalImagePixelMatrix") for axis in ("Column", "Row")]
        if None not in corner:
            corners.append(corner)
    if len(corners) != instance.frames:
        raise SlideError(f"{instance.path.name} does not say where its frames lie, and is not marked TILED_FULL")
    cells, off_grid = np.divmod(np.array(corners, int) - 1, (header.Columns, header.Rows))
    if off_grid.any() or (cells < 0).any() or (cells >= (columns, rows)).any():
        raise IrregularFramesError
    return cells[:, 1] * columns + cells[:, 0]
