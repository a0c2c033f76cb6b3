"""Checkpoints in their publishers' layouts, and broken checkpoints."""

import argparse
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save, save_file
from torch import nn

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.encoders.spec import stored_spec
from slidewise.engine.encoders.weights import hash_weights

IMAGENET_MEAN = (0.485, 0.456, 0.406)
LUNIT_MEAN = (0.70322989, 0.53606487, 0.66096631)
EXTRA = torch.ones(2)


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def headless(model):
    model.fc = nn.Identity()
    return model.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def tile():
    return torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def resnet18():
    return headless(torchvision.models.resnet18()).state_dict()


@pytest.fixture(scope="module")
def resnet50(tile, tmp_path_factory):
    model = headless(torchvision.models.resnet50())
    path = tmp_path_factory.mktemp("resnet50") / "model.safetensors"
    save_file(model.state_dict(), path)
    name = load_encoder(f"resnet50@{path}").name
    return SimpleNamespace(tensors=model.state_dict(), features=model(tile), path=path, name=name)


@pytest.fixture
def path(tmp_path):
    """Removed afterwards: pytest would keep gigabytes of these."""
    path = tmp_path / "me@lab.pth"
    yield path
    path.unlink(missing_ok=True)


LAYOUTS = {
    "vissl": lambda tensors: {
        "phase_idx": 7,
        "classy_state_dict": {
            "base_model": {"model": {"trunk": prefixed("_feature_blocks.", tensors), "heads": {"0.weight": EXTRA}}}
        },
    },
    "vissl-converted": lambda tensors: {"model_state_dict": prefixed("_feature_blocks.", tensors)},
    "vissl-flat": lambda tensors: prefixed("_feature_blocks.", tensors),
    "moco": lambda tensors: {
        "arch": "resnet50",
        "state_dict": prefixed("module.encoder_q.", {**tensors, "fc.0.weight": EXTRA, "fc.2.bias": EXTRA})
        | prefixed("module.", {"encoder_k.conv1.weight": EXTRA, "queue": EXTRA, "queue_ptr": EXTRA}),
    },
    "swav": lambda tensors: prefixed(
        "module.", {**tensors, "projection_head.0.weight": EXTRA, "prototypes.weight": EXTRA}
    ),
    "barlow-twins": lambda tensors: {
        "optimizer": {"state": {}},
        "model": prefixed("module.backbone.", tensors)
        | prefixed("module.", {"projector.0.weight": EXTRA, "bn.running_mean": EXTRA}),
    },
    "flat-without-counters": lambda tensors: {key: value for key, value in tensors.items() if "tracked" not in key},
    "classifier": lambda tensors: {"state_dict": {**tensors, "fc.weight": torch.ones(9, 2048), "fc.bias": EXTRA}},
    "data-parallel": lambda tensors: {"state_dict": prefixed("module.", tensors)},
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_published_layout_matches_torchvision(layout, resnet50, tile, path):
    torch.save(LAYOUTS[layout](resnet50.tensors), path, _use_new_zipfile_serialization=layout != "moco")
    encoder = load_encoder(f"resnet50@{path}")
    torch.testing.assert_close(encoder.module(tile), resnet50.features)
    assert encoder.name == resnet50.name == f"resnet50-{encoder.weights_hash[:8]}"


def test_hash_follows_the_values_alone(resnet18, path):
    def hash_of(tensors):
        torch.save(tensors, path)
        return load_encoder(f"resnet18@{path}").weights_hash

    original = hash_of(resnet18)
    channels_last = resnet18["conv1.weight"].double().contiguous(memory_format=torch.channels_last)
    assert hash_of({**resnet18, "conv1.weight": channels_last, "bn1.num_batches_tracked": torch.tensor(9)}) == original
    assert hash_of({**resnet18, "bn1.running_mean": resnet18["bn1.running_mean"] + 1e-6}) != original


def test_encoder_outlives_its_file(resnet18, path):
    save_file(resnet18, path)
    encoder = load_encoder(f"resnet18@{path}")
    path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(encoder.module.conv1.weight, resnet18["conv1.weight"])


@pytest.mark.slow
def test_ctranspath_in_both_layouts(tile, path):
    model = timm.create_model("swin_tiny_patch4_window7_224", num_classes=0)
    model.patch_embed.proj = nn.Sequential(
        *(nn.Conv2d(3, 12, 3, 2, 1, bias=False), nn.BatchNorm2d(12), nn.ReLU()),
        *(nn.Conv2d(12, 24, 3, 2, 1, bias=False), nn.BatchNorm2d(24), nn.ReLU()),
        nn.Conv2d(24, 96, 1),
    )
    current = model.eval().requires_grad_(False).state_dict()
    official = dict(current)
    for stage, depth in enumerate((2, 2, 6, 2)):
        for block in range(depth):
            official[f"layers.{stage}.blocks.{block}.attn.relative_position_index"] = torch.zeros(49, 49).long()
            if block % 2 and stage < 3:
                official[f"layers.{stage}.blocks.{block}.attn_mask"] = torch.zeros(4 ** (3 - stage), 49, 49)
        for part in ("reduction.weight", "norm.weight", "norm.bias") if stage < 3 else ():
            official[f"layers.{stage}.downsample.{part}"] = official.pop(f"layers.{stage + 1}.downsample.{part}")
    assert (len(official), len(current)) == (200, 183)

    hashes = set()
    for checkpoint in ({"model": official}, {"model": {**official, "head.weight": EXTRA}}, current):
        torch.save(checkpoint, path)
        encoder = load_encoder(f"ctranspath@{path}")
        assert torch.equal(encoder.module(tile), model(tile))
        hashes.add(encoder.weights_hash)
    assert len(hashes) == 1
    assert encoder.interpolation == "bilinear"


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["levit_128s", "deit_tiny_distilled_patch16_224", "resnetblur18"])
def test_other_timm_models_keep_their_computed_buffers_and_lose_their_heads(architecture, tile, path):
    model = timm.create_model(architecture).eval().requires_grad_(False)
    torch.save(model.state_dict(), path)
    expected = model.forward_head(model.forward_features(tile), pre_logits=True)
    torch.testing.assert_close(load_encoder(f"timm:{architecture}@{path}").module(tile), expected)


