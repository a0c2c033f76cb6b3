"""Ask the archive for a tile's nearest tiles and a slide's nearest slides."""

from typing import Any

from slidewise.engine.core.cache import Cache
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import as_utf8
from slidewise.probes.search.archive import Archive
from slidewise.probes.search.hits import Hit, patient_doubts
from slidewise.probes.search.settings import Exclude
from slidewise.viewer.catalog import Catalog, Entry

TILES = 24
SLIDES = 5
QUICK_VALUES = 10**8  # of features outside the index: so many are read in a moment
MAX_VALUES = 10**9  # and beyond this a click would keep the disk busy for minutes


class Neighbours:
    """Searches the slides of `catalog`. The index is read at the first click, so the first view need not wait."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._archive = Cache[Archive](1)

    def of(self, entry: Entry, x: int, y: int, exclude: Exclude | None) -> dict[str, Any]:
        """The tiles like the one at x, y, and the slides like its slide. A search that cannot be made gets a note."""
        entry.row_at(x, y)
        slide = entry.record.id
        notes: list[str] = []
        try:
            archive = self._archive.get(None, self._open_archive)
            notes = index_notes(archive, entry.features.features.shape[1])
            hits = archive.at(slide, x, y, TILES + 1, exclude)
            tiles = [hit for hit in hits if (hit.slide, hit.x, hit.y) != (slide, x, y)][:TILES]
            slides = archive.similar_slides(slide, SLIDES, exclude)
            notes += patient_doubts(tiles + slides, exclude)
            unreadable = archive.unreadable
            if unreadable:
                notes.append(f"{len(unreadable):,} slide(s) could not be searched: {next(iter(unreadable.values()))}")
        except SlidewiseError as error:
            return {"tiles": [], "slides": [], "notes": [*notes, str(error)]}
        return {
            "tiles": list(map(self._describe, tiles)),
            "slides": list(map(self._describe, slides)),
            "notes": notes,
        }

    def _open_archive(self) -> Archive:
        catalog = self._catalog
        return Archive(catalog.store, catalog.encoder, labels=catalog.tables, **catalog.options.table_options())

    def _describe(self, hit: Hit) -> dict[str, Any]:
        name = as_utf8(hit.slide)
        location = {"slide": name, "version": self._catalog.entry(name).version, "x": hit.x, "y": hit.y}
        return location | {"score": hit.score, "patient": hit.patient, "path": hit.path}


def index_notes(archive: Archive, width: int) -> list[str]:
    """What the user should know of slides that no index holds. Too many of them are an error."""
    notes = []
    unindexed = archive.unindexed
    if unindexed:
        tiles = sum(unindexed.values())
        lacking = f"No index holds {len(unindexed):,} slide(s), with {tiles:,} tiles"
        if tiles * width > MAX_VALUES:
            raise SlidewiseError(f"{lacking}: too many to read at each click. Run `slidewise index`, and click again.")
        slow = " `slidewise index` makes this quick." if tiles * width > QUICK_VALUES else ""
        notes.append(f"{lacking}, so they were searched in full.{slow}")
    return notes
