"""A store, open for queries."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.store.store import Store, as_store
from slidewise.probes.search.catalogue import Catalogue, Entry, stamp_of
from slidewise.probes.search.index import index_path, read_index
from slidewise.probes.search.queries import any_entry, check_k, covering_tile, unit_query, whole_slide
from slidewise.probes.search.rows import slide_cosines, slide_mean
from slidewise.probes.search.settings import Exclude, K
from slidewise.probes.search.sources import Sources
from slidewise.probes.search.view import Hit, View

ATTEMPTS = 4
SPECS_READ = 100  # at most so many files are asked where the encoder's weights are
T = TypeVar("T")


class Archive:
    """Threads may share one. Every query sees the store and its index as they are then.

    Slides that no index holds are searched exactly, and `exact` searches all of them so. `weights` says where
    the encoder's weights are now, if they have moved. Without `check_sources`, no slide's own file is looked at.
    """

    def __init__(
        self,
        store: Store | str | Path,
        encoder: str | None = None,
        *,
        weights: str | Path | None = None,
        exact: bool = False,
        check_sources: bool = True,
    ) -> None:
        self.store = as_store(store)
        self.encoder = self.store.choose_encoder(encoder)
        self._weights, self._exact, self._sources = weights, exact, Sources(check_sources)
        self._lock, self._network_lock = Lock(), Lock()
        self._view: View | None = None
        self._index_stamp = ""
        self._networks: dict[str, Any] = {}  # by the settings' hash
        self._means: dict[str, np.ndarray] = {}  # by digest, of slides that no index holds
        self._current()

    @property
    def unindexed(self) -> dict[str, int]:
        """The slides that every query reads in full, and their numbers of tiles."""
        return {entry.id: entry.tiles for entry in self._current().unindexed}

    @property
    def unreadable(self) -> dict[str, str]:
        """The slides that cannot be searched, and why. A changed source is known once a query has met it."""
        view = self._current()
        return view.catalogue.unreadable | self._sources.changed(view)

    def tile_at(self, slide: str, x: float, y: float) -> tuple[Hit, np.ndarray]:
        """The tile that covers level-0 pixel x, y, and its (D,) features."""
        return self._answer(lambda view: self._tile_at(view, slide, x, y))

    def at(self, slide: str, x: float, y: float, k: int = K, exclude: Exclude | None = None) -> list[Hit]:
        """The tiles most like the one that covers level-0 pixel x, y, which itself comes first unless left out."""

        def nearest(view: View) -> list[Hit]:
            own, vector = self._tile_at(view, slide, x, y)
            hits = self._nearest(view, vector, k, view.left_out(slide, exclude), exclude or "tile")
            return hits if exclude else [own, *(hit for hit in hits if (hit.slide, hit.row) != (slide, own.row))][:k]

        return self._answer(nearest)

    def like_vector(
        self, vector: np.ndarray, k: int = K, exclude: Exclude | None = None, slide: str | None = None
    ) -> list[Hit]:
        """`slide` is where the query comes from, which only `exclude` needs."""
        return self._answer(lambda view: self._nearest(view, vector, k, view.left_out(slide, exclude), None))

    def like_image(
        self, image: str | Path | np.ndarray, k: int = K, exclude: Exclude | None = None, slide: str | None = None
    ) -> list[Hit]:
        """`image` is a file, or (H, W, 3) uint8. All of it is resized to the encoder's input, as a tile is."""
        check_k(k)
        self._current().left_out(slide, exclude)  # before the seconds that loading an encoder takes
        return self.like_vector(self.embed(image), k, exclude, slide)

    def embed(self, image: str | Path | np.ndarray) -> np.ndarray:
        """(D,): an image's features, by the store's own encoder."""
        from slidewise.probes.search.images import embed_pixels, query_pixels, stored_encoder

        def encode(view: View) -> np.ndarray:
            settings = view.catalogue.open(entry := any_entry(view)).provenance["settings"]
            pixels = query_pixels(image, settings.get("icc", False))
            with self._network_lock:
                if entry.settings not in self._networks:
                    some = view.entries[:: len(view.entries) // SPECS_READ + 1]
                    specs = (view.catalogue.open(each).provenance.get("spec") for each in some)
                    self._networks = {entry.settings: stored_encoder(self.encoder, settings, specs, self._weights)}
                return embed_pixels(pixels, self._networks[entry.settings])

        return self._answer(encode)

    def similarity_map(self, slide: str, vector: np.ndarray) -> np.ndarray:
        """(N,) float32: each tile's cosine to `vector`, in the order of the slide's coords."""

        def scores(view: View) -> np.ndarray:
            self._sources.require(view, slide)
            return slide_cosines(view.catalogue, view.entry(slide), unit_query(view, vector))

        return self._answer(scores)

    def similar_slides(self, slide: str, k: int = K, exclude: Exclude | None = None) -> list[Hit]:
        """Other slides, by the cosine between the means of their tiles' unit vectors. x and y are None."""
        check_k(k)

        def ranked(view: View, changed: set[str]) -> list[Hit]:
            self._sources.require(view, slide)
            query = self._mean(view, whole_slide(view, slide))
            left_out = {slide, *changed, *view.left_out(slide, exclude)}
            others = [entry for entry in view.entries if not entry.patches and entry.id not in left_out]
            scores = np.clip([self._mean(view, entry) @ query for entry in others], -1, 1)
            best = [(others[place], float(scores[place])) for place in np.argsort(-scores, kind="stable")[:k]]
            for entry in (view.entry(slide), *(entry for entry, _ in best)):
                view.confirm(entry)
            return [Hit(entry.id, None, None, score, entry.patient) for entry, score in best]

        return self._answer(lambda view: self._sources.answer(view, lambda changed: ranked(view, changed)))

    def _tile_at(self, view: View, slide: str, x: float, y: float) -> tuple[Hit, np.ndarray]:
        source = self._sources.require(view, slide)
        tile, vector = covering_tile(view, slide, x, y)
        return replace(tile, source=source), vector

    def _nearest(self, view: View, vector: Any, k: int, left_out: set[str], case: str | None) -> list[Hit]:
        check_k(k)
        query, effort = unit_query(view, vector), view.effort(case, k)
        return self._sources.answer(view, lambda changed: view.hits(view.search(query, k, left_out | changed, effort)))

    def _mean(self, view: View, entry: Entry) -> np.ndarray:
        if view.index and entry.id in view.indexed:
            return view.index.means[view.indexed[entry.id]]
        if entry.digest not in self._means:
            self._means[entry.digest] = slide_mean(view.catalogue, entry)
        return self._means[entry.digest]

    def _answer(self, ask: Callable[[View], T]) -> T:
        """A query that fails is asked again if the store has changed under it."""
        view = self._current()
        for _ in range(ATTEMPTS - 1):
            try:
                return ask(view)
            except SlidewiseError:
                before, view = view, self._current(look=True)
                if view.entries == before.entries:
                    raise
        return ask(view)

    def _current(self, look: bool = False) -> View:
        with self._lock:
            view, path = self._view, index_path(self.store, self.encoder)
            stamp = "" if self._exact else stamp_of(path)
            if view and stamp == self._index_stamp and not look and view.catalogue.is_current():
                return view
            index = view.index if view and stamp == self._index_stamp else read_index(path) if stamp else None
            known = [*(index.manifest.entries if index else ()), *(view.entries if view else ())]
            self._view, self._index_stamp = View(Catalogue(self.store, self.encoder, known), index), stamp
            return self._view
