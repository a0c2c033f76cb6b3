"""An encoder as a row of blocks, so that the first ones can be frozen or learn more slowly than the last."""

import re
from typing import Any

import torch
from timm.models import group_parameters
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders.networks import Wrapper

Block = list[nn.Parameter]
# Blocks are numbered, as in `blocks.3.attn.qkv.weight` or `s4.b1.conv1.weight`. A final norm or projection is not.
IN_A_BLOCK = re.compile(r"(^|\.)\d+\.|\d\.\w+\.")

# An encoder whose weights have this root mean square learns at its heads' rate. timm's ResNet-18 has five times that.
UNIT_WEIGHT_SIZE = 0.048
GREATEST_SHARE = 5.0
SHARE_WITHOUT_BATCH_NORM = 0.25


def split_into_blocks(encoder: nn.Module) -> list[Block]:
    """The parameters of the stem, and then those of each block. Any layers after the last block count as part of it.

    A network whose blocks cannot be told is all stem.
    """
    network = encoder.backbone if isinstance(encoder, Wrapper) else encoder
    groups = _timm_groups(network) or _listed_groups(network)
    names = {weight: name for name, weight in network.named_parameters()}
    while len(groups) > 1 and not any(IN_A_BLOCK.search(names[weight]) for weight in groups[-1]):
        tail = groups.pop()
        groups[-1] += tail
    return groups


def _timm_groups(network: nn.Module) -> list[Block] | None:
    """Those of the timm network that this is or holds. A head around it joins the last group."""
    trunk: Any = next((module for module in network.modules() if hasattr(module, "group_matcher")), None)
    if trunk is None:
        return None
    by_depth = group_parameters(trunk, trunk.group_matcher(coarse=False), return_values=True)
    groups = [by_depth[depth] for depth in sorted(by_depth)]
    in_trunk = set(trunk.parameters())
    groups[-1] += [weight for weight in network.parameters() if weight not in in_trunk]
    return groups


def _listed_groups(network: nn.Module) -> list[Block]:
    """The members of the list of layers that has the most of them are the blocks. What comes before is the stem."""
    lists = (module for module in network.modules() if isinstance(module, nn.ModuleList))
    blocks = max(lists, key=len, default=nn.ModuleList())
    depths = {weight: depth for depth, block in enumerate(blocks, 1) for weight in block.parameters()}
    groups: list[Block] = [[] for _ in range(len(blocks) + 1)]
    depth = 0
    for weight in network.parameters():
        depth = depths.get(weight, depth)
        groups[depth].append(weight)
    sizes = [sum(weight.numel() for weight in group) for group in groups]
    is_only_a_head = sizes[0] > sum(sizes) / 2
    return [list(network.parameters())] if is_only_a_head else groups


def check_blocks(encoder: nn.Module, freeze: int | None, layer_decay: float | None) -> None:
    """Refuse settings that this encoder's blocks cannot follow."""
    count = len(split_into_blocks(encoder)) - 1
    if not count and (freeze or layer_decay not in (None, 1)):
        raise SlidewiseError("--freeze and --layer-decay need a timm network, or one whose blocks are in a ModuleList.")
    if freeze and freeze >= count:
        raise SlidewiseError(f"--freeze {freeze} would leave nothing to train: the encoder has {count} blocks.")


def freeze_blocks(encoder: nn.Module, count: int) -> None:
    """Keep the stem and the first `count` blocks as they are."""
    if count:
        for block in split_into_blocks(encoder)[: count + 1]:
            for weight in block:
                weight.requires_grad_(False)


def frozen_layers(encoder: nn.Module) -> list[str]:
    """The names of the modules that have parameters, none of which is trained."""
    learns = {name: [weight.requires_grad for weight in layer.parameters()] for name, layer in encoder.named_modules()}
    return [name for name, flags in learns.items() if flags and not any(flags)]


def relative_rates(encoder: nn.Module, layer_decay: float) -> dict[nn.Parameter, float]:
    """Each parameter's learning rate, as a share of the last block's."""
    blocks = reversed(split_into_blocks(encoder))
    return {weight: layer_decay**distance for distance, block in enumerate(blocks) for weight in block}


def adapting_share(encoder: nn.Module) -> float:
    """The encoder's learning rate as a multiple of its heads'.

    AdamW's steps have one size, whatever that of the weights, and published weights differ tenfold in size. Batch
    norm undoes much of a step's effect on a layer's scale, so a network without it takes smaller steps.
    """
    sizes = [weight.detach().square().mean().sqrt() for weight in encoder.parameters() if weight.ndim > 1]
    share = min(GREATEST_SHARE, float(torch.stack(sizes).median()) / UNIT_WEIGHT_SIZE)
    has_batch_norm = any(isinstance(layer, _BatchNorm) for layer in encoder.modules())
    return float(f"{share if has_batch_norm else share * SHARE_WITHOUT_BATCH_NORM:.2g}")  # the same on any machine
