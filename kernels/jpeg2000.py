"""Decode JPEG 2000 tiles, which slides store as RGB or as YCbCr without saying so in the stream."""

import imagecodecs
import numpy as np

CODESTREAM = b"\xff\x4f\xff\x51"
COMPONENTS_AT = 42  # three bytes each: depth, horizontal step, vertical step


def sampling(stream: bytes) -> bytes:
    """The horizontal and vertical steps of the second component."""
    return stream[COMPONENTS_AT + 4 : COMPONENTS_AT + 6]


def decode(stream: bytes, ycbcr: bool) -> np.ndarray:
    """(H, W, 3) uint8 RGB."""
    pixels = imagecodecs.jpeg2k_decode(stream, numthreads=1)
    # OpenJPEG converts by itself when the chroma is subsampled, and when a JP2 wrapper names the colour space.
    if ycbcr and stream.startswith(CODESTREAM) and sampling(stream) == b"\x01\x01":
        return ycbcr_to_rgb(pixels)
    return pixels


def ycbcr_to_rgb(pixels: np.ndarray) -> np.ndarray:
    luma, blue, red = np.moveaxis(pixels, -1, 0) - np.array([0, 128, 128], np.float32)[:, None, None]
    rgb = np.stack([luma + 1.402 * red, luma - 0.34414 * blue - 0.71414 * red, luma + 1.772 * blue], axis=-1)
    return rgb.round().clip(0, 255).astype(np.uint8)
