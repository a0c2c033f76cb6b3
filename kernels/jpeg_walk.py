"""Prepare and check many stored JPEG tiles in one call, without holding the interpreter lock.

NVIDIA's decoders turn damaged data into made-up pixels and report nothing. So before one of them gets a tile, its
Huffman codes are followed to their end (ITU-T T.81, annex F), which computes no pixel. After damage, the codes almost
never describe exactly the tile's number of blocks and end exactly at its end marker.
"""

import numpy as np
from numba import njit, uint64

from slidewise.kernels.jpeg import ADOBE, JFIF, SCAN

kernel = njit(nogil=True, cache=True, error_model="numpy")

# Markers
START = 0xD8
END = 0xD9
BASELINE = 0xC0
EXTENDED = 0xC1
HUFFMAN = 0xC4
QUANTISATION = 0xDB
RESTART_INTERVAL = 0xDD
FIRST_RESTART = 0xD0
FIRST_APPLICATION = 0xE0
LAST_APPLICATION = 0xEF
COMMENT = 0xFE

TABLES = 8  # four for the first coefficient of a block (DC), then four for the others (AC)
CODE_BITS = 16  # the longest code
SHORT_BITS = 10  # codes up to this length are looked up in a table that is small enough to stay in the cache
MAX_BLOCKS = 10  # in one unit (MCU), which the scan repeats
END_OF_BLOCK = 128  # as a step, it passes the end of any block by more than a run of zeros can
PADDING_BYTES = 512  # more than the longest block, so that the walk need look for the data's end only between blocks


@kernel
def word_at(data: np.ndarray, at: int) -> int:
    """Two bytes as a number, the high one first."""
    return int(np.int64(data[at]) << 8 | np.int64(data[at + 1]))


@kernel
def copy_to(source: np.ndarray, target: np.ndarray, at: int) -> int:
    """A plain loop, which Numba makes many times faster than assigning to a slice. Returns where the copy ends."""
    part = target[at : at + len(source)]
    for index in range(len(source)):
        part[index] = source[index]
    return at + len(source)


