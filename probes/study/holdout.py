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
from slidewise.engine.training.runs.folder import ABOUT, TrainingFolder
from slidewise.probes.cohort.aligned import Tiles
from slidewise.probes.cohort.annotations import Annotations
from slidewise.probes.cohort.dataset import Dataset, Origin, Places
from slidewise.probes.cohort.identity import Item
from slidewise.probes.cohort.join import read_cohort
from slidewise.probes.cohort.labelling import label_tiles
from slidewise.probes.cohort.leakage import groups_of, rest_as_train, with_their_groups
from slidewise.probes.cohort.overlap import Used
from slidewise.probes.cohort.settings import Protocol
from slidewise.probes.cohort.splits import Split, design, sites_on_both_sides, stratified_folds, whole_sites
from slidewise.probes.cohort.table import Categorical, Cohort
from slidewise.probes.evaluation import check_probe
from slidewise.probes.mil.labelled import patch_folder
from slidewise.probes.solvers.settings import Probe, Robustness
from slidewise.probes.study.config import Data, Study
from slidewise.probes.study.leakage import keep_rows, sharing_with_held_out, sharing_with_trained

ItemKey = tuple[str, str]  # a slide's id and "", or the id of a feature file of patches and a patch's path

FOLDS = 5  # val and test are one each
UNKNOWN_SIZE = (2**31, 2**31)  # of a slide; annotations are checked against the true one once it is embedded
RUNS = "runs"
HELD = "held out.json"  # beside the runs, whose names have no space
FORMAT_VERSION = 1
TOO_FEW = "A study needs labelled patients (or else slides) for each of train, val and test, and there are too few."
UNCHECKED = (
    "Some of pretrain, val or test has no patient id. Copies of val and test were kept out of training, but other "
    "slides and patches of their patients could not be told, and would make these scores optimistic."
)


@dataclass(frozen=True)
class Holdout:
    """A study's split, and what it leaves for self-supervised training."""

    splits: dict[ItemKey, str]  # of the slides and patches that have a split
    corpus: Corpus  # what may be trained on
    statement: str
    warnings: tuple[str, ...] = ()
    used: Used = Used()  # what the runs train on, and the validation set that chooses their snapshots
    slides: tuple[Item, ...] = ()  # the inputs as a `mil` task finds them, where there are runs

    def applied(self, dataset: Dataset) -> Dataset:
        """The dataset with this split in place of its own."""
        assert dataset.places
        items, index = _items(dataset.places)
        splits = Categorical.of([self.splits.get(item) for item in items]).take(index)
        return replace(dataset, splits=splits, split_in_paths=False)

    def commit(self, study: Study, out: Path) -> None:
        """Refuse the runs that these tiles do not suit, before any is trained; and note val and test for later."""
        for name, (_, training) in study.runs.items():
            if training.batch > len(self.corpus):
                raise SlidewiseError(f"[runs.{name}]: batch is more than the {len(self.corpus):,} tiles to train on.")
            if training.positives_from == "spatial" and any(seen.patches for seen in self.corpus.sources):
                raise SlidewiseError(f"[runs.{name}]: spatial positives need slides, and there are patch images.")
            try:
                TrainingFolder(out / RUNS / name).check({"data": self.corpus.digest})
            except SlidewiseError as error:
                raise SlidewiseError(
                    f"{out / RUNS / name} was trained on other tiles than the study now allows: the inputs, their "
                    "patients or the supplied split have changed. Restore them, or delete it to train it again."
                ) from error
        held = [(*item, split) for item, split in self.splits.items() if split != "train"]
        with atomic_file(out / RUNS / HELD) as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, "held": held}).encode())


def annotations_of(data: Data) -> Annotations | None:
    """The annotations that a study's [data] names, if any."""
    return Annotations(data.annotations, data.min_cover, data.background) if data.annotations else None


