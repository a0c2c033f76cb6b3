"""DICOM series: OpenSlide finds the levels, and those whose frames are a full grid are read as stored tiles."""

import struct
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import parse_fragments

from slidewise.engine.errors import SlideError
from slidewise.engine.slides.base import Level, Slide, check_size, not_brightfield
from slidewise.engine.slides.stored import CodedLevel, Extents, jpeg_is_ycbcr
from slidewise.engine.slides.vendors import open_vendor

PIXEL_DATA = b"\xe0\x7f\x10\x00"
ELEMENT_HEADER, ITEM_HEADER = 12, 8
JPEG2000 = (uid.JPEG2000, uid.JPEG2000Lossless)


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def series_of(path: Path) -> str:
    """What the files of one slide share. A file too damaged to say is a slide by itself, and fails as one."""
    try:
        return str(
            pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"]).SeriesInstanceUID
        )
    except Exception:
        return str(path)


def open_dicom(files: tuple[Path, ...], resources: ExitStack) -> Slide:
    stored = {}
    for path in files:
        file = resources.enter_context(path.open("rb"))
        header = pydicom.dcmread(file, stop_before_pixels=True)
        if header.get("SOPClassUID") != uid.VLWholeSlideMicroscopyImageStorage:
            raise SlideError("it is DICOM, but not a whole-slide image")
        if "VOLUME" in header.ImageType:
            if header.SamplesPerPixel != 3 or header.BitsAllocated != 8:
                raise not_brightfield(f"it has {header.SamplesPerPixel} channel(s) of {header.BitsAllocated} bits")
            check_size(header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows)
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
    syntax = header.file_meta.TransferSyntaxUID
    if syntax not in (uid.JPEGBaseline8Bit, *JPEG2000) or header.get("DimensionOrganizationType") != "TILED_FULL":
        return None
    if not file.read(ELEMENT_HEADER).startswith(PIXEL_DATA):
        raise SlideError("it is truncated: its pixels are missing")
    items = np.array(parse_fragments(file)[1][1:], np.int64)  # the first item is a table of offsets, often empty
    shape = (header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows, header.Columns, header.Rows)
    if len(items) < int(header.NumberOfFrames):
        raise SlideError(f"it is truncated: it has {len(items):,} of its {header.NumberOfFrames} frames")
    if len(items) != -(-shape[0] // shape[2]) * -(-shape[1] // shape[3]):
        return None  # frames in several fragments or files, or several focal planes

    file.seek(int(items[-1]) + 4)
    lengths = np.append(np.diff(items) - ITEM_HEADER, struct.unpack("<I", file.read(4)))
    extents = Extents(file.fileno(), items + ITEM_HEADER, lengths)
    ycbcr = header.PhotometricInterpretation.startswith("YBR_FULL")  # JPEG 2000 undoes YBR_ICT and YBR_RCT itself
    if syntax in JPEG2000:
        return CodedLevel(*shape, (1.0, 1.0), extents, "jpeg2000", ycbcr)
    return CodedLevel(*shape, (1.0, 1.0), extents, "jpeg", jpeg_is_ycbcr(extents, ycbcr, trust_markers=False))
