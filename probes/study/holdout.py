"""Divide a study's data before anything is trained, so that no encoder sees a patient that it is judged on."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from slidewise.engine.core.atomic import atomic_file
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Observer
from slidewise.engine.inputs.splits import SPLITS
from slidewise.engine.store.records import Record
from slidewise.engine.training.data.corpus import Corpus, open_corpus, sample
from slidewise.engine.training.data.members import Member
from slidewise.engine.training.folder import ABOUT, RunFolder
from slidewise.probes.cohort import splits
from slidewise.probes.cohort.aligned import Tiles
from slidewise.probes.cohort.annotations import Annotations
from slidewise.probes.cohort.dataset import Column, Dataset, Origin, Places
from slidewise.probes.cohort.labelling import describe
from slidewise.probes.cohort.settings import Protocol
from slidewise.probes.study.config import Data, Study
from slidewise.probes.study.leakage import Item, Known, allowed

FOLDS = 5  # val and test are one each
UNKNOWN_SIZE = (2**31, 2**31)  # of a slide; annotations are checked against the true one once it is embedded
RUNS, HELD, FORMAT_VERSION = "runs", "held out.json", 1  # a run's name has no space
TOO_FEW = "A study needs labelled patients (or else slides) for each of train, val and test, and there are too few."
UNCHECKED = (
    "Some of pretrain, val or test has no patient id. Copies of val and test were kept out of training, but other "
    "slides and patches of their patients could not be told, and would make these scores optimistic."
)


@dataclass(frozen=True)
class Holdout:
    splits: dict[Item, str]  # of the slides and patches that have one
    corpus: Corpus  # what may be trained on
    statement: str
    warnings: tuple[str, ...] = ()

    def applied(self, dataset: Dataset) -> Dataset:
        assert dataset.places
        items, index = _items(dataset.places)
        return replace(dataset, splits=Column.of([self.splits.get(item) for item in items]).take(index))

    def commit(self, study: Study, out: Path) -> None:
        """Refuse the runs that these tiles do not suit, before any is trained; and note val and test for later."""
        for name, (_, training) in study.runs.items():
            if training.batch > len(self.corpus):
                raise SlidewiseError(f"[runs.{name}]: batch is more than the {len(self.corpus):,} tiles to train on.")
            if training.positives_from == "spatial" and any(seen.patches for seen in self.corpus.sources):
                raise SlidewiseError(f"[runs.{name}]: spatial positives need slides, and there are patch images.")
            try:
                RunFolder(out / RUNS / name).check({"data": self.corpus.digest})
            except SlidewiseError as error:
                raise SlidewiseError(
                    f"{out / RUNS / name} was trained on other tiles than the study now allows: the inputs, their "
                    "patients or the supplied split have changed. Restore them, or delete it to train it again."
                ) from error
        held = [(*item, part) for item, part in self.splits.items() if part != "train"]
        with atomic_file(out / RUNS / HELD) as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, "held": held}).encode())


def annotations_of(data: Data) -> Annotations | None:
    return Annotations(data.annotations, data.min_cover, data.background) if data.annotations else None


def hold_out(study: Study, out: Path, observer: Observer) -> Holdout:
    data = study.data

    def opened(inputs: tuple[str, ...], parts: tuple[str, ...]) -> Corpus:
        options = {"slide_mpp": data.slide_mpp, "kind": data.kind, "masks": data.masks, "observer": observer}
        return open_corpus(inputs, study.tiles, splits=parts, cache=out / "tiles", skip=[out], **options)  # type: ignore[arg-type]

    whole = opened(data.inputs, SPLITS)
    sources = [_tiles(member) for member in whole.members]
    tiles = describe(sources, data.labels, annotations_of(data), data.label_column, data.split_file, [])
    assert tiles.places
    items, index = _items(tiles.places)
    earlier = _held_earlier(out / RUNS)
    parts, how = _divide(tiles, study.seed, Column.of([earlier.get(item) for item in items]).take(index))
    held = splits.with_their_patients({"held": parts.codes > 0}, tiles.patients, tiles.slides)["held"]
    corpus = opened(data.pretrain, SPLITS[:1]) if data.pretrain else whole
    inputs = Known(whole, data.labels)
    candidates = Known(corpus, data.labels) if data.pretrain else inputs
    members, nameless = allowed(candidates, inputs, {items[number] for number in np.unique(index[held])})
    if not members:
        raise SlidewiseError("Nothing is left to train on: it all shares a file, slide or patient with val or test.")
    if data.max_tiles:
        members = [replace(member, chosen=sample(member, data.max_tiles)) for member in members]
    kept = Corpus(members, study.tiles, whole.failed | corpus.failed, corpus.notes)
    first = np.unique(index, return_index=True)[1]
    named = {item: part for item, row in zip(items, first, strict=True) if (part := parts[row])}
    if not study.runs:
        return Holdout(named, kept, how)
    unchecked = data.pretrain and (nameless or (tiles.patients.codes[held] < 0).any())
    saw = f"Self-supervised training saw {len(kept):,} tiles, none from val or test."
    return Holdout(named, kept, f"{how} {saw}", (UNCHECKED,) if unchecked else ())


def _held_earlier(runs: Path) -> dict[Item, str]:
    """It binds for as long as a run exists: one mended label would otherwise move the draw, and cost every run."""
    with suppress(OSError, KeyError, TypeError, ValueError):
        if any(runs.glob(f"*/{ABOUT}")):
            return {(name, patch): part for name, patch, part in json.loads((runs / HELD).read_bytes())["held"]}
    return {}


def _divide(tiles: Dataset, seed: int, earlier: Column) -> tuple[Column, str]:
    """A supplied split is kept. The parts that it lacks come from its train part, as they did `earlier` if they can."""
    rows = np.flatnonzero(tiles.labels.codes >= 0)
    labelled = replace(tiles.take(rows), splits=Column(np.full(len(rows), -1)))
    labelled.check_classes()
    groups = splits.group_rows(len(tiles), [tiles.patients, tiles.slides])
    codes = np.array([*map(SPLITS.index, tiles.splits.names), -1])[tiles.splits.codes]
    how = ["supplied"] * bool(tiles.splits.names)
    if 0 not in codes[rows]:
        codes[(codes < 0) & ~np.isin(groups, groups[codes > 0])] = 0
        how += ["train is what it does not name"] * bool(how)
    lacking = [code for code in (2, 1) if code not in codes[rows]]
    pool = rows[codes[rows] == 0]
    if len(np.unique(groups[pool])) <= len(lacking):
        raise SlidewiseError(TOO_FEW)
    plan = splits.design(labelled, Protocol())
    drawn = [earlier.rows(SPLITS[code]) for code in lacking]
    if not all(np.isin(own, pool).any() for own in drawn):
        within = replace(plan, groups=np.unique(groups[pool], return_inverse=True)[1])
        drawn = [pool[fold.test] for fold in splits.folds(tiles.labels.codes[pool], within, FOLDS, seed)]
    for code, own in zip(lacking, drawn, strict=False):
        codes[np.isin(groups, groups[own]) & (codes == 0)] = code
    parts = Column(codes, SPLITS)
    if len(parts.take(rows).names) < len(SPLITS):
        raise SlidewiseError(TOO_FEW)
    for scored in ("val", "test"):  # what would stop the probes must stop the study before it trains
        splits.design(replace(labelled, splits=parts.take(rows)), Protocol(score_on=scored))
    counts = ", ".join(f"{len(np.unique(groups[rows][codes[rows] == n])):,} {part}" for n, part in enumerate(SPLITS))
    how += [f"{' and '.join(SPLITS[code] for code in lacking[::-1])} drawn at random, by class"] * bool(lacking)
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
