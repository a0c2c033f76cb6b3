"""The main job: embed slides and patches into a store."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from slidewise.engine.annotations.regions import chosen_classes
from slidewise.engine.core.errors import SlidewiseError, StoppedError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Observer
from slidewise.engine.core.settings import DEFAULT_ENCODER, FAITHFUL, InputKind, Runtime, Settings
from slidewise.engine.encoders.spec import parse_spec
from slidewise.engine.inputs.collect import Inputs, collect
from slidewise.engine.inputs.shards import parse_shard, take_shard
from slidewise.engine.pipeline.plan import Plan
from slidewise.engine.pipeline.progress import Progress
from slidewise.engine.pipeline.report import Report
from slidewise.engine.pipeline.task import Loaded, Request
from slidewise.engine.pipeline.workers import WorkerPool
from slidewise.engine.store.store import create_store

BETTER_ENCODERS = (
    "resnet50 was trained on photographs; uni2-h, virchow2, h-optimus-0 or ctranspath do better on tissue "
    "(see `slidewise encoders`)."
)


class Options(TypedDict, total=False):
    slide_mpp: float | None
    kind: InputKind
    masks: str | Path | None
    regions: str | Path | None
    region_classes: str | Sequence[str]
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
        self.runtime = runtime or Runtime()
        self._pool = WorkerPool(self.specs, self.runtime, ray)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.close()

    def identities(self) -> dict[str, dict[str, Any]]:
        """Load the encoders. By the name of its folder, what identifies each: its weights' hash and preprocessing."""
        self._pool.launch()
        return self._pool.load().encoders

    def embed(
        self,
        inputs: Inputs,
        out: str | Path,
        settings: Settings | None = None,
        *,
        slide_mpp: float | None = None,
        kind: InputKind = "auto",
        masks: str | Path | None = None,
        regions: str | Path | None = None,
        region_classes: str | Sequence[str] = (),
        shard: str | None = None,
        overwrite: bool = False,
        observer: Observer | None = None,
        skip: Sequence[Path] = (),  # folders among the inputs that hold none
    ) -> Report:
        """Do what the store still lacks. A slide that fails is in the report; an error means that none could go on."""
        began, observer = time.perf_counter(), observer or Observer()
        classes = chosen_classes(regions, region_classes)
        request = Request(settings or Settings(), slide_mpp, masks is not None, overwrite, region_classes=classes)
        share = parse_shard(shard) if shard is not None else None
        out = user_path(out)
        self._pool.switch(self._runtime_for(request.settings))
        self._pool.launch()
        found = collect(inputs, kind, masks, skip=[out, *skip], regions=regions, region_classes=classes)
        for note in found.notes + [BETTER_ENCODERS] * (self.specs == [DEFAULT_ENCODER]):
            observer.note(note)

        loaded = self._pool.load()
        plan = Plan(create_store(out), request, loaded.encoders)
        sources = plan.register(found.sources)
        for source in take_shard(sources, *share) if share else sources:
            plan.add(source)
        report = Report(plan.store, loaded.device, already_done=sum(r.status == "done" for r in plan.results.values()))
        for record in plan.results.values():
            if record.status == "failed":
                observer.settled(record)
        try:
            started = self._run(plan, loaded, report, observer)
            for record in plan.settle_copies():
                observer.settled(record)
        except BaseException as error:
            self.close()  # slides under way must not be written after we have left
            if isinstance(error, SlidewiseError) and any(record.status == "done" for record in plan.results.values()):
                raise StoppedError(f"{error} Finished slides are kept; a rerun goes on.") from error
            raise
        finally:
            plan.store.sweep()
        report.records, report.start_up_s = list(plan.results.values()), started - began
        return report

    def _runtime_for(self, settings: Settings) -> Runtime:
        """A lossy precision takes the CPU even where there is a GPU, so that a store's setting works everywhere."""
        if settings.precision == FAITHFUL:
            return self.runtime
        if self.runtime.device == "cuda":
            raise SlidewiseError(f"--precision {settings.precision} runs only on a CPU, not with --device cuda.")
        return replace(self.runtime, device="cpu")

    def _run(self, plan: Plan, loaded: Loaded, report: Report, observer: Observer) -> float:
        """Do the plan's tasks, largest first. Returns the time at which start-up ended."""
        if not plan.tasks:
            return time.perf_counter()
        progress = Progress(plan.tasks, report, observer)
        tasks = sorted(plan.tasks, key=lambda task: -progress.sizes[task.source.id])
        with closing(self._pool.embed(tasks, loaded)) as events:
            for event in events:
                if event.task and event.outcome:
                    observer.settled(plan.finish(event.task, event.outcome))
                progress.add(event)
        assert progress.started is not None
        report.seconds = time.perf_counter() - progress.started
        if plan.request.slide_mpp is not None and progress.kept_own_scale:
            observer.note(
                f"--slide-mpp was not used for {progress.kept_own_scale:,} slide(s) that state their own scale; "
                "a manifest's mpp column overrides a stated scale."
            )
        return progress.started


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
