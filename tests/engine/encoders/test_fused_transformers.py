"""Vision transformers and Swin compute the same when they are fused, in every precision."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from timm.layers import GluMlp, SwiGLUPacked
from timm.models.swin_transformer import SwinTransformer
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from slidewise.engine.encoders import heads
from slidewise.engine.encoders.cpu import lossy, rewrite
from slidewise.engine.encoders.cpu.layers import PackedLinear, float_linear
from slidewise.engine.encoders.cpu.transformers import (
    ClassTokenTransformer,
    FusedSwinBlock,
    FusedVitBlock,
    fuse_transformers,
)
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.encoders.networks import ClassAndMean, randomise
from slidewise.kernels import onednn
from slidewise.kernels.resample import resample

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
SIZE = 64


def vit(**options):
    shape = {"img_size": SIZE, "patch_size": 4, "embed_dim": 64, "depth": 2, "num_heads": 2, "init_values": 1e-5}
    return VisionTransformer(num_classes=0, **shape | options)


def swin(**options):
    shape = {"img_size": SIZE, "embed_dim": 32, "depths": (2, 2, 2), "num_heads": (1, 2, 4), "window_size": 4}
    return SwinTransformer(num_classes=0, **shape | options)


def with_drawn_weights(net):
    """No norm, bias or layer scale is left as it starts."""
    randomise(net)
    return net.eval().requires_grad_(False)


def tiles(count=7, size=SIZE):
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(count))


def kinds_in(net):
    return {type(module) for module in net.modules()} & {FusedVitBlock, FusedSwinBlock, ClassTokenTransformer}


def errors(found, expected):
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1)


def error(found, expected):
    return errors(found, expected).max()


SHORTCUT = {FusedVitBlock, ClassTokenTransformer}
NETWORKS = {
    "layer scales": (vit, SHORTCUT),
    "no scales or biases": (partial(vit, init_values=None, qkv_bias=False, proj_bias=False), SHORTCUT),
    "registers": (partial(vit, reg_tokens=4, no_embed_class=True, dynamic_img_size=True), SHORTCUT),
    "swiglu": (partial(vit, mlp_layer=SwiGLUPacked, act_layer=nn.SiLU, mlp_ratio=5.25), SHORTCUT),
    "clip": (partial(vit, pre_norm=True, act_layer="quick_gelu"), SHORTCUT),
    "tanh gelu": (partial(vit, act_layer=partial(nn.GELU, approximate="tanh")), SHORTCUT),
    "odd widths": (partial(vit, embed_dim=42, depth=1), SHORTCUT),
    "class and mean": (lambda: ClassAndMean(vit(reg_tokens=4)), SHORTCUT),
    "attention pooler": (lambda: heads.Conch(vit(), 32, bias=True), SHORTCUT),
    "projection": (lambda: heads.Keep(vit(), 32), SHORTCUT),
    "mean": (partial(vit, global_pool="avg"), {FusedVitBlock}),
    "timm's attention pooler": (partial(vit, global_pool="map"), {FusedVitBlock}),
    "normed queries": (partial(vit, qk_norm=True), set()),
    "normed hidden layer": (partial(vit, scale_mlp_norm=True), set()),
    "gate last": (partial(vit, mlp_layer=GluMlp, act_layer=nn.SiLU), set()),
    "swin": (swin, {FusedSwinBlock}),
    "swin of any size": (partial(swin, strict_img_size=False, always_partition=True), {FusedSwinBlock}),
    "padded windows": (partial(swin, window_size=3), set()),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_it_computes_the_same_and_only_what_is_known_is_fused(name):
    build, expected_kinds = NETWORKS[name]
    net = with_drawn_weights(build())
    fused = rewrite.rewrite(copy.deepcopy(net), tiles(1), batch=8)
    assert kinds_in(fused) == expected_kinds
    assert error(fused(tiles()), net(tiles())) < 1e-5


def test_unusual_calls_are_answered_by_timms_code():
    net = with_drawn_weights(vit())
    fused = rewrite.rewrite(copy.deepcopy(net), tiles(1), batch=8)
    mask = torch.ones(257, 257, dtype=torch.bool).triu()
    mask[0, 100:] = False
    assert error(fused(tiles(2), attn_mask=mask), net(tiles(2), attn_mask=mask)) < 1e-5
    layers = [each.forward_intermediates(tiles(2), intermediates_only=True) for each in (fused, net)]
    torch.testing.assert_close(*layers, atol=1e-4, rtol=1e-4)

    net = with_drawn_weights(swin(strict_img_size=False))
    fused = rewrite.rewrite(copy.deepcopy(net), tiles(1), batch=8)
    assert error(fused(tiles(2, 96)), net(tiles(2, 96))) < 1e-5


def test_a_replaced_method_is_still_called():
    net = with_drawn_weights(vit())
    net.forward_features = lambda x, **options: VisionTransformer.forward_features(net, x).flip(1)
    net.blocks[0].attn.forward = lambda x, **options: x
    expected = net(tiles(2))
    assert error(rewrite.rewrite(net, tiles(1), batch=8)(tiles(2)), expected) < 1e-5


@pytest.fixture
def bfloat16(monkeypatch):
    """Where oneDNN cannot multiply in bfloat16, torch's public operators stand in for it, with the same types."""

    def stand_in(x, weight, bias=None, gelu=None):
        assert x.dtype == weight.dtype and x.is_contiguous()
        y = nn.functional.linear(x.float(), weight.float(), bias)
        return (nn.functional.gelu(y, approximate=gelu) if gelu else y).to(x.dtype)

    if not onednn.has_bfloat16():
        monkeypatch.setattr(onednn, "pack_linear", lambda weight, rows: weight)
        monkeypatch.setattr(onednn, "linear", stand_in)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
