"""Match what a table or a file calls a slide or a patch to its id."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import some
from slidewise.engine.inputs.source import without_suffix


class Names:
    """Finds the id that a table means: as it is, less a suffix, or by its last parts where those are unique."""

    def __init__(self, ids: Iterable[str]) -> None:
        self.ids = dict.fromkeys(ids)

    @cached_property
    def _tails(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for each in self.ids:
            for tail in dict.fromkeys(tails(plain(each)) + tails(plain(without_suffix(each)))):
                found[tail].append(each)
        return found

    def find(self, text: str, place: str, is_path: bool = False) -> str | None:
        """A file's path may also begin above the folder that was embedded."""
        path = plain(text).replace("\\", "/").removeprefix("./")
        forms = [text, path, without_suffix(path.removesuffix(".h5").removesuffix(".pt"))]
        for form in forms:
            if form in self.ids:
                return form
            if len(found := self._tails.get(form, [])) > 1:
                raise SlidewiseError(f"{place}: {text!r} could be any of {some(found)}. Give more of its path.")
            if found:
                return found[0]
        found = [
            each for form in forms for tail in tails(form) for each in self._tails.get(tail, ()) if plain(each) == tail
        ]
        return found[0] if found and is_path else None


def plain(text: str) -> str:
    """Without what cannot be seen: macOS keeps accents apart from their letters, and pasted spaces do not break."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def tails(path: str) -> list[str]:
    """a/b/c, b/c, c"""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
