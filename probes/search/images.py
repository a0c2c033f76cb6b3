"""Embed a query image exactly as the store's tiles were embedded."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from slidewise.engine.errors import BrokenChunkError, SlidewiseError
from slidewise.engine.slides.base import on_white
from slidewise.engine.slides.images import read_patch
from slidewise.engine.store.store import settings_difference

if TYPE_CHECKING:
    from slidewise.engine.encoders.load import Encoder

FOLDER = re.compile(r"(?P<name>.+?)(?:(?P<random>-random)?(?P<hash>-[0-9a-f]{8}))?")


def query_pixels(image: str | Path | np.ndarray, icc: bool) -> np.ndarray:
    """(H, W, 3) uint8."""
    if isinstance(image, str | Path):
        try:
            return read_patch(Path(image), icc)
        except BrokenChunkError as error:
            raise SlidewiseError(f"Cannot use {image} as a query: {error}.") from error
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((3,), (4,)) or not pixels.size:
        raise SlidewiseError(f"An image is (height, width, 3 or 4) uint8, not {pixels.shape} {pixels.dtype}.")
    return on_white(pixels)


def stored_encoder(folder: str, settings: dict[str, Any], weights: str | Path | None) -> "Encoder":
    """The folder's name gives the network, and the weights too if they are its default ones or random."""
    from slidewise.engine.encoders.load import load_encoder
    from slidewise.engine.pipeline.job import encoder_identity

    parts = FOLDER.fullmatch(folder)
    assert parts
    name = re.sub("^timm-", "timm:", parts["name"])
    weights = weights or ("random" if parts["random"] else None)
    if parts["hash"] and not weights:
        raise SlidewiseError(
            f"{folder} was embedded with other weights than {name}'s own, and an image needs the same: "
            "give them with --weights FILE or --weights hf:OWNER/REPO."
        )
    encoder = load_encoder(f"{name}@{weights}" if weights else name)
    identity = encoder_identity(encoder)
    if difference := settings_difference({key: settings.get(key) for key in identity}, identity):
        raise SlidewiseError(f"{encoder.spec} is not the encoder that made {folder}, whose {difference}.")
    return encoder


def embed_pixels(pixels: np.ndarray, encoder: "Encoder") -> np.ndarray:
    from slidewise.engine.reference import encode_plainly

    return encode_plainly(Image.fromarray(pixels), encoder).numpy()
