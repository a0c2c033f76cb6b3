"""Spell settings the way that stored files spell them.

A store, a run or a study is resumed only if its identity matches, and that identity is a list of settings or a hash
of one. The spelling is therefore part of the file format. It is stated explicitly, so that neither a renamed class
nor a new setting changes the identity of what users have already stored.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, fields
from typing import Any


def stored_settings(settings: Any, always: Sequence[str], never: Collection[str] = ()) -> dict[str, Any]:
    """The values of a settings dataclass that identify a piece of work.

    A setting that is in neither list is included only when it differs from its default, so work that was stored
    before that setting existed keeps its identity. Give such a setting a default that behaves as before.

    Args:
        settings: An instance of a dataclass.
        always: The settings that version 1 of the format stores, in its order. Never change this list.
        never: The settings that do not change the result.
    """
    stored = {name: getattr(settings, name) for name in always}
    for field in fields(settings):
        value = getattr(settings, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if field.name not in always and field.name not in never and value != default:
            stored[field.name] = value
    return stored


def hashed_text(name: str, values: Mapping[str, Any]) -> str:
    """`name(key=value, ...)`, which is the text that version 1 of the formats hashes for a group of plain values."""
    arguments = ", ".join(f"{key}={value!r}" for key, value in values.items())
    return f"{name}({arguments})"
