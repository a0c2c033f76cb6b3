"""One TIFF page as a level, whatever its compression and layout."""

import os
from dataclasses import dataclass

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffPage

from slidewise.engine.errors import SlideError
from slidewise.engine.slides.base import XY, Level, not_brightfield
from slidewise.engine.slides.stored import CodedLevel, Extents, StoredLevel, jpeg_is_ycbcr

APERIO_YCBCR = COMPRESSION.APERIO_JP2000_YCBC
JPEG2000 = (APERIO_YCBCR, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG_2000_LOSSY, COMPRESSION.JPEG2000)
BAND_ROWS = 64


@dataclass(eq=False)
class PackedLevel(StoredLevel):
    """Deflate, LZW and the other compressions that tifffile knows, interleaved or one plane per colour."""

    page: TiffPage

    def decode(self, index: int) -> np.ndarray:
        pieces = range(index, len(self.extents.offsets), self.chunks)
        planes = [self.page.decode(self.extents[i], i, jpegtables=self.page.jpegtables)[0] for i in pieces]
        return np.concatenate([np.asarray(plane) for plane in planes], axis=-1)[0]


@dataclass(eq=False)
class RawLevel(Level):
    """Uncompressed rows that follow one another, read in bands however large the file's own strips are."""

    extents: Extents
    planes: int
    samples: int

    def decode(self, index: int) -> np.ndarray:
        _, top = self.origin(index)
        rows, row_bytes = min(self.chunk_height, self.height - top), self.width * self.samples
        starts = (
            self.extents.offsets.item(0) + (plane * self.height + top) * row_bytes for plane in range(self.planes)
        )
        bands = (np.frombuffer(os.pread(self.extents.descriptor, rows * row_bytes, at), np.uint8) for at in starts)
        return np.concatenate([band.reshape(rows, self.width, self.samples) for band in bands], axis=-1)


def check_brightfield(page: TiffPage) -> None:
    if page.dtype != np.uint8 or page.bitspersample != 8:
        raise not_brightfield(f"it has {page.bitspersample}-bit samples")
    if page.samplesperpixel not in (3, 4) or page.photometric not in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
        colours = getattr(page.photometric, "name", page.photometric)
        raise not_brightfield(f"it has {page.samplesperpixel} channel(s) a page, tagged {colours}")
    if page.samplesperpixel == 4 and tuple(page.extrasamples) == (0,):
        raise not_brightfield("it has a fourth channel that is not transparency")


def page_level(page: TiffPage, downsample: XY) -> Level:
    check_brightfield(page)
    offsets, lengths = (np.array(values, np.uint64) for values in (page.dataoffsets, page.databytecounts))
    extents = Extents(page.parent.filehandle.fileno(), offsets, lengths)
    width, height = page.imagewidth, page.imagelength
    chunk = (page.tilewidth, page.tilelength) if page.is_tiled else (width, min(page.rowsperstrip, height))
    shape = (width, height, *chunk, downsample)
    planes = page.samplesperpixel if page.planarconfig == PLANARCONFIG.SEPARATE else 1
    tagged_ycbcr = page.photometric == PHOTOMETRIC.YCBCR

    if page.compression == COMPRESSION.JPEG and page.samplesperpixel == 3 and planes == 1:
        ycbcr = jpeg_is_ycbcr(extents, tagged_ycbcr, trust_markers=page.parent.is_ome)  # Bio-Formats tags YCbCr as RGB
        return CodedLevel(*shape, extents, "jpeg", ycbcr, page.jpegtables)
    if page.compression in JPEG2000 and planes == 1:
        ycbcr = page.compression == APERIO_YCBCR or (tagged_ycbcr and page.compression != COMPRESSION.APERIO_JP2000_RGB)
        return CodedLevel(*shape, extents, "jpeg2000", ycbcr)
    if tagged_ycbcr or page.compression not in TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise SlideError(f"its compression ({name}{', YCbCr' if tagged_ycbcr else ''}) is not supported")
    if page.is_final and not page.is_tiled:
        if lengths.sum() < width * height * page.samplesperpixel:
            raise SlideError(
                f"its header claims {width:,} x {height:,} px, but it holds {lengths.sum():,} bytes of them"
            )
        return RawLevel(width, height, width, BAND_ROWS, downsample, extents, planes, page.samplesperpixel // planes)
    level = PackedLevel(*shape, extents, page)
    if len(offsets) != planes * level.chunks:
        raise SlideError("its table of stored tiles is damaged")
    return level
