"""Users' names, made fit for a message."""

from collections.abc import Collection
from itertools import islice


def some(names: Collection[object], most: int = 5, between: str = ", ") -> str:
    """List the first few names, and count the rest: `a, b and 3 more`."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return between.join(map(str, islice(names, most))) + rest


def counted(number: int, singular: str, plural: str | None = None) -> str:
    """`1 slide`, `2,000 slides`. Give `plural` where it does not just add an s."""
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def printable(text: str) -> str:
    """File names may hold control characters and stray bytes, which must not reach a terminal or a page."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def as_utf8(name: str) -> str:
    """A file's name may hold bytes that are no text, which HDF5 and Parquet refuse."""
    return name.encode(errors="backslashreplace").decode()
