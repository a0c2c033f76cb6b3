"""`hf:` repositories of transformers and open_clip, each compared with its own library."""

import json

import numpy as np
import pytest
import torch
from conftest import needs
from local_hub import serving
from PIL import Image
from safetensors.torch import load_file, save_file

from benchmarks.repositories import import_transformers
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders.cpu.rewrite import tune_for_cpu
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.encoders.presets import PRESETS
from slidewise.engine.encoders.spec import stored_spec
from slidewise.engine.encoders.user_code import PackedNetwork
from slidewise.engine.reference import encode_plainly

SIZE = 32
PIXELS = {"size": SIZE, "resample": 3, "image_mean": [0.6, 0.5, 0.4], "image_std": [0.2, 0.3, 0.4]}
VIT = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 8, "image_size": SIZE}
PLAIN = VIT | {"intermediate_size": 50}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
SMALL_STAGES = {"depths": [1] * 4, "hidden_sizes": [8] * 4}
RESNET = {"layer_type": "basic", "depths": [2, 1, 1, 1], "hidden_sizes": [64, 128, 256, 512]}
# The class, its configuration, and where its embedding is.
MODELS = {
    "vit": ("ViTForImageClassification", PLAIN, "class token"),
    "vit with a pooler": ("ViTModel", PLAIN | {"hidden_act": "gelu_new", "qkv_bias": False}, "class token"),
    "dinov2": ("Dinov2Model", VIT | {"image_size": 72}, "pooled"),
    "dinov2, swiglu": ("Dinov2Model", VIT | {"use_swiglu_ffn": True, "layer_norm_eps": 0.1}, "pooled"),
    "registers": ("Dinov2WithRegistersModel", VIT | {"image_size": 72}, "pooled"),
    "clip": ("CLIPModel", {"vision_config": PLAIN, "text_config": TEXT, "projection_dim": 10}, "image"),
    "clip tower": ("CLIPVisionModel", PLAIN, "pooled"),
    "clip projected": ("CLIPVisionModelWithProjection", PLAIN | {"projection_dim": 10}, "embeds"),
    "resnet": ("ResNetModel", RESNET, "pooled"),
    "siglip": ("SiglipModel", {"vision_config": PLAIN, "text_config": TEXT}, "image"),
    "convnext": ("ConvNextForImageClassification", SMALL_STAGES, "pooled"),
    "convnextv2": ("ConvNextV2Model", SMALL_STAGES, "pooled"),
    "swin": ("SwinModel", {"depths": [1], "num_heads": [2], "embed_dim": 8, "window_size": 4}, "pooled"),
    "swinv2": ("Swinv2Model", {"depths": [1], "num_heads": [2], "embed_dim": 8, "window_size": 4}, "pooled"),
    "bit": ("BitModel", SMALL_STAGES | {"hidden_sizes": [32] * 4, "embedding_size": 8, "num_groups": 2}, "pooled"),
    "regnet": ("RegNetModel", SMALL_STAGES | {"groups_width": 4}, "pooled"),
    "dinov3": ("DINOv3ViTModel", PLAIN, "pooled"),
}  # fmt: skip
CODE = """
import pathlib, torch, transformers

pathlib.Path({marker!r}).touch()

class Config(transformers.PretrainedConfig):
    model_type = "own"

class Net(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.mix = torch.nn.Linear(3, 2, bias=False)
        self.post_init()

    def forward(self, images):
        return self.mix(images.mean((2, 3)))
"""


@pytest.fixture(scope="module")
def transformers():
    needs("transformers")
    return import_transformers()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "cache") as server:
        yield server


def images(size=SIZE):
    return torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))


def drawn(model):
    """With weights under which every layer counts."""
    torch.manual_seed(0)
    for weight in model.eval().requires_grad_(False).parameters():
        weight.add_(torch.randn_like(weight) * (0.02 if weight.ndim == 4 else 0.2))
    return model


def saved(transformers, case, folder, pixels=PIXELS, changes=(), **options):
    name, config, _ = MODELS[case]
    kind = getattr(transformers, name)
    model = drawn(kind(kind.config_class(**config | dict(changes))))
    model.save_pretrained(folder, **options)
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_center_crop": False} | pixels))
    return model


