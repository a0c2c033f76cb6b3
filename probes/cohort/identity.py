"""Who a slide or a patch belongs to: what its name tells, and which of the ids from all sources are one patient."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slidewise.engine.core.text import some
from slidewise.engine.inputs.patients import barcode_in, numbered_patient_in, patient_key, source_image_in
from slidewise.probes.cohort.leakage import connected
from slidewise.probes.cohort.settings import is_switched_off
from slidewise.probes.cohort.table import Categorical


@dataclass(frozen=True, slots=True)
class Item:
    """A slide or a patch, with what is known of it before any table is read."""

    id: str  # what a table calls it
    patch: str | None = None  # a patch's path below the folder that the user named; None for a slide
    patient: str | None = None  # from a manifest
    split: str | None = None  # from its path or a manifest
    label: str | None = None  # from its folder
    fingerprint: str | None = None  # of a slide's file


class FromName(NamedTuple):
    """What a name tells."""

    patient: str | None = None  # by a barcode or the user's pattern
    site: str | None = None
    guess: str | None = None  # a patient by a word and a number, which counts only where nothing else is known
    source: str | None = None  # the image that a patch was cut from


def read_name(item: Item, pattern: str | None) -> FromName:
    """`pattern` is `--patient-pattern`. It is tried on the path, and then on the file's name."""
    if is_switched_off(pattern):
        return FromName()
    file_name = item.id.rpartition("/")[2]
    if pattern:
        for text in (item.patch or item.id, file_name, item.id):
            if found := re.search(pattern, text):
                return FromName(_patient_group(found), found.groupdict().get("site"))
    if barcode := barcode_in(item.id):
        return FromName(barcode.patient, barcode.site)
    if pattern:
        return FromName()
    source = source_image_in(file_name, item.label) if item.patch else None
    return FromName(guess=numbered_patient_in(item.id), source=source)


def _patient_group(found: re.Match[str]) -> str | None:
    """The group called patient, else the first that is not the site, else the whole match."""
    groups = found.re.groupindex
    numbers = [number for number in range(1, found.re.groups + 1) if number != groups.get("site")]
    return found[groups.get("patient") or min(numbers, default=0)] or None


def merge_patients(ids: Sequence[Sequence[str]]) -> tuple[Categorical, dict[str, frozenset[str]], list[str]]:
    """Rows that share any id, in any spelling, are one patient's.

    Args:
        ids: For each row, all the ids that its patient is given, the most trusted first.

    Returns:
        Each row's patient; the `patient_key` of all the ids of each patient; and a warning on mixed spellings.
    """
    distinct = list(dict.fromkeys(tuple(own) for own in ids if own))
    spellings: dict[str, set[str]] = defaultdict(set)
    for own in distinct:
        for text in own:
            spellings[patient_key(text)].add(text)
    nodes = {key: number for number, key in enumerate(spellings)}
    links = [(nodes[patient_key(own[0])], nodes[patient_key(text)]) for own in distinct for text in own]
    left, right = np.array(links, int).reshape(-1, 2).T
    patient_of = dict(zip(nodes, connected(left, right, len(nodes)).tolist(), strict=True))

    names: dict[int, str] = {}
    for first in sorted(own[0] for own in distinct):
        names.setdefault(patient_of[patient_key(first)], first)
    keys = defaultdict(set)
    for key, patient in patient_of.items():
        keys[names[patient]].add(key)
    patients = Categorical.of([names[patient_of[patient_key(own[0])]] if own else None for own in ids])

    mixed = [sorted(texts) for key, texts in spellings.items() if len(texts) > 1 and not barcode_in(key)]
    listed = some([" and ".join(map(repr, texts)) for texts in mixed], 5, "; ")
    notes = [f"Ids that differ only in spelling are taken for one patient: {listed}."] if mixed else []
    return patients, {name: frozenset(own) for name, own in keys.items()}, notes
