"""Class names: `--map`, `--drop`, and the check that one class is not spelt in two ways."""

import math
import unicodedata
from collections.abc import Iterable

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import some
from slidewise.engine.slides.base import number
from slidewise.probes.cohort.settings import TableOptions


def class_key(name: str) -> str | float:
    """What is left of a class without its spelling: `Tumour` and `tumour` have one key, and so have `1` and `1.0`."""
    value = number(name)
    if math.isnan(value) or "_" in name:
        return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return value


def check_spelling(classes: Iterable[str]) -> None:
    """Refuse two spellings of one class, which would be scored as two."""
    seen: dict[str | float, str] = {}
    for name in sorted(classes):
        other = seen.setdefault(class_key(name), name)
        if other != name:
            raise SlidewiseError(
                f"The classes {other!r} and {name!r} differ only in spelling: make them the same, or merge them "
                f"with --map {name + '=' + other!r}."
            )


class ClassMap:
    """Applies `--map` and `--drop`, and remembers the classes that it met, so that a misspelt option is refused."""

    def __init__(self, options: TableOptions) -> None:
        self._options = options
        self._new_names = {class_key(old): new for old, new in options.map.items()}
        self._dropped = set(map(class_key, options.drop))
        self._met: dict[str, str] = {}  # each class with its new name

    def rename(self, name: str) -> str:
        """The class after `--map`. A class that is dropped keeps its name."""
        if name not in self._met:
            renamed = self._options.map.get(name) or self._new_names.get(class_key(name), name)
            self._met[name] = name if self.is_dropped(name) else renamed
        return self._met[name]

    def is_dropped(self, name: str) -> bool:
        """Whether `--drop` names this class."""
        return bool(self._dropped) and class_key(name) in self._dropped

    def apply(self, name: str | None) -> str | None:
        """The class after both options, or None if it is left out."""
        if name is None:
            return None
        renamed = self.rename(name)
        return None if self.is_dropped(renamed) else renamed

    def check_all_met(self) -> None:
        """Refuse an option that names no class."""
        before = set(map(class_key, self._met))
        after = set(map(class_key, self._met.values()))
        unknown = [f"--map names {old!r}" for old in self._options.map if class_key(old) not in before]
        unknown += [f"--drop names {name!r}" for name in self._options.drop if class_key(name) not in before | after]
        if unknown:
            classes = some([repr(name) for name in sorted(self._met)], 20) or "none"
            raise SlidewiseError(f"{unknown[0]}, which is not a class. The classes are: {classes}.")
