"""The main job: embed slides and patches into a store."""

import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from slidewise.engine.annotations.regions import chosen_classes
from slidewise.engine.core.errors import SlidewiseError, StoppedError, needs_encoder
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Observer, as_observer
from slidewise.engine.core.settings import DEFAULT_ENCODER, LOSSY, UNKNOWN_WEIGHTS, InputKind, Runtime, Settings
from slidewise.engine.core.text import counted, some
from slidewise.engine.encoders.own_scale import choose_scale, off_scale
from slidewise.engine.encoders.spec import CodeNotAskedForError, commits_in, stored_spec
from slidewise.engine.inputs.collect import Inputs, collect
from slidewise.engine.inputs.shards import parse_shard, take_shard
from slidewise.engine.pipeline.plan import Plan
from slidewise.engine.pipeline.progress import Progress
from slidewise.engine.pipeline.report import Report
from slidewise.engine.pipeline.specs import EncoderChoices, as_specs, at_stored_commits, unread_configs
from slidewise.engine.pipeline.task import Loaded, Request
from slidewise.engine.pipeline.workers import WorkerPool
from slidewise.engine.store.foreign import refuse_foreign_files
from slidewise.engine.store.store import REPLACED, Store, create_store, existing_store

BETTER_ENCODERS = (
    "resnet50 was trained on photographs; uni2-h, virchow2, h-optimus-0 or ctranspath do better on tissue "
    "(see `slidewise encoders`)."
)


class EmbedOptions(TypedDict, total=False):
    """The keywords that `embed` passes on to `Embedder.embed`."""

    slide_mpp: float | None
    kind: InputKind
    masks: str | Path | None
    regions: str | Path | None
    region_classes: str | Sequence[str]
    shard: str | None
    overwrite: bool
    observer: Observer | None


class Embedder:
    """Keeps its encoders loaded between calls of `embed`. Use it in a `with` block.

    Args:
        encoders: One or more of what `--encoder` takes, or of your own `torch.nn.Module` or `Encoder`. Several share
            one decode of each slide.
        runtime: The device, the number of cores and the other choices that change only the speed.
        ray: The address of a running Ray cluster to do the work on.
    """

    def __init__(
        self, encoders: EncoderChoices = DEFAULT_ENCODER, runtime: Runtime | None = None, ray: str | None = None
    ) -> None:
        self.specs = as_specs(encoders)
        self.runtime = runtime or Runtime()
        self.expected_folder: str | None = None  # where the one encoder was taken from a store, not from the user
        self._pool = WorkerPool(self.specs, self.runtime, ray)
        self._commits: set[str] = set()  # on the hub, of the weights that the workers hold

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the worker processes. A later call of `embed` starts them again."""
        self._pool.close()

    def identities(self) -> dict[str, dict[str, Any]]:
        """Load the encoders. By the name of its folder, what identifies each: its weights' hash and preprocessing."""
        self._pool.launch()
        return self._loaded().encoders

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
        skip: Sequence[Path] = (),
    ) -> Report:
        """Do what the store still lacks. A slide that fails is in the report; an error means that none could go on.

        Args:
            inputs: One or more slides, folders of slides or of patches, or manifest tables, as paths or URLs.
            out: The store: a folder, new or from an earlier run.
            settings: The tiles' scale and size, and the other choices that decide the stored values. Where `mpp` or
                `tile` is left out, an existing folder keeps its own and a new one takes its encoder's.
            slide_mpp: The microns per pixel of slides that state no believable scale.
            kind: Whether small plain images are `slides` or `patches`. `auto` decides by their headers.
            masks: A folder of your own tissue masks, named by slide id.
            regions: A folder of annotations, named by slide id. Only the tissue inside them is embedded.
            region_classes: The classes of annotation that count as regions. By default, all do.
            shard: `I/N`, to do only one of N shares of the inputs.
            overwrite: Whether to redo slides whose file, mask or scale has changed.
            observer: Hears of progress, notes and warnings.
            skip: Folders among the inputs that are to be passed over.
        """
        began = time.perf_counter()
        observer = as_observer(observer)
        classes = chosen_classes(regions, region_classes)
        request = Request(settings or Settings(), slide_mpp, masks is not None, overwrite, region_classes=classes)
        share = None if shard is None else parse_shard(shard)
        out = user_path(out)
        self._use(at_stored_commits(self.specs, existing_store(out)))
        self._launch(request.settings)  # the encoders load while the inputs are listed
        found = collect(inputs, kind, masks, skip=[out, *skip], regions=regions, region_classes=classes, urls=True)
        for note in found.notes:
            observer.note(note)

        loaded = self.load(request.settings)
        if self.expected_folder:
            check_loaded([self.expected_folder], loaded)
        refuse_foreign_files(out, found.sources, list(loaded.encoders))
        store = create_store(out)
        request = replace(request, settings=choose_scale(request.settings, loaded.presets, _kept_scale(store, loaded)))
        plan = Plan(store, request, loaded.encoders)
        sources = plan.register(found.sources)
        if share:
            sources = take_shard(sources, *share)
        plan.add_all(sources)

        report = Report(store, loaded.device, settings=request.settings)
        report.already_done = sum(record.status == "done" for record in plan.results.values())
        if any(not source.patches for source in sources):
            observer.note(f"Tiles are {request.settings.tile} px at {request.settings.mpp:g} µm/px.")
            report.run_warnings = off_scale(request.settings, loaded.presets)
        has_own_scale = all(preset.mpp for preset in loaded.presets.values())
        report.run_warnings += unread_configs(self.specs, loaded.encoders, has_own_scale)
        for warning in report.run_warnings:
            observer.warn(warning)
        if plan.shrunk and not overwrite:
            observer.note(
                f"Some patches of {some(plan.shrunk)} are no longer in their folder, so their features go out of use. "
                f"The earlier files are kept in {store.root / REPLACED}, which you may delete."
            )
        self.carry_out(plan, loaded, report, observer, began)
        return report

    def load(self, settings: Settings) -> Loaded:
        """Wait until the encoders are loaded, on a device that can work with these settings."""
        self._launch(settings)
        return self._loaded()

    def carry_out(self, plan: Plan, loaded: Loaded, report: Report, observer: Observer, began: float) -> None:
        """Do the plan's tasks and add the results to `report`. Start-up counts from the `perf_counter` time `began`."""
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
        failed_before = {record.id: record for record in report.failed}
        records = {record.id: record for record in report.records} | plan.results | failed_before
        report.records = list(records.values())
        report.device = loaded.device
        report.start_up_s += started - began

    def _loaded(self) -> Loaded:
        loaded = self._pool.load()
        self._commits = {preset.revision for preset in loaded.presets.values()}
        return loaded

    def _use(self, specs: list[str]) -> None:
        """Have the workers load these specs. They start again unless they hold the same commits already."""
        for wanted, held in zip(specs, self._pool.specs, strict=True):
            commits = set(commits_in(wanted).values())
            if wanted != held and not (commits and commits <= self._commits and self._pool.workers):
                self._pool.close()
                self._pool.specs = specs
                return

    def _launch(self, settings: Settings) -> None:
        """A lossy precision takes the CPU even where there is a GPU, so that a store's setting works everywhere."""
        runtime = self.runtime
        if settings.precision in LOSSY:
            if runtime.device == "cuda":
                raise SlidewiseError(f"--precision {settings.precision} runs only on a CPU, not with --device cuda.")
            runtime = replace(runtime, device="cpu")
        self._pool.switch(runtime)
        self._pool.launch()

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
        report.seconds += time.perf_counter() - progress.started
        if plan.request.slide_mpp is not None and progress.kept_own_scale:
            observer.note(
                f"--slide-mpp was not used for {counted(progress.kept_own_scale, 'slide')} with a stated scale; "
                "a manifest's mpp column overrides a stated scale."
            )
        return progress.started


