"""Query tiles beside their neighbours: some that were answered well, and some badly."""

import numpy as np

from slidewise.engine.slides.supervised import SlideReader
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.report.markup import Html, image, join, tag
from slidewise.probes.report.tiles import tile_pictures
from slidewise.probes.scoring.results import Neighbours

SHOWN = 5
GONE = "Its source is not known, has moved or changed, or cannot be read."


def choose(labels: np.ndarray, found: Neighbours, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The queries with most and with fewest right neighbours, at random among equals, taking classes in turn."""
    truth = labels[found.queries]
    nearest = found.rows[:, :SHOWN]
    share = ((labels[nearest] == truth[:, None]) & (nearest >= 0)).sum(1) / (nearest >= 0).sum(1).clip(1)
    shuffled = np.random.default_rng(0).permutation(len(truth))
    chosen = []
    for side, sign in ((share > 0.5, -1), (share <= 0.5, 1)):
        ranked = shuffled[side[shuffled]]
        ranked = ranked[np.argsort(sign * share[ranked], kind="stable")]
        turn = np.zeros(len(ranked), int)
        for code in np.unique(truth):
            own = truth[ranked] == code
            turn[own] = np.arange(own.sum())
        chosen.append(ranked[np.argsort(turn, kind="stable")[:count]])
    return chosen[0], chosen[1]


def tile_image(jpeg: bytes | None, name: str) -> Html:
    """A tile's picture, or a grey box that says why there is none."""
    return image(jpeg, "jpeg", name) if jpeg else tag("div", GONE, style="absent")


def gallery(dataset: Dataset, found: Neighbours, count: int, reader: SlideReader) -> Html:
    """`count` good and `count` bad queries, each in a row with its nearest tiles."""
    good, bad = choose(dataset.labels.codes, found, count)
    rows = [row for query in (*good, *bad) for row in (found.queries[query], *found.rows[query, :SHOWN]) if row >= 0]
    jpegs = tile_pictures(dataset.places, rows, reader) if dataset.places else {}

    def tile(row: int, caption: str, style: str) -> Html:
        text = tag("figcaption", tag("b", dataset.labels[row]), f", {caption}", Html("<br>"), dataset.place(row))
        return tag("figure", tile_image(jpegs.get(row), dataset.place(row)), text, style=style)

    def strip(query: int) -> Html:
        own = found.queries[query]
        tiles = [tile(own, "the query", "query")]
        for row, score in zip(found.rows[query, :SHOWN], found.scores[query], strict=False):
            if row >= 0:
                verdict = "right" if dataset.labels[row] == dataset.labels[own] else "wrong"
                tiles.append(tile(row, f"{verdict}, {score:.3f}", verdict))
        return tag("div", *tiles, style="strip")

    sides = (("Among the best", good), ("Among the worst", bad))
    return join(join([tag("p", tag("b", title)), *map(strip, queries)]) for title, queries in sides if len(queries))
