"""Which slides a store serves at this moment. A file is opened only if it is new since the last look."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from slidewise.engine.core.errors import SlidewiseError, reading
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.rows import FeatureRows, file_stamp
from slidewise.engine.store.store import RECORDS, Store, shared_settings

# An index stores each entry as a list, so this order is part of its format.
STORED_COLUMNS = (
    "id", "stamp", "record_stamp", "digest", "settings", "patient", "tiles", "width", "dtype", "offset", "patches",
)  # fmt: skip
SAMPLED_ROWS = 8  # of each file, for its digest
CLOCK_TICK_NS = 2 * 10**9  # within one tick of a file system's clock, a folder can change and keep its date
MAX_AGE_S = 60  # of a listing, because a file that is written in place leaves its folder's date alone


@dataclass(frozen=True, slots=True)
class CatalogueEntry:
    """What a search needs to know of one feature file, without opening it."""

    id: str
    stamp: str  # the `file_stamp` of the feature file
    record_stamp: str  # and that of its record
    digest: str  # a hash of what it holds, which stays the same in a copy
    settings: str  # a hash of the settings that made it
    patient: str | None
    tiles: int
    width: int
    dtype: str
    offset: int | None  # of the features in the file; None where another tool has compressed them
    patches: bool

    def as_stored(self) -> list[Any]:
        """The entry as a row of the index's manifest."""
        return [getattr(self, name) for name in STORED_COLUMNS]

    @classmethod
    def from_stored(cls, row: list[Any]) -> Self:
        """The reverse of `as_stored`."""
        return cls(**dict(zip(STORED_COLUMNS, row, strict=True)))


class Catalogue:
    """A listing of one encoder's feature files that are up to date.

    Args:
        store: The store to list.
        encoder: The encoder's folder in it.
        known: Entries of an earlier listing or of an index. Files that still have their stamps are not opened.
    """

    def __init__(self, store: Store, encoder: str, known: Iterable[CatalogueEntry] = ()) -> None:
        self.store = store
        self.encoder = encoder
        self.folder = store.root / encoder
        self.entries: dict[str, CatalogueEntry] = {}  # in order of id
        self.unreadable: dict[str, str] = {}  # why each damaged file cannot be read

        self._listed_at = time.monotonic()
        began_ns = time.time_ns()
        self._folder_dates: dict[str, int] = {}
        files = self._stamps(str(self.folder), ".h5")
        records = self._stamps(str(store.root / RECORDS), ".json")
        self._dates_tell = all(abs(began_ns - date) > CLOCK_TICK_NS for date in self._folder_dates.values())

        unchanged = {(entry.id, entry.stamp, entry.record_stamp): entry for entry in known}
        for slide_id in sorted(files):
            key = (slide_id, files[slide_id], records.get(slide_id, ""))
            try:
                entry = unchanged.get(key) or self._read(*key)
            except SlidewiseError as error:
                self.unreadable[slide_id] = str(error)
                continue
            if entry:
                self.entries[slide_id] = entry
        # The store's other inputs, which are empty, failed, unfinished or out of date.
        self.left_out = sorted(records.keys() - self.entries.keys() - self.unreadable.keys())
        self._refuse_mixed_settings()

    def path(self, entry: CatalogueEntry) -> str:
        """The entry's feature file. It is text, since building thousands of `Path`s would slow a query down."""
        return f"{self.folder}/{entry.id}.h5"

    def open(self, entry: CatalogueEntry) -> SlideFeatures:
        """The entry's feature file, for its provenance and its tiles' places."""
        return SlideFeatures(Path(self.path(entry)), entry.id)

    def rows(self, entry: CatalogueEntry) -> FeatureRows:
        """A reader of the entry's features, which refuses the file if it has changed since it was listed."""
        return FeatureRows(self.path(entry), entry.stamp, (entry.tiles, entry.width), entry.dtype, entry.offset)

    @cached_property
    def all_rows(self) -> list[FeatureRows]:
        """A reader for each entry, in the order of `entries`."""
        return [self.rows(entry) for entry in self.entries.values()]

    def is_current(self) -> bool:
        """Whether the listing still holds. A store's files are renamed into place, so the folders' dates tell."""
        if not self._dates_tell or time.monotonic() - self._listed_at >= MAX_AGE_S:
            return False
        return all(_folder_date(folder) == date for folder, date in self._folder_dates.items())

    def check_unchanged(self, entry: CatalogueEntry) -> None:
        """Refuse an entry whose feature file or record has been written since it was listed."""
        stamps = (file_stamp(self.path(entry)), file_stamp(self.store.record_path(entry.id)))
        if stamps != (entry.stamp, entry.record_stamp):
            raise SlidewiseError(f"{self.path(entry)} changed while it was being read.")

    def _stamps(self, folder: str, suffix: str, prefix: str = "") -> dict[str, str]:
        """The stamp of each file below `folder`, by slide id."""
        self._folder_dates[folder] = _folder_date(folder)
        stamps = {}
        with reading(Path(folder)), suppress(FileNotFoundError), os.scandir(folder) as files:
            for file in files:
                if file.is_dir():
                    stamps.update(self._stamps(file.path, suffix, f"{prefix}{file.name}/"))
                elif file.name.endswith(suffix) and not file.name.startswith("._"):
                    stamps[prefix + file.name.removesuffix(suffix)] = file_stamp(file.path)
        return stamps

    def _read(self, slide_id: str, stamp: str, record_stamp: str) -> CatalogueEntry | None:
        """None for a file that is out of date, or has no tiles."""
        slide = SlideFeatures(self.store.features_path(self.encoder, slide_id), slide_id)
        record = self.store.record(slide_id)
        if record and record.outdates(slide.provenance):
            return None
        rows = slide.rows
        if not len(rows):
            return None
        # Indexes hold this digest, which is of the rows in their stored type.
        sample = rows[np.linspace(0, len(rows) - 1, SAMPLED_ROWS).astype(int)].astype(rows.dtype)
        return CatalogueEntry(
            id=slide_id,
            stamp=stamp,
            record_stamp=record_stamp,
            digest=digest([slide.provenance, rows.shape], sample.tobytes()),
            settings=digest(shared_settings(slide.provenance["settings"])),
            patient=record.patient if record and record.patient else None,
            tiles=len(rows),
            width=rows.shape[1],
            dtype=rows.dtype,
            offset=rows.offset,
            patches=slide.holds_patches,
        )

    def _refuse_mixed_settings(self) -> None:
        one_of_each = {(entry.settings, entry.width): entry.id for entry in self.entries.values()}
        if len(one_of_each) > 1:
            first, second, *_ = one_of_each.values()
            raise SlidewiseError(f"{first} and {second} in {self.folder} were made with different settings.")


def digest(facts: object, content: bytes = b"") -> str:
    """A short hash of `facts`, which are JSON values, and of `content`."""
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode() + content).hexdigest()[:20]


def _folder_date(folder: str) -> int:
    with suppress(OSError):
        return os.stat(folder).st_ctime_ns  # noqa: PTH116 - there may be thousands, before every query
    return 0
