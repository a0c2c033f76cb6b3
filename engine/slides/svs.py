"""Write pixels as an Aperio-style pyramid: for the sample, `doctor`, the tests and the benchmarks."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import Image
from tifffile import TiffWriter

from slidewise.kernels import jpeg

RGB_QUALITY = 75
TABLE_MARKERS = (0xDB, 0xC4)  # quantisation and Huffman
CODECS: dict[str, dict[str, Any]] = {
    "jpeg-rgb": {  # its tiles come from `aperio_tile`
        "compression": "jpeg",
        "compressionargs": {"outcolorspace": "rgb"},
        "subsampling": (1, 1),
    },
    "jpeg-ycbcr": {"compression": "jpeg", "compressionargs": {"level": 80}, "subsampling": (2, 2)},
    "jpeg2000": {"compression": 33005, "compressionargs": {"level": 35, "codecformat": "j2k"}},
    "deflate": {"compression": "zlib"},
    "lzw": {"compression": "lzw"},
}


def write_svs(
    path: Path,
    pixels: np.ndarray,
    mpp: float | str,
    codec: str = "jpeg-ycbcr",
    *,
    size: tuple[int, int] | None = None,
    chunk: int = 240,
    downsamples: Sequence[int] = (1, 4, 16),
    note: str = "synthetic",
) -> Path:
    """Write a slide, and return its path.

    Args:
        path: The file to write.
        pixels: (H, W, 3) uint8.
        mpp: The microns per pixel that the file states.
        codec: A key of `CODECS`.
        size: The slide's width and height. Beyond `pixels`, it is filled with their mirror images.
        chunk: The side of a stored tile.
        downsamples: The factor of each level.
        note: Goes into the file's description.
    """
    image = Image.fromarray(pixels)
    width, height = size or image.size
    with TiffWriter(path, bigtiff=width * height > 2**30) as writer:
        for factor in downsamples:
            w = width // factor
            h = height // factor
            chunks = mirrored_chunks(np.asarray(image.reduce(factor)), w, h, chunk)
            as_aperio = codec == "jpeg-rgb"
            writer.write(
                map(aperio_tile, chunks) if as_aperio else chunks,
                jpegtables=aperio_tables() if as_aperio else None,
                shape=(h, w, 3),
                dtype="uint8",
                tile=(chunk, chunk),
                photometric="rgb",
                metadata=None,
                description=f"Aperio Image Library, {note}\n{w}x{h} ({chunk}x{chunk}) {codec}|MPP = {mpp}",
                **CODECS[codec],
            )
    return path


def rgb_jpeg(pixels: np.ndarray) -> bytes:
    """A JPEG stream that keeps red, green and blue as they are. Its tables do not depend on the pixels."""
    return bytes(imagecodecs.jpeg8_encode(pixels, RGB_QUALITY, colorspace="rgb", outcolorspace="rgb", optimize=False))


def aperio_tables() -> bytes:
    """The tables that all the tiles from `aperio_tile` share."""
    stream = rgb_jpeg(np.zeros((8, 8, 3), np.uint8))
    tables = [stream[start:end] for marker, start, end in jpeg.segments(stream) if marker in TABLE_MARKERS]
    return b"".join([jpeg.SOI, *tables, jpeg.EOI])


def aperio_tile(pixels: np.ndarray) -> bytes:
    """A tile as Aperio's scanners store RGB: without tables, and with nothing in it that tells it from YCbCr.

    Its components are named 0, 1 and 2. A decoder would recognise the usual R, G and B, and so pass a test that real
    slides fail.
    """
    stream = rgb_jpeg(pixels)
    frame = bytearray(jpeg.frame(stream))
    frame[10::3] = range(3)
    *_, (_, _, scan_start) = jpeg.segments(stream)
    scan = bytearray(stream[scan_start:])
    scan[5:11:2] = range(3)
    return jpeg.SOI + frame + scan


def mirrored_chunks(pixels: np.ndarray, width: int, height: int, chunk: int) -> Iterator[np.ndarray]:
    """The stored tiles of a level, row by row, with `pixels` mirrored as often as is needed to fill it."""
    rows = mirrored_range(pixels.shape[0], height + chunk)
    columns = mirrored_range(pixels.shape[1], width + chunk)
    for y in range(0, height, chunk):
        band = pixels[rows[y : y + chunk]]
        for x in range(0, width, chunk):
            yield band.take(columns[x : x + chunk], axis=1)


def mirrored_range(count: int, length: int) -> np.ndarray:
    """At least `length` numbers that run from 0 to `count` - 1, back again, and so on."""
    return np.pad(np.arange(count), (0, max(0, length - count)), "symmetric")
