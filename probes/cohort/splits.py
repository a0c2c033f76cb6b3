"""Splits that do not leak: a patient's tiles, or failing that a slide's, stay on one side."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import counted, some
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.leakage import check_no_leak, groups_of, site_groups_of
from slidewise.probes.cohort.overlap import overlap_warnings
from slidewise.probes.cohort.settings import Protocol
from slidewise.probes.cohort.table import Categorical, Cohort, Unit

OPTIMISTIC = Notice(
    "random_split", "Tiles of one slide can fall on both sides, so these scores are optimistic for new patients."
)


class Split(NamedTuple):
    """Row numbers, ascending."""

    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True)
class Design:
    """How a dataset is divided, and the words that say so."""

    unit: Unit  # what is independent: it is kept whole, and resampled for intervals
    groups: np.ndarray  # (N,): the unit of each row, numbered from 0
    supplied: Split | None
    statement: str
    warnings: tuple[str, ...]
    site_groups: np.ndarray | None = None  # (N,) numbered from 0, where whole sites are kept on one side as well

    @property
    def kept_apart(self) -> str:
        """The largest thing that is on one side only: site, patient, slide or tile."""
        return self.unit if self.site_groups is None else "site"

    @property
    def blocks(self) -> np.ndarray:
        """(N,) numbered from 0: rows with one number are on one side."""
        return self.groups if self.site_groups is None else self.site_groups

    @property
    def kind(self) -> str:
        """supplied, site, patient, slide or random."""
        if self.supplied:
            return "supplied"
        return "random" if self.kept_apart == "tile" else self.kept_apart

    def take(self, rows: np.ndarray) -> "Design":
        """The design of a sample of the dataset. `rows` must be ascending."""

        def renumbered(groups: np.ndarray) -> np.ndarray:
            return np.unique(groups[rows], return_inverse=True)[1]

        supplied = self.supplied and Split(*(np.flatnonzero(np.isin(rows, side)) for side in self.supplied))
        sites = None if self.site_groups is None else renumbered(self.site_groups)
        return replace(self, groups=renumbered(self.groups), supplied=supplied, site_groups=sites)


def design(dataset: Dataset, protocol: Protocol, things: str = "tiles") -> Design:
    """Decide what a probe keeps on one side, and check a supplied split. `things` names the dataset's rows."""
    choices: dict[str, Unit] = {"patient": "patient", "slide": "slide", "random": "tile"}
    unit = choices.get(protocol.split, dataset.unit)
    groups = groups_of(dataset, unit)
    cautions = missing_ids(dataset, unit, things)

    if protocol.split == "auto" and dataset.splits.names:
        supplied = _supplied(dataset, protocol, cautions, things)
        statement = (
            f"The supplied split: {len(supplied.train):,} train {things}, and {len(supplied.test):,} "
            f"{dataset.splits[supplied.test[0]]} {things} that are scored."
        )
        if unit == "tile":
            cautions.append("There are no patient or slide ids, so the supplied split could not be checked for leaks.")
        else:
            statement += f" No {unit} is on both sides."
        cautions += overlap_warnings(dataset, supplied.test, things)
        cautions += shared_sites(dataset, [supplied])
        are_known = (dataset.sites.codes[np.concatenate(supplied)] >= 0).all()
        has_own_sites = are_known and not sites_on_both_sides(dataset, supplied)
        if has_own_sites:
            statement += " No site is on both sides."
        sites = site_groups_of(dataset) if has_own_sites else None
        return Design(unit, groups, supplied, statement, tuple(cautions), sites)

    if protocol.score_on == "val":
        raise SlidewiseError("--score-on val needs a supplied split with train and val, and --split auto.")
    cautions += overlap_warnings(dataset, np.arange(len(dataset)), things)
    if dataset.splits.names:
        cautions.append(f"The supplied split is ignored, as --split {protocol.split} asks.")
    if protocol.split == "site" or (protocol.split == "auto" and dataset.sites_named):
        sites = whole_sites(dataset, cautions, required=protocol.split == "site")
        if sites is not None:
            statement = f"Split by site: {len(dataset):,} {things} of {len(dataset.sites.names):,} sites, and no site"
            statement += " is on both sides." if unit == "tile" else f" or {unit} is on both sides."
            return Design(unit, groups, None, statement, tuple(cautions), sites)
    if unit == "tile":
        why = "as asked" if protocol.split == "random" else "since there are no patient or slide ids"
        statement = f"Random patch split of {len(dataset):,} tiles, {why}."
        return Design(unit, groups, None, statement, (*cautions, OPTIMISTIC))
    count = groups.max() + 1
    if count < 2:
        raise SlidewiseError(f"All tiles are from one {unit}, so none can be held out. --split random mixes them.")
    statement = f"Split by {unit}: {len(dataset):,} {things} of {count:,} {unit}s, and no {unit} is on both sides."
    return Design(unit, groups, None, statement, tuple(cautions))


