"""The presets with a head of their own load files in their publishers' layouts, here at a small size."""

from dataclasses import replace

import pytest
import timm
import torch
from torch import nn
from torch.nn.functional import interpolate

from slidewise.engine.encoders.load import load_encoder

SHAPE = {"depth": 1, "embed_dim": 32, "num_heads": 2}


@pytest.fixture
def load(tmp_path):
    def load(name, model, rename=lambda key: key):
        for weight in model.eval().requires_grad_(False).parameters():
            weight.add_(torch.randn_like(weight) / 10)
        torch.save({rename(key): value for key, value in model.state_dict().items()}, tmp_path / "weights")
        spec = f"{name}@{tmp_path}/weights"
        return load_encoder(spec, lambda row: replace(row, options=row.options | SHAPE, width=0)).module

    return load


def holder(**layers):
    module = nn.Module()
    for name, layer in layers.items():
        setattr(module, name, layer)
    return module


def trunk(name="vit_base_patch16_224", **options):
    return timm.create_model(name, num_classes=0, **SHAPE, **options)


def pooler(width, **layers):
    query = nn.Parameter(torch.randn(1, width))
    return holder(query=query, ln_q=nn.LayerNorm(width), ln_k=nn.LayerNorm(32), **layers)


def test_conch_pools_as_torchs_multihead_attention_does(load):
    pool = pooler(512, attn=nn.MultiheadAttention(512, 8, kdim=32, vdim=32, batch_first=True))
    visual = holder(trunk=trunk(img_size=448), attn_pool_contrast=pool, ln_contrast=nn.LayerNorm(512))
    visual.proj_contrast, visual.ln_caption = nn.Parameter(torch.ones(2)), nn.LayerNorm(2)
    module = load("conch", holder(visual=visual, text=nn.Linear(2, 2)))
    tiles = torch.randn(2, 3, 448, 448)
    tokens = pool.ln_k(visual.trunk.forward_features(tiles))
    pooled, _ = pool.attn(pool.ln_q(pool.query).expand(2, 1, -1), tokens, tokens)
    torch.testing.assert_close(module(tiles), visual.ln_contrast(pooled[:, 0]), atol=1e-4, rtol=1e-4)


def test_conch_1_5_stretches_its_positions_as_dino_does(load):
    sizes = {"to_q": (768, 768), "to_kv": (32, 1536), "to_out": (768, 768)}
    pool = pooler(768, **{name: nn.Linear(*size, bias=False) for name, size in sizes.items()})
    model = holder(trunk=trunk(init_values=1.0), attn_pool_contrast=pool, ln_contrast=nn.LayerNorm(768))
    module = load("conch-v1.5", model)
    grid = model.trunk.pos_embed[0, 1:].T.reshape(1, 32, 14, 14)
    stretched = interpolate(grid, scale_factor=28.1 / 14, mode="bicubic")
    torch.testing.assert_close(module.trunk.pos_embed[0, 1:], stretched.reshape(32, -1).T)
    assert torch.equal(module.attn_pool_contrast.to_kv.weight, pool.to_kv.weight)


def test_keep_projects_its_class_token(load):
    head = nn.Sequential(nn.Linear(32, 768), nn.GELU(), nn.Linear(768, 768))
    model = holder(visual=trunk(init_values=1.0), visual_head=head, text=nn.Linear(2, 2))
    module = load("keep", model, lambda key: key.replace(".gamma", ".weight"))
    tiles = torch.randn(2, 3, 224, 224)
    torch.testing.assert_close(module(tiles), head(model.visual(tiles)))


def test_mettle_corrects_its_class_token_alone(load):
    head = holder(P=nn.Parameter(torch.zeros(16, 32, 8)), Q=nn.Parameter(torch.zeros(16, 32, 8)))
    head.mix, head.shift = (nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, n)) for n in (16, 32))
    backbone = trunk("vit_giant_patch14_reg4_dinov2", img_size=224)
    module = load("mettle", holder(backbone=backbone, head=head))
    tiles = torch.randn(2, 3, 224, 224)
    for tokens, features in zip(backbone.forward_features(tiles), module(tiles), strict=True):
        token = tokens[0]
        maps = (share * q @ p.T for share, p, q in zip(head.mix(token), head.P, head.Q, strict=True))
        expected = torch.cat([token + sum(maps) @ token + head.shift(token), tokens[5:].mean(0)])
        torch.testing.assert_close(features, expected, atol=1e-4, rtol=1e-4)
