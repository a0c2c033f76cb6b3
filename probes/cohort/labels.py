"""Label tables and split files, matched to slides, patches or patients by exact text."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.tables import Row, column_name, read_table
from slidewise.engine.core.text import some
from slidewise.engine.inputs.columns import PATH as PATH_COLUMNS
from slidewise.engine.inputs.splits import SPLIT_WORDS
from slidewise.engine.slides.base import number
from slidewise.probes.cohort.dataset import part_name
from slidewise.probes.cohort.names import Names

SLIDE_COLUMNS = ("slide_id", "slide", "filename", *PATH_COLUMNS)
PATCH_COLUMNS = ("path", "filename", "patch", "image")
PATIENTS = ("patient_id", "patient", "case_id", "case")
LABEL_COLUMNS = ("label", "class")
NO_LABEL = ("", "na", "n/a", "#n/a", "nan", "null")  # `none` and `-` can be classes
TICKS = {"true": True, "1": True, "false": False, "0": False, "": False}

Facts = dict[str, str]  # some of: label, patient, slide, split


@dataclass
class Labels:
    """What the tables say."""

    items: dict[str, Facts] = field(default_factory=lambda: defaultdict(dict))  # by slide or patch
    patients: dict[str, Facts] = field(default_factory=lambda: defaultdict(dict))
    tiles: dict[str, dict[tuple[int, int], str]] = field(default_factory=lambda: defaultdict(dict))  # labels by x, y
    notes: list[str] = field(default_factory=list)
    has_labels: bool = False
    has_split: bool = False

    def of(self, item: str, recorded_patient: str | None = None) -> Facts:
        """A slide's or patch's own facts, over those of its patient."""
        own = self.items.get(item, {})
        inherited = (self.patients.get(name or "", {}) for name in (recorded_patient, own.get("patient")))
        facts = {"patient": recorded_patient} if recorded_patient else {}
        for each in (*inherited, own):
            facts |= each
        return facts


def read_labels(
    tables: Sequence[Path],
    slides: Mapping[str, str | None],
    patches: Collection[str] = (),
    label_column: str | None = None,
    split_file: Path | None = None,
    holder: str = "the store",
) -> Labels:
    """Join tables of slides, tiles, patches or patients. `slides` gives each slide's recorded patient, if any."""
    labels, names = Labels(), Names([*slides, *patches])
    keys = (*(PATCH_COLUMNS if patches else ()), *SLIDE_COLUMNS)
    label_columns = (column_name(label_column),) if label_column else LABEL_COLUMNS
    read = [(path, read_table(path, tuple(dict.fromkeys((*keys, *PATIENTS))))) for path in tables]
    for path, rows in read:
        if not rows:
            raise SlidewiseError(f"{path} has no rows below its header.")
    for path, rows in sorted(read, key=lambda table: not _column(table[1][0], keys)):  # patients' tables last
        label = _column(rows[0], label_columns)
        labels.has_labels |= label is not None
        if key := _column(rows[0], keys):
            unmatched = _add_items(labels, rows, key, label, names)
        else:
            known = {*slides.values(), *(facts.get("patient") for facts in labels.items.values())}
            unmatched = _add_patients(labels, rows, label, known)
        _report(labels, path, unmatched, len(rows), names, holder)
    if label_column and not labels.has_labels:
        columns = [name for _, rows in read for name in rows[0].cells if name]
        raise SlidewiseError(f"No table has a column {label_column}. Their columns: {some(columns, 20) or 'none'}.")
    if split_file is not None:
        _add_split_file(labels, split_file, names, holder)
    stated = [*labels.items.values(), *labels.patients.values()]
    labels.has_split = any("split" in facts for facts in stated)
    labels.notes += _lookalikes([*slides.values(), *(facts.get("patient") for facts in stated)])
    labels.notes += _overruled(labels, slides)
    said = [facts.get("label") for facts in stated]
    check_spelling({*filter(None, said), *(label for tiles in labels.tiles.values() for label in tiles.values())})
    return labels


def check_spelling(classes: Iterable[str]) -> None:
    """Two spellings of one class would be scored as two."""
    seen: dict[str | float, str] = {}
    for name in sorted(classes):
        key = _loose(name) if math.isnan(value := number(name)) or "_" in name else value
        if (other := seen.setdefault(key, name)) != name:
            raise SlidewiseError(f"The classes {other!r} and {name!r} differ only in spelling: make them the same.")


