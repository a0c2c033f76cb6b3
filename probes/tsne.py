"""The t-SNE probe: a map of a sample of the tiles, on which classes and batch effects show."""

from dataclasses import asdict, replace

import numpy as np
import torch

from slidewise.engine.core.errors import SlidewiseError
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.settings import Protocol
from slidewise.probes.scoring.results import Layout, Result
from slidewise.probes.solvers import backends, rapids
from slidewise.probes.solvers.settings import Compute, Tsne
from slidewise.probes.solvers.tsne_solver import lay_out

MIN_POINTS = 4


def tsne_probe(
    dataset: Dataset, settings: Tsne = Tsne(), protocol: Protocol = Protocol(), compute: Compute = Compute()
) -> Result:
    """Map a random sample of the tiles with t-SNE: the same tiles from the same start for every encoder.

    Args:
        dataset: The tiles, from `from_store` or `from_arrays`.
        settings: The number of tiles and the perplexity.
        protocol: Only its seed is used, since t-SNE needs no labels.
        compute: The device and the libraries to use.
    """
    count = min(settings.points, len(dataset))
    if count < MIN_POINTS:
        raise SlidewiseError(f"t-SNE needs at least {MIN_POINTS} tiles, and there are {count}.")
    device, cuml = backends.choose(compute, "tsne")
    rows = np.sort(np.random.default_rng(protocol.seed).choice(len(dataset), count, replace=False))
    used = replace(settings, perplexity=min(settings.perplexity, (count - 1) / 3))
    method = (
        f"t-SNE of {count:,} of the {len(dataset):,} tiles, L2-normalised, at perplexity {used.perplexity:.3g}, "
        "from a random start. The sizes of clusters and the distances between them mean little."
    )
    result = Result(settings.name, dataset, None, method, asdict(used) | {"seed": protocol.seed})
    result.details = {"backend": backends.describe(device, "cuML" if cuml else "torch")}
    sample = dataset.take(rows)
    for encoder in dataset.features:
        features = torch.nn.functional.normalize(sample.matrix(encoder, torch.device(device)))
        points = (rapids.lay_out if cuml else lay_out)(features, used, protocol.seed)
        result.layouts[encoder] = Layout(rows, points)
    return result
