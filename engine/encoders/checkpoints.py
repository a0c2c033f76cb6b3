"""Read a checkpoint without running anything in it, and find the backbone's tensors in its publisher's layout."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from slidewise.engine.core.errors import SlidewiseError


class Layout(NamedTuple):
    """Where a backbone lies in a checkpoint."""

    container: tuple[str, ...]  # the nested keys that lead to the tensors
    prefix: str = ""  # before each of the backbone's names
    discard: tuple[str, ...] = ()  # how the names of the parts used only in training start


# The first row whose container and prefix are both there is taken.
LAYOUTS = {
    "VISSL": Layout(("classy_state_dict", "base_model", "model", "trunk"), "_feature_blocks."),
    "VISSL, converted": Layout(("model_state_dict",), "_feature_blocks.", ("heads.",)),
    "VISSL, flat": Layout((), "_feature_blocks.", ("heads.",)),
    "MoCo": Layout(("state_dict",), "module.encoder_q.", ("module.encoder_k.", "module.queue")),
    "SwAV": Layout((), "module.", ("module.projection_head.", "module.prototypes.")),
    "Barlow Twins, full": Layout(("model",), "module.backbone.", ("module.projector.", "module.bn.")),
    "CTransPath, Swin, torchvision's training script": Layout(("model",)),
    "DataParallel": Layout(("state_dict",), "module."),
    "timm's training script": Layout(("state_dict",)),
    "timm, torchvision, Lunit, Barlow Twins' backbone": Layout(()),
}


def read_tensors(path: Path) -> dict[str, Any]:
    """The backbone's tensors in the file, under timm's names. Unknown entries are kept, so that loading lists them."""
    checkpoint = _read(path)
    for container, prefix, discard in LAYOUTS.values():
        entries = checkpoint
        for key in container:
            entries = entries.get(key) if isinstance(entries, dict) else None
        if isinstance(entries, dict) and any(str(name).startswith(prefix) for name in entries):
            kept = {str(name): value for name, value in entries.items() if not str(name).startswith(discard)}
            tensors = {name.removeprefix(prefix): value for name, value in kept.items()}
            if len(tensors) < len(kept):
                raise SlidewiseError(f"{path} holds some tensors twice, with and without the prefix '{prefix}'.")
            return tensors
    raise SlidewiseError(f"{path} holds no named tensors.")


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise SlidewiseError(f"Cannot read the weights {path}: {error.strerror}.") from error
    if not start:
        raise SlidewiseError(f"{path} is empty.")
    try:
        if start[8:] == b"{":  # A safetensors file starts with its header's length, then that JSON.
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=start.startswith(b"PK"))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        refused = re.search(r"GLOBAL (\S+)", str(error))
        if refused:
            raise SlidewiseError(
                f"{path} holds more than tensors and plain values ({refused[1]}), and loading it could run code. "
                "Save the tensors alone, with safetensors or torch.save(model.state_dict(), ...)."
            ) from error
        raise SlidewiseError(f"{path} is truncated, damaged, or not a safetensors or torch.save file.") from error
