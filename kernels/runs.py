"""Plan how to read many pieces of a file in few calls. It is compiled, to spare the interpreter lock."""

import numpy as np
from numba import njit

MAX_GAP_BYTES = 16_384  # pieces that lie no further apart are read in one call, with what lies between them


@njit(nogil=True, cache=True)
def plan_runs(offsets: np.ndarray, lengths: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Lay runs of neighbouring pieces one after another in a buffer.

    Args:
        offsets: Where each of the file's pieces starts.
        lengths: How many bytes each has.
        wanted: (n,) int64: the numbers of those to read. A piece joins a run that it follows, or that it lies within.

    Returns:
        For each run, its offset in the file and its start and stop in the buffer; for each wanted piece, its start and
        stop in the buffer; and the buffer's size.
    """
    runs = np.empty((len(wanted), 3), np.int64)
    spans = np.zeros((len(wanted), 2), np.int64)
    count = 0
    size = 0
    run_offset = np.int64(0)
    run_start = 0
    for number, piece in enumerate(wanted):
        offset = np.int64(offsets[piece])
        length = np.int64(lengths[piece])
        if not length:
            continue
        if not count or not 0 <= offset - run_offset <= size - run_start + MAX_GAP_BYTES:
            run_offset = offset
            run_start = size
            count += 1
        start = run_start + offset - run_offset
        size = max(size, int(start + length))
        spans[number] = start, start + length
        runs[count - 1] = run_offset, run_start, size
    return runs[:count], spans, size
