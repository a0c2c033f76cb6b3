"""The store and its index at one moment, and the search itself: shortlist, score exactly, add what is not indexed."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.validation import check_choice
from slidewise.probes.search.catalogue import Catalogue, Entry
from slidewise.probes.search.index import Effort, Index, Manifest
from slidewise.probes.search.rows import cosines, gather, slide_cosines
from slidewise.probes.search.settings import Exclude, K
from slidewise.probes.search.shortlist import shortlist, without

LEAST_EFFORT = Effort(4096, 128)
GATHERED_ROWS = 256


@dataclass(frozen=True)
class Hit:
    slide: str  # or the part of a patch folder
    x: int | None  # level-0 pixels of the tile's top-left corner; None for a patch or a whole slide
    y: int | None
    score: float  # the cosine
    patient: str | None = None
    row: int | None = None  # in the slide's features
    path: str | None = None  # of a patch, below its folder
    source: str | None = None  # the slide's file, if it is there and has the fingerprint that was embedded


def patient_doubts(hits: Collection[Hit], exclude: Exclude | None) -> list[str]:
    if exclude != "patient" or not (unknown := {hit.slide for hit in hits if hit.patient is None}):
        return []
    return [f"{len(unknown):,} slide(s) among the hits have no recorded patient, so they may be the query's patient's."]


class Found(NamedTuple):
    """(n,) each. `slides` are places in `View.entries`."""

    scores: np.ndarray
    slides: np.ndarray
    rows: np.ndarray

    def best(self, k: int) -> "Found":
        """Equal scores come in order of slide and row."""
        near = np.flatnonzero(self.scores >= np.partition(self.scores, -k)[-k]) if len(self.scores) > k else slice(None)
        scores, slides, rows = (each[near] for each in self)
        order = np.lexsort((rows, slides, -scores))[:k]
        return Found(scores[order], slides[order], rows[order])

    def joined(self, other: "Found") -> "Found":
        return Found(*map(np.concatenate, zip(self, other, strict=True)))


NOTHING = Found(np.empty(0, np.float32), np.empty(0, int), np.empty(0, int))


class View:
    """Never changed, so any number of threads may search it."""

    def __init__(self, catalogue: Catalogue, index: Index | None) -> None:
        self.catalogue, self.index, self.entries = catalogue, index, list(catalogue.entries.values())
        self.places = {entry.id: place for place, entry in enumerate(self.entries)}
        manifest = index.manifest if index else Manifest()
        self.indexed: dict[str, int] = {}  # the slides that the index has as they are now, and where in its manifest
        gone = []
        for number, entry in enumerate(manifest.entries):
            if (now := catalogue.entries.get(entry.id)) and now.digest == entry.digest:
                self.indexed[entry.id] = number
            else:
                gone.append((manifest.firsts[number], entry.tiles))
        self.unindexed = [entry for entry in self.entries if entry.id not in self.indexed]
        self._firsts = np.array(manifest.firsts, int)
        self._owners = np.array([self.places.get(entry.id, -1) for entry in manifest.entries], int)
        self.allowed = without(np.full(manifest.next_first // 8 + 1, 255, np.uint8), gone)
        self._efforts = manifest.efforts

    def entry(self, slide: str) -> Entry:
        if entry := self.catalogue.entries.get(slide):
            return entry
        if slide not in self.catalogue.unreadable:
            self.catalogue.store.slide(slide, self.catalogue.encoder)  # which says why not
        raise SlidewiseError(self.catalogue.unreadable.get(slide, f"{slide} has no tiles."))

    def left_out(self, slide: str | None, exclude: Exclude | None) -> set[str]:
        if exclude is None:
            return set()
        check_choice("exclude", exclude, Exclude)
        if slide is None:
            raise SlidewiseError(f"To leave out the query's {exclude}, name the slide that it comes from.")
        entry = self.entry(slide)
        if exclude == "slide":
            return {slide}
        if entry.patient is None:
            raise SlidewiseError(
                f"The store does not know the patient of {slide}. Run `embed` again on a manifest with a patient_id "
                "column (nothing is embedded twice), or leave out only the slide."
            )
        return {other.id for other in self.entries if other.patient == entry.patient}

    def effort(self, case: str | None, k: int) -> Effort:
        """A query of a case that was not measured, such as an image, gets the most that any case needed."""
        tuned = [self._efforts[case]] if case in self._efforts else self._efforts.values()
        scanned, listed = np.max([LEAST_EFFORT, *tuned], 0)
        return Effort(int(scanned * max(1, k / K) ** 0.5), int(listed * max(1, k / K)))

    def search(self, query: np.ndarray, k: int, left_out: Collection[str], effort: Effort) -> Found:
        """`query` is (D,) float32, of unit length."""
        best = NOTHING
        if self.index and self.indexed:
            numbers = [self.indexed[slide] for slide in left_out if slide in self.indexed]
            runs = [(self._firsts[number], self.index.manifest.entries[number].tiles) for number in numbers]
            best = self._score(query, shortlist(self.index, query, without(self.allowed, runs), effort)).best(k)
        for entry in self.unindexed:
            if entry.id not in left_out:
                scores = slide_cosines(self.catalogue, entry, query)
                found = Found(scores, np.full(entry.tiles, self.places[entry.id]), np.arange(entry.tiles))
                best = best.joined(found).best(k)
        return best

    def _score(self, query: np.ndarray, tiles: np.ndarray) -> Found:
        numbers = np.searchsorted(self._firsts, tiles, "right") - 1
        found = Found(np.empty(len(tiles), np.float32), self._owners[numbers], tiles - self._firsts[numbers])
        for start in range(0, len(tiles), GATHERED_ROWS):
            part = slice(start, start + GATHERED_ROWS)
            rows = gather(self.catalogue, self.entries, found.slides[part], found.rows[part])
            found.scores[part] = cosines(rows, query)
        return found

    def hits(self, found: Found) -> list[Hit]:
        hits = {}
        for place in np.unique(found.slides):
            entry = self.entries[place]
            file = self.catalogue.open(entry)
            coords, paths = (None, file.paths) if entry.patches else (file.coords, None)
            self.confirm(entry)
            for rank in np.flatnonzero(found.slides == place):
                row = int(found.rows[rank])
                x, y = (None, None) if coords is None else coords[row].tolist()
                path = paths[row] if paths else None
                hits[rank] = Hit(entry.id, x, y, float(found.scores[rank]), entry.patient, row, path)
        return [hits[rank] for rank in sorted(hits)]

    def confirm(self, entry: Entry) -> None:
        if not self.catalogue.still_holds(entry):
            raise SlidewiseError(f"{self.catalogue.path(entry)} changed while it was being read.")
