"""One TIFF page as a level, whatever its compression and layout."""

from dataclasses import dataclass

import numpy as np
from tifffile import COMPRESSION, DATATYPE, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffPage

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import WHITE, XY, Level, check_size, not_brightfield
from slidewise.engine.slides.stored import CodedLevel, Extents, StoredLevel, jpeg2000_is_ycbcr, jpeg_is_ycbcr
from slidewise.kernels import jpeg, jpeg2000

APERIO_YCBCR = COMPRESSION.APERIO_JP2000_YCBC
JPEG2000 = (APERIO_YCBCR, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG_2000_LOSSY, COMPRESSION.JPEG2000)
OTHER_IMAGES = (COMPRESSION.WEBP, COMPRESSION.JPEGXL, COMPRESSION.JPEGXL_DNG, COMPRESSION.PNG, COMPRESSION.JPEGXR)
WHOLE: dict[int, str] = {DATATYPE.SHORT: "u2", DATATYPE.LONG: "u4", DATATYPE.LONG8: "u8"}
BAND_ROWS = 64


@dataclass(eq=False)
class PackedLevel(StoredLevel):
    """Deflate, LZW and the other compressions that tifffile knows, interleaved or one plane per colour."""

    page: TiffPage

    def decode(self, index: int) -> np.ndarray:
        pieces = range(index, len(self.extents.offsets), self.chunks)
        return join_planes([np.atleast_3d(self.decode_piece(piece)) for piece in pieces], self.page)

    def decode_piece(self, piece: int) -> np.ndarray:
        """tifffile bounds what a stream of bytes may expand to, but not what an image may."""
        page, data = self.page, self.extents[piece]
        if page.compression in JPEG2000:
            return jpeg2000.decode(data, False, self.chunk_px)
        if page.compression in OTHER_IMAGES:
            return TIFF.DECOMPRESSORS[page.compression](data, out=bytearray(4 * self.chunk_px))
        if page.compression == COMPRESSION.JPEG:
            if page.planarconfig == PLANARCONFIG.SEPARATE:
                return jpeg.decode(jpeg.header(page.jpegtables, False) + jpeg.body(data), self.chunk_px)[..., 0]
            jpeg.check_frame(data, self.chunk_px)
        return np.asarray(page.decode(data, piece, jpegtables=page.jpegtables)[0])[0]


@dataclass(eq=False)
class RawLevel(Level):
    """Uncompressed rows that follow one another, read in bands however large the file's own strips are."""

    extents: Extents
    page: TiffPage

    def decode(self, index: int) -> np.ndarray:
        _, top = self.origin(index)
        planes, *_, samples = self.page.shaped
        rows, row_bytes = min(self.chunk_height, self.height - top), self.width * samples
        starts = (self.extents.offsets.item(0) + (plane * self.height + top) * row_bytes for plane in range(planes))
        bands = (np.frombuffer(self.extents.read(at, rows * row_bytes), np.uint8) for at in starts)
        return join_planes([band.reshape(rows, self.width, samples) for band in bands], self.page)


def join_planes(planes: list[np.ndarray], page: TiffPage) -> np.ndarray:
    pixels = np.concatenate(planes, axis=-1)
    if pixels.shape[2] == 4 and tuple(page.extrasamples) == (EXTRASAMPLE.ASSOCALPHA,):  # already multiplied by alpha
        return np.minimum(pixels[..., :3], pixels[..., 3:]) + (WHITE - pixels[..., 3:])
    return pixels


def check_brightfield(page: TiffPage) -> None:
    if page.dtype != np.uint8 or page.bitspersample != 8:
        raise not_brightfield(f"it has {page.bitspersample}-bit samples")
    if page.samplesperpixel not in (3, 4) or page.photometric not in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
        colours = getattr(page.photometric, "name", page.photometric)
        raise not_brightfield(f"it has {page.samplesperpixel} channel(s) a page, tagged {colours}")
    if page.samplesperpixel == 4 and tuple(page.extrasamples) == (0,):
        raise not_brightfield("it has a fourth channel that is not transparency")


def tile_tables(page: TiffPage) -> tuple[tuple[int, int, np.dtype], ...]:
    tags = [tag for name in ("TileOffsets", "TileByteCounts") if (tag := page.tags.get(name)) and tag.dtype in WHOLE]
    return tuple((t.valueoffset, t.count, np.dtype(page.parent.byteorder + WHOLE[t.dtype])) for t in tags if tags[1:])


def page_level(page: TiffPage, downsample: XY) -> Level:
    check_size(page.imagewidth, page.imagelength)
    check_brightfield(page)
    offsets, lengths = (np.array(values, np.uint64) for values in (page.dataoffsets, page.databytecounts))
    extents = Extents(page.parent.filehandle.fileno(), offsets, lengths, tile_tables(page))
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
        if not page.parent.pages.first.description.startswith("Aperio"):  # Bio-Formats stores RGB under Aperio's code
            ycbcr = jpeg2000_is_ycbcr(extents, ycbcr)
        return CodedLevel(*shape, extents, "jpeg2000", ycbcr)
    unbounded = page.compression in TIFF.IMAGE_COMPRESSIONS - {COMPRESSION.JPEG, *JPEG2000, *OTHER_IMAGES}
    if tagged_ycbcr or unbounded or page.compression not in TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise SlideError(f"its compression ({name}{', YCbCr' if tagged_ycbcr else ''}) is not supported")
    if page.is_final and not page.is_tiled:
        if lengths.sum() < width * height * page.samplesperpixel:
            raise SlideError(
                f"its header claims {width:,} x {height:,} px, but it holds {lengths.sum():,} bytes of them"
            )
        return RawLevel(width, height, width, BAND_ROWS, downsample, extents, page)
    level = PackedLevel(*shape, extents, page)
    if len(offsets) != planes * level.chunks:
        raise SlideError("its table of stored tiles is damaged")
    return level