def whole_sites(cohort: Cohort, cautions: list[str], required: bool = False) -> np.ndarray | None:
    """The groups of a split that keeps each site whole. None where a class could then not be both learnt and tested.

    Args:
        cohort: Its rows without a class are passed over.
        cautions: Warnings are added to these.
        required: Refuse such a cohort, instead of warning that sites will be on both sides.
    """
    groups = site_groups_of(cohort)
    lone = [name for name in cohort.labels.names if len(np.unique(groups[cohort.labels.rows(name)])) < 2]
    if len(cohort.sites.names) < 2:
        why = "fewer than two sites are known"
    elif not groups.any():
        why = "they share their patients or slides"
    elif lone:
        why = f"only one site has the class {some(lone)}"
    else:
        unknown = np.flatnonzero(cohort.sites.codes < 0)
        if len(unknown):
            count = counted(len(np.unique(groups_of(cohort)[unknown])), cohort.unit)
            cautions.append(Notice("unknown-site", f"No site is known for {count}, so each counts as a site."))
        return groups
    if required:
        raise SlidewiseError(f"The sites cannot be kept apart, since {why}.")
    cautions.append(Notice("sites-not-apart", f"The sites cannot be kept apart, since {why}. They are on both sides."))
    return None


def shared_sites(cohort: Cohort, supplied: Sequence[Split]) -> list[str]:
    """A warning if the user named the sites, and so expects them to be whole, but a supplied split divides them."""
    shared = {site for split in supplied for site in sites_on_both_sides(cohort, split)}
    text = f"The split has these sites in both train and test: {some(sorted(shared))}."
    return [Notice("sites-not-apart", text)] if shared and cohort.sites_named else []


def sites_on_both_sides(cohort: Cohort, split: Split) -> set[str]:
    """The names of the sites that are both trained and tested on."""
    return set(cohort.sites.take(split.train).names) & set(cohort.sites.take(split.test).names)


def missing_ids(cohort: Cohort, unit: Unit, things: str = "tiles") -> list[str]:
    """Warnings on what a split by `unit` cannot keep together."""
    if unit == "tile":
        return []
    ids = cohort.patients if unit == "patient" else cohort.slides
    if not ids.names:
        raise SlidewiseError(f"A split by {unit} needs their ids: give a table with a column {unit}_id.")
    cautions = []
    unnamed = int((ids.codes < 0).sum())
    if unnamed:
        cautions.append(f"{unnamed:,} {things} have no {unit} id; each of their slides or patches counts as a {unit}.")
    if unit == "slide":
        cautions.append("Slides are kept apart, not patients: a patient with several slides can be on both sides.")
    return cautions


def _supplied(cohort: Cohort, protocol: Protocol, cautions: list[str], things: str) -> Split:
    splits = cohort.splits
    scored = protocol.score_on if "test" in splits.names else "val"
    if not {"train", scored} <= set(splits.names):
        lacking = "train" if "train" not in splits.names else protocol.score_on
        raise SlidewiseError(
            f"The supplied split has no labelled tile in {lacking}, only in {' and '.join(splits.names)}. Mend it, or "
            "set it aside with --split patient, slide or random."
        )
    check_no_leak(cohort, splits)
    split = Split(splits.rows("train"), splits.rows(scored))
    learnt = set(cohort.labels.take(split.train).names)
    tested = set(cohort.labels.take(split.test).names)
    if tested - learnt:
        unlearnt = some(sorted(tested - learnt))
        raise SlidewiseError(f"The supplied split has no train tile of {unlearnt}, which {scored} holds.")
    if learnt - tested:
        cautions.append(
            f"The supplied split has no {scored} tile of {some(sorted(learnt - tested))}. "
            "Means over the classes leave those out, and the others' precision is optimistic."
        )
    unused = len(cohort) - len(split.train) - len(split.test)
    if unused:
        text = f"{unused:,} {things} are in neither train nor {scored}, and are not used."
        cautions.append(Notice("unused-rows", text))
    return split


