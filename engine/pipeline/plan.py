"""Compare the sources with the store: what is done, what is refused, and what is left to do."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.urls import is_url
from slidewise.engine.inputs.copies import Original, Originals
from slidewise.engine.inputs.fingerprint import fingerprint, selection_fingerprint, with_fingerprints
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.task import Outcome, Request, Task
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.ledger import Ledger, is_there, new_record
from slidewise.engine.store.parts import has_lost_patches, keep_stored_parts
from slidewise.engine.store.records import OVERWRITE, Provenance, Record, tissue_rule_of
from slidewise.engine.store.sources import checked_source
from slidewise.engine.store.store import Store, settings_difference, share_tiles
from slidewise.engine.tissue.rule import RULE_VERSION


@dataclass
class Stored:
    """What the run's encoders already have of one source."""

    current: dict[str, Provenance] = field(default_factory=dict)  # by encoder
    missing: list[str] = field(default_factory=list)  # the encoders without a current file
    stale: str | None = None  # why a file that is there is not current, and needs --overwrite
    shrunk: bool = False  # a file holds patches that are no longer in their folder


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
    shrunk: list[str] = field(default_factory=list)  # the stored parts that have lost patches

    def __post_init__(self) -> None:
        self._identities = {name: self.request.identity(encoder) for name, encoder in self.encoders.items()}
        for name, identity in self._identities.items():
            self.store.check_settings(name, identity)
        self._ledger = Ledger(self.store)
        self._originals = Originals()
        self._waiting: list[tuple[Record, Original]] = []  # copies of sources that this run has yet to try
        self._clashes: dict[str, str] = {}

    def register(self, sources: list[Source]) -> list[Source]:
        """Make the records list these inputs, those of other shards too, so that `status` accounts for all.

        Returns the sources, with the patches of a stored folder in the parts that already hold them.
        """
        ledger = self._ledger
        sources, emptied = keep_stored_parts(self._with_known_fingerprints(sources), ledger)
        for slide_id in emptied:
            ledger.remove(slide_id, keep_copies=not self.request.overwrite)
        self.shrunk += emptied
        self._clashes = ledger.clashes(sources, list(self.encoders))
        ledger.enrol([self._unless_it_clashes(source) for source in sources], list(self.encoders))
        for record in ledger.void_records():
            ledger.remove(record.id)
        if self.request.overwrite:
            for record in ledger.surplus_parts():
                ledger.remove(record.id)
        return sources

    def add_all(self, sources: list[Source]) -> None:
        """`add` each of this job's sources."""
        for source in with_fingerprints(sources):
            self.add(source)

    def add(self, source: Source) -> None:
        """Decide what is to become of one source, and add a task if it needs one."""
        source = self._unless_it_clashes(source)
        try:
            if source.problem:
                raise SlideError(source.problem)
            mark = fingerprint(source)
            mask = selection_fingerprint(source)
        except SlideError as error:
            self.results[source.id] = self._record(source).failed(str(error))
            if source.id not in self._ledger.stored:  # a file out of reach costs no finished work
                self._ledger.write(self.results[source.id])
            return
        refusal = self._id_is_taken(source, mark)
        if refusal:
            self._set(new_record(replace(source, id=source.spare_id), list(self.encoders)).failed(refusal))
            return
        if source.spare_id in self._ledger.records:
            self._ledger.remove(source.spare_id)
        record = self._record(source, mark, mask)
        self._decide(Task(replace(source, mpp=record.mpp), self.request, self.store, [], mark, mask), record)

    def add_to_retile(self, record: Record, encoders: list[str]) -> None:
        """Add a task that finds a stored slide's tissue again, for these encoders. Its files stay in use meanwhile."""
        try:
            source = replace(checked_source(record), patient=record.patient, mpp=record.mpp)
        except SlideError as error:
            self.results[record.id] = record.failed(str(error))
            return
        request = replace(self.request, slide_mpp=record.slide_mpp)
        self.tasks.append(Task(source, request, self.store, encoders, str(record.fingerprint), None))
        if record.status == "empty":
            self.results[record.id] = record
        else:
            self._set(replace(record, status="pending"))

    def finish(self, task: Task, outcome: Outcome) -> Record:
        """Record how a task ended."""
        record = self.results[task.source.id]
        if outcome.status == "failed":
            record = record.failed(str(outcome.reason))
            if self.request.retile:  # it keeps what it had
                self.results[record.id] = record
                return record
            return self._set(record)
        same_tiles = {name: rule for name, rule in record.same_tiles_under.items() if name not in task.encoders}
        record = replace(record, same_tiles_under=same_tiles | dict.fromkeys(outcome.same_tiles, RULE_VERSION))
        if outcome.status == "empty":
            rule = tissue_rule_of(self.request.identity({}))
            record = replace(record, status="empty", reason=outcome.reason, tiles=0, dropped=0, doubts=outcome.doubts)
            return self._set(replace(record, empty_for=self._empty_key(task), tissue_rule=rule))
        files = self.store.current_files(record, self.encoders)
        if not files:
            return self._set(record.failed("its features were removed or replaced as soon as they were written"))
        return self._set(replace(record, empty_for=None).done(files))

    def settle_copies(self) -> list[Record]:
        """Give the copies of this run's sources their status, now that the originals have theirs."""
        return [self._settle_copy(record, original) for record, original in self._waiting]

    def _with_known_fingerprints(self, sources: list[Source]) -> list[Source]:
        """Nothing is fetched of a URL whose server says that it is still what a record describes."""
        records = self._ledger.records.values()
        known = {record.version: record.fingerprint for record in records if record.version and record.fingerprint}
        recognised = []
        for source in sources:
            version = source.remote and source.remote.version
            if source.remote and version:
                source = replace(source, remote=replace(source.remote, fingerprint=known.get(version)))
            recognised.append(source)
        return recognised

    def _unless_it_clashes(self, source: Source) -> Source:
        clash = self._clashes.get(source.id)
        if not clash:
            return source
        return replace(source, id=source.spare_id, problem=f"{clash}; rename it, or give it a slide_id in a manifest")

    def _decide(self, task: Task, record: Record) -> None:
        stored = self._compare(task)
        earlier = self._ledger.records.get(record.id, record)
        if stored.stale and not self.request.overwrite:
            self._set(replace(record, copy_of=earlier.copy_of).failed(f"{stored.stale}; {OVERWRITE}"))
            return
        original = self._original_of(task)
        if original:
            record = replace(record, copy_of=original.id)
            if original.id in self.results and self.results[original.id].status == "pending":
                self._waiting.append((self._set(record), original))
            else:
                self._settle_copy(record, original)
        elif not stored.missing:
            self._set(record.done(stored.current))
        elif not stored.stale and earlier.empty_for and earlier.empty_for == self._empty_key(task):
            facts = {key: getattr(earlier, key) for key in ("status", "reason", "doubts", "empty_for", "tissue_rule")}
            self._set(replace(record, **facts))
        else:
            tiles_from = self._encoder_with_older_tiles(record, stored.missing)
            self.tasks.append(replace(task, encoders=stored.missing, tiles_from=tiles_from, shrunk=stored.shrunk))
            if stored.shrunk:
                self.shrunk.append(record.id)
            self._set(record)

    def _compare(self, task: Task) -> Stored:
        stored = Stored()
        for name, identity in self._identities.items():
            path = self.store.features_path(name, task.source.id)
            if not path.exists():
                continue
            try:
                file = SlideFeatures(path, task.source.id)
                problem = task.mismatch(file.provenance) or settings_difference(file.provenance["settings"], identity)
                if not problem:
                    stored.current[name] = file.provenance
                elif has_lost_patches(file, task.source):
                    stored.shrunk = True
                else:
                    stored.stale = problem
            except SlidewiseError as error:
                stored.stale = str(error)
        stored.missing = [name for name in self._identities if name not in stored.current]
        return stored

    def _encoder_with_older_tiles(self, record: Record, missing: list[str]) -> str | None:
        """An encoder whose tiles of this slide the `missing` ones must take, since today's rule may choose others."""
        others = [name for name in self._ledger.stored.get(record.id, []) if name not in missing]
        identity = self._identities[missing[0]]
        rules = {}
        for name, provenance in self.store.current_files(record, others).items():
            rule = record.rule_of(name, provenance)
            if rule is not None and share_tiles(provenance["settings"], identity):
                rules[name] = rule
        newest = max(rules, key=rules.__getitem__, default=None)
        return newest if newest and rules[newest] != RULE_VERSION else None

    def _original_of(self, task: Task) -> Original | None:
        compared = self._compared_before(task)
        if compared:
            return compared
        for slide_id, source in self._ledger.holders(task.source, task.fingerprint):
            self._originals.add(slide_id, task.fingerprint, source)
        return self._originals.claim(task.source, task.fingerprint)

    def _compared_before(self, task: Task) -> Original | None:
        """To compare a copy with its original again would download both, so an earlier run's finding stands."""
        earlier = self._ledger.records.get(task.source.id)
        remote = task.source.remote
        if not (remote and earlier and earlier.copy_of and earlier.version and earlier.version == remote.version):
            return None
        listed = self._ledger.listed(earlier.copy_of)
        is_unchanged = listed and listed.remote and listed.remote.fingerprint == task.fingerprint
        is_stored = task.fingerprint in self._ledger.stored_fingerprints(earlier.copy_of)
        return Original(earlier.copy_of) if is_unchanged and is_stored else None

    def _settle_copy(self, record: Record, original: Original) -> Record:
        """A copy is never stored, since it would leak across splits. It shares the fate of an original that is not."""
        theirs = self.results.get(original.id)
        if theirs and theirs.status != "done" and original.id not in self._ledger.stored:
            return self._set(replace(record, status=theirs.status, reason=original.refusal(theirs.reason)))
        return self._set(record.failed(original.refusal()))

    def _id_is_taken(self, source: Source, mark: str) -> str | None:
        """As when two archives that both hold `1.svs` go into one store. --overwrite spares a slide that is there."""
        earlier = self._ledger.records.get(source.id)
        if not earlier or earlier.source == source.location or earlier.fingerprint in (None, mark):
            return None
        stored = self._ledger.stored_fingerprints(source.id)
        if not stored or mark in stored:
            return None
        taken = f"the id {source.id} belongs to another slide in this store, {earlier.source}"
        if is_there(earlier) or is_url(earlier.source):
            return f"{taken}; rename this one, give it a slide_id in a manifest, or delete that slide's features"
        return None if self.request.overwrite else f"{taken}, which is no longer there; {OVERWRITE}"

    def _record(self, source: Source, mark: str | None = None, mask: str | None = None) -> Record:
        """What this run does not say of a slide stays as it was: a run without the manifest forgets no patient."""
        record = replace(new_record(source, list(self.encoders)), slide_mpp=self.request.slide_mpp, mask=mask)
        earlier = self._ledger.records.get(source.id)
        if earlier and (earlier.source == record.source or earlier.fingerprint == mark):
            record = replace(
                record,
                patient=record.patient or earlier.patient,
                mask=mask or earlier.mask,
                same_tiles_under=earlier.same_tiles_under,
            )
            if mark is None or earlier.fingerprint in (None, mark):
                mpp = source.mpp if source.has_mpp_cell else earlier.mpp
                record = replace(record, mpp=mpp, slide_mpp=record.slide_mpp or earlier.slide_mpp)
        return replace(record, fingerprint=mark)

    def _empty_key(self, task: Task) -> str:
        request = task.request
        asked = (request.identity({}), request.slide_mpp, task.source.mpp, task.fingerprint, task.mask_fingerprint)
        return hashlib.sha256(repr(asked).encode()).hexdigest()[:16]

    def _set(self, record: Record) -> Record:
        self.results[record.id] = record
        self._ledger.write(record)
        return record
