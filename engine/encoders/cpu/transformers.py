"""Run timm's vision transformers and Swin in few passes over their tokens, once their linear layers are replaced.

No weight is changed, and each linear layer may have any precision. A module that is recognised becomes an instance of
a subclass. So it keeps the attributes that a user's network may reach for, and any unusual call goes to timm's code.
"""

from typing import Any

import torch
from timm.layers import Attention, DropPath, GluMlp, LayerNorm, LayerScale, Mlp
from timm.models.swin_transformer import SwinTransformerBlock, WindowAttention, window_partition
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from slidewise.engine.encoders.cpu.layers import FusingLinear
from slidewise.kernels.activations import swiglu
from slidewise.kernels.attention import Windows, attend

# A block takes the batch in parts of about so many tokens or more. Larger parts would leave the cache, and smaller ones
# would spend their time on calls and on reading the weights.
TOKENS_AT_A_TIME = 1024
ONE = torch.ones(())
IDLE = (nn.Identity, nn.Dropout, DropPath)  # in eval mode
TOKEN_NORMS = (nn.LayerNorm, LayerNorm, nn.Identity)


class FusedVitBlock(Block):
    """A vision transformer's block."""

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if arguments or options:  # such as a mask
            return super().forward(x, *arguments, **options)
        x = x.clone(memory_format=torch.contiguous_format)
        for part in _parts(x):
            _add_branches(self, part, _attention(self, part))
        return x

    def class_token(self, x: Tensor) -> Tensor:
        """(B, N, C) -> (B, 1, C): the first token of `forward`, for which the others give only keys and values."""
        attended = [_attention(self, part, first_only=True) for part in _parts(x)]
        token = x[:, :1].clone(memory_format=torch.contiguous_format)
        _add_branches(self, token, torch.cat(attended))
        return token


class ClassTokenTransformer(VisionTransformer):
    """A vision transformer whose output is made from its first token. Its `forward_features` still gives them all."""

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if arguments or options:
            return super().forward(x, *arguments, **options)
        last: Any
        *blocks, last = self.blocks
        x = self.norm_pre(self.patch_drop(self._pos_embed(self.patch_embed(x))))
        for block in blocks:
            x = block(x)
        return self.forward_head(self.norm(last.class_token(x)))


class FusedSwinBlock(SwinTransformerBlock):
    """A Swin block whose tokens stay where they are. Only the attention knows of the windows and their shift."""

    input_resolution: tuple[int, int]
    windows: Windows

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1:3] != tuple(self.input_resolution):
            return super().forward(x)
        x = x.clone(memory_format=torch.contiguous_format)
        for part in _parts(x.flatten(1, 2)):
            _add_branches(self, part, _attention(self, part, self.windows))
        return x


