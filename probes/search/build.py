"""Build a store's index, or bring it up to date."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from slidewise.engine.core.atomic import remove, remove_abandoned, temporary_beside
from slidewise.engine.core.devices import choose_device
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.store.store import Store, as_store
from slidewise.probes.search.catalogue import Catalogue
from slidewise.probes.search.contents import add_slides, drop_stale, new_index
from slidewise.probes.search.index import (
    DamagedIndexError,
    Index,
    Manifest,
    import_faiss,
    index_path,
    read_index,
    write_index,
)
from slidewise.probes.search.recall import Recall, measure, spot_check
from slidewise.probes.search.settings import EXACT_VALUES, Indexing
from slidewise.probes.search.view import View

MAX_GROWTH = 4  # in tiles, or in the effort that the recall takes, before the quantiser is trained again
MAX_UNMEASURED = 0.05  # the share of the tiles that may change before the recall is measured again
CHECKPOINT_S = 120
SAVED_TILES_A_SECOND = 100_000  # a large index is slow to write, so its checkpoints are further apart


@dataclass(frozen=True)
class IndexReport:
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
        """The lowest that was measured."""
        return min((each.recall for each in self.recalls), default=1.0)


def build_index(
    store: Store | str | Path,
    encoder: str | None = None,
    settings: Indexing | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> IndexReport:
    """Write `STORE/<encoder>.index`. The earlier index answers until the new one is whole and measured."""
    began, settings = time.perf_counter(), settings or Indexing()
    store = as_store(store)
    build = Build(store, store.choose_encoder(encoder), settings, progress)
    build.run()
    assert build.index
    manifest = build.index.manifest
    return IndexReport(
        build.path,
        "compressed" if build.index.compressed else "exact",
        len(manifest.entries),
        build.index.faiss.ntotal,
        build.added,
        build.removed,
        build.resumed,
        build.rebuilt,
        manifest.asked_recall,
        [Recall(**each) for each in manifest.recalls],
        manifest.unmeasured,
        build.catalogue.unreadable,
        build.path.stat().st_size,
        build.device.type,
        time.perf_counter() - began,
    )


class Build:
    def __init__(self, store: Store, encoder: str, settings: Indexing, progress: Callable[[str], None]) -> None:
        import_faiss()
        self.settings, self.progress = settings, progress
        self.device, self.rng = choose_device(settings.device), np.random.default_rng(settings.seed)
        self.path = index_path(store, encoder)
        self.checkpoint = self.path.with_name(f"{self.path.name}.partial")
        self.added, self.removed, self.resumed = 0, 0, False
        self.rebuilt: str | None = None
        self.index = self._earlier()
        old = self.index.manifest if self.index else Manifest()
        self.asked = Manifest(settings.kind or old.asked_kind, settings.recall or old.asked_recall)
        progress("Listing the slides.")
        self.catalogue = Catalogue(store, encoder, old.entries)
        self.entries = list(self.catalogue.entries.values())
        if not self.entries:
            why = "".join(f" {problem}" for problem in list(self.catalogue.unreadable.values())[:1])
            raise SlidewiseError(f"{self.catalogue.folder} has no slide that is up to date.{why}")
        self.tiles = sum(entry.tiles for entry in self.entries)
        large = self.tiles * self.entries[0].width > EXACT_VALUES
        self.compressed = large if self.asked.asked_kind == "auto" else self.asked.asked_kind == "compressed"

    def run(self) -> None:
        self._prepare_folder()
        if self.index and not (reason := self._unfit(self.index)):
            before = self.index.manifest
            self.index.manifest = replace(
                before, asked_kind=self.asked.asked_kind, asked_recall=self.asked.asked_recall
            )
            self.removed = drop_stale(self.index, self.catalogue)
            self._complete(self.index, before)
            if self.index.manifest == before and not self.checkpoint.exists():
                return
            reason = self._drifted(self.index)
        if not self.index or reason:
            self.rebuilt = reason if self.index else self.rebuilt
            self.index, self.resumed = None, False  # so that two are never in memory
            self.progress("Training the quantiser." if self.compressed else "Making an exact index.")
            self.index = new_index(self.catalogue, self.asked, self.compressed, self.rng, self.device)
            self._complete(self.index, None)
        write_index(self.path, self.index)
        remove(self.checkpoint)

    def _earlier(self) -> Index | None:
        """What a stopped build left, or else the index."""
        with suppress(DamagedIndexError):
            if index := read_index(self.checkpoint):
                self.resumed = True
                return index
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

    def _unfit(self, index: Index) -> str | None:
        if self.settings.rebuild:
            return "that was asked for"
        if index.compressed != self.compressed:
            return f"it was {'compressed' if index.compressed else 'exact'}"
        if not View(self.catalogue, index).indexed:
            return "none of its slides is in the store as it was"
        if index.compressed and self.tiles > MAX_GROWTH * index.manifest.trained_tiles:
            return f"the store has grown more than {MAX_GROWTH} times since its quantiser was trained"
        return None

    def _drifted(self, index: Index) -> str | None:
        manifest = index.manifest
        if not index.compressed or manifest.unmeasured or manifest.next_first <= manifest.trained_below:
            return None
        effort = np.max(list(manifest.efforts.values()), 0)
        slow = (effort > MAX_GROWTH * np.array(manifest.trained_effort or effort)).any()
        if slow or any(each["recall"] < manifest.asked_recall for each in manifest.recalls):
            return "the new slides are unlike those that its quantiser was trained on"
        return None

    def _complete(self, index: Index, before: Manifest | None) -> None:
        """Add what is missing, and measure the recall unless the last measurement still stands."""
        manifest, saved, self.added = index.manifest, time.monotonic(), 0
        missing = View(self.catalogue, index).unindexed
        for _ in add_slides(index, self.catalogue, missing, self.device):
            self.added += 1
            self.progress(f"Adding: {self.added:,}/{len(missing):,} slides.")
            if time.monotonic() - saved > max(CHECKPOINT_S, index.faiss.ntotal / SAVED_TILES_A_SECOND):
                write_index(self.checkpoint, index)
                saved = time.monotonic()
        if before and before.asked_recall != manifest.asked_recall:
            manifest.efforts, manifest.trained_effort = {}, None
        view = View(self.catalogue, index)
        if self.settings.measure or not self._stands(view, index):
            added = manifest.since(manifest.trained_below) if index.compressed else []
            manifest.efforts, recalls = measure(view, added, self.rng, self.device, self.progress)
            manifest.recalls, manifest.unmeasured = [asdict(each) for each in recalls], 0
            manifest.trained_effort = manifest.trained_effort or np.max(list(manifest.efforts.values()), 0).tolist()
        manifest.checked_below = manifest.next_first

    def _stands(self, view: View, index: Index) -> bool:
        manifest = index.manifest
        if not manifest.efforts or manifest.unmeasured > MAX_UNMEASURED * self.tiles:
            return False
        new = manifest.since(manifest.checked_below)
        return not (index.compressed and new) or spot_check(view, new, self.rng, self.device)
