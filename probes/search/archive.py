"""A store, open for queries."""

from collections.abc import Callable
from numbers import Integral
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar

import numpy as np

from slidewise.engine.errors import SlidewiseError
from slidewise.engine.store.store import Store
from slidewise.probes.search.catalogue import Catalogue, Entry, stamp_of
from slidewise.probes.search.index import index_path, read_index
from slidewise.probes.search.rows import read_runs, slide_cosines, slide_mean, unit
from slidewise.probes.search.settings import MAX_K, Exclude, K
from slidewise.probes.search.view import Hit, View

ATTEMPTS = 4
T = TypeVar("T")


class Archive:
    """Threads may share one. Every query sees the store and its index as they are then.

    Slides that no index holds are searched exactly, and `exact` searches all of them so. `weights` is what followed
    the @ in `embed`'s encoder, which only a query by image needs.
    """

    def __init__(
        self,
        store: Store | str | Path,
        encoder: str | None = None,
        *,
        weights: str | Path | None = None,
        exact: bool = False,
    ) -> None:
        self.store = store if isinstance(store, Store) else Store(store)
        self.encoder = self.store.choose_encoder(encoder)
        self._weights, self._exact = weights, exact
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
        """The slides that cannot be searched, and why."""
        return dict(self._current().catalogue.unreadable)

    def tile_at(self, slide: str, x: float, y: float) -> tuple[Hit, np.ndarray]:
        """The tile that covers level-0 pixel x, y, and its (D,) features."""
        return self._answer(lambda view: _tile_at(view, slide, x, y))

    def at(self, slide: str, x: float, y: float, k: int = K, exclude: Exclude | None = None) -> list[Hit]:
        """The tiles most like the one that covers level-0 pixel x, y, which itself comes first unless left out."""

        def nearest(view: View) -> list[Hit]:
            own, vector = _tile_at(view, slide, x, y)
            hits = _nearest(view, vector, k, slide, exclude, exclude or "tile")
            return hits if exclude else [own, *(hit for hit in hits if (hit.slide, hit.row) != (slide, own.row))][:k]

        return self._answer(nearest)

    def like_vector(
        self, vector: np.ndarray, k: int = K, exclude: Exclude | None = None, slide: str | None = None
    ) -> list[Hit]:
        """`slide` is where the query comes from, which only `exclude` needs."""
        return self._answer(lambda view: _nearest(view, vector, k, slide, exclude, None))

    def like_image(
        self, image: str | Path | np.ndarray, k: int = K, exclude: Exclude | None = None, slide: str | None = None
    ) -> list[Hit]:
        """`image` is a file, or (H, W, 3) uint8. All of it is resized to the encoder's input, as a tile is."""
        _check_k(k)
        self._current().left_out(slide, exclude)  # before the seconds that loading an encoder takes
        return self.like_vector(self.embed(image), k, exclude, slide)

    def embed(self, image: str | Path | np.ndarray) -> np.ndarray:
        """(D,): an image's features, by the store's own encoder."""
        from slidewise.probes.search.images import embed_pixels, query_pixels, stored_encoder

        entry, settings = self._answer(lambda view: (e := _any(view), view.catalogue.open(e).provenance["settings"]))
        pixels = query_pixels(image, settings.get("icc", False))
        with self._network_lock:
            if entry.settings not in self._networks:
                self._networks = {entry.settings: stored_encoder(self.encoder, settings, self._weights)}
            return embed_pixels(pixels, self._networks[entry.settings])

    def similarity_map(self, slide: str, vector: np.ndarray) -> np.ndarray:
        """(N,) float32: each tile's cosine to `vector`, in the order of the slide's coords."""
        return self._answer(lambda view: slide_cosines(view.catalogue, view.entry(slide), _query(view, vector)))

    def similar_slides(self, slide: str, k: int = K, exclude: Exclude | None = None) -> list[Hit]:
        """Other slides, by the cosine between the means of their tiles' unit vectors. x and y are None."""
        _check_k(k)

        def ranked(view: View) -> list[Hit]:
            query, left_out = self._mean(view, _whole_slide(view, slide)), {slide, *view.left_out(slide, exclude)}
            others = [entry for entry in view.entries if not entry.patches and entry.id not in left_out]
            scores = np.clip([self._mean(view, entry) @ query for entry in others], -1, 1)
            best = [(others[place], float(scores[place])) for place in np.argsort(-scores, kind="stable")[:k]]
            for entry in (view.entry(slide), *(entry for entry, _ in best)):
                view.confirm(entry)
            return [Hit(entry.id, None, None, score, entry.patient) for entry, score in best]

        return self._answer(ranked)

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


def _nearest(
    view: View, vector: Any, k: int, slide: str | None, exclude: Exclude | None, case: str | None
) -> list[Hit]:
    _check_k(k)
    return view.hits(view.search(_query(view, vector), k, view.left_out(slide, exclude), view.effort(case, k)))


def _tile_at(view: View, slide: str, x: float, y: float) -> tuple[Hit, np.ndarray]:
    """Where tiles overlap, the one whose corner it is, or else the one with the nearest centre."""
    entry = _whole_slide(view, slide)
    file = view.catalogue.open(entry)
    attrs, coords = file.attrs, np.asarray(file.coords)
    size = np.array([attrs["patch_size_level0"], attrs.get("patch_height_level0", attrs["patch_size_level0"])])
    if not (abs(x) < 2**40 and abs(y) < 2**40):
        raise SlidewiseError(f"{x}, {y} is no place on a slide.")
    within = np.array([x, y]) - coords
    distances = np.where(within.any(1), np.abs(within + 0.5 - size / 2).max(1), -1)
    row = int(distances.argmin())
    left, top = coords[row].tolist()
    if not ((within[row] >= -1) & (within[row] <= size)).all():  # corners and sizes are rounded to whole pixels
        raise SlidewiseError(
            f"No tile of {slide} covers {x:.0f}, {y:.0f} (level-0 pixels). The nearest is at {left}, {top}."
        )
    vector = read_runs(view.catalogue, entry, [row], 1)[0]
    view.confirm(entry)
    return Hit(slide, left, top, 1.0, entry.patient, row), vector


def _whole_slide(view: View, slide: str) -> Entry:
    if (entry := view.entry(slide)).patches:
        raise SlidewiseError(f"{slide} holds patches, not a slide: search by a patch's image.")
    return entry


def _any(view: View) -> Entry:
    if not view.entries:
        raise SlidewiseError(f"{view.catalogue.folder} has no slide that is up to date.")
    return view.entries[0]


def _query(view: View, vector: Any) -> np.ndarray:
    vector, width = np.asarray(vector, np.float64), _any(view).width
    if vector.shape != (width,):
        raise SlidewiseError(f"The features of {view.catalogue.encoder} have shape ({width},), not {vector.shape}.")
    if not vector.any():
        raise SlidewiseError("The query's features are all zero, so nothing is like it.")
    return unit(vector, "the query").astype(np.float32)


def _check_k(k: int) -> None:
    if not isinstance(k, Integral) or not 1 <= k <= MAX_K:
        raise SlidewiseError(f"k must be a whole number from 1 to {MAX_K:,}, not {k}.")
