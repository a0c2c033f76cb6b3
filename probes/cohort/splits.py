"""Splits that do not leak: a patient's tiles, or failing that a slide's, stay on one side."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import some
from slidewise.probes.cohort.dataset import Column, Dataset
from slidewise.probes.cohort.overlap import overlap_warnings
from slidewise.probes.cohort.settings import Protocol

Unit = Literal["patient", "slide", "tile"]
OPTIMISTIC = "Tiles of one slide can fall on both sides, so these scores are optimistic for new patients."


class Split(NamedTuple):
    """Row numbers, ascending."""

    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Design:
    """How a dataset is divided, and the words that say so."""

    unit: Unit  # what is kept whole
    groups: np.ndarray  # (N,): the unit of each row, numbered from 0
    supplied: Split | None
    statement: str
    warnings: tuple[str, ...]

    @property
    def kind(self) -> str:
        return "supplied" if self.supplied else "random" if self.unit == "tile" else self.unit


def linked(left: np.ndarray, right: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` nodes, the lowest node that the links between `left` and `right` join it to."""
    graph = sparse.coo_array((np.ones(len(left), bool), (left, right)), (count, count))
    components = sparse.csgraph.connected_components(graph, directed=False)[1] if count else np.empty(0, int)
    return np.unique(components, return_index=True)[1][components]


def group_rows(count: int, columns: Sequence[Column]) -> np.ndarray:
    """Rows that share a name in any of `columns` are one group, and every other row is its own."""
    rows, nodes, size = [np.empty(0, int)], [np.empty(0, int)], count
    for column in columns:
        rows.append(named := np.flatnonzero(column.codes >= 0))
        nodes.append(size + column.codes[named])
        size += len(column.names)
    return np.unique(linked(np.concatenate(rows), np.concatenate(nodes), size)[:count], return_inverse=True)[1]


def merged_patients(patients: Column, recorded: list[str | None]) -> Column:
    """Slides are one patient's if either the tables or the store's records say so."""
    both = Column.of([*(patients[row] for row in range(len(recorded))), *recorded])
    stated, stored = np.split(both.codes, 2)
    pairs = (stated >= 0) & (stored >= 0)
    first = linked(stated[pairs], stored[pairs], len(both.names))
    return Column(np.append(first, -1)[stated], both.names)


def with_their_patients(rows: Mapping[str, np.ndarray], *ids: Column) -> dict[str, np.ndarray]:
    """Each (N,) bool that marks any row, widened to the rows that share a patient or a slide with a marked one."""
    if not (marking := {name: marked for name, marked in rows.items() if marked.any()}):
        return {}
    groups = group_rows(len(ids[0].codes), ids)
    return {name: np.bincount(groups, marked)[groups] > 0 for name, marked in marking.items()}


def design(dataset: Dataset, protocol: Protocol) -> Design:
    patients, slides = dataset.patients, dataset.slides
    known: Unit = "patient" if patients.names else "slide" if slides.names else "tile"
    unit: Unit = known if protocol.split == "auto" else "tile" if protocol.split == "random" else protocol.split
    if unit != "tile" and not (patients if unit == "patient" else slides).names:
        raise SlidewiseError(f"A split by {unit} needs their ids: give a table with a column {unit}_id.")
    groups = group_rows(len(dataset), {"patient": [patients, slides], "slide": [slides], "tile": []}[unit])
    cautions = []
    if unit != "tile" and (unnamed := int(((patients if unit == "patient" else slides).codes < 0).sum())):
        cautions.append(f"{unnamed:,} tiles have no {unit} id; each of their slides or patches counts as a {unit}.")
    if unit == "slide":
        cautions.append("Slides are kept apart, not patients: a patient with several slides can be on both sides.")

    if protocol.split == "auto" and (supplied := _supplied(dataset, groups, protocol, cautions)):
        if unit == "tile":
            cautions.append("There are no patient or slide ids, so the supplied split could not be checked for leaks.")
        statement = (
            f"The supplied split: {len(supplied.train):,} train tiles, and {len(supplied.test):,} "
            f"{dataset.splits[supplied.test[0]]} tiles that are scored."
        )
        cautions += overlap_warnings(dataset, supplied.test)
        checked = f" No {unit} is on both sides." * (unit != "tile")
        return Design(unit, groups, supplied, statement + checked, tuple(cautions))
    if protocol.score_on == "val":
        raise SlidewiseError("--score-on val needs a supplied split with train and val, and --split auto.")
    cautions += overlap_warnings(dataset, np.arange(len(dataset)))
    if protocol.split != "auto" and dataset.splits.names:
        cautions.append(f"The supplied split is ignored, as --split {protocol.split} asks.")
    if unit == "tile":
        why = "as asked" if protocol.split == "random" else "since there are no patient or slide ids"
        return Design(
            unit, groups, None, f"Random patch split of {len(dataset):,} tiles, {why}.", (*cautions, OPTIMISTIC)
        )
    if (count := groups.max() + 1) < 2:
        raise SlidewiseError(f"All tiles are from one {unit}, so none can be held out. --split random mixes them.")
    statement = f"Split by {unit}: {len(dataset):,} tiles of {count:,} {unit}s, and no {unit} is on both sides."
    return Design(unit, groups, None, statement, tuple(cautions))


