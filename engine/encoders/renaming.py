"""Give a network's tensors the names and shapes that timm has for them. What the network computes does not change."""

import math
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from slidewise.engine.encoders.presets import Preset

Tensors = dict[str, Any]
Rules = tuple[tuple[str, Any], ...]  # a pattern and its replacement, applied in order

OLD_SWIN = "layers.0.downsample.reduction.weight"  # timm 0.5.4 merged patches at a stage's end, not its start
OLD_SWIN_NAMES: Rules = ((r"(?<=^layers\.)\d+(?=\.downsample\.)", lambda stage: str(int(stage[0]) + 1)),)
DINOV2_NAMES: Rules = (
    (r"^blocks\.\d+\.(\d+)\.", r"blocks.\1."),  # its training code groups the blocks in chunks
    (r"\.mlp\.w12\.", ".mlp.fc1."),
    (r"\.mlp\.w3\.", ".mlp.fc2."),
)
KEEP_NAMES: Rules = ((r"(\.ls[12])\.weight$", r"\1.gamma"),)
TRANSFORMERS_VIT_NAMES: Rules = (
    (r"^vision_model\.", ""),
    (r"^embeddings\.(cls_token|class_embedding)$", "cls_token"),
    (r"^embeddings\.position_embedding(s|\.weight)$", "pos_embed"),
    (r"^embeddings\.patch_embedding(s\.projection)?\.", "patch_embed.proj."),
    (r"^embeddings\.", ""),
    (r"^pre_layrnorm\.", "norm_pre."),
    (r"^(post_)?layernorm\.", "norm."),
    (r"^visual_projection\.", "head."),
    (r"^(encoder\.layers?|layers)\.", "blocks."),
    (r"\.(layernorm_before|layer_norm1)\.", ".norm1."),
    (r"\.(layernorm_after|layer_norm2)\.", ".norm2."),
    (r"\.(attention\.attention|attention|self_attn)\.([qkv])(uery|ey|alue|_proj)\.", r".attn.\2."),
    (r"\.(attention\.output\.dense|attention\.o_proj|self_attn\.out_proj)\.", ".attn.proj."),
    (r"\.(intermediate\.dense|mlp\.weights_in)\.", ".mlp.fc1."),
    (r"\.(output\.dense|mlp\.weights_out|mlp\.down_proj)\.", ".mlp.fc2."),
    (r"\.layer_scale([12])\.lambda1$", r".ls\1.gamma"),
)
TRANSFORMERS_RESNET_NAMES: Rules = (
    (r"^embedder\.embedder\.", "layer.0."),
    (r"^encoder\.stages\.(\d+)\.layers\.", lambda stage: f"layer{int(stage[1]) + 1}."),
    (r"\blayer\.(\d)\.convolution\.", lambda layer: f"conv{int(layer[1]) + 1}."),
    (r"\blayer\.(\d)\.normalization\.", lambda layer: f"bn{int(layer[1]) + 1}."),
    (r"\.shortcut\.convolution\.", ".downsample.0."),
    (r"\.shortcut\.normalization\.", ".downsample.1."),
)


def to_timm(tensors: Tensors, backbone: nn.Module, preset: Preset, wanted: Tensors) -> Tensors:
    """The tensors as `backbone`, whose own are `wanted`, would have them. Those that it has no place for stay."""
    if OLD_SWIN in tensors and OLD_SWIN not in wanted:
        tensors = _renamed(tensors, OLD_SWIN_NAMES, {})
    if preset.layout == "transformers":
        tensors = _from_transformers(tensors, wanted)
    if "pos_embed" in wanted:
        tensors = _from_dinov2(tensors, wanted)
    if preset.variant == "conch":
        tensors = _from_multihead_attention(tensors, "attn_pool_contrast.")
    if preset.variant == "keep":
        tensors = _renamed(tensors, KEEP_NAMES, wanted)
    if preset.variant == "three-stages":
        tensors = {name: value for name, value in tensors.items() if not name.startswith("layer4.")}
    # `nn.Sequential(*network.children())`, as in lightly's examples, numbers the layers in place of naming them.
    numbered = tuple((rf"^{number}\.", f"{name}.") for number, (name, _) in enumerate(backbone.named_children()))
    if any(name.startswith("0.") for name in tensors):
        tensors = _renamed(tensors, numbered, wanted)
    for name in ("pos_embed", "trunk.pos_embed"):
        if preset.positions and name in wanted and _is_table(tensors.get(name)):
            tensors = tensors | {name: _resample_positions(tensors[name], wanted[name].shape[1], preset.positions)}
    return tensors


