"""Read a checkpoint into one flat table of names, without running anything in it."""

import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from slidewise.engine.core.errors import SlidewiseError

MAX_DEPTH = 12  # of dictionaries within dictionaries
MAX_ENTRIES = 200_000
MAX_STAND_INS = 32
WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# What training programs save beside their tensors, such as their arguments. Each is read as an empty stand-in.
NOTES = re.compile(
    r"(argparse|numpy|omegaconf|pathlib|lightning|pytorch_lightning|lightning_fabric|typing|collections)\..*"
    r"|(builtins\.|__builtin__\.)?(dict|list|int|long|float|str|unicode|bool)"
)


class _Ignored:
    """Takes the place of an object in a checkpoint, and keeps nothing of it."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _IgnoredTable:
    """The same for a kind of dictionary, since torch's reader puts items only into those that it knows."""

    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


def read_tensors(paths: Sequence[Path]) -> dict[str, Any]:
    """Every value in a file or its shards. The keys of nested dictionaries are joined with dots, as layers' are."""
    entries: dict[str, Any] = {}
    for path in paths:
        for count, (name, value) in enumerate(_flatten(_read(path), "", MAX_DEPTH)):
            if count > MAX_ENTRIES:
                raise SlidewiseError(f"{path} holds over {MAX_ENTRIES:,} entries. Save the network's weights alone.")
            name = WRAPPERS.sub("", name)
            if isinstance(value, torch.Tensor) and name in entries:
                raise SlidewiseError(f"{path} holds some tensors twice, such as {name}.")
            entries.setdefault(name, value)
    if not any(name and isinstance(value, torch.Tensor) for name, value in entries.items()):
        raise SlidewiseError(f"{paths[0]} holds no named tensors.")
    return entries


def _flatten(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict) or not value or not depth:
        yield name, value
        return
    for key, inner in value.items():
        yield from _flatten(inner, f"{name}.{key}" if name else str(key), depth - 1)


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise SlidewiseError(f"Cannot read the weights {path}: {error.strerror}.") from error
    if not start:
        raise SlidewiseError(f"{path} is empty.")
    stand_ins: list[Any] = []
    while True:
        try:
            if start[8:] == b"{":  # A safetensors file starts with its header's length, then that JSON.
                return load_file(path)
            with torch.serialization.safe_globals(stand_ins):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK"))
        except Exception as error:  # A damaged pickle can raise nearly anything.
            refused = re.search(r"GLOBAL (\S+)", str(error))
            if not refused:
                raise SlidewiseError(
                    f"{path} is truncated, damaged, or not a safetensors or torch.save file."
                ) from error
            name = refused[1]
            if not NOTES.fullmatch(name) or len(stand_ins) == MAX_STAND_INS:
                raise SlidewiseError(
                    f"{path} holds more than tensors and plain values ({name}), and loading it could run code. "
                    "Save the tensors alone, with safetensors or torch.save(model.state_dict(), ...)."
                ) from error
            stand_in = _IgnoredTable if name.lower().endswith("dict") else _Ignored
            stand_ins.append((stand_in, name if "." in name else f"builtins.{name}"))
