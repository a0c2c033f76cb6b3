"""Where a slide's tiles lie, in about a bit each. Tiles are grouped in square blocks, which are read as one."""

import io
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slidewise.engine.core.atomic import write_atomically
from slidewise.engine.core.settings import Settings
from slidewise.engine.inputs.source import Source
from slidewise.engine.store.tiles import cut_slide
from slidewise.engine.tissue.grid import Grid, grid_step

FORMAT_VERSION = 1
BLOCK_PX = 1280
MAX_BLOCK_SIDE = 5  # a block's tiles fit the bits of one uint32
AROUND = np.array([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1) if x or y])


@dataclass(frozen=True)
class Lattice:
    """The positions where `lay_grid` may put a tile. A cell is the column and row of one."""

    level: int
    downsample: tuple[float, float]
    tile: tuple[int, int]  # width and height, in pixels of `level`, as is `step`
    step: tuple[int, int]
    side: int  # of a block, in tiles

    def grid(self, cells: np.ndarray) -> Grid:
        return Grid(self.level, self.downsample, *self.tile, cells * self.step)

    def as_stored(self) -> dict[str, Any]:
        """The keys and their order are fixed: cache files hold them, and a run's identity hashes them."""
        return {
            "level": self.level,
            "downsample": self.downsample,
            "tile": self.tile,
            "step": self.step,
            "side": self.side,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Lattice":
        """The reverse of `as_stored`, after JSON has turned the pairs into lists."""
        return cls(
            level=stored["level"],
            downsample=tuple(stored["downsample"]),
            tile=tuple(stored["tile"]),
            step=tuple(stored["step"]),
            side=stored["side"],
        )


@dataclass(frozen=True, eq=False)
class TileMap:
    """Which cells of a slide's lattice hold a tile."""

    lattice: Lattice
    bits: np.ndarray  # (rows, columns) of blocks, uint32: one bit for each tile, row by row

    @classmethod
    def of(cls, lattice: Lattice, cells: np.ndarray) -> "TileMap":
        blocks, within = np.divmod(cells, lattice.side)
        bits = np.zeros(blocks.max(0, initial=0)[::-1] + 1, np.uint32)
        np.bitwise_or.at(bits, (blocks[:, 1], blocks[:, 0]), (2 ** (within @ (1, lattice.side))).astype(np.uint32))
        return cls(lattice, bits)

    @classmethod
    def of_grid(cls, grid: Grid, settings: Settings) -> "TileMap":
        """The tiles of a grid that was laid with these settings."""
        step = (grid_step(grid.tile_width, settings), grid_step(grid.tile_height, settings))
        side = min(max(BLOCK_PX // settings.tile, 1), MAX_BLOCK_SIDE)
        lattice = Lattice(grid.level, grid.downsample, (grid.tile_width, grid.tile_height), step, side)
        return cls.of(lattice, grid.corners // step)

    def blocks(self) -> tuple[np.ndarray, np.ndarray]:
        """The numbers of the blocks that hold tiles, and how many each holds."""
        numbers = np.flatnonzero(self.bits)
        return numbers.astype(np.int32), np.bitwise_count(self.bits.ravel()[numbers])

    def cells(self, blocks: np.ndarray) -> np.ndarray:
        """(n, 2): the tiles of these blocks, block by block."""
        side = self.lattice.side
        which, bit = (self.bits.ravel()[blocks, None] >> np.arange(side * side) & 1).nonzero()
        row, column = np.divmod(blocks[which], self.bits.shape[1])
        return np.stack([column * side + bit % side, row * side + bit // side], axis=1)

    def around(self, cell: np.ndarray) -> np.ndarray:
        """(0 to 8, 2): the tiles that touch this one."""
        cells = cell + AROUND
        side = self.lattice.side
        cells = cells[((cells >= 0) & (cells // side < self.bits.shape[::-1])).all(1)]
        blocks, within = np.divmod(cells, side)
        return cells[self.bits[blocks[:, 1], blocks[:, 0]] >> (within @ (1, side)) & 1 == 1]

    def sample(self, count: int, rng: np.random.Generator) -> "TileMap":
        cells = self.cells(self.blocks()[0])
        return self if len(cells) <= count else TileMap.of(self.lattice, rng.choice(cells, count, replace=False))


def find_tile_map(
    source: Source, settings: Settings, slide_mpp: float | None, on_progress: Callable[[int, int], None]
) -> TileMap:
    """The very tiles that `embed` would take."""
    return TileMap.of_grid(cut_slide(source, settings, slide_mpp, on_progress).grid, settings)


def save_tile_map(path: Path, tile_map: TileMap) -> None:
    """Remember where a slide's tiles are, so that a resumed run need not find its tissue again."""
    content = io.BytesIO()
    facts = json.dumps({"format_version": FORMAT_VERSION, "lattice": tile_map.lattice.as_stored()})
    np.savez_compressed(content, facts=facts, bits=tile_map.bits)
    write_atomically(path, content.getvalue())


def load_tile_map(path: Path) -> TileMap | None:
    """None where the file is missing or unfinished: the tissue is then found again."""
    try:
        with path.open("rb") as file, np.load(file) as stored:
            lattice = Lattice.from_stored(json.loads(str(stored["facts"]))["lattice"])
            return TileMap(lattice, stored["bits"])
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return None