def embedding(model, where, inputs):
    if where == "image":
        return model.get_image_features(inputs).pooler_output
    if where == "embeds":
        return model(inputs).image_embeds
    output = (model.base_model if hasattr(model, "classifier") else model)(inputs)
    return output.last_hidden_state[:, 0] if where == "class token" else output.pooler_output.flatten(1)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("case", MODELS)
def test_a_model_matches_transformers(case, transformers, tmp_path):
    expected = embedding(saved(transformers, case, tmp_path), MODELS[case][2], images())
    encoder = load_encoder(f"hf:{tmp_path}")
    assert (encoder.size, encoder.interpolation, encoder.mean) == (SIZE, "bicubic", (0.6, 0.5, 0.4))
    torch.testing.assert_close(encoder.module(images()), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(tune_for_cpu(encoder, 2)(images()), expected, atol=1e-4, rtol=1e-4)


def test_shards_and_newer_names_from_the_hub(transformers, hub, tmp_path):
    model = saved(transformers, "dinov2, swiglu", tmp_path / "net", max_shard_size="30KB", save_original_format=False)
    files = files_in(tmp_path / "net")
    assert sum(name.endswith("safetensors") for name in files) > 1
    hub.commit("lab/net", files)
    encoder = load_encoder("hf:lab/net")
    torch.testing.assert_close(encoder.module(images()), model(images()).pooler_output, atol=1e-4, rtol=1e-4)
    hub.requests.clear()
    assert load_encoder("hf:lab/net").name == "hf-lab-net" and not hub.requests
    with pytest.raises(SlidewiseError, match="Give it alone, as hf:lab/net"):
        load_encoder("dinov2-s@hf:lab/net")


def test_a_preset_takes_its_network_from_its_repository_and_pools_in_its_own_way(transformers, hub, tmp_path):
    model = saved(transformers, "dinov2, swiglu", tmp_path / "net", changes={"image_size": 518, "patch_size": 14})
    hub.commit(PRESETS["midnight"].repo, files_in(tmp_path / "net"))
    encoder = load_encoder("midnight")
    tokens = model(images(224)).last_hidden_state
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], dim=1)
    torch.testing.assert_close(encoder.module(images(224)), expected, atol=1e-4, rtol=1e-4)
    assert (encoder.name, encoder.mean) == ("midnight", (0.5, 0.5, 0.5))
    assert load_encoder(f"midnight@{tmp_path}/net").identity() == encoder.identity()


