"""The retrieval probe: do a tile's nearest tiles, or a slide's nearest slides, from other patients share its class?"""

from dataclasses import asdict, replace
from functools import partial

import numpy as np

from slidewise.engine.core.progress import Notice
from slidewise.kernels.arrays import ArrayDevice, device_type, on_device, on_host
from slidewise.kernels.topk import Backend, top_k
from slidewise.probes.cohort import splits
from slidewise.probes.cohort.by_slide import SlideMeans, by_slide
from slidewise.probes.cohort.dataset import Dataset, Selection, memory_bytes
from slidewise.probes.cohort.settings import Protocol
from slidewise.probes.cohort.splits import Design
from slidewise.probes.scoring import metrics
from slidewise.probes.scoring.classes import ScoreKey
from slidewise.probes.scoring.intervals import Resamples, Score, known_mean, ratio
from slidewise.probes.scoring.results import Neighbours, Result
from slidewise.probes.scoring.rows import Scored, add_by_site, add_scored, add_site_baseline, score_rows
from slidewise.probes.solvers import backends
from slidewise.probes.solvers.settings import MOSAIC_TILES, Compute, Retrieval

QUERY_BYTES = 128 << 20  # of the queries searched in one pass over the database
GPU_MEMORY_PARTS = 32  # on a GPU, where each pass uploads the database again, they take one such part of its memory
COPY_COSINE = 1 - 1e-6


def retrieval_probe(
    dataset: Dataset, settings: Retrieval = Retrieval(), protocol: Protocol = Protocol(), compute: Compute = Compute()
) -> Result:
    """Find each tile's nearest tiles, or each slide's nearest slides, and score whether they share its class.

    With a supplied split, the test set searches the training set. Otherwise each query searches everything outside
    its own patient or slide, or outside its site where sites are kept apart.

    Args:
        dataset: The tiles, from `from_store` or `from_arrays`.
        settings: Tiles or slides, the numbers of neighbours, and the greatest number of queries.
        protocol: What is searched, and what the queries are.
        compute: The device and the libraries to use.
    """
    dataset.check_classes()
    things = f"{settings.level}s"
    if settings.level == "slide":
        dataset = by_slide(dataset)
        protocol = replace(protocol, split="slide") if protocol.split == "random" else protocol
    plan = splits.design(dataset, protocol, things)
    ks = sorted(set(settings.ks))
    device, search = backends.choose_search(compute)
    queries = plan.supplied.test if plan.supplied else np.arange(len(dataset))
    result = Result(settings.name, dataset, plan, _method(settings, plan), asdict(settings) | asdict(protocol))
    result.things = things
    result.pooling = "Each score is a share of all the queries."
    if len(queries) > settings.max_queries:
        result.method += f" The queries are a random {settings.max_queries:,} of {len(queries):,}."
        queries = np.sort(np.random.default_rng(protocol.seed).choice(queries, settings.max_queries, replace=False))

    resamples = Resamples(plan.groups, plan.unit, queries, protocol.seed)
    scored = {}
    for encoder in dataset.features:
        if settings.distance == "yottixel":
            found = _search_mosaics(dataset, encoder, plan, queries, ks[-1], device)
        else:
            found = _search(dataset, encoder, plan, queries, ks[-1], device, search)
        result.neighbours[encoder] = found
        classes = np.where(found.rows < 0, -1, dataset.labels.codes[found.rows])
        truth = dataset.labels.codes[queries]
        hits = {metric: hit for k in ks for metric, hit in metrics.retrieval(truth, classes, k).items()}
        scores = _scores(dataset, resamples, queries, hits)
        paired = {metric: scores[metric, None] for metric in hits}
        scored[encoder] = Scored(score_rows(encoder, scores), paired)
        add_by_site(result, plan, queries, encoder, partial(_shares, queries, hits))
        copies = int((found.scores[:, 0] > COPY_COSINE).sum())
        if copies:
            text = f"To {encoder}, {copies:,} queries have a copy in the database: are {things} repeated?"
            result.warnings.append(Notice("repeated-tiles", text))
    add_scored(result, scored)
    add_site_baseline(result, plan)

    result.warnings += splits.lone_classes(dataset.labels, plan)
    short = int((found.rows[:, -1] < 0).sum())
    if short:
        text = f"{short:,} queries have under {ks[-1]} {things} to find, and are scored on those."
        result.warnings.append(Notice("few-neighbours", text))
    library = "torch" if settings.distance == "yottixel" else search.replace("faiss", "FAISS")
    result.details = {"backend": backends.describe(device, library), "queries": len(queries)}
    return result


