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
from slidewise.probes.report.markup import Html, image, join, tag
from slidewise.probes.report.overlays import Overlay, attention_ranks
from slidewise.probes.report.tiles import tile_pictures
from slidewise.probes.scoring.classes import together

TOP_TILES = 6
MAX_SLIDES = 4  # of one patient's bag
SIDE_PX = 900

Example = tuple[int, int, Html]  # the number of a prediction, the class whose attention is shown, and what is said


def choose(truth: np.ndarray, predicted: np.ndarray, sureness: np.ndarray, count: int) -> tuple[list[int], list[int]]:
    """The surest right predictions, of each class in turn, and the surest wrong ones, which get a third of `count`."""
    surest = np.argsort(-sureness, kind="stable")
    is_right = (truth == predicted)[surest]
    by_class = [surest[is_right & (truth[surest] == code)] for code in np.unique(truth)[::-1]]
    right = [int(row) for turn in zip_longest(*by_class) for row in turn if row is not None]
    wrong = surest[~is_right][: max((count + 1) // 3, count - len(right))].tolist()
    return right[: count - len(wrong)], wrong


def examples(validation: CrossValidation, name: str, count: int, reader: SlideReader) -> Iterator[Html]:
    """For `count` tested bags: the prediction, a heatmap of the attention, and the most attended tiles."""
    fit = validation.fits[name]
    store = validation.cohort.store
    pick = _of_classes if validation.cohort.dataset.labels.names else _of_values
    introduction, chosen = pick(validation, name, count)
    yield tag("p", introduction)
    for row, column, verdict in chosen:
        fold, number = validation.tests[row]
        network = fit.ensemble.networks[fold]
        bag = validation.cohort.bags[fit.entry[0]][number]
        _, attention = Ensemble([network], fit.ensemble.settings)(bag.read().to(network.centre.device))
        attention = attention[:, column if attention.shape[1] > 1 else 0]
        pictures = [*_heatmaps(store, bag, attention, reader), _top_tiles(store, bag, attention, reader)]
        yield tag("section", tag("p", tag("b", bag.name), verdict), *pictures, style="together")


def _of_classes(validation: CrossValidation, name: str, count: int) -> tuple[str, list[Example]]:
    classes = validation.cohort.dataset.labels.names
    whole = together(validation.outcomes(name))
    assert whole.probabilities is not None
    sureness = whole.probabilities[np.arange(len(whole.truth)), whole.predicted]
    right, wrong = choose(whole.truth, whole.predicted, sureness, count)
    chosen = []
    for row in (*right, *wrong):
        predicted = int(whole.predicted[row])
        said = f" is {classes[whole.truth[row]]}. Fold {validation.tests[row, 0]} says {classes[predicted]}, "
        verdict = [said, f"with probability {sureness[row]:.3f}: ", tag("b", "right" if row in right else "wrong"), "."]
        chosen.append((row, predicted, join(verdict)))
    parts = []
    if right:
        shown = len(set(whole.truth[right]))
        which = "each class" if shown == len(classes) else f"{shown} of the {len(classes)} classes"
        parts.append(f"the surest right answers of {which}")
    if wrong:
        parts.append(f"the surest {len(wrong)} of the {(whole.truth != whole.predicted).sum():,} wrong answers")
    return f"These are {', and '.join(parts)}.", chosen


def _of_values(validation: CrossValidation, name: str, count: int) -> tuple[str, list[Example]]:
    data = validation.cohort.dataset
    assert data.values is not None
    predicted = np.concatenate(validation.fits[name].tested)[:, 0]
    falling = np.argsort(-predicted, kind="stable").tolist()
    count = min(count, len(falling))
    chosen = []
    for row in falling[: count - count // 2] + falling[len(falling) - count // 2 :]:
        fold, bag = validation.tests[row]
        if data.events is None:
            truth = f" measures {data.values[bag]:,.4g}. Fold {fold} predicts"
        else:
            ending = "had the event" if data.events[bag] else "was censored"
            truth = f" {ending} at {data.values[bag]:,.6g}. Fold {fold} gives the risk"
        chosen.append((row, 0, join([f"{truth} {predicted[row]:,.4g}."])))
    ends = "highest and the lowest" if count > 1 else "highest"
    return f"These are the bags with the {ends} {'predictions' if data.events is None else 'risks'}.", chosen


def _heatmaps(store: Store, bag: Bag, attention: np.ndarray, reader: SlideReader) -> Iterator[Html]:
    """One for each of the bag's slides that get the most attention. Rows without coordinates get no heatmap."""
    ends = np.cumsum([len(piece) for piece in bag.pieces])[:-1]
    ranks = np.split(attention_ranks(attention), ends)
    shares = [each.sum() for each in np.split(attention, ends)]
    for number in np.argsort(shares)[::-1][:MAX_SLIDES]:
        file = bag.pieces[number].file
        if not file.has_coords:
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
        if file.has_coords:
            origins.append(Origin(file.id, store.record(file.id), tile_level0(file.attrs)))
            positions = np.asarray(file.coords)
        else:
            origins.append(Origin(file.id, store.record(file.id), patches=file.paths))
            rows = np.arange(len(file)) if piece.rows is None else piece.rows
            positions = np.column_stack([rows, np.zeros_like(rows)])
        tables.append(np.insert(positions, 0, number, 1))
    return Places(origins, np.concatenate(tables))
