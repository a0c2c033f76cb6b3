"""Read a table as people save it: CSV, TSV or xlsx, with titles and gaps. Every cell stays text."""

import csv
import io
import re
import zipfile
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from slidewise.engine.core.errors import SlidewiseError, cause

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
MAX_TABLE_BYTES = 256_000_000
MAX_TITLE_ROWS = 30


@dataclass(frozen=True)
class Row:
    place: str  # the file and line, for messages
    cells: dict[str, str]  # by column name, in lower case with underscores


def column_name(header: str) -> str:
    return re.sub(r"[\s_-]+", "_", header.strip().lower())


def read_table(path: Path, keys: Collection[str]) -> list[Row]:
    """The rows below the header, which is the first row with a column named in `keys`."""
    try:
        rows = read_workbook(path, keys) if path.suffix.lower() == ".xlsx" else read_text(path, keys)
    except UnicodeDecodeError as error:
        raise SlidewiseError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8' or as xlsx.") from error
    except (OSError, csv.Error, zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise SlidewiseError(f"{path} cannot be read as a table: {cause(error)}.") from error
    if (top := header_row(rows, keys)) is None:
        raise SlidewiseError(f"{path} has no column named {' or '.join(keys)} in its first {MAX_TITLE_ROWS} rows.")

    names = [column_name(cell) for cell in rows[top]]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise SlidewiseError(f"{path} has two columns named {twice[0]}.")
    columns = {name: names.index(name) for name in names}  # of several without a name, the first
    table = []
    for line, row in enumerate(rows[top + 1 :], start=top + 2):
        cells, place = [cell.strip() for cell in row], f"{path}, row {line}"
        if any(cells[len(names) :]):
            raise SlidewiseError(f"{place} has more cells than the header: is a comma in a value not quoted?")
        if any(cells) and row != rows[top]:
            cells += [""] * len(names)
            table.append(Row(place, {name: cells[column] for name, column in columns.items()}))
    return table


def header_row(rows: list[list[str]], keys: Collection[str]) -> int | None:
    return next((n for n, row in enumerate(rows[:MAX_TITLE_ROWS]) if any(column_name(c) in keys for c in row)), None)


def check_table_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise SlidewiseError(f"{path} holds {size:,} bytes, and the limit for a table is {MAX_TABLE_BYTES:,}.")


def read_text(path: Path, keys: Collection[str]) -> list[list[str]]:
    """The delimiter is the one under which a header appears."""
    check_table_size(path, path.stat().st_size)
    text = path.read_text(encoding="utf-8-sig")
    for delimiter in "\t;,|":
        start = list(islice(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), MAX_TITLE_ROWS))
        if (top := header_row(start, keys)) is not None:
            # One column has no delimiter, and its values may hold any of them.
            if len(start[top]) == 1 and delimiter != "\t":
                continue
            return list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True))
    return []


def read_workbook(path: Path, keys: Collection[str]) -> list[list[str]]:
    """The one sheet that has a header."""
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        check_table_size(path, sum(member.file_size for member in archive.infolist()))
    with path.open("rb") as file:
        workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        for sheet in workbook:
            sheet.reset_dimensions()  # some programs state too few rows, and the rest would be lost
        sheets = {sheet.title: [[cell_text(cell) for cell in row] for row in sheet.iter_rows()] for sheet in workbook}
    found = [name for name, rows in sheets.items() if header_row(rows, keys) is not None]
    if len(found) > 1:
        raise SlidewiseError(f"{path} has such a table on several sheets ({', '.join(found)}): keep one.")
    return sheets[found[0]] if found else []


def cell_text(cell: object) -> str:
    """A cell as it is shown, where it matters: the number 7 formatted as 000 is the id 007."""
    value, shown_as = getattr(cell, "value", None), getattr(cell, "number_format", None) or ""
    if isinstance(value, int) and set(shown_as) == {"0"}:
        return str(value).zfill(len(shown_as))
    return "" if value is None else str(value)