@kernel
def join_streams(header: np.ndarray, data: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`header + jpeg.body(tile)` for each tile, in one array, and the (n, 2) span of each. A non-JPEG gets no bytes.

    Args:
        header: From `jpeg.header`, as uint8.
        data: Bytes of the slide's file, as uint8.
        spans: (n, 2) int64: where each tile starts and stops in `data`.
    """
    joined = np.empty(len(spans) * len(header) + (spans[:, 1] - spans[:, 0]).sum(), np.uint8)
    joined_spans = np.empty_like(spans)
    filled = 0
    for number in range(len(spans)):
        tile = data[spans[number, 0] : spans[number, 1]]
        joined_spans[number, 0] = filled
        if len(tile) >= 2 and tile[0] == 0xFF and tile[1] == START:
            filled = copy_to(header, joined, filled)
            at = 2
            while at + 4 <= len(tile) and tile[at] == 0xFF and tile[at + 1] != SCAN:
                stop = at + 1 if tile[at + 1] == 0xFF else at + 2 + word_at(tile, at + 2)
                if tile[at + 1] != JFIF and tile[at + 1] != ADOBE:
                    filled = copy_to(tile[at:stop], joined, filled)
                at = stop
            filled = copy_to(tile[at:], joined, filled)
        joined_spans[number, 1] = filled
    return joined, joined_spans


@kernel
def _read_huffman_tables(segment: np.ndarray, short: np.ndarray, long: np.ndarray, defined: np.ndarray) -> bool:
    """Fill the look-up tables from one segment, and say whether it is valid.

    An entry is found by the next bits of the data. Its low byte is how many bits the code and its value take, and its
    high byte how many of the block's 64 coefficients they cover. It is 0 where there is no such code.
    """
    at = 0
    while at < len(segment):
        kind = segment[at] >> 4
        if at + 17 > len(segment) or kind > 1 or segment[at] & 15 > 3:
            return False
        table = 4 * kind + (segment[at] & 15)
        counts = segment[at + 1 : at + 17]
        at += 17
        short[table] = 0
        code = 0  # moved to the top of CODE_BITS bits
        for length in range(1, CODE_BITS + 1):
            width = 1 << (CODE_BITS - length)
            for _ in range(counts[length - 1]):
                if at >= len(segment) or code + width >= 1 << CODE_BITS or (kind == 0 and segment[at] > 15):
                    return False
                zeros = segment[at] >> 4
                value_bits = segment[at] & 15
                step = END_OF_BLOCK if kind == 1 and value_bits == 0 and zeros != 15 else zeros + 1
                entry = step << 8 | (length + value_bits)
                if length <= SHORT_BITS:
                    shift = CODE_BITS - SHORT_BITS
                    short[table, code >> shift : (code + width) >> shift] = entry
                else:
                    long[table, code : code + width] = entry
                code += width
                at += 1
        long[table, code:] = 0
        defined[table] = True
    return True


@kernel
def _read_quantisation_tables(segment: np.ndarray, defined: np.ndarray) -> bool:
    """Note which tables one segment defines, and say whether it is valid."""
    at = 0
    while at < len(segment):
        if segment[at] & 15 > 3 or segment[at] >> 4 > 1:
            return False
        defined[segment[at] & 15] = True
        at += 1 + 64 * (1 + (segment[at] >> 4))
    return at == len(segment)


@kernel
def _plan_scan(frame: np.ndarray, scan: np.ndarray, width: int, height: int, blocks: np.ndarray) -> tuple[int, int]:
    """How many units the scan has, and how many blocks each. `blocks` gets their DC, AC and quantisation tables.

    There are no units unless this is one 8-bit scan of all three colours, with the expected size.
    """
    if len(frame) != 15 or frame[0] != 8 or frame[5] != 3 or word_at(frame, 1) != height or word_at(frame, 3) != width:
        return 0, 0
    if len(scan) != 10 or scan[0] != 3 or scan[7] != 0 or scan[8] != 63 or scan[9] != 0:
        return 0, 0
    count = 0
    unit_width = 8
    unit_height = 8
    for colour in range(3):
        name, sampling, quantisation = frame[6 + 3 * colour : 9 + 3 * colour]
        across = sampling >> 4
        down = sampling & 15
        tables = scan[2 + 2 * colour]
        if name != scan[1 + 2 * colour] or not (1 <= across <= 2 and 1 <= down <= 2):
            return 0, 0
        if count + across * down > MAX_BLOCKS or max(tables >> 4, tables & 15) > 3 or quantisation > 3:
            return 0, 0
        for _ in range(across * down):
            blocks[count, 0] = tables >> 4
            blocks[count, 1] = 4 + (tables & 15)
            blocks[count, 2] = quantisation
            count += 1
        unit_width = max(unit_width, 8 * across)
        unit_height = max(unit_height, 8 * down)
    return -(-width // unit_width) * -(-height // unit_height), count


@kernel
def _unstuff(stream: np.ndarray, at: int, coded: np.ndarray) -> tuple[int, int, int]:
    """Copy the coded bytes up to the next marker, without the zero that follows each 0xFF among them.

    Returns how many there are, the marker (0 if there is none), and the position after it.
    """
    count = 0
    while at + 1 < len(stream):
        byte = stream[uint64(at)]
        at += 1
        if byte == 0xFF:
            at += 1
            if stream[at - 1] != 0:
                return count, int(np.int64(stream[at - 1])), at
        coded[uint64(count)] = byte
        count += 1
    return count, 0, at


@kernel
def _codes_fit(
    coded: np.ndarray, length: int, units: int, blocks: np.ndarray, short: np.ndarray, long: np.ndarray
) -> bool:
    """Whether the first `length` bytes are valid codes for exactly so many units."""
    bits = uint64(0)  # the next bits of the data, from the top
    held = uint64(0)
    taken = uint64(0)  # bytes
    for _ in range(units):
        for block in range(len(blocks)):
            table = uint64(blocks[block, 0])
            ac_table = uint64(blocks[block, 1])
            covered = uint64(0)
            while covered < uint64(64):
                if held < uint64(32):
                    four_bytes = uint64(0)
                    for offset in range(4):
                        four_bytes = four_bytes << uint64(8) | uint64(coded[taken + uint64(offset)])
                    bits |= four_bytes << (uint64(32) - held)
                    held += uint64(32)
                    taken += uint64(4)
                entry = uint64(short[table, bits >> uint64(64 - SHORT_BITS)])
                if not entry:
                    entry = uint64(long[table, bits >> uint64(64 - CODE_BITS)])
                    if not entry:
                        return False
                bits <<= entry & uint64(63)
                held -= entry & uint64(63)
                covered += entry >> uint64(8)
                table = ac_table
            if uint64(64) < covered < uint64(END_OF_BLOCK) or taken > uint64(length + 8):
                return False
    spare_bits = 8 * (length - np.int64(taken)) + np.int64(held)
    return 0 <= int(spare_bits) < 8


@kernel
def _is_sound(
    stream: np.ndarray, width: int, height: int, coded: np.ndarray, short: np.ndarray, long: np.ndarray
) -> bool:
    """Read one stream's header, and walk its scan. `coded`, `short` and `long` are room to work in."""
    has_huffman = np.zeros(TABLES, np.bool_)
    has_quantisation = np.zeros(4, np.bool_)
    frame = stream[:0]
    interval = 0
    at = 2
    while True:
        if at + 4 > len(stream) or stream[at] != 0xFF:
            return False
        marker = stream[at + 1]
        stop = at + 2 + word_at(stream, at + 2)
        if not at + 4 <= stop <= len(stream):
            return False
        segment = stream[at + 4 : stop]
        at = stop
        if marker == SCAN:
            break
        if marker == HUFFMAN:
            valid = _read_huffman_tables(segment, short, long, has_huffman)
        elif marker == QUANTISATION:
            valid = _read_quantisation_tables(segment, has_quantisation)
        elif marker in (BASELINE, EXTENDED):
            valid = len(frame) == 0
            frame = segment
        elif marker == RESTART_INTERVAL:
            valid = len(segment) == 2
            interval = word_at(segment, 0) if valid else 0
        else:
            valid = FIRST_APPLICATION <= marker <= LAST_APPLICATION or marker == COMMENT
        if not valid:
            return False

    blocks = np.empty((MAX_BLOCKS, 3), np.int64)
    units, count = _plan_scan(frame, segment, width, height, blocks)
    for dc_table, ac_table, quantisation in blocks[:count]:
        if not (has_huffman[dc_table] and has_huffman[ac_table] and has_quantisation[quantisation]):
            return False
    restarts = 0
    while units:
        part = min(units, interval) if interval else units
        units -= part
        length, ending, at = _unstuff(stream, at, coded)
        expected = FIRST_RESTART + restarts % 8 if units else END
        if ending != expected or not _codes_fit(coded, length, part, blocks[:count], short, long):
            return False
        restarts += 1
    return count > 0


@kernel
def find_sound(streams: np.ndarray, spans: np.ndarray, width: int, height: int) -> np.ndarray:
    """(n,) bool: which streams are undamaged JPEG of the usual kind, which is baseline colour in a single scan.

    Args:
        streams: From `join_streams`.
        spans: (n, 2) int64: where each stream starts and stops.
        width: The width that each must have, in pixels.
        height: The height that each must have.
    """
    sound = np.zeros(len(spans), np.bool_)
    coded = np.empty(len(streams) + PADDING_BYTES, np.uint8)
    short = np.empty((TABLES, 1 << SHORT_BITS), np.uint16)
    long = np.empty((TABLES, 1 << CODE_BITS), np.uint16)
    for number in range(len(spans)):
        sound[number] = _is_sound(streams[spans[number, 0] : spans[number, 1]], width, height, coded, short, long)
    return sound
