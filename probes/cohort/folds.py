"""Divide the bags into training, validation and test, so that no patient is in two of them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slidewise.engine.core.errors import SlidewiseError, reading
from slidewise.engine.core.text import some
from slidewise.probes.cohort import splits
from slidewise.probes.cohort.dataset import Column, Dataset
from slidewise.probes.cohort.overlap import overlap_warnings
from slidewise.probes.cohort.splits import Design, Split, Unit

FEW_VALIDATION_BAGS = 10


class Fold(NamedTuple):
    """Bag numbers, ascending."""

    train: np.ndarray
    val: np.ndarray
    test: np.ndarray


def find_split_files(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for the splits_0.csv, splits_1.csv, ... that CLAM wrote there."""
    found = []
    for path in paths:
        with reading(path):
            if not path.is_dir():
                found.append(path)
            elif own := [each for each in path.iterdir() if re.fullmatch(r"splits_\d+\.csv", each.name)]:
                found += sorted(own, key=lambda each: (len(each.name), each.name))
            else:
                raise SlidewiseError(f"{path} holds no split files named splits_0.csv, splits_1.csv and so on.")
    return list(dict.fromkeys(found))


def nested_folds(
    data: Dataset, supplied: dict[str, Column], kind: str, count: int, held_out: float, seed: int
) -> tuple[Design, list[Fold]]:
    """They depend on the labels, the patients and the seed only, so every encoder and model gets the same."""
    unit: Unit = "patient" if data.patients.names else "slide"
    groups, cautions = splits.group_rows(len(data), [data.patients]), []
    if unit == "slide":
        cautions.append("There are no patient ids, so a patient with several slides can be on both sides of a split.")
    elif unnamed := data.slides.take(np.flatnonzero(data.patients.codes < 0)).names:
        cautions.append(f"{len(unnamed):,} slide(s) have no patient id, and count as a patient each: {some(unnamed)}.")
    if supplied:
        folds = [_supplied(name, parts, data, groups, cautions) for name, parts in supplied.items()]
        how = f"{len(folds)} supplied splits" if len(folds) > 1 else "The supplied split"
    else:
        folds = _stratified(data, Design(unit, groups, None, "", ()), count, seed, cautions)
        how = f"{len(folds)}-fold cross-validation"
    rng = np.random.default_rng(seed)
    folds = [f if len(f.val) else _with_validation(f, data.labels.codes, groups, held_out, rng) for f in folds]
    cautions += _check_classes(folds, data.labels, unit)
    cautions += overlap_warnings(data, np.unique(np.concatenate([fold.test for fold in folds])), f"{kind}s")
    of_patients = f" of {groups.max() + 1:,} patients" * (unit == "patient" and kind == "slide")
    statement = (
        f"{how} over {len(data):,} {kind}s{of_patients}. "
        f"No {unit} is in more than one of a fold's training, validation and test sets."
    )
    first = Split(folds[0].train, folds[0].test) if supplied else None
    return Design(unit, groups, first, statement, tuple(cautions)), folds


def _stratified(data: Dataset, plan: Design, count: int, seed: int, cautions: list[str]) -> list[Fold]:
    if lone := [name for name in data.labels.names if len(np.unique(plan.groups[data.labels.rows(name)])) < 2]:
        raise SlidewiseError(
            f"Only one {plan.unit} has the class {some(lone)}, so the fold that tests it would lack it in training. "
            "Merge that class with another, or take it out of the table."
        )
    found = splits.folds(data.labels.codes, plan, count, seed)
    if len(found) < count:
        cautions.append(f"There are too few {plan.unit}s for {count} folds, so there are {len(found)}.")
    return [Fold(train, np.empty(0, int), test) for train, test in found]


def _supplied(name: str, parts: Column, data: Dataset, groups: np.ndarray, cautions: list[str]) -> Fold:
    fold = Fold(*map(parts.rows, Fold._fields))
    if lacking := [part for part in ("train", "test") if part not in parts.names]:
        raise SlidewiseError(
            f"In {name}, no labelled slide of the store is in {' or '.join(lacking)}. "
            "A split needs train and test; val decides when to stop, so it is never scored."
        )
    sides = np.sum([np.isin(groups, groups[rows]) for rows in fold], 0)
    if len(rows := np.flatnonzero(sides > 1)):
        raise SlidewiseError(f"{name} leaks. On more than one side of it: {some(data.patients.take(rows).names, 20)}.")
    if unused := data.slides.take(np.flatnonzero(parts.codes < 0)).names:
        cautions.append(f"{len(unused):,} labelled bag(s) are in no part of {Path(name).name}: {some(unused)}.")
    return fold


def _with_validation(
    fold: Fold, labels: np.ndarray, groups: np.ndarray, held_out: float, rng: np.random.Generator
) -> Fold:
    """Move whole groups out of training until each class has given its share, but never a class's last."""
    labels, groups = labels[fold.train], groups[fold.train]
    counts, held = np.bincount(labels), np.zeros(len(labels), bool)
    for code in np.argsort(counts, kind="stable"):
        wanted = max(1, round(held_out * counts[code]))
        for group in rng.permutation(np.unique(groups[labels == code])):
            if (labels[held] == code).sum() >= wanted:
                break
            more = held | (groups == group)
            if np.bincount(labels[~more], minlength=len(counts))[counts > 0].all():
                held = more
    return Fold(fold.train[~held], fold.train[held], fold.test)


def _check_classes(folds: Sequence[Fold], labels: Column, unit: Unit) -> Iterator[str]:
    def lacking(part: str) -> list[str]:
        absent = [sorted(set(labels.names) - set(labels.take(getattr(fold, part)).names)) for fold in folds]
        return [f"fold {number} lacks {some(names)}" for number, names in enumerate(absent) if names]

    if found := lacking("train"):
        raise SlidewiseError(
            f"A class that no training bag has cannot be learnt: {'; '.join(found)}. "
            "Merge that class with another, take it out of the table, or split in another way."
        )
    if not (fewest := min(len(fold.val) for fold in folds)):
        raise SlidewiseError(f"There are too few {unit}s: a fold has none to spare for validation.")
    if found := lacking("test"):
        yield (
            f"Not every test set has every class: {'; '.join(found)}. "
            "Such a fold's means leave the class out, and with one class left it has no AUC."
        )
    if found := lacking("val"):
        yield f"Early stopping is blind to a class that validation does not have: {'; '.join(found)}."
    if fewest < FEW_VALIDATION_BAGS:
        yield f"Early stopping rests on as few as {fewest} validation bag(s), so it is noisy. See --held-out."
