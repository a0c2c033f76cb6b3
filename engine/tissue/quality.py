"""Score each tile's share of tissue and its focus, and tell from the scores that a slide is out of focus.

Tiles are scored from the encoder's input, which both runners hold anyway and which spans the same microns on every
scanner. The same code runs on a CPU and on a GPU. docs/tiles.md gives the calibration.
"""

import math

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from slidewise.engine.core.progress import Notice
from slidewise.engine.slides.base import Slide
from slidewise.engine.slides.regions import RegionReader
from slidewise.engine.tissue.tiling import Tiling
from slidewise.kernels.filters import InputFormat

TISSUE = 0  # the columns of the scores
FOCUS = 1

# Colours are in grey levels of 255.
DEFAULT_GLASS = (236, 236, 236)  # for patches, and for slides that show no glass
TISSUE_DARKNESS = 12  # a pixel this much darker than glass, in any channel, is tissue
TISSUE_SAMPLES = 32  # pixels looked at along each side

FOCUS_SIDE_PX = 112  # focus is measured at this size, whatever size the encoder takes
NOISE_VARIANCE = 0.25  # of the camera and of JPEG, at that size

MIN_TISSUE_SHARE = 0.25  # a tile with less says little about focus
BLURRED_FOCUS = 0.4  # a tile that scores less is blurred
CALIBRATED_TILE_UM = 128  # smaller tiles magnify the softness of the lens itself, so their limit is lower
BLURRED_SHARE = 0.25  # of a slide's tiles

SAMPLED_TILES = 48
SAMPLE_FORMAT = InputFormat(224, "bicubic", (0, 0, 0), (1, 1, 1))  # the size at which the limits were set


def score_tiles(tiles: Tensor, input_format: InputFormat, glass: tuple[int, int, int] | None = None) -> Tensor:
    """(N, 3, S, S) encoder input -> (N, 2) float32 on the same device: share of tissue and focus, each from 0 to 1.

    Args:
        tiles: Normalised tiles in any floating-point type, as `resample` and `gather_resample` give them.
        input_format: The format that the tiles were resampled to.
        glass: The colour of the slide's glass (`Tiling.glass`), if it is known.
    """
    step = max(1, tiles.shape[-1] // TISSUE_SAMPLES)
    samples = tiles[:, :, step // 2 :: step, step // 2 :: step]
    is_tissue = torch.zeros_like(samples[:, 0], dtype=torch.bool)
    for channel, level in enumerate(glass or DEFAULT_GLASS):
        is_tissue |= _grey_levels(samples, input_format, channel) <= level - TISSUE_DARKNESS
    share = is_tissue.float().mean((1, 2))
    green = _grey_levels(tiles, input_format, 1)  # the channel that every common stain absorbs
    return torch.stack([share, _focus(green)], dim=1)


def _grey_levels(tiles: Tensor, input_format: InputFormat, channel: int) -> Tensor:
    """(N, S, S) float32: one channel's uint8 values. Rounding gives them back exactly, from float16 too."""
    levels = tiles[:, channel].float() * (255 * input_format.std[channel])
    return levels.add_(255 * input_format.mean[channel]).round_()


def _focus(grey: Tensor) -> Tensor:
    """(N, S, S) -> (N,): the size of the second differences over that of the first, scaled so that white noise has 1.

    Blur weakens the second more than the first, while a paler stain or more glass weakens both alike.
    """
    size = (FOCUS_SIDE_PX, FOCUS_SIDE_PX)
    grey = functional.interpolate(grey[:, None], size, mode="bilinear", antialias=True)[:, 0]
    slopes = [grey.diff(dim=axis) for axis in (1, 2)]
    first = (slopes[0].square().mean((1, 2)) + slopes[1].square().mean((1, 2))) / 2
    second = (slopes[0].diff(dim=1).square_().mean((1, 2)) + slopes[1].diff(dim=2).square_().mean((1, 2))) / 2
    # Noise adds six times its variance to a second difference, and would make a blurred tile look sharp.
    detail = (second - 6 * NOISE_VARIANCE).clamp(min=0)
    return (detail / (3 * first.clamp(min=NOISE_VARIANCE))).sqrt().clamp(max=1)


def blurred_share(scores: np.ndarray, tile_um: float) -> float:
    """The share of a slide's tissue tiles that are blurred, or 0 if it has none.

    Args:
        scores: (N, 2), from `score_tiles`.
        tile_um: The side of a tile in microns.
    """
    focus = scores[scores[:, TISSUE] >= MIN_TISSUE_SHARE, FOCUS]
    limit = BLURRED_FOCUS * math.sqrt(min(1, tile_um / CALIBRATED_TILE_UM))
    return float(np.mean(focus < limit)) if len(focus) else 0.0


def focus_warning(scores: np.ndarray, tile_um: float) -> Notice | None:
    """The warning for a slide that is out of focus, or None. The arguments are those of `blurred_share`."""
    share = blurred_share(scores, tile_um)
    if share <= BLURRED_SHARE:
        return None
    return Notice("out-of-focus", f"out of focus: {share:.0%} of its tiles are blurred")


def sampled_focus_warning(slide: Slide, tiling: Tiling, tile_um: float) -> Notice | None:
    """As `focus_warning`, for a slide that is not being embedded. It is judged by a random sample of its tiles.

    Args:
        slide: The open slide.
        tiling: Its tiles, from `tile_slide`.
        tile_um: The side of a tile in microns.
    """
    grid = tiling.grid
    if not len(grid):
        return None
    reader = RegionReader(slide.levels[grid.level], skip_damage=True)
    rows = np.sort(np.random.default_rng(0).permutation(len(grid))[:SAMPLED_TILES])
    scores = []
    for x, y in grid.corners[rows].tolist():
        tile = Image.fromarray(reader.read(x, y, grid.tile_width, grid.tile_height))
        tile = tile.resize((SAMPLE_FORMAT.size, SAMPLE_FORMAT.size), Image.Resampling.BICUBIC)
        pixels = torch.from_numpy(np.array(tile)).permute(2, 0, 1) / 255
        scores.append(score_tiles(pixels[None], SAMPLE_FORMAT, tiling.glass))
    return focus_warning(torch.cat(scores).numpy(), tile_um)
