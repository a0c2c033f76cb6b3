"""Decide which network and preprocessing go with a spec: the weights' own, wherever they are known."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from timm.models import PretrainedCfg

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders.hub import fetch_timm_config
from slidewise.engine.encoders.presets import PRESETS, Preset
from slidewise.engine.encoders.spec import TIMM, HubWeights, Spec, suggest

FILTERS = ("bicubic", "bilinear")


def resolve(spec: Spec) -> tuple[Preset, bool]:
    """The preset to build for `spec`, and whether its weights are the default ones of its name."""
    preset = PRESETS.get(spec.name) or _timm_preset(spec.name.removeprefix(TIMM))
    weights = spec.weights
    if weights is None and not preset.repo:
        raise SlidewiseError(
            f"{spec.name} has no pretrained weights on the hub. Give some as {spec.name}@FILE or "
            f"{spec.name}@hf:OWNER/REPO, or ask for {spec.name}@random."
        )
    if weights is None or weights == HubWeights(preset.repo):
        return preset, True
    if _holds(preset, weights):
        return preset, False
    owner = next((row for row in PRESETS.values() if _holds(row, weights)), None)
    if owner:
        if owner.network != preset.network:
            raise SlidewiseError(f"These are the weights of {owner.name}, which is another network than {spec.name}.")
        return owner, False
    if isinstance(weights, HubWeights):
        config = fetch_timm_config(weights.repo)
        if config:
            return _follow_config(preset, weights.repo, config), False
    return preset, False


def _holds(preset: Preset, weights: object) -> bool:
    """Whether these weights are known to be the preset's, by their repository or their published file name."""
    if isinstance(weights, HubWeights):
        return weights.repo.lower() == preset.repo.lower() or weights.file == preset.published_file != ""
    return isinstance(weights, Path) and weights.name == preset.published_file != ""


def _timm_preset(name: str) -> Preset:
    """A preset for any model in timm's registry."""
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        raise SlidewiseError(f"timm has no model '{architecture}'.{suggest(architecture, timm.list_models())}")
    try:
        config = timm.get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError as error:
        tagged = timm.list_pretrained(f"{architecture}.*")
        raise SlidewiseError(f"timm has no weights '{name}'.{suggest(name, tagged)}") from error
    return _with_preprocessing(Preset(f"timm-{name}", name, config.hf_hub_id or "", mpp=None), vars(config))


def _follow_config(preset: Preset, repo: str, config: dict[str, Any]) -> Preset:
    """The preset as a repository's timm configuration amends it."""
    architecture = str(config["architecture"]).partition(".")[0]
    if architecture != preset.architecture.partition(".")[0]:
        raise SlidewiseError(
            f"{repo} holds a {architecture}, not a {preset.architecture}. Use {TIMM}{architecture}@hf:{repo}."
        )
    try:
        pixels = config.get("pretrained_cfg", config)  # Early configurations are flat.
        preset = _with_preprocessing(preset, pixels)
        fixed_size = {"img_size": preset.size} if pixels.get("fixed_input_size") else {}
        options = {**preset.options, **fixed_size, **(config.get("model_args") or {})}
    except (AttributeError, TypeError, ValueError) as error:
        raise SlidewiseError(f"The config.json of {repo} is not a usable timm configuration: {error}") from error
    options.pop("num_classes", None)
    return replace(preset, options=options, width=0)


def _with_preprocessing(preset: Preset, config: Mapping[str, Any]) -> Preset:
    channels, height, width = map(int, config.get("input_size", (3, preset.size, preset.size)))
    if channels != 3 or height != width:
        raise SlidewiseError(f"{preset.architecture} takes {channels}×{height}×{width} input; tiles are square RGB.")
    interpolation = config.get("interpolation", preset.interpolation)
    if interpolation not in FILTERS:
        raise SlidewiseError(f"These weights want {interpolation} resizing; Slidewise has {' and '.join(FILTERS)}.")
    mean = _rgb(config.get("mean", preset.mean))
    std = _rgb(config.get("std", preset.std))
    return replace(preset, size=width, interpolation=interpolation, mean=mean, std=std)


def _rgb(values: Any) -> tuple[float, float, float]:
    red, green, blue = map(float, values)
    return red, green, blue
