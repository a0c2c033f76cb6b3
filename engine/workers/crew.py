"""The workers of one `Embedder`: one for the CPU, one for each GPU, or those of a cluster."""

import os
import threading
from collections.abc import Sequence
from queue import SimpleQueue

from slidewise.engine.core.settings import Runtime, usable_cores
from slidewise.engine.pipeline.task import Loaded
from slidewise.engine.workers.worker import LocalWorker, Worker, WorkerLostError


class Crew:
    def __init__(self, specs: list[str], runtime: Runtime, ray: str | None) -> None:
        self.specs, self.runtime, self.ray = specs, runtime, ray
        self.workers: list[Worker] = []
        self._cores = runtime.threads or usable_cores()

    def launch(self) -> None:
        """Start the workers without waiting, so that they load while the inputs are listed."""
        if self.workers:
            return
        if self.ray is None:
            self.workers = [LocalWorker(self.specs, self.runtime, self._cores)]
        else:
            from slidewise.engine.workers.cluster import cluster_workers

            self.workers = cluster_workers(self.ray, self.specs, self.runtime)

    def load(self) -> Loaded:
        try:
            return first_loaded(self.workers)
        except BaseException:
            self.close()  # so that the next call tries afresh
            raise

    def switch(self, runtime: Runtime) -> None:
        if runtime != self.runtime:
            self.close()
            self.runtime = runtime

    def spread(self, gpus: int) -> None:
        """The first worker keeps the first GPU; each other one gets a worker, and the cores are shared out."""
        if self.ray is not None or len(self.workers) >= gpus:
            return
        threads = self.workers[0].threads = max(1, self._cores // gpus)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        for gpu in visible[len(self.workers) : gpus]:
            self.workers.append(LocalWorker(self.specs, self.runtime, threads, {"CUDA_VISIBLE_DEVICES": gpu.strip()}))

    def close(self) -> None:
        while self.workers:
            self.workers[-1].close()
            self.workers.pop()


def first_loaded(workers: Sequence[Worker]) -> Loaded:
    """What the first worker to be ready has loaded. On a busy cluster the others may still wait for a place."""
    answers: SimpleQueue[Loaded | Exception] = SimpleQueue()

    def load(worker: Worker) -> None:
        try:
            answers.put(worker.load())
        except Exception as error:
            answers.put(error)

    for worker in workers:
        threading.Thread(target=load, args=[worker], daemon=True).start()
    for _ in workers:
        if not isinstance(answer := answers.get(), WorkerLostError):
            break
    if isinstance(answer, Exception):
        raise answer
    return answer