def _parts(x: Tensor) -> tuple[Tensor, ...]:
    """Views of (B, N, C), each of whole tiles."""
    tiles, tokens, _ = x.shape
    count = min(tiles, tiles * tokens // TOKENS_AT_A_TIME)
    return x.tensor_split(max(1, count))


def _attention(block: Any, x: Tensor, windows: Windows | None = None, first_only: bool = False) -> Tensor:
    """The block's first norm and its attention, up to the projection."""
    return attend(block.attn.qkv(block.norm1(x)), block.attn.num_heads, windows, first_only)


def _add_branches(block: Any, x: Tensor, attended: Tensor) -> None:
    """In place: add to `x` the projection of what it attended to, and then its MLP, each with its layer scale."""
    block.attn.proj.add_to(x, attended, _layer_scale(block, "ls1"))
    hidden = block.mlp.fc1(block.norm2(x))
    hidden = swiglu(hidden) if type(block.mlp) is GluMlp else block.mlp.act(hidden)
    block.mlp.fc2.add_to(x, hidden, _layer_scale(block, "ls2"))


def _layer_scale(block: nn.Module, name: str) -> Tensor:
    scale = getattr(block, name, None)
    return scale.gamma.detach() if isinstance(scale, LayerScale) else ONE


def _windows_of(block: Any) -> Windows:
    """Shuffle the tokens' numbers as the block would shuffle the tokens."""
    height, width = block.input_resolution
    numbers = torch.arange(height * width).view(1, height, width, 1)
    shifted = numbers.roll([-shift for shift in block.shift_size], dims=(1, 2))
    bias = block.attn._get_rel_pos_bias().detach()
    mask = block.get_attn_mask(shifted.float()) if block.dynamic_mask else block.attn_mask
    if mask is not None:
        bias = bias + mask[:, None]
    return Windows(window_partition(shifted, block.window_size).flatten(1), bias)


def _is_unchanged(module: nn.Module, *kinds: type) -> bool:
    """Whether `module` is of exactly one of these classes, in eval mode, and has none of its methods replaced."""
    replaced = any(callable(getattr(type(module), name, None)) for name in vars(module))
    return type(module) in kinds and not module.training and not replaced


def _has_only(module: nn.Module, linear: tuple[str, ...] = (), other: tuple[str, ...] = ()) -> bool:
    """Whether the layers named in `linear` have been replaced, and all those named nowhere do nothing."""
    unnamed = [layer for name, layer in module.named_children() if name not in linear + other]
    replaced = all(isinstance(getattr(module, name), FusingLinear) for name in linear)
    return replaced and all(_is_unchanged(layer, *IDLE) for layer in unnamed)


def _has_plain_branches(block: Any) -> bool:
    """Whether the block is attention and an MLP, as `_add_branches` knows them, with no further norm or gate."""
    attention = block.attn
    mlp = block.mlp
    is_swiglu = _is_unchanged(mlp, GluMlp) and type(mlp.act) is nn.SiLU and not mlp.gate_last
    scales = [layer for name, layer in block.named_children() if name in ("ls1", "ls2")]
    return (
        _has_only(block, other=("norm1", "attn", "ls1", "norm2", "mlp", "ls2"))
        and all(_is_unchanged(scale, LayerScale, nn.Identity) for scale in scales)
        and all(_is_unchanged(norm, *TOKEN_NORMS) for norm in (block.norm1, block.norm2))
        and _is_unchanged(attention, Attention, WindowAttention)
        and _has_only(attention, linear=("qkv", "proj"), other=("softmax",))
        and (is_swiglu or _is_unchanged(mlp, Mlp))
        and _has_only(mlp, linear=("fc1", "fc2"), other=("act",))
    )


def _fills_its_windows(block: Any) -> bool:
    return all(side % window == 0 for side, window in zip(block.input_resolution, block.window_size, strict=True))


def _needs_only_its_first_token(net: Any) -> bool:
    pools_by_token = net.global_pool == "token" and net.attn_pool is None and _is_unchanged(net.norm, *TOKEN_NORMS)
    in_order = _is_unchanged(net.blocks, nn.Sequential) and len(net.blocks) > 0
    return pools_by_token and in_order and type(net.blocks[-1]) is FusedVitBlock


def fuse_transformers(net: nn.Module) -> nn.Module:
    """Changes `net` in place, after `pack_layers`. What is not recognised stays as it is."""
    for module in net.modules():
        if _is_unchanged(module, Block) and _has_plain_branches(module):
            module.__class__ = FusedVitBlock
        elif _is_unchanged(module, SwinTransformerBlock) and _has_plain_branches(module) and _fills_its_windows(module):
            module.windows = _windows_of(module)  # type: ignore[assignment]
            module.__class__ = FusedSwinBlock
        elif type(module) is WindowAttention:  # where timm's code runs it after all, let that use torch's fused kernel
            module.fused_attn = True  # type: ignore[misc]
    for module in net.modules():
        if _is_unchanged(module, VisionTransformer) and _needs_only_its_first_token(module):
            module.__class__ = ClassTokenTransformer
    return net
