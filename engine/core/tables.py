"""Read a table as people save it: text, a workbook or a DataFrame, with titles and gaps. Every cell stays text."""

import csv
import gzip
import io
import os
import re
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, TypeGuard, runtime_checkable

from slidewise.engine.core.decoding import decode_text
from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.core.text import printable, some
from slidewise.engine.core.urls import is_url, public_url
from slidewise.engine.core.workbooks import (
    WORKBOOK_SUFFIXES,
    NoSuchSheetError,
    Sheet,
    cell_text,
    read_sheets,
    restore_formats,
)

TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
TABLE_SUFFIXES = (
    *TEXT_SUFFIXES,
    *WORKBOOK_SUFFIXES,
    *(suffix + packing for suffix in TEXT_SUFFIXES for packing in (".gz", ".zip")),
)
MAX_TABLE_BYTES = 256_000_000  # once unpacked
MAX_TITLE_ROWS = 30
INVISIBLE = "\0\ufeff\u200b "  # what exports and pasting leave around a value
FORMULA_STARTS = tuple("=+-@")
ESCAPED_STARTS = tuple(f"'{start}" for start in FORMULA_STARTS)  # as `csv_bytes` writes them
DELIMITERS = "\t;,|"
# #REF!, #NAME? and #N/A, in any language of Excel; a column too narrow for its number; LibreOffice's Err:502.
SPREADSHEET_ERROR = re.compile(r"#\S+[!?]|#N/?[ABDV]|#GETTING_DATA|#{3,}|Err:\d{3}", re.IGNORECASE)


@runtime_checkable
class DataFrame(Protocol):
    """A pandas DataFrame. Slidewise does not depend on pandas."""

    def itertuples(self, *args: Any, **kwargs: Any) -> Any: ...


TableSource = str | os.PathLike[str] | DataFrame


def is_data_frame(source: object) -> TypeGuard[DataFrame]:
    """Whether `source` is a pandas DataFrame."""
    return hasattr(source, "itertuples")


def is_table_file(path: Path) -> bool:
    """Whether the file's name is that of a table, such as `labels.xlsx` or `labels.csv.gz`."""
    return path.name.lower().endswith(TABLE_SUFFIXES)


def is_spreadsheet_error(cell: str) -> bool:
    """Whether a cell shows a failed formula, such as `#REF!` or `#N/A`, in place of a value."""
    return SPREADSHEET_ERROR.fullmatch(cell) is not None


def column_name(header: str) -> str:
    """A header in lower case with underscores: `Slide ID` is `slide_id`."""
    return re.sub(r"[\s_-]+", "_", header.strip().lower())


def column_key(header: str) -> str:
    """What headers are compared by: `SlideID`, `Slide.ID` and `slide_id` have one key."""
    return re.sub(r"[\s_.\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", header).casefold())


@dataclass(frozen=True)
class Column:
    """One column of a table."""

    header: str  # as it is written; empty if the column has none
    number: int  # from 0


class Table:
    """The rows below a header. `table[0]`, `len(table)` and `for row in table` work as for a list."""

    def __init__(self, name: str, headers: Sequence[str], sheet: str | None = None) -> None:
        self.name = name  # the file, for messages
        self.sheet = sheet
        self.columns = [Column(header, number) for number, header in enumerate(headers)]
        self.rows: list[Row] = []
        self._by_key: dict[str, list[Column]] = defaultdict(list)
        for column in self.columns:
            self._by_key[column_key(column.header)].append(column)
        self._checked: set[tuple[Column, ...]] = set()

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator["Row"]:
        return iter(self.rows)

    def __getitem__(self, number: int) -> "Row":
        return self.rows[number]

    def has(self, name: str) -> bool:
        """Whether any column has this name, in any spelling."""
        return column_key(name) in self._by_key

    def find(self, *names: str, exact_first: bool = False) -> Column | None:
        """The column with the first of `names` that the table has, whatever its case, spaces, dots and dashes.

        Two columns of that name are refused, unless they hold the same values. For a name that the user typed, set
        `exact_first`: the header that is spelt exactly so then wins.
        """
        for name in names:
            matches = self._by_key.get(column_key(name))
            if not matches:
                continue
            if exact_first:
                matches = [column for column in matches if column.header == name.strip()] or matches
            if len(matches) > 1 and column_key(name):
                self._check_equal(tuple(matches))
            return matches[0]
        return None

    def values(self, column: Column) -> list[str]:
        """The cells of a column, from top to bottom."""
        return [row[column] for row in self.rows]

    def _check_equal(self, columns: tuple[Column, ...]) -> None:
        if columns in self._checked:
            return
        for row in self.rows:
            if len({row[column] for column in columns}) > 1:
                which = " and ".join(f"{column.header!r} (column {column.number + 1})" for column in columns[:5])
                raise SlidewiseError(
                    f"{self.name} has two columns named {column_name(columns[0].header)}, {which}, and they differ "
                    f"in row {row.number}. Rename one of them."
                )
        self._checked.add(columns)


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    """One row of a table. `row[column]` is its cell in a column that `Table.find` gave."""

    table: Table
    number: int  # as a spreadsheet counts, from 1
    values: list[str]

    def __getitem__(self, column: Column) -> str:
        """A URL comes without its credentials, so that no id, label or report can hold them."""
        cell = self.values[column.number] if column.number < len(self.values) else ""
        return public_url(cell) if "://" in cell and is_url(cell) else cell

    @property
    def place(self) -> str:
        """The file and the row, for messages."""
        return f"{self.table.name}, row {self.number}"


