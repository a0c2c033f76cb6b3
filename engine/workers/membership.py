"""Join a running Ray cluster, and leave it again. Nothing here can start one."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from slidewise.engine.core.errors import SlidewiseError, cause, missing_extra
from slidewise.engine.workers.gate import Gate
from slidewise.engine.workers.worker import WorkerLostError

CONNECT_S, JOIN_S = 5, 30


def import_ray() -> Any:
    # Under `uv run`, Ray would otherwise upload the working folder, with any slides in it, and install packages.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    try:
        import ray
    except ImportError as error:
        raise missing_extra("Ray", "ray") from error
    return ray


class Membership:
    """A process has one connection to Ray. The last user closes it, unless it was the caller's own."""

    def __init__(self) -> None:
        self._gate, self._ours = Gate(), False
        self._users: set[object] = set()

    def join(self, address: str, user: object) -> None:
        ray = import_ray()
        with self._gate.enter(alone=True):
            if not ray.is_initialized():
                connect(resolve(address))
                self._ours = True
            elif address != "auto" and reach(resolve(address)) != reach(own := ray.get_runtime_context().gcs_address):
                raise SlidewiseError(f"This process has already joined the Ray cluster at {own}, not {address}.")
            self._users.add(user)

    def share(self, user: object) -> None:
        self._users.add(user)

    def leave(self, user: object) -> None:
        with self._gate.enter(alone=True):
            self._users.discard(user)
            if self._ours and not self._users:
                self._ours = False
                with keeping_sigterm():
                    import_ray().shutdown()

    @contextmanager
    def using(self, user: object) -> Iterator[Any]:
        """The only way to Ray's functions: called without a connection, they would start a cluster."""
        with self._gate.enter(alone=False):
            ray = import_ray()
            if user not in self._users or not ray.is_initialized():
                raise WorkerLostError("The connection to Ray was closed.")
            yield ray


def resolve(address: str) -> str:
    """The HOST:PORT that Ray would dial. Given nothing, or "local", Ray would start a cluster instead."""
    from ray._private.services import canonicalize_bootstrap_address

    try:
        resolved = canonicalize_bootstrap_address(address)
    except ConnectionError as error:
        raise SlidewiseError("No Ray cluster is running on this machine; start one with `ray start`.") from error
    except ValueError:
        resolved = None
    if not resolved or "://" in resolved or not resolved.rpartition(":")[2].isdecimal():
        raise SlidewiseError(
            f"--ray joins a running cluster from one of its nodes: give its head's HOST:PORT, or auto, not {address!r}."
        )
    return resolved


def reach(address: str) -> tuple[str, int]:
    """Who answers at `address`. Ray itself would try for minutes."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), CONNECT_S) as connection:
            return connection.getpeername()[:2]
    except (OSError, OverflowError, UnicodeError) as error:
        raise SlidewiseError(f"No Ray cluster answers at {address}: {cause(error)}.") from error


def connect(address: str) -> None:
    """On a thread, since Ray's own attempt can be neither limited nor interrupted."""
    reach(address)
    joined: Future[object] = Future()

    def attempt() -> None:
        try:
            joined.set_result(import_ray().init(address, logging_level=logging.ERROR))
        except Exception as error:
            joined.set_exception(error)

    with keeping_sigterm():
        threading.Thread(target=attempt, daemon=True).start()
        try:
            joined.result(JOIN_S)
        except Exception as error:
            raise SlidewiseError(
                f"Cannot join the Ray cluster at {address} ({cause(error).rstrip('.')}). Give the head's own port, "
                "not the dashboard's, and run this on one of its nodes, with its Python, Ray and token."
            ) from error


@contextmanager
def keeping_sigterm() -> Iterator[None]:
    """Ray replaces the handler with one that prints a native stack trace."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
