"""How close a lossy precision's features are to float32's, on a sample of tiles."""

from dataclasses import dataclass
from typing import Self

LOSSY_VERSION = 1  # stores record it: raise it with any change to the calibration, or to which layers are lossy
SAMPLED_SHARE = 0.02
FEWEST_SAMPLED = 8
MOST_SAMPLED = 64
DOUBTFUL_COSINE = 0.98


@dataclass(frozen=True)
class Agreement:
    """The lowest and the mean cosine between lossy and float32 features, over so many tiles."""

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


def sampled_tiles(total: int) -> frozenset[int]:
    """Which of a slide's `total` tiles are encoded in float32 as well. They are evenly spread."""
    count = min(total, max(FEWEST_SAMPLED, round(SAMPLED_SHARE * total)), MOST_SAMPLED)
    return frozenset((2 * step + 1) * total // (2 * count) for step in range(count))
