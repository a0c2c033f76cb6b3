"""Make a network that Slidewise did not build safe to run: check what it gives, and fingerprint what it computes."""

import hashlib
import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import Settings
from slidewise.engine.encoders.configs import with_preprocessing
from slidewise.engine.encoders.encoder import Encoder, as_encoder
from slidewise.engine.encoders.networks import Wrapper
from slidewise.engine.encoders.presets import Preset
from slidewise.engine.encoders.user_code import OBJECT, PackedNetwork, import_function, running

MAX_DRIFT = 1e-3  # of a tile's features between two batches, as a share of their length
DIRECTIONS = 16
STEP = 0.05  # to which the fingerprint rounds: so coarse that another processor's rounding errors do not reach it

_one_call = threading.RLock()


class Vectors(Wrapper):
    """For a network that gives (B, D, 1, 1) or one of transformers' outputs, or that writes over its input."""

    def forward(self, images: Tensor) -> Tensor:
        return _features_in(self.backbone(images.clone())).flatten(1)


class OneCallAtATime(Vectors):
    """For a network that keeps results in hooks or attributes, where the streams would overwrite each other's."""

    def forward(self, images: Tensor) -> Tensor:
        with _one_call:
            return super().forward(images).clone()


def users_encoder(name: str) -> tuple[Encoder, Preset]:
    """Run `py:MODULE:FUNCTION`, or unpack a network that was passed as an object. Returns it, and its description."""
    if isinstance(name, PackedNetwork):
        given = name.unpack()
    elif name.startswith(OBJECT):
        raise SlidewiseError(f"{name} only records a network that was passed in from Python. Pass that network again.")
    else:
        with seeded(), running(name):
            given = import_function(name)()
    encoder = as_encoder(given, f"{name} must return a torch.nn.Module or an Encoder, and returned")
    kind = type(encoder.module).__name__
    label = re.sub(r"[^\w.-]", "-", str(encoder.name or kind.lower()))[:100]
    scale = Settings(mpp=encoder.mpp, tile=encoder.tile)  # type: ignore[arg-type]
    preset = Preset(f"py-{label}", kind, "", mpp=encoder.mpp and scale.mpp, tile=scale.tile, library="python")
    try:
        preset = with_preprocessing(preset, encoder.size, encoder.interpolation, encoder.mean, encoder.std)
    except (OverflowError, TypeError, ValueError) as error:
        raise SlidewiseError(f"The preprocessing that {name} states cannot be used: {error}.") from error
    with running(name):
        return replace(encoder, module=encoder.module.to("cpu", torch.float32)), preset


@contextmanager
def seeded() -> Iterator[None]:
    """Layers that nothing fills get the same weights in every worker and every run."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@torch.no_grad()
def examine(network: nn.Module, size: int, name: str) -> tuple[nn.Module, Tensor]:
    """Refuse a network unless it gives each tile one vector, which depends on that tile alone.

    Args:
        network: In eval mode.
        size: The side of its input.
        name: What to call it in an error.

    Returns:
        The network in a form that the pipeline can run, and its (D,) features of a fixed test image.
    """
    images = _test_images(size)
    with running(f"{name}, given a batch of shape {tuple(images.shape)},"):
        given_images = images.clone()
        output = network(given_images)
        pair = _features_in(output)
        if not isinstance(pair, Tensor) or pair.ndim < 2 or pair.shape[:2].numel() != pair.numel() or len(pair) != 2:
            given = f"shape {tuple(pair.shape)}" if isinstance(pair, Tensor) else f"a {type(pair).__name__}"
            raise SlidewiseError(
                f"{name} does not give one vector per tile: for 2 tiles it gave {given}. Slidewise does not guess how "
                "to pool. Wrap the network in a module whose forward returns (tiles, features)."
            )
        pair = pair.flatten(1).clone()
        before = _attributes(network)
        alone = _features_in(network(images[1:].clone()))
    if pair.dtype != torch.float32 or not pair.isfinite().all():
        raise SlidewiseError(f"{name} must give finite float32 features, and gave NaN, infinity or {pair.dtype}.")
    if alone.shape[:2] != (1, pair.shape[1]):
        raise SlidewiseError(f"{name} gives shape {tuple(alone.shape)} for one tile. Use flatten(1), not squeeze().")
    if (alone.flatten() - pair[1]).norm() > MAX_DRIFT * pair[1].norm():
        raise SlidewiseError(
            f"{name} gave one tile different features in two batches. It must neither draw random numbers in eval "
            "mode, nor let a tile depend on the others in its batch."
        )
    if _keeps_state(network, before):
        return OneCallAtATime(network), pair[0]
    is_plain = isinstance(output, Tensor) and output.ndim == 2 and torch.equal(given_images, images)
    return network if is_plain else Vectors(network), pair[0]


def fingerprint_output(features: Tensor) -> str:
    """A short hash of the test image's features. It changes if the network's code does, though its weights do not."""
    length = float(features.norm()) or 1.0
    generator = torch.Generator().manual_seed(0)
    directions = torch.rand(DIRECTIONS, len(features), generator=generator).round() * 2 - 1
    readings = [*(directions @ features / length).tolist(), math.log(length)]
    rounded = [len(features), *(round(reading / STEP) for reading in readings)]
    return hashlib.sha256(repr(rounded).encode()).hexdigest()[:8]


def _features_in(output: Any) -> Any:
    pooled = getattr(output, "pooler_output", None)
    return output if pooled is None else pooled


def _test_images(size: int) -> Tensor:
    """(2, 3, size, size): coloured blocks with noise on them, the same on every machine."""
    generator = torch.Generator().manual_seed(0)
    blocks = nn.functional.interpolate(torch.rand(2, 3, 7, 7, generator=generator), size)
    return 3 * blocks + torch.rand(2, 3, size, size, generator=generator) - 2


def _attributes(network: nn.Module) -> list[Tensor]:
    """The tensors that its layers hold, directly or in a list or dictionary."""
    held = [value for layer in network.modules() for value in vars(layer).values()]
    for value in list(held):
        if isinstance(value, dict | list | tuple):
            held += value.values() if isinstance(value, dict) else value
    return [value for value in held if isinstance(value, Tensor)]


def _keeps_state(network: nn.Module, before: list[Tensor]) -> bool:
    has_hooks = any(layer._forward_hooks or layer._forward_pre_hooks for layer in network.modules())
    return has_hooks or list(map(id, before)) != list(map(id, _attributes(network)))
