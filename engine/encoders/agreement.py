"""How close a lower precision's features are to float32's, on a sample of tiles."""

from dataclasses import dataclass
from typing import NamedTuple, Self

LOSSY_VERSION = 1  # stores record it: raise it with any change to the calibration, or to which layers are lossy
DOUBTFUL_COSINE = 0.98  # for a lossy precision
MIN_MIXED_COSINE = 0.999975  # a quarter of the error that the bound allows, since a sample misses the worst tile


class Sampling(NamedTuple):
    """How many of a slide's tiles are encoded in float32 as well."""

    share: float
    fewest: int
    most: int


MEASURING = Sampling(0.02, 8, 64)  # of a lossy precision
CHECKING = Sampling(0.01, 1, 16)  # of int16, whose error is small unless the whole slide upsets the network


@dataclass(frozen=True)
class Agreement:
    """The lowest and the mean cosine to float32's features, over so many tiles."""

    tiles: int
    worst: float
    mean: float

    @classmethod
    def of(cls, cosines: list[float]) -> Self:
        """The summary of one cosine for each tile."""
        return cls(len(cosines), min(cosines), sum(cosines) / len(cosines))

    def __add__(self, other: "Agreement") -> "Agreement":
        tiles = self.tiles + other.tiles
        mean = (self.mean * self.tiles + other.mean * other.tiles) / tiles
        return Agreement(tiles, min(self.worst, other.worst), mean)

    def __str__(self) -> str:
        return f"cosine to float32 {self.worst:.5f} at worst and {self.mean:.5f} on average, on {self.tiles:,} tiles"


def sampled_tiles(total: int, sampling: Sampling = MEASURING) -> frozenset[int]:
    """Which of a slide's `total` tiles are encoded in float32 as well. They are evenly spread."""
    count = min(total, max(sampling.fewest, round(sampling.share * total)), sampling.most)
    return frozenset((2 * step + 1) * total // (2 * count) for step in range(count))
