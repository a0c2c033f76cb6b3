"""Divide the images into train, val and test, with no patient, source image or copy on two sides."""

from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase

import numpy as np

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.paths import user_paths
from slidewise.engine.core.text import some
from slidewise.engine.inputs.copies import full_digest
from slidewise.engine.inputs.fingerprint import fingerprint
from slidewise.engine.inputs.source import without_suffix
from slidewise.engine.inputs.splits import SPLITS
from slidewise.probes.cohort.identity import Item
from slidewise.probes.cohort.join import read_cohort
from slidewise.probes.cohort.leakage import check_no_leak, groups_of, rest_as_train, spare_copies
from slidewise.probes.cohort.settings import TableOptions
from slidewise.probes.cohort.splits import Split, hold_out, shared_sites, whole_sites
from slidewise.probes.cohort.table import Categorical, Cohort
from slidewise.probes.dense.examples import Example, Found
from slidewise.probes.dense.settings import Tuning
from slidewise.probes.scoring.sites import site_only_auc, site_warning


def divide(found: Found, settings: Tuning) -> str:
    """Give every example its split and group, and what the tables say of it. Returns the split in words."""
    cohort = _read_cohort(found, settings)
    if settings.name == "classify":
        cohort = _leave_out(found, cohort, cohort.labels.codes < 0, "have no class")
    if "train" not in cohort.splits.names:
        cohort = rest_as_train(cohort)
    cohort = _with_patterns(cohort, found.examples, settings)
    cohort = _leave_out(found, cohort, cohort.splits.codes < 0, "are in none of train, val and test")
    cohort = _leave_out(found, cohort, _spare_copies(found, cohort), "are copies of others")
    check_no_leak(cohort, cohort.splits)
    if "train" not in cohort.splits.names:
        raise SlidewiseError("No image is left to train on: all are named or listed as val or test.")

    groups = groups_of(cohort)
    splits = np.array(cohort.splits.tolist(), object)
    drawn = [split for split in ("test", "val") if split not in cohort.splits.names]
    sites = None
    if "test" not in drawn:
        found.warnings += shared_sites(cohort, [Split(cohort.splits.rows("train"), cohort.splits.rows("test"))])
    elif cohort.sites_named:
        sites = whole_sites(cohort, found.warnings)
    for split in drawn:
        blocks = sites if sites is not None and split == "test" else groups
        pool = np.flatnonzero(splits == "train")
        strata = np.maximum(cohort.labels.codes[pool], 0)
        can_divide = np.ptp(blocks[pool]) > 0
        held = hold_out(strata, blocks[pool], settings.held_out, settings.seed) if can_divide else pool[:0]
        if not len(held):
            raise SlidewiseError(
                f"Too few images to hold some out as {split}: too few patients or source images are left. "
                "Those come from a table's patient_id and slide_id, and from names (see --patient-pattern)."
            )
        splits[pool[held]] = split

    group_names: dict[int, str] = {}
    for row, group in enumerate(groups.tolist()):
        example = found.examples[row]
        name = group_names.setdefault(group, cohort.patients[row] or cohort.slides[row] or example.id)
        found.examples[row] = replace(example, split=splits[row], group=name)
    found.cohort = replace(cohort, splits=Categorical.of(splits))
    found.notes += cohort.describe()
    found.warnings += _missing_ids(cohort)

    baseline = site_only_auc(cohort, groups, cohort.unit.replace("tile", "image"), 0)
    found.site_only_auc = baseline.get(None)
    found.warnings += site_warning(baseline, sites is not None)

    counts = ", ".join(f"{(splits == split).sum():,} {split}" for split in SPLITS)
    how = f"{' and '.join(drawn).capitalize()} images were drawn at random" if drawn else "The split was supplied"
    if cohort.unit != "tile":
        kept_whole = "patients" if cohort.unit == "patient" else "source images"
        how += f", and none of the {len(group_names):,} {kept_whole} is on two sides"
    if sites is not None:
        how += ". No site of the test images is trained on"
    return f"Images: {counts}. {how}. Only the val images chose the model; the scores are of the test images."


