"""The search itself: shortlist tiles with the index, score them exactly, and add the slides that it lacks."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.validation import check_choice
from slidewise.engine.inputs.patients import patient_of
from slidewise.engine.store.rows import gather_rows
from slidewise.probes.search.catalogue import Catalogue, CatalogueEntry
from slidewise.probes.search.hits import Hit
from slidewise.probes.search.index import Effort, Index, IndexManifest
from slidewise.probes.search.settings import Exclude, K
from slidewise.probes.search.shortlist import shortlist, without
from slidewise.probes.search.vectors import cosines, slide_cosines

LEAST_EFFORT = Effort(scanned=4096, shortlist=128)
GATHERED_ROWS = 256  # of a shortlist, at a time


class ScoredTiles(NamedTuple):
    """Tiles with their cosines to a query, (n,) each. `slides` are positions in `Searcher.entries`."""

    scores: np.ndarray
    slides: np.ndarray
    rows: np.ndarray

    def best(self, k: int) -> "ScoredTiles":
        """The `k` highest, best first. Equal scores come in order of slide and row."""
        tiles = self
        if len(self.scores) > k:
            kth_score = np.partition(self.scores, -k)[-k]
            tiles = self._take(np.flatnonzero(self.scores >= kth_score))
        order = np.lexsort((tiles.rows, tiles.slides, -tiles.scores))
        return tiles._take(order[:k])

    def joined(self, other: "ScoredTiles") -> "ScoredTiles":
        """These tiles, followed by those of `other`."""
        return ScoredTiles(
            np.concatenate([self.scores, other.scores]),
            np.concatenate([self.slides, other.slides]),
            np.concatenate([self.rows, other.rows]),
        )

    def _take(self, positions: np.ndarray) -> "ScoredTiles":
        return ScoredTiles(self.scores[positions], self.slides[positions], self.rows[positions])


NO_TILES = ScoredTiles(np.empty(0, np.float32), np.empty(0, int), np.empty(0, int))


class Searcher:
    """A store and its index, if it has one, at one moment. It never changes, so any number of threads may use it.

    `patients` gives each slide's patient by its id. Without it, they are those of the records and the barcodes.
    """

    def __init__(
        self, catalogue: Catalogue, index: Index | None, patients: Mapping[str, str | None] | None = None
    ) -> None:
        self.catalogue = catalogue
        self.index = index
        self.entries = list(catalogue.entries.values())
        self.patients = patients or {entry.id: patient_of(entry.id, entry.patient) for entry in self.entries}
        self.positions = {entry.id: position for position, entry in enumerate(self.entries)}
        manifest = index.manifest if index else IndexManifest()

        self.indexed: dict[str, int] = {}  # the slides that the index has as they are now, and where in its manifest
        stale_runs = []
        for number, indexed in enumerate(manifest.entries):
            current = catalogue.entries.get(indexed.id)
            if current and current.digest == indexed.digest:
                self.indexed[indexed.id] = number
            else:
                stale_runs.append((manifest.firsts[number], indexed.tiles))
        self.unindexed = [entry for entry in self.entries if entry.id not in self.indexed]
        every_id = np.full(manifest.next_first // 8 + 1, 255, np.uint8)
        self.allowed = without(every_id, stale_runs)  # a bitmap of the tile ids that may be returned

        self._firsts = np.array(manifest.firsts, int)
        self._positions_of_indexed = np.array([self.positions.get(entry.id, -1) for entry in manifest.entries], int)
        self._efforts = manifest.efforts

    def entry(self, slide: str) -> CatalogueEntry:
        """The entry of the slide with this id, or an error that says why it cannot be searched."""
        if slide in self.catalogue.entries:
            return self.catalogue.entries[slide]
        if slide in self.catalogue.unreadable:
            raise SlidewiseError(self.catalogue.unreadable[slide])
        self.catalogue.store.slide(slide, self.catalogue.encoder)  # this raises if it is missing or out of date
        raise SlidewiseError(f"{slide} has no tiles.")

    def left_out(self, slide: str | None, exclude: Exclude | None) -> set[str]:
        """The ids of the slides that `exclude` leaves out of a query from `slide`."""
        if exclude is None:
            return set()
        check_choice("exclude", exclude, Exclude)
        if slide is None:
            raise SlidewiseError(f"To leave out the query's {exclude}, name the slide that it comes from.")
        patient = self.patients[self.entry(slide).id]
        if exclude == "slide":
            return {slide}
        if patient is None:
            raise SlidewiseError(
                f"The store does not know the patient of {slide}. Give --labels, a table of slides and patients, "
                "or run `embed` again on a manifest with a patient_id column (nothing is embedded twice)."
            )
        return {other for other, its_patient in self.patients.items() if its_patient == patient}

    def effort(self, leaves_out: str | None, k: int) -> Effort:
        """How widely to search for `k` hits, for a query that leaves out its "tile", "slide" or "patient".

        A kind of query that was not measured, such as an image, gets the most that any kind needed.
        """
        measured = [self._efforts[leaves_out]] if leaves_out in self._efforts else self._efforts.values()
        scanned, listed = np.max([LEAST_EFFORT, *measured], axis=0)
        widening = max(1, k / K)
        return Effort(int(scanned * widening**0.5), int(listed * widening))

    def search(self, query: np.ndarray, k: int, left_out: Collection[str], effort: Effort) -> ScoredTiles:
        """The `k` tiles nearest to `query`, a (D,) float32 unit vector, outside the slides that are `left_out`."""
        best = NO_TILES
        if self.index and self.indexed:
            numbers = [self.indexed[slide] for slide in left_out if slide in self.indexed]
            runs = [(self._firsts[number], self.index.manifest.entries[number].tiles) for number in numbers]
            tile_ids = shortlist(self.index, query, without(self.allowed, runs), effort)
            best = self._score(query, tile_ids).best(k)
        for entry in self.unindexed:
            if entry.id not in left_out:
                scores = slide_cosines(self.catalogue, entry, query)
                tiles = ScoredTiles(scores, np.full(entry.tiles, self.positions[entry.id]), np.arange(entry.tiles))
                best = best.joined(tiles).best(k)
        return best

    def hits(self, tiles: ScoredTiles) -> list[Hit]:
        """Look up where each of these tiles lies. Each slide's file is opened once."""
        by_rank = {}
        for position in np.unique(tiles.slides):
            entry = self.entries[position]
            file = self.catalogue.open(entry)
            coords = None if entry.patches else file.coords
            paths = file.paths if entry.patches else None
            self.catalogue.check_unchanged(entry)
            for rank in np.flatnonzero(tiles.slides == position):
                row = int(tiles.rows[rank])
                x, y = (None, None) if coords is None else coords[row].tolist()
                path = paths[row] if paths else None
                by_rank[rank] = Hit(entry.id, x, y, float(tiles.scores[rank]), self.patients[entry.id], row, path)
        return [by_rank[rank] for rank in sorted(by_rank)]

    def _score(self, query: np.ndarray, tile_ids: np.ndarray) -> ScoredTiles:
        """Read these tiles from the store, for their exact cosines."""
        numbers = np.searchsorted(self._firsts, tile_ids, "right") - 1
        slides = self._positions_of_indexed[numbers]
        rows = tile_ids - self._firsts[numbers]
        scores = np.empty(len(tile_ids), np.float32)
        for start in range(0, len(tile_ids), GATHERED_ROWS):
            part = slice(start, start + GATHERED_ROWS)
            scores[part] = cosines(gather_rows(self.catalogue.all_rows, slides[part], rows[part]), query)
        return ScoredTiles(scores, slides, rows)
