"""Folds with a validation set inside each, for models that stop early. No patient is in two sets of a fold."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import some
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.leakage import check_no_leak, groups_of
from slidewise.probes.cohort.overlap import overlap_warnings
from slidewise.probes.cohort.splits import Design, Split, draw_share, shared_sites, stratified_folds, whole_sites
from slidewise.probes.cohort.table import Categorical, Cohort, Unit

FEW_VALIDATION_BAGS = 10
NOTHING_TO_TEST = (
    "No labelled slide is left to test on, since the encoders are trained or chosen on all their patients. "
    "Give the study a split whose test set holds slides that this task labels and may test."
)


class Fold(NamedTuple):
    """Row numbers, ascending."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray


def nested_folds(
    bags: Dataset,
    supplied: Mapping[str, Categorical],
    *,
    kind: str,
    count: int,
    held_out: float,
    seed: int,
    strata: np.ndarray | None = None,
    testable: np.ndarray | None = None,
) -> tuple[Design, list[Fold]]:
    """The folds depend on the labels, the patients and the seed only, so every encoder and model gets the same.

    Where the user named the column of sites, each site is tested in one fold only, and is not trained on there.

    Args:
        bags: A row for each bag.
        supplied: Splits by name, each of which is one fold. With none, the folds are those of a cross-validation.
        kind: What a bag is: slide or patient.
        count: The number of folds of a cross-validation.
        held_out: The share of a fold's training bags that validates, where no split supplies them.
        seed: Fixes the folds.
        strata: (N,) numbered from 0: what the folds keep in proportion, where the bags have no classes.
        testable: (N,) bool, the same within a patient: the bags that may be tested. None allows all.
    """
    testable = np.ones(len(bags), bool) if testable is None else testable
    strata = bags.labels.codes if strata is None else strata
    unit = bags.unit
    groups = groups_of(bags)
    cautions = []
    unnamed = bags.slides.take(np.flatnonzero(bags.patients.codes < 0)).names
    if unit == "slide":
        cautions.append("There are no patient ids, so a patient with several slides can be on both sides of a split.")
    elif unnamed:
        cautions.append(f"{len(unnamed):,} slide(s) have no patient id, and count as a patient each: {some(unnamed)}.")

    sites = None
    if supplied:
        folds = [_supplied(bags, splits, name, cautions) for name, splits in supplied.items()]
        folds = _testing_only(testable, folds)
        how = f"{len(folds)} supplied splits" if len(folds) > 1 else "The supplied split"
        cautions += shared_sites(bags, [Split(fold.train, fold.test) for fold in folds])
    else:
        sites = whole_sites(bags, cautions) if bags.sites_named else None
        if sites is None and not testable.all():
            count = max(1, round(count * testable.mean()))  # so that a fold tests about as many bags as it would have
            folds = _folds_of_testable(testable, strata, groups, count, seed)
        else:
            folds = _cross_validation(bags, strata, groups if sites is None else sites, count, seed)
        if len(folds) < count:
            scarce = unit if sites is None else "site"
            cautions.append(f"There are too few {scarce}s for {count} folds, so there are {len(folds)}.")
        folds = _testing_only(testable, folds)
        how = f"{len(folds)}-fold cross-validation" if len(folds) > 1 else "One split"
    rng = np.random.default_rng(seed)
    for number, fold in enumerate(folds):
        if not len(fold.val):
            validates = draw_share(strata[fold.train], groups[fold.train], held_out, rng)
            folds[number] = Fold(fold.train[~validates], fold.train[validates], fold.test)

    cautions += _check_classes(folds, bags.labels, unit)
    tested = np.unique(np.concatenate([fold.test for fold in folds]))
    cautions += overlap_warnings(bags, tested, f"{kind}s")
    statement = f"{how} over {len(bags):,} {kind}s"
    if unit == "patient" and kind == "slide":
        statement += f" of {groups.max() + 1:,} patients"
    statement += f". No {unit} is in more than one of a fold's training, validation and test sets."
    if not testable.all():
        statement += f" Only {len(tested):,} of the {kind}s are tested: no encoder was trained or chosen on those."
    if sites is not None:
        site_count = len(bags.sites.take(tested).names)
        statement += f" Each of the {site_count:,} sites is tested in one fold, which does not train on it."
    first = Split(folds[0].train, folds[0].test) if supplied or len(folds) == 1 else None
    return Design(unit, groups, first, statement, tuple(cautions), sites), folds


