"""Keep a slide out of the answers once its file holds another. Only the files of hits and queries are looked at."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.store.sources import ChangedSourceError, checked_source, recorded_source
from slidewise.probes.search.catalogue import Entry, stamp_of
from slidewise.probes.search.view import Hit, View

ROUNDS = 3  # of searches that meet changed slides, before every slide is checked at once


@dataclass(frozen=True)
class Verdict:
    """With neither a source nor a problem, the slide could not be checked."""

    entry: Entry
    stamps: dict[Path, str]  # it holds while the slide's files keep these
    source: str | None = None
    problem: str | None = None


class Sources:
    """A file is read once, and again only after a write. One that is out of reach says nothing against its features."""

    def __init__(self, check: bool) -> None:
        self._check = check
        self._verdicts: dict[str, Verdict] = {}

    def changed(self, view: View) -> dict[str, str]:
        """Those that queries have met so far, and what to do about each."""
        entries = view.catalogue.entries
        met = [entries[slide] for slide, old in self._verdicts.copy().items() if old.problem and slide in entries]
        return {entry.id: problem for entry in met if (problem := self._look(view, entry).problem)}

    def require(self, view: View, slide: str) -> str | None:
        """The file of a query's slide, which is refused if it has changed."""
        if (verdict := self._look(view, view.entry(slide))).problem:
            raise SlidewiseError(verdict.problem)
        return verdict.source

    def answer(self, view: View, find: Callable[[set[str]], list[Hit]]) -> list[Hit]:
        """`find` is given the slides to leave out, and is asked again until none of its hits has changed."""
        rounds = 0
        while True:
            hits = find(set(self.changed(view)))
            verdicts = {slide: self._look(view, view.entry(slide)) for slide in {hit.slide for hit in hits}}
            if not any(verdict.problem for verdict in verdicts.values()):
                return [replace(hit, source=verdicts[hit.slide].source) for hit in hits]
            if (rounds := rounds + 1) == ROUNDS:
                for entry in view.entries:
                    self._look(view, entry)

    def _look(self, view: View, entry: Entry) -> Verdict:
        if entry.patches or not self._check:  # patches share a fingerprint, of thousands of files
            return Verdict(entry, {})
        known = self._verdicts.get(entry.id)
        if not known or known.entry != entry or any(stamp_of(file) != old for file, old in known.stamps.items()):
            known = self._verdicts[entry.id] = _judge(view, entry)
        return known


def _judge(view: View, entry: Entry) -> Verdict:
    if not (record := view.catalogue.store.record(entry.id)):
        return Verdict(entry, {})
    stamps = {file: stamp_of(file) for file in recorded_source(record).files}
    try:
        checked_source(record, view.catalogue.open(entry).provenance["fingerprint"])
    except ChangedSourceError as error:
        return Verdict(entry, stamps, problem=str(error))
    except SlideError:
        return Verdict(entry, stamps)
    return Verdict(entry, stamps, record.source)
