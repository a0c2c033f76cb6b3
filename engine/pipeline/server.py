"""The worker process: `python -m slidewise.engine.pipeline.server SOCKET`. It ends when its parent does."""

import os
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection

from slidewise.engine.errors import SlidewiseError

MAX_CALLS = 64


def serve(connection: Connection) -> None:
    """Answer calls `(number, method, arguments)`, each on a thread, with `(number, kind, value)`."""
    from slidewise.engine.pipeline.service import Service

    service, sending = Service(), threading.Lock()

    def send(number: int, kind: str, *value: object) -> None:
        with sending:
            connection.send((number, kind, value))

    def answer(number: int, method: str, arguments: tuple) -> None:
        try:
            send(number, "result", getattr(service, method)(*arguments, partial(send, number, "progress")))
        except SlidewiseError as error:
            send(number, "error", error)
        except BrokenPipeError:
            os._exit(0)
        except BaseException:  # a fault of ours or of the device, after which nothing here can be trusted
            traceback.print_exc()
            os._exit(1)

    calls = ThreadPoolExecutor(MAX_CALLS)
    while True:
        try:
            calls.submit(answer, *connection.recv())
        except (EOFError, ConnectionError):
            os._exit(0)


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.SIG_IGN)  # terminals and schedulers signal every process; the parent stops this one
    serve(Connection(int(sys.argv[1])))
