"""Score every slide of a store with a model of features, and write the tables, overlays and GeoJSON."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from slidewise.engine.core.atomic import remove, write_atomically
from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.progress import Notice, Observer
from slidewise.engine.core.text import some
from slidewise.engine.inputs.source import part_of
from slidewise.engine.store.features import SlideFeatures, tile_level0
from slidewise.engine.store.records import Record
from slidewise.engine.store.sources import scanned_bounds
from slidewise.engine.store.store import Store
from slidewise.probes.mil.bags import Bag, Piece
from slidewise.probes.mil.labelled import slides_of
from slidewise.probes.predict.folder import GEOJSON, OVERLAYS, PATCHES, TABLE, TILES, Predictions
from slidewise.probes.predict.geojson import Shape, write_geojson
from slidewise.probes.predict.overlays import Canvas, attention_shades
from slidewise.probes.predict.tiles import Scored, TileModel
from slidewise.probes.report.files import csv_bytes

NOTE_EVERY_S = 30
GEOJSON_OFFSET = (
    "Some MRXS, SCN or BIF slides have moved or changed, and the store does not hold their scanned area. Their GeoJSON "
    "counts from the corner of the whole image, so QuPath will show it in the wrong place."
)
SLIDE_FILES = {TILES: ".csv", GEOJSON: ".geojson", OVERLAYS: ".jpg"}
COLUMNS = ("slide_id", "patient_id", "status", "reason", "tiles", "seen_in_training", "predicted")

Slides = dict[str, list[Piece]]  # a folder of patches may lie in several parts


@dataclass
class Writer:
    model: TileModel
    store: Store
    encoder: str
    out: Path
    observer: Observer
    refused: Sequence[Record] = ()  # by this run's embedding, though the store may keep older features of that name
    rows: dict[str, list[Any]] = field(default_factory=dict)  # of predictions.csv
    patches: list[list[Any]] = field(default_factory=list)
    warnings: dict[str, None] = field(default_factory=dict)

    def run(self) -> Predictions:
        """One slide that cannot be scored fails alone."""
        self.records = {record.id: record for record in self.store.status(self.encoder)}
        self.told = {record.id: record for record in self.refused}
        self.records |= self.told
        bags, noted = self._bags(), time.monotonic()
        for number, (name, slides) in enumerate(bags.items()):
            if time.monotonic() - noted > NOTE_EVERY_S:
                noted = time.monotonic()
                self.observer.note(f"{number:,}/{len(bags):,} bags scored.")
            try:
                scored = self.model.apply(Bag(name, [piece for pieces in slides.values() for piece in pieces]))
            except SlidewiseError as error:
                for slide, pieces in slides.items():
                    self._without(slide, self.records[pieces[0].file.id].failed(str(error)))
            else:
                self._write(slides, scored)
        return self._finish()

    def _bags(self) -> dict[str, Slides]:
        bags: dict[str, Slides] = defaultdict(lambda: defaultdict(list))
        for record in self.records.values():
            try:
                if record.status != "done":
                    self._without(record.id, record)
                    continue
                path = self.store.features_path(self.encoder, record.id)
                found = list(slides_of(file := SlideFeatures(path, record.id), record))  # `status` has checked it
            except SlidewiseError as error:
                self._without(record.id, record.failed(str(error)))
                continue
            self.warnings |= dict.fromkeys(self.model.doubts(file))
            if part_of(record.id) and record.dropped:
                self.warnings[f"{record.id}: {record.doubts[-1]}."] = None
            pooled = self.model.pools_patients and record.patient
            if self.model.pools_patients and not pooled:
                self.warnings[
                    "The model takes a patient's slides together, but those without a patient id go alone."
                ] = None
            for name, piece in found:
                bags[f"the patient {record.patient}" if pooled else name][name].append(piece)
        return bags

    def _without(self, name: str, record: Record) -> None:
        """An earlier run's files for it would now be wrong."""
        reason = record.reason or f"it has not been embedded by {self.encoder}"
        self.rows[name] = [name, record.patient, record.status, reason, 0, *[None] * (2 + len(self.model.classes))]
        if record.status != "empty" and record.id not in self.told:
            self.observer.settled(replace(record, id=name, reason=reason))
        for kind in SLIDE_FILES:
            remove(self._path(kind, name))

    def _path(self, kind: str, name: str) -> Path:
        return self.out / kind / f"{name}{SLIDE_FILES[kind]}"

    def _write(self, slides: Slides, scored: Scored) -> None:
        classes, tiles, start = self.model.classes, scored.tiles, 0
        column = int(scored.bag.argmax()) if scored.bag is not None and tiles.shape[1] > 1 else 0
        shades = None if scored.bag is None else attention_shades(tiles[:, column])
        for name, pieces in slides.items():
            first = start
            for piece in pieces:
                own = slice(start, start := start + len(piece))
                if piece.rows is not None:
                    self._add_patches(piece, tiles[own])
                elif not self.model.uniform:
                    self._write_slide(piece, tiles[own], None if shades is None else shades[own])
            file, count = pieces[0].file, start - first
            seen = None if pieces[0].rows is not None else file.provenance["fingerprint"] in self.model.seen
            if scored.bag is None:
                answer = [None, *(np.bincount(tiles[first:start].argmax(1), minlength=len(classes)) / count).tolist()]
            else:
                answer = [classes[scored.bag.argmax()], *scored.bag.tolist()]
            self.rows[name] = [name, self.records[file.id].patient, "done", None, count, seen, *answer]

    @property
    def _measures(self) -> list[str]:
        if self.model.task == "linear":
            return [f"p_{name}" for name in self.model.classes]
        return [f"attention_{name}" for name in self.model.columns] if len(self.model.columns) > 1 else ["attention"]

    def _tile_table(self, places: list[str], rows: Any) -> bytes:
        return csv_bytes([*places, *["predicted"] * (self.model.task == "linear"), *self._measures], rows)

    def _cells(self, tiles: np.ndarray) -> Iterator[list[Any]]:
        for best, values in zip(tiles.argmax(1).tolist(), tiles.tolist(), strict=True):
            yield [self.model.classes[best]] * (self.model.task == "linear") + [float(f"{v:.6g}") for v in values]

    def _add_patches(self, piece: Piece, tiles: np.ndarray) -> None:
        paths, top = np.array(piece.file.paths)[piece.rows], Path(self.records[piece.file.id].source)
        self.patches += ([str(top / path), *cells] for path, cells in zip(paths, self._cells(tiles), strict=True))

    def _write_slide(self, piece: Piece, tiles: np.ndarray, shades: np.ndarray | None) -> None:
        file, classes = piece.file, self.model.classes
        corners, size = np.asarray(file.coords), tile_level0(file.attrs)
        rows = ([*corner, *size, *cells] for corner, cells in zip(corners.tolist(), self._cells(tiles), strict=True))
        write_atomically(self._path(TILES, file.id), self._tile_table(["x", "y", "width", "height"], rows))

        names = self._measures + ["attention_rank"] * (shades is not None)
        values = tiles if shades is None else np.column_stack([tiles, shades])
        boxes, best = shapely.box(*corners.T, *(corners + size).T), tiles.argmax(1).tolist()
        shapes = (
            Shape(box, "tile", classes[code] if shades is None else None, dict(zip(names, own, strict=True)))
            for box, code, own in zip(boxes, best, values.tolist(), strict=True)
        )
        try:
            bounds = scanned_bounds(file, self.records[file.id])
        except SlideError:
            bounds = None
            self.warnings[Notice("geojson-offset", GEOJSON_OFFSET)] = None
        write_geojson(self._path(GEOJSON, file.id), shapes, classes, bounds)

        canvas = Canvas(file, self.records[file.id])
        picture = canvas.class_map(tiles, classes) if shades is None else canvas.heatmap(shades)
        write_atomically(self._path(OVERLAYS, file.id), picture)
        if not canvas.has_tissue:
            self.warnings["Some overlays show no tissue, since their slides have moved or changed."] = None

    def _finish(self) -> Predictions:
        rows = [row for _, row in sorted(self.rows.items())]
        prefix = "share" if self.model.task == "linear" else "p"
        write_atomically(self.out / TABLE, csv_bytes([*COLUMNS, *(f"{prefix}_{c}" for c in self.model.classes)], rows))
        if self.patches or (self.out / PATCHES).exists():
            write_atomically(self.out / PATCHES, self._tile_table(["path"], self.patches))
        if seen := [row[0] for row in rows if row[COLUMNS.index("seen_in_training")]]:
            self.warnings[
                f"The model learnt from {len(seen):,} of these slides, so is no test of them: {some(seen)}."
            ] = None
        failed = {name: reason for name, _, status, reason, *_ in rows if status in ("failed", "pending")}
        lacking = {row[1] for row in rows if row[0] in failed} & {row[1] for row in rows if row[2] == "done"}
        if self.model.pools_patients and (patients := sorted(filter(None, lacking))):
            self.warnings[f"These patients' answers lack a slide that was not done: {some(patients)}."] = None
        return Predictions(self.out / TABLE, sum(row[2] == "done" for row in rows), failed, list(self.warnings))
