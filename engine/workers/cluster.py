"""Child processes on the nodes of a running Ray cluster. Nothing here can start a cluster."""

import logging
import os
import signal
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypeVar

from slidewise.engine.core.errors import SlidewiseError, cause, missing_extra
from slidewise.engine.core.threads import in_background
from slidewise.engine.workers.pool import MAX_TASKS_AT_ONCE
from slidewise.engine.workers.process import ChildProcess, OnProgress, ProcessDiedError
from slidewise.engine.workers.worker import ReadWriteLock, WorkerLostError

CONNECT_S = 5
JOIN_S = 30
POLL_S = 0.1
PROGRESS_S = 1.0
CLOSE_S = 5.0
HEAD_RESOURCE = "node:__internal_head__"

T = TypeVar("T")


@dataclass(frozen=True)
class Node:
    """A node that is alive, or a kind of node that the cluster's autoscaler can add."""

    name: str
    cpus: int
    gpus: int
    scheduling: dict[str, Any] = field(default_factory=dict)  # the options that put an actor there
    count: float = 1  # how many there can be
    alive: bool = True


def list_nodes(ray: Any) -> list[Node]:
    """The nodes that can work. Where an autoscaler can add nodes, those count too, and the head's CPUs do not."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    alive = [node for node in ray.nodes() if node["Alive"]]
    heads = [node for node in alive if HEAD_RESOURCE in node["Resources"]]
    scalable = scalable_nodes(heads, [node for node in alive if node not in heads])
    nodes = []
    for node in alive:
        cpus, gpus = size_of(node["Resources"])
        if scalable and node in heads and not gpus:
            continue
        name = f"Ray node {node['NodeManagerHostname']} ({node['NodeID'][:8]})"
        affinity = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        nodes.append(Node(name, cpus, gpus, {"scheduling_strategy": affinity}))
    return nodes + scalable


def scalable_nodes(heads: list[dict[str, Any]], others: list[dict[str, Any]]) -> list[Node]:
    """The autoscaler's node groups. An actor that waits for a node's resources is what makes it add one."""
    from ray._private.state import state  # Ray has no public call for this; Ray Data uses the same one

    config = state.get_cluster_config()
    head_sizes = [size_of(head["Resources"]) for head in heads]
    other_sizes = [size_of(node["Resources"]) for node in others]
    scheduling = {"label_selector": {"ray.io/node-id": f"!{heads[0]['NodeID']}"}} if heads else {}
    nodes = []
    for group in config.node_group_configs if config else []:
        size = size_of(group.resources)
        most = float("inf") if group.max_count < 0 else group.max_count
        if most <= 1 and size in head_sizes:  # the head's own group
            head_sizes.remove(size)
        elif most > 0 and any(size):
            count = max(0, most - other_sizes.count(size))
            nodes.append(Node(f"a Ray node of the group {group.name}", *size, scheduling, count, alive=False))
    return nodes


def size_of(resources: Any) -> tuple[int, int]:
    """A node's CPUs and GPUs."""
    return int(resources.get("CPU", 0)), int(resources.get("GPU", 0))


class RayActor:
    """Runs on the node. It holds the resources, and passes calls to a `ChildProcess`, which it watches."""

    def __init__(self, timeout_s: float) -> None:
        self._process = ChildProcess(timeout_s)
        self._generation = 0
        self._lock = threading.Lock()
        self._progress: dict[str, tuple[int, int]] = {}

    def call(self, generation: int, key: str | None, timed: bool, function: Callable[..., T], *arguments: object) -> T:
        """A call of a later `generation` gets a new process. Progress is kept under `key`."""
        with self._lock:
            if generation < self._generation:
                raise ProcessDiedError("was replaced")
            if generation > self._generation:
                self._process.kill()
                self._process = self._process.successor()
                self._generation = generation
            process = self._process
        if key is None:
            return process.call(function, *arguments, timed=timed)
        try:
            return process.call(function, *arguments, on_progress=partial(self._advance, key), timed=timed)
        finally:
            self._progress.pop(key, None)

    def progress(self, key: str) -> tuple[int, int]:
        return self._progress.get(key, (0, 0))

    def close(self) -> None:
        self._process.kill()

    def _advance(self, key: str, done: int, total: int) -> None:
        self._progress[key] = (done, total)


