"""Check each source and find its tissue, in a child process: a slide that crashes or hangs a decoder fails alone."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.identity import stored_settings
from slidewise.engine.core.progress import Observer
from slidewise.engine.core.settings import usable_cores
from slidewise.engine.inputs.copies import Originals
from slidewise.engine.inputs.fingerprint import fingerprint, mask_fingerprint
from slidewise.engine.inputs.source import Source
from slidewise.engine.inspection import MAX_THREADS
from slidewise.engine.pipeline.task import STORED_SETTINGS, Request
from slidewise.engine.store.records import Record
from slidewise.engine.training.data.places import FORMAT_VERSION, Places, find_places, load_places, save_places
from slidewise.engine.workers.worker import Worker


@dataclass(frozen=True, eq=False)
class Member:
    source: Source
    fingerprint: str
    tissue: Places | None = None  # None for patches
    chosen: Places | None = None  # the part of `tissue` that is trained on

    def name(self, where: np.ndarray) -> str:
        """Of a patch by its number, or of a tile by its cell."""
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


class Surveyor:
    """Starts its process only for a slide that the cache lacks."""

    def __init__(self, request: Request, cache: Path | None) -> None:
        self.request, self.cache = request, cache
        self._worker = Worker()

    def survey(self, member: Member) -> Member:
        if member.source.patches:
            return member
        path = self.cache and self.cache / cache_name(self.request, member)
        if not (places := path and load_places(path)):
            arguments = (member.source, self.request.settings, self.request.slide_mpp)
            places = self._worker.call(find_places, *arguments, on_progress=lambda done, total: None)
            if path:
                save_places(path, places)
        return replace(member, tissue=places, chosen=places)

    def close(self) -> None:
        self._worker.close()


def admit(
    wanted: dict[Source, tuple[str, ...]], request: Request, cache: Path | None, observer: Observer
) -> tuple[list[Member], dict[str, str], list[str]]:
    """Those that have tiles, why each of those that failed did, and the ids of those without tissue."""
    members, failed, empty, originals, tiles = [], {}, [], Originals(), 0

    def fail(source: Source, error: SlideError) -> None:
        failed[source.id] = str(error)
        observer.settled(Record(source.id, str(source.path)).failed(str(error)))

    surveyor, pool = Surveyor(request, cache), ThreadPoolExecutor(min(usable_cores(), MAX_THREADS))
    try:
        surveys = []
        for source, marking in [(source, pool.submit(checked_fingerprint, source)) for source in wanted]:
            try:
                if original := originals.claim(source, marking.result()):
                    raise SlideError(f"it is a duplicate of {original.id}, and is not trained on twice")
                member = Member(replace(source, patches=wanted[source]), marking.result())
                surveys.append((source, pool.submit(surveyor.survey, member)))
            except SlideError as error:
                fail(source, error)
        for done, (source, survey) in enumerate(surveys, start=1):
            try:
                member = survey.result()
            except SlideError as error:
                fail(source, error)
            else:
                if count := int(member.tissue.blocks()[1].sum()) if member.tissue else len(member.source.patches):
                    members.append(member)
                else:
                    empty.append(source.id)
                tiles += count
            observer.progress(tiles, done, len(surveys), done / len(surveys))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        surveyor.close()
    return members, failed, empty


def checked_fingerprint(source: Source) -> str:
    if source.problem:
        raise SlideError(source.problem)
    return fingerprint(source)
