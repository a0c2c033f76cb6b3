"""The labelled slides of a store as bags, each with its row of the cohort."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import some
from slidewise.engine.inputs.source import part_of
from slidewise.engine.inputs.splits import split_of
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.records import Record
from slidewise.engine.store.store import Store
from slidewise.probes.cohort.dataset import Dataset, FittedOn
from slidewise.probes.cohort.folds import Fold, nested_folds
from slidewise.probes.cohort.identity import Item
from slidewise.probes.cohort.join import NO_LABEL_COLUMN, read_cohort
from slidewise.probes.cohort.label_tables import Tables, table_sources
from slidewise.probes.cohort.leakage import groups_of
from slidewise.probes.cohort.overlap import Used, trained_rows, with_trained_patients
from slidewise.probes.cohort.settings import TableOptions
from slidewise.probes.cohort.splits import Design
from slidewise.probes.cohort.table import Categorical, Cohort
from slidewise.probes.cohort.targets import Target
from slidewise.probes.mil.bags import Bag, Piece
from slidewise.probes.mil.checks import check_folds, check_target
from slidewise.probes.mil.settings import BagKind, Mil

MAX_STRATA = 4  # of values
STRATUM_BAGS = 10

Pieces = Mapping[str, Mapping[str, list[Piece]]]  # by encoder, then by slide


@dataclass(frozen=True)
class LabelledBags:
    """Row i of `dataset` is bag i of every encoder. Its `slides` name the bags, and its matrices have no columns."""

    store: Store
    dataset: Dataset
    bags: Mapping[str, Sequence[Bag]]
    kind: BagKind
    supplied: Mapping[str, Categorical]  # for each supplied split, by name, whether a bag is train, val or test
    options: TableOptions = TableOptions()  # how the tables were read
    testable: np.ndarray | None = None  # (N,) bool: the bags that may be tested. None allows all

    @property
    def truths(self) -> np.ndarray:
        """(N,) class numbers, (N,) values, or (N, 2) times and events."""
        data = self.dataset
        if data.values is None:
            return data.labels.codes
        return data.values if data.events is None else np.column_stack([data.values, data.events])


def slides_of(file: SlideFeatures, record: Record | None) -> Iterator[tuple[str, Piece]]:
    """A slide is itself. Among patches, each folder stands for a slide."""
    if not file.holds_patches:
        yield file.id, Piece(file)
        return
    folders = defaultdict(list)
    for row, path in enumerate(file.paths or ()):
        folders[patch_folder(record.source if record else "", path)].append(row)
    for name, rows in folders.items():
        yield name, Piece(file, np.array(rows))


def patch_folder(source: str | Path, patch: str) -> str:
    """The name of the folder that stands for a patch's slide. `patch` is its path below the input `source`."""
    return str(PurePosixPath(Path(source).name, patch).parent)


