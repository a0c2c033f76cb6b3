"""Check each source and find its tissue, in a child process: a slide that crashes or hangs a decoder fails alone."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.identity import stored_settings
from slidewise.engine.core.progress import Observer
from slidewise.engine.core.settings import reading_threads
from slidewise.engine.inputs.copies import Originals
from slidewise.engine.inputs.fingerprint import fingerprint, mask_fingerprint
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.task import STORED_SETTINGS, Request
from slidewise.engine.store.records import Record
from slidewise.engine.training.data.tile_map import FORMAT_VERSION, TileMap, find_tiles, load_tile_map, save_tile_map
from slidewise.engine.workers.worker import Worker


@dataclass(frozen=True, eq=False)
class Member:
    """A slide, or a part of a patch folder, that is in a corpus."""

    source: Source
    fingerprint: str
    tissue: TileMap | None = None  # None for patches
    chosen: TileMap | None = None  # the part of `tissue` that is trained on

    def patch_path(self, number: int | np.ndarray) -> Path:
        return (self.source.path / self.source.patches[number]).absolute()

    def name(self, where: np.ndarray) -> str:
        """What messages call a patch, given its number, or a tile, given its cell."""
        if not self.tissue:
            return str(self.source.path / self.source.patches[where])
        x, y = self.tissue.lattice.grid(where[None]).coords[0]
        return f"{self.source.id} at {x}, {y}"


def cache_name(request: Request, member: Member) -> str:
    """The file that remembers a slide's tiles. The hashed text is fixed by the format of a run.

    It says "rule 1" whatever the tissue rule is today, because a run must resume on the tiles that it began with.
    """
    tiling = stored_settings(request.settings, STORED_SETTINGS) | {"lossy_version": 1}
    if tiling["precision"] == "float32":
        del tiling["precision"], tiling["lossy_version"]
    tiling["tissue"] = "masks" if request.own_masks else "rule 1"
    source = member.source
    asked = (FORMAT_VERSION, tiling, request.slide_mpp, source.mpp, member.fingerprint, mask_fingerprint(source.mask))
    return hashlib.sha256(repr(asked).encode()).hexdigest()[:32] + ".npz"


class TissueFinder:
    """Starts its process only for a slide that the cache lacks."""

    def __init__(self, request: Request, cache: Path | None) -> None:
        self.request = request
        self.cache = cache
        self._worker = Worker()

    def find(self, member: Member) -> Member:
        """The member with its tiles."""
        if member.source.patches:
            return member
        path = self.cache / cache_name(self.request, member) if self.cache else None
        tile_map = load_tile_map(path) if path else None
        if tile_map is None:
            request = self.request
            tile_map = self._worker.call(
                find_tiles, member.source, request.settings, request.slide_mpp, on_progress=lambda done, total: None
            )
            if path:
                save_tile_map(path, tile_map)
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
    wanted: dict[Source, tuple[str, ...]], request: Request, cache: Path | None, observer: Observer, checked: Checked
) -> None:
    """Find the tiles of each source, given with those of its patches that are wanted, and add it to `checked`."""

    def fail(source: Source, error: SlideError) -> None:
        checked.failed[source.id] = str(error)
        observer.settled(Record(source.id, str(source.path)).failed(str(error)))

    originals = Originals()
    finder = TissueFinder(request, cache)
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
        finder.close()


def checked_fingerprint(source: Source) -> str:
    """Raises SlideError for a source that cannot be read."""
    if source.problem:
        raise SlideError(source.problem)
    return fingerprint(source)
