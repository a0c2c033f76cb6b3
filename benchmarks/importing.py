"""Time `import` beside copying the same files: `python -m benchmarks.importing`. The features are random numbers."""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from slidewise.engine import Units, import_features
from tests.support.tool_files import write_clam, write_stamp, write_trident

WIDTH = 1024
TILE_PX = 256
COLUMNS = 200


def write_inputs(root: Path, slides: int, tiles: int) -> dict[str, Path]:
    """The same values in each tool's layout. Returns the folders of features."""
    values = np.random.default_rng(0).standard_normal((tiles, WIDTH), np.float32)
    corners = TILE_PX * np.column_stack(np.divmod(np.arange(tiles), COLUMNS))
    clam = write_clam(root, "0", values, corners, corners.max(axis=0) + TILE_PX)
    folders = {
        "TRIDENT .h5": write_trident(root, "0", values, corners),
        "CLAM .h5": clam / "h5_files",
        "CLAM .pt": clam / "pt_files",
        "STAMP .h5": write_stamp(root / "stamp", "0", values, corners / 2, TILE_PX / 2),
    }
    for folder in folders.values():
        [first] = folder.iterdir()
        for number in range(1, slides):
            shutil.copy(first, first.with_stem(str(number)))
    return folders


def seconds(work: Callable[[], object], out: Path) -> tuple[float, float]:
    """Until `work` returns, and until what it wrote is on the disk."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    began = time.perf_counter()
    work()
    returned = time.perf_counter()
    os.sync()
    return returned - began, time.perf_counter() - began


def compare(name: str, folder: Path, out: Path, repeats: int) -> None:
    def copy() -> None:
        subprocess.run(["cp", "-r", folder, out], check=True)

    def take_in() -> None:
        report = import_features(folder, out, "theirs", units=Units(slide_mpp=0.5, patch_size=TILE_PX, patch_level=0))
        assert not report.failed

    rounds = [(*seconds(copy, out), *seconds(take_in, out)) for _ in range(repeats)]
    cached, copied, _, imported = map(statistics.median, zip(*rounds, strict=True))
    size_mb = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    rates = "".join(f"{size_mb / time_s:>14,.0f}" for time_s in (imported, copied, cached))
    print(f"{name:<14}{size_mb:>6,.0f}{rates}{copied / imported:>12.0%}{cached / imported:>12.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.importing", description=__doc__)
    parser.add_argument("--slides", type=int, default=20)
    parser.add_argument("--tiles", type=int, default=10_000, help="in each slide")
    parser.add_argument("--repeats", type=int, default=3, help="the median is shown")
    parser.add_argument("--folder", type=Path, help="a folder on the disk to measure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        root = Path(name)
        folders = write_inputs(root, options.slides, options.tiles)
        print("In MB/s, with the inputs in the page cache. `import` always waits until its files are on the disk.")
        print(f"{'':<14}{'MB':>6}{'import':>14}{'cp and sync':>14}{'cp alone':>14}{'of cp, sync':>12}{'of cp':>12}")
        for layout, folder in folders.items():
            compare(layout, folder, root / "out", options.repeats)


if __name__ == "__main__":
    main()
