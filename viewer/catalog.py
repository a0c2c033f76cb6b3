"""The slides of a store as the page knows them. A request's id is looked up here, and never becomes a path."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from slidewise.engine.core.cache import Cache
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import as_utf8
from slidewise.engine.inputs.patients import patient_of
from slidewise.engine.inputs.source import part_of
from slidewise.engine.store.features import NO_COORDS, SlideFeatures, tile_level0
from slidewise.engine.store.records import Record
from slidewise.engine.store.rows import file_stamp
from slidewise.engine.store.store import RECORDS, Store, names_below
from slidewise.probes.cohort.label_tables import Tables, table_sources
from slidewise.probes.cohort.patients import Patients
from slidewise.probes.cohort.settings import TableOptions
from slidewise.probes.search.catalogue import digest

PATCHES = "patches have no position on a slide. `slidewise search --image` and `slidewise probe` work on them"
STATUS_LIFE = 10  # a list of statuses is reused for this many times as long as it took to read


class UnknownError(SlidewiseError):
    """The request names something that is not there."""


def stamp(paths: Iterable[Path]) -> str:
    """Differs once any of the files has been written, replaced or removed."""
    return digest([file_stamp(path) for path in paths])


@dataclass(frozen=True)
class Entry:
    """One slide, as the store had it at one moment."""

    record: Record
    stored: SlideFeatures | None
    version: str  # the page sends it back, so that it never mixes what it has with a slide embedded anew
    problem: str | None = None  # why it is not shown at all

    @property
    def key(self) -> tuple[str, str]:
        """Tells this version of this slide from all others."""
        return self.record.id, self.version

    @property
    def features(self) -> SlideFeatures:
        """The feature file. It is an error if the slide has none that can be shown."""
        if self.stored is None or self.problem:
            raise SlidewiseError(self.problem or "This slide has no tiles.")
        return self.stored

    @cached_property
    def coords(self) -> np.ndarray:
        """(N, 2): the level-0 x and y of each tile's top-left corner."""
        return self.features.placed_coords()

    @cached_property
    def attrs(self) -> dict[str, Any]:
        """The feature file's attributes."""
        return self.features.attrs

    @property
    def tile_level0(self) -> tuple[int, int]:
        """A tile's width and height in level-0 pixels."""
        return tile_level0(self.attrs)

    @property
    def size(self) -> tuple[int, int]:
        """The slide's width and height in level-0 pixels."""
        return int(self.attrs["level0_width"]), int(self.attrs["level0_height"])

    def row_at(self, x: int, y: int) -> int:
        """The row of the tile with that top-left corner. It is an error if there is none."""
        [row] = self.rows_at([(x, y)])
        if row < 0:
            raise UnknownError(f"No tile of {self.record.id} starts at {x}, {y}.")
        return int(row)

    def rows_at(self, corners: Sequence[tuple[int, int]]) -> np.ndarray:
        """The rows of the tiles with these top-left corners, with -1 where there is none."""
        if not corners:
            return np.empty(0, np.int64)
        near = np.isin(self.coords[:, 0], [x for x, _ in corners]) & np.isin(self.coords[:, 1], [y for _, y in corners])
        rows = {(x, y): row for (x, y), row in zip(self.coords[near].tolist(), np.flatnonzero(near), strict=True)}
        return np.array([rows.get(corner, -1) for corner in corners])


class Catalog:
    """Looks slides up by the ids that the page sends.

    Args:
        store: The store.
        encoder: Whose features to show, where the store has several encoders.
        tables: Label tables, which give the slides their patients.
        options: Which of their columns are read.
    """

    def __init__(
        self, store: Store, encoder: str | None = None, tables: Tables = (), options: TableOptions = TableOptions()
    ) -> None:
        self.store = store
        self.tables = table_sources(tables)
        self.options = options
        # A store in which every slide failed has no encoder, and its reasons are still worth a look.
        self.encoder = store.choose_encoder(encoder) if encoder or store.encoders else None
        self._entries = Cache[Entry](64)
        self._status_lock = Lock()
        self._status_until = 0.0
        self._status: list[Record] = []
        if self.scan() and all(map(part_of, self._ids.values())) and self.entry(min(self._ids)).problem:
            raise SlidewiseError(f"{store.root} holds only patches, and {PATCHES}.")
        self.patients: Patients | None = None
        self.recorded_patients: dict[str, str | None] = {}
        if self.tables or options != TableOptions():  # only then is every record read at the start
            self.recorded_patients = {name: record.patient for name, record in store.records().items()}
            self.patients = Patients(self.recorded_patients, self.tables, options)

    def patient(self, record: Record) -> str | None:
        """The slide's patient: from the label tables, else from its manifest or its barcode."""
        return (self.patients and self.patients.of(record.id)) or patient_of(record.id, record.patient)

    def patient_of_slide(self, name: str) -> str | None:
        """The same, by the id that the page sends. A slide that has left the store has no patient."""
        return self.patient(self.entry(name).record) if name in self._ids else None

    def files_stamp(self, name: str) -> str:
        """A text that differs once the slide's features or record have been written or removed. It opens no file."""
        slide_id = self._ids.get(name)
        if slide_id is None or self.encoder is None:
            return ""
        return stamp([self.store.features_path(self.encoder, slide_id), self.store.record_path(slide_id)])

    def scan(self) -> list[str]:
        """Every id as text, in order. It opens no file, so it is quick on any store."""
        found = set(names_below(self.store.root / RECORDS, ".json"))
        if self.encoder:
            found.update(names_below(self.store.root / self.encoder, ".h5"))
        self._ids = {as_utf8(slide_id): slide_id for slide_id in sorted(found)}
        return list(self._ids)

    def status(self) -> list[Record]:
        """Where every slide stands. This reads every feature file's header, which takes seconds on a large store."""
        with self._status_lock:
            began = time.monotonic()
            if began >= self._status_until:
                self._status = self.store.status(self.encoder)
                self._status_until = began + (1 + STATUS_LIFE) * (time.monotonic() - began)
            return self._status

    def entry(self, name: str, version: str | None = None) -> Entry:
        """The slide as it is now. With `version`, it is refused if it has been embedded again since."""
        if name not in self._ids:
            self.scan()
        slide_id = self._ids.get(name)
        if slide_id is None:
            raise UnknownError("This store has no slide of that name.")
        features = [self.store.features_path(self.encoder, slide_id)] if self.encoder else []
        now = stamp(features)
        key = (slide_id, now, stamp([self.store.record_path(slide_id)]))
        entry = self._entries.get(key, lambda: self._read(slide_id, now, any(path.exists() for path in features)))
        if version not in (None, entry.version):
            raise SlidewiseError("This slide has been embedded again since it was opened. Reload the page.")
        return entry

    def _read(self, slide_id: str, version: str, has_features: bool) -> Entry:
        record = self.store.record(slide_id) or Record(slide_id, "")
        if has_features:
            try:
                stored = self.store.slide(slide_id, self.encoder)
            except SlidewiseError as error:
                return Entry(record, None, version, str(error))
            problem = None
            if stored.holds_patches:
                problem = f"This is a part of a patch folder, and {PATCHES}."
            elif not stored.has_coords:
                problem = NO_COORDS
            return Entry(record.done({self.encoder or "": stored.provenance}), stored, version, problem)
        if record.status == "empty":
            return Entry(record, None, record.fingerprint or version)
        if record.status == "failed":  # it is not opened: it may have failed by crashing or hanging its reader
            return Entry(record, None, version, f"This slide failed: {record.reason}.")
        return Entry(record, None, version, "This slide is pending: `slidewise embed` has not stored its features yet.")