def test_ctranspath_refuses_swin_weights(path):
    torch.save(load_encoder("swin-t@random").module.state_dict(), path)
    with pytest.raises(SlidewiseError, match=r"missing: patch_embed\.proj\.0\.weight.*\n  2 unexpected"):
        load_encoder(f"ctranspath@{path}")


def test_lunit_file_brings_its_normalisation(resnet50, tmp_path):
    (tmp_path / "bt_rn50_ep200.torch").symlink_to(resnet50.path)
    encoder = load_encoder(f"resnet50@{tmp_path}/bt_rn50_ep200.torch")
    assert (encoder.mean, encoder.name) == (LUNIT_MEAN, f"lunit-bt-{encoder.weights_hash[:8]}")
    assert load_encoder(f"resnet50@{resnet50.path}").mean == IMAGENET_MEAN


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bn1.running_var": None}, "1 missing: bn1.running_var"),
        ({"bn1.bias": None, "bn1.beta": torch.ones(64)}, "1 missing: bn1.bias\n  1 unexpected: bn1.beta"),
        ({"bn1.bias": EXTRA}, "1 misshapen: bn1.bias is float[2], not float[64]"),
        ({"bn1.bias": torch.ones(64, dtype=torch.int8)}, "bn1.bias is int8[64]"),
        ({"bn1.bias": torch.ones(64, device="meta")}, "bn1.bias is not a dense tensor"),
        ({"bn1.bias": [0.0] * 64}, "bn1.bias is list"),
        ({"bn1.bias": torch.arange(-1.0, 63).sqrt()}, "1 with NaN or infinity: bn1.bias"),
        ({"bn1.bias": torch.full((64,), -1e300, dtype=torch.float64)}, "1 with NaN or infinity: bn1.bias"),
        ({"module.bn1.bias": torch.ones(64)}, "1 unexpected: module.bn1.bias"),
        ({"_orig_mod.bn1.bias": torch.ones(64)}, "some tensors twice"),
        ({"layer4.2.conv1.weight": EXTRA}, "1 unexpected: layer4.2.conv1.weight"),
        ({"attention.weight": EXTRA}, "1 unexpected: attention.weight"),
    ],
)
def test_wrong_tensors_are_listed(change, message, resnet18, path):
    torch.save({name: value for name, value in (resnet18 | change).items() if value is not None}, path)
    with pytest.raises(SlidewiseError, match=re.escape(message)):
        load_encoder(f"resnet18@{path}")