def gather(
    store: Store,
    tables: Tables,
    encoders: Sequence[str],
    kind: BagKind = "slide",
    options: TableOptions = TableOptions(),
    split_files: Sequence[Path] = (),
    target: Target = Target(),
    untested: Used = Used(),
) -> LabelledBags:
    """The labelled slides that every encoder has. The dataset's notes say what was left out, and why.

    Args:
        store: The features.
        tables: The label tables.
        encoders: Their folders in the store.
        kind: Whether a bag is a slide, or all of a patient's slides.
        options: Which columns are read, and how classes are renamed.
        split_files: Split files in CLAM's form, each of which becomes one fold.
        target: Whether the tables give classes, values or survival.
        untested: The slides and patients that must not be tested.
    """
    tables = table_sources(tables)
    if not tables:
        raise SlidewiseError("No slide has a label: give --labels TABLE.")
    records = store.records()
    items, pieces = _slides(store, records, encoders)
    joined = read_cohort(items, tables, options, split_files, target=target)
    if not joined.has_label_column:
        raise SlidewiseError(NO_LABEL_COLUMN)
    if joined.tile_labels:
        raise SlidewiseError("The table labels tiles, by x and y. `mil` takes one label for each slide or patient.")

    rows, notes = _usable(joined.cohort, pieces, records)
    slides = joined.cohort.take(rows).noting(*notes).without_unusable_path_split(scored=["test"])
    supplied = {name: splits.take(rows) for name, splits in joined.supplied.items()}
    if slides.split_in_paths:
        supplied = {"the folders": slides.splits}
    cohort = slides
    members = [[row] for row in range(len(slides))]
    if kind == "patient":
        cohort, members = _by_patient(slides)
        supplied = {
            name: splits.take(_shared(splits.codes, members, cohort, "split")) for name, splits in supplied.items()
        }
    check_target(cohort)

    bags: dict[str, list[Bag]] = {}
    made_by = {}
    trained_on = {}
    for encoder, own in pieces.items():
        contents = [[piece for row in bag for piece in own[slides.slides[row] or ""]] for bag in members]
        bags[encoder] = [Bag(cohort.slides[number] or "", content) for number, content in enumerate(contents)]
        files = [piece.file for content in contents for piece in content]
        made_by[encoder] = FittedOn.of(*files)
        trained = np.array([any(map(was_seen_by_encoder, content)) for content in contents])
        trained = with_trained_patients(cohort, trained, files)
        if trained.any():
            trained_on[encoder] = trained
    used = {piece.file.id for bag in bags[encoders[0]] for piece in bag.pieces}
    cohort = cohort.noting(*store.warnings(used))
    no_columns = dict.fromkeys(encoders, np.empty((len(cohort), 0)))
    dataset = Dataset(
        **vars(cohort), features=no_columns, source=store.root.resolve().name, made_by=made_by, trained_on=trained_on
    )
    is_used = untested.rows_of(joined.cohort)[rows]  # a slide without a label still gives its patient away
    testable = np.array([not is_used[bag].any() for bag in members])
    return LabelledBags(store, dataset, bags, kind, supplied, options, testable)


def make_folds(bags: LabelledBags, settings: Mil) -> tuple[Design, list[Fold]]:
    """The `nested_folds` that these settings ask for, checked for the target."""
    data = bags.dataset
    hint = data.measurement_hint()
    try:
        plan, folds = nested_folds(
            data,
            bags.supplied,
            kind=bags.kind,
            count=settings.folds,
            held_out=settings.held_out,
            seed=settings.seed,
            strata=_strata(data),
            testable=bags.testable,
        )
    except SlidewiseError as error:
        if hint:
            raise SlidewiseError(f"{hint} As classes, they cannot be split. {error}") from error
        raise
    hints = [Notice("numbers-as-classes", hint)] if hint else []
    return replace(plan, warnings=(*hints, *plan.warnings, *check_folds(data, folds, settings.sensitivity))), folds


