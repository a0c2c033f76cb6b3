"""Open label tables, choose their columns, and read what each row says."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.tables import Column, Row, Table, TableSource, column_key, is_data_frame, read_tables
from slidewise.engine.core.text import some
from slidewise.engine.inputs import columns
from slidewise.engine.inputs.names import plain
from slidewise.engine.inputs.patients import id_in, is_missing, patient_in
from slidewise.engine.inputs.splits import split_named
from slidewise.probes.cohort.classes import ClassMap
from slidewise.probes.cohort.outcomes import OutcomeReader
from slidewise.probes.cohort.settings import TableOptions, is_switched_off
from slidewise.probes.cohort.targets import Target
from slidewise.probes.cohort.unread import ask_about_positions, ask_about_sets

Tables = TableSource | Sequence[TableSource]
Facts = dict[str, str]  # what is said of a slide, a patch or a patient, by role

# What a column can hold, in the words in which a run states it. "item" is the slide or the patch that a row is about.
ROLES = {
    "item": "names",
    "slide": "slides",
    "patient": "patients",
    "case": "cases",
    "site": "sites",
    "label": "classes",
    "value": "values",
    "time": "times",
    "event": "events",
    "split": "split",
    "x": "x",
    "y": "y",
    "mpp": "scale",
}
OPTIONS = {"item": "slide", "patient": "patient", "site": "site", "split": "split", "label": "label"}  # --...-column


@dataclass(frozen=True)
class LabelTable:
    """A table with the column that it has for each role."""

    table: Table
    columns: dict[str, Column]

    @property
    def name(self) -> str:
        """The file's name, without its folder."""
        return Path(self.table.name).name

    @property
    def names_paths(self) -> bool:
        """Whether its rows name files, whose paths may begin above the folder that was embedded."""
        return column_key(self.columns["item"].header) not in map(column_key, columns.SLIDE_ID)

    @property
    def unread(self) -> list[Column]:
        """The columns that have no role."""
        return [column for column in self.table.columns if column not in self.columns.values()]

    @cached_property
    def outcomes(self) -> OutcomeReader:
        """Reads a row's value, or its time and event."""
        return OutcomeReader(self.table, self.columns)

    def statement(self) -> str:
        """The columns that are read, in a sentence."""
        sheet = f" (sheet {self.table.sheet!r})" if self.table.sheet else ""
        used = [f"{words} from {self.columns[role].header!r}" for role, words in ROLES.items() if role in self.columns]
        return f"Read from {self.name}{sheet}: {', '.join(used)}."

    def facts(self, row: Row, classes: ClassMap) -> Facts:
        """What a row says, less its missing values."""
        cells = {role: row[column] for role, column in self.columns.items()}
        facts = {
            "patient": patient_in(cells.get("patient"), row.place),
            "slide": None if is_missing(cells.get("slide", "")) else cells["slide"],
            "site": id_in(cells.get("site")),
            "mpp": id_in(cells.get("mpp")),
        }
        case = cells.get("case")
        facts["case"] = _unrounded(case, row.place) if facts["patient"] else patient_in(case, row.place)
        if cells.get("label"):
            label = classes.rename(plain(cells["label"]))
            facts["label"] = None if is_missing(label) else label
        if id_in(cells.get("split")):
            facts["split"] = split_in(cells["split"], row.place)
        return {role: value for role, value in facts.items() if value}


def _unrounded(case: str | None, place: str) -> str | None:
    """A rounded accession does no harm where the row names its patient too."""
    try:
        return patient_in(case, place)
    except SlidewiseError:
        return None


def split_in(cell: str, place: str) -> str:
    """The split that a cell names. `place` says where it stands, for a refusal."""
    split = split_named(cell)
    if split is None:
        raise SlidewiseError(f"{place}: the split is {cell!r}, and it must be train, val or test.")
    return split


def table_sources(given: Tables | None) -> list[TableSource]:
    """One table or several as a list, with `~` expanded in their paths."""
    if given is None:
        return []
    is_several = isinstance(given, Iterable) and not isinstance(given, str) and not is_data_frame(given)
    sources: list[Any] = list(given) if is_several else [given]  # type: ignore[arg-type]
    return [user_path(os.fspath(each)) if isinstance(each, str | os.PathLike) else each for each in sources]


