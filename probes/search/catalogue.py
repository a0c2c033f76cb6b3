"""Which slides a store serves at this moment. A file is opened only if it is new since the last look."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from slidewise.engine.core.errors import SlidewiseError, reading
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.store import RECORDS, Store, shared_settings

# An index stores each entry as a list, so this order is part of its format.
STORED_COLUMNS = (
    "id", "stamp", "record_stamp", "digest", "settings", "patient", "tiles", "width", "dtype", "offset", "patches",
)  # fmt: skip
SAMPLED_ROWS = 8
CLOCK_TICK_NS = 2 * 10**9  # within one tick of a file system's clock, a folder can change and keep its date
TRUSTED_S = 60  # a file that is written in place leaves its folder's date alone


@dataclass(frozen=True, slots=True)
class Entry:
    """One feature file."""

    id: str
    stamp: str  # of the file, and of its record: these differ after any write, and after a copy
    record_stamp: str
    digest: str  # of what it holds, which a copy keeps
    settings: str  # a hash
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
    def __init__(self, store: Store, encoder: str, known: Iterable[Entry] = ()) -> None:
        self.store, self.encoder = store, encoder
        self.entries: dict[str, Entry] = {}  # in order of id
        self.unreadable: dict[str, str] = {}
        self._folders: dict[str, int] = {}
        self._looked, began = time.monotonic(), time.time_ns()
        files = self._stamps(str(store.root / encoder), ".h5")
        records = self._stamps(str(store.root / RECORDS), ".json")
        self._settled = all(abs(began - date) > CLOCK_TICK_NS for date in self._folders.values())
        by_stamp = {(entry.id, entry.stamp, entry.record_stamp): entry for entry in known}
        for slide_id in sorted(files):
            key = slide_id, files[slide_id], records.get(slide_id, "")
            try:
                if entry := by_stamp.get(key) or self._read(*key):
                    self.entries[slide_id] = entry
            except SlidewiseError as error:
                self.unreadable[slide_id] = str(error)
        kinds = list({(entry.settings, entry.width): entry.id for entry in self.entries.values()}.values())
        if len(kinds) > 1:
            raise SlidewiseError(f"{kinds[0]} and {kinds[1]} in {self.folder} were made with different settings.")

    @property
    def folder(self) -> Path:
        return self.store.root / self.encoder

    def path(self, entry: Entry) -> str:
        return f"{self.store.root}/{self.encoder}/{entry.id}.h5"

    def open(self, entry: Entry) -> SlideFeatures:
        return SlideFeatures(Path(self.path(entry)), entry.id)

    def is_current(self) -> bool:
        """A store's files are renamed into place, so one look at each folder tells."""
        recent = self._settled and time.monotonic() - self._looked < TRUSTED_S
        return recent and all(folder_date(folder) == date for folder, date in self._folders.items())

    def still_holds(self, entry: Entry) -> bool:
        now = stamp_of(self.path(entry)), stamp_of(self.store.record_path(entry.id))
        return now == (entry.stamp, entry.record_stamp)

    def _stamps(self, folder: str, suffix: str, prefix: str = "") -> dict[str, str]:
        self._folders[folder], found = folder_date(folder), {}
        with reading(Path(folder)), suppress(FileNotFoundError), os.scandir(folder) as files:
            for file in files:
                if file.is_dir():
                    found.update(self._stamps(file.path, suffix, f"{prefix}{file.name}/"))
                elif file.name.endswith(suffix) and not file.name.startswith("._"):
                    found[prefix + file.name.removesuffix(suffix)] = stamp_of(file.path)
        return found

    def _read(self, slide_id: str, stamp: str, record_stamp: str) -> Entry | None:
        slide = SlideFeatures(self.store.features_path(self.encoder, slide_id), slide_id)
        record, provenance = self.store.record(slide_id), slide.provenance
        if (record and record.outdates(provenance)) or not len(features := slide.features):
            return None
        sample = features[np.linspace(0, len(features) - 1, SAMPLED_ROWS).astype(int)]
        return Entry(
            slide_id,
            stamp,
            record_stamp,
            digest([provenance, features.shape], sample.tobytes()),
            digest(shared_settings(provenance["settings"])),
            (record and record.patient) or None,
            len(features),
            features.shape[1],
            features.dtype.str,
            features.offset if isinstance(features, np.memmap) else None,
            slide.holds_patches,
        )


def digest(facts: object, content: bytes = b"") -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode() + content).hexdigest()[:20]


def stamp_of(file: str | Path | int) -> str:
    """Empty where there is no such file."""
    with suppress(OSError, ValueError):  # a record may hold a path that the locale cannot
        facts = os.stat(file)  # noqa: PTH116 - it takes an open file too
        return f"{facts.st_ino}-{facts.st_size}-{facts.st_ctime_ns}"
    return ""


def folder_date(folder: str) -> int:
    with suppress(OSError):
        return os.stat(folder).st_ctime_ns  # noqa: PTH116 - there may be thousands, before every query
    return 0
