"""The worker process: `python -m slidewise.engine.workers.server SOCKET`. It ends when its parent does."""

import ctypes
import os
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection

from slidewise.engine.core.errors import SlidewiseError, cause

MAX_CALLS = 64
PR_SET_PDEATHSIG = 1


def serve(connection: Connection) -> None:
    """Answer calls `(number, method, arguments)`, each on a thread, with `(number, kind, value)`."""
    from slidewise.engine.workers.service import Service

    service, sending = Service(), threading.Lock()

    def send(number: int, kind: str, *value: object) -> None:
        try:
            with sending:
                connection.send((number, kind, value))
        except ConnectionError:
            os._exit(0)

    def answer(number: int, method: str, arguments: tuple) -> None:
        try:
            send(number, "result", getattr(service, method)(*arguments, partial(send, number, "progress")))
        except SlidewiseError as error:
            send(number, "error", error)
        except BaseException as error:  # a fault of ours or of the device, after which nothing here can be trusted
            traceback.print_exc()
            send(number, "fault", f"{type(error).__name__}: {cause(error)}")
            os._exit(1)

    calls = ThreadPoolExecutor(MAX_CALLS)
    while True:
        try:
            calls.submit(answer, *connection.recv())
        except (EOFError, OSError):
            os._exit(0)


if __name__ == "__main__":
    if sys.platform == "linux":  # a decoder that hangs with the interpreter's lock would keep us from seeing the end
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    serve(Connection(int(sys.argv[1])))
