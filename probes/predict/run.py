"""The one call behind `slidewise predict`, for every kind of model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from slidewise.engine.core.allocator import recycled_memory
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Notice, Observer, as_observer, code_of
from slidewise.engine.core.settings import Runtime
from slidewise.engine.core.text import some
from slidewise.engine.encoders.snapshots import Seen, marks_in
from slidewise.engine.inputs.collect import Inputs
from slidewise.engine.slides.supervised import SlideReader
from slidewise.engine.store.records import Record
from slidewise.engine.store.store import Store
from slidewise.probes.dense.settings import SETTINGS
from slidewise.probes.predict.embedding import given_store
from slidewise.probes.predict.features import FeaturePredictor
from slidewise.probes.predict.folder import PredictionFolder
from slidewise.probes.predict.outputs import PATCHES, TABLE, PatchTable, Prediction
from slidewise.probes.predict.settings import Reading
from slidewise.probes.report.files import csv_bytes
from slidewise.probes.scoring.saved import SavedModel, load_model

FIRST_COLUMNS = ("slide_id", "patient_id", "status", "reason")
SEEN = "seen_in_training"


@dataclass(frozen=True)
class Predictions:
    """What `predict` did."""

    table: Path  # predictions.csv, with a row for each input
    done: int
    failed: dict[str, str]  # the reasons, by id
    warnings: list[str]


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
    encoder: str | None = None,
    observer: Observer | Callable[[str], None] | None = None,
) -> Predictions:
    """Apply a saved model to new slides or images. The same call resumes.

    An input that fails is listed in the result, and the others are done. An error means that none could start.

    Args:
        run: The output folder of `probe linear`, `mil` or `finetune`, or one model's file.
        inputs: Slides, folders of slides or of patches, manifests, or one store.
        out: The folder for the tables, overlays and GeoJSON. It belongs to this one model.
        reading: How the inputs are read.
        runtime: The device, batch size and threads, and how long a slide may hang.
        encoder: Whose model to apply, where the run has one for each of several encoders.
        observer: Hears of the progress, of inputs that fail, and of warnings.
    """
    observer = as_observer(observer)
    saved = load_model(run, encoder)
    out = user_path(out)
    if isinstance(inputs, Store):
        paths: Sequence[str | Path] = [inputs.root]
        store: Store | None = inputs
    else:
        paths = [inputs] if isinstance(inputs, str | Path) else list(inputs)
        store = given_store(paths)
    predictor = _predictor(saved, store or paths, out, reading, runtime, observer)
    folder = PredictionFolder(out, saved, store.root if store else None, predictor.outputs, predictor.began_store)
    with folder, SlideReader(runtime.timeout_s) as reader, recycled_memory():
        predictions = []
        for prediction in predictor.predict(folder, reader):
            predictions.append(prediction)
            if prediction.status != "done" and not prediction.reported:
                observer.settled(Record(prediction.slide_id, "", prediction.status, reason=prediction.reason))
        was_seen = _recogniser(saved)
        warnings = _warnings(predictor, predictions, was_seen)
        tables = {TABLE: _table([*predictor.earlier(), *predictions], predictor.columns, was_seen)}
        if predictor.patches.header:
            tables[PATCHES] = csv_bytes(predictor.patches.header, predictor.patches.rows)
        folder.finish(tables, warnings)
    for warning in warnings:
        observer.warn(warning)
    done = sum(each.status == "done" for each in predictions)
    failed = {each.slide_id: str(each.reason) for each in predictions if each.status in ("failed", "pending")}
    return Predictions(out / TABLE, done, failed, warnings)


def _predictor(
    saved: SavedModel,
    inputs: Store | Sequence[str | Path],
    out: Path,
    reading: Reading,
    runtime: Runtime,
    observer: Observer,
) -> Predictor:
    if saved.task not in SETTINGS:
        return FeaturePredictor(saved, inputs, out, reading, runtime, observer)
    if isinstance(inputs, Store):
        raise SlidewiseError(f"{inputs.root} is a store, and a model of `finetune` reads pixels: give the slides.")
    from slidewise.probes.predict.pixels import PixelPredictor  # only these models need timm and torchvision

    return PixelPredictor(saved, inputs, out, reading, runtime, observer)


def _recogniser(saved: SavedModel) -> Callable[[Prediction], bool | None]:
    """A function that says whether the model learnt from an input, or None where that cannot be told."""
    seen = saved.details.get("seen", ())
    # A fine-tuned model stores the starts of its images' fingerprints as one text; the others store a list.
    holds = Seen(marks_in(seen)).holds if isinstance(seen, str) else frozenset(seen).__contains__

    def was_seen(prediction: Prediction) -> bool | None:
        return any(map(holds, prediction.fingerprints)) if prediction.fingerprints else None

    return was_seen


def _warnings(
    predictor: Predictor, predictions: Sequence[Prediction], was_seen: Callable[[Prediction], bool | None]
) -> list[str]:
    warnings = list(dict.fromkeys(predictor.warnings))
    for prediction in predictions:
        warnings += [Notice(code_of(text), f"{prediction.slide_id}: {text}.") for text in prediction.warnings]
    seen = sorted(prediction.slide_id for prediction in predictions if was_seen(prediction))
    if seen:
        text = f"The model learnt from {len(seen):,} of these inputs, so they are no test of it: {some(seen)}."
        warnings.append(Notice("seen-in-training", text))
    return warnings


def _table(
    predictions: Sequence[Prediction], columns: Sequence[str], was_seen: Callable[[Prediction], bool | None]
) -> bytes:
    """Of two predictions with one id, the later counts."""
    by_id = dict(sorted({each.slide_id: each for each in predictions}.items()))
    columns = list(dict.fromkeys([*columns, *(name for each in by_id.values() for name in each.values)]))
    rows = []
    for each in by_id.values():
        values = {**each.values, SEEN: was_seen(each)}
        rows.append([each.slide_id, each.patient_id, each.status, each.reason, *map(values.get, columns)])
    return csv_bytes([*FIRST_COLUMNS, *columns], rows)
