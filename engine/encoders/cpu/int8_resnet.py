"""A ResNet's blocks in 8-bit integers from end to end, with ranges that are fixed by calibration."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from slidewise.engine.encoders.cpu.calibration import Seen
from slidewise.engine.encoders.cpu.int8_layers import Int8Conv, balance
from slidewise.engine.encoders.cpu.rewrite import Shapes, convolutions

HEADROOM = 1.25  # over the largest value that calibration met


def readers(block: Any) -> list[Tensor]:
    """The weights that take a block's input."""
    return [block.conv1.weight, *([block.downsample[0].weight] if block.downsample else [])]


def fit_steps(high: Tensor, pattern: Tensor) -> Tensor:
    """(C,): the smallest multiple of `pattern` of which 255 hold every channel."""
    return pattern * (HEADROOM * (high / pattern).max().clamp(min=1e-12) / 255)


def to_uint8(x: Tensor) -> Tensor:
    """Uses up `x`, which is not negative."""
    return x.add_(0.5).clamp_(max=255).to(torch.uint8)


class Int8Block(nn.Module):
    """It may write over its input. Without a shortcut convolution, `steps_out` is a multiple of `steps_in`."""

    def __init__(
        self, block: Any, shapes: Shapes, seen: dict[nn.Module, Seen], steps_in: Tensor, steps_out: Tensor
    ) -> None:
        super().__init__()

        def convert(conv: nn.Conv2d, before: Tensor, after: Tensor) -> Int8Conv:
            return Int8Conv(conv, shapes[conv], seen[conv].mean, before, after)

        convs = convolutions(block)
        inner = (fit_steps(seen[conv].high, balance(seen[conv].high, [conv.weight])) for conv in convs[1:])
        steps = pairwise([steps_in, *inner, steps_out])
        *body, self.last = (convert(conv, *pair) for conv, pair in zip(convs, steps, strict=True))
        self.body = nn.Sequential(*body)
        self.shortcut = convert(block.downsample[0], steps_in, steps_out) if block.downsample else None
        self.worth = float(steps_in[0] / steps_out[0])

    def forward(self, x: Tensor) -> Tensor:
        branch = self.body(x)
        if self.shortcut:
            return to_uint8(self.last.add_to(self.shortcut.signed(x), branch))
        return self.last.add_to(x, branch, self.worth)

    def finish(self, x: Tensor) -> Tensor:
        """As the network's last block: in float32, which neither rounds nor clips the features."""
        residual = self.shortcut.signed(x) if self.shortcut else x * self.worth
        return self.last.add_to(residual, self.body(x))


class Int8Stages(nn.Module):
    """Float32 in, which it uses up, and pooled float32 out."""

    def __init__(self, stages: Sequence[Sequence[Any]], shapes: Shapes, seen: dict[nn.Module, Seen]) -> None:
        super().__init__()
        entry = seen[stages[0][0].conv1].high
        steps, blocks = fit_steps(entry, balance(entry, readers(stages[0][0]))), []
        self.gain_in = 1 / steps[:, None, None]
        for stage, after in zip(stages, [*stages[1:], []], strict=True):
            # A stage's blocks add to one tensor, so they share its channels' relative steps.
            reading = [weight for block in (*stage[1:], *after[:1]) for weight in readers(block)]
            reach = torch.stack([seen[block].high for block in stage]).amax(0)
            pattern = balance(reach, reading) if reading else torch.ones_like(reach)
            for block in stage:
                before, steps = steps, fit_steps(seen[block].high, pattern)
                blocks.append(Int8Block(block, shapes, seen, before, steps))
        self.blocks, self.last, self.steps_out = nn.Sequential(*blocks[:-1]), blocks[-1], steps

    def forward(self, x: Tensor) -> Tensor:
        return self.last.finish(self.blocks(to_uint8(x.mul_(self.gain_in)))).mean((2, 3)) * self.steps_out
