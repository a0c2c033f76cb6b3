"""A fixed random sample of a corpus's tiles, unaugmented and held in memory."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.settings import reading_threads
from slidewise.engine.encoders.encoder import Encoder
from slidewise.engine.training.data.corpus import Corpus
from slidewise.engine.training.data.draws import NUMBERS, Purpose, draw, generator
from slidewise.engine.training.data.reader import TileReader
from slidewise.engine.training.data.recipes import plain
from slidewise.kernels.augment.plain import augment
from slidewise.kernels.filters import InputFormat

BATCH = 32
TASK_TILES = 16
GREY_LEVELS = np.array([[1, 1, 1], [0, 0, 0]], np.float32)  # the normalisation that changes nothing


@dataclass(frozen=True, eq=False)
class PlainSample:
    """The same tiles for every seed, so that runs of one length on one corpus can be compared."""

    ids: np.ndarray  # (n,): their numbers in the corpus
    pixels: list[Tensor]  # (3, size, size) uint8 for each, on the host
    affine: Tensor  # (2, 3, 1, 1): the scale and shift that normalise them
    device: torch.device

    @classmethod
    def read(cls, corpus: Corpus, count: int, encoder: Encoder, device: torch.device) -> Self:
        """Up to `count` tiles, as `encoder` takes them. Those that cannot be read are left out."""
        ids = generator(0, Purpose.SAMPLE).choice(len(corpus), min(count, len(corpus)), replace=False)
        tasks = np.array_split(np.sort(ids), math.ceil(len(ids) / TASK_TILES))  # so a slide is opened once
        found: dict[int, Tensor] = {}
        reader = TileReader(corpus, "cpu", torch.device("cpu"))
        with ThreadPoolExecutor(reading_threads()) as pool, closing(reader):
            for resized in pool.map(partial(_read_resized, reader, encoder.size), tasks):
                found |= resized
        affine = InputFormat(encoder.size, "bilinear", encoder.mean, encoder.std).affine
        return cls(np.array(list(found), int), list(found.values()), torch.from_numpy(affine)[..., None, None], device)

    def __len__(self) -> int:
        return len(self.ids)

    def batches(self) -> Iterator[Tensor]:
        """(b, 3, size, size) float32, normalised and channels-last, on the device."""
        scale, shift = self.affine.to(self.device)
        for start in range(0, len(self), BATCH):
            images = torch.stack(self.pixels[start : start + BATCH])
            yield (images.to(self.device) * scale + shift).contiguous(memory_format=torch.channels_last)


def _read_resized(reader: TileReader, size: int, ids: np.ndarray) -> dict[int, Tensor]:
    """By id, (3, size, size) uint8."""
    read = zip(ids.tolist(), reader.read_runs([(tile, 1) for tile in ids.tolist()]), strict=True)
    tiles = {tile: pixels for tile, pixels in read if isinstance(pixels, np.ndarray)}
    if not tiles:
        return {}
    shapes = np.array([pixels.shape[:2] for pixels in tiles.values()])
    table = draw(plain(size), shapes, np.zeros((len(tiles), NUMBERS)))
    images = augment(list(tiles.values()), table, size, GREY_LEVELS)
    return dict(zip(tiles, images.round().clamp(0, 255).to(torch.uint8), strict=True))
