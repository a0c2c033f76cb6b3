"""A store, open for queries."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import UNKNOWN_WEIGHTS
from slidewise.engine.store.rows import file_stamp
from slidewise.engine.store.store import Store, as_store
from slidewise.probes.cohort.label_tables import Tables
from slidewise.probes.cohort.patients import Patients
from slidewise.probes.cohort.settings import TableOptions
from slidewise.probes.search.catalogue import Catalogue, CatalogueEntry
from slidewise.probes.search.hits import Hit
from slidewise.probes.search.index import index_path, read_index
from slidewise.probes.search.queries import any_entry, check_k, covering_tile, unit_query, whole_slide
from slidewise.probes.search.searcher import Searcher
from slidewise.probes.search.settings import Exclude, K
from slidewise.probes.search.sources import SourceChecker
from slidewise.probes.search.vectors import slide_cosines, slide_mean

ATTEMPTS = 4  # at a query, while the store keeps changing under it
SPECS_READ = 100  # at most so many files are asked where the encoder's weights are
T = TypeVar("T")


class Archive:
    """Searches a store by example. Threads may share one, and every query sees the store as it is at that moment.

    Slides that the index lacks are searched by reading all their features, so an index is optional.

    Args:
        store: The store, or its folder.
        encoder: The encoder's folder in the store. It may be left out where there is only one.
        weights: Where the encoder's weights are now, if they have moved. Only a search by image needs them.
        exact: Read every feature, and use no index.
        check_sources: Check that the files of the query's and the hits' slides are still those that were embedded.
        labels: Tables that give slides their patients, as for the probes, where the store does not record them.
        table_options: Which columns of those tables are read: the fields of `TableOptions`, such as `patient_column`.

    Attributes:
        patient_notes: Sentences that say where the patients came from, and what in the tables matched no slide.
    """

    def __init__(
        self,
        store: Store | str | Path,
        encoder: str | None = None,
        *,
        weights: str | Path | None = None,
        exact: bool = False,
        check_sources: bool = True,
        labels: Tables | None = None,
        **table_options: Any,
    ) -> None:
        self.store = as_store(store)
        self.encoder = self.store.choose_encoder(encoder)
        self._weights = weights
        self._exact = exact
        self._sources = SourceChecker(check_sources)
        self._labels = labels
        self._table_options = TableOptions(**table_options)
        self._recorded_patients: dict[str, str | None] = {}
        self._patients: dict[str, str | None] = {}
        self.patient_notes: list[str] = []
        self._lock = Lock()
        self._searcher: Searcher | None = None
        self._index_stamp = ""
        self._network_lock = Lock()
        self._networks: dict[str, Any] = {}  # the loaded encoder, by the hash of the store's settings
        self._means: dict[str, np.ndarray] = {}  # by digest, of slides that no index holds
        self._current()

    @property
    def unindexed(self) -> dict[str, int]:
        """The slides that every query reads in full, and their numbers of tiles."""
        return {entry.id: entry.tiles for entry in self._current().unindexed}

    @property
    def unreadable(self) -> dict[str, str]:
        """The slides that cannot be searched, and why. A changed source is known once a query has met it."""
        searcher = self._current()
        return searcher.catalogue.unreadable | self._sources.changed(searcher)

    def tile_at(self, slide: str, x: float, y: float) -> tuple[Hit, np.ndarray]:
        """The tile that covers a point of a slide, and its (D,) features.

        Args:
            slide: The slide's id.
            x: The point's distance from the left edge, in level-0 pixels.
            y: Its distance from the top edge.
        """
        return self._answer(lambda searcher: self._tile_at(searcher, slide, x, y))

    def at(self, slide: str, x: float, y: float, k: int = K, exclude: Exclude | None = None) -> list[Hit]:
        """The tiles most like the one that covers a point of a slide. That tile comes first, unless it is left out.

        Args:
            slide: The slide's id.
            x: The point's distance from the left edge, in level-0 pixels.
            y: Its distance from the top edge.
            k: The number of hits.
            exclude: "slide" leaves out this slide, and "patient" every slide of its patient.
        """

        def nearest(searcher: Searcher) -> list[Hit]:
            own, vector = self._tile_at(searcher, slide, x, y)
            hits = self._nearest(searcher, vector, k, searcher.left_out(slide, exclude), exclude or "tile")
            if exclude:
                return hits
            others = [hit for hit in hits if (hit.slide, hit.row) != (slide, own.row)]
            return [own, *others][:k]

        return self._answer(nearest)

    def like_vector(
        self, vector: np.ndarray, k: int = K, exclude: Exclude | None = None, slide: str | None = None
    ) -> list[Hit]:
        """The tiles whose features are most like a vector, best first.

        Args:
            vector: (D,) features, of any length but zero.
            k: The number of hits.
            exclude: "slide" leaves out `slide`, and "patient" every slide of its patient.
            slide: The id of the slide that the query comes from. Only `exclude` needs it.
        """
        return self._answer(lambda searcher: self._nearest(searcher, vector, k, searcher.left_out(slide, exclude)))

    def like_image(
        self, image: str | Path | np.ndarray, k: int = K, exclude: Exclude | None = None, slide: str | None = None
    ) -> list[Hit]:
        """The tiles most like an image, best first.

        Args:
            image: A file, or (H, W, 3) uint8 pixels. All of it is resized to the encoder's input, as a tile is.
            k: The number of hits.
            exclude: "slide" leaves out `slide`, and "patient" every slide of its patient.
            slide: The id of the slide that the image comes from. Only `exclude` needs it.
        """
        # Refuse a bad query before the seconds that loading an encoder takes.
        check_k(k)
        self._current().left_out(slide, exclude)
        return self.like_vector(self.embed(image), k, exclude, slide)

    def embed(self, image: str | Path | np.ndarray) -> np.ndarray:
        """An image's (D,) features, by the store's own encoder.

        Args:
            image: A file, or (H, W, 3) uint8 pixels.
        """
        from slidewise.probes.search.images import embed_pixels, query_pixels, stored_encoder

        def encode(searcher: Searcher) -> np.ndarray:
            entry = any_entry(searcher)
            settings = searcher.catalogue.open(entry).provenance["settings"]
            if settings.get("weights_hash") == UNKNOWN_WEIGHTS:
                raise SlidewiseError(
                    f"The features of {self.encoder} were imported from another tool, so Slidewise has no encoder for "
                    "an image. Search by a place on a stored slide instead, with --slide ID --at X Y."
                )
            pixels = query_pixels(image, settings.get("icc", False))
            with self._network_lock:
                if entry.settings not in self._networks:
                    step = len(searcher.entries) // SPECS_READ + 1
                    specs = (searcher.catalogue.open(each).provenance.get("spec") for each in searcher.entries[::step])
                    self._networks = {entry.settings: stored_encoder(self.encoder, settings, specs, self._weights)}
                return embed_pixels(pixels, self._networks[entry.settings])

        return self._answer(encode)

    def similarity_map(self, slide: str, vector: np.ndarray) -> np.ndarray:
        """The cosine of each of a slide's tiles to a vector: (N,) float32, in the order of the slide's coords.

        Args:
            slide: The slide's id.
            vector: (D,) features, such as those that `tile_at` or `embed` return.
        """

        def scores(searcher: Searcher) -> np.ndarray:
            self._sources.require(searcher, slide)
            return slide_cosines(searcher.catalogue, searcher.entry(slide), unit_query(searcher, vector))

        return self._answer(scores)

    def similar_slides(self, slide: str, k: int = K, exclude: Exclude | None = None) -> list[Hit]:
        """The slides most like one slide, by the cosine between the means of their tiles' unit vectors.

        Args:
            slide: The slide's id. It is never among the hits, whose `x` and `y` are None.
            k: The number of hits.
            exclude: "patient" leaves out every slide of its patient.
        """
        check_k(k)

        def nearest(searcher: Searcher) -> list[Hit]:
            def find(changed: set[str]) -> list[Hit]:
                return self._rank_slides(searcher, slide, k, changed | searcher.left_out(slide, exclude))

            return self._sources.checked_hits(searcher, find)

        return self._answer(nearest)

    def _rank_slides(self, searcher: Searcher, slide: str, k: int, left_out: set[str]) -> list[Hit]:
        self._sources.require(searcher, slide)
        own = whole_slide(searcher, slide)
        query = self._mean(searcher, own)
        left_out = left_out | {slide}
        others = [entry for entry in searcher.entries if not entry.patches and entry.id not in left_out]
        scores = np.clip([self._mean(searcher, entry) @ query for entry in others], -1, 1)
        searcher.catalogue.check_unchanged(own)
        hits = []
        for position in np.argsort(-scores, kind="stable")[:k]:
            entry = others[position]
            searcher.catalogue.check_unchanged(entry)
            hits.append(Hit(entry.id, None, None, float(scores[position]), searcher.patients[entry.id]))
        return hits

    def _tile_at(self, searcher: Searcher, slide: str, x: float, y: float) -> tuple[Hit, np.ndarray]:
        source = self._sources.require(searcher, slide)
        tile, vector = covering_tile(searcher, slide, x, y)
        return replace(tile, source=source), vector

    def _nearest(
        self, searcher: Searcher, vector: Any, k: int, left_out: set[str], leaves_out: str | None = None
    ) -> list[Hit]:
        check_k(k)
        query = unit_query(searcher, vector)
        effort = searcher.effort(leaves_out, k)

        def find(changed: set[str]) -> list[Hit]:
            return searcher.hits(searcher.search(query, k, left_out | changed, effort))

        return self._sources.checked_hits(searcher, find)

    def _mean(self, searcher: Searcher, entry: CatalogueEntry) -> np.ndarray:
        if searcher.index and entry.id in searcher.indexed:
            return searcher.index.means[searcher.indexed[entry.id]]
        if entry.digest not in self._means:
            self._means[entry.digest] = slide_mean(searcher.catalogue, entry)
        return self._means[entry.digest]

    def _answer(self, query: Callable[[Searcher], T]) -> T:
        """Run a query. If it fails and the store has changed under it, run it again."""
        searcher = self._current()
        for _ in range(ATTEMPTS - 1):
            try:
                return query(searcher)
            except SlidewiseError:
                entries_before = searcher.entries
                searcher = self._current(list_again=True)
                if searcher.entries == entries_before:
                    raise
        return query(searcher)

    def _current(self, list_again: bool = False) -> Searcher:
        """The store and its index as they are now. What has not changed is not read again."""
        with self._lock:
            earlier = self._searcher
            path = index_path(self.store, self.encoder)
            stamp = "" if self._exact else file_stamp(path)
            if earlier and stamp == self._index_stamp:
                if not list_again and earlier.catalogue.is_current():
                    return earlier
                index = earlier.index
            else:
                index = read_index(path) if stamp else None
            known = list(index.manifest.entries) if index else []
            if earlier:
                known += earlier.entries
            catalogue = Catalogue(self.store, self.encoder, known)
            self._searcher = Searcher(catalogue, index, self._patients_of(catalogue))
            self._index_stamp = stamp
            return self._searcher

    def _patients_of(self, catalogue: Catalogue) -> dict[str, str | None]:
        """Each slide's patient, under one name. The tables are read again only if the slides have changed."""
        recorded = {entry.id: entry.patient for entry in catalogue.entries.values()}
        if recorded and recorded != self._recorded_patients:
            patients = Patients(recorded, self._labels, self._table_options)
            self._patients = {slide: patients.of(slide) for slide in recorded}
            self._recorded_patients = recorded
            self.patient_notes = [*patients.sources, *patients.notes]
        return self._patients
