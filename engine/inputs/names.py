"""Match what a table or a file calls a slide or a patch to its id."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from urllib.parse import unquote

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import some
from slidewise.engine.inputs.patients import barcode_in
from slidewise.engine.inputs.source import without_suffix

WHOLE_FLOAT = re.compile(r"(\d+)\.0")  # pandas writes a column of numbers with gaps so, as in CLAM's split files
BARCODE_LENGTHS = (12, 15, 16, 19)  # up to the patient, the sample, its vial and the portion


class Names:
    """Finds the id that a table means: as it is, less a suffix, by its last parts, or by its TCGA barcode."""

    def __init__(self, ids: Iterable[str]) -> None:
        self.ids = dict.fromkeys(ids)

    def find(self, text: str, place: str, is_path: bool = False) -> str | None:
        """The one id that `text` stands for, if any. The arguments are those of `find_all`."""
        return _only(self.find_all(text, place, is_path), text, place)

    def find_all(self, text: str, place: str, is_path: bool = False) -> list[str]:
        """The ids that `text` stands for. Only the barcode of a patient, a sample or a slide can stand for several.

        Args:
            text: A table's cell, or a file's name.
            place: Where the text stands, for a refusal.
            is_path: Whether it is a file's path, which may begin above the folder that was embedded.
        """
        if text in self.ids:
            return [text]
        path = unquote(text) if text.startswith(("http://", "https://")) else text
        path = plain(path).replace("\\", "/").removeprefix("./")
        stem = without_suffix(path.removesuffix(".h5").removesuffix(".pt"))
        for form in (text, path, stem):
            found = form if form in self.ids else _only(self._by_tail.get(form, []), text, place)
            if found:
                return [found]
        if is_path:
            for tail in (*tails(path), *tails(stem)):
                for each in self._by_tail.get(tail, ()):
                    if plain(each) == tail:
                        return [each]
        whole = WHOLE_FLOAT.fullmatch(text)
        if whole:
            found = _only(self._by_number.get(whole[1].lstrip("0"), []), text, place)
            return [found] if found else []
        return self._find_barcode(tails(stem)[-1])

    def _find_barcode(self, name: str) -> list[str]:
        barcode = barcode_in(name)
        if not barcode:
            return []
        if len(name) == len(barcode.whole):
            return self._by_barcode.get(barcode.whole, [])
        # It has more than the barcode, such as a UUID. A slide with another UUID is another scan.
        candidates = self._by_barcode.get(barcode.whole, [])
        return [each for each in candidates if _stem(each).upper() in (name.upper(), barcode.whole)]

    @cached_property
    def _by_tail(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for each in self.ids:
            for tail in dict.fromkeys(tails(plain(each)) + tails(plain(without_suffix(each)))):
                found[tail].append(each)
        return found

    @cached_property
    def _by_number(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for each in self.ids:
            if _stem(each).isdecimal():
                found[_stem(each).lstrip("0")].append(each)
        return found

    @cached_property
    def _by_barcode(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for each in self.ids:
            if barcode := barcode_in(each):
                for start in {barcode.whole, *(barcode.whole[:length] for length in BARCODE_LENGTHS)}:
                    found[start].append(each)
        return found


def _only(found: list[str], text: str, place: str) -> str | None:
    if len(found) > 1:
        raise SlidewiseError(f"{place}: {text!r} could be any of {some(found)}. Give more of its name or its path.")
    return found[0] if found else None


def _stem(path: str) -> str:
    return without_suffix(path).rpartition("/")[2]


def plain(text: str) -> str:
    """Without what cannot be seen: macOS keeps accents apart from their letters, and pasted spaces do not break."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def tails(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`, for `a/b/c`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