def hold_out(study: Study, out: Path, observer: Observer) -> Holdout:
    """Split the study's labelled data, and find what is left to train on. `out` is the study's folder."""
    data = study.data

    def opened(inputs: tuple[str, ...], splits: tuple[str, ...]) -> Corpus:
        options = {"slide_mpp": data.slide_mpp, "kind": data.kind, "masks": data.masks, "observer": observer}
        return open_corpus(inputs, study.tiles, splits=splits, cache=out / "tiles", skip=[out], **options)  # type: ignore[arg-type]

    whole = opened(data.inputs, SPLITS)
    tiles = label_tiles(list(map(_tiles, whole.members)), data.labels, annotations_of(data), data, data.split_file)
    for sentence in tiles.describe():
        observer.note(sentence)
    assert tiles.places
    items, index = _items(tiles.places)
    held_earlier = _held_earlier(out / RUNS)
    earlier = Categorical.of([held_earlier.get(item) for item in items]).take(index)
    warnings: list[str] = []
    splits, how = _divide(tiles, study.seed, earlier, warnings)
    labelled = replace(tiles, splits=splits).take(np.flatnonzero(tiles.labels.codes >= 0))
    for name, probe in study.probes.items():  # what would stop a probe must stop the study before it trains
        try:
            check_probe(tiles_for(probe, labelled), probe)
        except SlidewiseError as error:
            among = ", on val and test" if isinstance(probe, Robustness) else ""
            raise SlidewiseError(f"[probes.{name}]{among}: {error}") from error

    first_rows = np.unique(index, return_index=True)[1]
    inputs = tiles.take(first_rows)  # a row for each slide and patch
    held = with_their_groups(tiles, splits.codes > 0)[first_rows]
    corpus = opened(data.pretrain, SPLITS[:1]) if data.pretrain else whole
    candidates: Cohort = inputs
    if data.pretrain:
        listed = [item for member in corpus.members for item in _tiles(member).items()]
        split_files = [Path(data.split_file)] if data.split_file else []
        candidates = read_cohort(listed, data.labels, data, split_files, with_labels=False, must_match=False).cohort
    allowed = ~sharing_with_held_out(candidates, corpus.members, inputs, whole.members, held)
    members = keep_rows(corpus.members, candidates, allowed)
    if not members:
        raise SlidewiseError("Nothing is left to train on: it all shares a file, slide or patient with val or test.")
    if data.max_tiles:
        members = [replace(member, chosen=sample(member, data.max_tiles)) for member in members]
    kept = Corpus(members, study.tiles, whole.failed | corpus.failed, corpus.notes)

    named = {item: split for item, split in zip(items, splits.take(first_rows).tolist(), strict=True) if split}
    if not study.runs:
        return Holdout(named, kept, how, tuple(warnings))
    lacks_patients = (candidates.patients.codes[allowed] < 0).any() or (inputs.patients.codes[held] < 0).any()
    saw = f"Self-supervised training saw {len(kept):,} tiles, none from val or test."
    if data.pretrain and lacks_patients:
        warnings.append(UNCHECKED)
    is_used = sharing_with_trained(inputs, whole.members, candidates, corpus.members, allowed)
    is_used |= with_their_groups(tiles, splits.codes == SPLITS.index("val"))[first_rows]
    slides = [slide for member in whole.members for slide in _slides_of(member)]
    used = Used(
        frozenset(slides[row].id for row in np.flatnonzero(is_used)),
        frozenset(candidates.take(np.flatnonzero(allowed)).all_patient_keys()),
    )
    distinct = {slide.id: slide for slide in slides}
    return Holdout(named, kept, f"{how} {saw}", tuple(warnings), used, tuple(distinct.values()))


def tiles_for(probe: Probe, dataset: Dataset) -> Dataset:
    """What a study's probe is given. Robustness has no split of its own, so it gets only tiles that no run saw."""
    if not isinstance(probe, Robustness):
        return dataset
    return dataset.take(np.union1d(dataset.splits.rows("val"), dataset.splits.rows("test")))


def _held_earlier(runs: Path) -> dict[ItemKey, str]:
    """It binds for as long as a run exists: one mended label would otherwise move the draw, and cost every run."""
    with suppress(OSError, KeyError, TypeError, ValueError):
        if any(runs.glob(f"*/{ABOUT}")):
            return {(name, patch): split for name, patch, split in json.loads((runs / HELD).read_bytes())["held"]}
    return {}