def read_table(
    source: TableSource, keys: Collection[str], sheet_name: str | None = None, wanted: Collection[str] = ()
) -> Table:
    """Read a table from a file or a pandas DataFrame.

    Args:
        source: A file with one of `TABLE_SUFFIXES`, or a DataFrame. Any other file is read as text.
        keys: Names of columns. The header is the first row that has one of them.
        sheet_name: The sheet of a workbook. It is needed only if several sheets have such a table, and it is not
            used for text or a DataFrame.
        wanted: Names of further columns that will be read. Of several sheets, the one that has most of them is taken.
    """
    if is_data_frame(source):
        sheet = _frame_sheet(source)
        if _header_row(sheet.rows[:1], keys) is None:
            raise _no_header("The DataFrame", [sheet], keys)
        return _below_header("The DataFrame", sheet, 0)
    if not isinstance(source, str | os.PathLike):
        raise SlidewiseError(f"A table must be a file or a pandas DataFrame, not a {type(source).__name__}.")

    path = Path(source)
    is_workbook = path.suffix.lower() in WORKBOOK_SUFFIXES
    try:
        _check_size(path, path.stat().st_size)
        if is_workbook:
            _check_unpacked_size(path)
            sheets = read_sheets(path, sheet_name)
        else:
            sheets = [_text_sheet(decode_text(_unpacked(path), path), keys)]
        sheet, top = _choose_sheet(path, sheets, keys, wanted)
        if is_workbook:
            restore_formats(path, sheet)
    except (OSError, EOFError, csv.Error, zipfile.BadZipFile, zlib.error, RuntimeError, SyntaxError) as error:
        raise SlidewiseError(f"{path} cannot be read as a table: {cause(error)}.") from error
    return _below_header(str(path), sheet, top)


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    """A CSV file. Text that a spreadsheet would run as a formula gets an apostrophe, which `read_table` takes off."""

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return f"'{printable(value)}" if value.lstrip().startswith(FORMULA_STARTS) else printable(value)

    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(cell, header))
    writer.writerows(map(cell, row) for row in rows)
    return text.getvalue().encode()


def read_tables(
    sources: Sequence[TableSource], keys: Collection[str], sheet_name: str | None = None, wanted: Collection[str] = ()
) -> list[Table]:
    """`read_table` for each source. `sheet_name` applies to the workbooks that have it, of which there must be one."""
    tables: dict[int, Table] = {}
    refusals = []
    for number, source in enumerate(sources):
        try:
            tables[number] = read_table(source, keys, sheet_name, wanted)
        except NoSuchSheetError as error:
            refusals.append(error)
    if refusals and not any(table.sheet for table in tables.values()):
        raise refusals[0]
    return [
        tables[number] if number in tables else read_table(source, keys, None, wanted)
        for number, source in enumerate(sources)
    ]


def _below_header(name: str, sheet: Sheet, top: int) -> Table:
    rows = sheet.rows
    for first, last, column in sheet.merged:  # a patient written once, across the rows of all their slides
        if top < first < len(rows) and column < len(rows[first]):
            for cells in rows[first + 1 : last + 1]:
                cells[column] = rows[first][column]

    headers = [cell.strip() for cell in rows[top]]
    table = Table(name, headers, sheet.name)
    for number, cells in enumerate(islice(rows, top + 1, None), start=top + 2):
        cells[:] = [cell.strip().strip(INVISIBLE) for cell in cells]
        cells[:] = [cell[1:] if cell.startswith(ESCAPED_STARTS) else cell for cell in cells]
        row = Row(table, number, cells)
        if any(cells[len(headers) :]):
            raise SlidewiseError(f"{row.place} has more cells than the header: is a comma in a value not quoted?")
        if any(cells) and cells != headers:
            table.rows.append(row)
    return table


