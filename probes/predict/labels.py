"""The tables that `predict` is given: who each slide's patient is, and what the model is scored against."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.tables import TableSource
from slidewise.probes.cohort.classes import class_key
from slidewise.probes.cohort.join import NO_LABEL_COLUMN
from slidewise.probes.cohort.label_tables import LabelTable, Tables, open_tables, table_sources
from slidewise.probes.cohort.patients import Patients
from slidewise.probes.cohort.settings import TableOptions, is_switched_off
from slidewise.probes.cohort.targets import Target
from slidewise.probes.predict.settings import Scoring
from slidewise.probes.scoring.saved import SavedModel

SCORED_TASKS = ("mil", "linear", "classify")
ONLY_PATIENTS = "To read only the patients, and score nothing, give --label-column none."


@dataclass(frozen=True)
class Labels:
    """The tables, with the columns that the model was trained on wherever the user names no others."""

    tables: Sequence[TableSource] = ()
    options: TableOptions = TableOptions()
    target: Target = Target()
    are_scored: bool = False  # if not, they give only the patients

    @classmethod
    def of(cls, saved: SavedModel, tables: Tables | None, scoring: Scoring) -> Self:
        """Refuses tables that lack a column, before any slide is read."""
        sources = table_sources(tables)
        options = replace(TableOptions(**scoring.table_options()), split_column="none")
        settings = saved.details.get("settings", {}) if saved.task == "mil" else {}
        target = Target(
            settings.get("target", "class"),
            scoring.time_column or settings.get("time_column"),
            scoring.event_column or settings.get("event_column"),
        )
        if (scoring.time_column or scoring.event_column) and not (sources and target.kind == "survival"):
            raise SlidewiseError("--time-column and --event-column need --labels, and a model of survival.")
        if not sources or is_switched_off(options.label_column) or saved.task not in SCORED_TASKS:
            open_tables(sources, options, False, False)
            return cls(sources, options)

        options = replace(options, label_column=options.label_column or saved.details.get("label_column"))
        try:
            opened, _ = open_tables(sources, options, False, False, target)
            if not any({"label", "value", "time"} & table.columns.keys() for table in opened):
                raise SlidewiseError(NO_LABEL_COLUMN)
        except SlidewiseError as error:
            if "-column" not in str(error):
                raise
            raise SlidewiseError(f"{error} {ONLY_PATIENTS}") from error
        if not options.map and not options.drop:
            _refuse_unmapped(saved, opened)
        return cls(sources, options, target, are_scored=True)

    def patients(self, recorded: Mapping[str, str | None]) -> Patients:
        """The patients of these slides, given by their ids with the patient that a manifest named."""
        return Patients(recorded, self.tables, replace(self.options, label_column=self._sheet_hint))

    @property
    def _sheet_hint(self) -> str | None:
        """A column that is wanted anyway, so that the same sheet of a workbook is chosen as for the scores."""
        return self.target.columns().get("time", self.options.label_column)


def _refuse_unmapped(saved: SavedModel, tables: Sequence[LabelTable]) -> None:
    """A cell that training renamed or dropped may mean the same in the new tables, or not. Only the user knows."""
    renamed = saved.details.get("map", {})
    dropped = saved.details.get("drop", ())
    named = set(map(class_key, (*renamed, *dropped)))
    for table in tables:
        for column in filter(None, map(table.columns.get, ("label", "value", "event"))):
            cells = sorted(cell for cell in set(table.table.values(column)) if class_key(cell) in named)
            if cells:
                options = [f"--map {shlex.quote(f'{old}={new}')}" for old, new in renamed.items()]
                options += [f"--drop {shlex.quote(cell)}" for cell in dropped]
                raise SlidewiseError(
                    f"The model was trained with {' '.join(options)}, and {column.header!r} in {table.name} holds "
                    f"{cells[0]!r} too. Give those of the options that apply here, or a --map that says what it means."
                )
