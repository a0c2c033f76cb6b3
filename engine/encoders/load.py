"""From a spec to a ready encoder."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders.checkpoints import read_tensors
from slidewise.engine.encoders.hub import fetch_weights
from slidewise.engine.encoders.networks import add_pooling, build_backbone, randomise
from slidewise.engine.encoders.presets import RGB, Preset
from slidewise.engine.encoders.resolve import resolve
from slidewise.engine.encoders.snapshots import Seen, follow_snapshot
from slidewise.engine.encoders.spec import TIMM, HubWeights, parse_spec
from slidewise.engine.encoders.weights import convert_as_timm, hash_weights, load_strictly
from slidewise.kernels.filters import InputFormat


@dataclass(frozen=True)
class Encoder:
    """A frozen network, and how to prepare tiles for it."""

    name: str  # its folder in a store
    spec: str
    architecture: str  # the network and its pooling, whatever the weights
    module: nn.Module = field(repr=False)  # float32, in eval mode: normalised (B, 3, size, size) -> (B, width)
    size: int
    interpolation: str  # "bicubic" or "bilinear"
    mean: RGB
    std: RGB
    width: int
    weights_hash: str
    preset: Preset = field(repr=False)
    seen: Seen = Seen()  # what it was trained on, which only Slidewise's own snapshots record

    @property
    def input_format(self) -> InputFormat:
        """How a tile is resized and normalised for this encoder."""
        return InputFormat(self.size, self.interpolation, self.mean, self.std)

    def identity(self) -> dict[str, Any]:
        """All of the encoder that decides its features, as a store records it."""
        return {
            "architecture": self.architecture,
            "weights_hash": self.weights_hash,
            "input_size": self.size,
            "interpolation": self.interpolation,
            "mean": list(self.mean),
            "std": list(self.std),
        }


def load_encoder(spec: str, amend: Callable[[Preset], Preset] = lambda preset: preset) -> Encoder:
    """Load an encoder on the CPU, downloading its weights if they are not in the hub's cache.

    Args:
        spec: What `--encoder` takes: `NAME`, `NAME@FILE`, `NAME@hf:OWNER/REPO` or `NAME@random`.
        amend: Changes the preset before the network is built, such as to give it another input size.

    Raises:
        SlidewiseError: The name is unknown, or the weights are out of reach or do not fit the network.
    """
    parsed = parse_spec(spec)
    preset, default_weights = resolve(parsed)
    source = parsed.weights or HubWeights(preset.repo)
    seen = Seen()

    if isinstance(source, Path | HubWeights):
        path = source if isinstance(source, Path) else fetch_weights(source)
        tensors = read_tensors(path)
        preset, seen = follow_snapshot(path, preset)
        preset = amend(preset)
        backbone = build_backbone(preset)
        if default_weights and parsed.name.startswith(TIMM):
            tensors = convert_as_timm(tensors, backbone)
        load_strictly(backbone, tensors, spec)
    else:
        preset = amend(preset)
        backbone = build_backbone(preset)
        randomise(backbone)

    weights_hash = hash_weights(backbone)
    label = f"{preset.name}-random" if source == "random" else preset.name
    module = add_pooling(backbone, preset).eval().requires_grad_(False)
    return Encoder(
        name=label if default_weights else f"{label}-{weights_hash[:8]}",
        spec=spec,
        architecture=preset.network,
        module=module,
        size=preset.size,
        interpolation=preset.interpolation,
        mean=preset.mean,
        std=preset.std,
        width=preset.width or _measure_width(module, preset),
        weights_hash=weights_hash,
        preset=preset,
        seen=seen,
    )


def load_encoders(specs: Iterable[str]) -> dict[str, Encoder]:
    """Load several encoders, keyed by their folder in a store. The same weights count once.

    The same weights with two kinds of preprocessing, as a run's epoch 0 and its start may be, are refused.
    """
    encoders: dict[str, Encoder] = {}
    for new in map(load_encoder, specs):
        old = encoders.setdefault(new.name, new)
        for fact in ("size", "interpolation", "mean", "std"):
            if getattr(old, fact) != getattr(new, fact):
                raise SlidewiseError(
                    f"{old.spec} and {new.spec} are the same weights with another input {fact} ({getattr(old, fact)} "
                    f"and {getattr(new, fact)}), and a store has one folder for both, {new.name}: leave one out."
                )
    return encoders


def _measure_width(module: nn.Module, preset: Preset) -> int:
    """Run one tile, since timm's `num_features` is not the width of every model's output."""
    try:
        output = module(torch.zeros(1, 3, preset.size, preset.size))
    except (AssertionError, RuntimeError) as error:
        raise SlidewiseError(f"{preset.network} does not run on {preset.size} px tiles: {error}") from error
    if not isinstance(output, torch.Tensor) or output.ndim != 2:
        raise SlidewiseError(f"{preset.network} does not give one vector per tile.")
    return output.shape[1]
