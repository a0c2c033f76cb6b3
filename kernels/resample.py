"""Resize once, antialiased as Pillow does it, and normalise: the plain torch version."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import interpolate


@dataclass(frozen=True)
class InputFormat:
    """What an encoder takes: square, resized with its own filter, and normalised."""

    size: int
    interpolation: str
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    @cached_property
    def affine(self) -> Tensor:
        """(2, 3): the scale and shift that take each uint8 channel to its normalised value."""
        mean, std = torch.tensor(self.mean), torch.tensor(self.std)
        return torch.stack([1 / (255 * std), -mean / std])


def resample(tiles: Sequence[Tensor], to: InputFormat) -> Tensor:
    """N tiles (H, W, 3) uint8, of any sizes -> (N, 3, S, S) float32, channels last."""
    out = torch.empty(len(tiles), to.size, to.size, 3)
    scale, shift = to.affine.repeat(1, to.size)  # whole rows, because torch does not vectorise a length of three
    for tile, pixels in zip(tiles, out, strict=True):
        if tile.shape != pixels.shape:
            image = tile[None].permute(0, 3, 1, 2)
            tile = interpolate(image, (to.size, to.size), mode=to.interpolation, antialias=True)[0].permute(1, 2, 0)
        rows = pixels.copy_(tile).flatten(1)
        torch.addcmul(shift, rows, scale, out=rows)
    return out.permute(0, 3, 1, 2)


def filter_matrix(length: int, to: InputFormat) -> Tensor:
    """(S, length): the weight of each source pixel in each output pixel, along one axis."""
    impulses = torch.eye(length)[None, None]
    return interpolate(impulses, (length, to.size), mode=to.interpolation, antialias=True)[0, 0].T
