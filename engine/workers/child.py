"""The child process: `python -m slidewise.engine.workers.child SOCKET MEMORY`. It ends when its parent does.

A request is `(number, function, arguments, wants_progress, slot)`, and an answer is `(number, kind, value)`. The large
arrays of a result travel through the request's slot of shared memory, which is much quicker than the socket.
"""

import ctypes
import mmap
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from slidewise.engine.core.errors import SlidewiseError, cause

MAX_CALLS = 64
SLOTS = 16
SLOT_BYTES = 32 << 20  # only the pages that are written take memory
MIN_SHARED_BYTES = 16 << 10
PR_SET_PDEATHSIG = 1

Packed = tuple[bytes, list[slice]]  # a pickled result, and where in the shared memory its large arrays lie


def pack(result: object, memory: mmap.mmap, slot: int) -> Packed:
    """Pickle `result`. Arrays that do not fit into the slot stay inside the pickle."""
    spans: list[slice] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        content = buffer.raw()
        start = spans[-1].stop if spans else slot * SLOT_BYTES
        stop = start + len(content)
        if len(content) < MIN_SHARED_BYTES or stop > (slot + 1) * SLOT_BYTES:
            return True
        np.frombuffer(memory, np.uint8)[start:stop] = content  # NumPy copies without the interpreter's lock
        spans.append(slice(start, stop))
        return False

    return pickle.dumps(result, protocol=5, buffer_callback=stays_inside), spans


def unpack(packed: Packed, memory: mmap.mmap) -> Any:
    """The result, with arrays of its own, so that the slot can be used again."""
    pickled, spans = packed
    shared = np.frombuffer(memory, np.uint8)
    return pickle.loads(pickled, buffers=[shared[span].copy() for span in spans])


def serve(connection: Connection, memory: mmap.mmap) -> None:
    """Answer requests, each on a thread, until the parent closes the connection."""
    sending = threading.Lock()

    def send(number: int, kind: str, value: object) -> None:
        try:
            with sending:
                connection.send((number, kind, value))
        except ConnectionError:
            os._exit(0)

    def answer(number: int, function: Callable, arguments: tuple, wants_progress: bool, slot: int | None) -> None:
        def on_progress(done: int, total: int) -> None:
            send(number, "progress", (done, total))

        try:
            result = function(*arguments, on_progress=on_progress) if wants_progress else function(*arguments)
            send(number, "result", result if slot is None else pack(result, memory, slot))
        except SlidewiseError as error:
            send(number, "error", error)
        except BaseException as error:  # a fault of ours or of the device, after which nothing here can be trusted
            traceback.print_exc()
            send(number, "fault", f"{type(error).__name__}: {cause(error)}")
            os._exit(1)

    threads = ThreadPoolExecutor(MAX_CALLS)
    while True:
        try:
            threads.submit(answer, *connection.recv())
        except (EOFError, OSError):
            os._exit(0)


def main() -> None:
    """Serve the parent, over the socket and the shared memory whose descriptors are on the command line."""
    if sys.platform == "linux":  # a decoder that hangs with the interpreter's lock would keep us from seeing the end
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    socket, memory = map(int, sys.argv[1:])
    serve(Connection(socket), mmap.mmap(memory, 0))


if __name__ == "__main__":
    main()
