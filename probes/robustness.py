"""The robustness probe: does the class or the site decide which tiles are near? (de Jong et al. 2025)"""

from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import some
from slidewise.kernels.topk import top_k
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.leakage import groups_of
from slidewise.probes.cohort.overlap import overlap_warnings
from slidewise.probes.cohort.settings import Protocol
from slidewise.probes.cohort.splits import Split, missing_ids, stratified_folds
from slidewise.probes.scoring.intervals import Resamples, ratio
from slidewise.probes.scoring.results import Result
from slidewise.probes.scoring.rows import Scored, add_scored, score_rows
from slidewise.probes.solvers import backends
from slidewise.probes.solvers.linear_model import logits
from slidewise.probes.solvers.logistic import fit_logistic
from slidewise.probes.solvers.settings import Compute, Linear, Robustness

MIN_TILES = 10  # of a class at a site, for that pair to take part
FOLDS = 5  # of the linear probe of the site


def robustness_probe(
    dataset: Dataset, settings: Robustness = Robustness(), protocol: Protocol = Protocol(), compute: Compute = Compute()
) -> Result:
    """Find each encoder's robustness index, and how well a linear probe tells the site from its features.

    Among each tile's nearest tiles from other patients, SO counts those of the same class and another site, and OS
    those of another class and the same site. The index is SO / (SO + OS).

    Args:
        dataset: The tiles, from `from_store` or `from_arrays`, with their sites.
        settings: The number of nearest tiles, and the size of the sample.
        protocol: Only its seed is used, since no class is learnt.
        compute: The device and the libraries to use.
    """
    sample = dataset.take(balanced_rows(dataset, settings.sample, protocol.seed))
    unit = sample.unit
    groups = groups_of(sample, unit)
    if not groups.any():
        raise SlidewiseError(f"All tiles are from one {unit}, so none has a neighbour from another.")
    labels, sites = sample.labels.codes, sample.sites.codes
    class_count, site_count = len(sample.labels.names), len(sample.sites.names)
    device, search = backends.choose_search(compute)
    folds = stratified_folds(sites, None if unit == "tile" else groups, FOLDS, protocol.seed)
    resamples = Resamples(groups, unit, seed=protocol.seed)
    rows = np.arange(len(sample))

    scored = {}
    counts = {}
    for encoder in sample.features:
        features = sample.matrix(encoder, torch.device(device))
        own = torch.from_numpy(groups)
        nearest = top_k(features, features, settings.neighbours, (own, own), search).indices.cpu().numpy()
        same_class = labels[nearest] == labels[:, None]
        same_site = sites[nearest] == sites[:, None]
        kinds = np.stack([same_class & ~same_site, same_site & ~same_class], 2) & (nearest >= 0)[..., None]
        by_class, by_site = resamples.sums(rows, kinds.sum(1)).T
        counts[encoder] = {"SO": int(by_class[0]), "OS": int(by_site[0])}
        index = resamples.score(ratio(by_class, by_class + by_site))
        told, converged = _predicted_sites(features, sites, folds)
        accuracy = resamples.share(rows, told == sites)
        found = score_rows(encoder, {("robustness_index", None): index})
        found += score_rows(encoder, {("site_probe_accuracy", None): accuracy}, converged=converged)
        paired = {"robustness_index": index} | ({"site_probe_accuracy": accuracy} if converged else {})
        scored[encoder] = Scored(found, paired)

    chance = _chance(labels, sites, groups)
    method = (
        f"A sample of {len(sample):,} tiles has equally many of each of {class_count} classes at each of {site_count} "
        f"sites. Among each tile's {settings.neighbours} nearest from other {unit}s, SO counts those of the same class "
        "and another site, and OS those of another class and the same site. The index is SO / (SO + OS): near 1 the "
        f"class decides what is near, and near 0 the site does. Random features would score about {chance:.2f}. "
        f"The linear probe of the site is cross-validated by {unit}; its accuracy by chance is {1 / site_count:.2f}."
    )
    result = Result(settings.name, dataset, None, method, asdict(settings) | {"seed": protocol.seed})
    result.pooling = "The counts of all tiles are added up."
    add_scored(result, scored)
    result.details = {
        "backend": backends.describe(device, search.replace("faiss", "FAISS")),
        "tiles": len(sample),
        "classes": sample.labels.names,
        "sites": sample.sites.names,
        "counts": counts,
        "chance": chance,
    }
    result.warnings = [*_warnings(dataset, sample, counts), *overlap_warnings(sample, rows)]
    return result


