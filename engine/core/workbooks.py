"""Read the sheets of an Excel or OpenDocument workbook as rows of text."""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, time
from pathlib import Path
from xml.etree import ElementTree

from slidewise.engine.core import opendocument
from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.core.text import some

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_CELLS = 20_000_000
EXACT_BELOW = 1e15  # a spreadsheet keeps 15 digits of a number


class NoSuchSheetError(SlidewiseError):
    """A workbook lacks the sheet that was asked for."""


@dataclass
class Sheet:
    """The cells of one sheet, or of a text table, before its header is known."""

    name: str | None
    rows: list[list[str]]
    hidden: bool = False
    merged: list[tuple[int, int, int]] = field(default_factory=list)  # first row, last row and column, from 0


def cell_text(value: object) -> str:
    """A cell's value as text. Whole numbers have no decimal point, since they are often ids, and dates are ISO 8601."""
    if isinstance(value, float):
        if value.is_integer() and abs(value) < EXACT_BELOW:
            return str(int(value))
        return f"{value:.15G}"  # a longer id has lost digits, and its exponent shows that
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return str(value)


def read_sheets(path: Path, sheet_name: str | None = None) -> list[Sheet]:
    """All the worksheets of a workbook, or only the one named."""
    import python_calamine as calamine

    sheets = []
    try:
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as workbook:
            listed = [each for each in workbook.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
            chosen = _named([each.name for each in listed], sheet_name, path)
            for each in listed:
                if each.name not in chosen:
                    continue
                has_merges = path.suffix.lower() != ".ods"
                cells = workbook.get_sheet_by_name(each.name, load_merged_cells=has_merges)
                last_row, last_column = cells.end or (0, 0)
                if (last_row + 1) * (last_column + 1) > MAX_CELLS:
                    raise SlidewiseError(
                        f"The sheet {each.name} of {path} reaches to row {last_row + 1:,} and column "
                        f"{last_column + 1:,}, and the limit is {MAX_CELLS:,} cells. Is there a stray cell?"
                    )
                rows = [
                    [cell.value if isinstance(cell, calamine.CellError) else cell_text(cell) for cell in row]
                    for row in cells.to_python(skip_empty_area=False, preserve_errors=True)
                ]
                sheet = Sheet(each.name, rows, hidden=each.visible != calamine.SheetVisibleEnum.Visible)
                if has_merges:
                    sheet.merged = [(top, bottom, left) for (top, left), (bottom, _) in cells.merged_cell_ranges]
                sheets.append(sheet)
    except calamine.PasswordError as error:
        raise SlidewiseError(f"{path} is protected by a password: save a copy without one.") from error
    except calamine.CalamineError as error:
        raise SlidewiseError(f"{path} cannot be read as a workbook: {cause(error)}.") from error
    return sheets


def _named(names: list[str], sheet_name: str | None, path: Path) -> list[str]:
    if sheet_name is None:
        return names
    chosen = [name for name in names if name.strip().casefold() == sheet_name.strip().casefold()]
    if not chosen:
        raise NoSuchSheetError(f"{path} has no sheet named {sheet_name!r}. Its sheets are: {some(names, 20)}.")
    return chosen


def restore_formats(path: Path, sheet: Sheet) -> None:
    """Write the number 7 as 007 where the file shows it so, since such a number is an id, and find the merges of ods.

    python-calamine gives neither, so they are looked up in the file.
    """
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if opendocument.CONTENT in archive.namelist():
            _restore_ods(archive, sheet)
        else:
            _restore_xlsx(archive, sheet)


def _restore_ods(archive: zipfile.ZipFile, sheet: Sheet) -> None:
    for cell in opendocument.filled_cells(archive, sheet.name):
        for row in cell.rows[: max(len(sheet.rows) - cell.rows.start, 0)]:
            values = sheet.rows[row]
            for column in cell.columns[: max(len(values) - cell.columns.start, 0)]:
                if cell.rows_spanned > 1:
                    sheet.merged.append((row, row + cell.rows_spanned - 1, column))
                if values[column].isdecimal() and values[column].zfill(len(cell.shown_number)) == cell.shown_number:
                    values[column] = cell.shown_number


def _restore_xlsx(archive: zipfile.ZipFile, sheet: Sheet) -> None:
    widths = _padded_styles(archive)
    if not widths:
        return
    for row, column, style in _number_cells(archive, sheet.name):
        if style in widths and sheet.rows[row][column].isdecimal():
            sheet.rows[row][column] = sheet.rows[row][column].zfill(widths[style])


def _padded_styles(archive: zipfile.ZipFile) -> dict[str, int]:
    """The number of digits of each cell style whose format is all zeros."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    codes = {each.get("numFmtId"): each.get("formatCode", "") for each in styles.iterfind("{*}numFmts/{*}numFmt")}
    widths = {}
    for number, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf")):
        code = codes.get(style.get("numFmtId"), "")
        if re.fullmatch("00+", code):
            widths[str(number)] = len(code)
    return widths


def _number_cells(archive: zipfile.ZipFile, sheet_name: str | None) -> Iterator[tuple[int, int, str]]:
    """The row, the column and the style of each cell that holds a number."""
    listed = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    [entry] = [each for each in listed if each.get("name") == sheet_name]
    [link] = [value for key, value in entry.attrib.items() if key.endswith("}id")]
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    [target] = [each.attrib["Target"] for each in links if each.get("Id") == link]
    with archive.open(target[1:] if target.startswith("/") else f"xl/{target}") as file:
        for _, element in ElementTree.iterparse(file):
            if element.tag.endswith("}row"):
                for cell in element:
                    address = re.fullmatch(r"([A-Z]+)(\d+)", cell.get("r", ""))
                    if address and cell.get("t", "n") == "n" and cell.findtext("{*}v"):
                        yield int(address[2]) - 1, _column_number(address[1]), cell.get("s", "0")
                element.clear()


def _column_number(letters: str) -> int:
    """A is 0, Z is 25 and AA is 26."""
    number = 0
    for letter in letters:
        number = number * 26 + ord(letter) - ord("A") + 1
    return number - 1
