"""Samples for the probes that cannot hold every tile."""

import numpy as np

from slidewise.engine.core.progress import Notice
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.splits import Design


def sampled(dataset: Dataset, plan: Design, most: int, seed: int) -> tuple[Dataset, Design]:
    """At most `most` tiles with the classes in proportion: in all, or on each side of a supplied split."""
    rng = np.random.default_rng(seed)
    sides = plan.supplied or [np.arange(len(dataset))]
    rows = np.sort(np.concatenate([side[_by_class(dataset.labels.codes[side], most, rng)] for side in sides]))
    return dataset.take(rows), plan.take(rows)


def _by_class(labels: np.ndarray, most: int, rng: np.random.Generator) -> np.ndarray:
    """Every class keeps at least one row."""
    if len(labels) <= most:
        return np.arange(len(labels))
    members = [np.flatnonzero(labels == code) for code in np.unique(labels)]
    share = (most - len(members)) / len(labels)
    return np.concatenate([rng.choice(rows, 1 + int(share * len(rows)), replace=False) for rows in members])


def sample_notice(probe: str, sample: Dataset, dataset: Dataset, why: str) -> Notice:
    """What the report says of a probe's sample. `why` completes a sentence after "since"."""
    size = f"{len(sample):,} of the {len(dataset):,} tiles"
    return Notice("sampled", f"{probe} uses a random sample of {size}, with the classes in proportion, since {why}.")
