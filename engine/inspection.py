"""Look over an archive before embedding it. Nothing is kept."""

from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from slidewise.engine.annotations.regions import chosen_classes
from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.progress import Observer, as_observer
from slidewise.engine.core.settings import DEFAULT_ENCODER, InputKind, Runtime, Settings, reading_threads
from slidewise.engine.core.text import counted
from slidewise.engine.encoders.own_scale import choose_scale, off_scale, preset_of
from slidewise.engine.encoders.presets import PRESETS
from slidewise.engine.encoders.spec import parse_spec
from slidewise.engine.inputs.collect import Inputs, collect
from slidewise.engine.inputs.copies import Original, Originals
from slidewise.engine.inputs.fingerprint import fingerprint, with_fingerprints
from slidewise.engine.inputs.scratch import Scratch
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.survey import Survey, load_libraries, survey
from slidewise.engine.pipeline.task import Request
from slidewise.engine.workers.pool import dispatch
from slidewise.engine.workers.process import OnProgress
from slidewise.engine.workers.worker import Worker

OTHER_BYTES = 24  # a tile's coordinates and its two scores
SLIDES_A_PROCESS = 16  # fewer would not repay its start


def inspect(
    inputs: Inputs,
    encoders: str | Sequence[str] = DEFAULT_ENCODER,
    settings: Settings | None = None,
    *,
    slide_mpp: float | None = None,
    kind: InputKind = "auto",
    masks: str | Path | None = None,
    regions: str | Path | None = None,
    region_classes: str | Sequence[str] = (),
    runtime: Runtime | None = None,
    observer: Observer | None = None,
) -> list[Survey]:
    """What `embed` would make of each input in a new store: its format, scale, tiles and problems.

    Args:
        inputs: One or more slides, folders of slides or of patches, or manifest tables, as paths or URLs.
        encoders: One or more of `NAME` or `NAME@WEIGHTS`. They decide the disk space, and the default scale.
        settings: The tiles' scale and size, and the other choices that decide the stored values.
        slide_mpp: The microns per pixel of slides that state no believable scale.
        kind: Whether small plain images are `slides` or `patches`. `auto` decides by their headers.
        masks: A folder of your own tissue masks, named by slide id.
        regions: A folder of annotations, named by slide id. Only the tissue inside them is counted.
        region_classes: The classes of annotation that count as regions. By default, all do.
        runtime: Its `scratch` and `scratch_gb` say where slides at URLs are fetched to.
        observer: Hears of progress, notes and warnings.
    """
    observer = as_observer(observer)
    specs = [encoders] if isinstance(encoders, str) else encoders
    presets = {spec: preset_of(spec) for spec in specs}
    request = Request(choose_scale(settings or Settings(), presets), slide_mpp)
    value_bytes = np.dtype(request.settings.dtype).itemsize
    tile_bytes = sum(feature_width(spec) * value_bytes + OTHER_BYTES for spec in specs)
    classes = chosen_classes(regions, region_classes)
    with Surveyor() as first:  # which starts while the inputs are listed
        found = collect(inputs, kind, masks, regions=regions, region_classes=classes, urls=True)
        for note in found.notes:
            observer.note(note)
        if any(not source.patches for source in found.sources):
            observer.note(f"Tiles are {request.settings.tile} px at {request.settings.mpp:g} µm/px.")
            for warning in off_scale(request.settings, presets):
                observer.warn(warning)

        sources, copies = find_copies(with_fingerprints(found.sources))
        to_open = [source for source in sources if not source.problem and source.id not in copies]
        downloads = [source.remote.size for source in to_open if source.remote]
        if downloads:
            observer.note(f"Fetching {counted(len(downloads), 'slide')} in full: {sum(downloads) / 1e9:.3g} GB.")
        opened = survey_all(first, to_open, request, runtime or Runtime(), observer)

    surveys: dict[str, Survey] = {}
    for source in sources:
        seen = opened.get(source.id) or Survey(source.id, "", source.patient, problem=source.problem)
        seen = replace(seen, path=source.location)
        original = copies.get(source.id)
        if original:
            seen = as_copy(seen, original, surveys[original.id])
        surveys[seen.id] = replace(seen, bytes=seen.tiles * tile_bytes)
    return list(surveys.values())


class Surveyor(Worker):
    """A worker that starts at once, and loads the slide readers."""

    def __init__(self) -> None:
        super().__init__()
        self._loading = self.preload(load_libraries)

    def wait_until_ready(self) -> None:
        """A process that has died meanwhile is replaced by the next call."""
        wait([self._loading])


def survey_all(
    first: Surveyor, sources: list[Source], request: Request, runtime: Runtime, observer: Observer
) -> dict[str, Survey]:
    """Open the sources in child processes, several at once. Returns their surveys by id.

    Much of a survey is Python, of which a process runs one thread at a time. So with many slides, each thread
    has a process.
    """

    def look_at(worker: Worker, source: Source, _: OnProgress) -> Survey:
        try:
            if source.problem:
                raise SlideError(source.problem)
            return worker.call(survey, source, request.settings, request.slide_mpp)
        except SlideError as error:
            return Survey(source.id, source.location, source.patient, problem=str(error))
        finally:
            scratch.release(source)

    surveys: dict[str, Survey] = {}
    tiles = 0
    threads = reading_threads()
    processes = threads if len(sources) >= SLIDES_A_PROCESS * threads else 1
    with Scratch(sources, runtime, threads) as scratch, ExitStack() as stack:
        stack.enter_context(first)  # it stops before the copies that it is reading are deleted
        workers = [first, *(stack.enter_context(Surveyor()) for _ in range(processes - 1))]
        at_once = dict.fromkeys(workers, threads // processes)
        events = dispatch(scratch, len(sources), at_once, Surveyor.wait_until_ready, look_at)
        with closing(events):
            for seen in filter(None, (event.outcome for event in events)):
                surveys[seen.id] = seen
                tiles += seen.tiles
                observer.progress(tiles, len(surveys), len(sources), len(surveys) / len(sources))
    return surveys


def find_copies(sources: list[Source]) -> tuple[list[Source], dict[str, Original]]:
    """The sources, with the reason where one cannot be read, and by id what each copy is a copy of."""
    originals = Originals()
    checked = []
    copies = {}
    for source in sources:
        try:
            original = None if source.problem else originals.claim(source, fingerprint(source))
            if original:
                copies[source.id] = original
        except SlideError as error:
            source = replace(source, problem=str(error))
        checked.append(source)
    return checked, copies


def as_copy(survey: Survey, original: Original, theirs: Survey) -> Survey:
    """A copy of a slide without tissue is empty too, which is no failure."""
    problem = original.refusal(theirs.problem) if theirs.problem or theirs.tiles else None
    return replace(theirs, id=survey.id, path=survey.path, patient=survey.patient, tiles=0, problem=problem)


def feature_width(spec: str) -> int:
    """The length of an encoder's embedding. It comes from the table of presets where it can, which spares torch."""
    name = parse_spec(spec).name
    if name in PRESETS:
        return PRESETS[name].width
    from slidewise.engine.encoders.load import load_encoder

    return load_encoder(f"{name}@random").width
