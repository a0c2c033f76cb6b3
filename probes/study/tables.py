"""TOML tables as settings classes, with errors that name the table and the key."""

import tomllib
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from slidewise.engine.core.errors import SlidewiseError, reading
from slidewise.engine.core.validation import checked, field_types
from slidewise.engine.encoders.spec import suggest

MAX_BYTES = 256 << 10

Table = dict[str, Any]


def read_toml(path: Path) -> Table:
    """The file's top-level table. A byte-order mark is allowed."""
    with reading(path), path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise SlidewiseError(f"{path} is larger than a study's file may be, {MAX_BYTES >> 10} KiB.")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise SlidewiseError(f"{path} is not UTF-8 text, as TOML must be: save it as UTF-8.") from error
    except RecursionError as error:
        raise SlidewiseError(f"{path} is nested too deeply.") from error
    except ValueError as error:
        raise SlidewiseError(f"{path} is not valid TOML: {error}.") from error


def keyed(table: Any, where: str) -> Table:
    """The table with underscores in its keys, where it may have had the command line's dashes."""
    if not isinstance(table, dict):
        raise SlidewiseError(f"{where} must be a table, not {table!r}.")
    plain = {key.replace("-", "_"): value for key, value in table.items()}
    if len(plain) < len(table):
        raise SlidewiseError(f"{where} has a key twice, with dashes and with underscores.")
    return plain


def build(kinds: tuple[type, ...], table: Table, where: str) -> list[Any]:
    """One instance of each settings class, from the keys that are its fields. Any other key is an error.

    Args:
        kinds: The settings classes that share the table.
        table: The keys and values.
        where: The table's name, for errors.
    """
    known = [field.name for kind in kinds for field in fields(kind)]
    for key in table:
        if key not in known:
            advice = suggest(key, known) or f" Its keys are {', '.join(dict.fromkeys(known))}."
            raise SlidewiseError(f"{where} has no key {key!r}.{advice}")
    return [_build_one(kind, table, where) for kind in kinds]


def _build_one(kind: type, table: Table, where: str) -> Any:
    values = {}
    for field in fields(kind):
        if field.name in table:
            values[field.name] = table[field.name]
        elif field.default is MISSING and field.default_factory is MISSING:
            raise SlidewiseError(f"{where} needs {field.name}.")
    try:
        for key, value in values.items():
            _check_texts(key, value)
            values[key] = checked(key, value, field_types(kind)[key])
        return kind(**values)
    except SlidewiseError as error:
        raise SlidewiseError(f"{where}: {error}") from error


def _check_texts(key: str, value: Any) -> None:
    """TOML reads the backslash of a Windows path as the start of an escape, such as a new line."""
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, str) and (not item.strip() or min(item) < " "):
            raise SlidewiseError(f"{key} is empty or holds a control character: {item!r}. Write paths with / in them.")
