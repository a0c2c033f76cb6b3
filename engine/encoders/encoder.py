"""An encoder: a network, and the pixels that it expects."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from torch import nn

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.encoders.presets import IMAGENET_MEAN, IMAGENET_STD, RGB, Preset
from slidewise.engine.encoders.snapshots import Seen
from slidewise.kernels.filters import InputFormat


@dataclass(frozen=True)
class Encoder:
    """A network, and how to prepare tiles for it. Make one to state the preprocessing of a network of your own.

    Args:
        module: The network, from normalised (B, 3, size, size) images to (B, D) features.
        size: The side in pixels to which each tile is resized.
        interpolation: The filter that resizes it: `bicubic` or `bilinear`.
        mean: What is subtracted from red, green and blue, on a scale of 0 to 1.
        std: What they are then divided by.
        mpp: The microns per pixel that the network is meant for, if any. A new store takes it.
        tile: The side of its tiles at `mpp`, before they are resized.
        name: What to call its folder in a store. By default, the network's class names it.
        spec: What it was loaded from. `load_encoder` fills in this and the fields below.
        architecture: The network and its pooling.
        width: The length of its features.
        weights_hash: The SHA-256 hash of its weights.
        preset: All that is known of the network.
        seen: What it was trained on, which only Slidewise's own snapshots record.
        commits: The commit of each hub repository that it was read from.
    """

    module: nn.Module = field(repr=False)
    _: KW_ONLY
    size: int = 224
    interpolation: str = "bicubic"
    mean: RGB = IMAGENET_MEAN
    std: RGB = IMAGENET_STD
    mpp: float | None = None
    tile: int = 256
    name: str = ""

    spec: str = ""
    architecture: str = ""
    width: int = 0
    weights_hash: str = ""
    preset: Preset = field(default_factory=lambda: Preset("", "", ""), repr=False)
    seen: Seen = Seen()
    commits: dict[str, str] = field(default_factory=dict)

    @property
    def input_format(self) -> InputFormat:
        """How a tile is resized and normalised for this encoder."""
        return InputFormat(self.size, self.interpolation, self.mean, self.std)

    def identity(self) -> dict[str, Any]:
        """All of the encoder that decides its features, as a store records it."""
        return {
            "architecture": self.architecture,
            "weights_hash": self.weights_hash,
            "input_size": self.size,
            "interpolation": self.interpolation,
            "mean": list(self.mean),
            "std": list(self.std),
        }


def as_encoder(given: object, refusal: str) -> Encoder:
    """A bare network gets the default preprocessing. `refusal` starts the error for anything that is no network."""
    encoder = given if isinstance(given, Encoder) else Encoder(given)  # type: ignore[arg-type]
    if not isinstance(encoder.module, nn.Module):
        raise SlidewiseError(f"{refusal} a {type(encoder.module).__name__}.")
    module = getattr(encoder.module, "_orig_mod", encoder.module)  # as it was before `torch.compile`
    if encoder is not given:
        _refuse_other_colours(module)
    return replace(encoder, module=module.module if isinstance(module, nn.DataParallel) else module)


def _refuse_other_colours(network: nn.Module) -> None:
    """What a library notes on its model may be of other weights than it now holds, so it can only raise a doubt."""
    advice = "Say how its tiles are normalised, as Encoder(network, mean=..., std=...)."
    for layer in network.modules():
        listed = getattr(layer, "pretrained_cfg", None) or getattr(layer, "preprocess_cfg", None)  # timm, open_clip
        if isinstance(listed, dict):
            mean = tuple(listed.get("mean") or IMAGENET_MEAN)
            std = tuple(listed.get("std") or IMAGENET_STD)
            if (mean, std) != (IMAGENET_MEAN, IMAGENET_STD):
                raise SlidewiseError(
                    f"The {type(layer).__name__} lists mean {mean} and std {std}, and a bare network would get "
                    f"ImageNet's. {advice}"
                )
        if hasattr(getattr(layer, "config", None), "model_type"):
            raise SlidewiseError(
                f"A {type(layer).__name__} from transformers does not hold its preprocessing. Give its repository as "
                f"hf:OWNER/REPO, or else keep the network. {advice}"
            )
