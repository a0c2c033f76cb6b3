"""One TIFF page as a level, whatever its compression and layout."""

from dataclasses import dataclass, replace

import numpy as np
from tifffile import COMPRESSION, DATATYPE, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffPage

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import WHITE, XY, Level, check_size, not_brightfield
from slidewise.engine.slides.colours import holds_ycbcr
from slidewise.engine.slides.planes import default_plane
from slidewise.engine.slides.stored import CodedLevel, Extents, StoredLevel, spread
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
    ycbcr: bool = False

    def decode(self, index: int) -> np.ndarray:
        pieces = range(index, len(self.extents.offsets), self.chunks)
        pixels = join_planes([np.atleast_3d(self.decode_piece(piece)) for piece in pieces], self.page)
        return jpeg2000.ycbcr_to_rgb(*np.moveaxis(pixels, -1, 0)) if self.ycbcr else pixels

    def decode_piece(self, piece: int) -> np.ndarray:
        """tifffile bounds what a stream of bytes may expand to, but not what an image may."""
        page = self.page
        data = self.extents[piece]
        if page.compression in JPEG2000:
            return jpeg2000.decode(data, False, self.chunk_px)
        if page.compression in OTHER_IMAGES:
            return TIFF.DECOMPRESSORS[page.compression](data, out=bytearray(4 * self.chunk_px))
        if page.compression == COMPRESSION.JPEG:
            if page.planarconfig == PLANARCONFIG.SEPARATE or page.samplesperpixel == 1:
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
        rows = min(self.chunk_height, self.height - top)
        row_bytes = self.width * samples
        starts = (self.extents.offsets.item(0) + (plane * self.height + top) * row_bytes for plane in range(planes))
        bands = (np.frombuffer(self.extents.read(at, rows * row_bytes), np.uint8) for at in starts)
        return join_planes([band.reshape(rows, self.width, samples) for band in bands], self.page)


@dataclass(eq=False)
class ChannelsLevel(Level):
    """Red, green and blue, each on a grey page of its own."""

    channels: list[Level]

    def is_absent(self, index: int) -> bool:
        return all(channel.is_absent(index) for channel in self.channels)

    def decode(self, index: int) -> np.ndarray:
        return np.concatenate([channel.decode(index) for channel in self.channels], axis=-1)


def join_planes(planes: list[np.ndarray], page: TiffPage) -> np.ndarray:
    """Each (h, w, samples) -> (h, w, all samples). Transparency that is already multiplied in is laid on white."""
    pixels = np.concatenate(planes, axis=-1)
    if pixels.shape[2] == 4 and tuple(page.extrasamples) == (EXTRASAMPLE.ASSOCALPHA,):  # already multiplied by alpha
        return np.minimum(pixels[..., :3], pixels[..., 3:]) + (WHITE - pixels[..., 3:])
    return pixels


def check_eight_bits(page: TiffPage) -> None:
    """Refuse a page whose samples are not 8-bit."""
    if page.dtype != np.uint8 or page.bitspersample != 8:
        raise not_brightfield(f"it has {page.bitspersample}-bit samples")


def check_colour_page(page: TiffPage) -> None:
    """Refuse a page that is not 8-bit colour, with or without transparency."""
    check_eight_bits(page)
    if page.samplesperpixel not in (3, 4) or page.photometric not in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
        colours = getattr(page.photometric, "name", page.photometric)
        raise not_brightfield(f"it has {page.samplesperpixel} channel(s) a page, tagged {colours}")
    if page.samplesperpixel == 4 and tuple(page.extrasamples) == (0,):
        raise not_brightfield("it has a fourth channel that is not transparency")


def page_level(page: TiffPage, downsample: XY) -> Level:
    """A colour page as a level."""
    check_size(page.imagewidth, page.imagelength)
    check_colour_page(page)
    if colour_planes(page) > 1:
        return packed_level(page, downsample)
    geometry = page_geometry(page, downsample)
    if page.compression == COMPRESSION.JPEG and page.samplesperpixel == 3:
        tagged_ycbcr = page.photometric == PHOTOMETRIC.YCBCR
        return CodedLevel(*geometry, page_extents(page), "jpeg", tagged_ycbcr, page.jpegtables).with_true_colours()
    if page.compression in JPEG2000:
        ycbcr = jpeg2000_tag_says_ycbcr(page)
        level = CodedLevel(*geometry, page_extents(page), "jpeg2000", bool(ycbcr))
        return level.with_true_colours() if ycbcr is None else level
    return packed_level(page, downsample)


