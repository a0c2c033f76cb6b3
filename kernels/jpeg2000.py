"""Decode JPEG 2000 tiles, which slides store as RGB or as YCbCr without saying so in the stream."""

import struct
from functools import cache

import imagecodecs
import numpy as np

from slidewise.kernels import jpeg

CODESTREAM = b"\xff\x4f\xff\x51"
SIZES = struct.Struct(">8x8IH")  # the image's far corner and origin, its own tiles' size and origin, its components
CODING_STYLE = 0x52
TILE_PART = b"\xff\x90\x00\x0a"
YCBCR_BOX = struct.pack(">I4s3BI", 15, b"colr", 1, 0, 0, 18)
MAX_OWN_TILES = 1024  # OpenJPEG sets aside memory for each before it reads any
LOST_SECTOR = bytes(512)  # the format has no checksum, and OpenJPEG decodes zeros into made-up pixels
HALVED = (b"\x02\x01", b"\x02\x02")
# where a palette puts 8-bit samples among 16 bits
WIDE_STEP = 32
WIDE_MIDDLE = 2**15


def codestream(stream: bytes) -> bytes:
    """The stream without its JP2 wrapper, if it has one."""
    return stream[max(0, stream.find(CODESTREAM)) :]


def sampling(stream: bytes) -> bytes:
    """The horizontal and vertical steps of the second component."""
    return codestream(stream)[SIZES.size + 4 : SIZES.size + 6]


def transforms_colour(stream: bytes) -> bool:
    """Whether the stream has a colour transform of its own, which the decoder undoes."""
    stream = codestream(stream)
    styles = (stream[start:end] for marker, start, end in jpeg.segments(stream) if marker == CODING_STYLE)
    return next(styles, b"")[8:9] == b"\x01"


def check_header(stream: bytes, limit_px: int) -> None:
    """Raise ValueError for what can be told without decoding: a stream that will not fit, or has a zeroed part."""
    if not stream.startswith(CODESTREAM) or len(stream) < SIZES.size:
        raise ValueError("not a JPEG 2000 stream")
    right, bottom, left, top, step_x, step_y, _, _, components = SIZES.unpack_from(stream)
    width = right - left
    height = bottom - top
    if not 0 < width * height <= limit_px or components > 4 or width * height > MAX_OWN_TILES * step_x * step_y:
        raise ValueError(f"a JPEG 2000 stream claims {width:,} x {height:,} px in {components} components")
    if LOST_SECTOR in stream[: stream.rfind(jpeg.EOI)]:
        raise ValueError("part of a JPEG 2000 stream is zeroed")


def looks_sound(stream: bytes, width: int, height: int) -> bool:
    """Whether a bare stream is 8-bit colour of this size, passes `check_header`, and has all its parts."""
    try:
        check_header(stream, width * height)
    except ValueError:
        return False
    if size_of(stream) != (width, height) or not is_eight_bit_colour(stream):
        return False
    at = 2
    while stream[at : at + 1] == b"\xff" and not stream.startswith(TILE_PART, at):
        at += 2 + int.from_bytes(stream[at + 2 : at + 4])
    if not stream.startswith(TILE_PART, at):
        return False
    while stream.startswith(TILE_PART, at):
        length = int.from_bytes(stream[at + 6 : at + 10])
        if not length:  # the last part need not state its length
            return stream.rstrip(b"\0").endswith(jpeg.EOI)
        at += length
    return stream.startswith(jpeg.EOI, at)


def size_of(stream: bytes) -> tuple[int, int]:
    """The width and height of a bare stream."""
    right, bottom, left, top, *_ = SIZES.unpack_from(stream)
    return right - left, bottom - top


def is_eight_bit_colour(stream: bytes) -> bool:
    """Whether a bare stream has three components of eight bits."""
    return SIZES.unpack_from(stream)[-1] == 3 and stream[SIZES.size : SIZES.size + 9 : 3] == b"\x07" * 3


