"""Join slides and patches to their label tables and split files. Every command's cohort is made here."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.tables import Row
from slidewise.engine.core.text import some
from slidewise.engine.inputs.manifest import mpp_in
from slidewise.engine.inputs.names import Names
from slidewise.engine.inputs.patients import barcode_in, patient_in, patient_key, patient_of, site_of
from slidewise.probes.cohort.classes import ClassMap, check_spelling
from slidewise.probes.cohort.identity import FromName, Item, merge_patients, read_name
from slidewise.probes.cohort.label_tables import Facts, LabelTable, Tables, open_tables
from slidewise.probes.cohort.leakage import rest_as_train
from slidewise.probes.cohort.settings import TableOptions, is_switched_off
from slidewise.probes.cohort.split_files import read_split_file
from slidewise.probes.cohort.table import Categorical, Cohort
from slidewise.probes.cohort.targets import Target
from slidewise.probes.cohort.unread import ask_about_patients

NO_LABEL_COLUMN = "No table has a column named label or class: name the one to use with --label-column."
TARGET_ROLES = ("label", "value", "time", "event")


@dataclass(frozen=True)
class Joined:
    """A cohort with one row for each item, and what the tables say besides."""

    cohort: Cohort
    has_label_column: bool  # or the columns of a value or of survival
    tile_labels: Mapping[str, Mapping[tuple[int, int], str | None]]  # by slide, then by a tile's top-left corner
    scales: Mapping[str, float | None]  # microns per pixel, by patch
    supplied: Mapping[str, Categorical]  # every supplied split, by name. The cohort holds the first


def read_cohort(
    items: Sequence[Item],
    tables: Tables | None = None,
    options: TableOptions = TableOptions(),
    split_files: Sequence[Path] = (),
    *,
    holder: str = "the store",
    with_labels: bool = True,
    must_match: bool = True,
    target: Target = Target(),
) -> Joined:
    """Give each slide or patch its class, patient, site and split.

    Args:
        items: The slides and patches. Row i of the cohort is item i.
        tables: Tables of slides, tiles, patches or patients, in any order.
        options: Which of their columns are read, and how classes are renamed.
        split_files: Split files in CLAM's form.
        holder: What messages call the place where the items are.
        with_labels: False where the classes come from elsewhere, or are not needed.
        must_match: False where a table need not name any of the items.
        target: Whether the tables give classes, values or survival.
    """
    has_patches = any(item.patch for item in items)
    opened, notes = open_tables(tables, options, has_patches, bool(split_files), target)
    if not with_labels:
        for table in opened:
            table.columns.pop("label", None)
    join = _Join(items, options, holder, must_match, notes)
    for table in opened:
        if "item" in table.columns:
            join.add_items(table)
    # A table that gives each case's patient comes before the tables of those patients.
    for table in sorted(opened, key=lambda table: not {"patient", "case"} <= table.columns.keys()):
        if "item" not in table.columns:
            join.add_patients(table)
    supplied = {str(path): join.split_from(path) for path in split_files}
    joined = join.finish(opened, supplied, with_labels)
    if must_match and options.patient_column is None and not joined.cohort.patients.names:
        for table in opened:
            if "item" in table.columns:
                ask_about_patients(table.table, table.columns["item"], table.unread)
    return joined


class _Join:
    """What has been said of each item so far."""

    def __init__(
        self, items: Sequence[Item], options: TableOptions, holder: str, must_match: bool, notes: list[str]
    ) -> None:
        self.items = {item.id: item for item in items}
        self.order = items
        self.options = options
        self.holder = holder
        self.must_match = must_match
        self.notes = notes
        self.names = Names(self.items)
        self.classes = ClassMap(options)
        self.from_name = {item.id: read_name(item, options.patient_pattern) for item in items}
        self.own: dict[str, Facts] = defaultdict(dict)  # from the item's own rows
        self.inherited: dict[str, Facts] = defaultdict(dict)  # from its patient's
        self.tile_labels: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
        self.scales: dict[str, float | None] = {}

    def facts(self, item: str) -> Facts:
        return self.inherited.get(item, {}) | self.own.get(item, {})

    def add_items(self, table: LabelTable) -> None:
        """A table whose rows are slides, tiles or patches."""
        unmatched = []
        paths: dict[str, str] = {}
        found: dict[str, list[str]] = {}  # a table of tiles names each slide many times
        for row in table.table:
            text = row[table.columns["item"]]
            if text not in found:
                found[text] = self.names.find_all(text, row.place, table.names_paths)
            if not found[text]:
                unmatched.append(text)
                self._meet_class(table, row)
            for item in found[text]:
                if "/" in text and item != text and paths.setdefault(item, text) != text:
                    raise SlidewiseError(f"{row.place}: both {paths[item]!r} and {text!r} would be {item}.")
                facts = table.facts(row, self.classes) | table.outcomes.facts(row, self.classes)
                if "x" in table.columns and not self.items[item].patch:
                    self._add_tile(item, _corner(table, row), facts.pop("label", None), row.place)
                if "mpp" in facts:
                    self.scales[item] = mpp_in(facts.pop("mpp"), row.place)
                self._add(self.own[item], facts, item, row.place)
        self._report(table.table.name, unmatched, len(table.table))

    def add_patients(self, table: LabelTable) -> None:
        """A table whose rows are patients or cases."""
        role, items_of = self._link_to(table)
        unmatched = []
        said: dict[str, Facts] = defaultdict(dict)
        for row in table.table:
            facts = table.facts(row, self.classes)
            key = patient_key(facts[role]) if role in facts else None
            if key not in items_of:
                unmatched.append(row[table.columns[role]])
                self._meet_class(table, row)
                continue
            facts |= table.outcomes.facts(row, self.classes)
            facts.pop("case", None)
            facts.pop(role, None)
            self._add(said[key], facts, row[table.columns[role]], row.place)
            for item in items_of[key]:
                self._add(self.inherited[item], facts, item, row.place)
        self._report(table.table.name, unmatched, len(table.table))

    def _link_to(self, table: LabelTable) -> tuple[str, dict[str, list[str]]]:
        """Whether the table is joined by its cases or by its patients, and the items of each such id."""
        by_case = defaultdict(list)
        by_patient = defaultdict(list)
        for item in self.items.values():
            facts = self.facts(item.id)
            if "case" in facts:
                by_case[patient_key(facts["case"])].append(item.id)
            for key in set(map(patient_key, self._patient_ids(item))):
                by_patient[key].append(item.id)

        def reach(link: tuple[str, dict[str, list[str]]]) -> int:
            role, items_of = link
            keys = set(map(patient_key, table.table.values(table.columns[role])))
            return sum(len(items_of[key]) for key in keys if key in items_of)

        if "case" in table.columns and reach(("case", by_case)):
            patients_known = any("patient" in own for own in self.own.values())
            if not patients_known or not _has_one_row_a_patient(table):
                return "case", by_case
        return max(((role, by_patient) for role in ("patient", "case") if role in table.columns), key=reach)

    def _patient_ids(self, item: Item) -> list[str]:
        """All that an item's patient is called, the most trusted first."""
        own = self.own.get(item.id, {})
        stated = [own.get("patient"), self.inherited.get(item.id, {}).get("patient")]
        if not any(stated):
            stated = [own.get("case")]
        named = self.from_name[item.id]
        if any(stated):
            recorded = patient_of("", item.patient)  # a rounded id of an old manifest gives way to the table's
        else:
            recorded = patient_in(item.patient, f"In the manifest that listed {item.id}")
        return [text for text in (*stated, recorded, named.patient) if text] or list(filter(None, [named.guess]))

    def split_from(self, path: Path) -> Categorical:
        """The split of one split file, together with the tables'."""
        entries = read_split_file(path)
        said = {item: {"split": own["split"]} for item, own in self.own.items() if "split" in own}
        unmatched = []
        matched_splits = set()
        for entry in entries:
            found = self.names.find_all(entry.name, entry.place)
            for item in found:
                self._add(said.setdefault(item, {}), {"split": entry.split}, item, entry.place)
                matched_splits.add(entry.split)
            if not found:
                unmatched.append(entry.name)
        self._report(str(path), unmatched, len(entries))
        for split in ("train", "test"):  # or another set would be scored in its place
            named = [repr(entry.name) for entry in entries if entry.split == split]
            if named and split not in matched_splits and self.must_match:
                raise SlidewiseError(
                    f"No {split} entry of {path} matches {self.holder}. It names {some(named)}, and {self.holder} "
                    f"holds {some(self.items)}. If they are held back on purpose, take them out of the file."
                )
        return Categorical.of([said.get(item.id, self.facts(item.id)).get("split") for item in self.order])

    def finish(self, tables: Sequence[LabelTable], supplied: dict[str, Categorical], with_labels: bool) -> Joined:
        facts = [self.facts(item.id) for item in self.order]
        names = [self.from_name[item.id] for item in self.order]
        self._note_disagreements()
        self._note_normal_tissue()
        patients, patient_keys = self._patients(facts, names)
        read = [
            (role, table.columns[role].header) for role in TARGET_ROLES for table in tables if role in table.columns
        ]
        headers = list(dict.fromkeys(header for _, header in read))
        values, events = _outcomes(facts, {role for role, _ in read})
        if headers:
            labels = [self._kept(own.get("label")) for own in facts]
        else:
            labels = [self.classes.apply(item.label) if with_labels else None for item in self.order]
        tile_labels = {
            slide: {corner: self._kept(label) for corner, label in tiles.items()}
            for slide, tiles in self.tile_labels.items()
        }
        if with_labels:
            self.classes.check_all_met()
        if headers:
            check_spelling(filter(None, {*labels, *(label for own in tile_labels.values() for label in own.values())}))

        if not supplied and any("split" in own for own in facts):
            header = next(table.columns["split"].header for table in tables if "split" in table.columns)
            supplied = {f"the column {header}": Categorical.of([own.get("split") for own in facts])}
        in_paths = not supplied and not is_switched_off(self.options.split_column)
        splits = next(iter(supplied.values()), None)
        if splits is None:
            splits = Categorical.of([item.split if in_paths else None for item in self.order])

        # A table may give the slide of only some of the crops of one image.
        slide_of = {named.source: own["slide"] for own, named in zip(facts, names, strict=True) if "slide" in own}
        slide_of.pop(None, None)
        slides = [
            own.get("slide") or slide_of.get(named.source, named.source) if item.patch else item.id
            for item, own, named in zip(self.order, facts, names, strict=True)
        ]
        sites = [
            own.get("site") or named.site or site_of(patient or "")
            for own, named, patient in zip(facts, names, patients.tolist(), strict=True)
        ]
        cohort = Cohort(
            labels=Categorical.of(labels),
            values=values,
            events=events,
            patients=patients,
            slides=Categorical.of(slides),
            sites=Categorical.of([None] * len(sites) if is_switched_off(self.options.site_column) else sites),
            splits=splits,
            copies=self._copies(),
            patient_keys=patient_keys,
            target=" and ".join(headers) or ("folders" if any(labels) else None),
            split_in_paths=in_paths and bool(splits.names),
            sites_named=bool(self.options.site_column) and not is_switched_off(self.options.site_column),
            sources=(*(table.statement() for table in tables), *self._names_read(names, patients)),
            notes=tuple(dict.fromkeys(self.notes)),
        )
        if cohort.split_in_paths and "train" not in splits.names:
            cohort = rest_as_train(cohort)
        return Joined(cohort, bool(headers), tile_labels, self.scales, supplied)

    def _patients(self, facts: list[Facts], names: list[FromName]) -> tuple[Categorical, dict[str, frozenset[str]]]:
        ids = [self._patient_ids(item) for item in self.order]
        pattern = self.options.patient_pattern
        if pattern and not is_switched_off(pattern) and self.must_match:
            unknown = [item.id for item, own in zip(self.order, ids, strict=True) if not own]
            if unknown:
                raise SlidewiseError(f"The patient pattern {pattern!r} finds nothing in the name of {some(unknown)}.")
        # A case or a guess that is all that one row has ties it to the rows that have it beside their patient.
        weak_ids = [[*filter(None, (own.get("case"), named.guess))] for own, named in zip(facts, names, strict=True)]
        relied_on = {patient_key(own[0]) for own, weak in zip(ids, weak_ids, strict=True) if own and own[0] in weak}
        for own, weak in zip(ids, weak_ids, strict=True):
            own += [text for text in weak if patient_key(text) in relied_on]
        patients, keys, notes = merge_patients(ids)
        self.notes += notes
        return patients, keys

    def _copies(self) -> Categorical:
        counts = Counter(item.fingerprint for item in self.order)
        copies = Categorical.of([item.fingerprint if counts[item.fingerprint] > 1 else None for item in self.order])
        ids = defaultdict(list)
        for item, name in zip(self.order, copies.tolist(), strict=True):
            if name:
                ids[name].append(item.id)
        if ids:
            listed = some([" and ".join(own) for own in ids.values()], 5, "; ")
            self.notes.append(f"These are one slide under several ids, and stay on one side of a split: {listed}.")
        return copies

    def _names_read(self, names: list[FromName], patients: Categorical) -> list[str]:
        """Sentences on what was taken from the names."""
        examples: dict[str, str] = {}
        for item, named, patient in zip(self.order, names, patients.tolist(), strict=True):
            if named.patient or (named.guess and named.guess == patient):
                examples.setdefault("Patients", f"{named.patient or named.guess} for {item.id}")
            if named.source and not patient:
                examples.setdefault("Source images", f"{named.source} for {item.id}")
        return [f"{what} are read from names, as in {text} (see --patient-pattern)." for what, text in examples.items()]

    def _note_disagreements(self) -> None:
        """A cancer patient may have a normal slide, but two tables that disagree may as well be a mistake."""
        for role in (*TARGET_ROLES, "split"):
            differing = [
                item
                for item, own in self.own.items()
                if role in own and self.inherited.get(item, {}).get(role, own[role]) != own[role]
            ]
            if differing:
                self.notes.append(f"These keep their own {role}, which is not their patient's: {some(differing)}.")

    def _note_normal_tissue(self) -> None:
        """A download from TCGA holds slides of normal tissue too, and a patient's class is seldom meant for those."""
        inheriting = [
            item
            for item, facts in self.inherited.items()
            if (facts.keys() - self.own.get(item, {})).intersection(TARGET_ROLES)
        ]
        normal = [item for item in inheriting if (barcode := barcode_in(item)) and barcode.is_normal]
        if normal:
            self.notes.append(
                f"These are normal tissue by their barcode, yet take their patient's class: {some(normal)}."
            )

    def _kept(self, label: str | None) -> str | None:
        return None if label is None or self.classes.is_dropped(label) else label

    def _meet_class(self, table: LabelTable, row: Row) -> None:
        """`--map` may name a class that only the rows of absent slides have."""
        if "label" in table.columns and row[table.columns["label"]]:
            self.classes.rename(row[table.columns["label"]])
        table.outcomes.meet(row, self.classes)

    def _add_tile(self, slide: str, corner: tuple[int, int], label: str | None, place: str) -> None:
        if label and self.tile_labels[slide].setdefault(corner, label) != label:
            raise SlidewiseError(f"{place} gives the tile of {slide} at {corner} a second label, {label!r}.")

    def _add(self, known: Facts, facts: Facts, subject: str, place: str) -> None:
        """Add what a row says, unless it contradicts another row."""
        for role, value in facts.items():
            earlier = known.setdefault(role, value)
            is_respelt = role in ("patient", "case") and patient_key(earlier) == patient_key(value)
            is_incidental = role == "site" and not self.options.site_column
            if earlier != value and not is_respelt and not is_incidental:
                raise SlidewiseError(f"{place} gives {subject} the {role} {value!r}, after {earlier!r} elsewhere.")

    def _report(self, table: str, unmatched: list[str], entries: int) -> None:
        if not self.must_match:
            return
        listed = some([repr(text) for text in dict.fromkeys(unmatched)])
        if len(unmatched) == entries:
            raise SlidewiseError(
                f"Nothing in {table} matches {self.holder}. It names {listed or 'nothing'}, and {self.holder} holds "
                f"{some(self.items)}. A table of patients needs each slide's patient: from another table, a "
                "manifest, a TCGA barcode or --patient-pattern."
            )
        if unmatched:
            count = f"{len(unmatched):,} of the {entries:,} entries"
            self.notes.append(f"{count} of {Path(table).name} match nothing: {listed}.")


def _outcomes(facts: list[Facts], roles: set[str]) -> tuple[np.ndarray | None, np.ndarray | None]:
    """`Cohort.values` and `Cohort.events`. A time without its event says nothing, and counts as missing."""
    if "value" in roles:
        return np.array([float(own.get("value", "nan")) for own in facts]), None
    if "time" in roles:
        times = [float(own.get("time", "nan")) if "event" in own else np.nan for own in facts]
        return np.array(times), np.array([own.get("event") == "1" for own in facts], bool)
    return None, None


def _has_one_row_a_patient(table: LabelTable) -> bool:
    """Whether its rows are about patients, and not about single cases of theirs."""
    if "patient" not in table.columns:
        return False
    patients, cases = (set(table.table.values(table.columns[role])) for role in ("patient", "case"))
    return len(cases) <= len(patients)


def _corner(table: LabelTable, row: Row) -> tuple[int, int]:
    x, y = (row[table.columns[axis]].removesuffix(".0") for axis in "xy")
    if not (x.isdecimal() and y.isdecimal() and len(x + y) < 20):
        raise SlidewiseError(f"{row.place}: x and y must be whole level-0 pixels, not {x!r} and {y!r}.")
    return int(x), int(y)
