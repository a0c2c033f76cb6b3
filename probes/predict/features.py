"""Apply a linear probe or a MIL model to every slide of a store, embedding new inputs first."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from slidewise.engine.core.devices import choose_array_device
from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.progress import Notice, Observer
from slidewise.engine.core.settings import Runtime, usable_cores
from slidewise.engine.core.text import some
from slidewise.engine.pipeline.batches import ahead
from slidewise.engine.slides.supervised import SlideReader
from slidewise.engine.store.features import SlideFeatures, tile_level0
from slidewise.engine.store.notices import summarise
from slidewise.engine.store.records import Record
from slidewise.engine.store.sources import scanned_bounds
from slidewise.engine.store.store import Store
from slidewise.probes.mil.bags import Bag, Piece
from slidewise.probes.mil.cutoffs import answer_columns
from slidewise.probes.mil.labelled import slides_of, was_seen_by_encoder
from slidewise.probes.predict.embedding import collect_inputs, embed_for
from slidewise.probes.predict.folder import STORE, PredictionFolder
from slidewise.probes.predict.labels import Labels
from slidewise.probes.predict.outputs import (
    GEOJSON,
    OVERLAYS,
    TILES,
    PatchTable,
    Prediction,
    SlideOutputs,
    TileScores,
    class_shares,
)
from slidewise.probes.predict.settings import Reading
from slidewise.probes.predict.tiles import BagScores, TileModel
from slidewise.probes.report.overlays import Overlay, attention_ranks
from slidewise.probes.scoring.saved import SavedModel

NOTE_EVERY_S = 30
MAX_WRITERS = 4  # threads that read thumbnails and write files while the next bags are scored
SLIDE_FILES = (TILES, GEOJSON, OVERLAYS)
NO_PATIENT = Notice(
    "no-patient", "The model takes a patient's slides together, but those without a patient id go alone."
)
NO_TISSUE = Notice(
    "source-gone", "Some overlays show no tissue: their slides are unknown, at URLs, moved, changed or broken."
)
GEOJSON_OFFSET = Notice(
    "geojson-offset",
    "Some MRXS, SCN or BIF slides have moved or changed, and the store does not hold their scanned area. Their GeoJSON "
    "counts from the corner of the whole image, so QuPath will show it in the wrong place.",
)

Slides = dict[str, list[Piece]]  # by slide id; a folder of patches may lie in several feature files
Writing = Future[list[str]]  # of one slide's files; it gives the warnings


class FeaturePredictor:
    """The `Predictor` for models that read features. Its arguments are those of `predict`."""

    def __init__(
        self,
        saved: SavedModel,
        inputs: Store | Sequence[str | Path],
        out: Path,
        reading: Reading,
        runtime: Runtime,
        observer: Observer,
        labels: Labels = Labels(),
        network: str | type | None = None,
    ) -> None:
        self.model = TileModel(saved, choose_array_device(runtime.device), network)
        self.labels = labels
        self.inputs = inputs
        self.out = out
        self.reading = reading
        self.runtime = runtime
        self.observer = observer
        self.outputs: Sequence[str] = SLIDE_FILES if isinstance(inputs, Store) else (*SLIDE_FILES, STORE)
        answers = answer_columns(self.model.target, self.model.classes)
        if self.model.task == "linear":
            answers = ["predicted", *(f"share_{name}" for name in self.model.classes)]
        self.columns: Sequence[str] = ["tiles", "seen_in_training", *answers]
        self.patches = PatchTable()
        self.warnings: list[str] = []

    def began_store(self) -> bool:
        """It can be no other if it holds nothing but these inputs, and no slide that the model was trained on."""
        if isinstance(self.inputs, Store):
            return False
        with suppress(SlidewiseError):
            records = Store(self.out / STORE).records()
            sources = collect_inputs(self.inputs, self.reading, self.out, urls=True).sources
            trained_on = any(record.fingerprint in self.model.seen for record in records.values())
            return not trained_on and records.keys() <= {source.id for source in sources}
        return False

    def predict(self, folder: PredictionFolder, reader: SlideReader) -> Iterator[Prediction]:
        """Embed the inputs unless they are a store, and then score every slide of the store."""
        if not isinstance(self.inputs, Store):
            report, encoder = embed_for(self.model, self.inputs, folder, self.reading, self.runtime, self.observer)
            return self.score_store(report.store, encoder, reader, report.failed)
        if self.reading != Reading():
            raise SlidewiseError(f"{self.inputs.root} is a store, so the options about reading slides do not apply.")
        encoder = self.model.check(self.inputs)
        folder.start()
        return self.score_store(self.inputs, encoder, reader)

    def earlier(self) -> Iterator[Prediction]:
        """Nothing: every slide of the store is scored again."""
        return iter(())

    def score_store(
        self, store: Store, encoder: str, reader: SlideReader, refused: Sequence[Record] = ()
    ) -> Iterator[Prediction]:
        """Score the features of `encoder` in `store`.

        `refused` are the inputs that could not be embedded just now. They get no prediction, even where the store keeps
        older features under their names.
        """
        self.records = {record.id: record for record in store.status(encoder)}
        self.records |= {record.id: record for record in refused}
        self.warnings += summarise(self.records.values())
        usable, unusable = self._slides(store, encoder)
        patient_of = self._pooled_patients(usable, unusable)
        bags: dict[str, Slides] = defaultdict(dict)
        for slide_id, pieces in usable.items():
            bags[f"the patient {patient_of[slide_id]}" if slide_id in patient_of else slide_id][slide_id] = pieces
        reported = {record.id for record in refused}
        predictions = [
            self._not_done(record.id, record, record.id in reported or record.status == "empty") for record in unusable
        ]
        yield from predictions
        noted_at = time.monotonic()
        threads = min(MAX_WRITERS, self.runtime.threads or usable_cores())
        with ThreadPoolExecutor(threads) as writers:
            scored = (self._score_bag(name, slides, reader, writers) for name, slides in bags.items())
            for number, (of_bag, writings) in enumerate(ahead(scored, threads)):
                if time.monotonic() - noted_at > NOTE_EVERY_S:
                    noted_at = time.monotonic()
                    self.observer.note(f"{number:,}/{len(bags):,} bags scored.")
                for writing in writings:
                    self.warnings += writing.result()
                predictions += of_bag
                yield from of_bag
        self._warn_of_incomplete_patients(predictions, patient_of)

    def _slides(self, store: Store, encoder: str) -> tuple[Slides, list[Record]]:
        """The slides that have usable features, and the records that have none."""
        slides: Slides = defaultdict(list)
        unusable = []
        for record in self.records.values():
            if record.status != "done":
                unusable.append(replace(record, reason=record.reason or f"it has not been embedded by {encoder}"))
                continue
            try:
                file = SlideFeatures(store.features_path(encoder, record.id), record.id)  # `status` has checked it
                pieces = list(slides_of(file, record))
            except SlidewiseError as error:
                unusable.append(record.failed(str(error)))
                continue
            self.warnings += self.model.doubts(file)
            for slide_id, piece in pieces:
                slides[slide_id].append(piece)
        return slides, unusable

    def _pooled_patients(self, usable: Slides, unusable: Sequence[Record]) -> dict[str, str]:
        """The patient of each slide that has one, if the model takes a patient's slides together."""
        if not self.model.pools_patients:
            return {}
        recorded = {slide_id: self.records[pieces[0].file.id].patient for slide_id, pieces in usable.items()}
        recorded |= {record.id: record.patient for record in unusable}
        patients = self.labels.patients(recorded)
        known = {slide_id: patient for slide_id in recorded if (patient := patients.of(slide_id))}
        if usable.keys() - known.keys():
            self.warnings.append(NO_PATIENT)
        return known

    def _not_done(self, slide_id: str, record: Record, reported: bool = False) -> Prediction:
        SlideOutputs(self.out, slide_id, SLIDE_FILES).remove()  # an earlier run's files would now be wrong
        return Prediction(slide_id, record.patient, record.status, record.reason, {"tiles": 0}, reported=reported)

    def _score_bag(
        self, name: str, slides: Slides, reader: SlideReader, writers: ThreadPoolExecutor
    ) -> tuple[list[Prediction], list[Writing]]:
        try:
            scores = self.model.apply(Bag(name, [piece for pieces in slides.values() for piece in pieces]))
        except SlidewiseError as error:
            failed = [
                self._not_done(slide_id, self.records[pieces[0].file.id].failed(str(error)))
                for slide_id, pieces in slides.items()
            ]
            return failed, []
        ranks = _ranks(scores, self.model)
        predictions = []
        writings = []
        stop = 0
        for slide_id, pieces in slides.items():
            first = stop
            for piece in pieces:
                rows = slice(stop, stop + len(piece))
                own = self._named(scores.tiles[rows])
                if piece.rows is None:
                    own_ranks = None if ranks is None else ranks[rows]
                    writings.append(writers.submit(self._write, piece.file, own, own_ranks, reader))
                else:
                    paths = piece.file.paths or ()
                    source = self.records[piece.file.id].source
                    self.patches.add((Path(source, paths[row]) for row in piece.rows), own)
                stop = rows.stop
            file = pieces[0].file
            if scores.bag is None:
                values = class_shares(scores.tiles[first:stop], self.model.classes)
            else:
                values = {"tiles": stop - first, **self.model.answer(scores.bag)}
            fingerprints = [] if file.holds_patches else file.fingerprints
            done = Prediction(slide_id, self.records[file.id].patient, "done", None, values, fingerprints)
            done = replace(done, patch_fingerprints=[mark for piece in pieces for mark in piece.patch_fingerprints()])
            predictions.append(replace(done, seen_by_encoder=any(map(was_seen_by_encoder, pieces))))
        return predictions, writings

    def _named(self, tiles: np.ndarray) -> TileScores:
        if self.model.task == "linear":
            return TileScores.of_classes(tiles, self.model.classes)
        if len(self.model.columns) > 1:
            return TileScores([f"attention_{name}" for name in self.model.columns], tiles)
        return TileScores(["attention"], tiles)

    def _write(
        self, file: SlideFeatures, scores: TileScores, ranks: np.ndarray | None, reader: SlideReader
    ) -> list[str]:
        """Write one slide's files, and return the warnings. Several threads do this at once."""
        record = self.records[file.id]
        outputs = SlideOutputs(self.out, file.id, SLIDE_FILES)
        warnings: list[str] = []
        if not file.has_coords:
            outputs.remove()  # an earlier run's places
            if not self.model.uniform:
                outputs.write_rows(scores)
        elif not self.model.uniform:
            overlay = Overlay.of_stored(file, record, reader)
            try:
                outputs.bounds = scanned_bounds(file, record, reader.open)
            except SlideError:
                warnings.append(GEOJSON_OFFSET)
            outputs.write_tiles(np.asarray(file.coords), tile_level0(file.attrs), scores, overlay, ranks)
            if not overlay.has_tissue:
                warnings.append(NO_TISSUE)
        return warnings

    def _warn_of_incomplete_patients(self, predictions: Sequence[Prediction], patient_of: dict[str, str]) -> None:
        answered = {patient_of.get(each.slide_id) for each in predictions if each.status == "done"}
        lacking = {patient_of.get(each.slide_id) for each in predictions if each.status in ("failed", "pending")}
        patients = sorted(patient for patient in answered & lacking if patient)
        if patients:
            text = f"These patients' answers lack a slide that was not done: {some(patients)}."
            self.warnings.append(Notice("incomplete-patients", text))


def _ranks(scores: BagScores, model: TileModel) -> np.ndarray | None:
    """A MIL model's attention as ranks in the bag: that of the predicted class, where each class has its own."""
    if scores.bag is None:
        return None
    column = model.called(scores.bag) if scores.tiles.shape[1] > 1 else 0
    return attention_ranks(scores.tiles[:, column])
