"""Before training: whether a cohort and its folds can teach the target, and can test it."""

from collections.abc import Sequence

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import some
from slidewise.probes.cohort.folds import Fold
from slidewise.probes.cohort.leakage import groups_of
from slidewise.probes.cohort.table import Cohort
from slidewise.probes.scoring.metrics import positive_class

FEW_EVENTS = 20
NOBODY_CENSORED = Notice(
    "nobody-censored",
    "Every patient had the event. If the time column, like days_to_death, is empty for the others, they have been left "
    "out and the scores are biased: give a column that also holds their last follow-up.",
)


def check_target(cohort: Cohort) -> None:
    """Refuse labels that nothing can be learnt from, and a patient with two survival times."""
    if cohort.values is None:
        cohort.check_class_count()
    elif cohort.events is not None:
        check_one_outcome(cohort)
        if len(np.unique(groups_of(cohort)[cohort.events])) < 2:
            raise SlidewiseError(
                f"Fewer than two patients had the event, so survival cannot be learnt. {_read(cohort)}"
            )
    elif not np.ptp(cohort.values):
        raise SlidewiseError(f"Every value is {cohort.values[0]:g}, so there is nothing to learn. {_read(cohort)}")


def check_one_outcome(cohort: Cohort) -> None:
    """Refuse a patient whose slides differ in their time or event, who would count twice in a survival curve."""
    pairs = np.unique(np.column_stack([cohort.patients.codes, cohort.truth_codes()]), axis=0)
    counts = np.bincount(pairs[:, 0] + 1, minlength=len(cohort.patients.names) + 1)[1:]
    mixed = [name for name, count in zip(cohort.patients.names, counts, strict=True) if count > 1]
    if mixed:
        raise SlidewiseError(
            f"A patient has one survival time, yet these patients' slides differ in time or event: {some(mixed)}. "
            "Give them the same, or keep only the slides from one date."
        )


def check_survival_can_be_scored(cohort: Cohort, tested: np.ndarray) -> None:
    """Refuse survival times among whose `tested` rows no pair has a known order. Other targets pass."""
    if cohort.values is None or cohort.events is None:
        return
    times = cohort.values[tested]
    events = cohort.events[tested]
    first_event = times[events].min(initial=np.inf)
    if not np.where(events, times > first_event, times >= first_event).any():
        raise SlidewiseError(
            "No two test patients can be compared: none had the event while another was still followed. "
            "Give a split with a larger test set."
        )


def check_folds(cohort: Cohort, folds: Sequence[Fold], sensitivity: float | None) -> list[str]:
    """Refuse folds that cannot be trained, and return warnings on those that cannot be scored well."""
    if sensitivity:
        return _check_sensitivity(cohort, folds, sensitivity)
    values = cohort.values
    events = cohort.events
    if values is None:
        return []

    def lacking(part: str) -> str:
        """The folds whose `part` has no event, or only one value."""
        sets = [getattr(fold, part) for fold in folds]
        fit = [np.ptp(values[rows]) > 0 if events is None else events[rows].any() for rows in sets]
        return some([f"fold {number}" for number, is_fit in enumerate(fit) if not is_fit])

    lack = "only one value" if events is None else "no event"
    if lacking("train"):
        raise SlidewiseError(f"The training set of {lacking('train')} has {lack}: split in another way.")
    warnings: list[str] = []
    if lacking("test"):
        warnings.append(
            Notice("unscored-fold", f"The test set of {lacking('test')} has {lack}, so it cannot be ranked.")
        )
    if events is not None:
        if events.all():
            warnings.append(NOBODY_CENSORED)
        if lacking("val"):
            warnings.append(f"Early stopping is blind to events in {lacking('val')}, whose validation set has none.")
        count = len(np.unique(groups_of(cohort)[events]))
        if count < FEW_EVENTS:
            warnings.append(
                Notice("few-events", f"Only {count} patients had the event, which is little to learn from.")
            )
    return warnings


def _check_sensitivity(cohort: Cohort, folds: Sequence[Fold], sensitivity: float) -> list[str]:
    classes = cohort.labels.names
    positive = positive_class(classes)
    if positive is None:
        raise SlidewiseError(f"--sensitivity needs two classes, and there are {len(classes):,}.")
    fewest = min(int((cohort.labels.codes[fold.val] == positive).sum()) for fold in folds)
    if not fewest:
        raise SlidewiseError(f"--sensitivity needs a bag of {classes[positive]} in every fold's validation set.")
    # A new positive bag falls below the lowest of n others once in n + 1 times.
    if fewest / (fewest + 1) >= sensitivity:
        return []
    text = (
        f"A fold's threshold rests on only {fewest} validation bag(s) of {classes[positive]}, which is too few to "
        f"promise a sensitivity of {sensitivity:g}. See --held-out."
    )
    return [Notice("uncertain-threshold", text)]


def _read(cohort: Cohort) -> str:
    return " ".join(cohort.describe())