def _header_row(rows: list[list[str]], keys: Collection[str]) -> int | None:
    known = {column_key(key) for key in keys}
    for number, row in enumerate(rows[:MAX_TITLE_ROWS]):
        if any(column_key(cell) in known for cell in row):
            return number
    return None


def _no_header(name: str, sheets: list[Sheet], keys: Collection[str]) -> SlidewiseError:
    message = f"{name} has no column named {some(keys, 8, ' or ')} in its first {MAX_TITLE_ROWS} rows."
    rows = [[cell[:60] for cell in row if cell.strip()] for sheet in sheets[:1] for row in sheet.rows[:MAX_TITLE_ROWS]]
    fullest = max(rows, key=len, default=[])
    if fullest:
        message += f" Its columns seem to be: {some([repr(cell) for cell in fullest], 12)}."
    return SlidewiseError(message)


def _choose_sheet(path: Path, sheets: list[Sheet], keys: Collection[str], wanted: Collection[str]) -> tuple[Sheet, int]:
    """The sheet that holds the table, and the number of its header row."""
    found = [(sheet, top) for sheet in sheets if (top := _header_row(sheet.rows, keys)) is not None]
    if not found:
        raise _no_header(str(path), sheets, keys)
    headers = [{column_key(cell) for cell in sheet.rows[top]} - {""} for sheet, top in found]

    ranks = []
    for (sheet, top), own in zip(found, headers, strict=True):
        is_dictionary = any(_describes(sheet.rows[top:], other) for other in headers if other is not own)
        has_rows = any(any(row) for row in islice(sheet.rows, top + 1, None))
        ranks.append((has_rows, not is_dictionary, len(own & {column_key(name) for name in wanted}), not sheet.hidden))
    best = [each for each, rank in zip(found, ranks, strict=True) if rank == max(ranks)]
    if len(best) > 1:
        names = some([repr(sheet.name) for sheet, _ in best], 20)
        raise SlidewiseError(
            f"{path} has such a table on several sheets ({names}): choose one with --sheet-name, or keep only one."
        )
    return best[0]


def _describes(rows: list[list[str]], headers: set[str]) -> bool:
    """Whether the rows are a data dictionary: one that lists another sheet's headers down one of its columns."""
    for number, first in enumerate(rows[0]):
        if column_key(first) in headers:
            listed = {column_key(row[number]) for row in rows[: 2 * len(headers) + MAX_TITLE_ROWS]}
            if len(listed & headers) > 1:
                return True
    return False


def _check_size(path: Path, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise SlidewiseError(f"{path} holds more than {MAX_TABLE_BYTES:,} bytes, which is the limit for a table.")


def _check_unpacked_size(path: Path) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _check_size(path, sum(member.file_size for member in archive.infolist()))


def _unpacked(path: Path) -> bytes:
    """The bytes of a text table, which may be packed by gzip or zip."""
    suffix = path.suffix.lower()
    if suffix == ".zip":
        _check_unpacked_size(path)
        with zipfile.ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.lower().endswith(TEXT_SUFFIXES)]
            names = [name for name in names if not Path(name).name.startswith(".")]  # macOS adds ._labels.csv
            if len(names) != 1:
                raise SlidewiseError(f"{path} must hold one text table, and holds {some(names) or 'none'}.")
            return archive.read(names[0])
    with gzip.open(path) if suffix == ".gz" else path.open("rb") as file:
        data = file.read(MAX_TABLE_BYTES + 1)
    _check_size(path, len(data))
    return data


def _text_sheet(text: str, keys: Collection[str]) -> Sheet:
    """The delimiter is the one under which a header appears."""
    lines = io.StringIO(text, newline=None)
    seen = []
    for delimiter in DELIMITERS:
        lines.seek(0)
        start = list(islice(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), MAX_TITLE_ROWS))
        seen += start
        top = _header_row(start, keys)
        # A single column has no delimiter, and its values may hold any of them but a tab.
        if top is not None and (len(start[top]) > 1 or delimiter == "\t"):
            lines.seek(0)
            return Sheet(None, list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)))
    return Sheet(None, [max(seen, key=len, default=[])])  # only for the message


def _frame_sheet(frame: Any) -> Sheet:
    """An index that has a name, as `set_index("slide_id")` leaves it, is a column too."""
    if any(name is not None for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    rows = [[str(header) for header in frame.columns]]
    for values, gaps in zip(frame.itertuples(index=False, name=None), frame.isna().to_numpy(), strict=True):
        rows.append(["" if gap else cell_text(value) for value, gap in zip(values, gaps, strict=True)])
    return Sheet(None, rows)
