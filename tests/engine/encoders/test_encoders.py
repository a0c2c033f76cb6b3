"""Presets, specs, and encoders with their default or random weights."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders.cpu.lossy import approximate
from slidewise.engine.encoders.cpu.rewrite import FusedResNet, tune_for_cpu
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.encoders.networks import add_pooling, build_backbone, randomise
from slidewise.engine.encoders.presets import PRESETS
from slidewise.engine.encoders.spec import HubWeights, Spec, parse_spec

# Width and millions of parameters, from model cards, model zoos or the sizes of the published files.
PUBLISHED = {
    "resnet18": (512, "11.2"),
    "resnet50 lunit-bt lunit-mocov2 lunit-swav": (2048, "23.508032"),
    "swin-t": (768, "27.5"),
    "ctranspath": (768, "27.520038"),
    "dinov2-s": (384, "22.1"),
    "dinov2-b": (768, "86.6"),
    "dinov2-l kaiko-l14": (1024, "304.4"),
    "dinov2-g": (1536, "1136.5"),
    "lunit-s16 lunit-s8 kaiko-s16 kaiko-s8": (384, "21.7"),
    "kaiko-b16 kaiko-b8": (768, "85.8"),
    "uni": (1024, "303.4"),
    "uni2-h": (1536, "681.4"),
    "virchow virchow2": (2560, "631.2"),
    "prov-gigapath h-optimus-0 h-optimus-1": (1536, "1135"),
    "virchow2-cls": (1280, "631.2"),
    "dinov3-b": (768, "86"),
    "clam-resnet50": (1024, "8.5"),
    "h0-mini": (1536, "85.7"),
    "h0-mini-cls hibou-b": (768, "85.7"),
    "hibou-l": (1024, "303.7"),
    "phikon": (768, "85.8"),
    "phikon-v2 mstar": (1024, "303.4"),
    "midnight": (3072, "1135"),
    "midnight-cls openmidnight": (1536, "1135"),
    "gpfm": (1024, "303"),
    "plip": (512, "87.8"),
    # No count is published for these image towers alone.
    "conch": (512, None),
    "conch-v1.5 keep": (768, None),
    "mettle": (3072, None),
}


@pytest.fixture(scope="module")
def tiles():
    coarse = torch.randn(2, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(coarse, size=224, mode="bilinear")


def test_presets_and_specs_need_no_torch():
    code = "import sys, slidewise.engine.encoders.spec; print({'torch', 'timm', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("resnet50", Spec("resnet50")),
        ("uni2-h@random", Spec("uni2-h", "random")),
        ("resnet50@./random", Spec("resnet50", Path("random"))),
        ("resnet50@~/me@lab/last.pt", Spec("resnet50", Path.home() / "me@lab/last.pt")),
        ("resnet50@~old weights.pt", Spec("resnet50", Path("~old weights.pt"))),
        ("timm:resnet34.tv_in1k@hf:lab/net.v2", Spec("timm:resnet34.tv_in1k", HubWeights("lab/net.v2"))),
        ("ctranspath@hf:lab/net/runs/last.pth", Spec("ctranspath", HubWeights("lab/net", "runs/last.pth"))),
        ("uni@hf:lab/net:v2/a.pt", Spec("uni", HubWeights("lab/net", "a.pt", "v2"))),
        ("hf:lab/net:v2@last.pt", Spec("hf:lab/net:v2", Path("last.pt"))),
        ("py:/home/me@lab/nets.py:build@random", Spec("py:/home/me@lab/nets.py:build", "random")),
    ],
)
def test_parse_spec(text, expected):
    assert parse_spec(text) == expected


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("ResNet-50", "Did you mean resnet50"),
        ("", "Unknown encoder"),
        ("timm:../outside", "Unknown encoder"),
        ("resnet50@", "names no weights"),
        ("resnet50@hf:net", "hf:OWNER/REPO"),
        ("hf:net", "hf:OWNER/REPO"),
        ("owkin/phikon", "Did you mean hf:owkin/phikon"),
        ("py:nets", "py:MODULE:FUNCTION"),
        ("phaet", "--encoder hf-code:wearewaiv/phaet"),
        ("hf:genbio-ai/genbio-pathfm", "--encoder hf-code:genbio-ai/genbio-pathfm"),
        ("timm:resnt34", "Did you mean resnet34"),
        ("timm:resnet34.a1_in1", "Did you mean resnet34.a1_in1k"),
        ("timm:resnet50t", "no pretrained weights"),
        ("ctranspath@hf:timm/swin_tiny_patch4_window7_224.ms_in1k", "weights of swin-t"),
        ("virchow@hf:paige-ai/virchow2", "weights of virchow2"),
    ],
)
def test_bad_spec_is_explained(spec, message):
    with pytest.raises(SlidewiseError, match=message):
        load_encoder(spec)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, row in PRESETS.items() if row.library == "timm"])
def test_architecture_has_its_published_width_and_size(name):
    preset = PRESETS[name]
    [(width, millions)] = [row for names, row in PUBLISHED.items() if name in names.split()]
    with torch.device("meta"):
        backbone = build_backbone(preset)
    parameters = sum(parameter.numel() for parameter in backbone.parameters())
    assert parameters == preset.parameters
    if millions:
        assert round(parameters / 1e6, len(millions.partition(".")[2])) == float(millions)

    for trunk in (backbone, *backbone.children()):
        if hasattr(trunk, "blocks"):
            trunk.blocks = trunk.blocks[:1]  # All have one shape, and meta operations are slow.
    output = add_pooling(backbone, preset).eval()(torch.empty(1, 3, preset.size, preset.size, device="meta"))
    assert output.shape == (1, width) == (1, preset.width)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "name", "tagged"),
    [
        ("resnet18", "resnet18", "resnet18.a1_in1k"),
        ("resnet50", "resnet50", "resnet50.a1_in1k"),
        ("swin-t", "swin-t", "swin_tiny_patch4_window7_224.ms_in1k"),
        ("resnet18@hf:timm/resnet18.a1_in1k", "resnet18", "resnet18.a1_in1k"),
        ("timm:resnet18.a1_in1k", "timm-resnet18.a1_in1k", "resnet18.a1_in1k"),
    ],
)
def test_default_weights_match_timm(spec, name, tagged, tiles):
    encoder = load_encoder(spec)
    reference = timm.create_model(tagged, pretrained=True, num_classes=0).eval().requires_grad_(False)
    config = reference.pretrained_cfg
    features = encoder.module(tiles)
    assert torch.equal(features, reference(tiles))
    assert not features.requires_grad
    assert type(encoder.module) is type(reference)
    assert (encoder.name, encoder.width, encoder.size) == (name, features.shape[1], config["input_size"][-1])
    assert (encoder.interpolation, encoder.mean, encoder.std) == (
        config["interpolation"],
        config["mean"],
        config["std"],
    )


@pytest.mark.slow
def test_clams_resnet_matches_timms_third_stage(tiles):
    reference = timm.create_model("resnet50.tv_in1k", pretrained=True, features_only=True, out_indices=(3,)).eval()
    expected = reference(tiles)[0].mean((2, 3))
    encoder = load_encoder("clam-resnet50")
    torch.testing.assert_close(encoder.module(tiles), expected)
    assert isinstance(tune_for_cpu(encoder, 2), FusedResNet)
    assert torch.cosine_similarity(approximate(encoder, "int8", 2).module(tiles), expected).min() > 0.9


@pytest.mark.slow
def test_dinov2_matches_timm_built_for_224_pixels(tiles):
    reference = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224).eval()
    torch.testing.assert_close(load_encoder("dinov2-s").module(tiles), reference(tiles), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "first_patch"), [("virchow", 1), ("virchow2", 5)])
def test_virchow_pools_the_class_token_and_the_patches(name, first_patch, tiles):
    preset = replace(PRESETS[name], options={**PRESETS[name].options, "depth": 1})
    backbone = build_backbone(preset).eval()
    randomise(backbone)
    tokens = backbone.forward_features(tiles[:1])
    assert tokens.shape == (1, first_patch + 256, 1280)
    expected = torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(1)], dim=1)
    torch.testing.assert_close(add_pooling(backbone, preset)(tiles[:1]), expected)


def test_width_is_measured():
    encoder = load_encoder("timm:mobilenetv3_small_050@random")
    assert (encoder.width, encoder.module.num_features) == (1024, 288)


def test_random_weights_are_fixed_and_leave_the_global_generator_alone():
    state = torch.get_rng_state()
    assert load_encoder("resnet18@random").name == "resnet18-random-9d50c426"
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "ctranspath", "dinov2-s"])
def test_random_weights_use_every_layer_and_fit_float16(name, tiles):
    module = load_encoder(f"{name}@random").module.requires_grad_(True)
    peaks = []
    for layer in module.modules():
        layer.register_forward_hook(lambda _layer, _inputs, output: peaks.append(output.detach().abs().max()))
    features = module(tiles)
    features[0].dot(features[1]).backward()
    assert torch.stack(peaks).max() < 1000
    assert torch.cosine_similarity(features[0], features[1], dim=0) < 0.999
    assert [name for name, parameter in module.named_parameters() if parameter.grad.abs().max() < 1e-3] == []
