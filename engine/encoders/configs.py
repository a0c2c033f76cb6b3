"""Read a repository's configuration into a preset: timm's, transformers' or open_clip's.

Only JSON is read here. transformers' ViT, DINOv2, CLIP and ResNet are described as the timm networks that compute the
same, so that they are tuned, trained and saved as any preset is. Whatever is not understood is refused.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders.hub import Repository
from slidewise.engine.encoders.presets import CLIP_MEAN, CLIP_STD, RGB, Preset

Config = Mapping[str, Any]

FILTERS = ("bicubic", "bilinear")
MAX_SIZE = 4096
OWN_FUNCTION = "Build it in a function of your own, and give py:MODULE:FUNCTION."

# transformers' defaults, for what a config.json leaves out.
_VIT = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "patch_size": 16,
    "qkv_bias": True,
}
_DINOV2 = _VIT | {"layer_norm_eps": 1e-6, "patch_size": 14, "mlp_ratio": 4, "use_swiglu_ffn": False}
_CLIP = _VIT | {"layer_norm_eps": 1e-5, "patch_size": 32, "hidden_act": "quick_gelu"}
TRANSFORMERS = {
    "vit": _VIT,
    "dinov2": _DINOV2,
    "dinov2_with_registers": _DINOV2 | {"patch_size": 16, "num_register_tokens": 4},
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
}
TRANSLATED = (*TRANSFORMERS, "resnet")
ACTIVATIONS = {"gelu": "gelu", "quick_gelu": "quick_gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
RESNET_WIDTHS = {"basic": [64, 128, 256, 512], "bottleneck": [256, 512, 1024, 2048]}
# The models that transformers itself runs. The embedding of each is its `pooler_output`.
POOLED = ("bit", "convnext", "convnextv2", "dinov3_vit", "regnet", "siglip", "siglip_vision_model", "swin", "swinv2")

PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
# By the start of a transformers preprocessor's name: its default filter, and whether it crops by default.
PROCESSORS = {"vit": (2, False), "bit": (3, True), "clip": (3, True), "convnext": (3, False), "siglip": (3, False)}
KNOWN_STEPS = ("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_convert_rgb")


def follow_timm(preset: Preset, source: str, config: Config) -> Preset:
    """The preset as the timm configuration of the repository `source` amends it."""
    with _reading(source, "timm"):
        pixels = config.get("pretrained_cfg", config)  # Early configurations are flat.
        preset = with_timm_preprocessing(preset, pixels)
        fixed_size = {"img_size": preset.size} if pixels.get("fixed_input_size") else {}
        options = {**preset.options, **fixed_size, **(config.get("model_args") or {})}
    options.pop("num_classes", None)
    return replace(preset, options=options, width=0)


def with_timm_preprocessing(preset: Preset, config: Config) -> Preset:
    """The preset with the size, filter, mean and std of one of timm's `pretrained_cfg`."""
    channels, height, width = map(int, config.get("input_size", (3, preset.size, preset.size)))
    if channels != 3 or height != width:
        raise SlidewiseError(f"{preset.architecture} takes {channels}×{height}×{width} input; tiles are square RGB.")
    interpolation = config.get("interpolation", preset.interpolation)
    mean = config.get("mean", preset.mean)
    return with_preprocessing(preset, width, interpolation, mean, config.get("std", preset.std))


def with_preprocessing(preset: Preset, size: Any, interpolation: str, mean: Any, std: Any) -> Preset:
    """The preset with these four facts, once they are checked. A malformed one is a TypeError or a ValueError."""
    if interpolation not in FILTERS:
        raise SlidewiseError(f"These weights want {interpolation} resizing; Slidewise has {' and '.join(FILTERS)}.")
    if size != int(size) or not 1 <= size <= MAX_SIZE:
        raise ValueError(f"the size must be a whole number from 1 to {MAX_SIZE}, not {size!r}")
    mean = _rgb(mean)
    std = _rgb(std)
    if not all(abs(value) <= 1 for value in mean) or not all(0 < value < math.inf for value in std):
        raise ValueError(f"mean {mean} and std {std} do not suit colours on a scale of 0 to 1")
    return replace(preset, size=int(size), interpolation=interpolation, mean=mean, std=std)


def follow_transformers(preset: Preset, source: str, config: Config) -> Preset:
    """The preset with the network that a transformers configuration describes, for images of `preset.size`."""
    kind = config["model_type"]
    if kind in POOLED:
        return replace(preset, architecture=f"transformers-{kind}", library="transformers")
    if kind not in TRANSLATED:
        raise SlidewiseError(f"{source} holds a {kind} model, and Slidewise cannot tell its embedding. {OWN_FUNCTION}")
    with _reading(source, "transformers"):
        network = _resnet(config) if kind == "resnet" else _vision_transformer(kind, config, preset.size)
    return replace(preset, **network, layout="transformers", width=0)


