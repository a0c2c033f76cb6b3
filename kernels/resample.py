"""Resize once, antialiased as Pillow does it, and normalise: the plain torch version."""

from collections.abc import Iterable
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

    @cached_property
    def line_affine(self) -> tuple[Tensor, ...]:
        """The same for a whole line of pixels, because torch does not vectorise a length of three."""
        return self.affine.repeat(1, self.size).unbind()


def resample(tiles: Iterable[Tensor], count: int, formats: Iterable[InputFormat]) -> dict[InputFormat, Tensor]:
    """`count` tiles (H, W, 3) uint8, of any sizes -> for each format, (count, 3, S, S) float32, channels last.

    One tile at a time, so that one that was just put together is resized while it is still in the cache.
    """
    outputs = {to: torch.empty(count, to.size, to.size * 3) for to in formats}
    for row, tile in enumerate(tiles):
        image = tile[None].permute(0, 3, 1, 2)
        for to, out in outputs.items():
            resized = interpolate(image, (to.size, to.size), mode=to.interpolation, antialias=True)
            lines = out[row].copy_(resized.permute(0, 2, 3, 1).reshape(to.size, -1))
            scale, shift = to.line_affine
            torch.addcmul(shift, lines, scale, out=lines)
    return {to: out.unflatten(2, (-1, 3)).permute(0, 3, 1, 2) for to, out in outputs.items()}


def filter_matrix(length: int, to: InputFormat) -> Tensor:
    """(S, length): the weight of each source pixel in each output pixel, along one axis."""
    impulses = torch.eye(length)[None, None]
    return interpolate(impulses, (length, to.size), mode=to.interpolation, antialias=True)[0, 0].T
