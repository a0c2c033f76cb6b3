"""From a spec to a ready encoder."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders import custom, libraries
from slidewise.engine.encoders.checkpoints import read_tensors
from slidewise.engine.encoders.encoder import Encoder
from slidewise.engine.encoders.hub import OPEN_CLIP_FILES, USUAL_FILES, Repository
from slidewise.engine.encoders.networks import add_pooling, build_backbone, randomise
from slidewise.engine.encoders.presets import Preset
from slidewise.engine.encoders.resolve import Resolved, open_weights, resolve
from slidewise.engine.encoders.snapshots import Seen, follow_snapshot
from slidewise.engine.encoders.spec import TIMM, parse_spec, split_part
from slidewise.engine.encoders.user_code import OBJECT, PY
from slidewise.engine.encoders.weights import convert_as_timm, hash_weights, load_strictly

__all__ = ["Encoder", "load_encoder", "load_encoders"]

Amend = Callable[[Preset], Preset]


def load_encoder(spec: str, amend: Amend = lambda preset: preset) -> Encoder:
    """Load an encoder on the CPU, downloading its weights if they are not in the hub's cache.

    Args:
        spec: What `--encoder` takes: a preset, `timm:NAME`, `hf:OWNER/REPO` or `py:MODULE:FUNCTION`. It may be
            followed by `@FILE`, `@hf:OWNER/REPO` or `@random`.
        amend: Changes the preset before the network is built, such as to give it another input size.

    Raises:
        SlidewiseError: The name is unknown, or the weights are out of reach or do not fit the network.
    """
    parsed = parse_spec(spec)
    if parsed.name.startswith((PY, OBJECT)):
        given, preset = custom.users_encoder(parsed.name if parsed.weights else spec)
        weights = open_weights(parsed.weights) if parsed.weights else None
        if isinstance(weights, Repository) and weights.config("config.json"):
            raise SlidewiseError(f"{weights.name} has a configuration of its own. Give it alone, or name its file.")
        return _assemble(spec, Resolved(preset, weights), amend, given.module, given.seen)
    resolved = resolve(parsed)
    if resolved.preset.library == "timm":
        return _assemble(spec, resolved, amend)
    assert resolved.home
    with custom.seeded():
        if resolved.preset.library == "open_clip":
            return _assemble(spec, resolved, amend, libraries.build_open_clip(resolved.preset))
        backbone = libraries.load_with_transformers(resolved.home, resolved.preset.library == "repository")
    return _assemble(spec, resolved if parsed.weights else replace(resolved, weights=None), amend, backbone)


def load_encoders(specs: Iterable[str]) -> dict[str, Encoder]:
    """Load several encoders, keyed by their folder in a store. The same weights count once.

    The same weights with two kinds of preprocessing, as a run's epoch 0 and its start may be, are refused.
    """
    encoders: dict[str, Encoder] = {}
    for new in map(load_encoder, specs):
        old = encoders.setdefault(new.name, new)
        for fact in ("size", "interpolation", "mean", "std", "architecture"):
            if getattr(old, fact) != getattr(new, fact):
                kind = fact if fact == "architecture" else f"input {fact}"
                raise SlidewiseError(
                    f"{old.spec} and {new.spec} are the same weights with another {kind} ({getattr(old, fact)} "
                    f"and {getattr(new, fact)}), and a store has one folder for both, {new.name}: leave one out."
                )
    return encoders


def _assemble(
    spec: str, resolved: Resolved, amend: Amend, backbone: nn.Module | None = None, seen: Seen = Seen()
) -> Encoder:
    """Build the network unless `backbone` is it, fill it with the weights, and describe the result."""
    preset = resolved.preset
    weights = resolved.weights
    tensors = None
    if isinstance(weights, Path | Repository):
        paths, part = _files(weights, preset)
        tensors = read_tensors(paths)
        preset, seen_by_snapshot = follow_snapshot(paths[0], preset)
        seen |= seen_by_snapshot
        preset = _with_grid_of(tensors, preset)
    preset = amend(preset)
    if backbone is None:
        backbone = build_backbone(preset)
    if tensors:
        if resolved.own_weights and spec.startswith(TIMM):
            tensors = convert_as_timm(tensors, backbone)
        load_strictly(backbone, preset, tensors, spec, part)
    elif weights == "random":
        randomise(backbone)

    backbone.eval()
    backbone.requires_grad_(False)
    architecture = preset.network
    if preset.library == "timm":
        module = add_pooling(backbone, preset).eval()
        width = preset.width or _measure_width(module, preset)
    else:
        module, features = custom.examine(backbone, preset.size, spec)
        width = len(features)
        architecture = f"{preset.architecture} output={custom.fingerprint_output(features)}"

    weights_hash = hash_weights(backbone)
    label = f"{preset.name}-random" if weights == "random" else preset.name
    read = [each for each in (resolved.home, weights) if isinstance(each, Repository) and each.commit]
    return Encoder(
        module.eval(),
        name=label if resolved.own_weights else f"{label}-{weights_hash[:8]}",
        spec=spec,
        architecture=architecture,
        size=preset.size,
        interpolation=preset.interpolation,
        mean=preset.mean,
        std=preset.std,
        mpp=preset.mpp,
        tile=preset.tile,
        width=width,
        weights_hash=weights_hash,
        preset=replace(preset, revision=read[-1].commit if read else ""),
        seen=seen,
        commits={each.name: each.commit for each in read},
    )


def _files(weights: Path | Repository, preset: Preset) -> tuple[list[Path], str]:
    """The files that hold the weights, and which of the networks in them the user has chosen."""
    if isinstance(weights, Path):
        path, part = split_part(weights)
        return [path], part
    usual = OPEN_CLIP_FILES if preset.library == "open_clip" else USUAL_FILES
    return weights.weights((preset.file, *usual) if preset.file else usual), weights.part


def _with_grid_of(tensors: dict[str, Any], preset: Preset) -> Preset:
    """timm's DINOv2 has positions for 518 px. One that was trained at the tiles' own size has just those it needs."""
    if "dinov2" not in preset.architecture or "img_size" in preset.options:
        return preset
    patches = (preset.size // 14) ** 2
    for name, value in tensors.items():
        is_positions = name.endswith("pos_embed") and isinstance(value, torch.Tensor)
        if is_positions and preset.size != 518 and value.shape[1:2] in ((patches,), (patches + 1,)):
            return replace(preset, options=preset.options | {"img_size": preset.size})
    return preset


def _measure_width(module: nn.Module, preset: Preset) -> int:
    """Run one tile, since timm's `num_features` is not the width of every model's output."""
    try:
        output = module(torch.zeros(1, 3, preset.size, preset.size))
    except (AssertionError, RuntimeError) as error:
        raise SlidewiseError(f"{preset.network} does not run on {preset.size} px tiles: {error}") from error
    if not isinstance(output, torch.Tensor) or output.ndim != 2:
        raise SlidewiseError(f"{preset.network} does not give one vector per tile.")
    return output.shape[1]
