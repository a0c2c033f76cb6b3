"""Spread a cohort of slides and patches over their tiles, and give each tile its class."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_paths
from slidewise.engine.store.features import NO_COORDS
from slidewise.probes.cohort.aligned import Tiles
from slidewise.probes.cohort.annotations import Annotations, Annotator
from slidewise.probes.cohort.classes import ClassMap, check_spelling
from slidewise.probes.cohort.dataset import Dataset, Places
from slidewise.probes.cohort.join import NO_LABEL_COLUMN, read_cohort
from slidewise.probes.cohort.label_tables import Tables, table_sources
from slidewise.probes.cohort.settings import TableOptions
from slidewise.probes.cohort.table import Categorical, Cohort

TileClasses = list[str | None] | None  # of one slide's tiles; None where they all have the class of the slide


def label_tiles(
    sources: list[Tiles],
    labels: Tables | None,
    annotations: Annotations | str | Path | None,
    options: TableOptions,
    split_file: str | Path | None,
) -> Dataset:
    """Every tile's class, patient, slide, site and split, as far as it has them, and no features.

    Args:
        sources: The slides and patches.
        labels: The label tables.
        annotations: If given, these alone give the classes.
        options: Which columns are read, and how classes are renamed.
        split_file: A split file in CLAM's form.
    """
    items = [source.items() for source in sources]
    tables = table_sources(labels)
    listed = [item for own in items for item in own]
    joined = read_cohort(listed, tables, options, user_paths(split_file or ()), with_labels=annotations is None)
    starts = np.cumsum([0, *map(len, items)])[:-1]
    item_rows = [
        start + np.arange(len(source.places)) % len(own)
        for start, source, own in zip(starts, sources, items, strict=True)
    ]
    tiles = joined.cohort.take(np.concatenate(item_rows))

    slides = [source.origin.id for source in sources if source.origin.patches is None]
    if annotations is not None:
        annotations = annotations if isinstance(annotations, Annotations) else Annotations(annotations)
        tiles = _annotated(tiles, sources, slides, annotations, ClassMap(options))
    elif joined.tile_labels:
        notes: list[str] = []
        tiles = _with_classes(tiles, sources, lambda source: _table_classes(source, joined.tile_labels, notes))
        tiles = tiles.noting(*notes)
    elif tables and slides and not joined.has_label_column:
        raise SlidewiseError(NO_LABEL_COLUMN)
    if not tiles.labels.names and (annotations or joined.has_label_column):
        lacking = "is covered enough by a region with a class" if annotations else "has a label in the tables"
        raise SlidewiseError(" ".join([f"No tile {lacking}.", *tiles.notes]))

    table = np.concatenate([np.insert(source.places, 0, number, 1) for number, source in enumerate(sources)])
    return Dataset(**vars(tiles), places=Places([source.origin for source in sources], table))


def _annotated(
    tiles: Cohort, sources: list[Tiles], slides: list[str], annotations: Annotations, classes: ClassMap
) -> Cohort:
    annotator = Annotator(annotations, slides, classes.apply)
    tiles = _with_classes(tiles, sources, annotator.label)
    classes.check_all_met()
    check_spelling(tiles.labels.names)
    return replace(tiles, target="annotations").noting(*annotator.notes)


def _with_classes(tiles: Cohort, sources: list[Tiles], classes_of: Callable[[Tiles], TileClasses]) -> Cohort:
    labels = tiles.labels.tolist()
    start = 0
    for source in sources:
        stop = start + len(source.places)
        classes = classes_of(source)
        if classes is not None:
            labels[start:stop] = classes
        start = stop
    return replace(tiles, labels=Categorical.of(labels))


def _table_classes(
    source: Tiles, tile_labels: Mapping[str, Mapping[tuple[int, int], str | None]], notes: list[str]
) -> TileClasses:
    labels = tile_labels.get(source.origin.id)
    if labels is None:
        return None
    if source.origin.lacks_coords:
        raise SlidewiseError(f"The table labels the tiles of {source.origin.id} by their places. {NO_COORDS}")
    corners = [(x, y) for x, y in source.places.tolist()]
    missing = len(labels.keys() - corners)
    if missing:
        notes.append(f"{missing:,} of the places labelled on {source.origin.id} are no tile's top-left corner.")
    return [labels.get(corner) for corner in corners]
