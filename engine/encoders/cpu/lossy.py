"""Rewrite an encoder for a CPU core in bfloat16 or int8, which are faster than float32 and outside its fidelity bound.

Only a ResNet's later stages and a transformer's linear layers are lossy. The stem, a ResNet's first stage, norms,
attention and a transformer's residual sums stay float32: they are where rounding costs most and saves least.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.core.settings import Precision
from slidewise.engine.encoders.cpu.calibration import calibrate, calibration_inputs
from slidewise.engine.encoders.cpu.int8_layers import Int8Linear, weight_bits
from slidewise.engine.encoders.cpu.int8_resnet import Int8Stages
from slidewise.engine.encoders.cpu.layers import PackedConv, PackedLinear
from slidewise.engine.encoders.cpu.rewrite import (
    STAGES,
    FusedBlock,
    Shapes,
    convolutions,
    input_shapes,
    is_plain_resnet,
    max_pool,
    pack_layers,
)
from slidewise.engine.encoders.cpu.transformers import fuse_transformers
from slidewise.engine.encoders.custom import OneCallAtATime
from slidewise.engine.encoders.folding import fold_batch_norms
from slidewise.engine.encoders.load import Encoder, load_encoder
from slidewise.kernels import onednn

FLOAT_STAGES = 1
MIN_COSINE = 0.9  # on two calibration tiles. It catches a network that the rewrite breaks, and measures nothing


@dataclass(frozen=True)
class Lowered:
    """An encoder's network in a lower precision than float32."""

    module: nn.Module  # float32 in and out
    precision: str  # as the provenance names it


class Bfloat16Linear(PackedLinear):
    """A linear layer that multiplies in bfloat16, and keeps its bias in float32."""

    def __init__(self, linear: nn.Linear, shape: list[int]) -> None:
        super().__init__(linear, shape, torch.bfloat16)

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        return y if self.gelu else y.float()  # the next layer would round an MLP's hidden layer anyway


class Bfloat16Stages(nn.Module):
    """A ResNet's stages in bfloat16. They take float32, and give pooled float32."""

    def __init__(self, stages: list[list[Any]], shapes: Shapes) -> None:
        super().__init__()

        def pack(conv: nn.Conv2d, relu: bool) -> PackedConv:
            return PackedConv(conv, shapes[conv], relu, torch.bfloat16)

        self.blocks = []
        for stage in stages:
            for block in stage:
                convs = [pack(conv, relu=True) for conv in convolutions(block)]
                shortcut = pack(block.downsample[0], relu=False) if block.downsample else None
                self.blocks.append((convs, shortcut))

    def forward(self, x: Tensor) -> Tensor:
        x = x.bfloat16()
        for convs, shortcut in self.blocks:
            residual = shortcut(x) if shortcut else x
            for conv in convs[:-1]:
                x = conv(x)
            x = convs[-1].add_to(residual, x)
        return x.float().mean((2, 3))


class LossyResNet(nn.Module):
    """A ResNet whose stem and first stage are float32, and whose later stages are lossy."""

    def __init__(self, net: Any, shapes: Shapes, precision: Precision, inputs: Tensor) -> None:
        super().__init__()
        stages = [list(net.get_submodule(name)) for name in STAGES]
        early = stages[:FLOAT_STAGES]
        late = [stage for stage in stages[FLOAT_STAGES:] if stage]  # CLAM's ResNet has no fourth
        if precision == "int8":
            calibration = calibrate(net, inputs, outputs_of=[block for stage in late for block in stage])
            self.late: nn.Module = Int8Stages(late, shapes, calibration)
        else:
            self.late = Bfloat16Stages(late, shapes)
        self.stem = PackedConv(net.conv1, shapes[net.conv1], relu=True)
        self.early = nn.Sequential(*(FusedBlock(block, shapes) for stage in early for block in stage))

    def forward(self, x: Tensor) -> Tensor:
        x = torch.cat([self.early(max_pool(self.stem(tile))) for tile in x.split(1)])
        return self.late(x)


def rewrite_lossily(net: nn.Module, precision: Precision, inputs: Tensor, batch: int) -> nn.Module:
    """A lossy form of `net`, calibrated on `inputs`, for batches of `batch` tiles. `net` cannot be used afterwards."""
    if isinstance(net, OneCallAtATime):
        raise TypeError("it keeps results in hooks or attributes, which new layers would lack")
    shapes = input_shapes(fold_batch_norms(net), inputs[:1], batch)
    grouped = any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in shapes)
    if is_plain_resnet(net) and not grouped:
        return LossyResNet(net, shapes, precision, inputs)
    if not any(type(layer) is nn.Linear for layer in shapes):
        raise TypeError("it is neither a plain ResNet nor built of linear layers")
    if precision == "int8":
        calibration = calibrate(net, inputs)
        pack_layers(net, shapes, lambda linear, _: Int8Linear(linear, calibration[linear]))
    else:
        pack_layers(net, shapes, Bfloat16Linear)
    return fuse_transformers(net)


@torch.no_grad()
def approximate(encoder: Encoder, precision: Precision, batch: int) -> Lowered:
    """The encoder in a lossy precision, for batches of `batch` tiles.

    Its weights are loaded again, since tuning for float32 has taken `encoder.module` apart.
    """
    problem = onednn.int8_problem() if precision == "int8" else onednn.float_problem()
    if problem:
        raise SlidewiseError(f"--precision {precision} cannot be used: {problem}. Use float32.")
    if precision == "bfloat16" and not onednn.has_bfloat16():
        raise SlidewiseError(
            "--precision bfloat16 needs a processor with AVX-512 BF16, such as Zen 4 or Sapphire Rapids, "
            "and this one lacks it. Use int8 or float32."
        )
    fresh = load_encoder(encoder.spec)
    if fresh.weights_hash != encoder.weights_hash:
        raise SlidewiseError("The encoder's weights changed during the run.")
    inputs = calibration_inputs(fresh)
    refusal = f"--precision {precision} cannot be used with {encoder.spec}"
    expected = fresh.module(inputs[:2])
    try:
        module = rewrite_lossily(fresh.module, precision, inputs, batch)
        cosine = torch.cosine_similarity(module(inputs[:2]), expected).min()
    except (AttributeError, RuntimeError, TypeError) as error:  # some of timm's networks reach into their layers
        raise SlidewiseError(f"{refusal}: {cause(error)}.") from error
    if not cosine >= MIN_COSINE:
        raise SlidewiseError(f"{refusal}: its features keep a cosine of only {cosine:.3f} to float32.")
    return Lowered(module, "int8 with 7-bit weights" if precision == "int8" and weight_bits() == 7 else precision)
