"""Slide classification's accuracy, memory and speed: python -m benchmarks.mil [CASE...] [--scale 0.1]

`musk1`, `elephant` and `colon` read real data from the folder that SLIDEWISE_TEST_DATA names. The rest is synthetic.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import get_args

import numpy as np
import torch

from benchmarks import plain_clam
from slidewise import engine
from slidewise.engine.store.store import Store, create_store
from slidewise.engine.store.writer import FeatureWriter
from slidewise.probes import Dataset, from_store
from slidewise.probes.mil import Mil, classify_slides
from slidewise.probes.mil.labelled import gather, make_folds
from slidewise.probes.mil.settings import ModelName
from slidewise.probes.predict import predict
from slidewise.probes.predict.tiles import TileModel
from slidewise.probes.scoring.metrics import auc

ENCODER, WIDTH = "given", 1024
GPU_BAGS, GPU_TILES = 500, 10_000


@dataclass(frozen=True)
class Job:
    folder: Path
    device: str
    scale: float
    models: list[ModelName] | None
    colon_store: Path | None

    def store(self, name: str, bags: Iterable[tuple[np.ndarray, object, object, str]], header: str = "label") -> Path:
        """A store and its labels.csv, from each bag's features, label (under `header`), patient and split."""
        store, lines = create_store(self.folder / name), [f"slide_id,{header},patient_id,split"]
        for number, (rows, label, patient, split) in enumerate(bags):
            slide, side = f"{number:05d}", int(len(rows) ** 0.5) + 1
            lines.append(f"{slide},{label},{patient},{split}")
            places = {"patch_size_level0": 256, "patch_height_level0": 256}
            places |= {"level0_width": 256 * side, "level0_height": 256 * side}
            provenance = json.dumps(
                {"tiles": len(rows), "fingerprint": f"{name}-{slide}", "settings": {}, "dropped": 0, "doubts": []}
            )
            with closing(FeatureWriter(store.features_path(ENCODER, slide), rows.shape[1], "float32")) as writer:
                writer.append(rows)
                corners = 256 * np.stack(np.divmod(np.arange(len(rows)), side), 1)
                writer.publish("coords", corners, places, {"provenance": provenance})
        (store.root / "labels.csv").write_text("\n".join(lines))
        return store.root

    def run(self, store: Path, settings: Mil) -> tuple[float, float]:
        """Accuracy and AUC. The run is left in `store`/run."""
        found = classify_slides(store, store / "labels.csv", store / "run", settings, examples=1, device=self.device)
        return found.result.mean("accuracy"), found.result.mean("auc")

    def scaled(self, count: int, least: int = 1) -> int:
        return max(least, round(count * self.scale))

    def defaults(self, model: ModelName) -> Mil:
        return Mil(model=model, epochs=self.scaled(Mil.epochs), min_epochs=self.scaled(Mil.min_epochs))


def real_data() -> Path:
    return Path(os.environ["SLIDEWISE_TEST_DATA"])


def classic(job: Job, name: str) -> None:
    data = dict(np.load(real_data() / f"bags/{name}.npz"))
    bags = ((data["features"][data["bag_index"] == n], label, n, "") for n, label in enumerate(data["bag_labels"]))
    store = job.store(name, bags)
    for model in job.models or ("abmil", "clam-sb"):
        print("{}, {}: accuracy {:.3f}, AUC {:.3f}".format(name, model, *job.run(store, job.defaults(model))))


def musk1(job: Job) -> None:
    """Dietterich et al. 1997."""
    classic(job, "musk1")


def elephant(job: Job) -> None:
    """Andrews et al. 2003."""
    classic(job, "elephant")


def colon_patches(job: Job) -> tuple[Dataset, np.ndarray]:
    """The colon patches, and their features."""
    patches = from_store(job.colon_store or engine.embed(real_data() / "colon", job.folder / "patches").store)
    return patches, patches.matrix(next(iter(patches.features)), torch.device("cpu")).numpy()


