"""Speed and error of each `--precision` on a CPU, over every tile of real slides or patches, with published weights.

python -m benchmarks.precision slides/ colon/train kidney --encoder resnet50 swin-t --min-tissue 0
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import get_args

import numpy as np

from slidewise.engine import Embedder, Runtime, Settings
from slidewise.engine.core.settings import Precision
from slidewise.engine.encoders.agreement import Agreement


def unit_features(embedder: Embedder, inputs: list[Path], settings: Settings) -> np.ndarray:
    """Every tile's features, of length 1. It prints the rate, and the error that the runs themselves recorded."""
    rows = []
    recorded = []
    precisions = set()
    seconds = 0.0
    for each in inputs:
        with tempfile.TemporaryDirectory() as out:
            began = time.perf_counter()
            report = embedder.embed(each, out, settings)
            seconds += time.perf_counter() - began - report.start_up_s
            rows += [np.array(slide.features, float) for slide in report.store]
            precisions.update(slide.provenance["precision"] for slide in report.store)
            recorded += report.agreement.values()
    features = np.concatenate(rows)
    print(f"  {settings.precision} (ran in {', '.join(sorted(precisions))}): {len(features) / seconds:.1f} tiles/s")
    if recorded:
        print(f"    recorded: {sum(recorded[1:], recorded[0])}")
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def main() -> None:
    lower = [precision for precision in get_args(Precision) if precision != "float32"]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.precision", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("inputs", type=Path, nargs="+", help="slides, or folders of slides or of patches")
    parser.add_argument("--encoder", nargs="+", default=["resnet50", "swin-t"])
    parser.add_argument("--precision", nargs="+", choices=lower, default=lower)
    parser.add_argument("--min-tissue", type=float, default=Settings.min_tissue, help="0 takes in edges and glass")
    options = parser.parse_args()
    for encoder in options.encoder:
        print(encoder)
        with Embedder(encoder, Runtime(device="cpu")) as embedder:
            exact = unit_features(
                embedder, options.inputs, Settings(min_tissue=options.min_tissue, precision="float32")
            )
            for precision in options.precision:
                settings = Settings(min_tissue=options.min_tissue, precision=precision)
                cosines = (unit_features(embedder, options.inputs, settings) * exact).sum(1)
                print(f"    all: {Agreement.of(cosines.tolist())}; 1 - worst = {1 - cosines.min():.1e}", flush=True)


if __name__ == "__main__":
    main()
