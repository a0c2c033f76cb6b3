"""Calibrate int8, on tiles that are synthetic and seeded, so that no slide's features depend on another's."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from slidewise.engine.encoders.load import Encoder
from slidewise.kernels.resample import resample

TILES, BATCH = 16, 2
# A synthetic picture of tissue, stored losslessly. Every int8 feature depends on its pixels, so it must never change.
PICTURE = Path(__file__).with_name("calibration.webp")


@cache
def calibration_tiles() -> list[np.ndarray]:
    """Each (H, W, 3) uint8: drawn tissue and its edges at several scales, in stains from pale to dark, with grain."""
    rng = np.random.default_rng(0)
    with Image.open(PICTURE) as picture:
        drawn = np.array(picture)
    height, width, _ = drawn.shape
    tiles = []
    for number in range(TILES):
        side = int(rng.integers(160, 640))
        x, y = rng.integers(width - side), rng.integers(height - side)
        density = -np.log(np.maximum(drawn[y : y + side, x : x + side], 1) / 255)
        if number % 4 == 3:  # other stains than H&E
            density = density[..., rng.permutation(3)]
        density *= rng.uniform(0.4, 1.8) * rng.uniform(0.85, 1.15, 3)
        density *= 1 + rng.normal(0, rng.uniform(0, 0.15), (side, side, 1))
        tiles.append((255 * np.exp(-density)).clip(0, 255).astype(np.uint8))
    return tiles


def calibration_inputs(encoder: Encoder) -> Tensor:
    """(TILES, 3, S, S) float32."""
    to = encoder.input_format
    return resample(calibration_tiles(), TILES, [to])[to]


@dataclass(frozen=True)
class Seen:
    """What passed through a layer, channel by channel."""

    low: Tensor
    high: Tensor
    mean: Tensor

    @classmethod
    def of(cls, x: Tensor) -> Self:
        """Channels come last in `x`."""
        rows = x.reshape(-1, x.shape[-1])
        return cls(rows.amin(0), rows.amax(0), rows.mean(0))


def observe(net: nn.Module, inputs: Tensor, outputs_of: Collection[nn.Module] = ()) -> dict[nn.Module, Seen]:
    """The input of each convolution and linear layer, and the output of `outputs_of`, which are neither."""
    parts = defaultdict(list)

    def note(layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
        x = output if layer in outputs_of else given[0]
        parts[layer].append(Seen.of(x if isinstance(layer, nn.Linear) else x.movedim(1, -1)))

    with ExitStack() as hooks:
        for layer in net.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) or layer in outputs_of:
                hooks.enter_context(layer.register_forward_hook(note))
        for batch in inputs.split(BATCH):
            net(batch)
    stacked = {layer: [torch.stack(x) for x in zip(*map(astuple, seen), strict=True)] for layer, seen in parts.items()}
    return {layer: Seen(low.amin(0), high.amax(0), mean.mean(0)) for layer, (low, high, mean) in stacked.items()}
