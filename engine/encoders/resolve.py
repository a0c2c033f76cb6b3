"""Decide which network and preprocessing go with a spec: the weights' own, wherever they are known."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import timm
from timm.models import PretrainedCfg

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders import configs
from slidewise.engine.encoders.hub import Repository, open_repository
from slidewise.engine.encoders.presets import PRESETS, Preset
from slidewise.engine.encoders.spec import HF, HF_CODE, TIMM, HubWeights, Spec, split_part, suggest

Weights = Repository | Path | Literal["random"]


@dataclass(frozen=True)
class Resolved:
    """What to build for a spec, and what to fill it with."""

    preset: Preset
    weights: Weights | None  # None for a network that is built with its weights in it
    own_weights: bool = False  # they are the ones that go with the preset's name, so its folder needs no hash
    home: Repository | None = None  # the repository that describes the network, if one does


def resolve(spec: Spec) -> Resolved:
    """Resolve any spec but a `py:` one. Configurations may be downloaded, and weights are not yet."""
    if spec.repository is not None:
        return _resolve_repository(spec, spec.repository)
    preset = PRESETS.get(spec.name) or _timm_preset(spec.name.removeprefix(TIMM))
    _refuse_code(preset)
    weights = spec.weights or HubWeights(preset.repo)
    if not preset.repo and spec.weights is None:
        raise SlidewiseError(
            f"{spec.name} has no pretrained weights on the hub. Give some as {spec.name}@FILE or "
            f"{spec.name}@hf:OWNER/REPO, or ask for {spec.name}@random."
        )
    if weights == "random":
        return Resolved(preset, "random")
    own_weights = isinstance(weights, HubWeights) and (weights.repo, weights.file) == (preset.repo, "")
    owner = preset if _holds(preset, weights) else _owner(weights)
    if owner:
        if owner.network != preset.network:
            raise SlidewiseError(f"These are the weights of {owner.name}, which is another network than {spec.name}.")
        return _resolve_preset(owner, weights, own_weights)
    source = open_weights(weights)
    if isinstance(source, Repository):
        preset = _follow_weights(preset, source, is_copy=isinstance(weights, Path))
    return Resolved(preset, source)


def open_weights(weights: HubWeights | Path | Literal["random"]) -> Weights:
    """What follows a spec's `@`: a repository for one on the hub or for a folder, and otherwise itself."""
    if isinstance(weights, HubWeights) or (isinstance(weights, Path) and os.path.isdir(weights)):  # noqa: PTH112
        return open_repository(weights)
    return weights


def _resolve_preset(preset: Preset, weights: HubWeights | Path, own_weights: bool) -> Resolved:
    """A preset with weights that are known to be its publisher's. Its row knows their preprocessing best."""
    if isinstance(weights, Path):
        return Resolved(preset, weights)
    if weights.repo.lower() != preset.repo.lower():
        return Resolved(preset, open_repository(weights))
    repository = open_repository(replace(weights, file=weights.file or preset.file), preset.revision)
    if preset.layout == "transformers":
        preset = _follow_weights(preset, repository, is_copy=True)
    elif preset.library == "repository":
        config = repository.config("config.json")
        if "pixel_mean" in config:  # Waiv's models state their normalisation here, and nowhere else.
            pixels = {"mean": config["pixel_mean"], "std": config.get("pixel_std")}
            preset = configs.follow_timm(preset, repository.name, pixels)
    return Resolved(preset, repository, own_weights, repository)


def _resolve_repository(spec: Spec, place: HubWeights | Path) -> Resolved:
    """An `hf:` name. The repository of a preset gives that preset."""
    may_run_code = spec.name.startswith(HF_CODE)
    owner = _owner(place)
    if owner and isinstance(place, HubWeights):
        if not may_run_code:
            _refuse_code(owner)
        resolved = _resolve_preset(owner, place, own_weights=True)
    else:
        home = open_repository(place)
        label = place.repo if isinstance(place, HubWeights) else "folder"  # which may be moved or renamed
        preset = Preset("hf-" + re.sub(r"[^\w.-]", "-", label), "", "", mpp=None)
        resolved = Resolved(_describe(preset, home, may_run_code), home, isinstance(place, HubWeights), home)
    if spec.weights is None:
        return resolved
    if isinstance(spec.weights, Path) and not os.path.lexists(split_part(spec.weights)[0]):
        raise SlidewiseError(
            f"Cannot read the weights {spec.weights}: no such file. A revision is written {HF}OWNER/REPO:REVISION."
        )
    weights = open_weights(spec.weights)
    if isinstance(weights, Repository) and weights.config("config.json"):
        raise SlidewiseError(f"{weights.name} has a configuration of its own. Give it alone, as {_address(weights)}.")
    return replace(resolved, weights=weights, own_weights=False)


