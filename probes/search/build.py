"""Build a store's index, or bring it up to date."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from slidewise.engine.core.atomic import remove, remove_abandoned, temporary_beside
from slidewise.engine.core.devices import choose_array_device
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice, Observer, as_observer
from slidewise.engine.store import notices
from slidewise.engine.store.store import Store, as_store
from slidewise.kernels.arrays import device_type
from slidewise.probes.search.catalogue import Catalogue
from slidewise.probes.search.contents import add_slides, drop_stale, new_index
from slidewise.probes.search.index import (
    DamagedIndexError,
    Index,
    IndexManifest,
    import_faiss,
    index_path,
    read_index,
    write_index,
)
from slidewise.probes.search.recall import Recall, measure, spot_check
from slidewise.probes.search.searcher import Searcher
from slidewise.probes.search.settings import EXACT_VALUES, Indexing

MAX_GROWTH = 4  # in tiles, or in the effort that the recall takes, before the quantiser is trained again
MAX_UNMEASURED = 0.05  # the share of the tiles that may change before the recall is measured again
CHECKPOINT_S = 120
SAVED_TILES_A_SECOND = 100_000  # a large index is slow to write, so its checkpoints are further apart


@dataclass(frozen=True)
class IndexReport:
    """What `build_index` did, and how good the index is."""

    path: Path
    kind: str  # "exact" or "compressed"
    slides: int
    tiles: int
    added: int  # slides; a changed one counts as removed and added
    removed: int
    resumed: bool  # from a stopped build, whose additions and removals are not counted here
    rebuilt: str | None  # why an earlier index was not kept
    asked_recall: float
    recalls: list[Recall]
    unmeasured: int  # tiles that have changed since those were measured
    unreadable: dict[str, str]  # slides that are left out, and why
    bytes: int
    device: str
    seconds: float

    @property
    def recall(self) -> float:
        """The lowest recall that was measured."""
        return min((each.recall for each in self.recalls), default=1.0)


def build_index(
    store: Store | str | Path,
    encoder: str | None = None,
    settings: Indexing | None = None,
    observer: Observer | Callable[[str], None] | None = None,
) -> IndexReport:
    """Write `STORE/<encoder>.index`, or update it. The earlier index answers until the new one is whole and measured.

    Args:
        store: The store, or its folder.
        encoder: The encoder's folder in the store. It may be left out where there is only one.
        settings: The kind of index, and the recall that it must reach.
        observer: Hears of the progress. It is warned of doubtful slides, of inputs that are left out, and of a recall
            that falls short (`low-recall`).
    """
    began = time.perf_counter()
    store = as_store(store)
    observer = as_observer(observer)
    builder = IndexBuilder(store, store.choose_encoder(encoder), settings or Indexing(), observer)
    index = builder.run()
    report = IndexReport(
        path=builder.path,
        kind="compressed" if index.compressed else "exact",
        slides=len(index.manifest.entries),
        tiles=index.faiss.ntotal,
        added=builder.added,
        removed=builder.removed,
        resumed=builder.resumed,
        rebuilt=builder.rebuilt,
        asked_recall=index.manifest.asked_recall,
        recalls=[Recall(**each) for each in index.manifest.recalls],
        unmeasured=index.manifest.unmeasured,
        unreadable=builder.catalogue.unreadable,
        bytes=builder.path.stat().st_size,
        device=device_type(builder.device),
        seconds=time.perf_counter() - began,
    )
    for warning in _store_warnings(builder.catalogue):
        observer.warn(warning)
    if report.recall < report.asked_recall:
        advice = "A higher --recall makes queries look further; --kind exact misses nothing."
        observer.warn(Notice("low-recall", f"Recall is below the {report.asked_recall:g} asked for. {advice}"))
    return report


def _store_warnings(catalogue: Catalogue) -> list[Notice]:
    """The warnings of the indexed slides, and one that names the inputs which have no usable features."""
    store = catalogue.store
    warnings = store.warnings(catalogue.entries)
    reasons = {}
    for slide_id in catalogue.left_out:
        record = store.record(slide_id)
        reasons[slide_id] = (record and record.reason) or "not embedded yet, or out of date"
    if reasons:
        warnings.append(notices.left_out(reasons, catalogue.encoder))
    return warnings


class IndexBuilder:
    """One run of `build_index`. It updates the existing index where it can, and otherwise starts a new one."""

    def __init__(self, store: Store, encoder: str, settings: Indexing, observer: Observer) -> None:
        import_faiss()
        self.settings = settings
        self.observer = observer
        self.device = choose_array_device(settings.device)
        self.rng = np.random.default_rng(settings.seed)
        self.path = index_path(store, encoder)
        self.checkpoint = self.path.with_name(f"{self.path.name}.partial")
        self.added = 0
        self.removed = 0
        self.resumed = False
        self.rebuilt: str | None = None

        self._existing = self._read_existing()
        old = self._existing.manifest if self._existing else IndexManifest()
        self.kind = settings.kind or old.asked_kind
        self.recall = settings.recall or old.asked_recall
        self.catalogue = Catalogue(store, encoder, old.entries)
        entries = list(self.catalogue.entries.values())
        if not entries:
            first_problem = next(iter(self.catalogue.unreadable.values()), "")
            raise SlidewiseError(f"{self.catalogue.folder} has no slide that is up to date. {first_problem}".rstrip())
        self.tiles = sum(entry.tiles for entry in entries)
        if self.kind == "auto":
            self.compressed = self.tiles * entries[0].width > EXACT_VALUES
        else:
            self.compressed = self.kind == "compressed"

    def run(self) -> Index:
        """Build the index and write it, unless nothing has changed."""
        self._prepare_folder()
        return self._update_existing() or self._build_new()

    def _read_existing(self) -> Index | None:
        """What a stopped build left, or else the index."""
        with suppress(DamagedIndexError):
            partial = read_index(self.checkpoint)
            if partial:
                self.resumed = True
                return partial
        try:
            return read_index(self.path)
        except DamagedIndexError:
            self.rebuilt = "its file was damaged"
        return None

    def _prepare_folder(self) -> None:
        """Fail before the work if it cannot be saved, and remove what a killed build was writing."""
        with temporary_beside(self.path) as temporary:
            temporary.touch()
        remove_abandoned(self.path, self.checkpoint)

    def _update_existing(self) -> Index | None:
        """None if there is no index, or if it cannot be kept, in which case `rebuilt` says why."""
        index = self._existing
        self._existing = None  # so that it has left memory before a new one is built
        if not index:
            return None
        self.rebuilt = self._why_unusable(index)
        if self.rebuilt:
            return None
        before = index.manifest
        index.manifest = replace(before, asked_kind=self.kind, asked_recall=self.recall)
        if self.recall != before.asked_recall:
            index.manifest.efforts = {}
            index.manifest.trained_effort = None
        self.removed = drop_stale(index, self.catalogue)
        self._add_missing_slides(index)
        self._check_recall(index)
        if index.manifest == before and not self.checkpoint.exists():
            return index
        if self._has_drifted(index):
            self.rebuilt = "the new slides are unlike those that its quantiser was trained on"
            return None
        return self._publish(index)

    def _build_new(self) -> Index:
        self.resumed = False
        if self.compressed:
            self.observer.note("Learning how to compress the features.")
        asked = IndexManifest(asked_kind=self.kind, asked_recall=self.recall)
        index = new_index(self.catalogue, asked, self.compressed, self.rng, self.device)
        self._add_missing_slides(index)
        self._check_recall(index)
        return self._publish(index)

    def _publish(self, index: Index) -> Index:
        write_index(self.path, index)
        remove(self.checkpoint)
        return index

    def _why_unusable(self, index: Index) -> str | None:
        if self.settings.rebuild:
            return "that was asked for"
        if index.compressed != self.compressed:
            return "it was compressed" if index.compressed else "it was exact"
        if not Searcher(self.catalogue, index).indexed:
            return "none of its slides is in the store as it was"
        if index.compressed and self.tiles > MAX_GROWTH * index.manifest.trained_tiles:
            return f"the store has grown more than {MAX_GROWTH} times since its quantiser was trained"
        return None

    def _has_drifted(self, index: Index) -> bool:
        """Whether a fresh measurement shows that the quantiser serves the slides added since its training badly."""
        manifest = index.manifest
        if not index.compressed or manifest.unmeasured or manifest.next_first <= manifest.trained_below:
            return False
        effort = np.array(manifest.widest_effort())
        too_slow = (effort > MAX_GROWTH * np.array(manifest.trained_effort or effort)).any()
        return bool(too_slow) or any(each["recall"] < manifest.asked_recall for each in manifest.recalls)

    def _add_missing_slides(self, index: Index) -> None:
        missing = Searcher(self.catalogue, index).unindexed
        missing_tiles = sum(entry.tiles for entry in missing)
        self.added = 0
        added_tiles = 0
        saved_at = time.monotonic()
        for entry in add_slides(index, self.catalogue, missing, self.device):
            self.added += 1
            added_tiles += entry.tiles
            self.observer.progress(added_tiles, self.added, len(missing), added_tiles / missing_tiles)
            if time.monotonic() - saved_at > max(CHECKPOINT_S, index.faiss.ntotal / SAVED_TILES_A_SECOND):
                write_index(self.checkpoint, index)
                saved_at = time.monotonic()

    def _check_recall(self, index: Index) -> None:
        """Measure the recall, unless the last measurement still holds."""
        manifest = index.manifest
        searcher = Searcher(self.catalogue, index)
        if self.settings.measure or not self._measurement_holds(searcher, index):
            added = manifest.added_from(manifest.trained_below) if index.compressed else []
            manifest.efforts, recalls = measure(searcher, added, self.rng, self.device, self.observer)
            manifest.recalls = [asdict(each) for each in recalls]
            manifest.unmeasured = 0
            manifest.trained_effort = manifest.trained_effort or manifest.widest_effort()
        manifest.checked_below = manifest.next_first

    def _measurement_holds(self, searcher: Searcher, index: Index) -> bool:
        manifest = index.manifest
        if not manifest.efforts or manifest.unmeasured > MAX_UNMEASURED * self.tiles:
            return False
        unchecked = manifest.added_from(manifest.checked_below)
        if index.compressed and unchecked:
            return spot_check(searcher, unchecked, self.rng, self.device)
        return True
