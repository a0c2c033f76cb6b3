"""DICOM series: OpenSlide finds the levels, and their frames are read as stored tiles."""

import struct
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import parse_fragments

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import Level, Slide, check_chunk, check_count, check_size, not_brightfield
from slidewise.engine.slides.libraries import quiet_parsers
from slidewise.engine.slides.stored import CodedLevel, Extents, StoredLevel, jpeg2000_is_ycbcr, jpeg_is_ycbcr
from slidewise.engine.slides.vendors import open_vendor

PIXEL_DATA = b"\xe0\x7f\x10\x00"
ELEMENT_HEADER, ITEM_HEADER = 12, 8
JPEG2000 = (uid.JPEG2000, uid.JPEG2000Lossless)


@dataclass(eq=False)
class UncompressedLevel(StoredLevel):
    def decode(self, index: int) -> np.ndarray:
        return np.frombuffer(self.extents[index], np.uint8).reshape(self.chunk_height, self.chunk_width, 3).copy()


def series_of(path: Path) -> str:
    """What the files of one slide share. A file too damaged to say is a slide by itself, and fails as one."""
    try:
        with quiet_parsers:
            header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"])
            return str(header.SeriesInstanceUID)
    except Exception:
        return str(path)


def open_dicom(files: tuple[Path, ...], resources: ExitStack) -> Slide:
    stored = {}
    for path in files:
        file = resources.enter_context(path.open("rb"))
        header = pydicom.dcmread(file, stop_before_pixels=True)
        if not file.peek(1):
            raise SlideError(f"it is truncated, or DICOM without an image: {path.name} has no pixels")
        if header.get("SOPClassUID") != uid.VLWholeSlideMicroscopyImageStorage:
            raise SlideError("it is DICOM, but not a whole-slide image")
        if "VOLUME" in header.ImageType:
            if header.SamplesPerPixel != 3 or header.BitsAllocated != 8:
                raise not_brightfield(f"it has {header.SamplesPerPixel} channel(s) of {header.BitsAllocated} bits")
            check_size(header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows)
            check_chunk(header.Columns, header.Rows)
            if level := stored_level(file, header):
                stored[level.width, level.height] = level

    slide = open_vendor(files[0], resources)
    base, levels = slide.levels[0], []
    for level in slide.levels:
        if frames := stored.get((level.width, level.height)):
            level = replace(frames, downsample=(base.width / level.width, base.height / level.height))
        levels.append(level)
    return replace(slide, levels=levels)


def stored_level(file: BinaryIO, header: pydicom.Dataset) -> Level | None:
    """The frames of a file that is positioned at its pixels, or None where only OpenSlide can place them."""
    syntax, colours = header.file_meta.TransferSyntaxUID, header.PhotometricInterpretation
    plain = syntax == uid.ExplicitVRLittleEndian and colours == "RGB" and not header.get("PlanarConfiguration")
    if not plain and syntax not in (uid.JPEGBaseline8Bit, *JPEG2000):
        return None
    if not file.read(ELEMENT_HEADER).startswith(PIXEL_DATA):
        raise SlideError("it is truncated: its pixels are missing")
    shape = (header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows, header.Columns, header.Rows)
    columns, rows, frames = -(-shape[0] // shape[2]), -(-shape[1] // shape[3]), int(header.NumberOfFrames)
    check_count(max(columns * rows, frames))
    if plain:
        lengths = np.full(frames, header.Columns * header.Rows * 3)
        offsets = file.tell() + lengths.cumsum() - lengths
    else:
        offsets, lengths = fragments(file, frames)
    if len(offsets) != frames or (places := frame_places(header, columns, rows)) is None:
        return None

    extents = np.zeros((2, columns * rows), np.int64)
    extents[:, places] = offsets, lengths
    stored = Extents(file.fileno(), extents[0], extents[1])
    if plain:
        return UncompressedLevel(*shape, (1.0, 1.0), stored)
    ycbcr = colours.startswith("YBR")
    if syntax in JPEG2000:
        return CodedLevel(*shape, (1.0, 1.0), stored, "jpeg2000", jpeg2000_is_ycbcr(stored, ycbcr))
    return CodedLevel(*shape, (1.0, 1.0), stored, "jpeg", jpeg_is_ycbcr(stored, ycbcr, trust_markers=False))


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


def frame_places(header: pydicom.Dataset, columns: int, rows: int) -> np.ndarray | None:
    """Each frame's number in the grid. None where frames are off it, or share places as focal planes do."""
    frames = int(header.NumberOfFrames)
    if header.get("DimensionOrganizationType") == "TILED_FULL":
        return np.arange(frames) if frames == columns * rows else None
    groups = header.get("PerFrameFunctionalGroupsSequence", [])
    positions = [group.PlanePositionSlideSequence[0] for group in groups if "PlanePositionSlideSequence" in group]
    corners = [(at.ColumnPositionInTotalImagePixelMatrix, at.RowPositionInTotalImagePixelMatrix) for at in positions]
    cells, off_grid = np.divmod(np.array(corners, int).reshape(-1, 2) - 1, (header.Columns, header.Rows))
    if off_grid.any() or (cells < 0).any() or (cells >= (columns, rows)).any():
        return None
    places = cells[:, 1] * columns + cells[:, 0]
    return places if len(places) == len(np.unique(places)) == frames else None
