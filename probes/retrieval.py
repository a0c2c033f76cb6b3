"""The retrieval probe: do a tile's nearest tiles, from other patients, share its class?"""

from dataclasses import asdict
from itertools import combinations

import numpy as np
import torch

from slidewise.engine.core.progress import Notice
from slidewise.kernels.topk import Backend, read_rows, top_k
from slidewise.probes.cohort import splits
from slidewise.probes.cohort.dataset import Dataset, Selection, memory_bytes
from slidewise.probes.cohort.settings import Protocol
from slidewise.probes.cohort.splits import Design
from slidewise.probes.scoring import metrics
from slidewise.probes.scoring.intervals import Estimate, over_groups
from slidewise.probes.scoring.results import Neighbours, Result, Row
from slidewise.probes.settings import Compute, Retrieval
from slidewise.probes.solvers import backends

QUERY_BYTES = 128 << 20  # of the queries searched in one pass over the database
GPU_MEMORY_PARTS = 32  # on a GPU, where each pass uploads the database again, they take one such part of its memory
COPY_COSINE = 1 - 1e-6


def retrieval_probe(
    dataset: Dataset, settings: Retrieval = Retrieval(), protocol: Protocol = Protocol(), compute: Compute = Compute()
) -> Result:
    """Find each tile's nearest tiles, and score whether they share its class.

    With a supplied split, the test tiles search the training tiles. Otherwise each tile searches all tiles outside
    its own patient or slide.

    Args:
        dataset: The tiles, from `from_store` or `from_arrays`.
        settings: The numbers of nearest tiles, and the greatest number of queries.
        protocol: Which tiles train, and which are scored.
        compute: The device and the libraries to use.
    """
    dataset.check_classes()
    plan = splits.design(dataset, protocol)
    ks = sorted(set(settings.ks))
    device, search = backends.choose_search(compute)
    queries = plan.supplied.test if plan.supplied else np.arange(len(dataset))
    among = "the train tiles" if plan.supplied else f"all tiles, less the query's own {plan.unit}"
    method = f"Exact search by cosine among {among}; equal scores come in order of row."
    result = Result(settings.name, dataset, plan, method, asdict(settings) | asdict(protocol))
    if len(queries) > settings.max_queries:
        result.method += f" The queries are a random {settings.max_queries:,} of {len(queries):,}."
        queries = np.sort(np.random.default_rng(protocol.seed).choice(queries, settings.max_queries, replace=False))

    truth = dataset.labels.codes[queries]
    groups = plan.groups[queries]
    successes = {}
    of_class = {None: np.arange(len(queries))} | {
        dataset.labels.names[code]: np.flatnonzero(truth == code) for code in np.unique(truth)
    }
    for encoder in dataset.features:
        found = result.neighbours[encoder] = _search(dataset, encoder, plan, queries, ks[-1], device, search)
        classes = np.where(found.rows < 0, -1, dataset.labels.codes[found.rows])
        successes[encoder] = {name: hit for k in ks for name, hit in metrics.retrieval(truth, classes, k).items()}
        for metric, hits in successes[encoder].items():
            rows = [
                Row(encoder, metric, over_groups(hits[own], groups[own], plan.unit), label=label)
                for label, own in of_class.items()
            ]
            macro = Estimate(float(np.mean([row.value.mean for row in rows[1:]])))
            result.rows += [rows[0], Row(encoder, f"macro_{metric}", macro), *rows[1:]]
        if copies := int((found.scores[:, 0] > COPY_COSINE).sum()):
            text = f"To {encoder}, {copies:,} queries have a copy in the database: are tiles repeated?"
            result.warnings.append(Notice("repeated-tiles", text))
    for (one, these), (other, those) in combinations(successes.items(), 2):
        for metric in these:
            gain = over_groups(these[metric].astype(float) - those[metric], groups, plan.unit)
            result.differences.append(Row(one, metric, gain, minus=other))

    result.warnings += splits.lone_classes(dataset.labels, plan)
    if short := int((found.rows[:, -1] < 0).sum()):
        text = f"{short:,} queries have under {ks[-1]} tiles to find, and are scored on those."
        result.warnings.append(Notice("few-neighbours", text))
    result.details = {"backend": backends.describe(device, search.replace("faiss", "FAISS")), "queries": len(queries)}
    return result


def _search(
    dataset: Dataset, encoder: str, plan: Design, queries: np.ndarray, k: int, device: torch.device, search: Backend
) -> Neighbours:
    dataset.check_finite(encoder)
    matrix = dataset.features[encoder]
    groups = torch.from_numpy(plan.groups)
    database = Selection(matrix, plan.supplied.train) if plan.supplied else matrix
    room = memory_bytes(device) // GPU_MEMORY_PARTS if device.type == "cuda" else QUERY_BYTES
    step = max(1, room // (4 * (matrix.shape[1] + 8 * k)))
    hits = [
        top_k(
            read_rows(matrix, rows).to(device), database, k, None if plan.supplied else (groups[rows], groups), search
        )
        for rows in np.array_split(queries, -(-len(queries) // step))
    ]
    scores, rows = (torch.cat(parts).cpu().numpy() for parts in zip(*hits, strict=True))
    return Neighbours(queries, np.append(plan.supplied.train, -1)[rows] if plan.supplied else rows, scores)
