"""A worker that outlives its process: a slide that crashes or hangs a native decoder fails alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.settings import FAITHFUL, Precision, Runtime
from slidewise.engine.pipeline.task import Loaded, OnProgress, Outcome, Task
from slidewise.engine.workers.control import control_task
from slidewise.engine.workers.gate import Gate
from slidewise.engine.workers.process import Process, ProcessDiedError


class WorkerLostError(SlidewiseError):
    """The worker has gone for good, through no fault of the slide; another may do its work."""


class Worker(Protocol):
    """Runs the pipeline on one device, here (`LocalWorker`) or on a cluster."""

    threads: int

    def load(self) -> Loaded: ...
    def start(self, precision: Precision = FAITHFUL) -> None: ...
    def embed(self, task: Task, on_progress: OnProgress) -> Outcome: ...
    def close(self) -> None: ...


class LocalWorker:
    """Starts loading at once. Its methods block, and may be called from many threads."""

    def __init__(
        self, specs: list[str], runtime: Runtime, threads: int, environment: dict[str, str] | None = None
    ) -> None:
        self.specs, self.runtime, self.threads, self.environment = specs, runtime, threads, environment or {}
        self._gate, self._starting = Gate(), threading.RLock()
        self._closed = self._started = False
        self._unfit: str | None = None
        self._loaded: Loaded | None = None
        self._switches: dict[str, str] = {}  # the slide that made it give up the GPU decoders, and how
        self._spawn()

    def load(self) -> Loaded:
        with self._starting:
            if self._unfit:
                raise WorkerLostError(self._unfit)
            if self._process.death and not self._closed and self._loaded:
                self._spawn()
            with self._losing_the_worker("loading the encoders"):
                loaded = self._loading.result()
            if self._loaded and loaded.encoders != self._loaded.encoders:
                raise SlidewiseError("The encoder's weights changed during the run.")
            self._loaded = loaded
            return loaded

    def start(self, precision: Precision = FAITHFUL) -> None:
        with self._starting:
            self.load()
            if not self._started:
                with self._losing_the_worker("preparing the encoders"):
                    self._process.submit("start", self.threads).result()
                self._started = True
            if precision != FAITHFUL:  # after a restart, the first slide does this
                with self._losing_the_worker(f"preparing the encoders for {precision}"):
                    self._process.submit("prepare", precision).result()

    def embed(self, task: Task, on_progress: OnProgress) -> Outcome:
        try:
            outcome = self.isolated("embed", task, on_progress=on_progress, control=task)
        except SlideError as error:
            return Outcome("failed", str(error))
        if death := self._switches.pop(task.source.id, None):
            blame = f"With a GPU decoder, the process that read {task.source.id} {death}"
            return replace(outcome, note=f"{blame}. That worker uses the CPU decoder from now on, which may be slower.")
        return outcome

    def isolated(self, method: str, *arguments: object, on_progress: OnProgress, control: Task | None = None) -> Any:
        """Several slides share the process. When it dies, each of them is tried again with nothing beside it."""
        death = ""
        for alone in (False, True):
            with self._gate.enter(alone):
                usual = self.runtime
                for runtime in self._runtimes_to_try() if alone else [usual]:
                    self.runtime = runtime  # it takes effect as the process restarts, and stays if the slide is done
                    try:
                        result = self._ready().submit(method, *arguments, on_progress=on_progress).result()
                        if control and runtime != usual:
                            self._switches[control.source.id] = death
                        return result
                    except ProcessDiedError as error:
                        if self._closed:
                            raise WorkerLostError("The worker was stopped.") from error
                        death = str(error)
                self.runtime = usual
                if alone and control:
                    self._check_fitness(control)
        raise SlideError(f"the process that read it {death}")

    def close(self) -> None:
        self._closed = True
        self._process.kill()

    def _runtimes_to_try(self) -> list[Runtime]:
        """A GPU decoder that nobody asked for by name may be what kills the process."""
        if self.runtime.decoder == "auto" and self._loaded and self._loaded.device == "cuda":
            return [self.runtime, replace(self.runtime, decoder="cpu")]
        return [self.runtime]

    def _check_fitness(self, task: Task) -> None:
        """Before a slide is blamed, or a faulty device would fail a whole archive, one restart at a time."""
        with control_task(task) as control, self._losing_the_worker("embedding a sound test slide"):
            self._ready().submit("embed", control, on_progress=lambda done, total: None).result()

    def _ready(self) -> Process:
        with self._starting:
            if self.specs:
                self.start()
            elif self._process.death and not self._closed:
                self._spawn()
            return self._process

    def _spawn(self) -> None:
        self._process, self._started = Process(self.runtime.timeout_s, self.environment), False
        if self._closed:
            self._process.kill()
        if self.specs:
            self._loading = self._process.submit("load", self.specs, self.runtime)

    @contextmanager
    def _losing_the_worker(self, doing: str) -> Iterator[None]:
        try:
            yield
        except ProcessDiedError as error:
            self._unfit = f"The worker process {error} while {doing}."
            raise WorkerLostError(self._unfit) from error
