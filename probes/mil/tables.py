"""Each bag's prediction and its place in each fold, as CSV files and as a table for the page."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from slidewise.probes.cohort.table import Cohort
from slidewise.probes.mil.cutoffs import answer_columns, risk_group
from slidewise.probes.mil.outcome import CrossValidation
from slidewise.probes.report.files import csv_bytes
from slidewise.probes.report.markup import Html, folding, table, tag
from slidewise.probes.scoring.classes import together

LISTED_PREDICTIONS = 2000
TRUTH_COLUMNS = {"class": ["label"], "value": ["value"], "survival": ["time", "event"]}


def truth_cells(cohort: Cohort, row: int) -> list[Any]:
    """A row's cells under `TRUTH_COLUMNS`."""
    if cohort.values is None:
        return [cohort.labels[row]]
    value = float(cohort.values[row])
    return [value] if cohort.events is None else [value, int(cohort.events[row])]


def predictions_csv(validation: CrossValidation) -> bytes:
    """A row for each test bag of each encoder and model."""
    data = validation.cohort.dataset
    has_models = any(fit.entry[1] for fit in validation.fits.values())
    rows = []
    for name, fit in validation.fits.items():
        first = fit.entry if has_models else fit.entry[:1]
        for (fold, bag), answer in zip(validation.tests.tolist(), _answers(validation, name), strict=True):
            rows.append([*first, fold, *_about(validation, bag), *answer])
    header = ["encoder", "model"] if has_models else ["encoder"]
    header += ["fold", *_about_columns(validation), *answer_columns(data.target_kind, data.labels.names)]
    return csv_bytes(header, rows)


def splits_csv(validation: CrossValidation) -> bytes:
    """Whether each bag trains, validates or tests, in each fold."""
    rows = (
        (number, *_about(validation, bag), part)
        for number, fold in enumerate(validation.folds)
        for part, bags in fold._asdict().items()
        for bag in bags
    )
    return csv_bytes(["fold", *_about_columns(validation), "split"], rows)


def listing(validation: CrossValidation, name: str) -> Html:
    """One model's predictions, folded away, with the most telling first."""
    data = validation.cohort.dataset
    tests = validation.tests
    if data.values is None:
        title, headers, order, cells = _listed_classes(validation, name)
    else:
        predicted = np.concatenate(validation.fits[name].tested)[:, 0]
        is_value = data.events is None
        title = "the largest errors come first" if is_value else "the highest risks come first"
        headers = ["Value", "Predicted"] if is_value else ["Time", "Event", "Risk"]
        order = np.argsort(-(np.abs(predicted - data.values[tests[:, 1]]) if is_value else predicted), kind="stable")
        cells = [
            [*(f"{cell:,.6g}" for cell in truth_cells(data, bag)), f"{answer:,.4g}"]
            for bag, answer in zip(tests[:, 1], predicted, strict=True)
        ]
    lines = []
    for row in order[:LISTED_PREDICTIONS]:
        fold, bag = tests[row]
        lines.append([data.slides[bag], data.patients[bag] or "", fold, *cells[row]])
    return folding(f"{name}: {title}", table(["Bag", "Patient", "Fold", *headers], lines))


def _listed_classes(validation: CrossValidation, name: str) -> tuple[str, list[str], np.ndarray, list[list[Any]]]:
    """The title, the headers, the order of the predictions, and the cells of each."""
    classes = validation.cohort.dataset.labels.names
    whole = together(validation.outcomes(name))
    assert whole.probabilities is not None
    sureness = whole.probabilities[np.arange(len(whole.truth)), whole.predicted]
    is_right = whole.truth == whole.predicted
    cells = []
    for truth, predicted, probability in zip(whole.truth, whole.predicted, sureness, strict=True):
        said = classes[predicted] if truth == predicted else tag("b", classes[predicted], " (wrong)")
        cells.append([classes[truth], said, f"{probability:.3f}"])
    title = f"{(~is_right).sum():,} of {len(is_right):,} are wrong, and come first"
    return title, ["Label", "Predicted", "Probability"], np.lexsort([-sureness, is_right]), cells


def _about_columns(validation: CrossValidation) -> list[str]:
    names = ["slide_id", "patient_id"] if validation.cohort.kind == "slide" else ["patient_id"]
    return [*names, *TRUTH_COLUMNS[validation.cohort.dataset.target_kind]]


def _about(validation: CrossValidation, bag: int) -> list[Any]:
    data = validation.cohort.dataset
    names = [data.slides[bag], data.patients[bag]] if validation.cohort.kind == "slide" else [data.patients[bag]]
    return [*names, *truth_cells(data, bag)]


def _answers(validation: CrossValidation, name: str) -> Iterator[list[Any]]:
    """The cells under `answer_columns`, in the order of the tests."""
    data = validation.cohort.dataset
    fit = validation.fits[name]
    if data.labels.names:
        predicted = together(validation.outcomes(name)).predicted
        for code, probabilities in zip(predicted, np.exp(np.concatenate(fit.tested)).tolist(), strict=True):
            yield [data.labels.names[code], *probabilities]
        return
    assert validation.result.design
    groups = validation.result.design.groups
    for fold, tested, answers in zip(validation.folds, fit.tested, validation.answers(name), strict=True):
        high = set() if answers.is_high is None else set(groups[answers.rows[answers.is_high]])
        for bag, (answer,) in zip(fold.test, tested.tolist(), strict=True):
            yield [answer] if data.events is None else [answer, risk_group(groups[bag] in high)]
