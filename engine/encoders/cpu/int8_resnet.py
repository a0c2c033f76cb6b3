"""A ResNet's blocks in 8-bit integers from end to end, with ranges that are fixed by calibration.

A tensor's `steps`, (C,), say what one of the 256 levels is worth in each channel.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from slidewise.engine.encoders.cpu.calibration import Calibration
from slidewise.engine.encoders.cpu.int8_layers import Int8Conv, smoothing_factors
from slidewise.engine.encoders.cpu.rewrite import Shapes, convolutions

HEADROOM = 1.25  # over the largest value that calibration met


def input_weights(block: Any) -> list[Tensor]:
    """The weights that read a block's input."""
    if block.downsample:
        return [block.conv1.weight, block.downsample[0].weight]
    return [block.conv1.weight]


def fit_steps(high: Tensor, relative_steps: Tensor) -> Tensor:
    """(C,): the smallest multiple of `relative_steps` for which 255 steps reach `high` in every channel."""
    return relative_steps * (HEADROOM * (high / relative_steps).max().clamp(min=1e-12) / 255)


def to_uint8(x: Tensor) -> Tensor:
    """Round `x`, which is not negative, and is overwritten."""
    return x.add_(0.5).clamp_(max=255).to(torch.uint8)


class Int8Block(nn.Module):
    """It may write over its input. Without a shortcut convolution, `steps_out` is a multiple of `steps_in`."""

    def __init__(
        self, block: Any, shapes: Shapes, calibration: Calibration, steps_in: Tensor, steps_out: Tensor
    ) -> None:
        super().__init__()

        def convert(conv: nn.Conv2d, before: Tensor, after: Tensor) -> Int8Conv:
            return Int8Conv(conv, shapes[conv], calibration[conv].mean, before, after)

        convs = convolutions(block)
        steps = [steps_in]
        for conv in convs[1:]:
            high = calibration[conv].high
            steps.append(fit_steps(high, smoothing_factors(high, [conv.weight])))
        steps.append(steps_out)

        layers = [convert(conv, before, after) for conv, (before, after) in zip(convs, pairwise(steps), strict=True)]
        self.body = nn.Sequential(*layers[:-1])
        self.last = layers[-1]
        self.shortcut = convert(block.downsample[0], steps_in, steps_out) if block.downsample else None
        self.residual_scale = float(steps_in[0] / steps_out[0])

    def forward(self, x: Tensor) -> Tensor:
        branch = self.body(x)
        if self.shortcut:
            return to_uint8(self.last.add_to(self.shortcut.signed(x), branch))
        return self.last.add_to(x, branch, self.residual_scale)

    def finish(self, x: Tensor) -> Tensor:
        """Run as the network's last block: its output is float32, which neither rounds nor clips the features."""
        residual = self.shortcut.signed(x) if self.shortcut else x * self.residual_scale
        return self.last.add_to(residual, self.body(x))


class Int8Stages(nn.Module):
    """Takes float32, which it overwrites, and gives pooled float32."""

    def __init__(self, stages: Sequence[Sequence[Any]], shapes: Shapes, calibration: Calibration) -> None:
        super().__init__()
        first_block = stages[0][0]
        input_high = calibration[first_block.conv1].high
        steps_in = fit_steps(input_high, smoothing_factors(input_high, input_weights(first_block)))
        self.gain_in = 1 / steps_in[:, None, None]

        blocks = []
        for stage, next_stage in zip(stages, [*stages[1:], []], strict=True):
            # A stage's blocks add to one tensor, so they share its channels' relative steps.
            readers = [*stage[1:], *next_stage[:1]]
            weights = [weight for block in readers for weight in input_weights(block)]
            high = torch.stack([calibration[block].high for block in stage]).amax(0)
            relative_steps = smoothing_factors(high, weights) if weights else torch.ones_like(high)
            for block in stage:
                steps_out = fit_steps(calibration[block].high, relative_steps)
                blocks.append(Int8Block(block, shapes, calibration, steps_in, steps_out))
                steps_in = steps_out
        self.blocks = nn.Sequential(*blocks[:-1])
        self.last = blocks[-1]
        self.steps_out = steps_out

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(to_uint8(x.mul_(self.gain_in)))
        return self.last.finish(x).mean((2, 3)) * self.steps_out
