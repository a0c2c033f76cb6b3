"""The main job: embed slides and patches into a store."""

import os
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Self, TypedDict, Unpack

from slidewise.engine.encoders.spec import parse_spec
from slidewise.engine.errors import SlidewiseError, StoppedError
from slidewise.engine.inputs.collect import Inputs, collect
from slidewise.engine.inputs.shards import parse_shard, size_of, take_shard
from slidewise.engine.pipeline.dispatch import dispatch, first_loaded
from slidewise.engine.pipeline.plan import Plan
from slidewise.engine.pipeline.report import Observer, Report
from slidewise.engine.pipeline.task import Loaded, Request
from slidewise.engine.pipeline.worker import LocalWorker, Worker
from slidewise.engine.settings import (
    DEFAULT_ENCODER,
    InputKind,
    Runtime,
    Settings,
    usable_cores,
)
from slidewise.engine.store.store import create_store

BETTER_ENCODERS = (
    "resnet50 was trained on photographs; uni2-h, virchow2, h-optimus-0 or ctranspath do better on tissue "
    "(see `slidewise encoders`)."
)


class Options(TypedDict, total=False):
    slide_mpp: float | None
    kind: InputKind
    masks: str | Path | None
    shard: str | None
    overwrite: bool
    observer: Observer | None


class Embedder:
    """Keeps its encoders loaded between calls of `embed`. Use it in a `with` block."""

    def __init__(
        self, encoders: str | Sequence[str] = DEFAULT_ENCODER, runtime: Runtime | None = None, ray: str | None = None
    ) -> None:
        self.specs = [encoders] if isinstance(encoders, str) else list(dict.fromkeys(encoders))
        if not self.specs:
            raise SlidewiseError("No encoder was given.")
        for spec in self.specs:
            parse_spec(spec)
        self.runtime, self.ray = runtime or Runtime(), ray
        self._workers: list[Worker] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().close()

    def embed(
        self,
        inputs: Inputs,
        out: str | Path,
        settings: Settings | None = None,
        *,
        slide_mpp: float | None = None,
        kind: InputKind = "auto",
        masks: str | Path | None = None,
        shard: str | None = None,
        overwrite: bool = False,
        observer: Observer | None = None,
    ) -> Report:
        """Do what the store still lacks. A slide that fails is in the report; an error means that none could go on."""
        began, observer = time.perf_counter(), observer or Observer()
        request = Request(settings or Settings(), slide_mpp, masks is not None, overwrite)
        share = parse_shard(shard) if shard is not None else None
        self._launch()
        found = collect(inputs, kind, masks, skip=[Path(out).expanduser()])
        for note in found.notes + [BETTER_ENCODERS] * (self.specs == [DEFAULT_ENCODER]):
            observer.note(note)

        loaded = first_loaded(self._workers)
        plan = Plan(create_store(out), request, loaded.encoders)
        plan.register(found.sources)
        for source in take_shard(found.sources, *share) if share else found.sources:
            plan.add(source)
        report = Report(plan.store, loaded.device, already_done=sum(r.status == "done" for r in plan.results.values()))
        for record in plan.results.values():
            if record.status == "failed":
                observer.settled(record)
        report.start_up_s = time.perf_counter() - began
        try:
            if plan.tasks:
                self._run(plan, loaded, report, observer)
            for record in plan.settle_copies():
                observer.settled(record)
        except BaseException as error:
            self.close()  # slides under way must not be written after we have left
            if isinstance(error, SlidewiseError) and any(record.status == "done" for record in plan.results.values()):
                raise StoppedError(f"{error} Finished slides are kept; a rerun goes on.") from error
            raise
        finally:
            plan.store.sweep()
        report.records = list(plan.results.values())
        return report

    def _launch(self) -> None:
        """Start the workers without waiting, so that they load while the inputs are listed."""
        if self._workers:
            return
        if self.ray is None:
            self._workers = [LocalWorker(self.specs, self.runtime, self.runtime.threads or usable_cores())]
        else:
            from slidewise.engine.pipeline.cluster import cluster_workers

            self._workers = cluster_workers(self.ray, self.specs, self.runtime)

    def _add_gpus(self, gpus: int) -> None:
        """The first worker keeps the first GPU; each other one gets a worker, and the cores are shared out."""
        if self.ray is not None or len(self._workers) >= gpus:
            return
        threads = self._workers[0].threads = max(1, self._workers[0].threads // gpus)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
        self._workers += [
            LocalWorker(self.specs, self.runtime, threads, {"CUDA_VISIBLE_DEVICES": gpu}) for gpu in visible[1:gpus]
        ]

    def _run(self, plan: Plan, loaded: Loaded, report: Report, observer: Observer) -> None:
        called = time.perf_counter()
        self._add_gpus(loaded.gpus)
        sizes = {task.source.id: max(1, size_of(task.source)) for task in plan.tasks}
        tasks = sorted(plan.tasks, key=lambda task: -sizes[task.source.id])
        under_way: dict[str, tuple[int, int]] = {}
        started, slides, done_bytes, all_bytes, kept_own_scale = None, 0, 0, sum(sizes.values()), 0

        with closing(dispatch(tasks, self._workers, loaded)) as events:
            for event in events:
                started = started or time.perf_counter()
                if event.task and event.outcome:
                    under_way.pop(event.task.source.id, None)
                    slides, done_bytes = slides + 1, done_bytes + sizes[event.task.source.id]
                    report.tiles += event.outcome.tiles
                    for stage, seconds in event.outcome.seconds.items():
                        report.stage_seconds[stage] += seconds
                    kept_own_scale += event.outcome.mpp_source == "file"
                    observer.settled(plan.finish(event.task, event.outcome))
                elif event.task:
                    under_way[event.task.source.id] = event.tiles
                tiles = report.tiles + sum(done for done, _ in under_way.values())
                partly = sum(sizes[name] * done / max(total, 1) for name, (done, total) in under_way.items())
                observer.progress(tiles, slides, len(tasks), (done_bytes + partly) / all_bytes)
        assert started is not None
        report.start_up_s, report.seconds = report.start_up_s + started - called, time.perf_counter() - started
        if plan.request.slide_mpp is not None and kept_own_scale:
            observer.note(
                f"--slide-mpp was not used for {kept_own_scale:,} slide(s) that state their own scale; "
                "a manifest's mpp column overrides a stated scale."
            )


def embed(
    inputs: Inputs,
    out: str | Path,
    encoders: str | Sequence[str] = DEFAULT_ENCODER,
    settings: Settings | None = None,
    runtime: Runtime | None = None,
    *,
    ray: str | None = None,
    **options: Unpack[Options],
) -> Report:
    """Embed slides, folders of slides or patches, and manifests into the store `out`. See `Embedder.embed`."""
    with Embedder(encoders, runtime, ray) as embedder:
        return embedder.embed(inputs, out, settings, **options)
