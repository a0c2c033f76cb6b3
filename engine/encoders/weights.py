"""Find a backbone among a checkpoint's tensors, load all of them or none, and fingerprint the result."""

import hashlib
import re
import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import timm
import torch
from torch import Tensor, nn

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders.presets import Preset
from slidewise.engine.encoders.renaming import Tensors, to_timm

SHOWN = 3  # names of each kind in an error
MAX_PREFIX_PARTS = 12
DERIVED = ("relative_position_index", "attn_mask", "position_ids")  # buffers that are now computed, not stored
# What may lie beside a backbone's own layers without changing its output: the parts that only training uses.
TRAINING_PARTS = re.compile(
    r"head|proj|predict|prototypes|classifier|pooler|decoder|caption|queue|criterion|loss|"
    r"^(fc\d*|AuxLogits|text|text_model|mask_token|masked_embed|logit_scale|logit_bias)$"
)
# Where a training program keeps its result. Its momentum copy, which fits as well, then raises no question.
RESULTS = ("state_dict.module.encoder_q", "model", "state_dict.module", "state_dict")


@dataclass(frozen=True)
class Candidate:
    """The tensors whose names start with one prefix, and what keeps them from being the backbone."""

    prefix: str
    tensors: Tensors
    problems: dict[str, list[str]]
    named: int  # how many of the backbone's names it has

    @property
    def is_whole(self) -> bool:
        """Whether it has every weight of the backbone, whatever it has besides."""
        return not self.problems["missing"] and not self.problems["misshapen"]

    @property
    def fits(self) -> bool:
        """Whether it can be loaded."""
        return not any(self.problems.values())


def convert_as_timm(tensors: dict[str, Any], backbone: Any) -> dict[str, Any]:
    """Apply timm's own conversions. They resize what does not fit, so they are only for the files timm names."""
    family = sys.modules[timm.models.model_entrypoint(backbone.pretrained_cfg["architecture"]).__module__]
    return family.checkpoint_filter_fn(tensors, backbone) if hasattr(family, "checkpoint_filter_fn") else tensors


def load_strictly(backbone: nn.Module, preset: Preset, tensors: Tensors, source: str, part: str = "") -> None:
    """Find the one network in a checkpoint whose names and shapes are the backbone's, and fill every weight from it.

    Args:
        backbone: The network to fill.
        preset: Its description.
        tensors: All that the checkpoint holds, from `read_tensors`.
        source: What to call the checkpoint in an error, which lists all that is wrong.
        part: Where several networks fit, the user's choice: a part of the prefix of its names.
    """
    wanted = {name: value for name, value in backbone.state_dict().items() if isinstance(value, Tensor)}
    groups = _by_prefix(tensors, len(wanted), part)
    if not groups:
        raise SlidewiseError(f"Cannot use the weights of {source}: it has no network under the name '{part}'.")
    candidates = [_examine(prefix, group, backbone, preset, wanted) for prefix, group in groups.items()]
    if any(each.fits for each in candidates):
        chosen = _choose(candidates, source, part)
        _refuse_other_heads(chosen, backbone, source)
        backbone.load_state_dict(backbone.state_dict() | chosen.tensors)
        # Checked after the copy, where float64 may have overflowed.
        problems = {"with NaN or infinity": [name for name, tensor in wanted.items() if not _finite(tensor)]}
    else:
        problems = max(candidates, key=lambda each: each.named).problems
    if any(problems.values()):
        lines = [f"Cannot use the weights of {source}:"]
        lines += [_listing(kind, names) for kind, names in problems.items() if names]
        raise SlidewiseError("\n  ".join(lines))


def hash_weights(backbone: nn.Module) -> str:
    """SHA-256 of the names, shapes and little-endian float32 values, in the order of the names."""
    digest = hashlib.sha256()
    for name, tensor in sorted(backbone.state_dict().items()):
        if isinstance(tensor, Tensor) and tensor.is_floating_point():
            digest.update(f"{name} {list(tensor.shape)}\n".encode())
            digest.update(tensor.flatten().numpy().astype("<f4", copy=False).data)
    return digest.hexdigest()


