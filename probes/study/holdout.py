"""Divide a study's data before anything is trained, so that no encoder sees a patient that it is judged on."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from slidewise.engine.errors import SlidewiseError
from slidewise.engine.pipeline.report import Observer
from slidewise.engine.store.records import Record
from slidewise.engine.training.data.corpus import Corpus, open_corpus, sample
from slidewise.engine.training.data.members import Member
from slidewise.probes import splits
from slidewise.probes.annotations import Annotations
from slidewise.probes.dataset import Column, Dataset, Origin, Places
from slidewise.probes.settings import Protocol
from slidewise.probes.stored import Tiles, describe
from slidewise.probes.study.config import Data, Study

PARTS = ("train", "val", "test")
FOLDS = 5  # val and test are one each
UNKNOWN_SIZE = (2**31, 2**31)  # of a slide; annotations are checked against the true one once it is embedded

Item = tuple[str, str]  # a slide's id and "", or a part's id and a patch's path


@dataclass(frozen=True)
class Holdout:
    parts: dict[Item, str]  # of the slides and patches that have one
    corpus: Corpus  # what may be trained on
    statement: str

    def applied(self, dataset: Dataset) -> Dataset:
        assert dataset.places
        items, index = _items(dataset.places)
        return replace(dataset, parts=Column.of([self.parts.get(item) for item in items]).take(index))


def annotations_of(data: Data) -> Annotations | None:
    return Annotations(data.annotations, data.min_cover, data.background) if data.annotations else None


def hold_out(study: Study, out: Path, observer: Observer) -> Holdout:
    data = study.data

    def opened(inputs: tuple[str, ...], parts: tuple[str, ...]) -> Corpus:
        options = {"slide_mpp": data.slide_mpp, "kind": data.kind, "masks": data.masks, "observer": observer}
        return open_corpus(inputs, study.tiles, splits=parts, cache=out / "tiles", skip=[out], **options)  # type: ignore[arg-type]

    whole = opened(data.inputs, PARTS)
    sources = [_tiles(member) for member in whole.members]
    tiles = describe(sources, data.labels, annotations_of(data), data.label_column, data.split_file, [])
    parts, how = _divide(tiles, study.seed)
    held = splits.with_their_patients({"held": parts.codes > 0}, tiles.patients, tiles.slides)["held"]
    assert tiles.places
    items, index = _items(tiles.places)
    held_items = {items[number] for number in np.unique(index[held])}
    corpus = opened(data.pretrain, PARTS[:1]) if data.pretrain else whole
    held_marks = {member.fingerprint for member in whole.members if (member.source.id, "") in held_items}
    held_patients = set(tiles.patients.take(np.flatnonzero(held)).names)

    members = []
    for member in corpus.members:
        source = member.source
        patches = tuple(name for name in source.patches if (source.id, name) not in held_items)
        barred = member.fingerprint in held_marks or source.patient in held_patients
        if not barred and (patches or not source.patches):
            chosen = sample(member, data.max_tiles) if data.max_tiles else member.chosen
            members.append(replace(member, source=replace(source, patches=patches), chosen=chosen))
    if not members:
        raise SlidewiseError("Nothing is left to train on: every slide of pretrain is of a val or test patient.")
    kept = Corpus(members, study.tiles, whole.failed | corpus.failed, corpus.notes)
    first = np.unique(index, return_index=True)[1]
    named = {item: part for item, row in zip(items, first, strict=True) if (part := parts[row])}
    return Holdout(named, kept, f"{how} Self-supervised training saw {len(kept):,} tiles, none from val or test.")


def _divide(tiles: Dataset, seed: int) -> tuple[Column, str]:
    """A supplied split is kept, and the parts that it lacks are drawn from its train part."""
    rows = np.flatnonzero(tiles.labels.codes >= 0)
    labelled = tiles.take(rows)
    labelled.check_classes()
    plan = splits.design(labelled, Protocol())
    codes = np.zeros(len(tiles.labels.codes), int)
    if plan.supplied:
        codes = np.array([*map(PARTS.index, tiles.parts.names), -1])[tiles.parts.codes]
    groups = splits.group_rows(len(codes), [tiles.patients, tiles.slides])
    lacking = [code for code in (2, 1) if code not in codes[rows]]
    pool = rows[codes[rows] == 0]
    if len(np.unique(groups[pool])) <= len(lacking):
        raise SlidewiseError(f"A study needs labelled {plan.unit}s for each of train, val and test; there are too few.")
    if lacking:
        within = replace(plan, groups=np.unique(groups[pool], return_inverse=True)[1], supplied=None)
        folds = splits.folds(tiles.labels.codes[pool], within, FOLDS, seed)
        for code, fold in zip(lacking, folds, strict=False):
            codes[np.isin(groups, groups[pool[fold.test]]) & (codes == 0)] = code
    parts = Column(codes, PARTS)
    for scored in ("val", "test"):  # what would stop the probes must stop the study before it trains
        if not splits.design(replace(labelled, parts=parts.take(rows)), Protocol(score_on=scored)).supplied:
            raise SlidewiseError(f"The labelled {plan.unit}s are too few to divide into train, val and test.")
    counts = ", ".join(f"{len(np.unique(groups[rows][codes[rows] == n])):,} {part}" for n, part in enumerate(PARTS))
    drawn = f"{' and '.join(PARTS[code] for code in lacking[::-1])} drawn at random, by class"
    how = ["supplied"] * bool(plan.supplied) + [drawn] * bool(lacking)
    return parts, f"The labelled {plan.unit}s: {counts} ({'; '.join(how)})."


def _tiles(member: Member) -> Tiles:
    """As `from_store` will find them."""
    source = member.source
    record = Record(source.id, str(source.path), patient=source.patient)
    if not member.tissue:
        places = np.stack([np.arange(len(source.patches)), np.zeros(len(source.patches), int)], 1)
        return Tiles(Origin(source.id, record, patches=source.patches), [], [], places, UNKNOWN_SIZE)
    grid = member.tissue.lattice.grid(member.tissue.cells(member.tissue.blocks()[0]))
    width, height = map(round, grid.tile_level0)
    return Tiles(Origin(source.id, record, (width, height)), [], [], grid.coords, UNKNOWN_SIZE)


def _items(places: Places) -> tuple[list[Item], np.ndarray]:
    """The slides and patches, and which of them each row belongs to."""
    names = [[(origin.id, name) for name in origin.patches or [""]] for origin in places.origins]
    starts = np.cumsum([0, *map(len, names)])
    is_part = np.array([origin.patches is not None for origin in places.origins])
    origin, number = places.table[:, 0], places.table[:, 1]
    return [item for own in names for item in own], starts[origin] + number * is_part[origin]
