"""A study's downstream tasks, for each run's chosen snapshot and each baseline."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from slidewise.engine.core.atomic import write_atomically
from slidewise.engine.core.errors import SlidewiseError, reading
from slidewise.engine.core.identity import hashed_text, stored_settings
from slidewise.engine.core.progress import Notice, Observer, code_of
from slidewise.engine.core.settings import Device
from slidewise.engine.core.urls import is_url
from slidewise.engine.pipeline.report import Report
from slidewise.probes.cohort.folds import NOTHING_TO_TEST
from slidewise.probes.cohort.join import read_cohort
from slidewise.probes.cohort.overlap import Used
from slidewise.probes.cohort.settings import TableOptions
from slidewise.probes.cohort.split_files import find_split_files
from slidewise.probes.dense.finetuning import finetune
from slidewise.probes.dense.report import Finetuned
from slidewise.probes.mil.checks import check_survival_can_be_scored
from slidewise.probes.mil.evaluation import classify_slides
from slidewise.probes.mil.settings import Mil
from slidewise.probes.report import summary
from slidewise.probes.report.sections import scoring_notes
from slidewise.probes.scoring.intervals import Estimate
from slidewise.probes.scoring.results import Row
from slidewise.probes.scoring.rows import Scored, paired_differences
from slidewise.probes.study.config import Data, Study, TaskData
from slidewise.probes.study.findings import Candidate, TaskScores
from slidewise.probes.study.holdout import Holdout

TABLES = ("rows", "differences", "by_site")  # the lists of rows that a task has
FINISHED = "finished.json"
# What the digest in that file hashes, in this order. Studies that users have stored depend on both lists.
HASHED_DATA = ("task", "data", "labels", "label_column", "split_file")
HASHED_SETTINGS = (
    "model", "bag", "folds", "held_out", "epochs", "min_epochs", "patience", "lr", "weight_decay", "subtyping",
    "standardise", "seed",
)  # fmt: skip


def check_tasks(study: Study) -> None:
    """Refuse a task whose files are missing, before the days of training."""
    for name, (data, _) in study.tasks.items():
        if data.task == "mil" and not (data.labels or study.data.labels or study.data.sample):
            raise SlidewiseError(f"[tasks.{name}] needs labels: a table with a class for each slide or patient.")
        paths = [data.data, data.split_file, *data.labels]
        if name in study.externals:
            external = study.externals[name]
            paths += [*external.labels, *(path for path in external.inputs if not is_url(path))]
        for path in map(Path, filter(None, paths)):
            with reading(path):
                path.stat()


def check_tasks_can_be_tested(study: Study, holdout: Holdout) -> None:
    """Refuse a `mil` task that cannot be scored without the patients whom the runs use, before any training."""
    for name, (own, settings) in study.tasks.items():
        if not (isinstance(settings, Mil) and study.runs):
            continue
        data = _with_the_studys_tables(own, study.data, settings)
        options = TableOptions(**data.table_options())
        splits = find_split_files([Path(data.split_file)] if data.split_file else [])
        joined = read_cohort(holdout.slides, data.labels, options, splits, target=settings.table_target)
        is_labelled = joined.cohort.is_labelled
        may_be_tested = is_labelled & ~holdout.used.rows_of(joined.cohort)
        named_tests = [split.rows("test") for split in joined.supplied.values() if "test" in split.names]
        if named_tests:
            may_be_tested &= np.isin(np.arange(len(may_be_tested)), np.concatenate(named_tests))
        if not is_labelled.any():
            continue  # the task itself says best why nothing matched
        if not may_be_tested.any():
            raise SlidewiseError(f"[tasks.{name}]: {NOTHING_TO_TEST}")
        try:
            check_survival_can_be_scored(joined.cohort, np.flatnonzero(may_be_tested))
        except SlidewiseError as error:
            raise SlidewiseError(f"[tasks.{name}]: {error}") from error


def run_task(
    study: Study,
    name: str,
    candidates: Sequence[Candidate],
    embedded: Report,
    used: Used,
    out: Path,
    device: Device,
    observer: Observer,
) -> TaskScores:
    """Run the task `name` in `out` for each candidate, and return its scores under the candidates' names.

    A `mil` task is tested on nothing that the runs have `used`.
    """
    data, settings = study.tasks[name]
    folders = {candidate.folder: candidate.spec for candidate in candidates}
    if isinstance(settings, Mil):
        scores = _mil(
            _with_the_studys_tables(data, study.data, settings),
            settings,
            list(folders),
            embedded,
            used,
            out,
            device,
            observer,
        )
    else:
        assert data.data and data.task != "mil"
        settings = replace(settings, device=device)
        done = [
            finetune(data.task, data.data, spec, out / own, settings, observer=observer)
            for own, spec in folders.items()
        ]
        scores = _of_finetuning(done)
    return under_study_names(scores, candidates)


def under_study_names(scores: TaskScores, candidates: Sequence[Candidate]) -> TaskScores:
    """With the candidates' names in place of the store's. Several candidates may be one encoder of the store."""
    tables: dict[str, Any] = {table: _renamed(getattr(scores, table), candidates) for table in TABLES}
    return replace(scores, **tables)


def _of_finetuning(done: Sequence[Finetuned]) -> TaskScores:
    """All encoders were tested on the same images and resamples, so their scores can be paired."""
    return TaskScores(
        done[0].task,
        [row for each in done for row in each.rows],
        [done[0].split],
        list(dict.fromkeys(text for each in done for text in each.warnings)),
        paired_differences({each.encoder: Scored(each.rows, each.resampled) for each in done}),
        [row for each in done for row in each.by_site],
    )


def _renamed(rows: Sequence[Row], candidates: Sequence[Candidate]) -> list[Row]:
    renamed = []
    for candidate in candidates:
        for row in rows:
            if row.encoder != candidate.folder:
                continue
            if row.minus in (None, row.encoder):
                renamed.append(replace(row, encoder=candidate.name, minus=row.minus and candidate.name))
            else:
                others = [other.name for other in candidates if other.folder == row.minus]
                renamed += [replace(row, encoder=candidate.name, minus=other) for other in others]
    return renamed


def _with_the_studys_tables(task: TaskData, study: Data, settings: Mil) -> TaskData:
    """A task without tables takes the study's, and its options for them unless it has its own."""
    inherited: dict[str, Any] = {"patient_pattern": study.patient_pattern}
    if not task.labels:
        inherited = study.table_options() | {"labels": study.labels or study.inputs}  # the sample's manifest has labels
        if settings.target == "survival":
            del inherited["label_column"]
        if task.label_column or study.annotations or settings.target != "class":  # map and drop are about other classes
            del inherited["map"], inherited["drop"]
    return replace(task, **{name: getattr(task, name) or value for name, value in inherited.items()})


