"""The workers of one `Embedder`: one for the CPU, one for each GPU, or those of a Ray cluster."""

import os
import threading
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from slidewise.engine.core.atomic import temporary_beside
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import Precision, Runtime, usable_cores
from slidewise.engine.core.threads import in_background
from slidewise.engine.encoders.spec import absolute_spec
from slidewise.engine.inputs.clients import CHANGED
from slidewise.engine.inputs.scratch import Scratch
from slidewise.engine.pipeline import service
from slidewise.engine.pipeline.task import Loaded, OnProgress, Outcome, Task
from slidewise.engine.store.ledger import fingerprint_if_there
from slidewise.engine.workers import cluster
from slidewise.engine.workers.pool import MAX_TASKS_AT_ONCE, Event, dispatch, first_answer
from slidewise.engine.workers.process import ChildProcess, Process, ProcessDiedError
from slidewise.engine.workers.worker import CrashError, Worker, WorkerLostError

SHARED_PATHS = (
    "Every node needs the slides, the masks, the store and any --scratch folder on a shared file system, under the "
    "same paths."
)
MAX_AUTOSCALED_WORKERS = 64

T = TypeVar("T")


class EmbeddingWorker(Worker):
    """Runs the pipeline on one device. It starts loading at once. Its methods block, and many threads may call them."""

    def __init__(self, process: Process, specs: list[str], runtime: Runtime, threads: int) -> None:
        super().__init__(runtime.timeout_s, process)
        self.specs = specs
        self.runtime = runtime
        self.threads = threads
        self._loaded: Loaded | None = None
        self._unfit: str | None = None  # why this worker can do no slide at all
        self._started = False
        self._precision: Precision | None = None
        self._ready_for: Precision | None = None  # what the present process has prepared
        self._begin_loading(process)

    @property
    def slides_at_once(self) -> int:
        """One being encoded, one being written, and enough being opened to keep the cores busy on small slides."""
        return min(MAX_TASKS_AT_ONCE, 2 + self.threads)

    def load(self) -> Loaded:
        """Wait for the encoders, which a new process loads again."""
        with self._starting:
            if self._unfit:
                raise WorkerLostError(self._unfit)
            if self._loaded and self.running() is not self._prepared:
                self._begin_loading(self.running())
            with self._losing_the_worker("loading the encoders"):
                loaded = self._loading.result()
            if self._loaded and loaded.encoders != self._loaded.encoders:
                raise SlidewiseError("The encoder's weights changed during the run.")
            self._loaded = loaded
            return loaded

    def start(self, precision: Precision | None = None) -> Process:
        """Wait until the encoders are tuned, and return the process that holds them.

        Each process prepares the last precision given, once and before any slide, whose crash would be blamed on it.
        """
        with self._starting:
            self._precision = precision or self._precision
            self.load()
            if not self._started:
                with self._losing_the_worker("preparing the encoders"):
                    self._prepared.call(service.start, self.threads, timed=False)
                self._started = True
            if self._precision != self._ready_for:
                with self._losing_the_worker(f"preparing the encoders for --precision {self._precision}"):
                    self._prepared.call(service.prepare, self._precision, timed=False)
                self._ready_for = self._precision
            return self._prepared

    def embed(self, task: Task, on_progress: OnProgress) -> Outcome:
        """Embed one source. One that crashes or hangs the process, also when it is alone there, has failed."""
        attempt = partial(self._embed, task, on_progress)
        try:
            return self.isolate(attempt, partial(self._embed_alone, task, attempt))
        except CrashError as error:
            return Outcome("failed", str(error))

    def _embed(self, task: Task, on_progress: OnProgress) -> Outcome:
        return self._attempt(service.embed, task, on_progress=on_progress)

    def _embed_alone(self, task: Task, attempt: Callable[[], Outcome]) -> Outcome:
        try:
            return attempt()
        except ProcessDiedError as error:
            death = error
        usual = self.runtime
        # A GPU decoder that nobody asked for by name may be what kills the process.
        if usual.decoder == "auto" and self._loaded and self._loaded.device == "cuda":
            self.runtime = replace(usual, decoder="cpu")  # the next process takes it, and keeps it if the slide is done
            try:
                outcome = attempt()
            except ProcessDiedError as error:
                self.runtime = usual
                death = error
            else:
                blame = f"With a GPU decoder, the process that read {task.source.id} {death}"
                note = f"{blame}. That worker uses the CPU decoder from now on, which may be slower."
                return replace(outcome, note=note)
        # Without this check, a faulty device would fail a whole archive, one restart at a time.
        with self._losing_the_worker("embedding a sound test slide"):
            self._attempt(service.embed_control, task, on_progress=lambda done, total: None)
        raise death

    def _attempt(self, function: Callable[..., T], *arguments: object, on_progress: OnProgress | None = None) -> T:
        return self.start().call(function, *arguments, on_progress=on_progress)

    def _begin_loading(self, process: Process) -> None:
        self._prepared = process
        self._started = False
        self._ready_for = None
        self._loading = in_background(partial(process.call, service.load, self.specs, self.runtime, timed=False))

    @contextmanager
    def _losing_the_worker(self, doing: str) -> Iterator[None]:
        try:
            yield
        except ProcessDiedError as error:
            self._unfit = f"The worker process {error} while {doing}."
            raise WorkerLostError(self._unfit) from error


