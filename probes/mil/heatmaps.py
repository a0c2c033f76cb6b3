"""Show where a fold's network looked on a bag that it was tested on, from the features that it scored."""

from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from slidewise.engine.store.features import tile_level0
from slidewise.probes.cohort.dataset import Origin, Places
from slidewise.probes.mil.bags import Bag, Piece
from slidewise.probes.mil.models import Ensemble
from slidewise.probes.mil.outcome import Validated
from slidewise.probes.predict.overlays import Canvas, attention_shades
from slidewise.probes.report.gallery import GONE, tile_image
from slidewise.probes.report.markup import Html, image, tag
from slidewise.probes.report.tiles import pictures

TOP_TILES, MOST_SLIDES, SIDE_PX = 6, 4, 900


def choose(truth: np.ndarray, tested: np.ndarray, count: int) -> list[int]:
    """Predictions to show, surest first: each class's right ones and the wrong ones take turns."""
    predicted, surest = tested.argmax(1), np.argsort(-tested.max(1), kind="stable")
    right = [surest[((truth == code) & (predicted == code))[surest]] for code in range(tested.shape[1])]
    turns = zip_longest(*right[::-1], surest[(truth != predicted)[surest]])
    return [int(row) for turn in turns for row in turn if row is not None][:count]


def examples(validated: Validated, encoder: str, count: int) -> Iterator[Html]:
    fit, labels, tests = validated.fitted[encoder], validated.cohort.dataset.labels, validated.tests
    tested = np.concatenate(fit.tested)
    for row in choose(labels.codes[tests[:, 1]], tested, count):
        (fold, number), predicted = tests[row], int(tested[row].argmax())
        network, bag = fit.ensemble.networks[fold], validated.cohort.bags[encoder][number]
        _, attention = Ensemble([network], fit.ensemble.settings)(bag.read().to(network.centre.device))
        verdict = "right" if predicted == labels.codes[number] else "wrong"
        yield tag(
            "p",
            tag("b", bag.name),
            f" is {labels[number]}. Fold {fold} says {labels.names[predicted]}, "
            f"with probability {np.exp(tested[row, predicted]):.3f}: ",
            tag("b", verdict),
            ".",
        )
        yield from _pictures(validated, bag, attention[:, predicted if network.attends_by_class else 0])


def _pictures(validated: Validated, bag: Bag, attention: np.ndarray) -> Iterator[Html]:
    ends = np.cumsum([len(piece) for piece in bag.pieces])[:-1]
    shades, shares = np.split(attention_shades(attention), ends), [each.sum() for each in np.split(attention, ends)]
    origins, tables = zip(*(_places(validated, piece, n) for n, piece in enumerate(bag.pieces)), strict=True)
    for n in np.argsort(shares)[::-1][:MOST_SLIDES]:
        if (piece := bag.pieces[n]).rows is None:
            canvas = Canvas(piece.file, origins[n].record, SIDE_PX)
            caption = f"{piece.file.id} holds {shares[n]:.0%} of the attention. " * (len(bag.pieces) > 1)
            picture = image(canvas.heatmap(shades[n]), "jpeg", f"Attention on {piece.file.id}")
            yield tag("figure", picture, tag("figcaption", caption, GONE * (not canvas.has_tissue)))
    places = Places(origins, np.concatenate(tables))
    top = np.argsort(-attention, kind="stable")[:TOP_TILES].tolist()
    jpegs = pictures(places, top)
    tiles = (
        tag(
            "figure",
            tile_image(jpegs.get(row), places.name(row)),
            tag(
                "figcaption",
                tag("b", f"{attention[row] * len(attention):,.1f}× the mean"),
                Html("<br>"),
                places.name(row),
            ),
        )
        for row in top
    )
    yield tag("div", *tiles, style="strip")


def _places(validated: Validated, piece: Piece, number: int) -> tuple[Origin, np.ndarray]:
    file, record = piece.file, validated.cohort.store.record(piece.file.id)
    if piece.rows is None:
        return Origin(file.id, record, tile_level0(file.attrs)), np.insert(np.asarray(file.coords), 0, number, 1)
    return Origin(file.id, record, patches=file.paths), np.stack(
        [0 * piece.rows + number, piece.rows, 0 * piece.rows], 1
    )
