"""Apply a taught classifier to the whole archive: each slide's share of each class, and the least certain tiles."""

import time
from collections.abc import Mapping
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.viewer.catalog import Catalog, Entry
from slidewise.viewer.classifier import Classifier

TURN_S = 0.25  # what one request spends on the survey
OFFERED_TILES = 12
TILES_A_SLIDE = 2  # where other slides have enough to offer: one odd slide must not take every place


class Candidate(NamedTuple):
    """A tile that the classifier is unsure of."""

    margin: float  # between its two highest logits
    slide: str
    version: str
    x: int
    y: int
    rivals: tuple[str, ...]  # its two likeliest classes


class Survey:
    """Reads the slides in random order, and only while the page keeps asking, so an outdated survey costs nothing.

    Args:
        catalog: The slides.
        classifier: What the labels have taught.
        labelled: By slide, the corners of the tiles that have a label. They are not offered again.
        seed: Fixes the order of the slides.
    """

    def __init__(
        self, catalog: Catalog, classifier: Classifier, labelled: Mapping[str, list[tuple[int, int]]], seed: int
    ) -> None:
        self._catalog = catalog
        self._classifier = classifier
        self._labelled = labelled
        names = catalog.scan()
        self._unread = [names[number] for number in np.random.default_rng(seed).permutation(len(names))]
        self._total = len(names)
        self._shares: dict[str, np.ndarray] = {}
        self._candidates: list[tuple[bool, Candidate]] = []  # each with whether it is beyond its slide's allowance
        self._problems: list[str] = []
        self._lock = Lock()

    def advance(self, ranked_class: str | None) -> dict[str, Any]:
        """Read on for a moment, and return what is known so far. The shares are those of `ranked_class`."""
        classes = self._classifier.classes
        with self._lock:
            until = time.monotonic() + TURN_S
            while self._unread and time.monotonic() < until:
                self._read(self._unread.pop())
            shares = []
            if ranked_class in classes:
                column = classes.index(ranked_class)
                shares = [(name, float(share[column])) for name, share in self._shares.items()]
            return {
                "progress": 1 - len(self._unread) / max(self._total, 1),
                "tiles": [candidate._asdict() for candidate in sorted(each for _, each in self._candidates)],
                "shares": shares,
                "notes": [f"{len(self._problems):,} slide(s) could not be read: {why}" for why in self._problems[:1]],
            }

    def _read(self, name: str) -> None:
        try:
            entry = self._catalog.entry(name)
            if entry.stored is None or entry.problem or not len(entry.stored):
                return
            logits = self._classifier.logits(entry.features)
            candidates = self._least_certain(name, entry, logits)
        except SlidewiseError as error:
            self._problems.append(str(error))
            return
        self._shares[name] = np.bincount(logits.argmax(1), minlength=logits.shape[1]) / len(logits)
        self._candidates += [(rank >= TILES_A_SLIDE, candidate) for rank, candidate in enumerate(candidates)]
        self._candidates = sorted(self._candidates)[:OFFERED_TILES]

    def _least_certain(self, name: str, entry: Entry, logits: np.ndarray) -> list[Candidate]:
        second, best = np.sort(logits, axis=1)[:, -2:].T
        margins = best - second
        labelled = entry.rows_at(self._labelled.get(name, []))
        margins[labelled[labelled >= 0]] = np.inf
        candidates = []
        for row in np.argsort(margins)[:OFFERED_TILES]:
            if np.isfinite(margins[row]):
                x, y = entry.coords[row].tolist()
                rivals = tuple(self._classifier.classes[code] for code in np.argsort(-logits[row])[:2])
                candidates.append(Candidate(float(margins[row]), name, entry.version, x, y, rivals))
        return candidates