class RayProcess:
    """The caller's end of a `RayActor`, used like a `ChildProcess`. Making one does not wait for the node.

    The death of the actor, as when Ray's memory monitor kills it, counts as the death of its process. So the slides
    that it held are tried again alone, and one that kills it again fails. On a lost node, no successor can start.
    """

    def __init__(self, node: Node, cpus: int, gpus: int, timeout_s: float) -> None:
        self.name = node.name
        self.death: str | None = None
        self._options = {"num_cpus": cpus, "num_gpus": gpus, **node.scheduling}
        self._options["max_concurrency"] = 3 * MAX_TASKS_AT_ONCE  # a call for each task, one for progress, to spare
        self._timeout_s = timeout_s
        self._user = object()  # of the connection; its successors share it
        connection.share(self._user)
        self._start_actor()

    def call(
        self, function: Callable[..., T], *arguments: object, on_progress: OnProgress | None = None, timed: bool = True
    ) -> T:
        """See `ChildProcess.call`. Progress arrives about once a second."""
        if self.death:
            raise ProcessDiedError(self.death)
        key = uuid.uuid4().hex if on_progress else None
        answer = self._send("call", self._generation, key, timed, function, *arguments)
        while not self._wait(answer, PROGRESS_S):
            if on_progress:
                progress = self._send("progress", key)
                self._wait(progress, float("inf"))
                on_progress(*self._result(progress))
        return self._result(answer)

    def successor(self) -> Self:
        """A new process in the same actor, which keeps its node's resources, or else in a new one."""
        successor = copy(self)
        successor.death = None
        successor._generation += 1
        if not self._actor_answers:
            with connection.using(self._user) as ray:
                ray.kill(self._actor)
            successor._start_actor()
        return successor

    def kill(self) -> None:
        with suppress(WorkerLostError), connection.using(self._user) as ray:
            if self._actor_answers:  # its process has ended, and writes no more, before the caller clears up
                ray.wait([self._actor.close.remote()], timeout=CLOSE_S)
            ray.kill(self._actor)
        connection.leave(self._user)

    def _start_actor(self) -> None:
        with connection.using(self._user) as ray:
            self._actor = ray.remote(RayActor).options(**self._options).remote(self._timeout_s)
        self._actor_answers = False
        self._generation = 0

    def _send(self, method: str, *arguments: object) -> object:
        with connection.using(self._user):
            return getattr(self._actor, method).remote(*arguments)

    def _wait(self, answer: object, seconds: float) -> bool:
        """Whether it came. The wait is in short steps, between which the connection may be closed."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with connection.using(self._user) as ray:
                if ray.wait([answer], timeout=POLL_S)[0]:
                    return True
        return False

    def _result(self, answer: object) -> Any:
        with connection.using(self._user) as ray:
            try:
                result = ray.get(answer)
            except ray.exceptions.RayError as error:
                raised = getattr(error, "cause", None)
                self._actor_answers = isinstance(raised, SlidewiseError | ProcessDiedError)
                if isinstance(raised, SlidewiseError):
                    raise type(raised)(f"{self.name}: {raised}") from None
                if isinstance(raised, ProcessDiedError):
                    self.death = str(raised)
                elif isinstance(error, ray.exceptions.OutOfMemoryError):
                    self.death = f"was killed by the memory monitor of {self.name}"
                else:
                    self.death = f"was lost on {self.name} ({why_lost(error)})"
                raise ProcessDiedError(self.death) from error
        self._actor_answers = True
        return result


def why_lost(error: BaseException) -> str:
    """Ray's messages run to many lines, of which the last is the nearest to a cause."""
    last_line = str(error).strip().rpartition("\n")[2]
    return cause(Exception(last_line)).rstrip(".")


def import_ray() -> Any:
    """The `ray` module, or an error that names its extra."""
    # Under `uv run`, Ray would otherwise upload the working folder, with any slides in it, and install packages.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    try:
        import ray
    except ImportError as error:
        raise missing_extra("Ray", "ray") from error
    return ray


class RayConnection:
    """A process has one connection to Ray. The last user closes it, unless it was the caller's own."""

    def __init__(self) -> None:
        self._lock = ReadWriteLock()
        self._ours = False
        self._users: set[object] = set()

    def join(self, address: str, user: object) -> None:
        ray = import_ray()
        with self._lock.hold(exclusive=True):
            if not ray.is_initialized():
                connect(resolve(address))
                self._ours = True
            elif address != "auto":
                joined = ray.get_runtime_context().gcs_address
                if reach(resolve(address)) != reach(joined):
                    raise SlidewiseError(f"This process has already joined the Ray cluster at {joined}, not {address}.")
            self._users.add(user)

    def share(self, user: object) -> None:
        self._users.add(user)

    def leave(self, user: object) -> None:
        with self._lock.hold(exclusive=True):
            self._users.discard(user)
            if self._ours and not self._users:
                self._ours = False
                with keeping_sigterm():
                    import_ray().shutdown()

    @contextmanager
    def using(self, user: object) -> Iterator[Any]:
        """The only way to Ray's functions: called without a connection, they would start a cluster."""
        with self._lock.hold(exclusive=False):
            ray = import_ray()
            if user not in self._users or not ray.is_initialized():
                raise WorkerLostError("The connection to Ray was closed.")
            yield ray


connection = RayConnection()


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
        with socket.create_connection((host.strip("[]"), int(port)), CONNECT_S) as dialled:
            return dialled.getpeername()[:2]
    except (OSError, OverflowError, UnicodeError) as error:
        raise SlidewiseError(f"No Ray cluster answers at {address}: {cause(error)}.") from error


def connect(address: str) -> None:
    """On a thread, since Ray's own attempt can be neither limited nor interrupted."""
    reach(address)
    with keeping_sigterm():
        joined = in_background(partial(import_ray().init, address, logging_level=logging.ERROR))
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
