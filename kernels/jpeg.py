"""Decode JPEG strictly, and turn a slide's stored JPEG tile into a stream that any decoder reads rightly."""

from collections.abc import Iterator

import imagecodecs
import numpy as np
import simplejpeg

SOI = b"\xff\xd8"  # start of image
EOI = b"\xff\xd9"  # end of image
JFIF = 0xE0
ADOBE = 0xEE
SCAN = 0xDA
FRAMES = (0xC0, 0xC1, 0xC2)
ADOBE_HEADER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"


def segments(stream: bytes) -> Iterator[tuple[int, int, int]]:
    """The marker, start and end of each segment before the compressed pixels."""
    start = len(SOI)
    while start + 4 <= len(stream) and stream[start] == 0xFF and stream[start + 1] != SCAN:
        if stream[start + 1] == 0xFF:  # a marker may be preceded by fill bytes
            start += 1
            continue
        end = start + 2 + (stream[start + 2] << 8 | stream[start + 3])
        yield stream[start + 1], start, end
        start = end


def frame(stream: bytes) -> bytes:
    """The segment that gives the size and the components."""
    return next((stream[start:end] for marker, start, end in segments(stream) if marker in FRAMES), b"")


def sampling(stream: bytes) -> bytes:
    """One byte per component: its horizontal and vertical sampling factors."""
    return frame(stream)[11::3]


def declares_ycbcr(stream: bytes) -> bool:
    """Whether the stream's own markers say that it holds YCbCr."""
    markers = {marker: stream[start:end] for marker, start, end in segments(stream)}
    if ADOBE in markers:
        return markers[ADOBE].endswith(b"\x01")
    return JFIF in markers


def header(tables: bytes | None, ycbcr: bool) -> bytes:
    """The start of a stream that states its colour space, which Aperio's tiles do not, and holds the shared tables."""
    return SOI + ADOBE_HEADER + bytes([ycbcr]) + (b"" if tables is None else body(tables).removesuffix(EOI))


def body(stream: bytes) -> bytes:
    """What follows a `header`: the stream less its start marker and its own claims about colour."""
    if not stream.startswith(SOI):
        raise ValueError("not a JPEG stream")
    kept = []
    position = len(SOI)
    for marker, start, end in segments(stream):
        if marker in (JFIF, ADOBE):
            kept.append(stream[position:start])
            position = end
    return b"".join((*kept, stream[position:]))


def decode(stream: bytes, limit_px: int) -> np.ndarray:
    """(H, W, 3) uint8. Raises on damage that libjpeg would otherwise fill with made-up pixels."""
    try:
        return simplejpeg.decode_jpeg(stream, strict=True, buffer=np.empty(3 * limit_px, np.uint8))
    except ValueError as error:
        check_frame(stream, limit_px)
        if "subsampling level" not in str(error):
            raise
    return imagecodecs.jpeg8_decode(stream)  # rare sampling factors, such as 4x2, have no strict decoder


def decode_into(stream: np.ndarray, out: np.ndarray) -> bool:
    """Decode uint8 bytes straight into (H, W, 3) uint8. False if they are damaged, unusual or of another size."""
    try:
        return simplejpeg.decode_jpeg(stream, strict=True, buffer=out).shape == out.shape
    except ValueError:
        return False


def check_frame(stream: bytes, limit_px: int) -> None:
    """What can be told without decoding: that the image has an end, and will fit."""
    found = frame(stream)
    height = int.from_bytes(found[5:7])
    width = int.from_bytes(found[7:9])
    if not 0 < width * height <= limit_px:
        raise ValueError(f"a JPEG stream claims {width:,} x {height:,} px")
    if not stream.rstrip(b"\0").endswith(EOI):
        raise ValueError("a JPEG stream is truncated")
