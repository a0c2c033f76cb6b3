"""Build the networks that timm cannot: with transformers, with open_clip, or with a repository's own code."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import timm
import torch
from torch import nn

from slidewise.engine.core.errors import SlidewiseError, missing_extra
from slidewise.engine.encoders.configs import OWN_FUNCTION
from slidewise.engine.encoders.hub import Repository
from slidewise.engine.encoders.presets import Preset
from slidewise.engine.encoders.user_code import running

# With these keys a configuration could make transformers fetch and run a kernel or a quantiser.
UNSAFE_KEYS = ("implementation", "quantization", "kernel")


def build_open_clip(preset: Preset) -> nn.Module:
    """The image tower alone, without its weights. open_clip's public calls would also fetch a text tower."""
    models = _library("open_clip.model", "open_clip_torch", "open-clip")
    tower = preset.options["vision_cfg"] | {"output_tokens": False}
    trunk = tower.get("timm_model_name")
    if trunk:
        loads_files = {"checkpoint_path", "pretrained", "pretrained_cfg"} & set(tower.get("timm_model_kwargs") or ())
        if loads_files or not timm.is_model(trunk):
            raise SlidewiseError(f"The image tower of {preset.name} is not a plain timm model. {OWN_FUNCTION}")
        tower["timm_model_pretrained"] = False
    with running("open_clip"):
        return models._build_vision_tower(preset.options["embed_dim"], tower, preset.options["quick_gelu"])


def load_with_transformers(home: Repository, runs_code: bool) -> nn.Module:
    """A repository's model, with every one of its weights.

    Args:
        home: The repository.
        runs_code: Whether the user has asked for the repository's own code to be run.
    """
    transformers = _library("transformers", "transformers", "transformers")
    folder = home.weights()[0].parent
    options: dict[str, Any] = {"dtype": torch.float32, "output_loading_info": True, "trust_remote_code": runs_code}
    with running(home.name), _quiet(transformers):
        if runs_code:  # transformers fetches the code, and whichever files that imports
            model, report = transformers.AutoModel.from_pretrained(home.name, revision=home.commit or "main", **options)
        else:
            stated = home.config("config.json")
            if stated["model_type"] == "siglip":
                stated = stated["vision_config"] | {"model_type": "siglip_vision_model"}
            safe = {key: value for key, value in stated.items() if not any(word in key for word in UNSAFE_KEYS)}
            config = transformers.AutoConfig.for_model(**safe)
            model, report = transformers.AutoModel.from_pretrained(folder, config=config, **options)
    missing = sorted(report["missing_keys"])
    if missing:  # transformers fills them with random values
        raise SlidewiseError(
            f"Cannot use the weights of {home.name}: {len(missing)} are missing, such as {missing[0]}."
        )
    return model


def _library(module: str, package: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(package, extra) from error


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """No progress bar, and no table of the classifier's unused weights."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_bar = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bar:
            logging.enable_progress_bar()