def _mil(
    data: TaskData,
    settings: Mil,
    encoders: list[str],
    embedded: Report,
    used: Used,
    out: Path,
    device: Device,
    observer: Observer,
) -> TaskScores:
    """Its scores are kept with a digest of all that they depend on, so that a resumed study does not train it again."""
    splits = [data.split_file] if data.split_file else []
    slides = sorted((r.id, r.fingerprint or "", r.patient or "", r.status, r.tiles) for r in embedded.records)
    data_text = hashed_text("TaskData", stored_settings(data, HASHED_DATA))
    settings_text = hashed_text("Mil", stored_settings(settings, HASHED_SETTINGS))
    digest = hashlib.sha256(f"({data_text}, {settings_text}, {encoders!r}, {slides!r})".encode())
    if used != Used():
        digest.update(json.dumps([sorted(used.slides), sorted(used.patients)]).encode())
    for given in map(Path, (*data.labels, *splits)):
        with reading(given):
            for path in sorted(given.glob("*.csv")) if given.is_dir() else [given]:
                digest.update(path.read_bytes())
    with suppress(OSError, KeyError, TypeError, ValueError):
        kept = json.loads((out / FINISHED).read_bytes())
        if kept.pop("digest") == digest.hexdigest():
            return _restored(kept)
    result = classify_slides(
        embedded.store,
        data.labels,
        out,
        settings,
        encoders=encoders,
        split_files=splits,
        untested=used,
        device=device,
        overwrite=True,  # the chosen snapshots may have changed
        observer=observer,
        **data.table_options(),
    ).result
    scores = TaskScores(data.task, result.rows, *summary.statements([result]), result.differences, result.by_site)
    scores.statements.extend(scoring_notes(result))
    kept = asdict(scores) | {"codes": list(map(code_of, scores.warnings)), "digest": digest.hexdigest()}
    write_atomically(out / FINISHED, json.dumps(kept).encode())
    return scores


def _restored(kept: dict[str, Any]) -> TaskScores:
    """From the content of finished.json. That of version 0.2.0 has no codes, and only the one table of rows."""
    tables = {
        table: [Row(**row | {"value": Estimate(**row["value"])}) for row in kept.get(table, ())] for table in TABLES
    }
    codes = kept.get("codes") or ["other"] * len(kept["warnings"])
    warnings: list[str] = list(map(Notice, codes, kept["warnings"]))
    return TaskScores(kept["task"], statements=kept["statements"], warnings=warnings, **tables)
