"""Write docs/api.md from the docstrings of the public names: `make api`."""

import inspect
import re
from dataclasses import MISSING, fields, is_dataclass
from functools import cached_property
from importlib import import_module

from manual import ROOT

from slidewise.engine.core.validation import setting_info

PAGE = ROOT / "docs/api.md"
OPENING = """\
# API reference

This page lists everything that Slidewise offers to Python programs. Names that are not here may change in any release.
The page is made from the docstrings by `make api`, so `help()` shows the same text. For worked examples, see
[the tutorial](tutorial.md) and each command's own page.

A mistake in your input raises `SlidewiseError`, whose message names the cause. Settings are frozen dataclasses that
take keywords and check them at once. Nothing is printed: pass an `observer`, or set up the `slidewise` logger.
"""
# A package offers its `__all__`. From any other module, only the names given here are public.
MODULES = {
    "slidewise.engine": None,
    "slidewise.engine.tissue": None,
    "slidewise.engine.encoders.load": ["load_encoder", "Encoder"],
    "slidewise.engine.training.data.corpus": ["open_corpus"],
    "slidewise.engine.training.data.recipes": ["recipe"],
    "slidewise.engine.training.data.feed": ["Feed"],
    "slidewise.probes": None,
    "slidewise.probes.mil": None,
    "slidewise.probes.dense.finetuning": ["finetune"],
    "slidewise.probes.dense.settings": ["Classify", "Detect", "Segment"],
    "slidewise.probes.predict": None,
    "slidewise.probes.search": None,
    "slidewise.viewer": None,
    "slidewise.kernels.topk": ["top_k"],
}
ARGUMENT = re.compile(r"^ {4}\*{0,2}(\w+): (.*(?:\n {8}.*)*)", re.MULTILINE)


def public_names(module_name):
    """The module's public functions and classes, by name."""
    module = import_module(module_name)
    found = {name: getattr(module, name) for name in MODULES[module_name] or module.__all__}
    offered = {name: value for name, value in found.items() if inspect.isfunction(value) or inspect.isclass(value)}
    return dict(sorted(offered.items(), key=lambda item: (inspect.isclass(item[1]), item[0])))


def one_line(text):
    return " ".join(text.split())


def split_docstring(value):
    """The prose of a docstring, and what it says of each argument."""
    prose, _, rest = (inspect.getdoc(value) or "").partition("\nArgs:\n")
    listed, _, after = rest.partition("\n\n")
    arguments = {name: one_line(text) for name, text in ARGUMENT.findall(listed)}
    prose = re.sub(r"^(Returns|Raises|Yields):\n +", r"*\1:* ", f"{prose.strip()}\n\n{after}", flags=re.MULTILINE)
    return prose.strip(), arguments


def parameters(function):
    return [each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")]


def default_text(default):
    """A default as it would be typed. That of a settings class is the class with no arguments."""
    if is_dataclass(default) and not inspect.isclass(default):
        return f"{type(default).__name__}()"
    if isinstance(default, tuple) and any(map(is_dataclass, default)):
        return f"({', '.join(map(default_text, default))})"
    return default.__name__ if inspect.isfunction(default) else repr(default)


def call(name, function):
    """`name(first, second=2, *, third=None)`."""
    words = []
    for each in parameters(function):
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "")
        default = "" if each.default is each.empty else f"={default_text(each.default)}"
        words.append(f"{stars}{each.name}{default}")
    return f"`{name}({', '.join(words)})`"


def table(headers, rows):
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in (headers, *rows)]
    lines = [f"| {line} |" for line in lines]
    lines.insert(1, "|---" * len(headers) + "|")
    return "\n".join(lines) if rows else ""


def is_settings(value):
    return is_dataclass(value) and any(setting_info(field).help for field in fields(value))


def setting_row(field):
    info = setting_info(field)
    default = field.default if field.default_factory is MISSING else field.default_factory()
    shown = "required" if default is MISSING else f"`{default_text(default)}`"
    return f"`{field.name}`", info.default_text or shown, one_line(info.help)


def members(cls):
    """The documented methods and properties that Slidewise gives the class."""
    found = {}
    for owner in reversed(cls.__mro__):
        if owner.__module__.startswith("slidewise"):
            found |= {name: member for name, member in vars(owner).items() if not name.startswith("_")}
    for name, member in found.items():
        is_property = isinstance(member, property | cached_property)
        if (is_property or inspect.isroutine(member)) and member.__doc__:
            prose, arguments = split_docstring(member)
            explained = [f"`{argument}`: {text}" for argument, text in arguments.items()]
            yield (
                f"`{name}`" if is_property else call(name, getattr(cls, name)),
                one_line(" ".join([prose, *explained])),
            )


def entry(name, value):
    prose, arguments = split_docstring(value)
    parts = [f"### {name}"]
    if is_settings(value):
        parts += [prose, table(("Setting", "Default", "Meaning"), [setting_row(field) for field in fields(value)])]
    elif inspect.isfunction(value) or arguments:
        rows = [(f"`{argument}`", text) for argument, text in arguments.items()]
        parts += [call(name, value), prose, table(("Argument", "Meaning"), rows)]
    else:
        parts.append(prose)
        if is_dataclass(value):
            names = [f"`{field.name}`" for field in fields(value) if not field.name.startswith("_")]
            parts.append(f"Fields: {', '.join(names)}.")
    if inspect.isclass(value):
        parts.append(table(("Member", "Meaning"), list(members(value))))
    return "\n\n".join(part for part in parts if part)


def page_text():
    links = [(f"[`{module}`](#{module.replace('.', '')})", ", ".join(public_names(module))) for module in MODULES]
    parts = [OPENING.strip(), table(("Import from", "Names"), links)]
    for module in MODULES:
        parts.append(f"## {module}")
        parts += [entry(name, value) for name, value in public_names(module).items()]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page_text())
