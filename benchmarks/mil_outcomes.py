"""Survival, values and sites in `mil` and `predict --labels`: python -m benchmarks.mil_outcomes [CASE...]

The bags are made of real colon patches, from the folder that SLIDEWISE_TEST_DATA names. Their outcomes are synthetic.
"""

import re
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.mil import Job, colon_patches, main, real_data
from slidewise import engine
from slidewise.probes import Dataset, Result, from_arrays
from slidewise.probes.cohort.splits import Design
from slidewise.probes.mil import Mil, classify_slides
from slidewise.probes.predict import predict
from slidewise.probes.report.conclusions import value_text
from slidewise.probes.scoring.measured import Answers, add_answers
from slidewise.probes.scoring.survival import c_index

PATIENTS = 200
TILES = 30
EFFECT = 3  # the log of the hazard ratio between a bag of carcinoma and a healthy one
SHORT = {"epochs": 20, "min_epochs": 0, "patience": 4}
COLOUR_SHIFT = (1.0, 0.85, 0.95)


def cohort(job: Job, part: str, effect: float = EFFECT) -> tuple[Path, dict[str, np.ndarray]]:
    """A store of bags from the `train` or the `test` patches, and its columns. About a third are censored."""
    patches, features = colon_patches(job)
    rng = np.random.default_rng(["train", "test"].index(part))
    cancer, healthy = (np.intersect1d(patches.labels.rows(name), patches.splits.rows(part)) for name in ("AC", "H"))
    counts = rng.integers(TILES + 1, size=job.scaled(PATIENTS, 30))
    shares = counts / TILES
    ends = rng.exponential(1000 / np.exp(effect * (shares - 0.5)))
    lost = rng.uniform(0, 3500, len(counts))
    columns = {"share": shares, "time": np.ceil(np.minimum(ends, lost)), "event": 1 * (ends <= lost)}
    bags = []
    for number, count in enumerate(counts):
        rows = rng.permutation(np.r_[rng.choice(cancer, count, False), rng.choice(healthy, TILES - count, False)])
        bags.append((features[rows], ",".join(str(own[number]) for own in columns.values()), f"{part}{number}", ""))
    return job.store(part, bags, ",".join(columns)), columns


def validated(job: Job, model: str, target: str, stores: list[Path]) -> list[Result]:
    """The results of cross-validation on the first store, and of the saved model on any other."""
    first, *others = stores
    run = job.folder / f"{model}-run"
    settings = Mil(model=model, target=target, **SHORT)
    found = [
        classify_slides(first, first / "labels.csv", run, settings, label_column="share", device=job.device).result
    ]
    for store in others:
        found.append(predict(run, store, job.folder / f"{model}-external", labels=store / "labels.csv").result)
    return found


def true_c_index(columns: dict[str, np.ndarray], tests: list[np.ndarray]) -> float:
    """That of the share itself, as the mean over the same tests."""
    outcomes = columns["time"], columns["event"] > 0, columns["share"]
    return float(np.mean([c_index(*(own[rows] for own in outcomes), np.ones((1, len(rows)))) for rows in tests]))


def survival(job: Job) -> None:
    """The share of carcinoma sets the hazard. The external cohort shares no patch with the first."""
    (first, columns), (second, external_columns) = cohort(job, "train"), cohort(job, "test")
    for model in job.models or [Mil.model]:
        internal, external = validated(job, model, "survival", [first, second])
        folds = np.loadtxt(job.folder / f"{model}-run/predictions.csv", str, delimiter=",", quotechar='"', skiprows=1)
        tests = [folds[folds[:, 1] == fold, 2].astype(int) for fold in np.unique(folds[:, 1])]
        truths = true_c_index(columns, tests), true_c_index(external_columns, [np.arange(len(external.dataset))])
        for name, result, truth in zip(("cross-validation", "external"), (internal, external), truths, strict=True):
            found = value_text(result.find("c_index")[0])
            print(f"survival, {model}, {name}: C-index {found}; the true share's is {truth:.3f}")


def share(job: Job) -> None:
    """The share of carcinoma itself is the value."""
    stores = [cohort(job, part)[0] for part in ("train", "test")]
    for model in job.models or [Mil.model]:
        for name, result in zip(("cross-validation", "external"), validated(job, model, "value", stores), strict=True):
            print(f"share, {model}, {name}: r {value_text(result.find('pearson')[0])}, MAE {result.mean('mae'):.3f}")


def random_times(job: Job) -> None:
    """The times have nothing to do with the bags."""
    store, _ = cohort(job, "train", effect=0)
    for model in job.models or [Mil.model]:
        (result,) = validated(job, model, "survival", [store])
        print(f"random times, {model}: C-index {value_text(result.find('c_index')[0])}")


def site(job: Job) -> None:
    """All patches are healthy. One site's are shifted in colour, and nine in ten of its patients have one label."""
    files = iter(sorted((real_data() / "colon/train/H").iterdir()))
    lines = ["slide_id,patient_id,site,label"]
    for number in range(40):
        shifted = number % 2
        (folder := job.folder / f"patches/bag{number}").mkdir(parents=True)
        for patch in range(3):
            pixels = np.asarray(Image.open(next(files)).convert("RGB")) * (COLOUR_SHIFT if shifted else 1)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{patch}.png")
        lines.append(f"bag{number},{number},{'AB'[shifted]},{'xy'[shifted ^ (number < 4)]}")
    (labels := job.folder / "labels.csv").write_text("\n".join(lines))
    store = engine.embed(job.folder / "patches", job.folder / "store").store
    done = classify_slides(store, labels, job.folder / "run", Mil(epochs=3), examples=0, device=job.device)
    first_line = re.sub("<.*?>", "", done.report.read_text().partition("</h1>")[2].partition("</p>")[0])
    print(f"site: AUC {done.result.mean('auc'):.3f}; the report begins: {first_line}")


def scored(kind: str, count: int, seed: int) -> Result:
    """Random predictions of random outcomes, on one test set."""
    rng = np.random.default_rng(seed)
    rows = np.arange(count)
    outcomes = {
        "values": rng.exponential(size=count),
        "events": rng.random(count) < 0.7 if kind == "survival" else None,
    }
    data = Dataset(**vars(from_arrays(np.ones((count, 1)), patients=rows)) | outcomes)
    plan = Design("patient", rows, None, "", ())
    result = Result("predict", data, plan, "", {})
    risks = rng.random(count)
    add_answers(result, plan, {"random": [Answers(rows, risks, risks > 0.5)]})
    return result


def intervals(job: Job) -> None:
    """How often an interval covers the truth, which is chance, and how long the intervals of a large cohort take."""
    for kind, metric, chance in (("survival", "c_index", 0.5), ("value", "pearson", 0)):
        found = [scored(kind, 60, seed).find(metric)[0].value.ci95 for seed in range(job.scaled(200))]
        covered = np.mean([low <= chance <= high for low, high in found])
        began = time.perf_counter()
        scored(kind, count := job.scaled(10_000), 0)
        seconds = time.perf_counter() - began
        print(f"{metric}: covered in {covered:.1%} of {len(found)} cohorts; {count:,} patients take {seconds:.1f} s")


CASES = {case.__name__: case for case in (survival, share, random_times, site, intervals)}

if __name__ == "__main__":
    main(CASES, "mil_outcomes", __doc__)