def _method(settings: Retrieval, plan: Design) -> str:
    if settings.level == "tile":
        measure = "cosine"
    elif settings.distance == "mean":
        measure = "the cosine of the slides' mean features"
    else:
        measure = f"Yottixel's median cosine between {MOSAIC_TILES} representative tiles of each slide"
    among = f"all {settings.level}s, less the query's own {plan.kept_apart}"
    if plan.supplied:
        among = f"the train {settings.level}s"
    return f"Exact search by {measure} among {among}; equal scores come in order of row."


def _scores(
    dataset: Dataset, resamples: Resamples, queries: np.ndarray, hits: dict[str, np.ndarray]
) -> dict[ScoreKey, Score]:
    """Each metric's share of all queries, its mean over the classes, and its share of each class's queries."""
    labels = dataset.labels.take(queries)
    count = len(labels.names)
    patients = [resamples.groups_in(queries[labels.codes == code]) for code in range(count)]
    scores: dict[ScoreKey, Score] = {}
    for metric, hit in hits.items():
        missed, found = np.split(resamples.tally(queries, labels.codes + count * hit, 2 * count).astype(float), 2)
        shares = ratio(found, found + missed)
        scores[metric, None] = resamples.share(queries, hit)
        balanced = min(resamples.count, count * min(patients))
        scores[f"macro_{metric}", None] = resamples.score(known_mean(shares), trials=balanced)
        for name, values, trials in zip(labels.names, shares, patients, strict=True):
            scores[metric, name] = resamples.score(values, trials=trials)
    return scores


def _shares(
    queries: np.ndarray, hits: dict[str, np.ndarray], resamples: Resamples, own: np.ndarray
) -> dict[str, Score]:
    return {metric: resamples.share(queries[own], hit[own]) for metric, hit in hits.items()}


def _search_mosaics(
    dataset: Dataset, encoder: str, plan: Design, queries: np.ndarray, k: int, device: ArrayDevice
) -> Neighbours:
    import torch

    from slidewise.probes.solvers.mosaics import mosaic, nearest_mosaics

    dataset.check_finite(encoder)
    slides = dataset.features[encoder]
    assert isinstance(slides, SlideMeans)
    mosaics = torch.stack([mosaic(slides.tiles, rows) for rows in slides.members]).to(device)
    groups = torch.from_numpy(plan.blocks)
    if plan.supplied:
        scores, rows = nearest_mosaics(mosaics[queries], mosaics[plan.supplied.train], k, None)
        return Neighbours(queries, np.append(plan.supplied.train, -1)[rows.numpy()], scores.numpy())
    scores, rows = nearest_mosaics(mosaics[queries], mosaics, k, (groups[queries], groups))
    return Neighbours(queries, rows.numpy(), scores.numpy())


def _search(
    dataset: Dataset, encoder: str, plan: Design, queries: np.ndarray, k: int, device: ArrayDevice, search: Backend
) -> Neighbours:
    matrix = dataset.features[encoder]
    if isinstance(matrix, SlideMeans):  # every tile would be read again at each pass
        matrix = dataset.matrix(encoder, device)
    else:
        dataset.check_finite(encoder)
    database = Selection(matrix, plan.supplied.train) if plan.supplied else matrix
    room = memory_bytes(device) // GPU_MEMORY_PARTS if device_type(device) == "cuda" else QUERY_BYTES
    step = max(1, room // (4 * (matrix.shape[1] + 8 * k)))
    hits = []
    for rows in np.array_split(queries, -(-len(queries) // step)):
        groups = None if plan.supplied else (plan.blocks[rows], plan.blocks)
        hits.append(top_k(on_device(matrix[rows], device), database, k, groups, search))
    scores = np.concatenate([on_host(each.scores) for each in hits])
    rows = np.concatenate([on_host(each.indices) for each in hits])
    return Neighbours(queries, np.append(plan.supplied.train, -1)[rows] if plan.supplied else rows, scores)