def _divide(tiles: Dataset, seed: int, earlier: Categorical, warnings: list[str]) -> tuple[Categorical, str]:
    """A supplied split is kept. A val or test that it lacks comes from its train, as it did `earlier` if it can."""
    rows = np.flatnonzero(tiles.labels.codes >= 0)
    labelled = tiles.take(rows)
    labelled.check_classes()
    if tiles.split_in_paths and len(tiles.splits.names) == 1 and (tiles.splits.codes == 0).all():
        tiles = tiles.without_unusable_path_split()
    how = ["supplied"] if tiles.splits.names else []
    if "train" not in tiles.splits.take(rows).names:
        tiles = rest_as_train(tiles)
        if how:
            how.append("train is what it does not name")
    groups = groups_of(tiles)
    codes = np.array([*map(SPLITS.index, tiles.splits.names), -1])[tiles.splits.codes]  # 0 is train
    lacking = [split for split in ("test", "val") if split not in tiles.splits.take(rows).names]
    pool = rows[codes[rows] == 0]
    if len(np.unique(groups[pool])) <= len(lacking):
        raise SlidewiseError(TOO_FEW)

    drawn = [earlier.rows(split) for split in lacking]
    if not all(np.isin(own, pool).any() for own in drawn):
        drawn = [pool[rows] for rows in _draw(tiles.take(pool), groups[pool], lacking, seed, warnings)]
    for split, own in zip(lacking, drawn, strict=False):
        codes[np.isin(groups, groups[own]) & (codes == 0)] = SPLITS.index(split)
    splits = Categorical(codes, SPLITS)
    if len(splits.take(rows).names) < len(SPLITS):
        raise SlidewiseError(TOO_FEW)
    for scored in ("val", "test"):  # what would stop the probes must stop the study before it trains
        design(replace(labelled, splits=splits.take(rows)), Protocol(score_on=scored))

    counts = [f"{len(np.unique(groups[rows][codes[rows] == code])):,} {split}" for code, split in enumerate(SPLITS)]
    if lacking:
        how.append(f"{' and '.join(reversed(lacking))} drawn at random, by class")
    if tiles.sites_named and not sites_on_both_sides(tiles, Split(splits.rows("train"), splits.rows("test"))):
        how.append("no site is in both train and test")
    return splits, f"The labelled {labelled.unit}s: {', '.join(counts)} ({'; '.join(how)})."


def _draw(pool: Cohort, groups: np.ndarray, lacking: list[str], seed: int, warnings: list[str]) -> list[np.ndarray]:
    """The rows of each lacking set. Where the user named the sites, the test set has sites of its own."""
    labels = pool.labels.codes
    sites = whole_sites(pool, warnings) if pool.sites_named and "test" in lacking else None
    if sites is None:
        return [fold.test for fold in stratified_folds(labels, None if pool.unit == "tile" else groups, FOLDS, seed)]
    rest, test = stratified_folds(labels, sites, FOLDS, seed)[0]
    val = stratified_folds(labels[rest], None if pool.unit == "tile" else groups[rest], FOLDS - 1, seed)[0].test
    return [test, rest[val]]


def _tiles(member: Member) -> Tiles:
    """As `from_store` will find them."""
    source = member.source
    record = Record(source.id, str(source.path), patient=source.patient)
    if not member.tissue:
        places = np.stack([np.arange(len(source.patches)), np.zeros(len(source.patches), int)], 1)
        return Tiles(Origin(source.id, record, patches=source.patches), [], [], places, UNKNOWN_SIZE)
    grid = member.tissue.lattice.grid(member.tissue.cells(member.tissue.blocks()[0]))
    width, height = map(round, grid.tile_level0)
    return Tiles(
        Origin(source.id, record, (width, height)), [], [], grid.coords, UNKNOWN_SIZE, member.fingerprint, source.split
    )


def _slides_of(member: Member) -> list[Item]:
    """The slide itself, or for each patch the folder that stands for its slide."""
    source = member.source
    if source.patches:
        return [Item(patch_folder(source.path, patch), patient=source.patient) for patch in source.patches]
    return [Item(source.id, patient=source.patient, fingerprint=member.fingerprint)]


def _items(places: Places) -> tuple[list[ItemKey], np.ndarray]:
    """The slides and patches, and which of them each row belongs to."""
    names = [[(origin.id, name) for name in origin.patches or [""]] for origin in places.origins]
    starts = np.cumsum([0, *map(len, names)])
    is_patches = np.array([origin.patches is not None for origin in places.origins])
    origin, number = places.table[:, :2].T
    return [item for own in names for item in own], starts[origin] + number * is_patches[origin]
