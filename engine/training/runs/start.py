"""The encoder that a run starts from, built to take every size of view."""

from dataclasses import replace
from typing import Any

import timm
import torch

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.encoders.custom import OneCallAtATime
from slidewise.engine.encoders.load import Encoder, load_encoder
from slidewise.engine.encoders.presets import Preset
from slidewise.engine.encoders.spec import parse_spec
from slidewise.engine.training.blocks import check_blocks
from slidewise.engine.training.data.recipes import View
from slidewise.engine.training.methods import method_class
from slidewise.engine.training.settings import Training

INTERPOLATED = {"dynamic_img_size": True, "dynamic_img_pad": True}
# By timm's module: the options with which a transformer takes other sizes than its own.
ANY_SIZE = {
    "swin_transformer": {"strict_img_size": False},
    **dict.fromkeys(("vision_transformer", "deit", "eva"), INTERPOLATED),
}


def settle_defaults(training: Training, spec: str, begun: dict[str, Any] | None) -> Training:
    """`training` without `auto` defaults. A run that has `begun`, with that identity, goes on as it began."""
    if training.defaults != "auto":
        return training
    adapts = begun["defaults"] == "adapting" if begun else parse_spec(spec).weights != "random"
    return replace(training, defaults="adapting" if adapts and training.can_adapt else "published")


def load_start(spec: str, training: Training) -> tuple[Encoder, list[View]]:
    """Its size is that of the global views, so that its snapshots embed at the size they were trained at."""
    for_snapshots: Preset | None = None  # without the options that only training needs

    def amend(preset: Preset) -> Preset:
        nonlocal for_snapshots
        size = training.size or preset.size
        if preset.library != "timm":  # it takes whichever sizes it takes, and they are tried below
            return replace(preset, size=size)
        family = timm.models.model_entrypoint(preset.architecture.partition(".")[0]).__module__.rpartition(".")[2]
        resized = replace(preset, size=size, options=preset.options | ANY_SIZE.get(family, {}), width=0)
        for_snapshots = preset if size == preset.size else resized
        built = preset if all(view.size == preset.size for view in training.views(size)) else resized
        rate = family in ANY_SIZE and method_class(training).drop_path
        return replace(built, options=built.options | {"drop_path_rate": rate}) if rate else built

    encoder = load_encoder(spec, amend)
    if isinstance(encoder.module, OneCallAtATime):
        raise SlidewiseError(
            f"{spec} cannot be trained: it keeps results in hooks or attributes, and training copies it."
        )
    method_class(training).check_encoder(encoder)
    check_blocks(encoder.module, training.freeze, training.layer_decay)
    encoder = replace(encoder, preset=for_snapshots or encoder.preset)
    for size in {view.size for view in training.views(encoder.size)} - {encoder.size}:
        try:
            encoder.module(torch.zeros(1, 3, size, size))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise SlidewiseError(
                f"{spec} cannot take {training.method_name}'s {size} px crops: {cause(error)}"
            ) from error
    return encoder, training.views(encoder.size)
