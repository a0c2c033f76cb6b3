"""What finding tissue and scoring tiles add to a ResNet-50 run: `python -m benchmarks.tissue`.

Times are CPU time on one thread. The slides are synthetic 40x JPEG pyramids, held in memory, with a ring of ink around
the tissue. A run is counted as the encoder alone, so the shares are upper bounds.
"""

import io
import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import simplejpeg
import torch
from PIL import Image

from slidewise.engine.core.settings import Settings
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.pipeline.cpu import CpuRunner
from slidewise.engine.sample.kidney import draw_kidney
from slidewise.engine.slides.base import Level, Slide, StatedScale
from slidewise.engine.tissue.overview import read_overview
from slidewise.engine.tissue.quality import score_tiles
from slidewise.engine.tissue.scale import Scale
from slidewise.engine.tissue.tiling import tile_slide
from slidewise.engine.workers.process import ENVIRONMENT
from slidewise.kernels.resample import resample

MPP = 0.25
CHUNK = 256
GLASS = 240
INK = np.array([0.15, 0.3, 0.75])  # the share of each channel that it lets through
# The slide's side in pixels, and the tissue's diameter as a share of it.
SLIDES = [(20_000, 0.6), (50_000, 0.6), (100_000, 0.6), (200_000, 0.6), (100_000, 0.2), (100_000, 0.1)]


@dataclass(eq=False)
class DrawnLevel(Level):
    """Each chunk is drawn and compressed when it is first read; after that, reading it costs what a file's would."""

    texture: np.ndarray
    diameter: float
    streams: dict[int, bytes] = field(default_factory=dict)

    def decode(self, index: int) -> np.ndarray:
        if index not in self.streams:
            self.streams[index] = self._draw(index)
        return simplejpeg.decode_jpeg(self.streams[index])

    def _draw(self, index: int) -> bytes:
        left, top = self.origin(index)
        y, x = np.ogrid[top : top + CHUNK, left : left + CHUNK]
        radius = np.hypot(x / self.width - 0.5, y / self.height - 0.5)
        pixels = self.texture[y % len(self.texture), x % len(self.texture)]
        pixels[radius > self.diameter / 2] = GLASS
        ring = np.abs(radius - self.diameter / 2 - 0.03) < 0.04 * min(1, 20_000 / self.width / self.downsample[0])
        pixels[ring] = pixels[ring] * INK
        stream = io.BytesIO()
        Image.fromarray(pixels).save(stream, "JPEG", quality=75)
        return stream.getvalue()


def drawn_slide(tissue: Image.Image, side: int, diameter: float) -> Slide:
    """`tissue` is at 1 µm/px."""
    levels: list[Level] = []
    for factor in (1, 4, 16, 32):
        texture = np.asarray(tissue.resize((tissue.width * 4 // factor,) * 2))
        levels.append(DrawnLevel(side // factor, side // factor, CHUNK, CHUNK, (factor, factor), texture, diameter))
    return Slide(Path("drawn"), "drawn", levels, StatedScale((MPP, MPP), "drawn"))


def cpu_seconds(step: Callable[[], object], repeats: int) -> float:
    """The least of several runs, after one to warm up."""
    step()
    seconds = []
    for _ in range(repeats):
        began = time.process_time()
        step()
        seconds.append(time.process_time() - began)
    return min(seconds)


def report(slide: Slide, diameter: float, encoding: float, scoring: float) -> None:
    """Print one slide's row. `encoding` and `scoring` are seconds a tile."""
    scale = Scale((MPP, MPP), "file")

    def find() -> int:
        return len(tile_slide(slide, scale, read_overview(slide, scale, 0), Settings()).grid)

    finding = cpu_seconds(find, 2)
    tracemalloc.start()
    tiles = find()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    added = (finding + tiles * scoring) / (tiles * encoding)
    tissue_mm = slide.width * MPP / 1000 * diameter
    print(f"{slide.width:>10,}{tissue_mm:>12.1f}{tiles:>9,}{finding:>12.2f}{peak / 2**20:>11.0f}{added:>8.1%}")


def main() -> None:
    if not ENVIRONMENT.items() <= os.environ.items():  # a worker process's settings, which are read at start-up
        sys.exit(subprocess.call([sys.executable, "-m", "benchmarks.tissue"], env=os.environ | ENVIRONMENT))
    tissue = Image.fromarray(draw_kidney(1024, 1024, 1.0, seed=0).pixels[384:640, 384:640])
    encoder = load_encoder("resnet50@random")
    runner = CpuRunner([encoder], threads=1)
    input_format = runner.formats[encoder.name]
    inputs = resample([np.asarray(tissue)] * runner.batch, runner.batch, [input_format])[input_format]
    with torch.inference_mode():
        encoding = cpu_seconds(lambda: runner.networks[encoder.name](inputs), 5) / runner.batch
        scoring = cpu_seconds(lambda: score_tiles(inputs, input_format), 50) / runner.batch
    print(f"A tile takes {1000 * encoding:.1f} ms to encode and {1000 * scoring:.2f} ms to score.\n")
    print(f"{'Side, px':>10}{'Tissue, mm':>12}{'Tiles':>9}{'Finding, s':>12}{'Peak, MiB':>11}{'Added':>8}")
    for side, diameter in SLIDES:
        report(drawn_slide(tissue, side, diameter), diameter, encoding, scoring)


if __name__ == "__main__":
    main()
