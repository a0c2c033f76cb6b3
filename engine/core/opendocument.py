"""Look up what python-calamine does not give of an OpenDocument sheet: merged cells, and numbers as they are shown."""

import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree import ElementTree

TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
CONTENT = "content.xml"


@dataclass(frozen=True)
class Cell:
    """A cell that holds a value. Rows and columns count from 0."""

    rows: range  # equal neighbours are written once, with a count
    columns: range
    rows_spanned: int  # over 1 where it is merged with the cells below it
    shown_number: str  # empty unless it holds a number


def filled_cells(archive: zipfile.ZipFile, sheet_name: str | None) -> Iterator[Cell]:
    """The cells of one sheet that hold a value."""
    is_wanted = False
    top = 0
    with archive.open(CONTENT) as file:
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            if event == "start" and element.tag == f"{TABLE}table":
                is_wanted = element.get(f"{TABLE}name") == sheet_name
                top = 0
            elif event == "end" and element.tag == f"{TABLE}table-row":
                rows = range(top, top + _count(element, "number-rows-repeated"))
                if is_wanted:
                    yield from _cells_of(element, rows)
                top = rows.stop
                element.clear()


def _cells_of(row: ElementTree.Element, rows: range) -> Iterator[Cell]:
    left = 0
    for cell in row:
        columns = range(left, left + _count(cell, "number-columns-repeated"))
        kind = cell.get(f"{OFFICE}value-type")
        if kind:
            shown = "".join(text for line in cell.iterfind("{*}p") for text in line.itertext())
            yield Cell(rows, columns, _count(cell, "number-rows-spanned"), shown if kind == "float" else "")
        left = columns.stop


def _count(element: ElementTree.Element, attribute: str) -> int:
    text = element.get(TABLE + attribute, "")
    return int(text) if text.isdecimal() else 1
