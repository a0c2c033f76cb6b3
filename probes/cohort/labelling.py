"""Give each tile its class, patient, slide and split: from annotations, tables, or the patches' folders."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import Paths, user_path, user_paths
from slidewise.engine.inputs.splits import split_named, split_of
from slidewise.probes.cohort.aligned import Tiles
from slidewise.probes.cohort.annotations import Annotations
from slidewise.probes.cohort.dataset import Column, Dataset, Places
from slidewise.probes.cohort.labels import Facts, Labels, check_spelling, read_labels
from slidewise.probes.cohort.splits import merged_patients

FACTS = ("label", "patient", "slide", "split")

Annotator = Callable[[Tiles], list[str | None] | None]


def describe(
    sources: list[Tiles],
    labels: Paths,
    annotations: Annotations | str | Path | None,
    label_column: str | None,
    split_file: str | Path | None,
    notes: list[str],
) -> Dataset:
    """Every tile's class, patient, slide and split, as far as it has them, and no features."""
    slides = {source.origin.id: source.patient for source in sources if source.origin.patches is None}
    tables = read_labels(
        user_paths(labels),
        slides,
        [name for source in sources for name in source.patch_names()],
        label_column,
        None if split_file is None else user_path(split_file),
    )
    notes += tables.notes
    annotate = None
    if annotations is not None:
        annotations = annotations if isinstance(annotations, Annotations) else Annotations(annotations)
        annotate = _annotator(annotations, list(slides), notes)
    elif labels and slides and not tables.has_labels:
        raise SlidewiseError("No table has a column named label or class: name the one to use with --label-column.")

    dataset = Dataset(
        {},
        *_columns(sources, tables, annotate, notes),
        places=Places(
            [source.origin for source in sources],
            np.concatenate([np.insert(source.places, 0, n, 1) for n, source in enumerate(sources)]),
        ),
        notes=tuple(notes),
    )
    if not tables.has_split and len(folders := dataset.splits.names) == 1 and (dataset.splits.codes == 0).all():
        dataset = replace(dataset, splits=Column(np.full(len(dataset), -1)))
        dataset = dataset.noting(f"The folders give no split: there are only {folders[0]} patches.")
    if annotate:
        check_spelling(dataset.labels.names)
    if not dataset.labels.names and (annotate or tables.has_labels):
        lacking = "is covered enough by a region with a class" if annotate else "has a label in the tables"
        raise SlidewiseError(" ".join([f"No tile {lacking}.", *notes]))
    return dataset


def _annotator(annotations: Annotations, slides: list[str], notes: list[str]) -> Annotator:
    files, unmatched = annotations.files(slides)
    notes += unmatched

    def annotate(source: Tiles) -> list[str | None] | None:
        if (path := files.get(source.origin.id)) is None:
            return None
        classes, unclassed = annotations.label(path, source.places, source.origin.tile_level0, source.size)
        if unclassed:
            notes.append(f"{path.name} has {unclassed:,} region(s) without a class.")
        return classes

    return annotate


def _columns(
    sources: list[Tiles], tables: Labels, annotate: Annotator | None, notes: list[str]
) -> tuple[Column, Column, Column, Column]:
    """Facts are listed once for each patch and each class of a slide, and then spread over the rows."""
    facts: list[Facts] = []
    recorded: list[str | None] = []
    index = []
    for source in sources:
        if source.origin.patches is not None:
            listed = [_patch_facts(name, tables, source.patient, not annotate) for name in source.patch_names()]
            codes = np.arange(len(listed))
        else:
            own = tables.of(source.origin.id, source.patient) | {"slide": source.origin.id}
            classes = annotate(source) if annotate else _table_classes(source, tables, own.get("label"), notes)
            column = Column.of(classes or [None] * len(source.places))
            listed, codes = [own | {"label": name} for name in ("", *column.names)], column.codes + 1
        index.append(len(facts) + codes)
        facts += listed
        recorded += [source.patient] * len(listed)
    labels, patients, slides, parts = (Column.of([each.get(fact) for each in facts]) for fact in FACTS)
    rows = np.concatenate(index)
    return labels.take(rows), merged_patients(patients, recorded).take(rows), slides.take(rows), parts.take(rows)


def _table_classes(source: Tiles, tables: Labels, label: str | None, notes: list[str]) -> list[str | None]:
    if (tiles := tables.tiles.get(source.origin.id)) is None:
        return [label] * len(source.places)
    classes = [tiles.get((x, y)) for x, y in source.places.tolist()]
    if missing := len(tiles) - sum(name is not None for name in classes):
        notes.append(f"{missing:,} of the places labelled on {source.origin.id} are no tile's top-left corner.")
    return classes


def _patch_facts(name: str, tables: Labels, patient: str | None, labelled: bool) -> Facts:
    """Its class is its folder, and its split the nearest train, val or test folder, unless the tables say."""
    folders, split = PurePosixPath(name).parts[:-1], split_of(name)
    facts = {"split": split} if split and not tables.has_split else {}
    if not tables.has_labels and folders and not split_named(folders[-1]):
        facts["label"] = folders[-1]
    return facts | tables.of(name, patient) | ({} if labelled else {"label": ""})