def balanced_rows(dataset: Dataset, most: int, seed: int) -> np.ndarray:
    """Equally many random tiles of each class at each site, for as many classes and sites as all have enough."""
    dataset.check_classes()
    if len(dataset.sites.names) < 2:
        known = f"all tiles are from {dataset.sites.names[0]}" if dataset.sites.names else "none is known"
        raise SlidewiseError(f"The robustness probe compares sites, and {known}: name their column with --site-column.")
    site_count = len(dataset.sites.names)
    cells = np.where(_at_shared_site(dataset), dataset.labels.codes * site_count + dataset.sites.codes, -1)
    sizes = np.bincount(cells[cells >= 0], minlength=len(dataset.labels.names) * site_count)
    classes, sites = _full_grid(sizes.reshape(-1, site_count) >= MIN_TILES)
    chosen = (classes[:, None] * site_count + sites).ravel()
    each = min(sizes[chosen].min(), max(MIN_TILES, most // len(chosen)))
    rng = np.random.default_rng(seed)
    return np.sort(np.concatenate([rng.choice(np.flatnonzero(cells == cell), each, replace=False) for cell in chosen]))


def _at_shared_site(dataset: Dataset) -> np.ndarray:
    """(N,) bool: the rows whose site has other patients. A site's only patient has no neighbour of that site."""
    sites = dataset.sites.codes
    return (sites >= 0) & (_alike(sites) > _alike(sites, groups_of(dataset, dataset.unit)))


def _chance(labels: np.ndarray, sites: np.ndarray, groups: np.ndarray) -> float:
    """The index if each tile's neighbours were drawn at random from the other patients."""

    def of_others(*columns: np.ndarray) -> np.ndarray:
        return (_alike(*columns) - _alike(*columns, groups)) / (len(groups) - _alike(groups))

    both = of_others(labels, sites)
    by_class = (of_others(labels) - both).sum()
    by_site = (of_others(sites) - both).sum()
    return float(by_class / (by_class + by_site))


def _alike(*columns: np.ndarray) -> np.ndarray:
    """(N,): how many rows have the same codes as each row in all these columns."""
    keys = np.ravel_multi_index([column + 1 for column in columns], [column.max() + 2 for column in columns])
    _, places, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[places]


def _full_grid(has: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Classes and sites with no gap in `has` (classes, sites): the two classes that share most sites, and then more."""
    shared = np.triu(has.astype(int) @ has.T, 1)
    if shared.max() < 2:
        raise SlidewiseError(
            f"The robustness probe needs two sites that both have several patients, and {MIN_TILES} tiles of the same "
            "two classes, and there are none. Where the site goes with the class, no probe can tell which of them the "
            "features show."
        )
    classes = list(np.unravel_index(shared.argmax(), shared.shape))
    while len(classes) < len(has):
        sites = has[classes].all(0)
        remaining = (has & sites).sum(1)
        remaining[classes] = 0
        if remaining.max() < 2 or remaining.max() * (len(classes) + 1) < sites.sum() * len(classes):
            break
        classes.append(remaining.argmax())
    return np.sort(classes), np.flatnonzero(has[classes].all(0))


def _predicted_sites(features: Tensor, sites: np.ndarray, folds: list[Split]) -> tuple[np.ndarray, bool]:
    """Each tile's site by a linear probe that did not see its patient, and whether all the fits converged."""
    targets = torch.as_tensor(sites, device=features.device)
    models = fit_logistic(features, targets, [train for train, _ in folds], Linear(tolerance=1e-5))
    predicted = np.empty_like(sites)
    for model, (_, test) in zip(models, folds, strict=True):
        predicted[test] = logits([model], features[test])[0].argmax(1).cpu().numpy()
    return predicted, all(model.converged for model in models)


def _warnings(dataset: Dataset, sample: Dataset, counts: dict[str, dict[str, int]]) -> list[str]:
    found = missing_ids(sample, sample.unit)
    if sample.unit == "tile":
        found.append("There are no patient or slide ids, so tiles of one slide can be each other's neighbours.")
    for things, whole, used in (("classes", dataset.labels, sample.labels), ("sites", dataset.sites, sample.sites)):
        lost = [name for name in whole.names if name not in used.names]
        if lost:
            text = f"The robustness probe leaves out the {things} {some(lost)}: it needs each class, and several "
            text += "patients, at each site."
            found.append(Notice("unbalanced-sites", text))
    for encoder, own in counts.items():
        if not any(own.values()):
            text = f"{encoder} has no index: no neighbour differs in only its class or its site. Raise --neighbours."
            found.append(Notice("no-robustness-index", text))
    return found
