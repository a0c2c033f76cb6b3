"""From the file to the encoder's input, both ways, with the encoder left out. Each step opens the slide anew."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.plain_loop import Tiles
from slidewise.engine import Settings
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.pipeline.batches import slide_batches
from slidewise.engine.pipeline.cpu import CpuRunner
from slidewise.engine.pipeline.decoders import CpuDecoder
from slidewise.engine.pipeline.runner import Stopwatch, Work
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.tissue.overview import read_overview
from slidewise.engine.tissue.scale import choose_level, resolve_scale
from slidewise.engine.tissue.tiling import tile_slide

ENCODER = "resnet18@random"  # for its input format alone: 224 px, bicubic


class FirstPixel(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, :, 0, 0].clone()


def read_plainly(path: Path, store: Path) -> Callable[[], int]:
    encoder = load_encoder(ENCODER)

    def step() -> int:
        tiles = Tiles(path, store, encoder)
        return sum(len(tiles[row][None]) for row in range(len(tiles)))

    return step


def read_stored(path: Path, _: Path) -> Callable[[], int]:
    encoder = replace(load_encoder(ENCODER), module=FirstPixel())
    runner = CpuRunner([encoder], threads=1)
    with open_slide(path) as slide:
        scale = resolve_scale(slide.scale, None, None)
        number = choose_level(slide, scale, Settings().mpp)
        grid = tile_slide(slide, scale, read_overview(slide, scale, number), Settings(), level=number).grid

    def step() -> int:
        with open_slide(path) as slide:
            level = slide.levels[grid.level]
            work = Work(slide_batches(level, grid, runner.batch), CpuDecoder(level.read), [encoder.name], Stopwatch())
            return sum(len(encoded.features[encoder.name]) for encoded in runner.encode(work))

    return step
