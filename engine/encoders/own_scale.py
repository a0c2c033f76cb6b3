"""The scale at which an encoder is meant to be used, and the scale that a run takes when the user names none."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from slidewise.engine.core.progress import Notice
from slidewise.engine.core.settings import Settings
from slidewise.engine.core.validation import is_given
from slidewise.engine.encoders.presets import PRESETS, Preset
from slidewise.engine.encoders.spec import parse_spec, weights_file
from slidewise.engine.encoders.user_code import OBJECT, PY

SCALE_KEYS = ("mpp", "tile")
SAME_SCALE_RATIO = 1.15  # tiles of 224 px in place of 256 are still at an encoder's scale


def preset_of(spec: str) -> Preset:
    """The row that `load_encoder` would follow. No weights are loaded, and for a preset's own nor is torch."""
    parsed = parse_spec(spec)
    if parsed.name in PRESETS and parsed.weights in (None, "random"):
        return PRESETS[parsed.name]
    from slidewise.engine.encoders.custom import users_encoder
    from slidewise.engine.encoders.resolve import resolve
    from slidewise.engine.encoders.snapshots import follow_snapshot

    preset = users_encoder(parsed.name)[1] if parsed.name.startswith((PY, OBJECT)) else resolve(parsed).preset
    file = weights_file(spec)
    if file and file.is_file():
        preset, _ = follow_snapshot(file, preset)
    return preset


def choose_scale(settings: Settings, presets: Mapping[str, Preset], kept: Mapping[str, Any] | None = None) -> Settings:
    """Fill in whichever of `mpp` and `tile` the user did not give.

    Args:
        settings: What the user asked for.
        presets: The run's encoders, in the order given. The first that has a scale of its own decides.
        kept: The stored settings of the folder that the run continues. They come before any encoder's.
    """
    own = [{"mpp": preset.mpp, "tile": preset.tile} for preset in presets.values() if preset.mpp]
    scale: Mapping[str, Any] = kept or (own[0] if own else {})
    return replace(settings, **{key: scale[key] for key in SCALE_KEYS if key in scale and not is_given(settings, key)})


def off_scale(settings: Settings, presets: Mapping[str, Preset]) -> list[Notice]:
    """A warning for each of these encoders, given by name, whose own tiles are of another size in microns."""
    warnings = []
    tile_um = settings.tile * settings.mpp
    for name, preset in presets.items():
        own_um = preset.tile * preset.mpp if preset.mpp else tile_um
        if max(tile_um / own_um, own_um / tile_um) > SAME_SCALE_RATIO:
            text = (
                f"{name} is off its scale: it is meant for tiles of {preset.tile} px at {preset.mpp:g} µm/px, and "
                f"gets {settings.tile} px at {settings.mpp:g} µm/px. Alone in a new store it would get its own."
            )
            warnings.append(Notice("off-scale", text))
    return warnings