def test_hibous_registers_load_without_its_code(transformers, hub, tmp_path):
    """Its code is a DINOv2 with registers, under the model type of one without."""
    model = saved(transformers, "registers", tmp_path / "net", changes={"image_size": 224, "use_swiglu_ffn": True})
    config = model.config.to_dict() | {"model_type": "dinov2", "auto_map": {"AutoModel": "absent.Model"}}
    hub.commit("histai/hibou-b", files_in(tmp_path / "net") | {"config.json": json.dumps(config).encode()})
    features = load_encoder("hibou-b").module(images(224))
    torch.testing.assert_close(features, model(images(224)).pooler_output, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("pixels", "changes", "message"),
    [
        ({"resample": 1}, {}, "want lanczos resizing"),
        ({"do_flip_channel_order": True}, {}, "cannot follow do_flip_channel_order"),
        ({"auto_map": {"AutoImageProcessor": "own.Steps"}}, {}, "its steps are in code"),
        ({"do_rescale": False}, {}, "does not scale colours by 1/255"),
        ({"image_mean": [124, 116, 104]}, {}, "scale of 0 to 1"),
        ({"size": {"height": 32, "width": 64}}, {}, "tiles are square"),
        ({"size": 64}, {}, "misshapen: pos_embed"),
        ({}, {"hidden_act": "relu"}, "cannot follow the activation relu"),
        ({}, {"model_type": "vit_mae"}, "cannot tell its embedding"),
        ({}, {"num_hidden_layers": 1}, "unexpected: blocks.1"),
        (None, {}, "no preprocessor_config.json"),
    ],
)
def test_what_is_not_understood_is_refused(pixels, changes, message, transformers, tmp_path):
    config = saved(transformers, "vit", tmp_path, PIXELS | (pixels or {})).config.to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    if pixels is None:
        (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(SlidewiseError, match=message):
        load_encoder(f"hf:{tmp_path}")


def test_a_bare_transformers_model_is_refused(transformers):
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    with pytest.raises(SlidewiseError, match="Give its repository as hf:OWNER/REPO"):
        PackedNetwork.of(transformers.ViTModel(transformers.ViTConfig(**shape)))


def test_transformers_may_not_make_up_a_missing_weight(transformers, tmp_path):
    saved(transformers, "convnextv2", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(
        {name: tensors[name].clone() for name in tensors if name != "layernorm.bias"}, tmp_path / "model.safetensors"
    )
    with pytest.raises(SlidewiseError, match=r"1 are missing, such as layernorm\.bias"):
        load_encoder(f"hf:{tmp_path}")


def test_a_repositorys_code_runs_only_when_asked_for_by_name(transformers, hub, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    marker = tmp_path / "ran"
    save_file({"mix.weight": torch.eye(2, 3)}, tmp_path / "weights")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "net.Config", "AutoModel": "net.Net"}}
    files = {"config.json": json.dumps(config), "preprocessor_config.json": json.dumps(PIXELS)}
    files["net.py"] = CODE.format(marker=str(marker))
    files = {name: text.encode() for name, text in files.items()}
    hub.commit("lab/net", files | {"model.safetensors": (tmp_path / "weights").read_bytes()})

    with pytest.raises(SlidewiseError, match="--encoder hf-code:lab/net"):
        load_encoder("hf:lab/net")
    with pytest.raises(SlidewiseError, match="Code runs only when you name it"):
        stored_spec("hf-lab-net", "0" * 64, ["hf-code:lab/net"], None)
    assert not marker.exists()
    features = load_encoder("hf-code:lab/net").module(images())
    torch.testing.assert_close(features, images().mean((2, 3))[:, :2])


@pytest.mark.parametrize(
    "tower",
    [
        {"image_size": SIZE, "layers": 1, "width": 16, "head_width": 8, "patch_size": 8},
        {"image_size": 160, "timm_model_name": "test_vit", "timm_pool": "", "timm_proj": "linear"},
    ],
)
def test_a_model_matches_open_clip(tower, transformers, hub, tmp_path, kidney):
    open_clip = needs("open_clip")
    text = {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1}
    config = {"model_cfg": {"embed_dim": 6, "quick_gelu": True, "vision_cfg": tower, "text_cfg": text}}
    config["preprocess_cfg"] = {"mean": [0.6, 0.5, 0.4], "interpolation": "bilinear"}
    folder = tmp_path / "net"
    folder.mkdir()
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    save_file(drawn(open_clip.CLIP(**config["model_cfg"])).state_dict(), folder / "open_clip_model.safetensors")
    hub.commit("lab/clip", files_in(folder))

    model, prepare = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
    tile = Image.fromarray(kidney[600:856, 600:856])
    expected = model.eval().encode_image(prepare(tile)[None])[0]
    torch.testing.assert_close(encode_plainly(tile, load_encoder("hf:lab/clip")), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repo", "where"),
    [
        ("facebook/dinov2-small", "pooled"),
        ("google/vit-base-patch16-224", "class token"),
        ("microsoft/resnet-50", "pooled"),
    ],
)
def test_published_models_match_transformers(repo, where, transformers, kidney):
    """The tile has the input's size already, so that the processor's own resizing and cropping are not needed."""
    tile = np.array(kidney[600:824, 600:824])
    processor = transformers.AutoImageProcessor.from_pretrained(repo)
    inputs = processor(tile, do_resize=False, return_tensors="pt")["pixel_values"]
    expected = embedding(transformers.AutoModel.from_pretrained(repo).eval(), where, inputs)[0]
    encoder = load_encoder(f"hf:{repo}")
    assert Image.Resampling[encoder.interpolation.upper()] == processor.resample
    assert torch.cosine_similarity(encode_plainly(Image.fromarray(tile), encoder), expected, dim=0) > 0.999999
