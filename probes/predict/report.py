"""An external validation as files: the page, results.json, results.csv, and each patient's prediction."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from slidewise.probes.mil.cutoffs import risk_group
from slidewise.probes.mil.figures import roc_curves
from slidewise.probes.mil.tables import LISTED_PREDICTIONS, TRUTH_COLUMNS, truth_cells
from slidewise.probes.predict.outputs import PATIENTS
from slidewise.probes.predict.validation import Validation
from slidewise.probes.report.figures import confusion_matrix
from slidewise.probes.report.files import csv_bytes, results_files
from slidewise.probes.report.folder import PAGE, with_results_json
from slidewise.probes.report.markup import Html, folding, page, table, tag
from slidewise.probes.report.measured import CAPTIONS, answers_figure, findings
from slidewise.probes.report.opening import opening_of
from slidewise.probes.report.sections import FOOTER, Figures, calibration, class_table, score_tables


def report_files(validation: Validation, model: str) -> dict[str, bytes]:
    """The files by name, with results.json last. `model` is what the page calls the saved model."""
    result = validation.result
    data = result.dataset
    subject = f"survival ({data.target})" if data.target_kind == "survival" else data.target
    opening = opening_of([result], f"Does the saved model {model} predict {subject} in a cohort that it has not seen?")
    opening = replace(opening, found=findings(result))
    header, rows = _patients(validation)
    figures = Figures()
    html = page(
        "External validation",
        opening.html(),
        class_table(result),
        tag("h2", "Scores"),
        tag("p", result.method),
        *score_tables(result, result.things),
        tag("h2", "Curves"),
        *_curves(validation, figures),
        *calibration(result, figures),
        tag("h2", "Predictions"),
        tag("p", f"{PATIENTS} has all that were scored, and predictions.csv has every slide."),
        _listing(validation, header, rows),
        FOOTER,
    )
    files = figures | {PAGE: html, PATIENTS: csv_bytes(header, rows)}
    return with_results_json(*results_files([result], files, opening, slides=len(data)))


def _curves(validation: Validation, figures: Figures) -> Iterator[Html]:
    result = validation.result
    name = validation.name
    classes = result.dataset.labels.names
    if validation.outcome is None:
        yield tag("p", CAPTIONS[result.dataset.target_kind])
        yield answers_figure(result, name, validation.answers, figures)
        return
    if np.ptp(validation.outcome.truth):
        yield figures.add(f"predict-roc-{name}", roc_curves, [validation.outcome], classes, name)
    yield figures.add(f"predict-confusion-{name}", confusion_matrix, result.confusions[name], classes, name)


def _patients(validation: Validation) -> tuple[list[str], list[list[Any]]]:
    """The header, and a row for each answer that was scored."""
    data = validation.result.dataset
    answers = validation.answers
    classes = data.labels.names
    predicted = answers.predicted.tolist()
    if validation.outcome:
        prefix = "share" if validation.outcome.probabilities is None else "p"
        columns = ["predicted", *(f"{prefix}_{name}" for name in classes)]
        cells = [[classes[code], *own] for code, own in zip(validation.outcome.predicted, predicted, strict=True)]
    elif answers.is_high is None:
        columns = ["predicted"]
        cells = [[value] for value in predicted]
    else:
        columns = ["risk", "risk_group"]
        cells = [[risk, risk_group(is_high)] for risk, is_high in zip(predicted, answers.is_high, strict=True)]
    rows = [
        [data.patients[row] or data.slides[row], data.sites[row], *truth_cells(data, row), *own]
        for row, own in zip(answers.rows, cells, strict=True)
    ]
    return ["patient_id", "site", *TRUTH_COLUMNS[data.target_kind], *columns], rows


def _listing(validation: Validation, header: list[str], rows: list[list[Any]]) -> Html:
    """The rows of `_patients`, folded away, with the most telling first."""
    data = validation.result.dataset
    answers = validation.answers
    outcome = validation.outcome
    if outcome:
        is_right = outcome.truth == outcome.predicted
        order = np.lexsort([-outcome.scores.max(1), is_right])
        title = f"{(~is_right).sum():,} of {len(is_right):,} are wrong, and come first"
    elif data.values is not None and data.events is None:
        order = np.argsort(-np.abs(answers.predicted - data.values[answers.rows]), kind="stable")
        title = "The largest errors come first"
    else:
        order = np.argsort(-answers.predicted, kind="stable")
        title = "The highest risks come first"
    shown = [
        n for n, name in enumerate(header) if not name.startswith(("p_", "share_")) and (n != 1 or data.sites.names)
    ]
    lines = ([_text(rows[row][column]) for column in shown] for row in order[:LISTED_PREDICTIONS])
    headings = [header[column].removesuffix("_id").replace("_", " ").capitalize() for column in shown]
    return folding(title, table(headings, lines))


def _text(cell: Any) -> str:
    return f"{cell:,.5g}" if isinstance(cell, float) else str("" if cell is None else cell)
