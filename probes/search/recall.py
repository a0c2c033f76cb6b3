"""Measure the index against exact search, and find the least effort that gives the recall asked for.

A query is a stored tile, and never counts as its own neighbour. Half of the queries tune; the others are reported.
"""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from slidewise.engine.core.progress import Observer
from slidewise.engine.store.rows import gather_rows
from slidewise.kernels.arrays import ArrayDevice, largest, on_device, on_host
from slidewise.kernels.topk import TOO_CLOSE, choose_search
from slidewise.probes.search.catalogue import CatalogueEntry
from slidewise.probes.search.index import Effort
from slidewise.probes.search.searcher import LEAST_EFFORT, Searcher
from slidewise.probes.search.settings import K
from slidewise.probes.search.vectors import blocks, sample_tiles, unit

QUERIES = 200  # to tune on, and as many to report on
EXACT_QUERIES = 25  # an exact index has nothing to tune, and is only checked
SPOT_QUERIES = 40
SPOT_WIDENING = 4  # of the search that stands in for an exact one in a spot check
MOST_EFFORT = Effort(scanned=1 << 22, shortlist=1 << 13)
MARGIN = 0.5  # tuning allows only this share of the misses that the recall asked for would
BLOCK_VALUES = 1 << 22
BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Recall:
    """The share of the K nearest tiles that the index finds. The fields' names are keys in the index's file."""

    left_out: str  # the query's own tile, slide or patient
    among: str  # "all": queries from every slide; "added": from those that came after the quantiser was trained
    recall: float
    error: float  # its standard error
    queries: int
    milliseconds: float  # the median, without looking up the hits' places


@dataclass(frozen=True)
class SolvedQuery:
    """A stored tile as a query, with the right answer."""

    vector: np.ndarray
    slide: int  # its position in `Searcher.entries`
    row: int
    left_out: set[str]
    nearest: np.ndarray  # the exact scores of its K nearest, or of as many as there are


def measure(
    searcher: Searcher,
    added: Sequence[CatalogueEntry],
    rng: np.random.Generator,
    device: ArrayDevice,
    observer: Observer,
) -> tuple[dict[str, list[int]], list[Recall]]:
    """The effort for each thing that a query may leave out, and the recalls at those efforts.

    Queries are drawn from all slides, and separately from those that were `added` after the quantiser was trained.
    """
    assert searcher.index
    target = searcher.index.manifest.asked_recall
    compressed = searcher.index.compressed
    count = 2 * (QUERIES if compressed else EXACT_QUERIES)
    groups = {"all": _sample_queries(searcher, searcher.entries, count, rng)}
    if added:
        groups["added"] = _sample_queries(searcher, added, count, rng)
    observer.note("Searching every slide exactly, to measure the index's recall.")
    solved = _solve_exactly(searcher, np.concatenate(list(groups.values())), searcher.entries, device, observer)

    efforts = {}
    recalls = []
    effort = LEAST_EFFORT
    for leaves_out, queries in solved.items():
        if compressed:
            observer.note(f"Tuning the index for queries that leave out their {leaves_out}.")
        held_back = {}
        start = 0
        for among, tiles in groups.items():
            answerable = [query for query in queries[start : start + len(tiles)] if len(query.nearest)]
            start += len(tiles)
            held_back[among] = answerable[::2]
            if compressed:
                effort = _tune(searcher, answerable[1::2], target, effort)
        efforts[leaves_out] = list(effort)
        for among, reported in held_back.items():
            if reported:
                recalls.append(_report(searcher, reported, effort, leaves_out, among))
    return efforts, recalls


def spot_check(searcher: Searcher, new: list[CatalogueEntry], rng: np.random.Generator, device: ArrayDevice) -> bool:
    """Whether the present efforts serve queries from a few `new` slides, without reading the rest of the store.

    The answers are compared with an exact search of those slides, joined with a wider search of the others.
    """
    assert searcher.index
    new_ids = {entry.id for entry in new}
    tiles = _sample_queries(searcher, new, SPOT_QUERIES, rng)
    for leaves_out, queries in _solve_exactly(searcher, tiles, new, device, Observer()).items():
        effort = searcher.effort(leaves_out, K)
        wider = Effort(SPOT_WIDENING * effort.scanned, SPOT_WIDENING * effort.shortlist)
        recalls = []
        for query in queries:
            others = searcher.search(query.vector, K, query.left_out | new_ids, wider)
            nearest = np.sort(np.concatenate([query.nearest, others.scores]))[::-1][:K]
            if len(nearest):
                recalls.append(_recall(searcher, replace(query, nearest=nearest), effort))
        if recalls and np.mean(recalls) < searcher.index.manifest.asked_recall:
            return False
    return True


def _sample_queries(
    searcher: Searcher, entries: Sequence[CatalogueEntry], count: int, rng: np.random.Generator
) -> np.ndarray:
    """(n, 2) tiles of `entries` in random order, each as its slide's position in the searcher, and its row."""
    slides, rows = sample_tiles(entries, count, rng)
    positions = np.array([searcher.positions[entry.id] for entry in entries])
    return rng.permutation(np.stack([positions[slides], rows], axis=1))


