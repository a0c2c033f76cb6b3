"""Time `TileDataset` beside an OpenSlide and Pillow dataset: `python -m benchmarks.tile_datasets`."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from openslide import OpenSlide
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from benchmarks.harness import Bench
from slidewise.engine import TileDataset, open_slide
from slidewise.engine.inputs.source import Source
from slidewise.engine.store.tiles import SlideTiles

SIZE_PX = 224
BATCH = 32
PLAIN_TILES = 512  # the slower dataset is timed on only so many
CASES = {
    "20x, JPEG YCbCr": (0.5, "jpeg-ycbcr"),
    "40x, JPEG YCbCr": (0.25, "jpeg-ycbcr"),
    "20x, JPEG RGB": (0.5, "jpeg-rgb"),
    "40x, JPEG RGB": (0.25, "jpeg-rgb"),
}


class PlainTiles(Dataset):
    """The dataset that most projects write. It gives the same items as `TileDataset`."""

    def __init__(self, tiles: SlideTiles) -> None:
        self.tiles = tiles
        self.slide: OpenSlide | None = None

    def __len__(self) -> int:
        return len(self.tiles.coords)

    def __getitem__(self, row: int) -> dict[str, Any]:
        self.slide = self.slide or OpenSlide(self.tiles.source.path)
        x, y = self.tiles.coords[row].tolist()
        side = round(self.tiles.tile_level0[0])
        region = self.slide.read_region((x, y), 0, (side, side)).convert("RGB")
        pixels = np.array(region.resize((SIZE_PX, SIZE_PX), Image.Resampling.BICUBIC))
        image = torch.from_numpy(pixels).permute(2, 0, 1)
        return {"image": image, "slide": self.tiles.source.id, "row": row, "x": x, "y": y}


def whole_grid(path: Path, mpp: float) -> SlideTiles:
    """Every tile of 128 µm, row by row."""
    side = round(128 / mpp)
    with open_slide(path) as slide:
        corners = [
            (x, y) for y in range(0, slide.height - side + 1, side) for x in range(0, slide.width - side + 1, side)
        ]
    return SlideTiles(Source(path.stem, path), np.array(corners), (side, side), 0, 256, False)


def rate(make: Callable[[], Dataset], rows: list[int], workers: int) -> float:
    """Tiles a second over these rows of a new dataset, so that nothing is cached. Opening the slide counts."""
    began = time.perf_counter()
    tiles = sum(len(batch["image"]) for batch in DataLoader(make(), BATCH, sampler=rows, num_workers=workers))
    return tiles / (time.perf_counter() - began)


def compare(name: str, tiles: SlideTiles, options: argparse.Namespace) -> None:
    contenders = (lambda: TileDataset([tiles], SIZE_PX), lambda: PlainTiles(tiles))
    assert torch.equal(contenders[0]()[1]["image"], contenders[1]()[1]["image"])
    count = len(tiles.coords)
    rows = np.random.default_rng(0).permutation(count).tolist() if options.shuffle else list(range(count))
    passes = list(zip(contenders, (rows, rows[:PLAIN_TILES]), strict=True))
    rounds = [[rate(make, own, options.workers) for make, own in passes] for _ in range(options.repeats)]
    ours, plain = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name:<20}{len(tiles.coords):>8,}{ours:>14,.0f}{plain:>22,.0f}{ours / plain:>8.1f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tile_datasets", description=__doc__)
    parser.add_argument("--tissue", type=Path, help="fill the slides with the middle of this one, not synthetic tissue")
    parser.add_argument("--tiles", type=int, default=1600, help="in each slide")
    parser.add_argument("--workers", type=int, default=0, help="of the DataLoader")
    parser.add_argument(
        "--shuffle", action="store_true", help="in random order; give slides far larger than the caches"
    )
    parser.add_argument("--repeats", type=int, default=3, help="the median is shown")
    parser.add_argument("--only", choices=CASES, help="this kind of slide")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(f"{'Tiles/s':<20}{'tiles':>8}{'TileDataset':>14}{'OpenSlide + Pillow':>22}{'ratio':>9}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), "cpu", options.tissue)
        for name in [options.only] if options.only else CASES:
            mpp, codec = CASES[name]
            [path] = bench.slides(options.tiles, mpp, codec)
            compare(name, whole_grid(Path(path), mpp), options)


if __name__ == "__main__":
    main()
