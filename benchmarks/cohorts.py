"""Intervals, sites, slide retrieval and the linear probe's memory: python -m benchmarks.cohorts [CASE...] [--scale 0.1]

`colour-shift` reads real colon patches from the folder that SLIDEWISE_TEST_DATA names. The rest is synthetic.
"""

import argparse
import html
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.special import expit, ndtr

from benchmarks.mil import Job
from benchmarks.probes import ON_CPU, correlated, timed
from slidewise import engine, probes
from slidewise.probes.cohort.splits import design
from slidewise.probes.linear import memory_needed
from slidewise.probes.scoring.classes import Outcome
from slidewise.probes.scoring.rows import add_outcomes

STAIN = (1.0, 0.85, 1.05)  # what the second laboratory does to red, green and blue
PATCHES_A_PATIENT = 5


def scored_cohort(
    rng: np.random.Generator, patients: int, gap: float, fold_count: int, sites: int = 0
) -> probes.Result:
    """One to four slides a patient, whose scores share most of their noise. The true AUC is ndtr(gap / sqrt(2))."""
    owners = np.arange(patients).repeat(rng.integers(1, 5, patients))
    truth = owners % 2
    site = rng.integers(sites, size=patients)[owners] if sites else None
    dataset = probes.from_arrays(np.zeros((len(owners), 1)), truth, patients=owners, sites=site)
    plan = design(dataset, probes.Protocol("patient"))
    fold_of = rng.permutation(patients // 2 + 1)[owners // 2] % fold_count
    tests = [np.flatnonzero(fold_of == fold) for fold in range(fold_count)]
    margins = gap * (truth - 0.5) + 0.8 * rng.normal(size=patients)[owners] + 0.6 * rng.normal(size=len(owners))
    scores = np.column_stack([-margins, margins])
    outcomes = [Outcome(truth[test], scores[test].argmax(1), scores[test], None, expit(scores[test])) for test in tests]
    result = probes.Result("mil", dataset, plan, "", {"seed": int(rng.integers(2**31))})
    add_outcomes(result, plan, tests, {"features": outcomes}, "folds")
    return result


def coverage(folder: Path, scale: float) -> None:
    """How often the 95% interval of the AUC holds the true AUC, in cohorts of 60 patients."""
    count = max(2, round(200 * scale))
    for gap in (0, 0.75, 1.2, 1.8, 2.3):
        truth = ndtr(gap / 2**0.5)
        shares = []
        for fold_count in (1, 5):
            rng = np.random.default_rng(0)
            bounds = [scored_cohort(rng, 60, gap, fold_count).find("auc")[0].value.ci95 or (0, 1) for _ in range(count)]
            shares.append(np.mean([low <= truth <= high for low, high in bounds]))
        print(f"true AUC {truth:.2f}: covered in {shares[0]:.1%} as one test set, and in {shares[1]:.1%} in five folds")


def intervals(folder: Path, scale: float) -> None:
    """Every score of one encoder in five folds, with the site-only baseline and the scores of 20 sites."""
    patients = round(10_000 * scale)
    seconds, result = timed(scored_cohort, np.random.default_rng(0), patients, 1.2, 5, sites=20)
    count = len(result.rows) + len(result.by_site)
    print(f"{count} intervals for {patients:,} patients with {len(result.dataset):,} slides: {seconds:.2f} s")


def slides(folder: Path, scale: float, tiles: int = 50, width: int = 768) -> None:
    """The whole command, with its start and its report, on a store whose files are in the page cache."""
    count = round(10_000 * scale)
    rng = np.random.default_rng(0)
    centres = 0.05 * rng.standard_normal((10, width), np.float32)
    bags = (
        (centres[n // 2 % 10] + rng.random((tiles, width), np.float32), n // 2 % 10, n // 2, "") for n in range(count)
    )
    store = Job(folder, "cpu", scale, None, None).store("slides", bags)
    command = [Path(sys.executable).with_name("slidewise"), "probe", "retrieval", store, "--level", "slide"]
    command += ["--labels", store / "labels.csv", "--out", folder / "found", "--device", "cpu"]
    seconds, _ = timed(subprocess.run, command, check=True, capture_output=True)
    found = json.loads((folder / "found/results.json").read_text())["found"][0]
    print(f"{count:,} slides of {tiles} x {width}: {seconds:.0f} s. {found}")


def colour_shift(folder: Path, scale: float) -> None:
    """Patches of carcinoma and of normal colon, half of each stained as if by a second laboratory.

    The label `tissue` is the real class. The label `confounded` follows the laboratory and has nothing to do with the
    tissue. The set has no patient ids, so groups of five patches stand for patients.
    """
    each = 4 * PATCHES_A_PATIENT * max(1, round(10 * scale))
    lines = ["path,patient_id,site,tissue,confounded"]
    (folder / "patches").mkdir()
    for tissue in ("AC", "H"):
        paths = sorted(Path(os.environ["SLIDEWISE_TEST_DATA"], "colon/train", tissue).iterdir())[:each]
        for number, path in enumerate(paths):
            patient = number // PATCHES_A_PATIENT
            is_shifted = patient % 2
            pixels = np.asarray(Image.open(path).convert("RGB")) * (STAIN if is_shifted else 1)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / "patches" / f"{path.stem}.png")
            lines.append(f"{path.stem}.png,{tissue}{patient},lab {is_shifted},{tissue},{'yes' if is_shifted else 'no'}")
    (folder / "labels.csv").write_text("\n".join(lines))
    engine.embed(folder / "patches", folder / "store")
    for column, chosen in (("confounded", ["linear"]), ("tissue", ["linear", "robustness"])):
        dataset = probes.from_store(folder / "store", folder / "labels.csv", label_column=column, site_column="site")
        page = probes.evaluate(dataset, folder / column, chosen, compute=ON_CPU).report.read_text()
        print(f"The report on the label {column} begins:")
        for paragraph in re.findall("<p[ >].*?</p>", page.partition("<table")[0]):
            print("   ", html.unescape(re.sub("<.*?>", "", paragraph)))


def resident(key: str) -> int:
    """Bytes, from Linux's account of this process."""
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0])


