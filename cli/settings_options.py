"""Turn a settings class into a command's options, so that no default, range or help text is stated twice."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass
from functools import wraps
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

from typer import BadParameter, Option

from slidewise.engine.core.validation import alternatives, field_types, setting_info


@dataclass(frozen=True)
class Offer:
    """Which fields of a settings parameter become options, as in `Annotated[Runtime, Offer(only=("device",))]`."""

    only: tuple[str, ...] | None = None
    without: tuple[str, ...] = ()

    def includes(self, name: str) -> bool:
        return (self.only is None or name in self.only) and name not in self.without


def expand_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command an option for each field of each parameter that is annotated with a settings class.

    The command is called with the settings built from those options. Fields of two classes that have the same flag
    share one option. A required field that is not offered comes from the command's own parameter of that name, as
    `train`'s METHOD does. Typer reads options from a signature, so one is assembled.
    """
    parameters: dict[str, inspect.Parameter] = {}
    groups: dict[str, tuple[type, dict[str, SettingOption]]] = {}
    for name, parameter in inspect.signature(command).parameters.items():
        kind = parameter.annotation
        offer = Offer()
        if get_origin(kind) is Annotated and isinstance(get_args(kind)[1], Offer):
            kind, offer = get_args(kind)
        if not (isinstance(kind, type) and is_dataclass(kind)):
            parameters[name] = parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            continue
        hints = field_types(kind)
        options = {f.name: SettingOption(f, hints[f.name]) for f in fields(kind) if offer.includes(f.name)}
        groups[name] = (kind, options)
        for option in options.values():
            parameters.setdefault(option.key, option.parameter())

    @wraps(command)
    def invoke(**given: Any) -> None:
        arguments = {name: value for name, value in given.items() if not name.startswith("setting_")}
        for name, (kind, options) in groups.items():
            values = {field: option.parse(given[option.key]) for field, option in options.items()}
            values |= {f.name: given[f.name] for f in fields(kind) if f.name not in options and is_required(f)}
            arguments[name] = kind(**{field: value for field, value in values.items() if value is not None})
        command(**arguments)

    invoke.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    invoke.__annotations__ = {}
    del invoke.__wrapped__
    return invoke


def is_required(field: Field[Any]) -> bool:
    return field.default is MISSING and field.default_factory is MISSING


class SettingOption:
    """One field as an option. Several numbers are separated by commas, and for several texts it is repeated."""

    def __init__(self, field: Field[Any], hint: Any) -> None:
        self.info = setting_info(field)
        self.flags = self.info.flags or ("--" + field.name.replace("_", "-"),)
        self.key = "setting_" + self.flags[-1].lstrip("-").replace("-", "_")
        self.default = field.default if field.default_factory is MISSING else None
        kind = next(kind for kind in alternatives(hint) if kind is not NoneType)
        self.several = get_origin(kind) in (tuple, dict, Mapping)
        self.kind = alternatives(get_args(kind)[0])[0] if self.several else kind

    def parameter(self) -> inspect.Parameter:
        flags = self.flags
        kind = self.kind
        default: Any = self.default
        shown: bool | str = self.info.default_text or True
        if self.several and kind in (int, float):
            kind = str
            default = ",".join(map(str, default)) if default else None
        elif self.several or kind in (str, Path):
            kind = list[str]  # even for one text, so that a second is seen and not silently preferred
            shown = self.info.default_text or (default if isinstance(default, str) else False)
            default = MISSING if default is MISSING else None
        elif kind is bool and default is not False:
            flags = (f"{flags[0]}/--no-{flags[0].removeprefix('--')}",)
        info = self.info
        option = Option(*flags, help=info.help, rich_help_panel=info.panel, metavar=info.metavar, show_default=shown)
        return inspect.Parameter(
            self.key,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if default is MISSING else default,
            annotation=Annotated[kind, option],
        )

    def parse(self, given: Any) -> Any:
        """The field's value, or None to leave it at its default."""
        if given is None:
            return None
        if self.several and self.kind in (int, float):
            try:
                return tuple(map(self.kind, given.replace(",", " ").split()))
            except ValueError as error:
                problem = f"{given!r} is not a list of numbers, separated by commas."
                raise BadParameter(problem, param_hint=self.flags[-1]) from error
        if not isinstance(given, list):
            return given
        if self.several:
            return given or None
        if len(set(given)) > 1:
            problem = f"it takes one value, and was given both {given[0]!r} and {given[-1]!r}."
            raise BadParameter(problem, param_hint=self.flags[-1])
        return given[0] if given else None
