"""Bring the user's own code to the process that runs it: a function by its name, or a network as an object.

Workers are fresh interpreters. They know neither the caller's `sys.path` nor the classes of its notebook.
"""

import importlib
import io
import os
import re
import site
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Self

from slidewise.engine.core.errors import SlidewiseError, cause

PY = "py:"
PY_NAME = rf"{PY}(.+?):([^\W\d]\w*)"
OBJECT = "object:"


class PackedNetwork(str):
    """The spec of a network that was passed as an object. It reads `object:CLASS`, and carries the network along."""

    pickled: bytes
    search_path: list[str]

    @classmethod
    def of(cls, network: Any) -> Self:
        """Pack a `torch.nn.Module` or an `Encoder` as it is now. Later changes to it are not seen."""
        import cloudpickle
        import torch

        from slidewise.engine.encoders.encoder import as_encoder

        encoder = as_encoder(network, "An encoder is a name, a torch.nn.Module or an Encoder, and this one is")
        buffer = io.BytesIO()
        try:
            torch.save(encoder, buffer, pickle_module=cloudpickle)
        except Exception as error:  # the user's classes can raise anything
            raise SlidewiseError(
                f"The network cannot be sent to a worker process ({cause(error)}). "
                "Write a function that builds it, and give py:MODULE:FUNCTION."
            ) from error
        packed = cls(OBJECT + re.sub(r"\W", "_", type(encoder.module).__name__))
        packed.pickled = buffer.getvalue()
        packed.search_path = [str(Path(folder).absolute()) for folder in sys.path]
        return packed

    def unpack(self) -> Any:
        """A new copy of the network, on the CPU."""
        import torch

        sys.path.extend(folder for folder in self.search_path if folder not in sys.path)
        with running(self):
            # These bytes are the caller's own network, packed by `of`. They never come from a file.
            return torch.load(io.BytesIO(self.pickled), map_location="cpu", weights_only=False)


def locate(name: str) -> str:
    """`py:MODULE:FUNCTION` with MODULE's folder before it, unless MODULE is installed. Nothing is imported."""
    folder, module, function = _parts(name)
    return f"{PY}{folder / module if folder else module}:{function}"


def import_function(name: str) -> Callable[[], Any]:
    """The function that `py:MODULE:FUNCTION` names."""
    folder, module_name, function = _parts(name)
    if folder:
        top = module_name.partition(".")[0]
        if not PathFinder.find_spec(top, [str(folder)]):
            raise SlidewiseError(f"Cannot use {name}: there is no {top}.py in {folder}.")
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # last, so that no file of the user's hides a library
    with running(name):
        module = importlib.import_module(module_name)
    if folder and not Path(getattr(module, "__file__", None) or "/").is_relative_to(folder):
        raise SlidewiseError(f"Cannot use {name}: Python already has another module named {module_name}. Rename yours.")
    found = getattr(module, function, None)
    if not callable(found):
        raise SlidewiseError(f"Cannot use {name}: {module_name} has no function {function}.")
    return found


@contextmanager
def running(name: str) -> Iterator[None]:
    """Turn an error in the user's code into one line that says what it was, and where."""
    try:
        yield
    except SlidewiseError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        libraries = ("<frozen", str(Path(__file__).parent), str(Path(os.__file__).parent), *site.getsitepackages())
        theirs = [frame for frame in frames if not frame.filename.startswith(libraries)]
        where = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
        raise SlidewiseError(f"{name} raised {type(error).__name__}: {cause(error)}{where}") from error


def _parts(name: str) -> tuple[Path | None, str, str]:
    """The folder to import from (None for an installed module), the module and the function."""
    match = re.fullmatch(PY_NAME, name)
    assert match
    place, function = match.groups()
    folder, separator, module = place.removesuffix(".py").rpartition("/")
    if module == "__main__":
        raise SlidewiseError(f"A worker process cannot import {name}. Pass the network itself in place of its name.")
    if not all(part.isidentifier() for part in module.replace("-", "_").split(".")):
        raise SlidewiseError(f"Cannot use {name}: '{module}' is not the name of a Python module.")
    if separator or place.endswith(".py"):
        return Path(os.path.expanduser(folder + separator)).absolute(), module, function  # noqa: PTH111
    installed = (*site.getsitepackages(), site.getusersitepackages())
    for entry in ("", *sys.path):
        root = Path(entry).absolute()
        if PathFinder.find_spec(module.partition(".")[0], [str(root)]):
            return None if str(root) in installed else root, module, function
    return None, module, function