def embed(
    inputs: Inputs,
    out: str | Path,
    encoders: "EncoderChoices | None" = None,
    settings: Settings | None = None,
    runtime: Runtime | None = None,
    *,
    ray: str | None = None,
    **options: Unpack[EmbedOptions],
) -> Report:
    """Find the tissue, cut tiles, encode them and store the features. The same call resumes.

    Args:
        inputs: One or more slides, folders of slides or of patches, or manifest tables, as paths or URLs.
        out: The store: a folder, new or from an earlier run.
        encoders: One or more of what `--encoder` takes, or of your own `torch.nn.Module` or `Encoder`. By default,
            the store's encoder if it has just one, and otherwise `resnet50`.
        settings: The tiles' scale and size, and the other choices that decide the stored values.
        runtime: The device, the number of cores and the other choices that change only the speed.
        ray: The address of a running Ray cluster to do the work on.
        options: The keywords of `Embedder.embed`, such as `slide_mpp`, `masks` and `overwrite`.
    """
    folder = None
    if encoders is None:
        store = existing_store(user_path(out))
        folders = [name for name in store.encoders if store.settings_of(name)] if store else []
        encoders = DEFAULT_ENCODER
        if store and len(folders) == 1:
            folder = folders[0]
            encoders = spec_of_folder(store, folder, "Name them with --encoder NAME@FILE.")
            as_observer(options.get("observer")).note(f"Using the store's encoder, {folder}.")
    with Embedder(encoders, runtime, ray) as embedder:
        embedder.expected_folder = folder
        if embedder.specs == [DEFAULT_ENCODER]:
            as_observer(options.get("observer")).note(BETTER_ENCODERS)
        return embedder.embed(inputs, out, settings, **options)


def spec_of_folder(store: Store, folder: str, advice: str, weights: str | Path | None = None) -> str:
    """What `--encoder` would have to say to add to a store's folder.

    Args:
        store: The store.
        folder: The name of an encoder's folder in it.
        advice: What to tell the user if the file of weights is no longer where the store last saw it.
        weights: The file to use in that case.
    """
    weights_hash = (store.settings_of(folder) or {})["weights_hash"]
    if weights_hash == UNKNOWN_WEIGHTS:
        raise needs_encoder(folder)
    recorded = (file.provenance.get("spec") for file in store.readable_files(folder))
    try:
        return stored_spec(folder, weights_hash, recorded, None)
    except SlidewiseError as error:
        if weights is None and isinstance(error, CodeNotAskedForError):
            raise
        if weights is None:
            raise SlidewiseError(f"The weights that made {store.root / folder} cannot be found. {advice}") from error
        recorded = (file.provenance.get("spec") for file in store.readable_files(folder))
        return stored_spec(folder, weights_hash, recorded, weights)


def check_loaded(folders: Iterable[str], loaded: Loaded) -> None:
    """Refuse to go on where a file of weights that a store names now holds other weights."""
    for folder in folders:
        if folder not in loaded.encoders:
            raise SlidewiseError(f"The weights that were loaded ({some(loaded.encoders)}) did not make {folder}.")


def _kept_scale(store: Store, loaded: Loaded) -> dict[str, Any] | None:
    """The settings of a folder that the run continues. New encoders without a scale of their own join the store's."""
    for name in loaded.encoders:
        settings = store.settings_of(name)
        if settings:
            return settings
    if any(preset.mpp for preset in loaded.presets.values()):
        return None
    others = [settings for settings in map(store.settings_of, store.encoders) if settings]
    scales = {(settings.get("mpp"), settings.get("tile")) for settings in others}
    return others[0] if len(scales) == 1 else None