def open_tables(
    given: Tables | None, options: TableOptions, has_patches: bool, has_split_file: bool, target: Target = Target()
) -> tuple[list[LabelTable], list[str]]:
    """The tables with their columns, and warnings on columns that look useful and are not read.

    Args:
        given: Files or DataFrames.
        options: The columns that the user named. Each must be in at least one of the tables.
        has_patches: Whether a row may name a patch.
        has_split_file: Whether a split file is given too. Only a column called `split` then gives a split.
        target: Whether the tables give classes, values or survival.
    """
    named = {role: getattr(options, f"{word}_column") for role, word in OPTIONS.items()} | target.columns()
    item_names = (*columns.PATCH, *columns.SLIDE) if has_patches else columns.SLIDE
    keys = [name for name in (named["item"], named["patient"]) if name and not is_switched_off(name)]
    keys += ["slide_id", "patient_id"]
    keys = list(dict.fromkeys([*keys, *item_names, *columns.CASE, *columns.PATIENT]))
    wanted = [name for name in named.values() if name] + list(columns.LABEL)

    tables = []
    notes = []
    for table in read_tables(table_sources(given), keys, options.sheet_name, wanted):
        if not table:
            raise SlidewiseError(f"{table.name} has no rows below its header.")
        chosen = _choose_columns(table, named, item_names, has_split_file)
        if not {"item", "patient", "case"} & chosen.keys():
            raise SlidewiseError(f"{table.name} names neither slides nor patients: use --slide-column.")
        if target.kind == "value" and "label" in chosen:
            chosen["value"] = chosen.pop("label")
        opened = LabelTable(table, chosen)
        if named["split"] is None and "split" not in chosen and not has_split_file:
            ask_about_sets(table, opened.unread)
        if {"item", "label"} <= chosen.keys() and "x" not in chosen and not has_patches:
            ask_about_positions(table, chosen["item"], opened.unread)
        tables.append(opened)
        notes += _unread_columns(opened, named)

    for role, name in named.items():
        if name and not is_switched_off(name) and not any(each.table.has(name) for each in tables):
            headers = [repr(column.header) for each in tables for column in each.table.columns if column.header]
            headers.sort(key=lambda header: column_key(name)[:3] not in column_key(header))  # likely ones first
            raise SlidewiseError(
                f"No table has a column {name}, which --{OPTIONS.get(role, role)}-column names. "
                f"Their columns: {some(headers, 20) or 'none, since no --labels are given'}."
            )
    return tables, notes


def _choose_columns(
    table: Table, named: dict[str, str | None], item_names: Sequence[str], has_split_file: bool
) -> dict[str, Column]:
    """A column that the user named wins. A table without it may use the usual one, but not for classes or splits."""
    asked = {role: name for role, name in named.items() if name and not is_switched_off(name)}
    found = {role: table.find(name, exact_first=True) for role, name in asked.items()}

    def is_open(role: str) -> bool:
        return not found.get(role) and not is_switched_off(named[role])

    def usual(names: Sequence[str]) -> Column | None:
        """The first of these that has no other meaning yet."""
        return next((each for name in names if (each := table.find(name)) and each not in found.values()), None)

    if is_open("item"):
        found["item"] = usual(item_names)
    if is_open("patient"):
        patient = columns.patient_column(table, "Name the right one with --patient-column.")
        found["patient"] = None if patient in found.values() else patient
    if not is_switched_off(named["patient"]):
        case = columns.case_column(table)
        found["case"] = None if case in found.values() else case
    if named["label"] is None:
        found["label"] = usual(columns.LABEL)
    if is_open("site"):
        found["site"] = usual(columns.SITE)
    if named["split"] is None:
        found["split"] = usual(columns.SPLIT) if has_split_file else _split_column(table, list(found.values()))
    if found.get("item"):
        if columns.PATCH[-1] in item_names:
            found["slide"] = usual(columns.SLIDE_ID)
            found["mpp"] = usual(columns.MPP)
        if usual(columns.X) and usual(columns.Y):
            found["x"] = usual(columns.X)
            found["y"] = usual(columns.Y)
    return {role: column for role, column in found.items() if column}


def _split_column(table: Table, used: list[Column | None]) -> Column | None:
    """The one column that gives a split. The run asks where that is not clear."""
    found = columns.split_columns(table, used)
    if not found:
        return None
    if len(found) > 1:
        why = "more than one does"
    elif found[0] == table.find(*columns.SPLIT) or all(map(split_named, filter(id_in, set(table.values(found[0]))))):
        return found[0]
    else:
        why = "not every cell is train, val or test"
    raise SlidewiseError(
        f"In {table.name}, the column {some([repr(column.header) for column in found])} seems to give a split, but "
        f"{why}. Name the column with --split-column, or give --split-column none to use no such column."
    )


def _unread_columns(labels: LabelTable, named: dict[str, str | None]) -> list[str]:
    unread = [column.header for column in labels.unread]
    notes = []
    if "patient" not in labels.columns and named["patient"] is None:
        starts = columns.PERSONS if "case" in labels.columns else (*columns.PERSONS, "case")
        for header in unread:
            if column_key(header).startswith(starts):
                notes.append(f"The column {header!r} is not read. If it names the patients, use --patient-column.")
    if "split" not in labels.columns and named["split"] is None and "fold" in map(column_key, unread):
        notes.append(f"The column fold of {labels.name} is not read, since it does not say train, val or test.")
    return notes[:3]
