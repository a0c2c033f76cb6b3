"""A U-Net (Ronneberger et al. 2015) whose contracting path is the encoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from slidewise.probes.dense.pyramid import Pyramid

WIDTHS = (128, 64, 48, 24)  # of the decoder, at strides 16, 8, 4 and 2


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    """A 3 x 3 convolution with batch normalisation and ReLU."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True))


def upsample(maps: Tensor) -> Tensor:
    """Feature maps at twice their height and width."""
    return functional.interpolate(maps, scale_factor=2, mode="bilinear")


class UNet(nn.Module):
    """(B, 3, H, W) -> (B, H, W) logits; the sides are multiples of 32."""

    def __init__(self, encoder: nn.Module, name: str) -> None:
        super().__init__()
        self.pyramid = Pyramid(encoder, name, finest=2)
        self.stem = None if 2 in self.pyramid.strides else convolution(3, WIDTHS[-1], stride=2)  # a Swin starts at 4
        widths = [WIDTHS[-1], *self.pyramid.widths] if self.stem else self.pyramid.widths
        deepest, *skips = reversed(widths)
        self.bottom = nn.Conv2d(deepest, WIDTHS[0], 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(convolution(below + skip, width), convolution(width, width))
            for below, skip, width in zip((WIDTHS[0], *WIDTHS), skips, WIDTHS, strict=False)
        )
        self.head = nn.Conv2d(WIDTHS[-1], 1, 1)

    def forward(self, images: Tensor) -> Tensor:
        levels = [self.stem(images)] if self.stem else []
        levels += self.pyramid(images)
        maps, *skips = reversed(levels)
        maps = self.bottom(maps)
        for block, skip in zip(self.blocks, skips, strict=True):
            maps = block(torch.cat([upsample(maps), skip], 1))
        return upsample(self.head(maps).float())[:, 0]


def bce_and_dice(logits: Tensor, masks: Tensor) -> Tensor:
    """Binary cross-entropy plus Dice loss. Dice is taken over the batch, since a crop may hold no foreground."""
    probabilities = logits.sigmoid()
    dice = (2 * (probabilities * masks).sum() + 1) / (probabilities.sum() + masks.sum() + 1)
    return functional.binary_cross_entropy_with_logits(logits, masks) + 1 - dice
