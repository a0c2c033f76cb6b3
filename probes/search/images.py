"""Embed a query image exactly as the store's tiles were embedded."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from slidewise.engine.core.errors import BrokenChunkError, SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.settings import FAITHFUL
from slidewise.engine.encoders.agreement import LOSSY_VERSION
from slidewise.engine.encoders.spec import stored_spec
from slidewise.engine.slides.base import on_white
from slidewise.engine.slides.images import read_patch
from slidewise.engine.store.store import settings_difference

if TYPE_CHECKING:
    from slidewise.engine.encoders.load import Encoder


def query_pixels(image: str | Path | np.ndarray, icc: bool) -> np.ndarray:
    """A query as (H, W, 3) uint8. With `icc`, a file is converted to sRGB through its own colour profile."""
    if isinstance(image, str | Path):
        try:
            return read_patch(user_path(image), icc)
        except BrokenChunkError as error:
            raise SlidewiseError(f"Cannot use {image} as a query: {error}.") from error
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((3,), (4,)) or not pixels.size:
        raise SlidewiseError(f"An image is (height, width, 3 or 4) uint8, not {pixels.shape} {pixels.dtype}.")
    return on_white(pixels)


def stored_encoder(
    folder: str, settings: dict[str, Any], specs: Iterable[str | None], weights: str | Path | None
) -> "Encoder":
    """Load the encoder that made a store's folder, in that folder's precision, and refuse any other.

    Args:
        folder: The encoder's folder in the store.
        settings: The settings that its feature files record.
        specs: What they record of `--encoder`, which says where the weights were.
        weights: Where the weights are now, if the user has said.
    """
    from slidewise.engine.encoders.cpu.lossy import approximate
    from slidewise.engine.encoders.load import load_encoder
    from slidewise.kernels.onednn import has_bfloat16

    encoder = load_encoder(stored_spec(folder, settings["weights_hash"], specs, weights))
    precision = settings.get("precision", FAITHFUL)
    identity = encoder.identity()
    if precision != FAITHFUL:
        identity["lossy_version"] = LOSSY_VERSION
    difference = settings_difference({key: settings.get(key) for key in identity}, identity)
    if difference:
        raise SlidewiseError(f"{encoder.spec} is not the encoder that made {folder}, whose {difference}.")
    if precision == FAITHFUL or (precision == "bfloat16" and not has_bfloat16()):
        return encoder
    return replace(encoder, module=approximate(encoder, precision, batch=1).module)


def embed_pixels(pixels: np.ndarray, encoder: "Encoder") -> np.ndarray:
    """The (D,) features of `pixels`. They are resized as `embed` resizes, since int8 would magnify any difference."""
    from slidewise.kernels.resample import resample

    input_format = encoder.input_format
    inputs = resample([pixels], 1, [input_format])[input_format]
    return encoder.module(inputs)[0].numpy()
