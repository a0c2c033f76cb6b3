"""Fine-tune ImageNet ResNet-18 on real data, through the command line: python -m benchmarks.finetuning [CASE...]

The data is read from the folder that SLIDEWISE_TEST_DATA names. Glands and nuclei are then predicted with
`slidewise predict`, and scored again here by code that shares nothing with the library.
"""

import argparse
import csv
import json
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

RADIUS_PX = 12
CASES = {
    "glands": ("segment", "0.62", "--mpp 1.24 --crop 192 --steps 200 --validations 4"),
    "nuclei": (
        "detect",
        "0.25",
        "--mpp 0.5 --radius-um 3 --crop 128 --steps 200 --validations 4 --test 'TCGA-G9-636*' --test 'TCGA-[HK]*'",
    ),
    "colon": ("classify", None, "--batch 16 --steps 100 --validations 1"),
}


def slidewise(*arguments: object) -> str:
    """Run the command, and say what it took."""
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    subprocess.run([Path(sys.executable).with_name("slidewise"), *map(str, arguments)], check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return f"{time.monotonic() - began:.0f} s, {cpu:.0f} s of CPU time"


def table(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def mask(path: Path) -> np.ndarray:
    return np.asarray(Image.open(path)) > 0


def dice_again(data: Path, predictions: Path, names: list[str]) -> str:
    pairs = [(mask(predictions / f"segmentations/{name}.png"), mask(data / f"masks/{name}.png")) for name in names]
    return f"Dice {np.mean([2 * (ours & truth).sum() / (ours.sum() + truth.sum()) for ours, truth in pairs]):.3f}"


def f1_again(data: Path, predictions: Path, names: list[str]) -> str:
    """Against centres of mass, where the library takes the centres of boxes."""
    pairs = total = 0
    for name in names:
        labels, count = ndimage.label(mask(data / f"masks/{name}.png"))
        truth = np.array(ndimage.center_of_mass(labels > 0, labels, range(1, count + 1))) + 0.5
        found = [(float(row["y"]), float(row["x"])) for row in table(predictions / f"detections/{name}.csv")]
        near = cdist(np.reshape(found, (-1, 2)), truth) <= RADIUS_PX
        pairs, total = pairs + near[linear_sum_assignment(near, maximize=True)].sum(), total + len(found) + count
    return f"F1 {2 * pairs / total:.3f} within {RADIUS_PX} px"


def measure(case: str, data: Path, folder: Path, device: str) -> str:
    (task, mpp, options), run, predictions = CASES[case], folder / case, folder / f"{case}-predicted"
    common = ["--device", device, *(["--slide-mpp", mpp] if mpp else [])]
    took = slidewise("finetune", task, data, "--encoder", "resnet18", "--out", run, *common, *shlex.split(options))
    rows = json.loads((run / "results.json").read_text())["rows"]
    scores = ", ".join(f"{row['metric']} {row['mean']:.3f}" for row in rows if "class" not in row)
    if task == "classify":
        return f"{case}: {scores}; {took}"
    names = [row["image"] for row in table(run / "test.csv")]
    slidewise("predict", run, *(data / f"images/{name}.jpg" for name in names), "--out", predictions, *common)
    again = (dice_again if task == "segment" else f1_again)(data, predictions, names)
    return f"{case}: {scores}; {took}; from the files of `predict`, {again}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path, help="keep the runs here")
    given = parser.parse_args()
    if not (data := os.environ.get("SLIDEWISE_TEST_DATA")) or set(given.cases) - set(CASES):
        parser.error(f"set SLIDEWISE_TEST_DATA, and choose among {', '.join(CASES)}")
    with tempfile.TemporaryDirectory() as scratch:
        for case in given.cases or CASES:
            print(measure(case, Path(data) / case, given.folder or Path(scratch), given.device), flush=True)


if __name__ == "__main__":
    main()