def _cross_validation(bags: Cohort, strata: np.ndarray, groups: np.ndarray, count: int, seed: int) -> list[Fold]:
    lone = [name for name in bags.labels.names if len(np.unique(groups[bags.labels.rows(name)])) < 2]
    if lone:
        raise SlidewiseError(
            f"Only one {bags.unit} has the class {some(lone)}, so the fold that tests it would lack it in training. "
            "Merge that class into another with --map, or leave it out with --drop."
        )
    found = stratified_folds(strata, groups, count, seed)
    return [Fold(train, np.empty(0, int), test) for train, test in found]


def _folds_of_testable(
    testable: np.ndarray, strata: np.ndarray, groups: np.ndarray, count: int, seed: int
) -> list[Fold]:
    """The testable bags are dealt into `count` test sets. All other bags are in every training set."""
    rows = np.flatnonzero(testable)
    tests = [rows]
    if count > 1 and len(np.unique(groups[rows])) > 1 and np.bincount(strata[rows]).max() > 1:
        tests = [rows[split.test] for split in stratified_folds(strata[rows], groups[rows], count, seed)]
    return [Fold(np.setdiff1d(np.arange(len(testable)), test), np.empty(0, int), test) for test in tests]


def _testing_only(testable: np.ndarray, folds: Sequence[Fold]) -> list[Fold]:
    """The folds without the test bags that are not testable. A fold that is left with none is dropped."""
    kept = [fold._replace(test=fold.test[testable[fold.test]]) for fold in folds if testable[fold.test].any()]
    if not kept:
        raise SlidewiseError(NOTHING_TO_TEST)
    return kept


def _supplied(bags: Cohort, splits: Categorical, name: str, cautions: list[str]) -> Fold:
    lacking = [split for split in ("train", "test") if split not in splits.names]
    if lacking:
        raise SlidewiseError(
            f"In {name}, no labelled slide of the store is in {' or '.join(lacking)}. "
            "A split needs train and test; val decides when to stop, so it is never scored."
        )
    check_no_leak(bags, splits, f"The split in {name}")
    unused = bags.slides.take(np.flatnonzero(splits.codes < 0)).names
    if unused:
        cautions.append(f"{len(unused):,} labelled bag(s) are in no part of {Path(name).name}: {some(unused)}.")
    return Fold(splits.rows("train"), splits.rows("val"), splits.rows("test"))


def _check_classes(folds: Sequence[Fold], labels: Categorical, unit: Unit) -> Iterator[str]:
    def lacking(split: str) -> list[str]:
        absent = [sorted(set(labels.names) - set(labels.take(getattr(fold, split)).names)) for fold in folds]
        return [f"fold {number} lacks {some(names)}" for number, names in enumerate(absent) if names]

    found = lacking("train")
    if found:
        raise SlidewiseError(
            f"A class that no training bag has cannot be learnt: {'; '.join(found)}. "
            "Merge that class into another with --map, leave it out with --drop, or split in another way."
        )
    fewest = min(len(fold.val) for fold in folds)
    if not fewest:
        raise SlidewiseError(
            f"There are too few {unit}s: a fold has none to spare for validation. Each fold needs separate "
            f"{unit}s to train on, to decide when to stop, and to test on."
        )
    found = lacking("test")
    if found:
        yield f"Not every test set has every class: {'; '.join(found)}."
    found = lacking("val")
    if found:
        yield f"Early stopping is blind to a class that validation does not have: {'; '.join(found)}."
    if fewest < FEW_VALIDATION_BAGS:
        yield f"Early stopping rests on as few as {fewest} validation bag(s), so it is noisy. See --held-out."
