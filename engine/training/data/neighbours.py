"""The tiles that touch a tile on its slide, which SRCL's ablation takes for positives."""

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.pipeline.decoders import Pixels
from slidewise.engine.training.data.augmenters import Augmenter
from slidewise.engine.training.data.draws import NUMBERS, draw
from slidewise.engine.training.data.reader import Damage, TileReader
from slidewise.engine.training.data.recipes import plain


def read_around(reader: TileReader, count: int, tile: int, numbers: np.ndarray) -> list[Pixels | Damage]:
    """Up to `count` of the eight that are tissue, chosen by eight uniform `numbers`."""
    member, (cell,) = reader.corpus.locate(tile)
    assert member.tissue
    cells = member.tissue.around(cell)
    chosen = np.sort(numbers[: len(cells)].argsort()[:count])
    return reader.read_cells(member, cells[chosen])


def views_around(
    augmenter: Augmenter, count: int, size: int, tiles: list[Pixels], beside: list[list[Pixels | Damage]]
) -> tuple[Tensor, Tensor]:
    """Plain views (b, count, 3, size, size), and (b, count) bool: False where the tile itself fills a gap."""
    sound = [[tile for tile in near if not isinstance(tile, Damage)] for near in beside]
    filled = [tile for own, near in zip(tiles, sound, strict=True) for tile in (near + [own] * count)[:count]]
    table = draw(plain(size), np.array([tile.shape[:2] for tile in filled]), np.zeros((len(filled), NUMBERS)))
    images = augmenter.make(augmenter.load(filled), table, plain(size)).unflatten(0, (-1, count))
    present = np.arange(count) < np.array([len(near) for near in sound])[:, None]
    return images, torch.from_numpy(present).to(images.device)
