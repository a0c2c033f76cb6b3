"""Keep a slide out of the answers once its file holds another. Only the files of hits and queries are looked at."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.store.rows import file_stamp
from slidewise.engine.store.sources import ChangedSourceError, checked_source, recorded_source
from slidewise.probes.search.catalogue import CatalogueEntry
from slidewise.probes.search.hits import Hit
from slidewise.probes.search.searcher import Searcher

ROUNDS = 3  # of searches that meet changed slides, before every slide is checked at once


@dataclass(frozen=True)
class SourceState:
    """What a look at one slide's file found. With neither a source nor a problem, the file was out of reach."""

    entry: CatalogueEntry
    stamps: dict[Path, str]  # of the slide's files at that time
    source: str | None = None
    problem: str | None = None

    def holds_for(self, entry: CatalogueEntry) -> bool:
        """Whether neither the slide's features nor its files have been written since."""
        return entry == self.entry and all(file_stamp(file) == stamp for file, stamp in self.stamps.items())


class SourceChecker:
    """Compares slides' files with the fingerprints that were embedded, unless `enabled` is false.

    A file is read once, and again only after a write. One that is out of reach says nothing against its features.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._states: dict[str, SourceState] = {}

    def changed(self, searcher: Searcher) -> dict[str, str]:
        """The changed slides that queries have met so far, each with a message that says what to do."""
        problems = {}
        for slide, earlier in self._states.copy().items():
            entry = searcher.catalogue.entries.get(slide)
            if earlier.problem and entry:
                problem = self._state(searcher, entry).problem
                if problem:
                    problems[slide] = problem
        return problems

    def require(self, searcher: Searcher, slide: str) -> str | None:
        """The file of a query's slide, which is refused if it has changed."""
        state = self._state(searcher, searcher.entry(slide))
        if state.problem:
            raise SlidewiseError(state.problem)
        return state.source

    def checked_hits(self, searcher: Searcher, find: Callable[[set[str]], list[Hit]]) -> list[Hit]:
        """Call `find` with the slides to leave out, until none of its hits has changed. The hits get their `source`."""
        rounds = count(1)
        while True:
            hits = find(set(self.changed(searcher)))
            slides = {hit.slide for hit in hits}
            states = {slide: self._state(searcher, searcher.entry(slide)) for slide in slides}
            if not any(state.problem for state in states.values()):
                return [replace(hit, source=states[hit.slide].source) for hit in hits]
            if next(rounds) == ROUNDS:
                for entry in searcher.entries:
                    self._state(searcher, entry)

    def _state(self, searcher: Searcher, entry: CatalogueEntry) -> SourceState:
        if entry.patches or not self._enabled:  # patches share one fingerprint, of thousands of files
            return SourceState(entry, {})
        state = self._states.get(entry.id)
        if not state or not state.holds_for(entry):
            state = _look_at_source(searcher, entry)
            self._states[entry.id] = state
        return state


def _look_at_source(searcher: Searcher, entry: CatalogueEntry) -> SourceState:
    record = searcher.catalogue.store.record(entry.id)
    if not record:
        return SourceState(entry, {})
    stamps = {file: file_stamp(file) for file in recorded_source(record).files}
    try:
        checked_source(record, searcher.catalogue.open(entry).provenance["fingerprint"])
    except ChangedSourceError as error:
        return SourceState(entry, stamps, problem=str(error))
    except SlideError:
        return SourceState(entry, stamps)
    return SourceState(entry, stamps, source=record.source)