def draw(labels: np.ndarray, plan: Design, fractions: Sequence[float], seed: Sequence[int]) -> list[Split]:
    """One stratified draw: for each fraction, that share of every class, and at least one row of it.

    Without a supplied split, whole groups are taken until they hold the share, and the other groups are the test.
    """
    rng = np.random.default_rng(seed)
    pool = rng.permutation(plan.supplied.train if plan.supplied else len(labels))
    by_class = sorted(filter(len, (pool[labels[pool] == code] for code in range(labels.max() + 1))), key=len)
    rank = rng.permutation(plan.blocks.max() + 1)[plan.blocks]
    queues = [np.sort(rank[rows]) for rows in by_class]  # each class's groups in the order of taking, once a row
    held = None if plan.supplied else _never_trained(queues, plan)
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


def _never_trained(queues: list[np.ndarray], plan: Design) -> np.ndarray:
    """Groups that never train, so that each class is tested wherever it can be both learnt and tested."""
    held = np.zeros(plan.blocks.max() + 1, bool)
    for queue in queues:
        if not held[queue].any():
            left = [other[~held[other]] for other in queues]
            needed = [groups[0] for groups in left if groups[0] == groups[-1]]
            held[queue[~np.isin(queue, needed)][-1:]] = True
    if not held.any():
        raise SlidewiseError(
            f"Too few {plan.kept_apart}s: holding any one out would leave a class with nothing to train on."
        )
    return held


def folds(labels: np.ndarray, plan: Design, count: int, seed: int) -> list[Split]:
    """A probe's folds: the supplied split alone, or else `stratified_folds`."""
    if plan.supplied:
        return [plan.supplied]
    return stratified_folds(labels, None if plan.kept_apart == "tile" else plan.blocks, count, seed)


def stratified_folds(strata: np.ndarray, groups: np.ndarray | None, count: int, seed: int) -> list[Split]:
    """Folds of whole groups with the strata in proportion; fewer than `count` if there is too little to fill them.

    Args:
        strata: (N,) numbers from 0, such as the classes.
        groups: (N,) any numbers, such as those of `groups_of`. None if every row stands alone.
        count: The number of folds.
        seed: Fixes the folds.
    """
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    count = min(count, int(np.bincount(strata).max()))
    if groups is not None:
        groups = np.unique(groups, return_inverse=True)[1]
        count = min(count, int(groups.max()) + 1)
    if count < 2:
        raise SlidewiseError("Cross-validation needs a class with at least two tiles.")
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # rare classes are reported by the caller
        if groups is None:
            found = list(StratifiedKFold(count, shuffle=True, random_state=seed).split(strata, strata))
        else:
            shuffled = np.random.default_rng(seed).permutation(groups.max() + 1)[groups]
            found = list(StratifiedGroupKFold(count).split(strata, strata, shuffled))
    return [Split(train, test) for train, test in found if len(test)]


def hold_out(strata: np.ndarray, groups: np.ndarray, share: float, seed: int) -> np.ndarray:
    """The rows of whole groups that make up about `share` of each stratum. Arguments are as for `stratified_folds`.

    A share such as a fifth is one of five folds, which balances large groups best. Other shares are drawn.
    """
    count = round(1 / share)
    if math.isclose(count * share, 1) and np.bincount(strata).max() > 1:
        stand_alone = len(np.unique(groups)) == len(groups)
        return stratified_folds(strata, None if stand_alone else groups, count, seed)[0].test
    return np.flatnonzero(draw_share(strata, groups, share, np.random.default_rng(seed)))


def draw_share(strata: np.ndarray, groups: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """(N,) bool: whole groups, drawn until each stratum has given `share` of its rows, but never a stratum's last."""
    groups = np.unique(groups, return_inverse=True)[1]
    totals = np.bincount(strata)
    sizes = np.zeros((groups.max() + 1, len(totals)), np.int32)  # of each group, by stratum
    np.add.at(sizes, (groups, strata), 1)
    taken = np.zeros(len(sizes), bool)
    given = np.zeros_like(totals)
    for stratum in np.argsort(totals, kind="stable"):
        wanted = max(1, round(share * totals[stratum]))
        for group in rng.permutation(np.flatnonzero(sizes[:, stratum])):
            if given[stratum] >= wanted:
                break
            if not taken[group] and (given + sizes[group] < totals)[totals > 0].all():
                taken[group] = True
                given += sizes[group]
    return taken[groups]


def lone_classes(labels: Categorical, plan: Design) -> list[str]:
    """A warning on the classes that lie within one group, and so cannot be both learnt and tested."""
    pairs = np.unique(plan.groups * len(labels.names) + labels.codes)
    counts = np.bincount(pairs % len(labels.names), minlength=len(labels.names))
    lone = [name for name, count in zip(labels.names, counts, strict=True) if count == 1]
    text = f"Only one {plan.unit} has the class {some(lone)}, so it cannot be both learnt and tested."
    return [text] if lone and not plan.supplied else []
