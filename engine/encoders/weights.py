"""Put a checkpoint's tensors into a backbone, all of them or none, and fingerprint the result."""

import hashlib
import re
import sys
from typing import Any

import timm
import torch
from torch import Tensor, nn

from slidewise.engine.core.errors import SlidewiseError

SHOWN = 3  # names of each kind in an error
DERIVED = ("relative_position_index", "attn_mask")  # buffers that timm once stored and now computes
OLD_SWIN = "layers.0.downsample.reduction.weight"


def convert_as_timm(tensors: dict[str, Any], backbone: Any) -> dict[str, Any]:
    """Apply timm's own conversions. They resize what does not fit, so they are only for the files timm names."""
    family = sys.modules[timm.models.model_entrypoint(backbone.pretrained_cfg["architecture"]).__module__]
    return family.checkpoint_filter_fn(tensors, backbone) if hasattr(family, "checkpoint_filter_fn") else tensors


def load_strictly(backbone: Any, tensors: dict[str, Any], source: str) -> None:
    """Fill every weight of the backbone, or raise an error that names `source` and lists what is wrong."""
    wanted = backbone.state_dict()
    found = _convert(tensors, wanted, backbone.pretrained_cfg.get("classifier") or ())
    problems = {
        "missing": [name for name in wanted if name not in found],
        "unexpected": [name for name in found if name not in wanted],
        "misshapen": [
            f"{name} is {_form(found[name])}, not {_form(tensor)}"
            for name, tensor in wanted.items()
            if name in found and _form(found[name]) != _form(tensor)
        ],
    }
    if not any(problems.values()):
        backbone.load_state_dict(found)
        # Checked after the copy, where float64 may have overflowed.
        problems = {"with NaN or infinity": [name for name, tensor in wanted.items() if not _finite(tensor)]}
    if any(problems.values()):
        lines = [f"Cannot use the weights of {source}:"]
        lines += [_listing(kind, names) for kind, names in problems.items() if names]
        raise SlidewiseError("\n  ".join(lines))


def hash_weights(backbone: nn.Module) -> str:
    """SHA-256 of the names, shapes and little-endian float32 values, in the order of the names."""
    digest = hashlib.sha256()
    for name, tensor in sorted(backbone.state_dict().items()):
        if tensor.is_floating_point():
            digest.update(f"{name} {list(tensor.shape)}\n".encode())
            digest.update(tensor.flatten().numpy().astype("<f4", copy=False).data)
    return digest.hexdigest()


def _convert(tensors: dict[str, Any], wanted: dict[str, Tensor], classifier: str | tuple[str, ...]) -> dict[str, Any]:
    """Bring older names up to date, drop the classifier, and supply batch norm's unused counters."""
    if OLD_SWIN in tensors and OLD_SWIN not in wanted:  # timm 0.5.4 merged patches at a stage's end, not its start.
        tensors = {
            re.sub(r"(?<=^layers\.)\d+(?=\.downsample\.)", lambda stage: str(int(stage[0]) + 1), name): tensor
            for name, tensor in tensors.items()
        }
    classifiers = (classifier,) if isinstance(classifier, str) else classifier
    heads = ("AuxLogits.", *(name.partition(".")[0] + "." for name in classifiers))
    counters = {name: tensor for name, tensor in wanted.items() if name.endswith("num_batches_tracked")}
    kept = (name for name in tensors if name in wanted or not (name.startswith(heads) or name.endswith(DERIVED)))
    return {name: tensors[name] for name in kept} | counters


def _form(value: Any) -> str:
    """What two tensors must share for one to be copied into the other."""
    if not isinstance(value, Tensor):
        return type(value).__name__
    if value.layout != torch.strided or value.is_meta:
        return "not a dense tensor"
    dtype = "float" if value.is_floating_point() else str(value.dtype).removeprefix("torch.")
    return f"{dtype}{list(value.shape)}"


def _finite(tensor: Tensor) -> bool:
    return tensor.numel() == 0 or bool(torch.stack(tensor.aminmax()).isfinite().all())


def _listing(kind: str, names: list[str]) -> str:
    return f"{len(names)} {kind}: {'; '.join(names[:SHOWN])}{'; ...' if len(names) > SHOWN else ''}"
