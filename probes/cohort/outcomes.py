"""Read a measured value, or a time and an event, from the rows of a label table."""

import re
from collections.abc import Iterable, Mapping

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.tables import Column, Row, Table, column_key
from slidewise.engine.inputs.patients import id_in
from slidewise.probes.cohort.classes import ClassMap, class_key
from slidewise.probes.cohort.numbers import NumberColumn

# Words that say themselves whether the event was seen, and answers whose meaning depends on the column's header.
EVENT_WORDS = {
    **dict.fromkeys(("event", "dead", "deceased", "died", "death", "progression", "progressed"), True),
    **dict.fromkeys(("recurred", "recurrence", "relapse", "relapsed", "recurred/progressed"), True),
    **dict.fromkeys(("censored", "alive", "living", "no event", "diseasefree", "disease free", "disease-free"), False),
}
ANSWERS: dict[str | float, bool] = {
    **dict.fromkeys((1.0, "true", "yes", "y"), True),
    **dict.fromkeys((0.0, "false", "no", "n"), False),
}
CODED_WORD = re.compile(r"(\d) ?: ?(\D.*)")  # cBioPortal's 1:DECEASED
OPPOSITE_HEADER = re.compile(r"cens|cnsr|alive|living|survived|survivor|free|vital")  # where 1 may mean no event


class OutcomeReader:
    """Reads the value, or the time and the event, from the rows of one table.

    Args:
        table: The table.
        columns: Its columns by role. Those of the roles value, time and event are read.
    """

    def __init__(self, table: Table, columns: Mapping[str, Column]) -> None:
        self._columns = {role: columns[role] for role in ("value", "time", "event") if role in columns}
        if "time" in columns and columns["time"] == columns.get("event"):
            raise SlidewiseError(f"--time-column and --event-column both name {columns['time'].header!r}.")
        self._numbers = {
            role: NumberColumn(column.header, table.values(column))
            for role, column in self._columns.items()
            if role != "event"
        }
        events = columns.get("event")
        self._doubt = _doubt_about_codes(events.header, table.values(events)) if events else None

    def facts(self, row: Row, classes: ClassMap) -> dict[str, str]:
        """What the row says, as plain numbers by role. `--map` and `--drop` apply to values and to events."""
        facts = {}
        for role, column in self._columns.items():
            cell = row[column] if role == "time" or not row[column] else classes.apply(row[column])
            if cell and id_in(cell):
                facts[role] = f"{self._read(role, cell, row.place):.15g}"
        return facts

    def meet(self, row: Row, classes: ClassMap) -> None:
        """`--map` and `--drop` may name a cell of a row that is not used."""
        for role, column in self._columns.items():
            if role != "time" and row[column]:
                classes.rename(row[column])

    def _read(self, role: str, cell: str, place: str) -> float:
        if role == "event":
            return event_in(cell, self._columns[role].header, place, self._doubt)
        if role == "value":
            advice = f" Give it a number with --map {cell + '=NUMBER'!r}, or leave it out with --drop {cell!r}."
            return self._numbers[role].read(cell, place, advice)
        time = self._numbers[role].read(cell, place, " It must be the length of follow-up, in one unit for all.")
        if time < 0:
            raise SlidewiseError(f"{place}: the time {cell!r} is negative. Mend it, or empty the cell to leave it out.")
        return time


def _doubt_about_codes(header: str, cells: Iterable[str]) -> str | None:
    """Why 1 or yes in a column of events may not mean that the event was seen."""
    codes = set(map(class_key, set(cells)))
    if 2 in codes and 0 not in codes:  # as R's survival package codes them
        return "beside the code 2"
    return f"in a column called {header!r}" if OPPOSITE_HEADER.search(column_key(header)) else None


def event_in(cell: str, header: str, place: str, doubt: str | None = None) -> bool:
    """Whether a cell says that the event was seen. If not, the time is censored: the event had not yet happened.

    Args:
        cell: The cell, after `--map`.
        header: Its column's name, for a refusal.
        place: Its row, for a refusal.
        doubt: Why the column's 0 and 1, or yes and no, cannot be trusted, if they cannot.
    """
    parts = CODED_WORD.fullmatch(cell)
    keys = [class_key(text) for text in (parts.groups()[::-1] if parts else [cell])]  # a word counts before its code
    if isinstance(keys[0], str) and keys[0] in EVENT_WORDS:
        return EVENT_WORDS[keys[0]]
    if keys[-1] not in ANSWERS:
        raise SlidewiseError(
            f"{place}: {header!r} holds {cell!r}, and an event must be 1 or 0, yes or no, or dead or alive. Say what "
            f"each of its codes means, as in --map {cell + '=event'!r} or --map {cell + '=censored'!r}, or leave it "
            f"out with --drop {cell!r}."
        )
    if doubt:
        raise SlidewiseError(
            f"{place}: {doubt}, {cell!r} could mean that the event was seen, or that it was not. Say which for each "
            "code, with --map CODE=event and --map CODE=censored."
        )
    return ANSWERS[keys[-1]]
