"""Settings classes: frozen, keyword-only and type-checked, with each field's default, range and help stated once.

    @settings_class
    class Svm:
        folds: int = setting(10, "Number of cross-validation folds.", low=2, high=1000)

Python callers, a study's TOML file and the command line all go through the same checks. A class may add a
`__post_init__` for rules that join several fields; it runs after the fields have been checked one by one.
"""

import inspect
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, dataclass_transform, get_args, get_origin, get_type_hints

from slidewise.engine.core.errors import SlidewiseError

REQUIRED: Any = MISSING  # the default of a setting that has none
TYPE_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Path: "a path"}

T = TypeVar("T")


@dataclass(frozen=True)
class SettingInfo:
    """What `setting` was told about a field."""

    help: str = ""
    low: float | None = None
    high: float | None = None
    flags: tuple[str, ...] = ()
    panel: str | None = None
    metavar: str | None = None
    default_text: str | None = None
    fallback: Any = None


def setting(
    default: Any,
    help: str,
    *,
    low: float | None = None,
    high: float | None = None,
    flags: str | tuple[str, ...] = (),
    panel: str | None = None,
    metavar: str | None = None,
    default_text: str | None = None,
    fallback: Any = None,
    positional: bool = False,
) -> Any:
    """Declare a field of a settings class.

    Args:
        default: The default value, or `REQUIRED`.
        help: One or more sentences that stand alone, for `--help` and the class's docstring.
        low: The least value that is allowed. In a tuple it applies to each item.
        high: The greatest value that is allowed.
        flags: The command line's names for it, where they are not `--field-name`.
        panel: The heading under which `--help` lists it.
        metavar: What `--help` shows in place of its value, such as `TABLE`.
        default_text: What the default means, where it is None or empty.
        fallback: The value that a default of None turns into. `is_given` still tells it from the user's own.
        positional: Whether it may also be given without its name, as in `Training("simclr")`.
    """
    flags = (flags,) if isinstance(flags, str) else flags
    metadata = {SettingInfo: SettingInfo(help, low, high, flags, panel, metavar, default_text, fallback)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata, hash=False)
    return field(default=default, metadata=metadata, kw_only=not positional)


def setting_info(declared: Field[Any]) -> SettingInfo:
    """The help, range and flags of a field of a settings class."""
    return declared.metadata.get(SettingInfo, SettingInfo())


def is_given(settings: object, name: str) -> bool:
    """Whether a field with a `fallback` was given a value. A copy made by `dataclasses.replace` has them all given."""
    return name not in vars(settings).get("_not_given", ())


@dataclass_transform(kw_only_default=True, frozen_default=True)
def settings_class(cls: type[T]) -> type[T]:
    """Make `cls` a frozen, keyword-only dataclass that checks its fields, and list them in its docstring."""
    own_checks = getattr(cls, "__post_init__", None)

    def check_all(self: Any) -> None:
        _check_fields(self)
        if own_checks:
            own_checks(self)

    summary = inspect.cleandoc(cls.__doc__ or "")
    cls.__post_init__ = check_all  # type: ignore[attr-defined]
    made: Any = dataclass(frozen=True, kw_only=True)(cls)
    arguments = [f"    {each.name}: {setting_info(each).help}" for each in fields(made)]
    made.__doc__ = "\n".join([summary, "", "Args:", *arguments]).strip()
    return made


@cache
def field_types(cls: type) -> dict[str, Any]:
    """The type of each field of a settings class."""
    return get_type_hints(cls)


def alternatives(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type."""
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Refuse a number outside `low` to `high`, and NaN. None passes."""
    if value is not None and not low <= value <= high:
        allowed = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
        raise SlidewiseError(f"{name} must be {allowed}, not {value:g}.")


def check_choice(name: str, value: object, choices: object) -> None:
    """Refuse a value that is not one of the `Literal` type `choices`."""
    if not isinstance(value, str) or value not in get_args(choices):
        raise SlidewiseError(f"{name} must be one of {', '.join(get_args(choices))}, not {value!r}.")


def checked(name: str, value: Any, hint: Any) -> Any:
    """`value` as Python's own form of the type `hint`, since NumPy's numbers cannot be stored as JSON.

    A lone value stands for a tuple of one, and texts such as `OLD=NEW` stand for a dictionary.
    """
    allowed = alternatives(hint)
    if value is None and NoneType in allowed:
        return None
    errors = []
    for kind in allowed:
        if kind is not NoneType:
            try:
                return _converted(name, value, kind)
            except SlidewiseError as error:
                errors.append(error)
    raise errors[0]


def _check_fields(settings: Any) -> None:
    hints = field_types(type(settings))  # type: ignore[arg-type]
    for declared in fields(settings):
        name = declared.name
        info = setting_info(declared)
        value = getattr(settings, name)
        if value is None and info.fallback is not None:
            vars(settings).setdefault("_not_given", []).append(name)
            value = info.fallback
        value = checked(name, value, hints[name])
        low = -math.inf if info.low is None else info.low
        high = math.inf if info.high is None else info.high
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, int | float):
                check_range(name, item, low, high)
        object.__setattr__(settings, name, value)


def _converted(name: str, value: Any, kind: Any) -> Any:
    origin = get_origin(kind)
    if kind is Any:
        return value
    if origin is tuple:
        return tuple(checked(name, item, get_args(kind)[0]) for item in _items(value))
    if origin in (dict, Mapping):
        key_type, value_type = get_args(kind)
        if value_type is Any and not isinstance(value, Mapping):
            raise SlidewiseError(f"{name} must be a table, not {value!r}.")
        pairs = value if isinstance(value, Mapping) else _pairs(name, value)
        return {checked(name, key, key_type): checked(name, item, value_type) for key, item in pairs.items()}
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        value = value.item()
    if origin is Literal:
        check_choice(name, value, kind)
        return value
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if kind is int and is_number and (isinstance(value, Integral) or value % 1 == 0):
        return int(value)
    if kind is float and is_number:
        return float(value)
    if kind is Path and isinstance(value, str | os.PathLike):
        return Path(value)
    if kind not in (int, float) and isinstance(value, origin or kind):
        return value
    raise SlidewiseError(f"{name} must be {TYPE_WORDS.get(kind, f'a {kind.__name__}')}, not {value!r}.")


def _items(value: Any) -> list[Any]:
    if value is None:
        return []
    is_several = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return list(value) if is_several and getattr(value, "ndim", 1) == 1 else [value]


def _pairs(name: str, texts: Any) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in _items(texts):
        old, _, new = str(text).rpartition("=")  # a class such as ">=5" may hold the sign itself
        if not old or not new:
            raise SlidewiseError(f"{name} must have the form OLD=NEW, not {text!r}.")
        if pairs.setdefault(old, new) != new:
            raise SlidewiseError(f"{name} gives {old!r} two values: {pairs[old]!r} and {new!r}.")
    return pairs
