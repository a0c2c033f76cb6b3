"""Rewrite an encoder for a CPU core in bfloat16 or int8, which are faster than float32 and outside its fidelity bound.

Only a ResNet's later stages and a transformer's linear layers are lossy. The stem, a ResNet's first stage, norms,
attention and a transformer's residual sums stay float32: they are where rounding costs most and saves least.
"""

from dataclasses import dataclass
from typing import Any

import torch
from timm.models.resnet import ResNet
from torch import Tensor, nn

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.core.settings import Precision
from slidewise.engine.encoders.cpu.calibration import calibration_inputs, observe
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
from slidewise.engine.encoders.folding import fold_batch_norms
from slidewise.engine.encoders.load import Encoder, load_encoder

FLOAT_STAGES = 1
MIN_COSINE = 0.9  # on two calibration tiles. It catches a network that the rewrite breaks, and measures nothing


@dataclass(frozen=True)
class Lossy:
    module: nn.Module  # float32 in and out
    precision: str  # as the provenance names it


class Bfloat16Linear(PackedLinear):
    def __init__(self, linear: nn.Linear, shape: list[int]) -> None:
        super().__init__(linear, shape, torch.bfloat16)

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x.bfloat16())
        return y.float() if self.activation[0] == "none" else y  # an MLP's hidden layer, which is rounded next anyway


class Bfloat16Stages(nn.Module):
    """Float32 in, and pooled float32 out."""

    def __init__(self, stages: list[list[Any]], shapes: Shapes) -> None:
        super().__init__()

        def pack(conv: nn.Conv2d, relu: bool) -> PackedConv:
            return PackedConv(conv, shapes[conv], relu, torch.bfloat16)

        self.blocks = [
            ([pack(conv, True) for conv in convolutions(block)], block.downsample and pack(block.downsample[0], False))
            for stage in stages
            for block in stage
        ]

    def forward(self, x: Tensor) -> Tensor:
        x = x.bfloat16()
        for (*body, last), shortcut in self.blocks:
            residual = shortcut(x) if shortcut else x
            for conv in body:
                x = conv(x)
            x = last.add_to(residual, x)
        return x.float().mean((2, 3))


class LossyResNet(nn.Module):
    def __init__(self, net: Any, shapes: Shapes, precision: Precision, inputs: Tensor) -> None:
        super().__init__()
        stages = [list(net.get_submodule(name)) for name in STAGES]
        early, late = stages[:FLOAT_STAGES], stages[FLOAT_STAGES:]
        if precision == "int8":
            seen = observe(net, inputs, outputs_of=[block for stage in late for block in stage])
            self.late: nn.Module = Int8Stages(late, shapes, seen)
        else:
            self.late = Bfloat16Stages(late, shapes)
        self.stem = PackedConv(net.conv1, shapes[net.conv1], relu=True)
        self.early = nn.Sequential(*(FusedBlock(block, shapes) for stage in early for block in stage))

    def forward(self, x: Tensor) -> Tensor:
        return self.late(torch.cat([self.early(max_pool(self.stem(tile))) for tile in x.split(1)]))


def has_bfloat16() -> bool:
    """In hardware: on other processors with AVX-512 oneDNN emulates it, more slowly than float32."""
    return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def rewrite_lossily(net: nn.Module, precision: Precision, inputs: Tensor, batch: int) -> nn.Module:
    """Uses `net` up."""
    shapes = input_shapes(fold_batch_norms(net), inputs[:1], batch)
    grouped = any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in shapes)
    if type(net) is ResNet and is_plain_resnet(net) and not grouped:
        return LossyResNet(net, shapes, precision, inputs)
    if not any(type(layer) is nn.Linear for layer in shapes):
        raise TypeError("it is neither a plain ResNet nor built of linear layers")
    if precision == "int8":
        seen = observe(net, inputs)
        pack_layers(net, shapes, lambda linear, _: Int8Linear(linear, seen[linear]))
    else:
        pack_layers(net, shapes, Bfloat16Linear)
    return net


@torch.no_grad()
def approximate(encoder: Encoder, precision: Precision, batch: int) -> Lossy:
    """From a fresh copy of the weights, since tuning for float32 has used up `encoder.module`."""
    if not torch.backends.mkldnn.is_available():
        raise SlidewiseError(f"--precision {precision} needs oneDNN, which this build of torch lacks.")
    if precision == "bfloat16" and not has_bfloat16():
        raise SlidewiseError(
            "--precision bfloat16 needs a processor with AVX-512 BF16, such as Zen 4 or Sapphire Rapids, "
            "and this one lacks it. Use int8 or float32."
        )
    fresh = load_encoder(encoder.spec)
    if fresh.weights_hash != encoder.weights_hash:
        raise SlidewiseError("The encoder's weights changed during the run.")
    inputs, refusal = calibration_inputs(fresh), f"--precision {precision} cannot be used with {encoder.spec}"
    expected = fresh.module(inputs[:2])
    try:
        module = rewrite_lossily(fresh.module, precision, inputs, batch)
        cosine = torch.cosine_similarity(module(inputs[:2]), expected).min()
    except (AttributeError, RuntimeError, TypeError) as error:  # some of timm's networks reach into their layers
        raise SlidewiseError(f"{refusal}: {cause(error)}.") from error
    if not cosine >= MIN_COSINE:
        raise SlidewiseError(f"{refusal}: its features keep a cosine of only {cosine:.3f} to float32.")
    return Lossy(module, "int8 with 7-bit weights" if precision == "int8" and weight_bits() == 7 else precision)