def _by_prefix(tensors: Tensors, count: int, part: str) -> dict[str, Tensors]:
    """Each prefix with about `count` entries or more below it, and those entries. The empty prefix has them all."""
    groups: dict[str, Tensors] = defaultdict(dict)
    for name, value in tensors.items():
        words = name.split(".", MAX_PREFIX_PARTS)
        for length in range(len(words)):
            groups[".".join(words[:length])][".".join(words[length:])] = value
    large = {prefix: group for prefix, group in groups.items() if not prefix or 2 * len(group) >= count}
    return {prefix: group for prefix, group in large.items() if not part or f".{part}." in f".{prefix}."}


def _examine(prefix: str, group: Tensors, backbone: nn.Module, preset: Preset, wanted: Tensors) -> Candidate:
    found = to_timm(group, backbone, preset, wanted)
    needed = {name: tensor for name, tensor in wanted.items() if not name.endswith("num_batches_tracked")}
    extra = [name for name, value in found.items() if name not in wanted and isinstance(value, Tensor)]
    problems = {
        "missing": [name for name in needed if name not in found],
        "unexpected": [name for name in extra if not _is_unused(name, backbone)],
        "misshapen": [
            f"{name} is {_form(found[name])}, not {_form(tensor)}"
            for name, tensor in needed.items()
            if name in found and _form(found[name]) != _form(tensor)
        ],
    }
    tensors = {name: found[name] for name in needed if name in found}
    return Candidate(prefix, tensors, problems, len(tensors))


def _is_unused(name: str, backbone: nn.Module) -> bool:
    """Whether a tensor that the backbone has no place for is known to leave its features as they are."""
    layer = name.partition(".")[0]
    classifier = getattr(backbone, "pretrained_cfg", {}).get("classifier") or ()
    classifiers = (classifier,) if isinstance(classifier, str) else classifier
    if name.endswith(DERIVED) or any(layer == each.partition(".")[0] for each in classifiers):
        return True
    own = getattr(backbone, layer, None)
    has_weights = isinstance(own, nn.Module) and bool(own.state_dict())
    return not has_weights and bool(TRAINING_PARTS.search(layer))


def _choose(candidates: list[Candidate], source: str, part: str) -> Candidate:
    """The one network that is meant. Several that hold the same values are one.

    One with further layers counts too, or a frozen teacher would be taken for the student that has them.
    """
    fitting = [each for each in candidates if each.fits]
    whole = [each for each in candidates if each.is_whole]
    by_prefix = {each.prefix: each for each in fitting}
    for prefix in (part,) if part else RESULTS:
        if prefix in by_prefix:
            return by_prefix[prefix]
    first = fitting[0]
    others = [each for each in whole if each is not first]  # with a NaN in it, a network would differ from itself
    if all(torch.equal(each.tensors[name], value) for each in others for name, value in first.tensors.items()):
        return first
    prefixes = ", ".join(each.prefix or "its top level" for each in whole)
    raise SlidewiseError(
        f"{source} holds {len(whole)} networks that fit: {prefixes}. Choose one by adding #NAME to the file's name, "
        f"as in #{fitting[-1].prefix}."
    )


def _refuse_other_heads(chosen: Candidate, backbone: nn.Module, source: str) -> None:
    """MoCo v3's ViT-S has twice the usual number of attention heads, which no tensor's shape shows."""
    is_moco_v3 = chosen.prefix.endswith(("module.base_encoder", "module.momentum_encoder"))
    heads = {getattr(layer, "num_heads", None) for layer in backbone.modules()}
    if is_moco_v3 and getattr(backbone, "embed_dim", None) == 384 and 6 in heads and hasattr(backbone, "pos_embed"):
        raise SlidewiseError(
            f"{source} was saved by MoCo v3, whose ViT-S has 12 attention heads, and this network has 6. Build yours "
            "with num_heads=12, and give py:MODULE:FUNCTION@FILE. If it did have 6, save its weights alone."
        )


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