def colon(job: Job, tiles: int = 30) -> None:
    """Bags of healthy patches; in every other one a tenth are adenocarcinoma. The three sets share no patch."""
    patches, features = colon_patches(job)
    rng = np.random.default_rng(0)
    pools = {}
    for kind, name in (("healthy", "H"), ("cancer", "AC")):
        train, test = (
            np.intersect1d(patches.labels.rows(name), patches.splits.rows(part)) for part in ("train", "test")
        )
        val, train = np.split(rng.permutation(train), [len(train) // 5])
        pools[kind] = {"train": train, "val": val, "test": test}

    def bags() -> Iterator[tuple[np.ndarray, int, object, str]]:
        for part, count in (("test", 200), ("val", 30), ("train", 100)):
            for number in range(count):
                cancer = rng.choice(pools["cancer"][part], number % 2 * tiles // 10, replace=False)
                healthy = rng.choice(pools["healthy"][part], tiles - len(cancer), replace=False)
                order = rng.permutation(tiles)
                is_cancer.append(order < len(cancer))
                yield features[np.r_[cancer, healthy][order]], number % 2, f"{part}{number}", part

    is_cancer: list[np.ndarray] = []
    store = job.store("colon", bags())
    for model in job.models or get_args(ModelName):
        scores = job.run(store, job.defaults(model))
        fitted, tested = TileModel.load(store / "run"), range(1, 200, 2)
        attention = [fitted.score(Store(store)[f"{n:05d}"])[:, -1] for n in tested]
        first = np.mean([is_cancer[n][own.argmax()] for n, own in zip(tested, attention, strict=True)])
        ranked = np.mean([auc(is_cancer[n], own) for n, own in zip(tested, attention, strict=True)])
        print(
            f"colon, {model}: accuracy {scores[0]:.3f}, AUC {scores[1]:.3f}; in positive test bags the most attended "
            f"patch is cancer in {first:.2f}, and attention's AUC is {ranked:.3f}"
        )


def chance(job: Job) -> None:
    """Random labels for 200 patients, whose two slides share a signature that any leak would give away."""
    rng = np.random.default_rng(0)
    labels, signatures = rng.permutation(200) % 2, rng.standard_normal((200, 64))
    bags = ((signatures[n] + 0.3 * rng.standard_normal((8, 64)), labels[n], n, "") for n in np.arange(400) // 2)
    store = job.store("chance", bags)
    for model in job.models or get_args(ModelName):
        print(f"random labels, {model}: AUC {job.run(store, Mil(model=model, epochs=job.scaled(5)))[1]:.3f}")


def synthetic(
    sizes: Iterable[int], width: int = WIDTH, shift: float = 0.1
) -> Iterator[tuple[np.ndarray, int, object, str]]:
    """Noise. In every other bag, up to a fifth of the tiles are moved in one direction."""
    rng = np.random.default_rng(0)
    direction = rng.choice([-shift, shift], width).astype(np.float32)
    for number, size in enumerate(sizes):
        rows = rng.standard_normal((size, width), np.float32)
        rows[: round(number % 2 * size * rng.uniform(0, 0.2))] += direction
        yield rows, number % 2, number, ""


def _peak_gb(job: Job, store: Path, and_predict: bool) -> float:
    job.run(store, Mil(folds=2, epochs=1))
    if and_predict:
        for slide in list(Store(store))[2:]:  # each takes the same
            slide.path.unlink()
        predict(
            store / "run",
            store,
            store.with_name(f"{store.name}-predictions"),
            runtime=engine.Runtime(device=job.device),
        )
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def memory(job: Job) -> None:
    """The peak resident memory of a fresh process, with the pages of mapped files."""
    large, rng = job.scaled(100_000), np.random.default_rng(0)
    cases = {
        f"train on and predict bags of {large:,} x 2,048": ([large] * 8, 2048, True),
        "100 slides of 50 to 250 tiles": (rng.integers(50, 250, 100), WIDTH, False),
        "1,000 such slides": (rng.integers(50, 250, job.scaled(1000, 100)), WIDTH, False),
    }
    for number, (name, (sizes, width, and_predict)) in enumerate(cases.items()):
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            store = pool.submit(_write, job, f"memory-{number}", sizes, width).result()
            print(f"{name}: {pool.submit(_peak_gb, job, store, and_predict).result():.3f} GB")


def _peak_of_model(job: Job, store: Path, model: ModelName) -> float:
    settings = Mil(model=model, target="value", epochs=1)
    classify_slides(store, store / "labels.csv", store / model, settings, examples=0, device=job.device)
    TileModel.load(store / model, device=torch.device(job.device)).score(Store(store)["00000"])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def _write_large(job: Job, tiles: int) -> Path:
    parts = ("train", "train", "val", "test", "test")
    bags = zip(synthetic([tiles, 50, 50, 50, 50], 2048), parts, strict=True)
    return job.store("large", ((rows, number, number, part) for (rows, _, number, _), part in bags))


def large(job: Job) -> None:
    """The peak resident memory of a fresh process that takes a training step on one large bag, and then scores it."""
    tiles = job.scaled(100_000)
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        store = pool.submit(_write_large, job, tiles).result()
        for model in job.models or ("mil-rnn", "c2c", "kernel-att"):
            print(f"{tiles:,} x 2,048, {model}: {pool.submit(_peak_of_model, job, store, model).result():.2f} GB")


def _write(job: Job, name: str, sizes: Iterable[int], width: int) -> Path:
    """In a process of its own, since a child inherits its parent's peak."""
    return job.store(name, synthetic(sizes, width))


def speed(job: Job) -> None:
    """Five-fold CLAM-SB on the same folds for the same epochs. Ours includes its checks, report and saved model."""
    on_gpu, rng = job.device == "cuda", np.random.default_rng(0)
    sizes = (
        [job.scaled(GPU_TILES, 16)] * GPU_BAGS
        if on_gpu
        else rng.integers(job.scaled(400, 16), job.scaled(1600, 32), 100)
    )
    store, settings = Store(job.store("speed", synthetic(sizes))), Mil(epochs=2 if on_gpu else 4)
    cohort = gather(store, [store.root / "labels.csv"], [ENCODER])
    folds, paths = make_folds(cohort, settings)[1], [slide.path for slide in store]
    job.run(job.store("warm-up", synthetic([20] * 20)), Mil(epochs=1))
    began = time.perf_counter()
    ours, between = job.run(store.root, settings)[1], time.perf_counter()
    plain = plain_clam.cross_validate(paths, cohort.dataset.labels.codes, folds, settings.epochs, job.device)
    seconds = between - began, time.perf_counter() - between
    print(
        f"{len(paths)} bags of {np.mean(sizes):,.0f} x {WIDTH:,}, {settings.epochs} epochs: {seconds[0]:.1f} s at AUC "
        f"{ours:.3f}; the plain loop {seconds[1]:.1f} s at AUC {plain:.3f}: {seconds[1] / seconds[0]:.2f}x"
    )


CASES = {case.__name__: case for case in (musk1, elephant, colon, chance, memory, large, speed)}


def main(cases: Mapping[str, Callable[[Job], None]], module: str, description: str | None) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(cases)}; by default all")
    parser.add_argument("--scale", type=float, default=1, help="of the sizes and epochs, to rehearse")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--models", nargs="+", choices=get_args(ModelName), help="for the cases that measure accuracy")
    parser.add_argument("--colon-store", type=Path, help="the colon patches, already embedded")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(cases):
        parser.error(f"there is no case {unknown.pop()}")
    for name in options.cases or cases:
        with tempfile.TemporaryDirectory() as folder:
            cases[name](Job(Path(folder), options.device, options.scale, options.models, options.colon_store))


if __name__ == "__main__":
    main(CASES, "mil", __doc__)