def test_another_architecture_gives_a_short_list(resnet50):
    with pytest.raises(SlidewiseError, match="198 unexpected") as caught:
        load_encoder(f"resnet18@{resnet50.path}")
    assert len(str(caught.value).replace(str(resnet50.path), "")) < 500


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_refused_and_never_runs(zipped, path):
    marker = path.with_name("ran")

    class Payload:
        def __reduce__(self):
            return Path.touch, (marker,)

    torch.save({"conv1.weight": EXTRA, "extra": Payload()}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(SlidewiseError, match="more than tensors and plain values"):
        load_encoder(f"resnet18@{path}")
    assert not marker.exists()


@pytest.mark.parametrize("kept", [0.001, 0.5, 0.999])
@pytest.mark.parametrize("container", ["safetensors", "zip", "legacy"])
def test_truncated_file(container, kept, path):
    tensors = {"conv1.weight": torch.ones(64, 3, 7, 7)}
    torch.save(tensors, path, _use_new_zipfile_serialization=container == "zip")
    content = save(tensors) if container == "safetensors" else path.read_bytes()
    path.write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(SlidewiseError, match="truncated"):
        load_encoder(f"resnet18@{path}")


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda path: None, "No such file"),
        (Path.mkdir, "has no model.safetensors or pytorch_model.bin"),
        (Path.touch, "is empty"),
        (lambda path: path.write_text("<html>Sign in</html>"), "not a safetensors or torch.save file"),
        (lambda path: torch.save(EXTRA, path), "no named tensors"),
    ],
)
def test_file_that_holds_no_weights(prepare, message, tmp_path):
    prepare(tmp_path / "weights")
    with pytest.raises(SlidewiseError, match=message):
        load_encoder(f"resnet18@{tmp_path}/weights")


@pytest.fixture(scope="module")
def small():
    """Two sets of weights for timm's smallest ResNet, and the hash of each."""
    networks = [timm.create_model("test_resnet", num_classes=0) for _ in range(2)]
    return SimpleNamespace(networks=networks, hashes=[hash_weights(network) for network in networks])


def numbered(network):
    return nn.Sequential(*list(network.children())[:-1]).state_dict()


def lightning(network):
    from lightning_fabric.utilities.data import AttributeDict
    from omegaconf import OmegaConf

    return {
        "state_dict": prefixed("model.resnet.", network.state_dict() | {"fc.1.weight": EXTRA}),
        "hyper_parameters": AttributeDict(lr=np.float64(0.1), data=Path("data"), net=OmegaConf.create({"a": [1]})),
    }


TRAINING_LAYOUTS = {
    "lightning": lightning,
    "lightly": lambda net: prefixed("backbone.", numbered(net)) | {"projection_head.layers.0.weight": EXTRA},
    "lightly, whole": lambda net: {"state_dict": prefixed("backbone.0.", net.state_dict())},
    "compiled": lambda net: prefixed("_orig_mod.", net.state_dict()),
    "compiled within": lambda net: prefixed("module.encoder._orig_mod.", net.state_dict()),
    "tutorial": lambda net: {
        "epoch": 3,
        "model_state_dict": net.state_dict(),
        "optimizer": {"state": {0: {"m": EXTRA}}},
    },
    "with arguments": lambda net: {"net": net.state_dict(), "args": argparse.Namespace(a=1), "best": np.zeros(3)},
    "two the same": lambda net: {"student": net.state_dict(), "teacher": net.state_dict()},
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "layout", [pytest.param(name, marks=[pytest.mark.slow] * (name == "lightning")) for name in TRAINING_LAYOUTS]
)
def test_the_backbone_is_found_by_names_and_shapes(layout, zipped, small, path):
    torch.save(TRAINING_LAYOUTS[layout](small.networks[0]), path, _use_new_zipfile_serialization=zipped)
    assert load_encoder(f"timm:test_resnet@{path}").weights_hash == small.hashes[0]


def test_where_two_networks_fit_the_user_chooses(small, tmp_path):
    student, teacher = (network.state_dict() for network in small.networks)
    path = tmp_path / "run#2.pth"
    torch.save({"student": prefixed("module.backbone.", student), "teacher": prefixed("backbone.", teacher)}, path)
    spec = f"timm:test_resnet@{path}"
    with pytest.raises(SlidewiseError, match=r"2 networks that fit: student\.module\.backbone, teacher\.backbone"):
        load_encoder(spec)
    assert [load_encoder(f"{spec}#{part}").weights_hash for part in ("student", "teacher")] == small.hashes
    with pytest.raises(SlidewiseError, match="2 networks that fit"):
        load_encoder(f"{spec}#backbone")
    with pytest.raises(SlidewiseError, match="no network under the name 'pupil'"):
        load_encoder(f"{spec}#pupil")
    assert stored_spec("any", "0" * 64, [f"{spec}#teacher"], None) == f"{spec}#teacher"


