"""The one call behind `slidewise predict`, for every kind of model."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from slidewise.engine.core.allocator import recycled_memory
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Notice, Observer, as_observer, code_of
from slidewise.engine.core.settings import Runtime
from slidewise.engine.core.text import some
from slidewise.engine.inputs.collect import Inputs
from slidewise.engine.slides.supervised import SlideReader
from slidewise.engine.store.records import Record
from slidewise.engine.store.store import Store
from slidewise.probes.cohort.label_tables import Tables
from slidewise.probes.cohort.patients import Patients
from slidewise.probes.dense.settings import SETTINGS
from slidewise.probes.predict.embedding import given_store
from slidewise.probes.predict.features import FeaturePredictor
from slidewise.probes.predict.folder import PredictionFolder
from slidewise.probes.predict.labels import Labels
from slidewise.probes.predict.outputs import PATCHES, PATIENTS, TABLE, PatchTable, Prediction
from slidewise.probes.predict.seen import mark_seen, seen_warning
from slidewise.probes.predict.settings import Reading, Scoring
from slidewise.probes.predict.validation import validate
from slidewise.probes.report import summary
from slidewise.probes.report.files import csv_bytes
from slidewise.probes.report.folder import PAGE, RESULTS
from slidewise.probes.report.folder import TABLE as SCORES
from slidewise.probes.scoring.results import Result
from slidewise.probes.scoring.saved import SavedModel, load_model

FIRST_COLUMNS = ("slide_id", "patient_id", "status", "reason")
SEEN = "seen_in_training"
REPORT_FILES = (PAGE, RESULTS, SCORES, PATIENTS)


@dataclass(frozen=True)
class Predictions:
    """What `predict` did."""

    table: Path  # predictions.csv, with a row for each input
    done: int
    failed: dict[str, str]  # the reasons, by id
    warnings: list[str]
    result: Result | None = None  # the scores, where labels were given
    report: Path | None = None  # their page


class Predictor(Protocol):
    """Applies one kind of model to the inputs."""

    outputs: Sequence[str]  # the folders that it writes
    columns: Sequence[str]  # of predictions.csv, after FIRST_COLUMNS; any other values follow them
    patches: PatchTable
    warnings: list[str]  # about no single input

    def began_store(self) -> bool:
        """Whether the store in the output folder can only be one that this same call began."""

    def predict(self, folder: PredictionFolder, reader: SlideReader) -> Iterator[Prediction]:
        """Write each input's files, and say what became of it. An input that fails does not stop the others."""

    def earlier(self) -> Iterator[Prediction]:
        """What earlier calls predicted in this folder, which the table keeps."""


