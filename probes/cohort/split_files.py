"""CLAM's split files: a column of ids for each of train, val and test, or a row for each id with True under one."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from slidewise.engine.core.errors import SlidewiseError, reading
from slidewise.engine.core.tables import read_table
from slidewise.engine.inputs import columns
from slidewise.engine.inputs.splits import split_named

TICKS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False, "": False}


class SplitEntry(NamedTuple):
    """One id of a split file."""

    name: str
    split: str
    place: str  # the file and the row, for messages


def find_split_files(paths: Sequence[Path]) -> list[Path]:
    """These files, where a folder stands for the splits_0.csv, splits_1.csv, ... that CLAM wrote there."""
    found = []
    for path in paths:
        with reading(path):
            if not path.is_dir():
                found.append(path)
                continue
            inside = [each for each in path.iterdir() if re.fullmatch(r"splits_\d+\.csv", each.name)]
        if not inside:
            raise SlidewiseError(f"{path} holds no split files named splits_0.csv, splits_1.csv and so on.")
        found += sorted(inside, key=lambda each: (len(each.name), each.name))
    return list(dict.fromkeys(found))


def read_split_file(path: Path) -> list[SplitEntry]:
    """The ids of a split file in either of its forms."""
    entries = list(_entries(path))
    if entries and all(split_named(entry.name) == entry.name.lower() for entry in entries):
        raise SlidewiseError(f"{path} has no columns train and test. Give a table with a column split to --labels.")
    return entries


def _entries(path: Path) -> Iterator[SplitEntry]:
    table = read_table(path, ("train", "training"))
    splits = {column: split for column in table.columns if (split := split_named(column.header))}
    others = [column for column in table.columns if column not in splits]
    is_ticked = len(table) > 1 and all(row[column].lower() in TICKS for row in table for column in splits)
    ids = table.find(*columns.SLIDE) or (others[0] if others else None)
    for row in table:
        for column, split in splits.items():
            if is_ticked and ids:
                if TICKS[row[column].lower()]:
                    yield SplitEntry(row[ids], split, row.place)
            elif row[column]:
                yield SplitEntry(row[column], split, row.place)
