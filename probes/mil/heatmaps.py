"""Show where a fold's network looked on a bag that it was tested on, from the features that it scored."""

from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from slidewise.engine.slides.supervised import SlideReader
from slidewise.engine.store.features import tile_level0
from slidewise.engine.store.store import Store
from slidewise.probes.cohort.dataset import Origin, Places
from slidewise.probes.mil.bags import Bag
from slidewise.probes.mil.models import Ensemble
from slidewise.probes.mil.outcome import CrossValidation
from slidewise.probes.report.gallery import GONE, tile_image
from slidewise.probes.report.markup import Html, image, tag
from slidewise.probes.report.overlays import Overlay, attention_ranks
from slidewise.probes.report.tiles import tile_pictures

TOP_TILES = 6
MAX_SLIDES = 4  # of one patient's bag
SIDE_PX = 900


def choose(truth: np.ndarray, tested: np.ndarray, count: int) -> list[int]:
    """The predictions to show, surest first: each class's right ones and the wrong ones take turns."""
    predicted = tested.argmax(1)
    surest = np.argsort(-tested.max(1), kind="stable")
    is_right = (truth == predicted)[surest]
    right = [surest[is_right & (truth[surest] == code)] for code in reversed(range(tested.shape[1]))]
    turns = zip_longest(*right, surest[~is_right])
    return [int(row) for turn in turns for row in turn if row is not None][:count]


def examples(validation: CrossValidation, encoder: str, count: int, reader: SlideReader) -> Iterator[Html]:
    """For `count` tested bags: the prediction, a heatmap of the attention, and the most attended tiles."""
    fit = validation.fits[encoder]
    labels = validation.cohort.dataset.labels
    tests = validation.tests
    tested = np.concatenate(fit.tested)
    for row in choose(labels.codes[tests[:, 1]], tested, count):
        fold, number = tests[row]
        predicted = int(tested[row].argmax())
        network = fit.ensemble.networks[fold]
        bag = validation.cohort.bags[encoder][number]
        _, attention = Ensemble([network], fit.ensemble.settings)(bag.read().to(network.centre.device))
        attention = attention[:, predicted if network.attends_by_class else 0]
        yield tag(
            "p",
            tag("b", bag.name),
            f" is {labels[number]}. Fold {fold} says {labels.names[predicted]}, "
            f"with probability {np.exp(tested[row, predicted]):.3f}: ",
            tag("b", "right" if predicted == labels.codes[number] else "wrong"),
            ".",
        )
        yield from _heatmaps(validation.cohort.store, bag, attention, reader)
        yield _top_tiles(validation.cohort.store, bag, attention, reader)


def _heatmaps(store: Store, bag: Bag, attention: np.ndarray, reader: SlideReader) -> Iterator[Html]:
    """One for each of the bag's slides that get the most attention. Patches have no place, and so no heatmap."""
    ends = np.cumsum([len(piece) for piece in bag.pieces])[:-1]
    ranks = np.split(attention_ranks(attention), ends)
    shares = [each.sum() for each in np.split(attention, ends)]
    for number in np.argsort(shares)[::-1][:MAX_SLIDES]:
        file = bag.pieces[number].file
        if file.holds_patches:
            continue
        overlay = Overlay.of_stored(file, store.record(file.id), reader, SIDE_PX)
        overlay.heatmap(np.asarray(file.coords), tile_level0(file.attrs), ranks[number])
        caption = []
        if len(bag.pieces) > 1:
            caption.append(f"{file.id} holds {shares[number]:.0%} of the attention.")
        if not overlay.has_tissue:
            caption.append(GONE)
        picture = image(overlay.jpeg(), "jpeg", f"Attention on {file.id}")
        yield tag("figure", picture, tag("figcaption", " ".join(caption)))


def _top_tiles(store: Store, bag: Bag, attention: np.ndarray, reader: SlideReader) -> Html:
    places = _places(store, bag)
    top = np.argsort(-attention, kind="stable")[:TOP_TILES].tolist()
    jpegs = tile_pictures(places, top, reader)
    tiles = []
    for row in top:
        weight = tag("b", f"{attention[row] * len(attention):,.1f}× the mean")
        caption = tag("figcaption", weight, Html("<br>"), places.name(row))
        tiles.append(tag("figure", tile_image(jpegs.get(row), places.name(row)), caption))
    return tag("div", *tiles, style="strip")


def _places(store: Store, bag: Bag) -> Places:
    origins = []
    tables = []
    for number, piece in enumerate(bag.pieces):
        file = piece.file
        if piece.rows is None:
            origins.append(Origin(file.id, store.record(file.id), tile_level0(file.attrs)))
            positions = np.asarray(file.coords)
        else:
            origins.append(Origin(file.id, store.record(file.id), patches=file.paths))
            positions = np.column_stack([piece.rows, np.zeros_like(piece.rows)])
        tables.append(np.insert(positions, 0, number, 1))
    return Places(origins, np.concatenate(tables))
