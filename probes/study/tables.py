"""TOML tables as frozen dataclasses, with errors that name the table and the key."""

import tomllib
from dataclasses import MISSING, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from slidewise.engine.core.errors import SlidewiseError, reading
from slidewise.engine.encoders.spec import suggest

MAX_BYTES = 256 << 10
WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes", dict: "a table"}

Table = dict[str, Any]


def read_toml(path: Path) -> Table:
    with reading(path), path.open("rb") as file:
        if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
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
    """With the command line's dashes as underscores."""
    if not isinstance(table, dict):
        raise SlidewiseError(f"{where} must be a table, not {table!r}.")
    if len(plain := {key.replace("-", "_"): value for key, value in table.items()}) < len(table):
        raise SlidewiseError(f"{where} has a key twice, with dashes and with underscores.")
    return plain


def build(kinds: tuple[type, ...], table: Table, where: str) -> list[Any]:
    """One of each dataclass, from the keys that are its fields. Any other key is an error."""
    known = [{field.name: field for field in fields(kind)} for kind in kinds]
    for key in table:
        if not any(key in own for own in known):
            offered = [name for own in known for name in own]
            advice = suggest(key, offered) or f" Its keys are {', '.join(offered)}."
            raise SlidewiseError(f"{where} has no key {key!r}.{advice}")
    built = []
    for kind, own in zip(kinds, known, strict=True):
        if absent := [n for n, f in own.items() if f.default is f.default_factory is MISSING and n not in table]:
            raise SlidewiseError(f"{where} needs {absent[0]}.")
        hints = get_type_hints(kind)
        try:
            built.append(kind(**{key: _as(hints[key], value, key) for key, value in table.items() if key in own}))
        except SlidewiseError as error:
            raise SlidewiseError(f"{where}: {error}") from error
    return built


def _as(hint: Any, value: Any, key: str) -> Any:
    """A lone value stands for a list of one."""
    choices = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    wanted = next(choice for choice in choices if choice is not NoneType)
    if get_origin(wanted) is tuple:
        return tuple(_as(get_args(wanted)[0], each, key) for each in (value if isinstance(value, list) else [value]))
    if get_origin(wanted) is Literal:
        if value not in get_args(wanted):
            raise SlidewiseError(f"{key} must be one of {', '.join(get_args(wanted))}, not {value!r}.")
        return value
    wanted = get_origin(wanted) or wanted
    if type(value) is not wanted and (wanted, type(value)) != (float, int):
        raise SlidewiseError(f"{key} must be {WORDS[wanted]}, not {value!r}.")
    if wanted is str and (not value.strip() or min(value) < " "):
        raise SlidewiseError(f"{key} is empty or holds a control character: {value!r}. Write paths with / in them.")
    return value