class RayWorker(EmbeddingWorker):
    """A worker on a node of a cluster, which must see the same slides and store as the caller does."""

    def __init__(self, node: cluster.Node, cpus: int, gpus: int, specs: list[str], runtime: Runtime) -> None:
        self.name = node.name
        self._shared_stores: set[Path] = set()
        self._checking = threading.Lock()
        process = cluster.RayProcess(node, cpus, gpus, runtime.timeout_s)
        specs = [absolute_spec(spec) for spec in specs]
        super().__init__(process, specs, replace(runtime, device="cuda" if gpus else "cpu"), max(1, cpus))

    def close(self) -> None:
        super().close()
        with self._checking:  # a check that was under way removes its file
            self._shared_stores.clear()

    def _embed(self, task: Task, on_progress: OnProgress) -> Outcome:
        self._check_store(task.store.root)
        seen = self._attempt(service.fingerprints, task.source)
        if seen != (task.fingerprint, task.mask_fingerprint) and seen != service.fingerprints(task.source):
            raise SlidewiseError(f"{self.name} does not see the same {task.source.path}. {SHARED_PATHS}")
        return super()._embed(task, on_progress)

    def _check_store(self, root: Path) -> None:
        """A folder of the same name may be the node's own, so it must find a file that was made just now."""
        with self._checking:
            if root in self._shared_stores:
                return
            with temporary_beside(root / uuid.uuid4().hex) as token:
                token.touch()
                if not self._attempt(service.can_see, token):
                    raise SlidewiseError(f"{self.name} does not see the store {root}. {SHARED_PATHS}")
            self._shared_stores.add(root)


