"""Columns that are not read, and that would change the result if they meant what they seem to. The run asks."""

import re
from collections import Counter

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.tables import Column, Table, column_key
from slidewise.engine.inputs import columns
from slidewise.engine.inputs.patients import id_in

WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*")  # StudyID, study_id and Study ID have the same two
ID_WORDS = {"id", "identifier", "pseudonym", "accession", "anon", "anonymised", "anonymized"}
OTHER_THINGS = {"class", "label", "category", "site", "center", "centre", "scanner", "batch", "stain", "fold"}
ACROSS_WORDS = {"x", "xmin", "minx", "left", "col", "column"}
DOWN_WORDS = {"y", "ymin", "miny", "top", "row"}
MAX_SETS = 3
MIN_PATIENTS = 4  # fewer groups than this are cohorts or studies


def words_in(column: Column) -> set[str]:
    return {word.lower() for word in WORD.findall(column.header)}


def ids_in(table: Table, column: Column) -> list[str]:
    return list(filter(None, map(id_in, table.values(column))))


def ask_about_sets(table: Table, unread: list[Column]) -> None:
    """A column such as `set` that holds 0 and 1, or tr and te, gives a split in words that are not ours."""
    headers = {column_key(name) for name in columns.OTHER_SPLIT if name != "fold"}
    for column in unread:
        if column_key(column.header) in headers and 1 < len(set(ids_in(table, column))) <= MAX_SETS:
            raise SlidewiseError(
                f"In {table.name}, the column {column.header!r} seems to give a split, but its cells are not train, "
                "val or test. Write those words in it, or give --split-column none to use no such column."
            )


def ask_about_positions(table: Table, slides: Column, unread: list[Column]) -> None:
    """Several rows for one slide, each with a position, are about tiles and must not label the whole slide."""
    across = [column for column in unread if words_in(column) & ACROSS_WORDS]
    down = [column for column in unread if words_in(column) & DOWN_WORDS]
    names = list(filter(None, table.values(slides)))
    if across and down and len(set(names)) < len(names):
        raise SlidewiseError(
            f"{table.name} seems to have a row for each tile, placed by {across[0].header!r} and {down[0].header!r}. "
            "If those give each tile's top-left corner in level-0 pixels, call them x and y. To label whole slides, "
            "remove them."
        )


def ask_about_patients(table: Table, slides: Column, unread: list[Column]) -> None:
    """Where no patient is known, an id that several slides share may well be their patient's."""
    for column in unread:
        words = words_in(column)
        if not words & ID_WORDS or words & OTHER_THINGS:
            continue
        pairs = set(zip(map(id_in, table.values(column)), table.values(slides), strict=True))
        slide_counts = Counter(shared for shared, _ in pairs if shared)
        if len(slide_counts) >= MIN_PATIENTS and max(slide_counts.values()) > 1:
            raise SlidewiseError(
                f"No patients are known, but in {table.name} several slides share a value of {column.header!r}. "
                "If it names their patient, give it as --patient-column, so that they stay on one side of a split. "
                "If it does not, give --patient-column none."
            )