def _loose(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _lookalikes(patients: Iterable[str | None]) -> list[str]:
    """Ids are matched exactly, so one patient spelt in two ways could be on both sides of a split."""
    seen: dict[str, str] = {}
    twins = [
        f"{other!r} and {name!r}"
        for name in sorted(set(filter(None, patients)))
        if (other := seen.setdefault(_loose(name), name)) != name
    ]
    return [f"These count as different patients, though only their spelling differs: {some(twins)}."] if twins else []


def _overruled(labels: Labels, recorded: Mapping[str, str | None]) -> Iterator[str]:
    """A cancer patient may have a normal slide, but two tables that disagree may as well be a mistake."""
    for fact in ("label", "split"):
        differing = []
        for item, own in labels.items.items():
            patient = labels.patients.get(own.get("patient") or recorded.get(item) or "", {})
            if fact in own and patient.get(fact, own[fact]) != own[fact]:
                differing.append(item)
        if differing:
            yield f"These keep their own {fact}, which is not their patient's: {some(differing)}."


def _column(row: Row, choices: Iterable[str]) -> str | None:
    """`PatientID` is `patient_id`: a patient column that went unseen would let a split leak."""
    present = {name.replace("_", ""): name for name in row.cells}
    return next((present[bare] for choice in choices if (bare := choice.replace("_", "")) in present), None)


def _facts(row: Row, label: str | None) -> Facts:
    facts = {}
    if label and row.cells[label].lower() not in NO_LABEL:
        facts["label"] = row.cells[label]
    if row.cells.get("split", "").lower() not in NO_LABEL:
        facts["split"] = part_name(row.cells["split"], row.place)
    return facts


def _add(known: Facts, facts: Facts, subject: str, place: str) -> None:
    for fact, value in facts.items():
        if value and known.setdefault(fact, value) != value:
            raise SlidewiseError(f"{place} gives {subject} the {fact} {value!r}, after {known[fact]!r} elsewhere.")


def _add_items(labels: Labels, rows: list[Row], key: str, label: str | None, names: Names) -> list[str]:
    first = rows[0]
    ids = {"patient": _column(first, PATIENTS), "slide": _column(first, ("slide_id", "slide"))}
    if not ids["patient"] and (unread := [name for name in first.cells if name.startswith(("patient", "case_"))]):
        labels.notes.append(f"The column {unread[0]} is not read. If it holds the patients, name it patient_id.")
    by_tile = {"x", "y"} <= first.cells.keys() and key not in PATCH_COLUMNS
    unmatched = []
    called: dict[str, str] = {}
    for row in rows:
        if (item := names.find(text := row.cells[key], row.place, key in (*PATCH_COLUMNS, *PATH_COLUMNS))) is None:
            unmatched.append(text)
            continue
        if "/" in text and item != text and called.setdefault(item, text) != text:
            raise SlidewiseError(f"{row.place}: both {called[item]!r} and {text!r} would be {item}.")
        facts = _facts(row, label) | {fact: row.cells[name] for fact, name in ids.items() if name and name != key}
        name = facts.pop("label", None) if by_tile else None
        if name and labels.tiles[item].setdefault(corner := _corner(row), name) != name:
            raise SlidewiseError(f"{row.place} gives the tile of {item} at {corner} a second label, {name!r}.")
        _add(labels.items[item], facts, item, row.place)
    return unmatched


def _corner(row: Row) -> tuple[int, int]:
    x, y = (row.cells[axis].removesuffix(".0") for axis in "xy")
    if not (x.isdecimal() and y.isdecimal() and len(x + y) < 20):
        raise SlidewiseError(f"{row.place}: x and y must be whole level-0 pixels, not {x!r} and {y!r}.")
    return int(x), int(y)


def _add_patients(labels: Labels, rows: list[Row], label: str | None, known: Collection[str | None]) -> list[str]:
    key, unmatched = _column(rows[0], PATIENTS) or "", []
    for row in rows:
        if (patient := row.cells[key]) in known:
            _add(labels.patients[patient], _facts(row, label), patient, row.place)
        else:
            unmatched.append(patient)
    return unmatched


def _add_split_file(labels: Labels, path: Path, names: Names, holder: str) -> None:
    """CLAM's two forms: a column of ids for each part, or a row for each id with True under its part."""
    rows = read_table(path, ("train", "training"))
    columns = {name: part for name, part in SPLIT_WORDS.items() if rows and name in rows[0].cells}
    ticked = len(rows) > 1 and all(row.cells[name].lower() in TICKS for row in rows for name in columns)
    entries = []
    for row in rows:
        subject = row.cells.get(
            _column(row, SLIDE_COLUMNS) or next((name for name in row.cells if name not in columns), ""), ""
        )
        for name, part in columns.items():
            if (cell := row.cells[name]) and (not ticked or TICKS[cell.lower()]):
                entries.append((subject if ticked else cell, part, row.place))
    if entries and all(text.lower() in SPLIT_WORDS for text, _, _ in entries):
        raise SlidewiseError(f"{path} has no columns train and test. Give a table with a column split to --labels.")
    unmatched, matched_parts = [], set()
    for text, part, place in entries:
        if (item := names.find(text, place)) is None:
            unmatched.append(text)
        else:
            _add(labels.items[item], {"split": part}, item, place)
            matched_parts.add(part)
    _report(labels, path, unmatched, len(entries), names, holder)
    for part in ("train", "test"):  # else another part, or another split, would be scored in its place
        if part not in matched_parts and (named := [repr(text) for text, its, _ in entries if its == part]):
            raise SlidewiseError(
                f"No {part} entry of {path} matches {holder}. It names {some(named)}, and {holder} holds "
                f"{some(names.ids)}. If they are held back on purpose, take them out of the file."
            )


def _report(labels: Labels, path: Path, unmatched: list[str], entries: int, names: Names, holder: str) -> None:
    missing = some([repr(text) for text in dict.fromkeys(unmatched)])
    if len(unmatched) == entries:
        raise SlidewiseError(
            f"Nothing in {path} matches {holder}. It names {missing or 'nothing'}, and {holder} holds "
            f"{some(names.ids)}. A table of patients needs a table or a manifest that gives each slide's patient."
        )
    if unmatched:
        labels.notes.append(f"{len(unmatched):,} of the {entries:,} entries of {path.name} match nothing: {missing}.")
