"""Calibrate int8 and int16, on tiles that are synthetic and seeded, so that no slide's features depend on another's."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from slidewise.engine.encoders.load import Encoder
from slidewise.kernels.resample import resample

TILES = 16
BATCH = 2
# A synthetic picture of tissue, stored losslessly. Every int8 feature depends on its pixels, so it must never change.
PICTURE = Path(__file__).with_name("calibration.webp")


@cache
def calibration_tiles(count: int = TILES) -> list[np.ndarray]:
    """Each (H, W, 3) uint8: drawn tissue and its edges at several scales, in stains from pale to dark, with grain."""
    rng = np.random.default_rng(0)
    with Image.open(PICTURE) as picture:
        drawn = np.array(picture)
    height, width, _ = drawn.shape
    tiles = []
    for number in range(count):
        side = int(rng.integers(160, 640))
        x = rng.integers(width - side)
        y = rng.integers(height - side)
        density = -np.log(np.maximum(drawn[y : y + side, x : x + side], 1) / 255)
        if number % 4 == 3:  # other stains than H&E
            density = density[..., rng.permutation(3)]
        density *= rng.uniform(0.4, 1.8) * rng.uniform(0.85, 1.15, 3)
        density *= 1 + rng.normal(0, rng.uniform(0, 0.15), (side, side, 1))
        tiles.append((255 * np.exp(-density)).clip(0, 255).astype(np.uint8))
    return tiles


def calibration_inputs(encoder: Encoder, count: int = TILES) -> Tensor:
    """The first calibration tiles, resized and normalised for `encoder`: (count, 3, S, S) float32."""
    input_format = encoder.input_format
    return resample(calibration_tiles(count), count, [input_format])[input_format]


@dataclass(frozen=True)
class ChannelStatistics:
    """The lowest, highest and mean value of each channel of a layer's activations."""

    low: Tensor
    high: Tensor
    mean: Tensor

    @classmethod
    def of(cls, x: Tensor) -> Self:
        """The statistics of `x`, whose last axis is the channels."""
        rows = x.reshape(-1, x.shape[-1])
        return cls(rows.amin(0), rows.amax(0), rows.mean(0))

    @classmethod
    def merged(cls, batches: list[Self]) -> Self:
        """The statistics of several batches of equal size together."""
        return cls(
            low=torch.stack([batch.low for batch in batches]).amin(0),
            high=torch.stack([batch.high for batch in batches]).amax(0),
            mean=torch.stack([batch.mean for batch in batches]).mean(0),
        )


Calibration = dict[nn.Module, ChannelStatistics]


def calibrate(net: nn.Module, inputs: Tensor, outputs_of: Collection[nn.Module] = ()) -> Calibration:
    """Run `net` on `inputs`, and measure the input of each convolution and linear layer.

    For the modules in `outputs_of`, which are neither, the output is measured.
    """
    batches = defaultdict(list)

    def record(layer: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> None:
        x = output if layer in outputs_of else given[0]
        channels_last = x if isinstance(layer, nn.Linear) else x.movedim(1, -1)
        batches[layer].append(ChannelStatistics.of(channels_last))

    with ExitStack() as hooks:
        for layer in net.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear) or layer in outputs_of:
                hooks.enter_context(layer.register_forward_hook(record))
        for batch in inputs.split(BATCH):
            net(batch)
    return {layer: ChannelStatistics.merged(statistics) for layer, statistics in batches.items()}
