"""The published encoders that put a head of their own on a vision transformer. Layers are named as in their files."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

POOLER_HEADS = 8


class AttentionPooler(nn.Module):
    """One learned query attends to all the tokens: (B, N, `token_width`) -> (B, `width`)."""

    def __init__(self, width: int, token_width: int, bias: bool) -> None:
        super().__init__()
        self.query = nn.Parameter(torch.zeros(1, width))
        self.ln_q = nn.LayerNorm(width)
        self.ln_k = nn.LayerNorm(token_width)
        self.to_q = nn.Linear(width, width, bias)
        self.to_kv = nn.Linear(token_width, 2 * width, bias)
        self.to_out = nn.Linear(width, width, bias)

    def forward(self, tokens: Tensor) -> Tensor:
        query = self.to_q(self.ln_q(self.query).expand(len(tokens), 1, -1))
        keys, values = self.to_kv(self.ln_k(tokens)).chunk(2, dim=-1)
        by_head = [part.unflatten(-1, (POOLER_HEADS, -1)).transpose(1, 2) for part in (query, keys, values)]
        return self.to_out(scaled_dot_product_attention(*by_head).flatten(1))


class Conch(nn.Module):
    """CONCH's image tower (Lu et al. 2024), up to where it would be projected to meet the text."""

    def __init__(self, trunk: Any, width: int, bias: bool) -> None:
        super().__init__()
        self.trunk = trunk
        self.attn_pool_contrast = AttentionPooler(width, trunk.embed_dim, bias)
        self.ln_contrast = nn.LayerNorm(width)

    def forward(self, images: Tensor) -> Tensor:
        return self.ln_contrast(self.attn_pool_contrast(self.trunk.forward_features(images)))


class Keep(nn.Module):
    """KEEP's image tower: the class token through a two-layer projection."""

    def __init__(self, trunk: Any, width: int = 768) -> None:
        super().__init__()
        self.visual = trunk
        self.visual_head = nn.Sequential(nn.Linear(trunk.embed_dim, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, images: Tensor) -> Tensor:
        return self.visual_head(self.visual(images))


class Mettle(nn.Module):
    """Mettle: the class token, corrected by a mixture of low-rank maps and a shift, beside the patch tokens' mean."""

    def __init__(self, trunk: Any, maps: int = 16, rank: int = 8, hidden: int = 256) -> None:
        super().__init__()
        width = trunk.embed_dim
        self.backbone = trunk
        self.head: Any = nn.Module()
        self.head.P = nn.Parameter(torch.zeros(maps, width, rank))
        self.head.Q = nn.Parameter(torch.zeros(maps, width, rank))
        self.head.mix = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, maps))
        self.head.shift = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.backbone.forward_features(images)
        token = tokens[:, 0]
        reduced = (token @ self.head.P) * self.head.mix(token).T[..., None]  # (maps, B, rank)
        corrected = token + (reduced @ self.head.Q.mT).sum(0) + self.head.shift(token)
        return torch.cat([corrected, tokens[:, self.backbone.num_prefix_tokens :].mean(1)], dim=1)
