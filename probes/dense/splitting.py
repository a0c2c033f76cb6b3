"""Divide the images into train, val and test, with no patient, source image or copy on two sides."""

import re
from collections import defaultdict
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.paths import user_path, user_paths
from slidewise.engine.core.tables import read_table
from slidewise.engine.core.text import some
from slidewise.engine.inputs.copies import full_digest
from slidewise.engine.inputs.fingerprint import fingerprint
from slidewise.engine.inputs.manifest import mpp_in
from slidewise.engine.inputs.source import without_suffix
from slidewise.engine.inputs.splits import SPLIT_WORDS, SPLITS
from slidewise.probes.cohort.dataset import Column
from slidewise.probes.cohort.labels import PATCH_COLUMNS, PATIENTS, SLIDE_COLUMNS, Labels, read_labels
from slidewise.probes.cohort.names import Names
from slidewise.probes.cohort.splits import Design, folds, group_rows
from slidewise.probes.dense.examples import Example, Found
from slidewise.probes.dense.settings import Tuning

KINSHIP = (
    re.compile(r"(TCGA-\w\w-\w{4})", re.IGNORECASE),  # a patient's barcode
    re.compile(r"^(.+?)[ _.\[(-]+(?:d=[\d.]+,)?(?:(?:crop|tile|patch|roi)[ _-]?\d|x[=_-]?\d+[ _,-]+y)", re.IGNORECASE),
)
HOW_GROUPED = "Groups come from a table's patient_id and slide_id, and from names (see --group)."


def divide(found: Found, settings: Tuning) -> str:
    """Give every example its part and group, and what the tables say of it. Returns the split in words."""
    tables = _read_tables(found, settings)
    _supply_parts(found, tables, settings)
    _drop_copies(found)
    facts = [tables.of(example.id) for example in found.examples]
    columns = [Column.of([each.get(fact) for each in facts]) for fact in ("patient", "slide")]
    columns.append(Column.of([_kin(example, settings.group) for example in found.examples]))
    groups = group_rows(len(facts), columns)
    names: dict[int, str] = {}
    for row, (example, group) in enumerate(zip(found.examples, groups.tolist(), strict=True)):
        names.setdefault(group, next((each[row] for each in columns if each.codes[row] >= 0), None) or example.id)

    parts = np.array([example.split or "train" for example in found.examples], object)
    if leaking := np.flatnonzero(sum(np.bincount(groups, parts == part) > 0 for part in SPLITS) > 1).tolist():
        raise SlidewiseError(
            f"The supplied split leaks. On more than one side of it: {some([names[n] for n in leaking], 20)}. "
            + HOW_GROUPED
        )
    if "train" not in parts:
        raise SlidewiseError("No image is left to train on: all are named or listed as val or test.")
    labels = Column.of([example.label or "any" for example in found.examples]).codes
    drawn = [part for part in ("test", "val") if part not in parts]
    for part in drawn:
        pool = np.flatnonzero(parts == "train")
        parts[pool[_hold_out(labels[pool], groups[pool], part, settings)]] = part
    found.examples = [
        replace(example, split=part, group=names[group])
        for example, part, group in zip(found.examples, parts, groups.tolist(), strict=True)
    ]

    if not any(column.names for column in columns):
        found.warnings.append(
            "There are no patient or slide ids, so each image counts as a patient. If several come from one, the "
            "scores may be optimistic: give a table with patient_id to --labels, or use --group."
        )
    elif unnamed := int(np.all([column.codes < 0 for column in columns], 0).sum()):
        found.warnings.append(f"{unnamed:,} images have no patient or slide id; each counts as a patient.")
    counts = ", ".join(f"{(parts == part).sum():,} {part}" for part in SPLITS)
    how = f"{' and '.join(drawn).capitalize()} images were drawn at random" if drawn else "The split was supplied"
    apart = f", and none of the {len(names):,} patients or source images is on two sides" * any(
        c.names for c in columns
    )
    return f"Images: {counts}. {how}{apart}. Only the val images chose the model; the scores are of the test images."


