"""One run's view of a store's records: which there should be, and which id already holds which slide."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from slidewise.engine.core.atomic import remove
from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.inputs.fingerprint import fingerprint
from slidewise.engine.inputs.source import Source, ids_in_the_way, part_of
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.records import Record, write_record
from slidewise.engine.store.store import Store


class Ledger:
    """Read once, as the run starts. Other jobs may write meanwhile, so a run replaces only its own sources' records."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.records = store.records()
        self.stored = store.encoders_by_slide()
        self._sources: dict[str, Source] = {}
        self._by_fingerprint = defaultdict(list)
        for slide_id in sorted(self.stored):
            record = self.records.get(slide_id) or Record(slide_id, "")
            marks = {record.fingerprint} if record.fingerprint else self.stored_fingerprints(slide_id)
            for mark in marks:
                self._by_fingerprint[mark].append(record)

    def write(self, record: Record) -> None:
        """Write the record, unless it is there already."""
        if record != self.records.get(record.id):
            write_record(self.store.record_path(record.id), record)
            self.records[record.id] = record

    def remove(self, slide_id: str, keep_copies: bool = False) -> None:
        """Remove a slide's record, overlay and features. `keep_copies` leaves the features in `replaced/`."""
        encoders = self.stored.pop(slide_id, [])
        if keep_copies:
            for encoder in encoders:
                self.store.keep_a_copy(encoder, slide_id)
        features = [self.store.features_path(encoder, slide_id) for encoder in encoders]
        remove(*features, self.store.overlay_path(slide_id), self.store.record_path(slide_id))
        self.records.pop(slide_id, None)

    def clashes(self, sources: list[Source], encoders: list[str]) -> dict[str, str]:
        """The new ids whose files would take a folder's name, or whose folder a file's, each with the reason."""
        found = {}
        store = self.store
        known = {*self.records, *self.stored}
        for slide_id in sorted({source.id for source in sources} - known):  # `x` comes before `x.json/y`
            paths = [store.record_path(slide_id), store.overlay_path(slide_id)]
            paths += (store.features_path(encoder, slide_id) for encoder in encoders)
            other = next((other for other in ids_in_the_way(slide_id) if other in known), None)
            folder = next(filter(os.path.isdir, paths), None)
            if other:
                found[slide_id] = f"its folder in the store would have the name of a file of the slide {other}"
            elif folder:
                found[slide_id] = f"one of its files in the store would have the name of the folder {folder}"
            else:
                known.add(slide_id)
        return found

    def enrol(self, sources: list[Source], encoders: list[str]) -> None:
        """Give a record to each source that has none."""
        self._sources = {source.id: source for source in sources}
        for source in sources:
            if source.id not in self.records:
                write_record(self.store.record_path(source.id), new_record(source, encoders), replace=False)

    def listed(self, slide_id: str) -> Source | None:
        """This run's source of that id."""
        return self._sources.get(slide_id)

    def void_records(self) -> list[Record]:
        """Records without features that name nothing any longer: the file has another id now, or was taken away."""
        sources = self._sources.values()
        origins = {str(source.origin) for source in sources}
        paths = {source.location for source in sources if not source.patches}
        in_use = {*self._sources, *self.stored, *(source.spare_id for source in sources)}

        def is_void(record: Record) -> bool:
            if record.source in paths and not record.copy_of:
                return True
            never_read = record.status == "failed" and record.fingerprint is None
            return record.origin in origins and (never_read or bool(part_of(record.id)) or not is_there(record))

        return [record for record in self.records.values() if record.id not in in_use and is_void(record)]

    def surplus_parts(self) -> list[Record]:
        """The stored parts of a patch folder that has gone, which this run's folder of that name has no use for."""
        names = {part_of(source.id) for source in self._sources.values() if source.patches} - {None}
        unlisted = [record for record in self.records.values() if record.id not in self._sources]
        return [record for record in unlisted if part_of(record.id) in names and not is_there(record)]

    def stored_fingerprints(self, slide_id: str) -> set[str]:
        """What its feature files were made from, which need not be what its record last saw."""
        found = set()
        for encoder in self.stored.get(slide_id, []):
            with suppress(SlidewiseError):
                slide = SlideFeatures(self.store.features_path(encoder, slide_id), slide_id)
                found.add(slide.provenance["fingerprint"])
        return found

    def holders(self, source: Source, mark: str) -> list[tuple[str, Source | None]]:
        """The stored slides with the fingerprint `mark`, each with its files as they lie now. Each is named once."""
        if [record.id for record in self._by_fingerprint.get(mark, [])] == [source.id]:
            return []  # the usual case in a rerun, which then opens nothing twice
        found: list[tuple[str, Source | None]] = []
        for record in self._by_fingerprint.pop(mark, []):
            if record.copy_of or mark not in self.stored_fingerprints(record.id):
                continue
            recorded = Source(record.id, Path(record.source), tuple(map(Path, record.companions)), source.patches)
            listed = self._sources.get(record.id)
            now = fingerprint_if_there(listed) if listed else None
            if now == mark:
                found.append((record.id, listed))
            elif not (listed and now and listed.path == recorded.path):  # else this run finds it replaced
                found.append((record.id, recorded if fingerprint_if_there(recorded) == mark else None))
        return found


def is_there(record: Record) -> bool:
    """Whether the record's source still exists as a file. A URL is never asked."""
    return os.path.exists(record.source)  # noqa: PTH110 - pathlib raises for a folder that is out of reach


def fingerprint_if_there(source: Source) -> str | None:
    """The source's fingerprint, or None if it cannot be read."""
    with suppress(SlideError):
        return fingerprint(source)
    return None


def new_record(source: Source, encoders: list[str]) -> Record:
    """The record of a source that these encoders have yet to embed."""
    return Record(
        source.id,
        source.location,
        patient=source.patient,
        companions=[str(path) for path in source.companions],
        encoders=encoders,
        origin=str(source.origin) if source.origin else None,
        mpp=source.mpp,
        version=source.remote.version if source.remote else None,
    )
