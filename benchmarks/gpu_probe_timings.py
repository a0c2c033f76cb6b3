"""The steps of `gpu_training` that time the linear sweep, retrieval and CLAM, on synthetic features."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import mil, plain_clam
from benchmarks.gpu_case import Case
from benchmarks.gpu_profile import profiled
from benchmarks.gpu_training_case import sizes_of
from benchmarks.probes import correlated, scikit_learn_accuracy, timed
from benchmarks.schedule import record, skip
from slidewise import probes
from slidewise.engine import Store
from slidewise.probes.cohort.splits import design
from slidewise.probes.linear import draw_splits
from slidewise.probes.mil import Mil
from slidewise.probes.mil.bags import BagLoader
from slidewise.probes.mil.labelled import gather, make_folds
from slidewise.probes.mil.training import train_folds

BASELINE_S = 8  # after which a baseline starts no further draw or fold
MAX_ACCURACY_GAP = 0.003  # from our own sweep on the CPU
WIDTH = 768
CLAM_EPOCHS = 2
SLIDE_TILES = 1000


def scaled_up(parts: Sequence[Callable[[], Any]]) -> tuple[dict[str, Any], list[Any]]:
    """The time for all of some equal parts, from as many as start within BASELINE_S, and what those gave."""
    began = time.perf_counter()
    results = []
    for part in parts:
        results.append(part())
        seconds = time.perf_counter() - began
        if seconds > BASELINE_S:
            break
    return {"seconds": seconds * len(parts) / len(results), "scaled_from": f"{len(results)} of {len(parts)}"}, results


def linear(case: dict) -> None:
    """The baseline has all cores, float32 and its default tolerance, at which it stops sooner than we do."""
    this = Case(**case)
    settings = probes.Linear()
    features, labels = correlated(*sizes_of(this).sweep)
    dataset = probes.from_arrays(features, labels)
    compute = probes.Compute(device=this.device)
    first_s, _ = timed(probes.linear_probe, dataset, compute=compute)  # which loads CUDA's libraries
    seconds, result = timed(probes.linear_probe, dataset, compute=compute)
    record("linear sweep", ok=result.converged, seconds=seconds, first_s=first_s, backend=result.details["backend"])

    def one_draw(splits: Sequence) -> list[float]:
        return [scikit_learn_accuracy(features, labels, *split) for split in splits]

    draws = draw_splits(labels, design(dataset, probes.Protocol()), settings, 0)
    record("linear sweep, baseline", **scaled_up([partial(one_draw, d) for d in zip(*draws.values(), strict=True)])[0])
    with profiled(this.device) as profile:
        probes.linear_probe(dataset, compute=compute)
    record("linear sweep, profile", **profile)
    on_cpu = probes.linear_probe(dataset, compute=probes.Compute(device="cpu"))
    gap = max(abs(result.mean("accuracy", fraction=f) - on_cpu.mean("accuracy", fraction=f)) for f in draws)
    record("linear sweep against the CPU", ok=bool(gap <= MAX_ACCURACY_GAP), accuracies_within=gap)


def retrieval(case: dict) -> None:
    """The whole probe, from features on the host. A tenth of the queries go first, in case the time runs out."""
    this = Case(**case)
    count = sizes_of(this).database
    noise = torch.Generator(this.device).manual_seed(0)
    features = torch.randn(count, WIDTH, generator=noise, device=this.device).cpu().numpy()
    slides = np.arange(count) // min(SLIDE_TILES, count // 20)
    dataset = probes.from_arrays(features, slides % 3, slides=slides)

    def search(queries: int) -> tuple[float, probes.Result]:
        settings = probes.Retrieval(max_queries=queries)
        return timed(probes.retrieval_probe, dataset, settings, compute=probes.Compute(device=this.device))

    with profiled(this.device) as profile:
        seconds, result = search(count // 10)
    found = result.neighbours["features"]
    rows = torch.nn.functional.normalize(torch.from_numpy(features).to(this.device).double())
    sample = np.linspace(0, len(found.queries) - 1, 64).astype(int)
    own = torch.from_numpy(slides[found.queries[sample], None] == slides).to(this.device)
    truth = (rows[found.queries[sample]] @ rows.T).masked_fill_(own, -torch.inf).topk(found.rows.shape[1]).indices
    exact = bool((truth.cpu().numpy() == found.rows[sample]).all())
    record("retrieval, a tenth", ok=exact, projected_s=10 * seconds, backend=result.details["backend"], **profile)
    seconds, _ = search(count)
    record("retrieval", seconds=seconds, rows=count, tflop_s=2 * count**2 * WIDTH / seconds / 1e12)


def job_of(case: Case) -> mil.Job:
    return mil.Job(Path(case.folder), case.device, 1, None, None)


def make_bags(case: dict) -> None:
    this = Case(**case)
    count, tiles = sizes_of(this).bags
    job_of(this).store("bags", mil.synthetic([tiles] * count, WIDTH))
    record("bags", count=count, tiles=tiles, width=WIDTH, gb=4 * count * tiles * WIDTH / 1e9)


def clam(case: dict) -> None:
    """Ours includes its checks, report and saved model, and the one upload of each bag, which more epochs dilute."""
    job = job_of(Case(**case))
    settings = Mil(epochs=CLAM_EPOCHS)
    labels = job.folder / "bags/labels.csv"
    if not labels.exists():
        skip("the bags were not made")
    store = Store(labels.parent)
    cohort = gather(store, [labels], [mil.ENCODER])
    folds = make_folds(cohort, settings)[1]
    paths = [slide.path for slide in store]
    codes = cohort.dataset.labels.codes
    few = np.concatenate([np.flatnonzero(codes == code)[:5] for code in range(2)])
    warm_up = [folds[0]._replace(train=np.arange(len(few)), val=np.arange(len(few)))]
    loader = BagLoader([cohort.bags[mil.ENCODER][number] for number in few], torch.device(job.device))
    train_folds(loader, codes[few], warm_up, Mil(epochs=1), lambda *_: None)
    plain_clam.cross_validate(paths, codes, [(few, few, few)], 1, job.device)

    seconds, (_, auc) = timed(job.run, store.root, settings)
    record("CLAM-SB", seconds=seconds, epochs=CLAM_EPOCHS, auc=auc)
    plain = partial(plain_clam.cross_validate, paths, codes, epochs=CLAM_EPOCHS, device=job.device)
    time_taken, areas = scaled_up([partial(plain, [fold]) for fold in folds])
    record("CLAM-SB, baseline", **time_taken, auc=np.mean(areas))
    with profiled(job.device) as profile:
        train_folds(loader, codes[few], warm_up, Mil(epochs=CLAM_EPOCHS), lambda *_: None)
    record("CLAM-SB, profile of bags kept on the card", **profile)
