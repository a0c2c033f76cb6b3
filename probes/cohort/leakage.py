"""The one leak check: which rows belong together, and whether a split divides them."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import some
from slidewise.engine.inputs.splits import SPLITS
from slidewise.probes.cohort.table import Categorical, Cohort, Unit

AnyCohort = TypeVar("AnyCohort", bound=Cohort)


def connected(left: np.ndarray, right: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` nodes, the lowest node that the links between `left` and `right` join it to."""
    if np.array_equal(left, right):
        return np.arange(count)
    from scipy import sparse  # slow to import, and a search seldom needs it

    graph = sparse.coo_array((np.ones(len(left), bool), (left, right)), (count, count))
    components = sparse.csgraph.connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]


def groups_of(cohort: Cohort, unit: Unit = "patient") -> np.ndarray:
    """(N,): a number for each row, from 0. Rows with one number must stay on one side of a split by `unit`.

    Groups are numbered in the order of their first rows, so a seeded split does not depend on how ids are spelt.
    """
    ids = {
        "patient": [cohort.patients, cohort.slides, cohort.copies],
        "slide": [cohort.slides, cohort.copies],
        "tile": [],
    }[unit]
    return _linked(cohort, ids)


def site_groups_of(cohort: Cohort) -> np.ndarray:
    """As `groups_of`, with each site whole. Two sites that share a patient are one group."""
    return _linked(cohort, [cohort.sites, cohort.patients, cohort.slides, cohort.copies])


def _linked(cohort: Cohort, ids: Sequence[Categorical]) -> np.ndarray:
    rows = [np.empty(0, int)]
    nodes = [np.empty(0, int)]
    node_count = len(cohort)
    for column in ids:
        named = np.flatnonzero(column.codes >= 0)
        rows.append(named)
        nodes.append(node_count + column.codes[named])
        node_count += len(column.names)
    first_rows = connected(np.concatenate(rows), np.concatenate(nodes), node_count)[: len(cohort)]
    return np.unique(first_rows, return_inverse=True)[1]


def with_their_groups(cohort: Cohort, marked: np.ndarray) -> np.ndarray:
    """(N,) bool: the marked rows, and all that share a patient, a slide or a file with one of them."""
    if not marked.any():
        return marked
    groups = groups_of(cohort)
    return np.bincount(groups, marked)[groups] > 0


def check_no_leak(cohort: Cohort, splits: Categorical, name: str = "The supplied split") -> None:
    """Refuse `splits` if it puts a patient, a slide or a copy of one in more than one of train, val and test."""
    groups = groups_of(cohort)
    sides = np.zeros(groups.max() + 1, int)
    for split in splits.names:
        sides[np.unique(groups[splits.rows(split)])] += 1
    leaking = cohort.take(np.flatnonzero(sides[groups] > 1))
    if not len(leaking):
        return
    unnamed = leaking.slides.take(np.flatnonzero(leaking.patients.codes < 0))
    message = f"{name} leaks. On more than one side of it: {some([*leaking.patients.names, *unnamed.names], 20)}."
    copied = leaking.slides.take(np.flatnonzero(leaking.copies.codes >= 0)).names
    if copied:
        message += f" These slides are stored under more than one id: {some(copied, 20)}."
    if cohort.split_in_paths:
        message += " The split comes from folders and names: --split-column none sets it aside."
    message += "".join(f" {source}" for source in cohort.sources if "--patient-pattern" in source)
    raise SlidewiseError(message)


def rest_as_train(cohort: AnyCohort) -> AnyCohort:
    """For a split that names only val or test: every row that shares nothing with those is train."""
    codes = np.array([*map(SPLITS.index, cohort.splits.names), -1])[cohort.splits.codes]  # 0 is train
    codes[~with_their_groups(cohort, codes > 0)] = 0
    return replace(cohort, splits=Categorical(codes, SPLITS).take(np.arange(len(cohort))))


def spare_copies(contents: Sequence[Hashable | None], splits: Iterable[str | None]) -> list[int]:
    """The rows to leave out so that identical files are used once. Of each, the one that is held out most stays.

    Args:
        contents: For each row, a value that only its copies share, or None if it is known to have none.
        splits: Each row's split, if it has one.
    """
    ranks = [SPLITS.index(split) if split else -1 for split in splits]
    kept: dict[Hashable, int] = {}
    spare = []
    for row in sorted(range(len(ranks)), key=lambda row: -ranks[row]):
        if contents[row] is not None and kept.setdefault(contents[row], row) != row:
            spare.append(row)
    return sorted(spare)
