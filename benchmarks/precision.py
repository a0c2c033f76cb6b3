"""Speed and error of each `--precision` on a CPU, with published weights: `python -m benchmarks.precision`."""

import argparse
import tempfile
from pathlib import Path
from typing import get_args

import numpy as np

from benchmarks.embedding import MPP
from benchmarks.harness import Bench
from slidewise.engine import Embedder, Runtime, Settings
from slidewise.engine.core.settings import FAITHFUL, Precision
from slidewise.engine.encoders.agreement import Agreement


def compare(encoder: str, slides: list[str], folder: Path) -> None:
    """The error is over every tile, and is shown beside the sample's that the run itself recorded."""
    with Embedder(encoder, Runtime(device="cpu")) as embedder:
        for precision in get_args(Precision):
            report = embedder.embed(slides, tempfile.mkdtemp(dir=folder), Settings(precision=precision))
            rows = np.concatenate([slide.features for slide in report.store], dtype=float)
            rows /= np.linalg.norm(rows, axis=1, keepdims=True)
            print(
                f"{encoder}, {precision}: {report.tiles_per_s:.1f} tiles/s after {report.start_up_s:.1f} s", flush=True
            )
            if precision == FAITHFUL:
                exact = rows
            else:
                print(f"  all: {Agreement.of((rows * exact).sum(1).tolist())}")
                print(f"  recorded: {next(iter(report.agreement.values()))}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("tissue", type=Path, help="a real slide, whose middle fills the 20x slide that is embedded")
    parser.add_argument("--encoder", nargs="+", default=["resnet50", "swin-t"])
    parser.add_argument("--tiles", type=int, default=576)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        slides = Bench(Path(folder), "cpu", options.tissue).slides(options.tiles, MPP["20x"])
        for encoder in options.encoder:
            compare(encoder, slides, Path(folder))


if __name__ == "__main__":
    main()
