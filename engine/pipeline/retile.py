"""Bring the slides that an older tissue rule tiled up to today's rule."""

import time
from collections import defaultdict
from pathlib import Path

from slidewise.engine.core.progress import Observer, as_observer
from slidewise.engine.core.settings import Runtime, Settings
from slidewise.engine.inputs.shards import parse_shard
from slidewise.engine.pipeline.embedder import Embedder, check_loaded, spec_of_folder
from slidewise.engine.pipeline.plan import Plan
from slidewise.engine.pipeline.report import Report
from slidewise.engine.pipeline.task import Request
from slidewise.engine.store.records import Record
from slidewise.engine.store.store import Store, as_store
from slidewise.engine.tissue.rule import RULE_VERSION

ADVICE = "Say where they are now with --weights FILE."


def retile(
    store: Store | str | Path,
    runtime: Runtime | None = None,
    *,
    weights: str | Path | None = None,
    shard: str | None = None,
    ray: str | None = None,
    observer: Observer | None = None,
) -> Report:
    """Find the tissue again in slides that an older tissue rule tiled, and embed those whose tiles change.

    The store says where the slides are, and which encoders and settings to use. A slide's old features stay in use
    until its new ones are complete, so the call can be interrupted and made again.

    Args:
        store: The store, or its folder.
        runtime: The device, the number of cores and the other choices that change only the speed.
        weights: Where an encoder's file of weights is now, if it has been moved.
        shard: `I/N`, to do only one of N shares of the slides.
        ray: The address of a running Ray cluster to do the work on.
        observer: Hears of progress, notes and warnings.
    """
    observer = as_observer(observer)
    store = as_store(store)
    index, count = (0, 1) if shard is None else parse_shard(shard)
    records = list(store.records().values())[index::count]  # of all slides, which no other shard's progress changes
    groups = _by_settings(store, _outdated_encoders(store, records))
    specs = {name: spec_of_folder(store, name, ADVICE, weights) for work in groups.values() for name in _names(work)}

    report = Report(store, "cpu")
    by_id = {record.id: record for record in records}
    for settings, work in groups.items():
        began = time.perf_counter()
        names = _names(work)
        with Embedder([specs[name] for name in names], runtime, ray) as embedder:
            loaded = embedder.load(settings)
            check_loaded(names, loaded)
            plan = Plan(store, Request(settings, retile=True), loaded.encoders)
            for slide_id, encoders in work.items():
                plan.add_to_retile(store.record(slide_id) or by_id[slide_id], encoders)
            embedder.carry_out(plan, loaded, report, observer, began)
    return report


def _is_outdated(tissue_rule: int | None) -> bool:
    """Whether today's tissue rule might choose other tiles than this version did."""
    return tissue_rule is not None and tissue_rule < RULE_VERSION


def _outdated_encoders(store: Store, records: list[Record]) -> dict[str, list[str]]:
    """By slide id, the encoders for which an older rule chose the slide's tiles, or found none."""
    stored = store.encoders_by_slide()
    in_store = store.encoders
    outdated = {}
    for record in records:
        files = store.current_files(record, stored.get(record.id, []))
        names = [name for name, provenance in files.items() if _is_outdated(record.rule_of(name, provenance))]
        if not files and record.status == "empty" and _is_outdated(record.rule_that_found_nothing):
            names = [name for name in record.encoders if name in in_store]
        if names:
            outdated[record.id] = names
    return outdated


def _by_settings(store: Store, outdated: dict[str, list[str]]) -> dict[Settings, dict[str, list[str]]]:
    """Encoders with the same settings are redone together, on one decode."""
    settings = {name: Settings.from_stored(store.settings_of(name) or {}) for name in _names(outdated)}
    groups: dict[Settings, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for slide_id, names in outdated.items():
        for name in names:
            groups[settings[name]][slide_id].append(name)
    return groups


def _names(work: dict[str, list[str]]) -> list[str]:
    return sorted({name for names in work.values() for name in names})
