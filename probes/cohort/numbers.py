"""Read a column of numbers as spreadsheets write them, and refuse what could be either of two numbers."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal

from slidewise.engine.core.errors import SlidewiseError

LARGEST = 1e30  # its square must still be a number
TYPED = str.maketrans({"\u2212": "-", " ": None, "\xa0": None, "\u202f": None, "\u2009": None, "\u2019": "'"})
TYPED |= {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}  # the full-width forms of East Asian keyboards
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 is a thousand in one country, and near 1 in another
HUNDREDS = re.compile(r"[+-]?[1-9]\d\d")


def _form(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands}']\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d{{1,3}})?", re.ASCII)


FORMS = {".": _form(".", ","), ",": _form(",", ".")}  # by the decimal mark


class NumberColumn:
    """The cells of a column together tell whether its decimal mark is a point or a comma.

    Args:
        header: The column's name, for messages.
        cells: All its cells.
    """

    def __init__(self, header: str, cells: Iterable[str]) -> None:
        self.header = header
        texts = {_bare(cell) for cell in cells}
        marks = [_marks(text) for text in texts]
        self._proven = {own[0] for own in marks if len(own) == 1}
        self._has_hundreds = any(HUNDREDS.fullmatch(text) for text in texts)

    def read(self, cell: str, place: str, advice: str = "") -> float:
        """The number in a cell. 45% is 0.45. `place` names the row in a refusal, and `advice` ends that."""
        text = _bare(cell)
        marks = _marks(text)
        if not marks:
            raise SlidewiseError(f"{place}: {self.header!r} holds {cell!r}, which is not a plain number.{advice}")
        mark = self._decimal_mark(text, cell, place) if GROUPED.fullmatch(text) else marks[0]
        digits = Decimal(re.sub(rf"[^\deE{mark}+-]", "", text).replace(mark, "."))
        value = float(digits / 100 if cell.translate(TYPED).endswith("%") else digits)
        if not math.isfinite(value) or abs(value) > LARGEST:
            raise SlidewiseError(f"{place}: {self.header!r} holds {cell!r}, and the limit is {LARGEST:g}.")
        return value

    def _decimal_mark(self, text: str, cell: str, place: str) -> str:
        """Of a cell such as 1.234. Among whole numbers such as 754, it may well be a thousand."""
        if len(self._proven) == 1:
            return next(iter(self._proven))
        if "." in text and not self._proven and not self._has_hundreds:
            return "."
        raise SlidewiseError(
            f"{place}: {self.header!r} holds {cell!r}, which could be {re.sub('[.,]', '', text)} or "
            f"{text.replace(',', '.')}. Save the column without thousands separators, and with another number of "
            "decimals than three."
        )


def _bare(cell: str) -> str:
    """Without spaces between thousands, a percent sign, or the apostrophe that keeps a cell as text."""
    is_two_numbers = re.search(r"\d\s+(?!\d{3}(?!\d))\d", cell)
    return cell if is_two_numbers else cell.translate(TYPED).removeprefix("'").removesuffix("%")


def _marks(text: str) -> list[str]:
    """The decimal marks under which the text is a number."""
    return [mark for mark, form in FORMS.items() if form.fullmatch(text)]
