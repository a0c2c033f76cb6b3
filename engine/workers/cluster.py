"""Workers on a running Ray cluster: one for each GPU, or for each node where there are none."""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from slidewise.engine.core.atomic import temporary_beside
from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.core.settings import FAITHFUL, Precision, Runtime
from slidewise.engine.encoders.spec import absolute_spec
from slidewise.engine.pipeline.task import Loaded, OnProgress, Outcome, Task
from slidewise.engine.workers.dispatch import MAX_SLIDES_AT_ONCE
from slidewise.engine.workers.host import Host, view_of
from slidewise.engine.workers.membership import Membership
from slidewise.engine.workers.worker import Worker, WorkerLostError

POLL_S, PROGRESS_S, CLOSE_S = 0.1, 1.0, 5.0
SHARED_PATHS = "Every node needs the slides, the masks and the store on a shared file system, under the same paths."

membership = Membership()
Node = dict[str, Any]  # as `ray.nodes` gives it


def cluster_workers(address: str, specs: list[str], runtime: Runtime) -> list[Worker]:
    """Ask for a worker on every node that is alive now, without waiting for any."""
    specs, caller = [absolute_spec(spec) for spec in specs], object()
    workers: list[Worker] = []
    try:
        membership.join(address, caller)
        with membership.using(caller) as ray:
            nodes = [node for node in ray.nodes() if node["Alive"]]
        for node, cpus, gpus in places(nodes, runtime):
            workers.append(ClusterWorker(node, cpus, gpus, specs, runtime))
    except BaseException:
        for worker in workers:
            worker.close()
        raise
    finally:
        membership.leave(caller)
    return workers


def places(nodes: list[Node], runtime: Runtime) -> list[tuple[Node, int, int]]:
    """Each worker's node, CPUs and GPUs. A node's CPUs, up to `runtime.threads`, are shared among its workers."""
    offers = [(node, int(node["Resources"].get("CPU", 0)), int(node["Resources"].get("GPU", 0))) for node in nodes]
    offers = [(node, min(cpus, runtime.threads or cpus), gpus) for node, cpus, gpus in offers]
    if runtime.device == "cuda" or (runtime.device == "auto" and any(gpus for _, _, gpus in offers)):
        found, needed = [(node, cpus // gpus, 1) for node, cpus, gpus in offers for _ in range(gpus)], "GPU"
    else:
        found, needed = [(node, cpus, 0) for node, cpus, _ in offers if cpus], "CPU"
    if not found:
        raise SlidewiseError(f"No node of the Ray cluster offers a {needed}.")
    return found


class ClusterWorker:
    """The caller's end of one `Host`."""

    def __init__(self, node: Node, cpus: int, gpus: int, specs: list[str], runtime: Runtime) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        self.threads, self.name = max(1, cpus), f"Ray node {node['NodeManagerHostname']} ({node['NodeID'][:8]})"
        self._placed, self._checking = False, threading.Lock()
        self._shared_stores: set[Path] = set()
        membership.share(self)
        with membership.using(self) as ray:
            host = ray.remote(Host).options(
                num_cpus=cpus,
                num_gpus=gpus,
                max_concurrency=3 * MAX_SLIDES_AT_ONCE,  # a call for each slide, one for its progress, and to spare
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
            )
            self._host = host.remote(specs, replace(runtime, device="cuda" if gpus else "cpu"), self.threads)

    def load(self) -> Loaded:
        loaded, self._placed = self._call("load"), True
        return loaded

    def start(self, precision: Precision = FAITHFUL) -> None:
        self._call("start", precision)

    def embed(self, task: Task, on_progress: OnProgress) -> Outcome:
        self._check_store(task.store.root)
        seen = self._call("view", task.source)
        if seen != (task.fingerprint, task.mask_fingerprint) and seen != view_of(task.source):
            raise SlidewiseError(f"{self.name} does not see the same {task.source.path}. {SHARED_PATHS}")
        return self._call("embed", task, meanwhile=lambda: on_progress(*self._call("progress", task.source.id)))

    def close(self) -> None:
        with suppress(WorkerLostError), membership.using(self) as ray:
            if self._placed:  # its process has ended, and writes no more, before the caller clears up
                ray.wait([self._host.close.remote()], timeout=CLOSE_S)
            ray.kill(self._host)
        membership.leave(self)
        with self._checking:  # a check that was under way removes its file
            self._shared_stores.clear()

    def _check_store(self, root: Path) -> None:
        """A folder of the same name may be the node's own, so it must find a file that was made just now."""
        with self._checking:
            if root in self._shared_stores:
                return
            with temporary_beside(root / uuid.uuid4().hex) as token:
                token.touch()
                if not self._call("sees", token):
                    raise SlidewiseError(f"{self.name} does not see the store {root}. {SHARED_PATHS}")
            self._shared_stores.add(root)

    def _call(self, method: str, *arguments: object, meanwhile: Callable[[], None] | None = None) -> Any:
        """Wait in short steps, between which the connection may be closed."""
        with membership.using(self):
            answer, asked = getattr(self._host, method).remote(*arguments), time.monotonic()
        while True:
            with membership.using(self) as ray:
                if ray.wait([answer], timeout=POLL_S)[0]:
                    return self._result(ray, answer)
            if meanwhile and time.monotonic() - asked > PROGRESS_S:
                meanwhile()
                asked = time.monotonic()

    def _result(self, ray: Any, answer: object) -> Any:
        try:
            return ray.get(answer)
        except ray.exceptions.RayError as error:
            if isinstance(own := getattr(error, "cause", None), SlidewiseError):
                raise type(own)(f"{self.name}: {own}") from None
            raise WorkerLostError(f"The worker on {self.name} was lost: {why_lost(error)}.") from error


def why_lost(error: BaseException) -> str:
    """Ray's messages run to many lines, of which the last is the nearest to a cause."""
    return cause(Exception(str(error).strip().rpartition("\n")[2])).rstrip(".")