def _strata(bags: Cohort) -> np.ndarray:
    """What the folds keep in proportion: the classes, the quartiles of a value, or censored, early and late events."""
    if bags.values is None:
        return bags.labels.codes
    if bags.events is None:
        count = int(np.clip(len(bags) // STRATUM_BAGS, 1, MAX_STRATA))
        strata = np.searchsorted(np.quantile(bags.values, np.arange(1, count) / count), bags.values)
    else:
        event_times = bags.values[bags.events]
        is_late = (bags.values > np.median(event_times)) & (len(event_times) >= 2 * STRATUM_BAGS)
        strata = bags.events * (1 + is_late)
    return np.unique(strata, return_inverse=True)[1]


def _slides(store: Store, records: Mapping[str, Record], encoders: Sequence[str]) -> tuple[list[Item], Pieces]:
    """Every slide of the store, those without features included, and the features of those that have them."""
    patients = {name: record.patient for name, record in records.items() if not part_of(name)}
    fingerprints = {}
    pieces: dict[str, dict[str, list[Piece]]] = {encoder: defaultdict(list) for encoder in encoders}
    for encoder in encoders:
        for file in store.slides(encoder):
            record = records.get(file.id)
            if not file.holds_patches:
                fingerprints[file.id] = file.provenance["fingerprint"]
            for name, piece in slides_of(file, record):
                patients[name] = record.patient if record else None
                pieces[encoder][name] += [piece] if len(piece) else []
    items = [
        Item(name, patient=patient, split=split_of(name, is_slide=True), fingerprint=fingerprints.get(name))
        for name, patient in sorted(patients.items())
    ]
    return items, pieces


def was_seen_by_encoder(piece: Piece) -> bool:
    """Whether any of these tiles was in the encoder's self-supervised training."""
    return bool(trained_rows(piece.file)[slice(None) if piece.rows is None else piece.rows].any())


def _usable(cohort: Cohort, pieces: Pieces, records: Mapping[str, Record]) -> tuple[np.ndarray, list[str]]:
    """The rows that have both a label and tiles, and warnings that name the others."""
    usable = []
    is_labelled = cohort.is_labelled
    left_out: dict[str, list[str]] = {"no label": [], "no tiles, so an empty bag": [], "no features": []}
    for row in range(len(cohort)):
        name = cohort.slides[row] or ""
        lacking = [encoder for encoder, slides in pieces.items() if not slides.get(name)]
        record = records.get(name) or Record(name, "")
        if not is_labelled[row]:
            if not lacking:
                left_out["no label"].append(name)
        elif not lacking:
            usable.append(row)
        elif record.status == "empty" or name in pieces[lacking[0]]:
            left_out["no tiles, so an empty bag"].append(f"{name} ({record.reason})" if record.reason else name)
        else:
            left_out["no features"].append(f"{name} ({record.reason or f'not embedded by {lacking[0]}'})")
    notes = [f"Left out, for having {why}: {len(own):,} slide(s), {some(own)}." for why, own in left_out.items() if own]
    if not usable:
        raise SlidewiseError(" ".join(["No slide has both a label and tiles.", *cohort.notes, *notes]))
    unfinished = [name for name, record in records.items() if part_of(name) and record.status != "done"]
    if unfinished:
        notes.append(f"Bags may lack patches, since these parts of the store are not done: {some(unfinished)}.")
    return np.array(usable), notes


def _by_patient(slides: Cohort) -> tuple[Cohort, list[list[int]]]:
    """A row for each patient, and the rows of `slides` that each has."""
    unknown = slides.slides.take(np.flatnonzero(slides.patients.codes < 0)).names
    if unknown:
        raise SlidewiseError(f"--bag patient needs a column patient_id, and these slides have none: {some(unknown)}.")
    by_patient = defaultdict(list)
    for row, patient in enumerate(slides.patients.tolist()):
        by_patient[patient].append(row)
    members = list(by_patient.values())
    first_rows = np.array([rows[0] for rows in members])
    cohort = slides.take(first_rows)
    # Any of a patient's slides may be a copy of another patient's, and the two must then stay together.
    groups = groups_of(slides)[first_rows]
    copies = Categorical.of(np.where(np.bincount(groups)[groups] > 1, groups, None))
    cohort = replace(cohort, slides=cohort.patients, copies=copies)
    _shared(slides.truth_codes(), members, cohort, "label")
    return cohort, members


def _shared(codes: np.ndarray, members: list[list[int]], bags: Cohort, what: str) -> np.ndarray:
    """A slide of each bag that can speak for all. Refuses a bag whose slides differ in their `codes`."""
    mixed = [bags.slides[number] for number, rows in enumerate(members) if len(set(codes[rows])) > 1]
    if mixed:
        raise SlidewiseError(f"These patients' slides differ in their {what}, so are not one bag: {some(mixed)}.")
    return np.array([rows[0] for rows in members])