def _supplied(dataset: Dataset, groups: np.ndarray, protocol: Protocol, cautions: list[str]) -> Split | None:
    parts = dataset.splits
    if not parts.names:
        return None
    scored = "val" if "test" not in parts.names else protocol.score_on
    if not {"train", scored} <= set(parts.names):
        lacking = "train" if "train" not in parts.names else protocol.score_on
        raise SlidewiseError(
            f"The supplied split has no labelled tile in {lacking}, only in {' and '.join(parts.names)}. Mend it, or "
            "set it aside with --split patient, slide or random."
        )
    sides = sum(np.bincount(groups[parts.rows(name)], minlength=groups.max() + 1) > 0 for name in parts.names)
    if len(rows := np.flatnonzero(np.asarray(sides)[groups] > 1)):
        names = dataset.patients.take(rows).names or dataset.slides.take(rows).names
        raise SlidewiseError(f"The supplied split leaks. On more than one side of it: {some(names, 20)}.")
    split = Split(parts.rows("train"), parts.rows(scored))
    if unseen := sorted(set(dataset.labels.take(split.test).names) - set(dataset.labels.take(split.train).names)):
        raise SlidewiseError(f"The supplied split has no train tile of {some(unseen)}, which {scored} holds.")
    if untested := sorted(set(dataset.labels.take(split.train).names) - set(dataset.labels.take(split.test).names)):
        cautions.append(
            f"The supplied split has no {scored} tile of {some(untested)}. "
            "Means over the classes leave those out, and the others' precision is optimistic."
        )
    if unused := len(dataset) - len(split.train) - len(split.test):
        cautions.append(f"{unused:,} tiles are in neither train nor {scored}, and are not used.")
    return split


def draw(labels: np.ndarray, plan: Design, fractions: Sequence[float], seed: Sequence[int]) -> list[Split]:
    """One stratified draw: for each fraction, that share of every class, and at least one row of it.

    Without a supplied split, whole groups are taken until they hold the share, and the other groups are the test.
    """
    rng = np.random.default_rng(seed)
    pool = rng.permutation(plan.supplied.train if plan.supplied else len(labels))
    by_class = sorted(filter(len, (pool[labels[pool] == code] for code in range(labels.max() + 1))), key=len)
    rank = rng.permutation(plan.groups.max() + 1)[plan.groups]
    queues = [np.sort(rank[rows]) for rows in by_class]  # each class's groups in the order of taking, once a row
    held = None if plan.supplied else _held_out(queues, plan)
    splits = []
    for fraction in fractions:
        shares = [max(1, round(fraction * len(rows))) for rows in by_class]
        if held is None:
            taken = np.ones(rank.max() + 1, bool)
        else:
            taken = np.zeros_like(held)
            for queue, share in zip(queues, shares, strict=True):
                wanted = max(0, share - int(taken[queue].sum()))
                taken[queue[~(taken | held)[queue]][:wanted]] = True
        train = [rows[taken[rank[rows]]][:share] for rows, share in zip(by_class, shares, strict=True)]
        test = plan.supplied.test if plan.supplied else np.flatnonzero(~taken[rank])
        splits.append(Split(np.sort(np.concatenate(train)), test))
    return splits


def _held_out(queues: list[np.ndarray], plan: Design) -> np.ndarray:
    """Groups that never train, so that each class is tested wherever it can be both learnt and tested."""
    held = np.zeros(plan.groups.max() + 1, bool)
    for queue in queues:
        if not held[queue].any():
            left = [other[~held[other]] for other in queues]
            needed = [groups[0] for groups in left if groups[0] == groups[-1]]
            held[queue[~np.isin(queue, needed)][-1:]] = True
    if not held.any():
        raise SlidewiseError(f"Too few {plan.unit}s: holding any one out would leave a class with nothing to train on.")
    return held


def folds(labels: np.ndarray, plan: Design, count: int, seed: int) -> list[Split]:
    """Stratified folds of whole groups: fewer than `count` if need be. A supplied split is the one fold."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    if plan.supplied:
        return [plan.supplied]
    groups = np.random.default_rng(seed).permutation(plan.groups.max() + 1)[plan.groups]
    if (count := min(count, int(groups.max()) + 1, int(np.bincount(labels).max()))) < 2:
        raise SlidewiseError("Cross-validation needs a class with at least two tiles.")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # rare classes are reported by the caller
        if plan.unit == "tile":
            found = list(StratifiedKFold(count, shuffle=True, random_state=seed).split(labels, labels))
        else:
            found = list(StratifiedGroupKFold(count).split(labels, labels, groups))
    return [Split(train, test) for train, test in found if len(test)]


def lone_classes(labels: Column, plan: Design) -> list[str]:
    """A warning on the classes that lie within one group, and so cannot be both learnt and tested."""
    pairs = np.unique(plan.groups * len(labels.names) + labels.codes)
    counts = np.bincount(pairs % len(labels.names), minlength=len(labels.names))
    lone = [name for name, count in zip(labels.names, counts, strict=True) if count == 1]
    text = f"Only one {plan.unit} has the class {some(lone)}, so it cannot be both learnt and tested."
    return [text] if lone and not plan.supplied else []