def _read_tables(found: Found, settings: Tuning) -> Labels:
    paths, ids = user_paths(settings.labels), [example.id for example in found.examples]
    split_file = user_path(settings.split_file) if settings.split_file else None
    tables = read_labels(paths, {}, ids, getattr(settings, "label_column", None), split_file, "the data")
    found.warnings += tables.notes
    keys, names, scales = (*PATCH_COLUMNS, *SLIDE_COLUMNS), Names(ids), {}
    for row in (row for path in paths for row in read_table(path, (*keys, *PATIENTS)) if "mpp" in row.cells):
        if name := next((row.cells[key] for key in keys if key in row.cells), ""):
            scales[names.find(name, row.place, is_path=True)] = mpp_in(row.cells["mpp"], row.place)
    found.examples = [
        replace(each, source=replace(each.source, mpp=scales.get(each.id), patient=tables.of(each.id).get("patient")))
        for each in found.examples
    ]
    if settings.name == "classify":
        if tables.has_labels:
            found.examples = [replace(each, label=tables.of(each.id).get("label")) for each in found.examples]
        _leave_out(found, [example for example in found.examples if not example.label], "have no class")
    return tables


def _supply_parts(found: Found, tables: Labels, settings: Tuning) -> None:
    """Patterns overrule tables, and tables overrule names."""
    parts = {each.id: tables.of(each.id).get("split") if tables.has_split else each.split for each in found.examples}
    if "train" not in parts.values():  # only the held-out images are marked
        parts = {key: part or "train" for key, part in parts.items()}
    claimed: dict[str, str] = {}
    for part, patterns in (("val", settings.val), ("test", settings.test)):
        for pattern in patterns:
            if not (matching := [example.id for example in found.examples if _matches(example, pattern)]):
                raise SlidewiseError(f"--{part} {pattern!r} matches no image. They are named {some(parts)}.")
            if both := [key for key in matching if claimed.setdefault(key, part) != part]:
                raise SlidewiseError(f"Both --val and --test match {some(both)}.")
    found.examples = [replace(each, split=claimed.get(each.id, parts[each.id])) for each in found.examples]
    _leave_out(found, [each for each in found.examples if not each.split], "are in none of train, val and test")


def _matches(example: Example, pattern: str) -> bool:
    name = example.source.path.name
    return any(fnmatchcase(text, pattern) for text in (example.id, name, without_suffix(name)))


def _drop_copies(found: Found) -> None:
    """Of identical files, the one that is held out longest stays."""
    try:
        found.examples = [replace(example, fingerprint=fingerprint(example.source)) for example in found.examples]
    except SlideError as error:
        raise SlidewiseError(f"{error}.") from error
    alike, copies = defaultdict(list), []
    for example in sorted(found.examples, key=lambda example: -SPLITS.index(example.split or "train")):
        alike[example.fingerprint].append(example)
    for examples in (examples for examples in alike.values() if len(examples) > 1):
        first: dict[object, Example] = {}
        copies += [each for each in examples if first.setdefault(full_digest(each.source), each) is not each]
    _leave_out(found, copies, "are copies of others")


def _leave_out(found: Found, examples: list[Example], why: str) -> None:
    if not (ids := dict.fromkeys(example.id for example in examples)):
        return
    if len(ids) == len(found.examples):
        raise SlidewiseError(f"All the images {why}: {some(ids)}.")
    found.examples = [example for example in found.examples if example.id not in ids]
    found.warnings.append(f"{len(ids):,} images {why}, and are left out: {some(ids)}.")


def _kin(example: Example, pattern: str | None) -> str | None:
    """The patient or the source image that a name tells of."""
    if pattern:
        if not (match := re.search(pattern, example.id)):
            raise SlidewiseError(f"--group {pattern!r} finds nothing in the name {example.id}.")
        return match[min(1, len(match.groups()))]
    name = example.id.rpartition("/")[2]
    kin = next((match[1] for rule in KINSHIP if (match := rule.search(name))), "")
    return None if kin.lower() in ("", *SPLIT_WORDS) else kin


def _hold_out(labels: np.ndarray, groups: np.ndarray, part: str, settings: Tuning) -> np.ndarray:
    """Rows of whole groups, with the classes in proportion."""
    groups = np.unique(groups, return_inverse=True)[1]
    if groups.max() == 0:
        raise SlidewiseError(
            f"Too few images to hold some out as {part}: those left are of one patient or source image. " + HOW_GROUPED
        )
    plan = Design("tile" if groups.max() + 1 == len(groups) else "patient", groups, None, "", ())
    return folds(labels, plan, round(1 / settings.held_out), settings.seed)[0].test
