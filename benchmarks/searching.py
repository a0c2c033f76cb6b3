"""Time the archive index beside bare FAISS, on synthetic features: `python -m benchmarks.searching`.

Each step runs in a process of its own. Recall is counted against FAISS's flat index, on queries of its own.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import last_json
from slidewise.engine import Store
from slidewise.probes import search
from tests.support.feature_files import corner, put_slide

WIDTH, SLIDE_TILES, CLUSTERS, CLUSTERS_A_SLIDE = 768, 4000, 2000, 30
QUERIES, K, RECALL = 300, 10, 0.95


def make(folder: Path, slides: int, decay: float) -> None:
    """A tile is a common mean, its cluster's centre, its slide's tint and noise as large as the centres' spread.

    All four have variance i ** -decay along axis i of a random basis, so clusters overlap. Two slides share a patient.
    """
    rng = np.random.default_rng(0)
    spread = np.arange(1, WIDTH + 1)[:, None] ** (-decay / 2)
    basis = (spread * np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0]).astype(np.float32)
    centres = (rng.normal(size=WIDTH) + rng.normal(size=(CLUSTERS, WIDTH))).astype(np.float32)
    for slide in range(slides):
        present = rng.choice(CLUSTERS, CLUSTERS_A_SLIDE, replace=False)
        tiles = centres[rng.choice(present, SLIDE_TILES, p=rng.dirichlet(np.ones(CLUSTERS_A_SLIDE)))]
        tiles += rng.standard_normal(tiles.shape, np.float32) + 0.4 * rng.standard_normal(WIDTH, np.float32)
        put_slide(folder / "store", f"{slide:05d}", tiles @ basis, f"patient {slide // 2}")


def queries(slides: int) -> np.ndarray:
    return np.random.default_rng(1).choice(slides * SLIDE_TILES, QUERIES, replace=False)


def timed(ask, tiles: np.ndarray, truth: np.ndarray) -> dict:
    """One query at a time. `ask` gives the numbers of a tile's nearest, which may include the tile."""
    seconds, found = [], 0
    for tile, nearest in zip(tiles.tolist(), truth, strict=False):
        began = time.perf_counter()
        answer = ask(tile)
        seconds.append(time.perf_counter() - began)
        found += len(set([each for each in answer if each != tile][:K]) & set(nearest))
    median, slow = np.percentile(seconds, [50, 99]) * 1000
    return {"ms": median, "ms_99": slow, "recall": found / (K * len(seconds))}


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def flat_index(folder: Path):
    import faiss

    files = list(Store(folder / "store").slides())
    flat = faiss.IndexFlatL2(WIDTH)
    flat.codes.resize(len(files) * SLIDE_TILES * WIDTH * 4)  # at once: growing would hold two copies
    flat.ntotal = len(files) * SLIDE_TILES
    rows = faiss.rev_swig_ptr(flat.get_xb(), flat.ntotal * WIDTH).reshape(-1, WIDTH)
    for part, file in zip(np.split(rows, len(files)), files, strict=True):
        part[:] = file.features
    faiss.normalize_L2(rows)
    return flat, rows


