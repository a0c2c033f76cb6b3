"""Tell one version of a user's method from another, so that a run is not resumed with a different loss."""

import hashlib
from dataclasses import is_dataclass
from types import CodeType, FunctionType
from typing import Any

LIBRARIES = ("slidewise", "torch", "builtins")
PLAIN = (bool, int, float, str, type(None))


def fingerprint_class(cls: type) -> str:
    """A short hash of the code and the plain attributes of a class, and of the user's classes that it inherits from.

    It is taken from the compiled code, since a notebook keeps no source. Comments and line numbers do not count.
    """
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] not in LIBRARIES]
    inherited = [base.__name__ for base in cls.__mro__ if base.__module__.startswith("slidewise.")]
    members = [item for base in own for item in sorted(vars(base).items())]
    described = [(name, _describe(value)) for name, value in members if name == "__init__" or not name.startswith("__")]
    return hashlib.sha256(repr([inherited, described]).encode()).hexdigest()[:8]


def _describe(value: Any) -> Any:
    value = getattr(value, "__func__", value)  # of a static or class method
    if isinstance(value, FunctionType):
        used = (value.__globals__.get(name) for name in value.__code__.co_names)
        constants = [each for each in used if isinstance(each, PLAIN)]
        return _describe(value.__code__), _describe(value.__defaults__), constants
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _describe(value.co_consts)
    if isinstance(value, tuple | list):
        return [_describe(item) for item in value]
    return value if isinstance(value, PLAIN) or is_dataclass(value) else type(value).__name__
