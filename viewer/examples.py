"""Match the clicked labels with the tiles that the store has now, and read their features."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import as_utf8
from slidewise.viewer.catalog import Catalog, Entry
from slidewise.viewer.journal import Tile


@dataclass(frozen=True)
class SlideExamples:
    """What the store has of one slide's labelled tiles."""

    features: dict[Tile, np.ndarray] = field(default_factory=dict)  # (D,) for each tile that is still there
    outdated: frozenset[Tile] = frozenset()  # tiles of another image or another size than the slide's now


def tile_of(entry: Entry, x: int, y: int) -> Tile:
    """The tile of the slide with this top-left corner, as the journal names it."""
    return Tile(as_utf8(entry.record.id), x, y, entry.features.provenance["fingerprint"], entry.tile_level0[0])


class Examples:
    """The labelled tiles' features. A slide is read again only when its file or its labelled tiles have changed."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._slides: dict[tuple[str, frozenset[Tile]], SlideExamples] = {}  # by the files' stamp and the tiles
        self.features: dict[Tile, np.ndarray] = {}
        self.outdated: set[Tile] = set()
        self.stamps: tuple[str, ...] = ()  # differs once a labelled slide has been embedded again

    def update(self, labels: Mapping[Tile, str]) -> None:
        """Make the attributes describe these labels."""
        by_slide = defaultdict(list)
        for tile in labels:
            by_slide[tile.slide].append(tile)
        slides = {}
        for name, tiles in by_slide.items():
            key = (self._catalog.files_stamp(name), frozenset(tiles))
            slides[key] = self._slides.get(key) or self._read(name, tiles)
        self._slides = slides
        self.features = {tile: row for slide in slides.values() for tile, row in slide.features.items()}
        self.outdated = {tile for slide in slides.values() for tile in slide.outdated}
        self.stamps = tuple(stamp for stamp, _ in slides)

    def _read(self, name: str, tiles: Iterable[Tile]) -> SlideExamples:
        try:
            entry = self._catalog.entry(name)
            outdated = frozenset(tile for tile in tiles if tile != tile_of(entry, tile.x, tile.y))
            current = [tile for tile in tiles if tile not in outdated]
            rows = entry.rows_at([(tile.x, tile.y) for tile in current])
            found = [tile for tile, row in zip(current, rows, strict=True) if row >= 0]
            return SlideExamples(dict(zip(found, entry.features.rows[rows[rows >= 0]], strict=True)), outdated)
        except SlidewiseError:  # the slide has left the store, and its labels wait for its return
            return SlideExamples()