def bare_flat(folder: Path, slides: int, decay: float) -> dict:
    import faiss

    before, began = resident(), time.perf_counter()
    flat, rows = flat_index(folder)
    facts = {"build_s": time.perf_counter() - began, "bytes": resident() - before}
    tiles, truth = queries(slides), {}
    distances = [faiss.knn(rows[tiles], part, K + 1) for part in np.split(rows, slides)]
    scores = np.concatenate([each for each, _ in distances], 1)
    numbers = np.concatenate([found + n * SLIDE_TILES for n, (_, found) in enumerate(distances)], 1)
    for case, size in (("tile", 1), ("patient", 2 * SLIDE_TILES)):
        order = np.where(numbers // size == tiles[:, None] // size, np.inf, scores).argsort(1)[:, :K]
        truth[case] = np.take_along_axis(numbers, order, 1)
    np.savez(folder / "truth.npz", **truth)
    return facts | timed(lambda tile: flat.search(rows[tile][None], K + 1)[1][0], tiles[:10], truth["tile"])


def bare_ivfpq(folder: Path, slides: int, decay: float) -> dict:
    """At the quickest setting that reaches the recall on the very queries that it is timed on."""
    import faiss

    before, began = resident(), time.perf_counter()
    flat, rows = flat_index(folder)
    lists = round(1.5 * len(rows) ** 0.5)
    ivf = faiss.index_factory(WIDTH, f"IVF{lists},PQ96np")
    ivf.pq.cp.niter, ivf.pq.cp.max_points_per_centroid, ivf.cp.min_points_per_centroid = 10, 64, 1  # as ours
    ivf.train(rows[np.random.default_rng(0).choice(len(rows), min(len(rows), 32 * lists), replace=False)])
    ivf.pq.sync_transposed_centroids()
    ivf.add(rows)
    refined = faiss.IndexRefine(ivf, flat)
    facts = {"build_s": time.perf_counter() - began, "bytes": resident() - before}
    tiles, truth, tried = queries(slides), np.load(folder / "truth.npz")["tile"], []
    for ivf.nprobe in 2 ** np.arange(2, 9, dtype=object):
        for refined.k_factor in (4, 16, 64):
            tried.append(timed(lambda tile: refined.search(rows[tile][None], K + 1)[1][0], tiles, truth))
        if reached := [each for each in tried if each["recall"] >= RECALL]:
            return facts | min(reached, key=lambda each: each["ms"])
    return facts | tried[-1]


def build(folder: Path, slides: int, decay: float) -> dict:
    began = time.perf_counter()
    report = search.build_index(folder / "store", settings=search.Indexing("compressed"))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {"build_s": time.perf_counter() - began, "peak": peak, "printed": [vars(each) for each in report.recalls]}


def ask(folder: Path, slides: int, decay: float) -> dict:
    """Memory is the growth from before the archive is opened, with its libraries imported, to after all queries."""
    import faiss  # noqa: F401

    opener, truth, results = search.Archive, dict(np.load(folder / "truth.npz")), {}
    before, began = resident(), time.perf_counter()
    archive = opener(folder / "store")
    opened = time.perf_counter() - began
    for case, exclude in (("tile", None), ("patient", "patient")):

        def nearest(tile: int, exclude=exclude) -> list[int]:
            slide, row = divmod(tile, SLIDE_TILES)
            hits = archive.at(f"{slide:05d}", *corner(row), K + (exclude is None), exclude)
            return [int(hit.slide) * SLIDE_TILES + hit.row for hit in hits]

        results[case] = timed(nearest, queries(slides), truth[case])
    return results | {"open_s": opened, "bytes": resident() - before, "process": resident()}


def add(folder: Path, slides: int, decay: float) -> dict:
    """One more slide, like the first. It is taken out again afterwards."""
    store, indexer = Store(folder / "store"), search.build_index
    first = store["00000"].features
    put_slide(store.root, "more", first + 0.05 * np.random.default_rng(2).standard_normal(first.shape, np.float32))
    began, used = time.perf_counter(), time.process_time()
    report = indexer(store)
    facts = {"s": time.perf_counter() - began, "cpu_s": time.process_time() - used, "measured": not report.unmeasured}
    for file in (store.features_path(store.encoders[0], "more"), store.record_path("more")):
        file.unlink()
    indexer(store)
    return facts


STEPS = {step.__name__: step for step in (make, bare_flat, build, ask, add, bare_ivfpq)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.searching", description=__doc__)
    parser.add_argument("--slides", type=int, default=500, help=f"of {SLIDE_TILES} tiles; 500 take 6 GB of disk")
    parser.add_argument("--decay", type=float, default=1.0, help="of the variance by axis; 0 makes all axes alike")
    parser.add_argument("--folder", type=Path, help="keep the store here, for later steps")
    parser.add_argument("--only", nargs="+", choices=STEPS, default=list(STEPS), help="these steps")
    parser.add_argument("--step", choices=STEPS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.step:
        return print(json.dumps(STEPS[options.step](options.folder, options.slides, options.decay)))
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "benchmarks.searching", *sys.argv[1:], f"--folder={options.folder or scratch}"]
        for step in options.only:
            # FAISS's own OpenBLAS does not know newer processors, and is several times slower unless it is told.
            wide = step.startswith("bare") and "avx512f" in Path("/proc/cpuinfo").read_text()
            result = last_json([*command, f"--step={step}"], {"OPENBLAS_CORETYPE": "SkylakeX"} if wide else {})
            if result:
                show(step, result, options.slides * SLIDE_TILES)
    return None


def show(step: str, result: dict, tiles: int) -> None:
    def speed(of: dict) -> str:
        return f"recall@{K} {of['recall']:.3f}, {of['ms']:.1f} ms a query (99% within {of['ms_99']:.1f})"

    if step == "build":
        lines = [f"Slidewise: built in {result['build_s']:.0f} s, with a peak of {result['peak'] / 1e9:.2f} GB"]
        lines += [
            f"  it printed recall {each['recall']:.3f} without the {each['left_out']}" for each in result["printed"]
        ]
    elif step == "add":
        how = "a full measurement" if result["measured"] else "a spot check"
        lines = [f"Slidewise: one slide added in {result['s']:.1f} s ({result['cpu_s']:.1f} s of CPU), with {how}"]
    elif step == "ask":
        lines = [f"Slidewise, without the {case}: {speed(result[case])}" for case in ("tile", "patient")]
        memory = f"{result['bytes'] / tiles:.0f} bytes a tile ({result['process'] / 1e6:.0f} MB in all)"
        lines.append(f"  opened in {result['open_s']:.2f} s; {memory}")
    else:
        name = "FAISS flat" if step == "bare_flat" else "FAISS IVFPQ + refine"
        lines = [
            f"{name}: {speed(result)}, {result['bytes'] / tiles:.0f} bytes a tile, built in {result['build_s']:.0f} s"
        ]
    print("\n".join(lines), flush=True)


if __name__ == "__main__":
    main()
