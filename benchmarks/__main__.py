"""Time Slidewise beside its peers: `python -m benchmarks`. Weights are random, so nothing is downloaded."""

import argparse
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from benchmarks import embedding
from benchmarks.harness import Bench
from slidewise.engine.core.settings import usable_cores

SECTIONS = {
    "resnet": embedding.resnet,
    "ctranspath": embedding.ctranspath,
    "dinov2": embedding.dinov2,
    "vit": embedding.vit,
    "decoders": embedding.decoders,
    "reading": embedding.reading,
    "memory": embedding.memory,
    "help": embedding.help_time,
}
DEFAULT_SECTIONS = {
    "cpu": ["resnet", "ctranspath", "dinov2", "vit", "reading", "memory", "help"],
    "cuda": ["resnet", "ctranspath", "vit", "decoders"],
}


def found_device() -> str:
    """Asked in another process, so that this one holds no memory or GPU context while the others are timed."""
    asked = subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"])
    return "cpu" if asked.returncode else "cuda"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, help="these sections")
    parser.add_argument("--device", choices=DEFAULT_SECTIONS, help="by default the GPU, if there is one")
    parser.add_argument("--tissue", type=Path, help="fill the slides with the middle of this one, not synthetic tissue")
    parser.add_argument("--rehearse", action="store_true", help="run the GPU's sections on tiny slides, on any device")
    parser.add_argument("--tiles", type=int, help="room for so many on a slide; the peers' trials shrink with it")
    options = parser.parse_args()

    began, device = time.perf_counter(), options.device or found_device()
    sizes = embedding.REHEARSAL if options.rehearse else embedding.GPU if device == "cuda" else embedding.CPU
    if options.tiles:
        trial = max(2 * max(sizes.batches), sizes.trial * options.tiles // sizes.tiles)
        sizes = replace(sizes, tiles=options.tiles, trial=trial)
    tissue = options.tissue.name if options.tissue else "synthetic"
    print(f"{usable_cores()} cores, torch {version('torch')}, {tissue} tissue")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), device, options.tissue)
        for name in options.only or DEFAULT_SECTIONS["cuda" if options.rehearse else device]:
            SECTIONS[name](bench, sizes)
    print(f"\nAll in {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    main()
