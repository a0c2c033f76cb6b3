"""The order of one epoch, in which tiles of a block are decoded together and yet land in different batches.

The blocks of all slides are shuffled, laid end to end, and cut into one lane for each slot (row) of the global batch.
A step takes the next tile of every lane. So a batch has its tiles from as many random blocks as it has slots, and
a rank reads only its own lanes. In a small batch, each lane is cut further into strands that take turns.
"""

from dataclasses import dataclass

import numpy as np

from slidewise.engine.training.data.draws import Purpose, generator

MIN_STRANDS = 256  # in all, which is how many blocks are in use at a time
MIN_STRAND_BLOCKS = 8  # a block that is cut between two strands is decoded twice in part
STRIDES = np.array([37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83, 89, 97])  # primes above any block's size


@dataclass(frozen=True)
class StepTiles:
    """The tile that each of some slots gets at one step, and its run: the tiles of one block that are read with it."""

    ids: np.ndarray
    first: np.ndarray  # the run's lowest id
    count: np.ndarray  # the number of tiles in the run
    last: np.ndarray  # bool: the run ends with this step


class EpochOrder:
    """Which tile each slot of the batch gets at each step of one epoch."""

    def __init__(self, block_starts: np.ndarray, block_sizes: np.ndarray, batch: int, seed: int, epoch: int) -> None:
        rng = generator(seed, Purpose.ORDER, epoch)
        self.starts = block_starts
        self.sizes = block_sizes
        self.blocks = rng.permutation(len(block_sizes))
        self.salts = rng.integers(2**16, size=len(block_sizes), dtype=np.uint16)
        self.ends = np.cumsum(block_sizes[self.blocks], dtype=np.int64)
        self.steps = int(self.ends[-1]) // batch
        room = self.steps // (MIN_STRAND_BLOCKS * int(block_sizes.max()))
        self.strands = max(1, min(-(-MIN_STRANDS // batch), room))

    def tiles_at(self, step: int, slots: range) -> StepTiles:
        """The tiles that these slots (rows of the global batch) get at this step of the epoch."""
        turn, strand = divmod(step, self.strands)
        length, longer = divmod(self.steps, self.strands)
        begin = np.array(slots) * self.steps + strand * length + min(strand, longer)
        position = begin + turn
        nth = self.ends.searchsorted(position, "right")
        block = self.blocks[nth]
        salt = self.salts[nth]
        block_begin = self.ends[nth] - self.sizes[block]
        low = np.maximum(block_begin, begin)
        high = np.minimum(self.ends[nth], begin + length + (strand < longer))
        first = self.starts[block] + low - block_begin
        count = high - low
        shuffled = ((position - low) * STRIDES[salt % len(STRIDES)] + salt // len(STRIDES)) % count
        return StepTiles(first + shuffled, first, count, position == high - 1)