def with_colour_space(stream: bytes, ycbcr: bool) -> bytes:
    """A bare stream in the form that tells any decoder its colours. Decoders take it for RGB, so YCbCr is wrapped."""
    return wrap(stream, YCBCR_BOX) if ycbcr or sampling(stream) in HALVED else stream


def wrap(stream: bytes, colour_boxes: bytes) -> bytes:
    """A bare stream of 8-bit colour as a JP2 file, with these boxes in its header."""
    width, height = size_of(stream)
    image = box(b"ihdr", struct.pack(">IIH4B", height, width, 3, 7, 7, 0, 0))
    signature = box(b"jP  ", b"\r\n\x87\n") + box(b"ftyp", b"jp2 \0\0\0\0jp2 ")
    return signature + box(b"jp2h", image + colour_boxes) + box(b"jp2c", stream)


def decode(stream: bytes, ycbcr: bool, limit_px: int) -> np.ndarray:
    """(H, W, 3) uint8 RGB, or as many channels as the stream has."""
    bare = codestream(stream)
    check_header(bare, limit_px)
    if sampling(bare) in HALVED:
        return ycbcr_to_rgb(*subsampled_planes(bare))
    pixels = imagecodecs.jpeg2k_decode(stream, numthreads=1)
    # A JP2 wrapper names the colour space, and then imagecodecs converts by itself.
    return ycbcr_to_rgb(*np.moveaxis(pixels, -1, 0)) if ycbcr and stream.startswith(CODESTREAM) else pixels


def subsampled_planes(stream: bytes) -> list[np.ndarray]:
    """Y, Cb and Cr, each (H, W) uint8.

    imagecodecs insists on turning these into RGB, and truncates where OpenSlide rounds, which moves embeddings.
    Behind a palette that widens them to 16 bits its conversion loses nothing, and is undone here.
    """
    if not is_eight_bit_colour(stream):
        raise ValueError("a JPEG 2000 stream is not 8-bit colour")
    wide = imagecodecs.jpeg2k_decode(wrap(stream, widening()), numthreads=1)
    red, green, blue = (wide[..., channel].astype(np.float32) for channel in range(3))
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    centred = (luma - WIDE_MIDDLE, (blue - luma) / 1.772, (red - luma) / 1.402)
    return [(plane / WIDE_STEP + 128.5).astype(np.uint8) for plane in centred]


def box(kind: bytes, content: bytes) -> bytes:
    """One box of a JP2 wrapper."""
    return struct.pack(">I4s", 8 + len(content), kind) + content


@cache
def widening() -> bytes:
    """The JP2 boxes that say: YCbCr, with each component looked up in a palette of 16-bit values."""
    values = (WIDE_MIDDLE + WIDE_STEP * np.arange(-128, 128)).repeat(3).astype(">u2")
    palette = box(b"pclr", struct.pack(">H4B", 256, 3, 15, 15, 15) + values.tobytes())
    mapping = box(b"cmap", b"".join(struct.pack(">HBB", component, 1, component) for component in range(3)))
    return YCBCR_BOX + palette + mapping


def ycbcr_to_rgb(luma: np.ndarray, blue: np.ndarray, red: np.ndarray) -> np.ndarray:
    """Three (H, W) uint8 -> (H, W, 3) uint8."""
    if luma.dtype != np.uint8:
        raise ValueError("a JPEG 2000 stream is not 8-bit colour")
    pixels = chroma_terms().take(blue.astype(np.uint16) << 8 | red, axis=0) + np.stack([luma] * 3, axis=-1)
    return pixels.clip(0, 255).astype(np.uint8)


@cache
def chroma_terms() -> np.ndarray:
    """(65536, 3) int16: what each Cb and Cr add to the luma, rounded as OpenSlide does."""
    blue, red = np.mgrid[-128:128, -128:128].reshape(2, -1)
    terms = np.stack([1.402 * red, -0.34414 * blue - 0.71414 * red, 1.772 * blue], axis=-1)
    return np.trunc(terms + np.copysign(0.5, terms)).astype(np.int16)
