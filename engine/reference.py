"""What a right embedding is, computed the slow, plain way: OpenSlide, one Pillow resize, the network in float32."""

from pathlib import Path

import numpy as np
import torch
from openslide import OpenSlide
from PIL import Image

from slidewise.engine.encoders.load import Encoder
from slidewise.engine.store.features import SlideFeatures, tile_level0

MIN_COSINE = {"cpu": 0.9999, "cuda": 0.999}


def encode_plainly(image: Image.Image, encoder: Encoder) -> torch.Tensor:
    """(D,): the embedding of one tile."""
    resized = image.resize((encoder.size, encoder.size), Image.Resampling[encoder.interpolation.upper()])
    pixels = (torch.from_numpy(np.array(resized)) / 255 - torch.tensor(encoder.mean)) / torch.tensor(encoder.std)
    return encoder.module(pixels.permute(2, 0, 1)[None])[0]


def worst_cosine(slide: Path, stored: SlideFeatures, encoder: Encoder, samples: int = 12) -> float:
    """The lowest cosine between stored features and the plain ones.

    The plain ones are exact only where the level that was read has a whole factor, as OpenSlide interpolates on others.

    Args:
        slide: A file that OpenSlide can open.
        stored: Its features.
        encoder: The encoder that made them.
        samples: How many evenly spaced rows to compare.
    """
    attrs = stored.attrs
    features = stored.features
    coords = np.asarray(stored.coords)
    cosines = []
    with OpenSlide(slide) as reader:
        factor = reader.level_downsamples[attrs["level"]]
        width, height = tile_level0(attrs)
        size = (round(width / factor), round(height / factor))
        for row in np.unique(np.linspace(0, len(coords) - 1, samples).astype(int)):
            region = reader.read_region(coords[row].tolist(), int(attrs["level"]), size)
            image = Image.alpha_composite(Image.new("RGBA", size, "white"), region).convert("RGB")
            plain = encode_plainly(image, encoder)
            cosines.append(torch.cosine_similarity(plain, torch.tensor(features[row]).float(), 0))
    return float(torch.stack(cosines).min())