@pytest.mark.parametrize(
    ("result", "copy"), [("state_dict.module.encoder_q.", "state_dict.module.encoder_k."), ("model.", "model_ema.")]
)
def test_a_momentum_copy_is_taken_only_by_name(result, copy, small, path):
    first, second = (network.state_dict() for network in small.networks)
    torch.save(prefixed(copy, second) | prefixed(result, first), path)
    assert load_encoder(f"timm:test_resnet@{path}").weights_hash == small.hashes[0]
    assert load_encoder(f"timm:test_resnet@{path}#{copy[:-1]}").weights_hash == small.hashes[1]


def test_a_teacher_is_not_taken_because_its_student_has_further_layers(small, path):
    student, teacher = (network.state_dict() for network in small.networks)
    torch.save({"student": student | {"adapter.weight": EXTRA}, "teacher": teacher}, path)
    spec = f"timm:test_resnet@{path}"
    with pytest.raises(SlidewiseError, match="2 networks that fit: student, teacher"):
        load_encoder(spec)
    with pytest.raises(SlidewiseError, match="unexpected: adapter"):
        load_encoder(f"{spec}#student")
    assert load_encoder(f"{spec}#teacher").weights_hash == small.hashes[1]


def test_moco_v3s_small_transformer_is_not_run_with_half_its_heads(tile, path):
    network = timm.create_model("vit_small_patch16_224", num_classes=0, depth=1, num_heads=12).eval()
    torch.save({"state_dict": prefixed("module.base_encoder.", network.state_dict())}, path)

    def load(**options):
        return load_encoder(f"timm:vit_small_patch16_224@{path}", lambda preset: replace(preset, options=options))

    with pytest.raises(SlidewiseError, match="12 attention heads"):
        load(depth=1)
    torch.testing.assert_close(load(depth=1, num_heads=12).module(tile), network(tile))


@pytest.mark.parametrize("registers", [False, True])
def test_dinov2s_own_training_checkpoint(registers, tile, path):
    """The reference is timm's own conversion of the same tensors."""
    name = "vit_small_patch14_reg4_dinov2" if registers else "vit_small_patch14_dinov2"
    shape = {"depth": 2, "embed_dim": 24, "num_heads": 2, "mlp_ratio": 4}
    reference = timm.create_model(name, img_size=224, mlp_layer=timm.layers.SwiGLUPacked, act_layer=nn.SiLU, **shape)
    drawn = {key: torch.randn_like(value) / 4 for key, value in reference.state_dict().items() if key != "reg_token"}
    own = {key.replace("mlp.fc1", "mlp.w12").replace("mlp.fc2", "mlp.w3"): value for key, value in drawn.items()}
    own |= {"mask_token": torch.ones(1, 24), "pos_embed": torch.randn(1, 257, 24)}
    if registers:
        own["register_tokens"] = torch.randn(1, 4, 24)
    chunked = {re.sub(r"^blocks\.(\d)", r"blocks.\1.\1", key): value for key, value in own.items()}
    torch.save({"teacher": prefixed("backbone.", chunked) | {"dino_head.mlp.0.weight": EXTRA}}, path)
    reference.load_state_dict(timm.models.vision_transformer.checkpoint_filter_fn(own, reference))

    def shrink(preset):
        return replace(preset, options=preset.options | shape, variant="swiglu", width=0)

    encoder = load_encoder(f"{'kaiko-l14' if registers else 'dinov2-s'}@{path}", shrink)
    torch.testing.assert_close(encoder.module(tile), reference.eval()(tile))
    if registers:
        with pytest.raises(SlidewiseError, match="unexpected: register_tokens"):
            load_encoder(f"dinov2-s@{path}", shrink)


def test_a_checkpoint_that_holds_itself_is_refused(path):
    endless = {"weight": EXTRA}
    endless |= dict.fromkeys("abcdefgh", endless)
    torch.save(endless, path)
    with pytest.raises(SlidewiseError, match="over 200,000 entries"):
        load_encoder(f"timm:test_resnet@{path}")
