"""Compare the sources with the store: what is done, what is refused, and what is left to do."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.inputs.copies import Original, Originals
from slidewise.engine.inputs.fingerprint import fingerprint, mask_fingerprint
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.task import Outcome, Request, Task
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.ledger import Ledger, is_there, new_record
from slidewise.engine.store.records import OVERWRITE, Record
from slidewise.engine.store.store import Store, settings_difference


@dataclass
class Plan:
    """One run: `register` all sources, `add` this job's, run `tasks`, `finish` each, then `settle_copies`.

    A record says what its source is now, and is written before any work. So stale features are out of use
    from the moment they are noticed, however the run ends.
    """

    store: Store
    request: Request
    encoders: dict[str, dict[str, Any]]
    tasks: list[Task] = field(default_factory=list)
    results: dict[str, Record] = field(default_factory=dict)  # where each source of this run stands

    def __post_init__(self) -> None:
        self._identities = {name: self.request.identity(encoder) for name, encoder in self.encoders.items()}
        for name, identity in self._identities.items():
            self.store.check_settings(name, identity)
        self._ledger, self._originals = Ledger(self.store), Originals()
        self._waiting: list[tuple[Record, Original]] = []  # copies of sources that this run has yet to try
        self._clashes: dict[str, str] = {}

    def register(self, sources: list[Source]) -> None:
        """Make the records list these inputs, those of other shards too, so that `status` accounts for all."""
        ledger = self._ledger
        self._clashes = ledger.clashes(sources, list(self.encoders))
        ledger.enrol([self._unless_it_clashes(source) for source in sources], list(self.encoders))
        for record in ledger.mended():
            ledger.remove(record.id)
        for record in ledger.surplus_parts(moved_too=self.request.overwrite):
            if self.request.overwrite:
                ledger.remove(record.id)
            else:
                self._set(replace(record, fingerprint="").failed(f"its folder now holds fewer patches; {OVERWRITE}"))

    def add(self, source: Source) -> None:
        source = self._unless_it_clashes(source)
        try:
            if source.problem:
                raise SlideError(source.problem)
            mark, mask = fingerprint(source), mask_fingerprint(source.mask)
        except SlideError as error:
            self.results[source.id] = self._record(source).failed(str(error))
            if source.id not in self._ledger.stored:  # a file out of reach costs no finished work
                self._ledger.write(self.results[source.id])
            return
        if refusal := self._id_is_taken(source, mark):
            self._set(new_record(replace(source, id=source.spare_id), list(self.encoders)).failed(refusal))
            return
        if source.spare_id in self._ledger.records:
            self._ledger.remove(source.spare_id)
        record = self._record(source, mark, mask)
        self._decide(Task(replace(source, mpp=record.mpp), self.request, self.store, [], mark, mask), record)

    def finish(self, task: Task, outcome: Outcome) -> Record:
        empty_for = self._empty_key(task) if outcome.status == "empty" else None
        facts = {key: getattr(outcome, key) for key in ("status", "reason", "tiles", "dropped", "doubts")}
        return self._set(replace(self.results[task.source.id], empty_for=empty_for, **facts))

    def settle_copies(self) -> list[Record]:
        return [self._settle_copy(record, original) for record, original in self._waiting]

    def _unless_it_clashes(self, source: Source) -> Source:
        if not (clash := self._clashes.get(source.id)):
            return source
        return replace(source, id=source.spare_id, problem=f"{clash}; rename it, or give it a slide_id in a manifest")

    def _decide(self, task: Task, record: Record) -> None:
        missing, stale, current = self._compare(task)
        earlier = self._ledger.records.get(record.id, record)
        if stale and not self.request.overwrite:
            self._set(replace(record, copy_of=earlier.copy_of).failed(f"{stale}; {OVERWRITE}"))
        elif original := self._original_of(task):
            record = replace(record, copy_of=original.id)
            if original.id in self.results and self.results[original.id].status == "pending":
                self._waiting.append((self._set(record), original))
            else:
                self._settle_copy(record, original)
        elif current and not missing:
            self._set(record.done(current))
        elif not stale and earlier.empty_for and earlier.empty_for == self._empty_key(task):
            facts = {key: getattr(earlier, key) for key in ("status", "reason", "doubts", "empty_for")}
            self._set(replace(record, **facts))
        else:
            self.tasks.append(replace(task, encoders=missing))
            self._set(record)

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

    def _original_of(self, task: Task) -> Original | None:
        for slide_id, source in self._ledger.holders(task.source, task.fingerprint):
            self._originals.add(slide_id, task.fingerprint, source)
        return self._originals.claim(task.source, task.fingerprint)

    def _settle_copy(self, record: Record, original: Original) -> Record:
        """A copy is never stored, since it would leak across splits. It shares the fate of an original that is not."""
        theirs = self.results.get(original.id)
        if theirs and theirs.status != "done" and original.id not in self._ledger.stored:
            return self._set(replace(record, status=theirs.status, reason=original.refusal(theirs.reason)))
        return self._set(record.failed(original.refusal()))

    def _id_is_taken(self, source: Source, mark: str) -> str | None:
        """As when two archives that both hold `1.svs` go into one store. --overwrite spares a slide that is there."""
        earlier = self._ledger.records.get(source.id)
        if not earlier or earlier.source == str(source.path) or earlier.fingerprint in (None, mark):
            return None
        if not (stored := self._ledger.stored_fingerprints(source.id)) or mark in stored:
            return None
        taken = f"the id {source.id} belongs to another slide in this store, {earlier.source}"
        if is_there(earlier):
            return f"{taken}; rename this one, give it a slide_id in a manifest, or delete that slide's features"
        return None if self.request.overwrite else f"{taken}, which is no longer there; {OVERWRITE}"

    def _record(self, source: Source, mark: str | None = None, mask: str | None = None) -> Record:
        """What this run does not say of a slide stays as it was: a run without the manifest forgets no patient."""
        record = replace(new_record(source, list(self.encoders)), slide_mpp=self.request.slide_mpp, mask=mask)
        earlier = self._ledger.records.get(source.id)
        if earlier and (earlier.source == record.source or earlier.fingerprint == mark):
            record = replace(record, patient=record.patient or earlier.patient, mask=mask or earlier.mask)
            if mark is None or earlier.fingerprint in (None, mark):
                mpp = source.mpp if source.has_mpp_cell else earlier.mpp
                record = replace(record, mpp=mpp, slide_mpp=record.slide_mpp or earlier.slide_mpp)
        return replace(record, fingerprint=mark)

    def _empty_key(self, task: Task) -> str:
        scale = (self.request.slide_mpp, task.source.mpp)
        asked = (self.request.identity({}), *scale, task.fingerprint, task.mask_fingerprint)
        return hashlib.sha256(repr(asked).encode()).hexdigest()[:16]

    def _set(self, record: Record) -> Record:
        self.results[record.id] = record
        self._ledger.write(record)
        return record
