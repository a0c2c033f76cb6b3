"""Rewrite an encoder for a CPU core: batch norms folded, weights packed for oneDNN, activations fused.

The arithmetic stays float32. The network is not compiled, so this takes a fraction of a second and needs no toolchain.
"""

from collections.abc import Callable
from contextlib import suppress

import torch
from timm.layers import GELU, Mlp
from timm.models.resnet import BasicBlock, Bottleneck, ResNet
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity
from torchvision.models import resnet

from slidewise.engine.encoders.cpu.layers import FusingLinear, PackedConv, conv_with_relu, float_linear
from slidewise.engine.encoders.cpu.transformers import fuse_transformers
from slidewise.engine.encoders.custom import OneCallAtATime
from slidewise.engine.encoders.folding import fold_batch_norms
from slidewise.engine.encoders.load import Encoder, load_encoder
from slidewise.kernels import onednn

MIN_COSINE = 0.999999
STAGES = ("layer1", "layer2", "layer3", "layer4")
Shapes = dict[nn.Module, list[int]]  # the input of each convolution and linear layer, for which its weights are packed


def convolutions(block: nn.Module) -> list[nn.Conv2d]:
    """The convolutions of a ResNet block, in order, without that of its shortcut."""
    return [conv for conv in block.children() if isinstance(conv, nn.Conv2d)]


class FusedBlock(nn.Module):
    """A ResNet block in as many passes as it has convolutions. It may write over its input."""

    def __init__(self, block: nn.Module, shapes: Shapes) -> None:
        super().__init__()
        layers = [conv_with_relu(conv, shapes[conv]) for conv in convolutions(block)]
        self.body = nn.Sequential(*layers[:-1])
        self.last = layers[-1]
        self.shortcut = block.get_submodule("downsample") if block.downsample else nn.Identity()
        pack_layers(self.shortcut, shapes)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.body(x)
        return self.last.add_to(self.shortcut(x), branch)


class FusedResNet(nn.Module):
    """Early stages, whose activations are large, run tile by tile; late ones, whose weights are, on the batch."""

    def __init__(self, net: nn.Module, shapes: Shapes) -> None:
        super().__init__()
        assert isinstance(net.conv1, nn.Conv2d)
        self.stem = PackedConv(net.conv1, shapes[net.conv1], relu=True)
        stages = [[FusedBlock(block, shapes) for block in net.get_submodule(name).children()] for name in STAGES]
        self.early = nn.Sequential(*stages[0], *stages[1])
        self.late = nn.Sequential(*stages[2], *stages[3])

    def forward(self, x: Tensor) -> Tensor:
        x = torch.cat([self.early(max_pool(self.stem(tile))) for tile in x.split(1)])
        return self.late(x).mean((2, 3))


def max_pool(x: Tensor) -> Tensor:
    """Max pooling of 3x3, stride 2 and padding 1. torch's own also finds each maximum's place, which is slower."""
    for axis in (2, 3):
        lines = x.movedim(axis, 0)
        even = lines[::2]
        odd = lines[1::2]
        pooled = even.clone()
        pooled[: len(odd)].clamp_(min=odd)
        pooled[1:].clamp_(min=odd[: len(even) - 1])
        x = pooled.movedim(0, axis)
    return x


def is_plain_resnet(net: nn.Module) -> bool:
    """Whether a folded `net` is timm's or torchvision's ResNet, with the original paper's layers and no classifier."""
    if type(net) not in (ResNet, resnet.ResNet):
        return False
    blocks = (BasicBlock, Bottleneck, resnet.BasicBlock, resnet.Bottleneck)
    layers = {nn.Conv2d, nn.ReLU, nn.Identity, nn.Sequential, *blocks}
    stages = map(net.get_submodule, ("bn1", "act1" if type(net) is ResNet else "relu", *STAGES))
    if type(net.fc) is not nn.Identity:
        return False
    plain_stem = type(net.conv1) is nn.Conv2d and type(net.maxpool) is nn.MaxPool2d
    return plain_stem and all(type(part) in layers for stage in stages for part in stage.modules())


def pack_layers(net: nn.Module, shapes: Shapes, linear: Callable[..., nn.Module] = float_linear) -> None:
    """Replace, in place, each layer of `net` that is in `shapes`. `linear` makes the new linear layers."""
    for name, layer in net.named_children():
        pack_layers(layer, shapes, linear)
        if type(layer) is nn.Linear and layer in shapes:
            setattr(net, name, linear(layer, shapes.pop(layer)))
        elif type(layer) is nn.Conv2d and layer in shapes and layer.padding_mode == "zeros":
            setattr(net, name, PackedConv(layer, shapes.pop(layer)))
        elif type(layer) is Mlp and isinstance(layer.fc1, FusingLinear) and type(layer.act) in (nn.GELU, GELU):
            layer.fc1.gelu = getattr(layer.act, "approximate", "none")
            layer.act = nn.Identity()


def input_shapes(net: nn.Module, example: Tensor, batch: int) -> Shapes:
    """The input of each convolution and linear layer, were `net` given `batch` tiles like `example`."""
    shapes: Shapes = {}

    def note_shape(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        shapes[layer] = [batch * len(inputs[0]), *inputs[0].shape[1:]]

    layers = (layer for layer in net.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    hooks = [layer.register_forward_pre_hook(note_shape) for layer in layers]
    net(example)
    for hook in hooks:
        hook.remove()
    return shapes


def rewrite(net: nn.Module, example: Tensor, batch: int) -> nn.Module:
    """A faster `net` for batches of `batch` tiles like `example`, (1, 3, S, S). `net` cannot be used afterwards."""
    shapes = input_shapes(fold_batch_norms(net), example, batch)
    if is_plain_resnet(net):
        return FusedResNet(net, shapes)
    pack_layers(net, shapes)
    return fuse_transformers(net)


@torch.no_grad()
def tune_for_cpu(encoder: Encoder, batch: int) -> nn.Module:
    """The encoder's network, rewritten for batches of `batch` tiles. `encoder.module` cannot be used afterwards.

    The plain network is returned if oneDNN cannot be used, or if the rewritten one does not compute the same.
    """
    if not onednn.is_usable() or isinstance(encoder.module, OneCallAtATime):  # new layers would lack its hooks
        return encoder.module
    example = torch.randn(1, 3, encoder.size, encoder.size, generator=torch.Generator().manual_seed(0))
    expected = encoder.module(example.clone())  # a user's network may write over its input
    with suppress(Exception):  # some networks reach into their layers, and a user's can raise anything
        tuned = rewrite(encoder.module, example.clone(), batch)
        if cosine_similarity(tuned(example).double(), expected.double()) >= MIN_COSINE:
            return tuned
    return load_encoder(encoder.spec).module
