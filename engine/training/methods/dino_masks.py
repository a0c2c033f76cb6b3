"""The blocks of patch tokens that iBOT hides from the student (Zhou et al. 2022), with shapes that never change.

One of each tile's two global views is masked. Tiles are paired, and where one has many hidden tokens its partner has
few, so every step hides the same number. The masks are drawn on the host, from the seed, the step and the tile's place
in the whole batch: nothing waits for a GPU, and the number of processes makes no difference.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.devices import to_device
from slidewise.engine.training.data.draws import Purpose, uniform

HIDDEN_SHARES = (0.1, 0.5)  # of a masked view's tokens: the least and the most
SMALLEST_BLOCK = 4  # tokens
ASPECT = 1 / 0.3  # of a block, at most
BLOCKS = 16  # drawn for each view; the first few are usually enough


@dataclass(frozen=True)
class TokenMasks:
    """For b tiles' first global views followed by their second ones, with N patch tokens each."""

    hidden: Tensor  # (2b, N) bool
    indices: Tensor  # (M,): the hidden tokens, among all 2b × N
    weights: Tensor  # (M,): each one's share of the loss; 0 for those that only fill an odd batch up to M


def draw_masks(grid: tuple[int, int], seed: int, step: int, slots: range, device: torch.device) -> TokenMasks:
    """The masks of one step.

    Args:
        grid: The rows and columns of a view's patch tokens.
        seed: The run's seed.
        step: The step of the run.
        slots: This process's rows of the whole batch.
        device: Where the masks are wanted.
    """
    tokens = math.prod(grid)
    least, most = (max(1, round(share * tokens)) for share in HIDDEN_SHARES)
    places = np.array(slots)
    of_pairs = uniform(seed, Purpose.MASKS, (step, 0), range(places[-1] // 2 + 1), 1)[places // 2, 0]
    extra = (of_pairs * (most - least + 1)).astype(int)
    counts = np.where(places % 2, most - extra, least + extra)

    numbers = uniform(seed, Purpose.MASKS, (step, 1), slots, 1 + 4 * BLOCKS)
    in_first_view = numbers[:, :1] < 0.5
    blocks = _blocks(grid, counts, numbers[:, 1:].reshape(-1, 4, BLOCKS))
    hidden = np.concatenate([blocks & in_first_view, blocks & ~in_first_view])

    indices = np.flatnonzero(hidden)
    weights = 1 / (len(hidden) * hidden.sum(1)[indices // tokens])
    padding = (0, math.ceil(len(slots) / 2) * (least + most) - len(indices))
    arrays = (hidden, np.pad(indices, padding), np.pad(weights, padding).astype(np.float32))
    return TokenMasks(*(to_device(values, device) for values in arrays))


def _blocks(grid: tuple[int, int], counts: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """(b, N) bool, from (b, 4, BLOCKS) uniform numbers: rectangles are laid down until `counts` tokens are covered."""
    for_area, for_aspect, for_top, for_left = numbers.transpose(1, 0, 2)
    area = SMALLEST_BLOCK + for_area * np.maximum(counts[:, None] - SMALLEST_BLOCK, 0)
    aspect = ASPECT ** (2 * for_aspect - 1)
    rows = _spans(grid[0], np.sqrt(area * aspect), for_top)
    columns = _spans(grid[1], np.sqrt(area / aspect), for_left)
    covered = (rows[:, :, :, None] & columns[:, :, None, :]).reshape(len(counts), BLOCKS, -1)
    first_block = np.where(covered.any(1), covered.argmax(1), BLOCKS)
    turn = first_block.argsort(kind="stable").argsort()
    return turn < counts[:, None]


def _spans(side: int, lengths: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """(b, BLOCKS, side) bool: runs of about these lengths, each at a random place where it fits."""
    lengths = lengths.round().clip(1, side)
    starts = np.floor(numbers * (side - lengths + 1))
    offsets = np.arange(side) - starts[..., None]
    return (offsets >= 0) & (offsets < lengths[..., None])
