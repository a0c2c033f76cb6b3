"""Look over an archive before embedding it. Nothing is written."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from slidewise.engine.encoders.presets import PRESETS
from slidewise.engine.encoders.spec import parse_spec
from slidewise.engine.errors import SlideError
from slidewise.engine.inputs.collect import Inputs, collect
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.report import Observer
from slidewise.engine.pipeline.task import Request
from slidewise.engine.pipeline.worker import LocalWorker
from slidewise.engine.settings import DEFAULT_ENCODER, InputKind, Runtime, Settings, usable_cores
from slidewise.engine.survey import Survey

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
    observer: Observer | None = None,
) -> list[Survey]:
    """What `embed` would make of each input, given the same arguments."""
    request, observer = Request(settings or Settings(), slide_mpp), observer or Observer()
    widths = [feature_width(spec) for spec in ([encoders] if isinstance(encoders, str) else encoders)]
    tile_bytes = sum(width * np.dtype(request.settings.dtype).itemsize + COORDS_BYTES for width in widths)
    found = collect(inputs, kind, masks)
    for note in found.notes:
        observer.note(note)

    def look_at(source: Source) -> Survey:
        try:
            return worker.isolated("survey", source, request, on_progress=lambda done, total: None)
        except SlideError as error:
            return Survey(source.id, str(source.path), source.patient, problem=str(error))

    surveys, tiles = [], 0
    pool = ThreadPoolExecutor(min(usable_cores(), MAX_THREADS))
    try:
        with closing(LocalWorker([], Runtime(), usable_cores())) as worker:
            for survey in pool.map(look_at, found.sources):
                surveys.append(replace(survey, bytes=survey.tiles * tile_bytes))
                tiles += survey.tiles
                observer.progress(tiles, len(surveys), len(found.sources), len(surveys) / len(found.sources))
    finally:
        pool.shutdown(cancel_futures=True)
    return surveys


def feature_width(spec: str) -> int:
    """From the table where it can be, which spares loading torch."""
    name = parse_spec(spec).name
    if name in PRESETS:
        return PRESETS[name].width
    from slidewise.engine.encoders.load import load_encoder

    return load_encoder(f"{name}@random").width
