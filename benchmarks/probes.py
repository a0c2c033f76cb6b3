"""The probes beside their peers, on synthetic features: python -m benchmarks.probes [CASE...] [--scale 0.1]"""

import argparse
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import TSNE
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from slidewise import probes
from slidewise.engine.core.settings import usable_cores
from slidewise.probes.cohort.splits import design
from slidewise.probes.linear import draw_splits
from slidewise.probes.solvers.tsne_solver import affinities

ON_CPU = probes.Compute(device="cpu")
SWEEP = probes.Linear()
FACTORS = 256


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def correlated(count: int, width: int, classes: int = 3, gap: float = 0.15) -> tuple[np.ndarray, np.ndarray]:
    """Rectified mixtures of a few hundred factors whose variances fall as 1/n, and their overlapping classes."""
    rng = np.random.default_rng(0)
    labels, centres = rng.integers(classes, size=count), gap * rng.standard_normal((classes, FACTORS), np.float32)
    strengths = 1 / np.arange(1, FACTORS + 1, dtype=np.float32)
    mixing = rng.standard_normal((FACTORS, width), np.float32) * np.sqrt(strengths / strengths.sum())[:, None]
    features = np.empty((count, width), np.float32)
    for start in range(0, count, 2048):
        block = features[start : start + 2048]
        factors = rng.standard_normal((len(block), FACTORS), np.float32) + centres[labels[start : start + 2048]]
        np.maximum(factors @ mixing + 0.3 * rng.standard_normal(block.shape, np.float32), 0, out=block)
    return features, labels


def scikit_learn_accuracy(
    features: np.ndarray, labels: np.ndarray, train: np.ndarray, test: np.ndarray, tolerance: float = 1e-4
) -> float:
    model = make_pipeline(StandardScaler(), LogisticRegression(tol=tolerance, max_iter=SWEEP.max_iterations))
    return model.fit(features[train], labels[train]).score(features[test], labels[test])


def linear(scale: float, tolerance: float = 1e-4, settings: probes.Linear = SWEEP) -> None:
    """`tolerance` is the peer's. At its default, a hundred times looser than ours, it stops short of the optimum."""
    features, labels = correlated(round(19_456 * scale), 2048)
    dataset = probes.from_arrays(features, labels)
    ours, result = timed(probes.linear_probe, dataset, settings, compute=ON_CPU)
    draws = draw_splits(labels, design(dataset, probes.Protocol()), settings, 0)
    accuracy = partial(scikit_learn_accuracy, features, labels, tolerance=tolerance)
    peer, means = timed(lambda: {f: np.mean([accuracy(*split) for split in drawn]) for f, drawn in draws.items()})
    gap = max(abs(result.mean("accuracy", fraction=fraction) - mean) for fraction, mean in means.items())
    print(
        f"linear, {len(labels):,} x 2,048: {ours:.1f} s, scikit-learn at tol={tolerance:g} {peer:.1f} s: "
        f"{peer / ours:.1f}x as fast; mean accuracies within {gap:.4f}; converged: {result.converged}"
    )


def retrieval(scale: float) -> None:
    """The peer searches an index that is already normalised and built, excludes nothing and scores nothing.

    FAISS's own OpenBLAS may not know a recent processor: OPENBLAS_CORETYPE=SkylakeX then shows it at its best.
    """
    import faiss

    features, labels = correlated(count := round(19_456 * scale), 768)
    index, unit = faiss.IndexFlatIP(768), features / np.linalg.norm(features, axis=1, keepdims=True)
    index.add(unit)
    bare = min(timed(index.search, unit, 5)[0] for _ in range(2))
    for groups, search in ((20, "faiss"), (200, "faiss"), (count, "faiss"), (200, "torch")):
        dataset = probes.from_arrays(features, labels, patients=np.random.default_rng(0).permutation(count) % groups)
        compute = probes.Compute(device="cpu", search=search)
        ours = min(timed(probes.retrieval_probe, dataset, compute=compute)[0] for _ in range(2))
        print(
            f"retrieval by {search}, {count:,} x 768, {groups:,} patients: {ours:.2f} s, bare FAISS {bare:.2f} s: "
            f"{ours / bare:.2f}x the time"
        )


def peak_beyond_data(count: int, queries: int) -> tuple[float, float]:
    """Bytes and seconds, in a process of its own. The interpreter and its imports count."""
    features, labels = correlated(count, 768)
    dataset = probes.from_arrays(features, labels, patients=np.arange(count) % 1000)
    seconds, _ = timed(probes.retrieval_probe, dataset, probes.Retrieval(max_queries=queries), compute=ON_CPU)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - features.nbytes, seconds


def memory(scale: float, queries: int = 2000) -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        extra, seconds = pool.submit(peak_beyond_data, count := round(1_000_000 * scale), queries).result()
    print(
        f"retrieval, {queries:,} queries in {count:,} x 768: {seconds:.0f} s, peak {extra / 1e9:.2f} GB beyond the data"
    )


def divergence(joint: Any, points: np.ndarray) -> float:
    """KL(P || Q), which t-SNE minimises."""
    joint, points = joint.tocoo(), np.asarray(points, float)
    every = torch.from_numpy(points)
    total = sum(float((1 / (1 + torch.cdist(block, every) ** 2)).sum()) for block in every.split(256)) - len(points)
    near = 1 / (1 + np.square(points[joint.row] - points[joint.col]).sum(1))
    return float((joint.data * np.log(joint.data.clip(1e-30) * total / near)).sum())


def tsne(count: int, peers: tuple[str, ...]) -> None:
    """All get the same rows, perplexity, number of iterations and cores, and a random start."""
    features, labels = correlated(count, 768, classes=8, gap=0.6)
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    settings = probes.Tsne(points=count)
    ours, result = timed(probes.tsne_probe, probes.from_arrays(features, labels), settings, compute=ON_CPU)
    joint = affinities(torch.from_numpy(features), settings.perplexity)
    print(f"t-SNE, {count:,} x 768: {ours:.1f} s, KL {divergence(joint, result.layouts['features'].points):.3f}")
    shared = {"perplexity": settings.perplexity, "n_jobs": usable_cores(), "random_state": 0}
    for peer in peers:
        if peer == "scikit-learn":
            fit = TSNE(init="random", max_iter=settings.iterations, **shared).fit_transform
        elif find_spec("openTSNE"):
            import openTSNE

            fit = openTSNE.TSNE(initialization="random", n_iter=settings.iterations - 250, **shared).fit
        else:
            print("  openTSNE is not installed")
            continue
        seconds, points = timed(fit, features)
        print(f"  {peer} {seconds:.1f} s, KL {divergence(joint, points):.3f}: {seconds / ours:.1f}x as fast")


CASES: dict[str, Callable[[float], None]] = {
    "linear": linear,
    "linear-tight": lambda scale: linear(scale, 1e-5),
    "retrieval": retrieval,
    "memory": memory,
    "tsne-small": lambda scale: tsne(round(2500 * scale), ("openTSNE", "scikit-learn")),
    "tsne-large": lambda scale: tsne(round(25_000 * scale), ("openTSNE", "scikit-learn")),
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--scale", type=float, default=1.0, help="the share of each case's rows to use")
    options = parser.parse_args(arguments)
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(unknown)}")
    for case in options.cases or CASES:
        CASES[case](options.scale)


if __name__ == "__main__":
    main()
