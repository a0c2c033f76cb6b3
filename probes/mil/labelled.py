"""A store and its label tables as bags, each with a class and a patient."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import some
from slidewise.engine.inputs.source import part_of
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.records import Record
from slidewise.engine.store.store import Store
from slidewise.probes.cohort.dataset import MAX_CLASSES, Column, Dataset, FittedOn
from slidewise.probes.cohort.folds import Fold, nested_folds
from slidewise.probes.cohort.labels import Facts, Labels, read_labels
from slidewise.probes.cohort.overlap import trained_patients, trained_rows
from slidewise.probes.cohort.splits import Design, merged_patients, with_their_patients
from slidewise.probes.mil.bags import Bag, Piece
from slidewise.probes.mil.settings import BagKind, Mil


@dataclass(frozen=True)
class LabelledBags:
    """Row i of `dataset` is bag i of every encoder. Its `slides` name the bags, and its matrices have no columns."""

    store: Store
    dataset: Dataset
    bags: Mapping[str, Sequence[Bag]]
    kind: BagKind
    supplied: Mapping[str, Column]  # for each supplied split, by name, the part of each bag


def slides_of(file: SlideFeatures, record: Record | None) -> Iterator[tuple[str, Piece]]:
    """A slide is itself. Among patches, each folder stands for a slide."""
    if not file.holds_patches:
        yield file.id, Piece(file)
        return
    folders, top = defaultdict(list), Path(record.source).name if record else ""
    for row, path in enumerate(file.paths or ()):
        folders[str(PurePosixPath(top, path).parent)].append(row)
    yield from ((name, Piece(file, np.array(rows))) for name, rows in folders.items())


def gather(
    store: Store,
    tables: Sequence[Path],
    encoders: Sequence[str],
    kind: BagKind = "slide",
    label_column: str | None = None,
    split_files: Sequence[Path] = (),
) -> LabelledBags:
    """The labelled slides that every encoder has. The dataset's notes say what was left out, and why."""
    if not tables:
        raise SlidewiseError("No slide has a label: give --labels TABLE.")
    records = store.records()
    recorded = {name: record.patient for name, record in records.items() if not part_of(name)}
    pieces: dict[str, dict[str, list[Piece]]] = {encoder: defaultdict(list) for encoder in encoders}
    for encoder in encoders:
        for file in store.slides(encoder):
            for name, piece in slides_of(file, record := records.get(file.id)):
                recorded[name] = record.patient if record else None
                pieces[encoder][name] += [piece] * bool(len(piece))

    read = [read_labels(tables, recorded, (), label_column, file) for file in [*split_files] or (None,)]
    facts = {name: read[0].of(name, patient) for name, patient in sorted(recorded.items())}
    notes = list(dict.fromkeys(note for labels in read for note in labels.notes))
    names = _usable(read[0], facts, pieces, records, notes)
    notes += _unfinished_patches(records)
    patients = merged_patients(Column.of([facts[name].get("patient") for name in names]), [*map(recorded.get, names)])
    members = _by_patient(names, patients) if kind == "patient" else {name: [n] for n, name in enumerate(names)}

    def column(labels: Labels, fact: str) -> Column:
        stated = [labels.of(name, recorded[name]).get(fact) for name in names]
        values = {bag: {stated[row] for row in rows} for bag, rows in members.items()}
        if mixed := [bag for bag, found in values.items() if len(found) > 1]:
            raise SlidewiseError(f"These patients' slides differ in their {fact}, so are not one bag: {some(mixed)}.")
        return Column.of([found.pop() for found in values.values()])

    bags = {
        encoder: [Bag(bag, [piece for row in rows for piece in own[names[row]]]) for bag, rows in members.items()]
        for encoder, own in pieces.items()
    }
    seen = {encoder: np.array([any(map(_was_seen, bag.pieces)) for bag in own]) for encoder, own in bags.items()}
    patients = patients.take(np.array([rows[0] for rows in members.values()]))
    for encoder, own in bags.items():
        seen[encoder] |= trained_patients((piece.file for bag in own for piece in bag.pieces), patients)
    dataset = Dataset(
        dict.fromkeys(encoders, np.empty((len(members), 0))),
        column(read[0], "label"),
        patients,
        Column.of(members),
        Column(np.full(len(members), -1)),
        notes=tuple(notes),
        made_by={encoder: FittedOn.of(*(bag.pieces[0].file for bag in own)) for encoder, own in bags.items()},
        trained_on=with_their_patients(seen, patients),
    )
    if not 2 <= len(classes := dataset.labels.names) <= MAX_CLASSES:
        raise SlidewiseError(
            f"The labelled slides with tiles have {len(classes):,} class{'es' * (len(classes) > 1)} "
            f"({some(classes)}), and 2 to {MAX_CLASSES} are needed."
        )
    sources = [str(file) for file in split_files] or ["the column split"]
    supplied = {name: column(each, "split") for name, each in zip(sources, read, strict=True) if each.has_split}
    return LabelledBags(store, dataset, bags, kind, supplied)


def make_folds(bags: LabelledBags, settings: Mil) -> tuple[Design, list[Fold]]:
    """They depend on the labels, the patients and the seed only, so every encoder and model gets the same."""
    return nested_folds(bags.dataset, dict(bags.supplied), bags.kind, settings.folds, settings.held_out, settings.seed)


def _was_seen(piece: Piece) -> bool:
    return bool(trained_rows(piece.file)[slice(None) if piece.rows is None else piece.rows].any())


def _usable(
    labels: Labels,
    facts: Mapping[str, Facts],
    pieces: Mapping[str, Mapping[str, list[Piece]]],
    records: Mapping[str, Record],
    notes: list[str],
) -> list[str]:
    if not labels.has_labels:
        raise SlidewiseError("No table has a column named label or class: name the one to use with --label-column.")
    if labels.tiles:
        raise SlidewiseError("The table labels tiles, by x and y. `mil` takes one label for each slide or patient.")
    usable, unlabelled, empty, absent = [], [], [], []
    for name, own in facts.items():
        lacking = [encoder for encoder, slides in pieces.items() if not slides.get(name)]
        record = records.get(name) or Record(name, "")
        if "label" not in own:
            unlabelled += [name] * (not lacking)
        elif not lacking:
            usable.append(name)
        elif record.status == "empty" or name in pieces[lacking[0]]:
            empty.append(f"{name} ({record.reason})" if record.reason else name)
        else:
            absent.append(f"{name} ({record.reason or f'not embedded by {lacking[0]}'})")
    for left_out, why in ((unlabelled, "no label"), (empty, "no tiles, so an empty bag"), (absent, "no features")):
        if left_out:
            notes.append(f"Left out, for having {why}: {len(left_out):,} slide(s), {some(left_out)}.")
    if not usable:
        raise SlidewiseError(" ".join(["No slide has both a label and tiles.", *notes]))
    return usable


def _unfinished_patches(records: Mapping[str, Record]) -> list[str]:
    parts = [name for name, record in records.items() if part_of(name) and record.status != "done"]
    return [f"Bags may lack patches, since these parts of the store are not done: {some(parts)}."] if parts else []


def _by_patient(names: Sequence[str], patients: Column) -> dict[str, list[int]]:
    members = defaultdict(list)
    for row in range(len(names)):
        members[patients[row] or ""].append(row)
    if unknown := [names[row] for row in members.get("", ())]:
        raise SlidewiseError(f"--bag patient needs a column patient_id, and these slides have none: {some(unknown)}.")
    return members
