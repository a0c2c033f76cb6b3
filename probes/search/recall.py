"""Measure the index against exact search, and find the least effort that gives the recall asked for.

A query is a stored tile, and never counts as its own neighbour. Half of the queries tune; the others are reported.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from slidewise.kernels.products import products
from slidewise.kernels.topk import TOO_CLOSE
from slidewise.probes.search.catalogue import Entry
from slidewise.probes.search.index import Effort
from slidewise.probes.search.rows import blocks, draw_places, gather, unit
from slidewise.probes.search.settings import K
from slidewise.probes.search.view import LEAST_EFFORT, View

QUERIES = 200  # to tune on, and as many to report on
EXACT_QUERIES = 25  # an exact index has nothing to tune, and is only checked
SPOT_QUERIES, SPOT_WIDER = 40, 4
MOST_EFFORT = Effort(1 << 22, 1 << 13)
MARGIN = 0.5  # tuning allows only this share of the misses that the recall asked for would
BLOCK_VALUES = 1 << 22


@dataclass(frozen=True)
class Recall:
    """The share of the K nearest tiles that the index finds."""

    left_out: str  # the query's own tile, slide or patient
    among: str  # "all": queries from every slide; "added": from those that came after the quantiser was trained
    recall: float
    error: float  # its standard error
    queries: int
    milliseconds: float  # the median, without looking up the hits' places


@dataclass(frozen=True)
class Query:
    vector: np.ndarray
    slide: int  # its place in the view
    row: int
    left_out: set[str]
    nearest: np.ndarray  # the exact scores of its K nearest, or of as many as there are


def measure(
    view: View, added: Sequence[Entry], rng: np.random.Generator, device: torch.device, note: Callable[[str], None]
) -> tuple[dict[str, list[int]], list[Recall]]:
    """The effort for each thing that a query may leave out, and the recalls at those efforts."""
    assert view.index
    target, tunes = view.index.manifest.asked_recall, view.index.compressed
    count = 2 * (QUERIES if tunes else EXACT_QUERIES)
    groups = {"all": view.entries} | ({"added": list(added)} if added else {})
    places = {name: _draw(view, entries, count, rng) for name, entries in groups.items()}
    queries = _exact_answers(view, np.concatenate(list(places.values())), view.entries, device, note)
    efforts, recalls, effort = {}, [], LEAST_EFFORT
    for case, answered in queries.items():
        note(f"{'Tuning' if tunes else 'Checking'} queries that leave out their {case}.")
        rest, asked = iter(answered), {}
        for name, drawn in places.items():
            own = [next(rest) for _ in drawn]
            asked[name] = [query for query in own if len(query.nearest)]
            effort = _tune(view, asked[name][1::2], target, effort) if tunes else effort
        efforts[case] = list(effort)
        recalls += [_report(view, own[::2], effort, case, name) for name, own in asked.items() if own]
    return efforts, recalls


def spot_check(view: View, new: list[Entry], rng: np.random.Generator, device: torch.device) -> bool:
    """Whether the present efforts serve queries from a few new slides, without reading the rest of the store.

    The answers are held against an exact search of those slides, joined with a wider search of the others.
    """
    assert view.index
    ids, places = {entry.id for entry in new}, _draw(view, new, SPOT_QUERIES, rng)
    for case, queries in _exact_answers(view, places, new, device, lambda _: None).items():
        effort, shares = view.effort(case, K), []
        for query in queries:
            others = view.search(query.vector, K, query.left_out | ids, Effort(*(SPOT_WIDER * e for e in effort)))
            if len(nearest := np.sort(np.concatenate([query.nearest, others.scores]))[::-1][:K]):
                shares.append(_recall(view, replace(query, nearest=nearest), effort))
        if shares and np.mean(shares) < view.index.manifest.asked_recall:
            return False
    return True


def _draw(view: View, entries: list[Entry], count: int, rng: np.random.Generator) -> np.ndarray:
    """(n, 2): slide and row, in random order."""
    slides, rows = draw_places(entries, count, rng)
    return rng.permutation(np.stack([np.array([view.places[entry.id] for entry in entries])[slides], rows], 1))


def _exact_answers(
    view: View, places: np.ndarray, searched: list[Entry], device: torch.device, note: Callable[[str], None]
) -> dict[str, list[Query]]:
    """One pass over the `searched` slides, for all queries and for each thing that they may leave out."""
    vectors = unit(gather(view.catalogue, view.entries, *places.T))
    slides = Counter(entry.patient for entry in view.entries if entry.patient)
    cases = ["tile", "slide", "patient"] if max(slides.values(), default=0) > 1 else ["tile", "slide"]
    if all(entry.patches for entry in view.entries):
        cases = ["tile"]
    owners = [entry.patient or (entry.id,) for entry in view.entries]
    codes = {owner: code for code, owner in enumerate(owners)}
    patients = torch.tensor([codes[owners[slide]] for slide in places[:, 0]], device=device)
    queries, (own_slides, own_rows) = torch.tensor(vectors, device=device), torch.tensor(places.T, device=device)
    best = {case: torch.full((len(places), K), -torch.inf, device=device) for case in cases}
    for done, entry in enumerate(searched):
        note(f"Searching exactly, to measure recall: {done:,}/{len(searched):,} slides.")
        place = view.places[entry.id]
        same_slide, start = (own_slides == place)[:, None], 0
        barred = {"slide": same_slide, "patient": (patients == codes[owners[place]])[:, None]}
        for block in blocks(view.catalogue, entry, min(BLOCK_VALUES, 4096 * entry.width)):
            rows = torch.from_numpy(unit(block, entry.id)).to(device)
            scores, found = products(queries, rows).topk(min(K + 1, len(block)))
            barred["tile"] = same_slide & (found + start == own_rows[:, None])
            for case in cases:
                best[case] = torch.cat([best[case], scores.masked_fill(barred[case], -torch.inf)], 1).topk(K).values
            start += len(block)

    def left_out(case: str, entry: Entry) -> set[str]:
        return view.left_out(
            entry.id, None if case == "tile" else "patient" if case == "patient" and entry.patient else "slide"
        )

    return {
        case: [
            Query(vector, slide, row, left_out(case, view.entries[slide]), scores[np.isfinite(scores)])
            for vector, (slide, row), scores in zip(vectors, places.tolist(), best[case].cpu().numpy(), strict=True)
        ]
        for case in cases
    }


def _recall(view: View, query: Query, effort: Effort) -> float:
    """By score, so that a tile that ties with one of the K nearest is as right."""
    found = view.search(query.vector, K + 1, query.left_out, effort)
    scores = found.scores[(found.slides != query.slide) | (found.rows != query.row)][: len(query.nearest)]
    return np.count_nonzero(scores >= query.nearest[-1] - TOO_CLOSE) / len(query.nearest)


def _tune(view: View, queries: list[Query], target: float, effort: Effort) -> Effort:
    """Double whichever of the two gains more, or both where neither gains, until the recall is safely reached."""
    tiles = sum(entry.tiles for entry in view.entries)
    most = Effort(*(max(now, min(tiles, limit)) for now, limit in zip(effort, MOST_EFFORT, strict=True)))

    def recall(effort: Effort) -> float:
        return float(np.mean([_recall(view, query, effort) for query in queries]))

    if not queries:
        return most
    reached = recall(effort)
    while reached < 1 - (1 - target) * MARGIN and effort != most:
        both = Effort(min(2 * effort.scanned, most.scanned), min(2 * effort.shortlist, most.shortlist))
        steps = {effort._replace(scanned=both.scanned), effort._replace(shortlist=both.shortlist)} - {effort}
        better, step = max((recall(step), step) for step in steps)
        reached, effort = (better, step) if better > reached or step == both else (recall(both), both)
    return effort


def _report(view: View, queries: list[Query], effort: Effort, case: str, among: str) -> Recall:
    shares, seconds = [], []
    for query in queries:
        began = time.perf_counter()
        shares.append(_recall(view, query, effort))
        seconds.append(time.perf_counter() - began)
    error = float(np.std(shares)) / math.sqrt(len(shares))
    return Recall(case, among, float(np.mean(shares)), error, len(shares), 1000 * float(np.median(seconds)))
