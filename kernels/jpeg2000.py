"""Decode JPEG 2000 tiles, which slides store as RGB or as YCbCr without saying so in the stream."""

import struct
from functools import cache

import imagecodecs
import numpy as np

from slidewise.kernels import jpeg

CODESTREAM = b"\xff\x4f\xff\x51"
SIZES = struct.Struct(">8x8IH")  # the image's far corner and origin, its own tiles' size and origin, its components
CODING_STYLE = 0x52
MAX_OWN_TILES = 1024  # OpenJPEG sets aside memory for each before it reads any
LOST_SECTOR = bytes(512)  # the format has no checksum, and OpenJPEG decodes zeros into made-up pixels
HALVED = (b"\x02\x01", b"\x02\x02")
WIDE_STEP, WIDE_MIDDLE = 32, 2**15  # where a palette puts 8-bit samples among 16 bits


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
    right, bottom, left, top, *_, components = SIZES.unpack_from(stream)
    if components != 3 or stream[SIZES.size : SIZES.size + 9 : 3] != b"\x07" * 3:
        raise ValueError("a JPEG 2000 stream is not 8-bit colour")
    image = box(b"ihdr", struct.pack(">IIH4B", bottom - top, right - left, 3, 7, 7, 0, 0))
    wrapped = box(b"jP  ", b"\r\n\x87\n") + box(b"ftyp", b"jp2 \0\0\0\0jp2 ") + box(b"jp2h", image + widening())
    wide = imagecodecs.jpeg2k_decode(wrapped + box(b"jp2c", stream), numthreads=1)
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
    return box(b"colr", struct.pack(">3BI", 1, 0, 0, 18)) + palette + mapping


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
