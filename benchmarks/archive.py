"""A large archive, and jobs that get killed: `python -m benchmarks.archive`. Needs Linux."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from tests.support.archives import (
    differences,
    finished,
    group_members,
    job,
    kill_at_random,
    with_few_files,
    write_archive,
)

ENCODER = "timm:test_resnet@random"
SIDE_PX = 512  # four tiles at most, so that a slide's time is nearly all overhead
SLIDES_PER_KILL = 10


def embed_command(archive: Path, store: Path) -> list[str]:
    slidewise = Path(sys.executable).with_name("slidewise")
    return [str(slidewise), "embed", str(archive), "--out", str(store), "--encoder", ENCODER, "--device", "cpu"]


def kills(folder: Path, count: int, seed: int) -> bool:
    archive = write_archive(folder / "slides", count * SLIDES_PER_KILL, SIDE_PX)
    clean, store, rng = folder / "clean", folder / "store", random.Random(seed)
    subprocess.run(embed_command(archive, clean), check=True, capture_output=True)
    landed, strays = 0, set()
    for _ in range(count):
        landed += kill_at_random(embed_command(archive, store), store, rng, SLIDES_PER_KILL)
        strays.update(store.rglob("*.tmp"))
    print(f"{landed} of {count} kills met a running job; they left {finished(store)} slides and {len(strays)} strays.")
    subprocess.run(embed_command(archive, store), check=True, capture_output=True)
    differing = differences(store, clean)
    print(f"After a rerun, {len(differing)} files differ from a clean run's {finished(clean)} slides.", *differing)
    return not differing


def usage(pid: int) -> tuple[float, int]:
    """Resident MiB, and open files."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) / 1024, len(list(Path(f"/proc/{pid}/fd").iterdir()))


def many(folder: Path, count: int) -> bool:
    archive, store = write_archive(folder / "slides", count, SIDE_PX), folder / "store"
    samples, began = [], time.perf_counter()
    with job(with_few_files(embed_command(archive, store))) as process:
        while process.poll() is None:
            time.sleep(0.5)
            with suppress(OSError, IndexError, ValueError):  # a process that has not begun, or has just ended
                (worker,) = set(group_members(process.pid)) - {process.pid}
                samples.append((finished(store), *usage(process.pid), *usage(worker)))
        seconds = time.perf_counter() - began
        print(process.communicate()[0], end="")
    print(f"{count:,} slides under a limit of 256 open files: {1000 * seconds / count:.1f} ms a slide, all included.")
    print(f"{'slides done':>12}{'parent MiB':>12}{'its files':>12}{'worker MiB':>12}{'its files':>12}")
    working = np.array([sample for sample in samples if sample[0]])
    for part in np.array_split(working, min(5, len(working))):
        print("".join(f"{most:>12,.0f}" for most in part.max(0)))
    return process.returncode == 0 and finished(store) == count


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.archive", description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="0 leaves this part out")
    parser.add_argument("--slides", type=int, default=2000, help="0 leaves this part out")
    parser.add_argument("--seed", type=int, default=0, help="of the kills' moments")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        survived = not options.kills or kills(Path(folder, "kills"), options.kills, options.seed)
        completed = not options.slides or many(Path(folder, "many"), options.slides)
    sys.exit(not (survived and completed))


if __name__ == "__main__":
    main()
