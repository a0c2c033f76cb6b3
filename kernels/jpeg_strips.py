"""Stack JPEG tiles into one tall JPEG image without decoding them, so that a decoder takes many tiles in one call.

A restart marker makes a decoder forget what came before, just as the start of a new stream does. So tiles that share a
header can follow one another under a header that is as tall as all of them, with such a marker between each two. The
pixels are exactly the same, unless the colours are subsampled vertically: those would be blended across the seams.
"""

import numpy as np

from slidewise.kernels.jpeg import SCAN
from slidewise.kernels.jpeg_walk import (
    BASELINE,
    END,
    FIRST_RESTART,
    RESTART_INTERVAL,
    copy_to,
    kernel,
    word_at,
)

MAX_HEIGHT_PX = 16_384  # that the JPEG engine of NVIDIA's cards takes
MAX_UNITS = 65_535  # between two restart markers
FRAME_BYTES = 19  # of a segment for three colours, with its marker
SCAN_BYTES = 14


@kernel
def _read_header(stream: np.ndarray, width: int, height: int) -> tuple[int, int, int]:
    """Where the frame and the scan start, and how many units (MCUs) the tile has. That is 0 if it cannot be stacked."""
    frame = 0
    at = 2
    while at + SCAN_BYTES <= len(stream) and stream[at] == 0xFF and stream[at + 1] not in (SCAN, RESTART_INTERVAL):
        if stream[at + 1] == BASELINE and word_at(stream, at + 2) == FRAME_BYTES - 2:
            frame = at
        at += 2 + word_at(stream, at + 2)
    if not frame or at + SCAN_BYTES > len(stream) or word_at(stream, at) != 0xFF00 | SCAN or stream[at + 4] != 3:
        return 0, 0, 0
    if word_at(stream, at + 2) != SCAN_BYTES - 2:
        return 0, 0, 0
    if word_at(stream, frame + 5) != height or word_at(stream, frame + 7) != width or height % 8:
        return 0, 0, 0
    if stream[frame + 11] not in (0x11, 0x21) or stream[frame + 14] != 0x11 or stream[frame + 17] != 0x11:
        return 0, 0, 0
    unit_width = 8 * np.int64(stream[frame + 11] >> 4)
    units = -(-width // unit_width) * (height // 8)
    return frame, at, int(units) if units <= MAX_UNITS else 0


@kernel
def _coded_bytes(stream: np.ndarray, header: np.ndarray) -> np.ndarray:
    """What lies between this header and the end marker. It is empty if the stream lacks either."""
    stop = len(stream)
    while stop and stream[stop - 1] == 0:  # padding, as in DICOM
        stop -= 1
    if stop < len(header) + 2 or word_at(stream, stop - 2) != 0xFF00 | END:
        return stream[:0]
    for at in range(len(header)):
        if stream[at] != header[at]:
            return stream[:0]
    return stream[len(header) : stop - 2]


@kernel
def _put_word(target: np.ndarray, at: int, word: int) -> int:
    target[at] = word >> 8
    target[at + 1] = word & 255
    return at + 2


@kernel
def join_strips(
    streams: np.ndarray, spans: np.ndarray, width: int, height: int, tiles_each: int
) -> tuple[np.ndarray, np.ndarray]:
    """The strips in one uint8 array, and the (n, 2) span of each. There are none unless all the tiles can be stacked.

    Args:
        streams: From `join_streams`.
        spans: (n, 2) int64: where each tile's stream starts and stops. There must be at least one.
        width: The width that each tile must have, in pixels.
        height: The height that each must have.
        tiles_each: The number of tiles in a strip. The last strip may have fewer.
    """
    first = streams[spans[0, 0] : spans[0, 1]]
    frame, scan, units = _read_header(first, width, height)
    header = first[: scan + SCAN_BYTES]
    strips = np.empty((spans[:, 1] - spans[:, 0]).sum() + 6 * len(spans), np.uint8)
    strip_spans = np.empty((-(-len(spans) // tiles_each), 2), np.int64)
    if not units:
        return strips[:0], strip_spans[:0]
    filled = 0
    for number in range(len(strip_spans)):
        tiles = spans[number * tiles_each : (number + 1) * tiles_each]
        start = filled
        filled = copy_to(header[:scan], strips, filled)
        _put_word(strips, start + frame + 5, height * len(tiles))
        for word in (0xFF00 | RESTART_INTERVAL, 4, units):
            filled = _put_word(strips, filled, word)
        filled = copy_to(header[scan:], strips, filled)
        for row in range(len(tiles)):
            coded = _coded_bytes(streams[tiles[row, 0] : tiles[row, 1]], header)
            if not len(coded):
                return strips[:0], strip_spans[:0]
            filled = copy_to(coded, strips, filled)
            filled = _put_word(strips, filled, 0xFF00 | (END if row == len(tiles) - 1 else FIRST_RESTART + row % 8))
        strip_spans[number] = start, filled
    return strips, strip_spans