def _describe(preset: Preset, home: Repository, may_run_code: bool) -> Preset:
    """`preset` with the network and the preprocessing that a repository states."""
    config = home.config("config.json")
    kind = config.get("model_type")
    if "architecture" in config:
        named = _timm_preset(str(config["architecture"]).partition(".")[0])
        pixels = config.get("pretrained_cfg", config)
        if not isinstance(pixels, dict) or not {"mean", "std"} <= pixels.keys():
            raise SlidewiseError(f"The config.json of {home.name} states no mean and std. {configs.OWN_FUNCTION}")
        return configs.follow_timm(replace(named, name=preset.name, repo=""), home.name, config)
    if "auto_map" in config:
        if not may_run_code:
            raise _code_refusal(home.name)
        preset = configs.follow_preprocessor(preset, home, str(kind))
        return replace(preset, architecture=f"code-{kind}", library="repository")
    if kind not in configs.TRANSLATED:
        open_clip = home.config("open_clip_config.json")
        if open_clip:
            return configs.follow_open_clip(preset, home.name, open_clip)
    if not isinstance(kind, str):
        raise SlidewiseError(
            f"{home.name} has no configuration of timm, transformers or open_clip, so nothing says what network it "
            "holds. Name the network before it, as NAME@hf:OWNER/REPO/FILE or NAME@FILE."
        )
    if kind in configs.TRANSLATED or kind in configs.POOLED:
        preset = configs.follow_preprocessor(preset, home, kind)
    return configs.follow_transformers(preset, home.name, config)


def _follow_weights(preset: Preset, repository: Repository, is_copy: bool) -> Preset:
    """The preset as the repository of its weights amends it. `is_copy` says that it may be the preset's own."""
    config = repository.config("config.json")
    if config.get("model_type") in configs.TRANSLATED:
        if is_copy and preset.layout == "transformers":
            return configs.follow_transformers(preset, repository.name, config)
        raise SlidewiseError(f"{repository.name} holds a transformers model. Give it alone, as {_address(repository)}.")
    if "architecture" not in config:
        return preset
    architecture = str(config["architecture"]).partition(".")[0]
    if is_copy and preset.mpp:  # The configurations of Lunit's and mSTAR's own repositories are wrong.
        stated = configs.follow_timm(preset, repository.name, config)
        if (stated.mean, stated.std) != (preset.mean, preset.std):
            raise SlidewiseError(
                f"The config.json in {repository.name} states another normalisation than {preset.name}'s. For "
                f"{preset.name}'s, name the file of weights itself. For the folder's, give {_address(repository)}."
            )
        return preset
    if architecture != preset.architecture.partition(".")[0]:
        raise SlidewiseError(
            f"{repository.name} holds a {architecture}, not a {preset.architecture}. Use {_address(repository)}."
        )
    return configs.follow_timm(preset, repository.name, config)


def _owner(weights: object) -> Preset | None:
    """The preset whose weights these are known to be. One that uses only a part of them has no claim."""
    return next((row for row in PRESETS.values() if row.variant != "three-stages" and _holds(row, weights)), None)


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
    preset = Preset(f"timm-{name}", name, config.hf_hub_id or "", mpp=None)
    return configs.with_timm_preprocessing(preset, vars(config))


def _address(repository: Repository) -> str:
    return f"{HF}{repository.name}"


def _refuse_code(preset: Preset) -> None:
    if preset.library == "repository":
        raise _code_refusal(preset.repo)


def _code_refusal(repo: str) -> SlidewiseError:
    return SlidewiseError(
        f"{repo} builds its network with Python code of its own, which would run with all your rights. "
        f"If you trust it, ask for that by name: --encoder {HF_CODE}{repo}"
    )