def linear_peak(count: int, width: int, classes: int) -> str:
    """A few iterations reach the peak, once the history of L-BFGS is full."""
    dataset = probes.from_arrays(*correlated(count, width, classes), patients=np.arange(count) % 100)
    settings = probes.Linear(max_iterations=14)
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = resident("VmRSS")
    probes.linear_probe(dataset, settings, compute=ON_CPU)
    fixed, each = memory_needed(dataset, settings)
    used = resident("VmHWM") - before
    counted = fixed + each * count
    return f"{count:,} x {width:,}, {classes} classes: used {used / 1e9:.2f} GB, and {counted / 1e9:.2f} GB counted"


def linear_memory(folder: Path, scale: float) -> None:
    for count, width, classes in ((20_000, 2048, 3), (150_000, 768, 3), (100_000, 64, 9)):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            print(pool.submit(linear_peak, round(count * scale), width, classes).result())


CASES: dict[str, Callable[[Path, float], None]] = {
    "coverage": coverage,
    "intervals": intervals,
    "slides": slides,
    "colour-shift": colour_shift,
    "linear-memory": linear_memory,
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--scale", type=float, default=1.0, help="the share of each case's size to use")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder in which the reports are left")
    options = parser.parse_args(arguments)
    unknown = set(options.cases) - set(CASES)
    if unknown:
        parser.error(f"there is no case {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as temporary:
        for case in options.cases or CASES:
            folder = (options.keep or Path(temporary)) / case
            folder.mkdir(parents=True)
            CASES[case](folder, options.scale)


if __name__ == "__main__":
    main()