def follow_preprocessor(preset: Preset, repository: Repository, kind: str) -> Preset:
    """The preset with the preprocessing of a transformers repository whose `model_type` is `kind`."""
    config = repository.config("preprocessor_config.json")
    config = config or repository.config("processor_config.json").get("image_processor", {})
    if not config:
        raise SlidewiseError(
            f"{repository.name} has no preprocessor_config.json, so nothing says how to prepare tiles. {OWN_FUNCTION}"
        )
    with _reading(repository.name, "preprocessor"):
        switches = [key for key in config if key.startswith("do_") or key in ("rescale_offset", "include_top")]
        unknown = [key for key in switches if config[key] and key not in KNOWN_STEPS]
        if "auto_map" in config:
            raise ValueError("its steps are in code of the repository's own")
        if unknown:
            raise ValueError(f"Slidewise cannot follow {unknown[0]}")
        factor = config.get("rescale_factor", 1 / 255)
        if config.get("do_rescale") is False or not math.isclose(factor, 1 / 255, rel_tol=1e-5):
            raise ValueError("it does not scale colours by 1/255")
        named = config.get("image_processor_type") or config.get("feature_extractor_type") or f"{kind}Image"
        family = named.partition("Image")[0].partition("Feature")[0].lower()
        resample, crops = PROCESSORS.get(family, (None, None))
        resample = config.get("resample", resample)
        if resample is None:
            raise KeyError("resample")
        crops = config.get("do_center_crop", crops)
        size = _side(config["crop_size"] if crops else config["size"])
        if crops is None and _side(config.get("crop_size") or size) != size:
            raise KeyError("do_center_crop")
        normalises = config.get("do_normalize") is not False
        mean = config["image_mean"] if normalises else (0, 0, 0)
        std = config["image_std"] if normalises else (1, 1, 1)
        return with_preprocessing(preset, size, PILLOW_FILTERS.get(resample, resample), mean, std)


def follow_open_clip(preset: Preset, source: str, config: Config) -> Preset:
    """The preset with the image tower and preprocessing of an `open_clip_config.json`, or open_clip's defaults."""
    with _reading(source, "open_clip"):
        model = config["model_cfg"]
        if "multimodal_cfg" in model:
            raise SlidewiseError(f"{source} holds a captioning model, which pools in its own way. {OWN_FUNCTION}")
        tower = dict(model["vision_cfg"])
        options = {"embed_dim": model["embed_dim"], "quick_gelu": bool(model.get("quick_gelu")), "vision_cfg": tower}
        pixels = config.get("preprocess_cfg") or {}
        preset = with_preprocessing(
            preset,
            _side(tower.get("image_size", 224)),
            pixels.get("interpolation") or "bicubic",
            pixels.get("mean") or CLIP_MEAN,
            pixels.get("std") or CLIP_STD,
        )
    return replace(preset, architecture="open_clip", library="open_clip", options=options)


def _vision_transformer(kind: str, config: Config, size: int) -> dict[str, Any]:
    tower = config
    if kind == "clip":  # where an early configuration has both, transformers takes `vision_config_dict`
        tower = config.get("vision_config_dict") or config.get("vision_config") or {}
    facts = {**TRANSFORMERS[kind], **tower}
    width = int(facts["hidden_size"])
    is_dinov2 = kind.startswith("dinov2")
    hidden = int(width * facts["mlp_ratio"]) if is_dinov2 else int(facts["intermediate_size"])
    options = {
        "img_size": size,
        "patch_size": _side(facts["patch_size"]),
        "embed_dim": width,
        "depth": int(facts["num_hidden_layers"]),
        "num_heads": int(facts["num_attention_heads"]),
        "qkv_bias": bool(facts["qkv_bias"]),
        "norm_eps": float(facts["layer_norm_eps"]),
    }
    network = {"architecture": "vit_base_patch16_224", "options": options, "variant": "", "positions": ""}
    if is_dinov2 and facts["use_swiglu_ffn"]:
        hidden = 2 * 8 * math.ceil(int(hidden * 2 / 3) / 8)  # the gate and the value, each a multiple of 8
        network["variant"] = "swiglu"
    elif facts["hidden_act"] not in ACTIVATIONS:
        raise ValueError(f"Slidewise cannot follow the activation {facts['hidden_act']}")
    elif facts["hidden_act"] != "gelu":
        options["act_layer"] = ACTIVATIONS[facts["hidden_act"]]
    options["mlp_ratio"] = hidden / width if int(width * (hidden / width)) == hidden else (hidden + 0.5) / width

    if is_dinov2:
        options["init_values"] = 1.0
        network["positions"] = "bicubic" if kind == "dinov2" else "antialiased"
        if facts.get("num_register_tokens"):
            options |= {"reg_tokens": int(facts["num_register_tokens"]), "no_embed_class": True}
    if kind.startswith("clip"):
        options["pre_norm"] = True
        if kind == "clip" or "CLIPVisionModelWithProjection" in (config.get("architectures") or ()):
            options["projection"] = int(config.get("projection_dim", 512))
    return network


def _resnet(config: Config) -> dict[str, Any]:
    block = config.get("layer_type", "bottleneck")
    usual = {"embedding_size": 64, "hidden_act": "relu", "hidden_sizes": RESNET_WIDTHS[block]}
    usual |= {"downsample_in_first_stage": False, "downsample_in_bottleneck": False}
    for key, value in usual.items():
        if config.get(key, value) != value:
            raise ValueError(f"Slidewise cannot follow a ResNet whose {key} is {config[key]}")
    options = {"layers": [int(depth) for depth in config.get("depths", (3, 4, 6, 3))]}
    return {"architecture": "resnet50" if block == "bottleneck" else "resnet34", "options": options}


def _side(size: Any) -> Any:
    """The side of a square, from any of the ways in which configurations write one."""
    if isinstance(size, Mapping):
        size = [size["shortest_edge"]] if size.get("shortest_edge") else [size["height"], size["width"]]
    sides = set(size) if isinstance(size, list | tuple) else {size}
    if len(sides) != 1:
        raise ValueError(f"tiles are square, and it asks for {size}")
    return sides.pop()


def _rgb(values: Any) -> RGB:
    red, green, blue = map(float, values)
    return red, green, blue


@contextmanager
def _reading(source: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"it does not state {error}" if isinstance(error, KeyError) else error
        raise SlidewiseError(f"What {source} holds is not a usable {kind} configuration: {problem}.") from error
