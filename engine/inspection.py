"""Look over an archive before embedding it. Nothing is written."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from slidewise.engine.annotations.regions import chosen_classes
from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.progress import Observer
from slidewise.engine.core.settings import DEFAULT_ENCODER, InputKind, Settings, usable_cores
from slidewise.engine.encoders.presets import PRESETS
from slidewise.engine.encoders.spec import parse_spec
from slidewise.engine.inputs.collect import Inputs, collect
from slidewise.engine.inputs.copies import Original, Originals
from slidewise.engine.inputs.fingerprint import fingerprint
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.survey import Survey, survey
from slidewise.engine.pipeline.task import Request
from slidewise.engine.workers.worker import Worker

COORDS_BYTES = 16
MAX_THREADS = 16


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
    observer: Observer | None = None,
) -> list[Survey]:
    """What `embed` would make of each input, given the same arguments."""
    request, observer = Request(settings or Settings(), slide_mpp), observer or Observer()
    widths = [feature_width(spec) for spec in ([encoders] if isinstance(encoders, str) else encoders)]
    tile_bytes = sum(width * np.dtype(request.settings.dtype).itemsize + COORDS_BYTES for width in widths)
    found = collect(inputs, kind, masks, regions=regions, region_classes=chosen_classes(regions, region_classes))
    for note in found.notes:
        observer.note(note)

    sources, copies = find_copies(found.sources)

    def look_at(source: Source) -> Survey:
        if source.problem or source.id in copies:
            return Survey(source.id, str(source.path), source.patient, problem=source.problem)
        try:
            return worker.call(survey, source, request.settings, request.slide_mpp)
        except SlideError as error:
            return Survey(source.id, str(source.path), source.patient, problem=str(error))

    surveys: dict[str, Survey] = {}
    tiles = 0
    pool = ThreadPoolExecutor(min(usable_cores(), MAX_THREADS))
    try:
        with Worker() as worker:
            for seen in pool.map(look_at, sources):
                if original := copies.get(seen.id):
                    seen = as_copy(seen, original, surveys[original.id])
                surveys[seen.id] = replace(seen, bytes=seen.tiles * tile_bytes)
                tiles += seen.tiles
                observer.progress(tiles, len(surveys), len(sources), len(surveys) / len(sources))
    finally:
        pool.shutdown(cancel_futures=True)
    return list(surveys.values())


def find_copies(sources: list[Source]) -> tuple[list[Source], dict[str, Original]]:
    """The sources, with the reason where one cannot be read, and by id what each copy is a copy of."""
    originals, checked, copies = Originals(), [], {}
    for source in sources:
        try:
            if not source.problem and (original := originals.claim(source, fingerprint(source))):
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
    """From the table where it can be, which spares loading torch."""
    name = parse_spec(spec).name
    if name in PRESETS:
        return PRESETS[name].width
    from slidewise.engine.encoders.load import load_encoder

    return load_encoder(f"{name}@random").width