def predict(
    run: str | Path,
    inputs: Inputs | Store,
    out: str | Path,
    reading: Reading = Reading(),
    runtime: Runtime = Runtime(),
    *,
    labels: Tables | None = None,
    encoder: str | None = None,
    model: str | None = None,
    network: str | type | None = None,
    observer: Observer | Callable[[str], None] | None = None,
    **table_options: Any,
) -> Predictions:
    """Apply a saved model to new slides or images and, with `labels`, score it on them. The same call resumes.

    An input that fails is listed in the result, and the others are done. An error means that none could start.

    Args:
        run: The output folder of `probe linear`, `mil` or `finetune`, or one model's file.
        inputs: Slides, folders of slides or of patches, manifests, or one store.
        out: The folder for the tables, overlays and GeoJSON. It belongs to this one model.
        reading: How the inputs are read.
        runtime: The device, batch size and threads, and how long a slide may hang.
        labels: Tables of slides or patients. The model is scored against them, by patient and without the patients that
            it was trained on, and `out` gets results.json and a report.
        encoder: Whose model to apply, where the run has one for each of several encoders.
        model: Which model to apply, where a run of `mil` compared several.
        network: The class, or `py:MODULE:CLASS`, of a MIL network of the user's own. The saved model holds no code.
        observer: Hears of the progress, of inputs that fail, and of warnings.
        **table_options: The fields of `Scoring`, such as `label_column`.
    """
    observer = as_observer(observer)
    scoring = Scoring(**table_options)
    saved = load_model(run, encoder, model)
    tables = Labels.of(saved, labels, scoring)
    out = user_path(out)
    if isinstance(inputs, Store):
        paths: Sequence[str | Path] = [inputs.root]
        store: Store | None = inputs
    else:
        paths = [inputs] if isinstance(inputs, str | Path) else list(inputs)
        store = given_store(paths)
    predictor = _predictor(saved, store or paths, out, reading, runtime, observer, tables, network)
    outputs = [*predictor.outputs, *(REPORT_FILES if tables.are_scored else ())]
    folder = PredictionFolder(out, saved, store.root if store else None, outputs, predictor.began_store)
    with folder, SlideReader(runtime.timeout_s) as reader, recycled_memory():
        if not tables.are_scored and folder.earlier and PAGE in folder.earlier.published:
            observer.warn(Notice("report-removed", f"Without --labels, this run removes the report in {out}."))
        current = []
        for prediction in predictor.predict(folder, reader):
            current.append(prediction)
            if prediction.status != "done" and not prediction.reported:
                observer.settled(Record(prediction.slide_id, "", prediction.status, reason=prediction.reason))
        by_id = {each.slide_id: each for each in (*predictor.earlier(), *current)}  # the later counts
        patients = tables.patients({slide_id: each.patient_id for slide_id, each in by_id.items()})
        predictions = mark_seen([by_id[name] for name in sorted(by_id)], saved, patients, scoring.new_patients)
        warnings = _warnings(predictor, current)
        files = {TABLE: _table(predictions, predictor.columns, patients)}
        if predictor.patches.header:
            files[PATCHES] = csv_bytes(predictor.patches.header, predictor.patches.rows)

        result = None
        if tables.are_scored:
            try:
                result, report = _score(saved, run, paths, predictions, tables, warnings)
            except SlidewiseError as error:
                folder.finish(files, [*warnings, *seen_warning(predictions)])
                raise SlidewiseError(f"{error} The predictions themselves are in {out / TABLE}.") from error
            files |= report
            statements, warnings = summary.statements([result])
        else:
            statements = list(patients.sources)
            warnings += [*patients.notes, *seen_warning(predictions)]
        folder.finish(files, warnings)
    for statement in statements:
        observer.note(statement)
    for warning in warnings:
        observer.warn(warning)
    done = sum(each.status == "done" for each in current)
    failed = {each.slide_id: str(each.reason) for each in current if each.status in ("failed", "pending")}
    return Predictions(out / TABLE, done, failed, warnings, result, out / PAGE if result else None)


def _predictor(
    saved: SavedModel,
    inputs: Store | Sequence[str | Path],
    out: Path,
    reading: Reading,
    runtime: Runtime,
    observer: Observer,
    labels: Labels,
    network: str | type | None,
) -> Predictor:
    if network and saved.task != "mil":
        raise SlidewiseError("--network applies only to a model of `mil` that was trained with a network of your own.")
    if saved.task not in SETTINGS:
        return FeaturePredictor(saved, inputs, out, reading, runtime, observer, labels, network)
    if isinstance(inputs, Store):
        raise SlidewiseError(f"{inputs.root} is a store, and a model of `finetune` reads pixels: give the slides.")
    from slidewise.probes.predict.pixels import PixelPredictor  # only these models need timm and torchvision

    return PixelPredictor(saved, inputs, out, reading, runtime, observer)


def _score(
    saved: SavedModel,
    run: str | Path,
    inputs: Sequence[str | Path],
    predictions: Sequence[Prediction],
    labels: Labels,
    warnings: Sequence[str],
) -> tuple[Result, dict[str, bytes]]:
    """The scores, and the files of their report. The page names the run and the inputs without their folders."""
    from slidewise.probes.predict.report import report_files  # scikit-learn, which is slow to import

    model = user_path(run).resolve().name
    sources = [Path(path).resolve().name for path in inputs if os.path.lexists(path)]  # a URL may hold credentials
    validation = validate(saved, predictions, labels, some(sources, 3), warnings)
    return validation.result, report_files(validation, model)


def _warnings(predictor: Predictor, predictions: Sequence[Prediction]) -> list[str]:
    warnings = list(dict.fromkeys(predictor.warnings))
    for prediction in predictions:
        warnings += [Notice(code_of(text), f"{prediction.slide_id}: {text}.") for text in prediction.warnings]
    return warnings


def _table(predictions: Sequence[Prediction], columns: Sequence[str], patients: Patients) -> bytes:
    columns = list(dict.fromkeys([*columns, *(name for each in predictions for name in each.values)]))
    rows = []
    for each in predictions:
        values = {**each.values, SEEN: each.seen}
        patient = patients.of(each.slide_id) or each.patient_id
        rows.append([each.slide_id, patient, each.status, each.reason, *map(values.get, columns)])
    return csv_bytes([*FIRST_COLUMNS, *columns], rows)
