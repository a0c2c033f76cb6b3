"""Users' names of classes and encoders, made to fit a figure."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from slidewise.engine.core.text import printable

LINE_CHARACTERS = 32
NAME_CHARACTERS = 2 * LINE_CHARACTERS
MAX_CHARACTERS = 4 * LINE_CHARACTERS  # for names that differ only in their middle


def short(name: str) -> str:
    """A name that fits in a figure. A long one is wrapped, and a very long one loses its middle."""
    return _wrapped(_without_middle(name, NAME_CHARACTERS))


def distinct(names: Sequence[str]) -> list[str]:
    """Names that fit in one figure, and that still differ from each other."""
    return [_wrapped(label) for label in distinct_lines(names)]


def distinct_lines(names: Sequence[str]) -> list[str]:
    """The same as `distinct`, with each name on one line."""
    labels = [_without_middle(name, NAME_CHARACTERS) for name in names]
    for position in _repeated(labels):
        labels[position] = _without_middle(names[position], MAX_CHARACTERS)
    for position in _repeated(labels):
        labels[position] += f" ({position + 1})"
    return labels


def _repeated(labels: Sequence[str]) -> list[int]:
    counts = Counter(labels)
    return [position for position, label in enumerate(labels) if counts[label] > 1]


def _without_middle(name: str, characters: int) -> str:
    name = printable(name)
    half = characters // 2
    return name if len(name) <= characters else f"{name[: half - 1]}…{name[-half:]}"


def _wrapped(label: str) -> str:
    return textwrap.fill(label, LINE_CHARACTERS) if len(label) > LINE_CHARACTERS else label