def _read_cohort(found: Found, settings: Tuning) -> Cohort:
    given = settings.table_options()
    given["patient_pattern"] = settings.patient_pattern or settings.group
    options = TableOptions(**given)
    items = [Item(each.id, each.id, split=each.split, label=each.label) for each in found.examples]
    split_files = user_paths(settings.split_file or ())
    with_labels = settings.name == "classify"
    joined = read_cohort(items, settings.labels, options, split_files, holder="the data", with_labels=with_labels)
    cohort = joined.cohort
    found.warnings += cohort.notes
    for row, example in enumerate(found.examples):
        source = replace(example.source, mpp=joined.scales.get(example.id), patient=cohort.patients[row])
        found.examples[row] = replace(example, source=source, label=cohort.labels[row])
    return cohort if with_labels else replace(cohort, target="masks" if settings.name == "segment" else "boxes")


def _with_patterns(cohort: Cohort, examples: list[Example], settings: Tuning) -> Cohort:
    """`--val` and `--test` overrule tables and names."""
    claimed: dict[int, str] = {}
    for split, patterns in (("val", settings.val), ("test", settings.test)):
        for pattern in patterns:
            rows = [row for row, example in enumerate(examples) if _matches(example, pattern)]
            if not rows:
                names = some([example.id for example in examples])
                raise SlidewiseError(f"--{split} {pattern!r} matches no image. They are named {names}.")
            both = [examples[row].id for row in rows if claimed.setdefault(row, split) != split]
            if both:
                raise SlidewiseError(f"Both --val and --test match {some(both)}.")
    splits = [claimed.get(row, split) for row, split in enumerate(cohort.splits.tolist())]
    return replace(cohort, splits=Categorical.of(splits))


def _matches(example: Example, pattern: str) -> bool:
    name = example.source.path.name
    return any(fnmatchcase(text, pattern) for text in (example.id, name, without_suffix(name)))


def _spare_copies(found: Found, cohort: Cohort) -> np.ndarray:
    """(N,) bool. A file is read in full only if another shares its fingerprint."""
    try:
        found.examples = [replace(example, fingerprint=fingerprint(example.source)) for example in found.examples]
    except SlideError as error:
        raise SlidewiseError(f"{error}.") from error
    counts = Counter(example.fingerprint for example in found.examples)
    contents = [full_digest(each.source) if counts[each.fingerprint] > 1 else None for each in found.examples]
    return np.isin(np.arange(len(cohort)), spare_copies(contents, cohort.splits.tolist()))


def _leave_out(found: Found, cohort: Cohort, unwanted: np.ndarray, why: str) -> Cohort:
    """Take the `unwanted` rows out of both the examples and the cohort."""
    ids = [found.examples[row].id for row in np.flatnonzero(unwanted)]
    if not ids:
        return cohort
    if unwanted.all():
        raise SlidewiseError(f"All the images {why}: {some(ids)}.")
    kept = np.flatnonzero(~unwanted)
    found.examples = [found.examples[row] for row in kept]
    found.warnings.append(f"{len(ids):,} images {why}, and are left out: {some(ids)}.")
    return cohort.take(kept)


def _missing_ids(cohort: Cohort) -> list[str]:
    advice = "give a table with patient_id to --labels, or use --patient-pattern"
    if cohort.unit == "tile":
        return [
            "There are no patient or slide ids, so each image counts as a patient. If several come from one, the "
            f"scores may be optimistic: {advice}."
        ]
    warnings = []
    unnamed = int(((cohort.patients.codes < 0) & (cohort.slides.codes < 0)).sum())
    if unnamed:
        warnings.append(f"{unnamed:,} images have no patient or slide id; each counts as a patient.")
    if cohort.unit == "slide":
        warnings.append(f"Source images are kept apart, not patients. If a patient has several, {advice}.")
    return warnings