def share_nodes(nodes: list[cluster.Node], runtime: Runtime) -> list[tuple[cluster.Node, int, int]]:
    """Each worker's node, CPUs and GPUs: a worker for each GPU, or for each node if there are none.

    A node's CPUs, up to `runtime.threads`, are shared among its workers. Nodes that are alive come first.
    """
    on_gpus = runtime.device == "cuda" or (runtime.device == "auto" and any(node.gpus for node in nodes))
    alive = []
    autoscaled = []
    for node in nodes:
        cpus = min(node.cpus, runtime.threads or node.cpus)
        if on_gpus:
            shares = [(node, cpus // node.gpus, 1) for _ in range(node.gpus)]
        else:
            shares = [(node, cpus, 0)] if cpus else []
        if node.alive:
            alive += shares
        else:
            autoscaled += shares * int(min(node.count, MAX_AUTOSCALED_WORKERS))
    if not alive and not autoscaled:
        raise SlidewiseError(f"No node of the Ray cluster offers a {'GPU' if on_gpus else 'CPU'}.")
    return alive + autoscaled[:MAX_AUTOSCALED_WORKERS]


class WorkerPool:
    """Starts workers as they are needed, and shares slides among them."""

    def __init__(self, specs: list[str], runtime: Runtime, ray: str | None) -> None:
        self.specs = specs
        self.runtime = runtime
        self.ray = ray
        self.workers: list[EmbeddingWorker] = []
        self._cores = runtime.threads or usable_cores()
        self._ray_shares: list[tuple[cluster.Node, int, int]] = []

    def launch(self) -> None:
        """Start the first workers without waiting, so that they load while the inputs are listed."""
        if self.workers:
            return
        if self.ray is None:
            self._add_local(self._cores, {})
            return
        try:
            cluster.connection.join(self.ray, self)
            with cluster.connection.using(self) as ray:
                self._ray_shares = share_nodes(cluster.list_nodes(ray), self.runtime)
            self._grow_on_ray(max(1, sum(node.alive for node, _, _ in self._ray_shares)))
        except BaseException:
            self.close()
            raise

    def load(self) -> Loaded:
        """What the first worker to be ready has loaded. On a cluster the others may still wait for their nodes."""
        try:
            return first_answer(worker.load for worker in self.workers)
        except BaseException:
            self.close()  # so that the next call tries afresh
            raise

    def switch(self, runtime: Runtime) -> None:
        """Use `runtime` from now on, which takes new workers if it differs."""
        if runtime != self.runtime:
            self.close()
            self.runtime = runtime

    def spread(self, gpus: int) -> None:
        """The first worker keeps the first GPU; each other one gets a worker, and the cores are shared out."""
        if len(self.workers) >= gpus:
            return
        threads = max(1, self._cores // gpus)
        self.workers[0].threads = threads
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        for gpu in visible[len(self.workers) : gpus]:
            self._add_local(threads, {"CUDA_VISIBLE_DEVICES": gpu.strip()})

    def embed(self, tasks: Sequence[Task], loaded: Loaded) -> Generator[Event[Task, Outcome], None, None]:
        """Do the tasks in their order, on up to as many workers as there are tasks. `loaded` is what `load` gave."""

        def prepare(worker: EmbeddingWorker) -> None:
            if worker.load().encoders != loaded.encoders:
                raise SlidewiseError("The workers have loaded different weights for the same encoder.")
            worker.start(tasks[0].request.settings.precision)

        def run(worker: EmbeddingWorker, task: Task, on_progress: OnProgress) -> Outcome:
            source = task.source
            if source.problem:
                return Outcome("failed", source.problem)
            if scratch.is_copy(source) and fingerprint_if_there(source) != task.fingerprint:
                outcome = Outcome("failed", CHANGED)
            else:
                outcome = worker.embed(task, on_progress)
            scratch.release(source)
            return outcome

        if self.ray is None:
            self.spread(min(loaded.gpus, len(tasks)))
        elif self.runtime.scratch is None and any(task.source.remote for task in tasks):
            raise SlidewiseError("With --ray, slides at URLs need a --scratch folder that every node sees.")
        else:
            self._grow_on_ray(len(tasks))
        at_once = {worker: worker.slides_at_once for worker in self.workers}
        by_id = {task.source.id: task for task in tasks}
        with Scratch([task.source for task in tasks], self.runtime, sum(at_once.values())) as scratch:
            arrivals = (replace(by_id[source.id], source=source) for source in scratch)
            try:
                yield from dispatch(arrivals, len(tasks), at_once, prepare, run)
            except BaseException:
                self.close()  # before the copies that the workers are reading are deleted
                raise

    def close(self) -> None:
        while self.workers:
            self.workers[-1].close()
            self.workers.pop()
        if self.ray is not None:
            cluster.connection.leave(self)

    def _add_local(self, threads: int, environment: dict[str, str]) -> None:
        process = ChildProcess(self.runtime.timeout_s, environment)
        self.workers.append(EmbeddingWorker(process, self.specs, self.runtime, threads))

    def _grow_on_ray(self, count: int) -> None:
        for node, cpus, gpus in self._ray_shares[len(self.workers) : count]:
            self.workers.append(RayWorker(node, cpus, gpus, self.specs, self.runtime))