def _kinds_of_query(searcher: Searcher) -> list[str]:
    """What a query of this store can leave out, where that makes a difference."""
    if all(entry.patches for entry in searcher.entries):
        return ["tile"]
    slides_per_patient = Counter(filter(None, searcher.patients.values()))
    if max(slides_per_patient.values(), default=0) > 1:
        return ["tile", "slide", "patient"]
    return ["tile", "slide"]


def _slides_left_out(searcher: Searcher, entry: CatalogueEntry, leaves_out: str) -> set[str]:
    if leaves_out == "tile":
        return set()
    if leaves_out == "patient" and searcher.patients[entry.id]:
        return searcher.left_out(entry.id, "patient")
    return {entry.id}


def _solve_exactly(
    searcher: Searcher, tiles: np.ndarray, searched: list[CatalogueEntry], device: ArrayDevice, observer: Observer
) -> dict[str, list[SolvedQuery]]:
    """One pass over the `searched` slides, for all the query `tiles` and for each thing that they may leave out."""
    slides, rows = tiles.T
    vectors = unit(gather_rows(searcher.catalogue.all_rows, slides, rows))
    queries = on_device(vectors, device)
    search = choose_search("auto", device)

    # A patient is numbered by the position of their first slide. A slide without one stands alone.
    first_slides: dict[str, int] = {}
    patients = np.arange(len(searcher.entries))
    for position, entry in enumerate(searcher.entries):
        patient = searcher.patients[entry.id]
        if patient:
            patients[position] = first_slides.setdefault(patient, position)

    kinds = _kinds_of_query(searcher)
    best = {kind: np.full((len(tiles), K), -np.inf, np.float32) for kind in kinds}
    total_tiles = sum(entry.tiles for entry in searched)
    done_tiles = 0
    for done, entry in enumerate(searched, start=1):
        position = searcher.positions[entry.id]
        masks = {"slide": slides[:, None] == position, "patient": patients[slides, None] == patients[position]}
        start = 0
        for block in blocks(searcher.catalogue, entry, min(BLOCK_VALUES, BLOCK_ROWS * entry.width)):
            hits = search(queries, on_device(unit(block, entry.id), device), min(K + 1, len(block)))
            scores, block_rows = map(on_host, hits)
            masks["tile"] = masks["slide"] & (start + block_rows == rows[:, None])
            for kind in kinds:
                candidates = np.where(masks[kind], -np.inf, scores)
                best[kind], _ = largest(np.hstack([best[kind], candidates]), K)
            start += len(block)
        done_tiles += entry.tiles
        observer.progress(done_tiles, done, len(searched), done_tiles / total_tiles)

    solved: dict[str, list[SolvedQuery]] = {kind: [] for kind in kinds}
    for kind in kinds:
        for vector, (slide, row), nearest in zip(vectors, tiles.tolist(), best[kind], strict=True):
            left_out = _slides_left_out(searcher, searcher.entries[slide], kind)
            solved[kind].append(SolvedQuery(vector, slide, row, left_out, nearest[np.isfinite(nearest)]))
    return solved


def _recall(searcher: Searcher, query: SolvedQuery, effort: Effort) -> float:
    """One query's recall. It goes by score, so that a tile that ties with one of the K nearest counts as right."""
    found = searcher.search(query.vector, K + 1, query.left_out, effort)
    is_itself = (found.slides == query.slide) & (found.rows == query.row)
    scores = found.scores[~is_itself][: len(query.nearest)]
    return np.count_nonzero(scores >= query.nearest[-1] - TOO_CLOSE) / len(query.nearest)


def _tune(searcher: Searcher, queries: list[SolvedQuery], target: float, effort: Effort) -> Effort:
    """Raise `effort` until the recall is safely above `target`.

    Each step doubles whichever of its two parts gains more, or both where neither gains.
    """
    tiles = sum(entry.tiles for entry in searcher.entries)
    most = Effort(
        scanned=max(effort.scanned, min(tiles, MOST_EFFORT.scanned)),
        shortlist=max(effort.shortlist, min(tiles, MOST_EFFORT.shortlist)),
    )
    if not queries:
        return most

    def recall_at(effort: Effort) -> float:
        return float(np.mean([_recall(searcher, query, effort) for query in queries]))

    reached = recall_at(effort)
    while reached < 1 - (1 - target) * MARGIN and effort != most:
        both = Effort(min(2 * effort.scanned, most.scanned), min(2 * effort.shortlist, most.shortlist))
        steps = {effort._replace(scanned=both.scanned), effort._replace(shortlist=both.shortlist)} - {effort}
        best_recall, best_step = max((recall_at(step), step) for step in steps)
        if best_recall > reached or best_step == both:
            effort = best_step
            reached = best_recall
        else:
            effort = both
            reached = recall_at(both)
    return effort


def _report(searcher: Searcher, queries: list[SolvedQuery], effort: Effort, left_out: str, among: str) -> Recall:
    recalls = []
    seconds = []
    for query in queries:
        began = time.perf_counter()
        recalls.append(_recall(searcher, query, effort))
        seconds.append(time.perf_counter() - began)
    return Recall(
        left_out=left_out,
        among=among,
        recall=float(np.mean(recalls)),
        error=float(np.std(recalls)) / math.sqrt(len(recalls)),
        queries=len(recalls),
        milliseconds=1000 * float(np.median(seconds)),
    )