@pytest.mark.parametrize("name", ["layer scales", "swiglu", "clip", "swin"])
def test_a_lossy_network_rounds_as_it_does_unfused(name, precision, bfloat16, monkeypatch):
    """Stores hold features of both kinds. They may differ by less than either differs from float32.

    One value that rounds the other way can move a whole tile, and which do so depends on the processor. So the two
    kinds are compared on the median tile.
    """
    build, expected_kinds = NETWORKS[name]
    net = with_drawn_weights(build())
    fused = lossy.rewrite_lossily(copy.deepcopy(net), precision, tiles(2), 8)
    monkeypatch.setattr(lossy, "fuse_transformers", lambda net: net)
    unfused = lossy.rewrite_lossily(copy.deepcopy(net), precision, tiles(2), 8)
    found = fused(tiles())
    exact = net(tiles())
    assert (kinds_in(fused), found.dtype) == (expected_kinds, torch.float32)
    assert 1e-4 < error(found, exact) < 0.05
    assert errors(found, unfused(tiles())).median() < errors(found, exact).median()


@pytest.mark.parametrize("float_layer", [float_linear, PackedLinear])
@pytest.mark.parametrize("chosen", ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"])
def test_any_one_linear_layer_may_have_its_own_precision(chosen, float_layer, bfloat16):
    net = with_drawn_weights(vit())
    expected = net(tiles(2))
    layer = net.blocks[0].get_submodule(chosen)

    def replace(linear, shape):
        return (lossy.Bfloat16Linear if linear is layer else float_layer)(linear, shape)

    rewrite.pack_layers(net, rewrite.input_shapes(net, tiles(1), 2), replace)
    assert kinds_in(fuse_transformers(net)) == SHORTCUT
    assert 1e-5 < error(net(tiles(2)), expected) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kinds"), [("hf:facebook/dinov2-small", SHORTCUT), ("swin-t", {FusedSwinBlock})])
def test_published_weights_give_the_same_features_of_real_tiles(name, kinds, real_data):
    folders = [real_data / "colon/test/AC", real_data / "kidney/tuft", real_data / "kidney/vessel"]
    pictures = [np.array(Image.open(min(folder.glob("*.jpg"))).convert("RGB")) for folder in folders]
    pictures.append(np.full((256, 256, 3), 243, np.uint8))  # glass
    encoder = load_encoder(name)
    x = resample(pictures, len(pictures), [encoder.input_format])[encoder.input_format]
    expected = encoder.module(x)
    tuned = rewrite.tune_for_cpu(encoder, batch=8)
    assert kinds_in(tuned) == kinds
    assert error(tuned(x), expected) < 1e-4