def channels_level(pages: list[TiffPage], downsample: XY) -> Level:
    """Three grey pages, in the order red, green, blue, as one level."""
    for page in pages:
        check_size(page.imagewidth, page.imagelength)
        check_eight_bits(page)
        if page.samplesperpixel != 1 or page.photometric != PHOTOMETRIC.MINISBLACK:
            raise not_brightfield("its three channels are not plain grey pages")
    channels = [packed_level(page, downsample) for page in pages]
    shapes = {(level.width, level.height, level.chunk_width, level.chunk_height) for level in channels}
    if len(shapes) > 1:
        raise SlideError("its three channels are stored in pieces of different sizes")
    return ChannelsLevel(*shapes.pop(), downsample, channels)


def jpeg2000_tag_says_ycbcr(page: TiffPage) -> bool | None:
    """None where writers disagree: Bio-Formats stores RGB under 33003 and 33004, and libvips either under 33004."""
    if page.compression == COMPRESSION.APERIO_JP2000_RGB:
        return False
    if page.compression == APERIO_YCBCR and page.parent.pages.first.description.startswith("Aperio"):
        return True
    if page.compression == COMPRESSION.JPEG2000 and page.photometric == PHOTOMETRIC.RGB:
        return False
    return None


def packed_level(page: TiffPage, downsample: XY) -> Level:
    """A page that is not a plain grid of colour JPEG or JPEG 2000 tiles."""
    tagged_ycbcr = page.photometric == PHOTOMETRIC.YCBCR
    is_planar_image = colour_planes(page) == 3 and page.compression in (COMPRESSION.JPEG, *JPEG2000)
    unbounded = page.compression in TIFF.IMAGE_COMPRESSIONS - {COMPRESSION.JPEG, *JPEG2000, *OTHER_IMAGES}
    if (tagged_ycbcr and not is_planar_image) or unbounded or page.compression not in TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise SlideError(f"its compression ({name}{', YCbCr' if tagged_ycbcr else ''}) is not supported")

    extents = page_extents(page)
    width = page.imagewidth
    height = page.imagelength
    if page.is_final and not page.is_tiled and page.imagedepth == 1:
        stored_bytes = extents.lengths.sum()
        if stored_bytes < width * height * page.samplesperpixel:
            raise SlideError(
                f"its header claims {width:,} x {height:,} px, but it holds {stored_bytes:,} bytes of them"
            )
        return RawLevel(width, height, width, BAND_ROWS, downsample, extents, page)
    level = PackedLevel(*page_geometry(page, downsample), extents, page)
    if len(extents.offsets) != colour_planes(page) * level.chunks:
        raise SlideError("its table of stored tiles is damaged")
    if tagged_ycbcr:  # Bio-Formats gives this tag to planes of red, green and blue
        present = np.flatnonzero(extents.lengths[: level.chunks])
        return replace(level, ycbcr=holds_ycbcr(level.decode, spread(present)))
    return level


def colour_planes(page: TiffPage) -> int:
    """1 where the samples of a pixel lie together, and otherwise their number."""
    return page.samplesperpixel if page.planarconfig == PLANARCONFIG.SEPARATE else 1


def page_geometry(page: TiffPage, downsample: XY) -> tuple[int, int, int, int, XY]:
    """The first fields of a `Level`. A strip is a chunk as wide as the page."""
    if page.is_tiled:
        return page.imagewidth, page.imagelength, page.tilewidth, page.tilelength, downsample
    return page.imagewidth, page.imagelength, page.imagewidth, min(page.rowsperstrip, page.imagelength), downsample


def page_extents(page: TiffPage) -> Extents:
    """Where the page's tiles or strips lie. Of a page with depth, only those of the default focal plane."""
    descriptor = page.parent.filehandle.fileno()
    offsets = np.array(page.dataoffsets, np.uint64)
    lengths = np.array(page.databytecounts, np.uint64)
    if page.imagedepth == 1:
        return Extents(descriptor, offsets, lengths, tile_tables(page))
    if page.tiledepth > 1:
        raise SlideError("it is stored in tiles that span several focal planes; save one plane as a file of its own")
    shape = (colour_planes(page), page.imagedepth, -1)
    plane = default_plane(page.imagedepth)
    return Extents(descriptor, offsets.reshape(shape)[:, plane].ravel(), lengths.reshape(shape)[:, plane].ravel())


def tile_tables(page: TiffPage) -> tuple[tuple[int, int, np.dtype], ...]:
    """Where the file lists its tiles' offsets and lengths, for `Extents.reread`. Empty unless both are plain lists."""
    tables = []
    for name in ("TileOffsets", "TileByteCounts"):
        tag = page.tags.get(name)
        if tag is None or tag.dtype not in WHOLE:
            return ()
        tables.append((tag.valueoffset, tag.count, np.dtype(page.parent.byteorder + WHOLE[tag.dtype])))
    return tuple(tables)
