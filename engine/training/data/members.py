"""Check each source and find its tissue, in a child process: a slide that crashes or hangs a decoder fails alone."""

import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.identity import stored_settings
from slidewise.engine.core.progress import Observer
from slidewise.engine.core.settings import LOSSY, reading_threads
from slidewise.engine.inputs.copies import Originals
from slidewise.engine.inputs.fingerprint import fingerprint, mask_fingerprint
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.task import STORED_SETTINGS, Request
from slidewise.engine.store.records import Record
from slidewise.engine.training.data.stored_tiles import StoredTiles, stored_tile_map
from slidewise.engine.training.data.tile_map import FORMAT_VERSION, TileMap, find_tile_map, load_tile_map, save_tile_map
from slidewise.engine.workers.worker import Worker


@dataclass(frozen=True, eq=False)
class Member:
    """A slide, or a part of a patch folder, that is in a corpus."""

    source: Source
    fingerprint: str
    tissue: TileMap | None = None  # None for patches
    chosen: TileMap | None = None  # the part of `tissue` that is trained on
    is_stored: bool = False  # whether `tissue` is what a store holds

    def patch_path(self, number: int | np.ndarray) -> Path:
        return (self.source.path / self.source.patches[number]).absolute()

    def name(self, where: np.ndarray) -> str:
        """What messages call a patch, given its number, or a tile, given its cell."""
        if not self.tissue:
            return str(self.source.path / self.source.patches[where])
        x, y = self.tissue.lattice.grid(where[None]).coords[0]
        return f"{self.source.id} at {x}, {y}"


def cache_name(request: Request, member: Member, store: Path | None = None) -> str:
    """The file that remembers a slide's tiles. The hashed text is fixed by the format of a run.

    It says "rule 1" whatever the tissue rule is today, because a run must resume on the tiles that it began with.
    """
    tiling = stored_settings(request.settings, STORED_SETTINGS) | {"lossy_version": 1}
    if tiling["precision"] not in LOSSY:
        del tiling["precision"], tiling["lossy_version"]
    tiling["tissue"] = "masks" if request.own_masks else "rule 1"
    if store:
        tiling["tissue"] = f"as in {store}"
    source = member.source
    asked = (FORMAT_VERSION, tiling, request.slide_mpp, source.mpp, member.fingerprint, mask_fingerprint(source.mask))
    return hashlib.sha256(repr(asked).encode()).hexdigest()[:32] + ".npz"


class TissueFinder:
    """Starts its process only for a slide that the cache lacks."""

    def __init__(self, request: Request, cache: Path | None, stored: StoredTiles | None) -> None:
        self.request = request
        self.cache = cache
        self.stored = stored
        self._worker = Worker()

    def find(self, member: Member) -> Member:
        """The member with its tiles."""
        if member.source.patches:
            return member
        return self._search(member) if self.stored is None else self._reuse(member, self.stored)

    def _search(self, member: Member) -> Member:
        def search() -> TileMap:
            arguments = (member.source, self.request.settings, self.request.slide_mpp)
            return self._worker.call(find_tile_map, *arguments, on_progress=lambda done, total: None)

        return self._with_tiles(member, cache_name(self.request, member), search)

    def _reuse(self, member: Member, stored: StoredTiles) -> Member:
        """A slide that the store lacks is searched, where that gives the tiles that `embed` would add to it."""
        source = member.source
        file = stored.file_of(source, member.fingerprint, mask_fingerprint(source.mask))
        record = stored.record_of(source, member.fingerprint)
        if record and record.fingerprint == member.fingerprint:
            member = replace(member, source=replace(source, patient=source.patient or record.patient))
        if file is None and not (stored.is_by_rule or source.mask):
            raise SlideError(f"{stored.store.root} has no tiles of it, and its others were chosen by masks or regions")
        if file is None:
            return self._search(member)
        name = cache_name(self.request, member, stored.store.root / stored.encoders[0])
        read = partial(self._worker.call, stored_tile_map, source, file, stored.settings)
        return self._with_tiles(replace(member, is_stored=True), name, read)

    def _with_tiles(self, member: Member, name: str, find: Callable[[], TileMap]) -> Member:
        """With those in the cache's file of this name, or else those that `find` gives."""
        tile_map = load_tile_map(self.cache / name) if self.cache else None
        if tile_map is None:
            tile_map = find()
            if self.cache:
                save_tile_map(self.cache / name, tile_map)
        return replace(member, tissue=tile_map, chosen=tile_map)

    def close(self) -> None:
        self._worker.close()


@dataclass
class Checked:
    """What became of some sources."""

    members: list[Member] = field(default_factory=list)  # those that have tiles
    failed: dict[str, str] = field(default_factory=dict)  # by id, with the reason
    empty: list[str] = field(default_factory=list)  # the ids of those without tissue


def check_sources(
    wanted: dict[Source, tuple[str, ...]], finder: TissueFinder, observer: Observer, checked: Checked
) -> None:
    """Find the tiles of each source, given with those of its patches that are wanted, and add it to `checked`."""

    def fail(source: Source, error: SlideError) -> None:
        checked.failed[source.id] = str(error)
        observer.settled(Record(source.id, str(source.path)).failed(str(error)))

    originals = Originals()
    pool = ThreadPoolExecutor(reading_threads())
    try:
        fingerprints = {source: pool.submit(checked_fingerprint, source) for source in wanted}
        searches = {}
        for source, future in fingerprints.items():
            try:
                original = originals.claim(source, future.result())
                if original:
                    raise SlideError(f"it is a duplicate of {original.id}, and is not trained on twice")
                member = Member(replace(source, patches=wanted[source]), future.result())
                searches[source] = pool.submit(finder.find, member)
            except SlideError as error:
                fail(source, error)
        tiles = 0
        for done, (source, search) in enumerate(searches.items(), start=1):
            try:
                member = search.result()
            except SlideError as error:
                fail(source, error)
            else:
                count = int(member.tissue.blocks()[1].sum()) if member.tissue else len(member.source.patches)
                if count:
                    checked.members.append(member)
                else:
                    checked.empty.append(source.id)
                tiles += count
            observer.progress(tiles, done, len(searches), done / len(searches))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def checked_fingerprint(source: Source) -> str:
    """Raises SlideError for a source that cannot be read."""
    if source.problem:
        raise SlideError(source.problem)
    return fingerprint(source)