def _renamed(tensors: Tensors, rules: Rules, wanted: Tensors) -> Tensors:
    """Names that are wanted stay. So does one whose new name is taken, and it is then reported as unexpected."""
    result = {}
    for old, value in tensors.items():
        new = old
        if old not in wanted:
            for pattern, replacement in rules:
                new = re.sub(pattern, replacement, new)
        is_taken = new in result or (wanted and new in tensors)
        result[old if is_taken else new] = value
    return result


def _from_transformers(tensors: Tensors, wanted: Tensors) -> Tensors:
    if "pos_embed" not in wanted:
        return _renamed(tensors, TRANSFORMERS_RESNET_NAMES, wanted)
    tensors = _renamed(tensors, TRANSFORMERS_VIT_NAMES, wanted)
    for name in wanted:
        if ".qkv." in name:
            _join(tensors, name, [name.replace(".qkv.", f".{part}.") for part in "qkv"])
        if ".fc1." in name:
            _join(tensors, name, [name.replace(".fc1.", f".{part}_proj.") for part in ("gate", "up")])
    for name in ("cls_token", "pos_embed"):  # CLIP keeps them without their leading axes
        if isinstance(tensors.get(name), Tensor):
            tensors[name] = tensors[name][(None,) * (3 - tensors[name].ndim)]
    return tensors


def _from_dinov2(tensors: Tensors, wanted: Tensors) -> Tensors:
    """With registers, timm has no position for the class token, and adds it to that token once and for all."""
    tensors = _renamed(tensors, DINOV2_NAMES, wanted)
    token: Any = tensors.get("cls_token")
    positions: Any = tensors.get("pos_embed")
    has_registers = "register_tokens" in tensors and "reg_token" in wanted and "reg_token" not in tensors
    if has_registers and _is_table(token) and _is_table(positions) and token.shape[2] == positions.shape[2]:
        tensors["reg_token"] = tensors.pop("register_tokens")
        tensors["cls_token"] = token.float() + positions[:, :1]
        tensors["pos_embed"] = positions[:, 1:]
    return tensors


def _from_multihead_attention(tensors: Tensors, pooler: str) -> Tensors:
    rules = ((rf"^{pooler}attn\.out_proj\.", f"{pooler}to_out."), (rf"^{pooler}attn\.q_proj_", f"{pooler}to_q."))
    tensors = _renamed(tensors, rules, {})
    _join(tensors, f"{pooler}to_kv.weight", [f"{pooler}attn.{part}_proj_weight" for part in "kv"])
    biases = tensors.get(f"{pooler}attn.in_proj_bias")
    if isinstance(biases, Tensor) and biases.ndim == 1:
        del tensors[f"{pooler}attn.in_proj_bias"]
        tensors[f"{pooler}to_q.bias"], tensors[f"{pooler}to_kv.bias"] = biases.tensor_split([len(biases) // 3])
    return tensors


def _join(tensors: Tensors, name: str, parts: list[str]) -> None:
    """Replace `parts` by one tensor that holds them all, if they are all there and alike."""
    shapes = {tensors[part].shape if isinstance(tensors.get(part), Tensor) else None for part in parts}
    if name not in tensors and len(shapes) == 1 and shapes.pop():
        tensors[name] = torch.cat([tensors.pop(part) for part in parts])


def _is_table(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 3 and len(value) == 1 and value.numel() > 0


def _resample_positions(table: Tensor, count: int, method: str) -> Tensor:
    """(1, N, D) position embeddings -> (1, `count`, D), just as the network's own code resamples them at every call."""
    side = math.isqrt(count)
    tokens = count - side**2  # those that come before the patches
    old_side = math.isqrt(table.shape[1] - tokens)
    if not old_side or old_side**2 + tokens != table.shape[1]:
        return table
    grid = table[:, tokens:].float().unflatten(1, (old_side, old_side)).permute(0, 3, 1, 2)
    if method == "conch-1.5":  # Its code builds the network for 224 px, and then stretches the grid as DINO does.
        grid = interpolate(grid, 14, mode="bilinear")
        grid = interpolate(grid, scale_factor=(side + 0.1) / 14, mode="bicubic")
    elif old_side != side:
        mode = "bilinear" if method == "bilinear" else "bicubic"
        grid = interpolate(grid, side, mode=mode, antialias=method == "antialiased")
    return torch.cat([table[:, :tokens].float(), grid.flatten(2).mT], dim=1)
