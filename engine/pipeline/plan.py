"""Compare the sources with the store: what is done, what is refused, and what is left to do."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from slidewise.engine.errors import SlideError, SlidewiseError
from slidewise.engine.inputs.fingerprint import fingerprint, mask_fingerprint, same_content
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.task import Outcome, Request, Task
from slidewise.engine.store.atomic import writing
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.records import Record, write_record
from slidewise.engine.store.store import Store, as_done, settings_difference

OVERWRITE = "--overwrite replaces the stored features"


@dataclass
class Plan:
    """Keeps the records of one run: `add` each source, run `tasks`, `finish` each, then `settle_copies`."""

    store: Store
    request: Request
    encoders: dict[str, dict[str, Any]]
    tasks: list[Task] = field(default_factory=list)
    results: dict[str, Record] = field(default_factory=dict)  # where each source of this run stands

    def __post_init__(self) -> None:
        self._identities = {name: self.request.identity(encoder) for name, encoder in self.encoders.items()}
        for name, identity in self._identities.items():
            self.store.check_settings(name, identity)
        self._folders = self.store.encoders
        self._records = self.store.records()
        self._copies: dict[str, str] = {}  # the id of a copy, and of the source that stands for it
        self._owners = defaultdict(list)  # by fingerprint, the ids that are stored or about to be
        for record in self._records.values():
            if self._has_features(record.id):
                self._owners[record.fingerprint].append(record)

    def register(self, sources: list[Source]) -> None:
        """Give every input a record, those of other shards too, so that `status` accounts for all of them."""
        self._forget_renamed(sources)
        for source in sources:
            if source.id not in self._records and not self.store.record_path(source.id).exists():
                self._write(self._new_record(source))

    def add(self, source: Source) -> None:
        record = self._new_record(source)
        try:
            if source.problem:
                raise SlideError(source.problem)
            task = Task(source, self.request, self.store, [], fingerprint(source), mask_fingerprint(source.mask))
        except SlideError as error:
            failed = replace(record, status="failed", reason=str(error))
            self._set(failed, write=not self._has_features(source.id))  # a file out of reach costs no finished work
            return
        record = replace(record, fingerprint=task.fingerprint)

        if rival := self._other_slide_under_this_id(record):
            reason = f"its id belongs to another slide in this store, {rival}; give it a slide_id in a manifest"
            self._set(replace(record, status="failed", reason=reason), write=False)
            return
        missing, stale, current = self._compare(task)
        earlier = self._records.get(source.id)
        if stale and not self.request.overwrite:
            self._set(replace(record, status="failed", reason=f"{stale}; {OVERWRITE}"))
        elif current and not missing:
            self._set(as_done(record, current))
        elif earlier and earlier.status == "empty" and earlier.empty_for == self._empty_key(task) and not stale:
            self._set(
                replace(
                    earlier,
                    source=record.source,
                    companions=record.companions,
                    patient=record.patient,
                    encoders=record.encoders,
                )
            )
        elif not current and (owner := self._owner(source, task.fingerprint)):
            self._copies[source.id] = owner.id
            self._set(record, write=False)
        else:
            self._owners[task.fingerprint].append(record)
            self.tasks.append(replace(task, encoders=missing))
            self._set(record, write=bool(earlier and (earlier.status != "pending" or stale)))

    def finish(self, task: Task, outcome: Outcome) -> Record:
        empty_for = self._empty_key(task) if outcome.status == "empty" else None
        facts = {key: getattr(outcome, key) for key in ("status", "reason", "tiles", "dropped", "doubts")}
        return self._set(replace(self.results[task.source.id], empty_for=empty_for, **facts))

    def settle_copies(self) -> list[Record]:
        """A copy is never stored, since it would leak across splits. If its original failed, it says why too."""
        settled = []
        for slide_id, owner_id in self._copies.items():
            owner = self.results.get(owner_id) or self._records[owner_id]
            record = self.results[slide_id]
            if owner_id in self.results and not self._has_features(owner_id):
                settled.append(
                    self._set(replace(record, status=owner.status, reason=f"{owner.reason} (a copy of {owner_id})"))
                )
            elif Path(owner.source).exists():
                settled.append(
                    self._set(
                        replace(
                            record, status="failed", reason=f"it is a duplicate of {owner_id}, and is not stored twice"
                        )
                    )
                )
            else:
                reason = (
                    f"it looks like a duplicate of {owner_id}, whose file has gone; "
                    "delete that slide's features to store it under this id"
                )
                settled.append(self._set(replace(record, status="failed", reason=reason)))
        return settled

    def _compare(self, task: Task) -> tuple[list[str], str | None, dict[str, Any] | None]:
        """The encoders without a current file, why a stored file is not current, and a current one's provenance."""
        missing, stale, current = [], None, None
        for name, identity in self._identities.items():
            if not (path := self.store.features_path(name, task.source.id)).exists():
                missing.append(name)
                continue
            try:
                stored = SlideFeatures(path, task.source.id).provenance
                problem = task.mismatch(stored) or settings_difference(stored["settings"], identity)
            except SlidewiseError as error:
                problem = str(error)
            if problem:
                missing.append(name)
                stale = problem
            else:
                current = stored
        return missing, stale, current

    def _owner(self, source: Source, mark: str) -> Record | None:
        for owner in self._owners[mark]:
            root = Path(owner.source)
            files = [root / name for name in source.patches] or [root, *map(Path, owner.companions)]
            try:
                if owner.id != source.id and same_content(source.files, files):
                    return owner
            except OSError:
                return owner  # it cannot be ruled out
        return None

    def _other_slide_under_this_id(self, record: Record) -> str | None:
        """As when two archives that both hold `1.svs` go into one store."""
        earlier = self._records.get(record.id)
        if self.request.overwrite or not earlier or not self._has_features(record.id):
            return None
        differs = earlier.source != record.source and earlier.fingerprint not in (None, record.fingerprint)
        return earlier.source if differs else None

    def _forget_renamed(self, sources: list[Source]) -> None:
        """Drop what an earlier run left that no longer names anything: mended failures, and surplus patch parts."""
        ids, paths = {source.id for source in sources}, {str(source.path) for source in sources}
        patch_folders = {source.id.rpartition(".part-")[0] for source in sources if source.patches}
        for record in [record for record in self._records.values() if record.id not in ids]:
            path, has_features = Path(record.source), self._has_features(record.id)
            renamed = record.source in paths or (path.parent.is_dir() and not path.is_symlink() and not path.exists())
            surplus = (
                record.source in paths and ".part-" in record.id and record.id.rpartition(".part-")[0] in patch_folders
            )
            if surplus and has_features and not self.request.overwrite:
                reason = f"its folder now holds fewer patches; {OVERWRITE}"
                self._set(replace(record, status="failed", tiles=0, reason=reason, fingerprint=""))
            elif surplus or (renamed and not has_features):
                stored = [self.store.features_path(name, record.id) for name in self._folders]
                with writing(self.store.root):
                    for file in (*stored, self.store.overlay_path(record.id), self.store.record_path(record.id)):
                        file.unlink(missing_ok=True)
                self._owners[record.fingerprint] = [o for o in self._owners[record.fingerprint] if o.id != record.id]
                del self._records[record.id]

    def _has_features(self, slide_id: str) -> bool:
        return any(self.store.features_path(name, slide_id).exists() for name in {*self._folders, *self.encoders})

    def _new_record(self, source: Source) -> Record:
        earlier = self._records.get(source.id)
        patient = source.patient or (earlier and earlier.patient) or None  # a run without the manifest forgets no one
        companions = [str(path) for path in source.companions]
        return Record(source.id, str(source.path), patient=patient, companions=companions, encoders=list(self.encoders))

    def _empty_key(self, task: Task) -> str:
        asked = (
            self.request.identity({}),
            self.request.slide_mpp,
            task.source.mpp,
            task.fingerprint,
            task.mask_fingerprint,
        )
        return hashlib.sha256(repr(asked).encode()).hexdigest()[:16]

    def _set(self, record: Record, write: bool = True) -> Record:
        self.results[record.id] = record
        if write and record != self._records.get(record.id):
            self._write(record)
        return record

    def _write(self, record: Record) -> None:
        write_record(self.store.record_path(record.id), record)
        self._records[record.id] = record
