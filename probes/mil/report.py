"""A cross-validation as files: the page, each bag's predictions, and the folds."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from slidewise.engine.slides.supervised import SlideReader
from slidewise.probes.mil.figures import has_fold_curves, loss_curves, roc_curves
from slidewise.probes.mil.heatmaps import examples
from slidewise.probes.mil.outcome import CrossValidation
from slidewise.probes.mil.tables import listing, predictions_csv, splits_csv
from slidewise.probes.report.figures import confusion_matrix
from slidewise.probes.report.files import publish_results
from slidewise.probes.report.folder import PAGE, ReportFolder
from slidewise.probes.report.markup import Html, join, page, table, tag
from slidewise.probes.report.measured import CAPTIONS, answers_figure, findings
from slidewise.probes.report.opening import opening_of
from slidewise.probes.report.sections import FOOTER, Figures, calibration, folded, score_tables
from slidewise.probes.scoring.measured import each_patient_once

PREDICTIONS = "predictions.csv"
SPLITS = "splits.csv"
FILES = (PREDICTIONS, SPLITS)
TITLES = {"class": "Slide classification", "value": "A value from slides", "survival": "Survival from slides"}
ATTENTION = (
    "Colour ranks a bag's tiles from the least attended (blue) to the most (red), and the most attended follow. "
    "Attention shows which tiles decided the answer, in either direction; it is not a map of disease."
)


def write_report(validation: CrossValidation, folder: ReportFolder, heatmaps: int) -> Path:
    """Publish the page, the tables and the models, and return the page's path. `heatmaps` bags are pictured."""
    result = validation.result
    data = validation.cohort.dataset
    subject = f"survival ({data.target})" if data.target_kind == "survival" else data.target
    opening = opening_of(
        [result], f"Can {subject} be predicted from the slides of patients that the model has not seen?"
    )
    opening = replace(opening, found=findings(result))
    figures = Figures()
    html = page(
        TITLES[data.target_kind],
        opening.html(),
        _bags(validation),
        tag("h2", "Scores"),
        tag("p", result.method, f" Back end: {result.details['backend']}."),
        *score_tables(result, result.things),
        tag("h2", "Curves"),
        tag("p", _about_curves(validation)),
        *(folded(result, name, _curves(validation, name, figures)) for name in validation.fits),
        *calibration(result, figures),
        *_attention(validation, heatmaps),
        tag("h2", "Predictions"),
        tag("p", f"{PREDICTIONS} has every bag."),
        *(listing(validation, name) for name in validation.fits),
        FOOTER,
    )
    files = figures | {PAGE: html, PREDICTIONS: predictions_csv(validation), SPLITS: splits_csv(validation)}
    return publish_results([result], folder, files, opening, bags=len(data))


def _bags(validation: CrossValidation) -> Html:
    """How many bags, patients and tiles there are: of each class, or with and without the event."""
    data = validation.cohort.dataset
    bags = next(iter(validation.cohort.bags.values()))
    if data.events is not None:
        groups = {"Event": np.flatnonzero(data.events), "Censored": np.flatnonzero(~data.events)}
    else:
        groups = {name: data.labels.rows(name) for name in data.labels.names} or {"All": np.arange(len(data))}
    lines = []
    for name, rows in groups.items():
        if len(rows):
            patients = len(data.patients.take(rows).names)
            tiles = np.median([bags[row].shape[0] for row in rows.tolist()])
            lines.append([name, f"{len(rows):,}", f"{patients:,}" if patients else "unknown", f"{tiles:,.0f}"])
    return table(["Class" if data.labels.names else "", "Bags", "Patients", "Median tiles"], lines)


def _about_curves(validation: CrossValidation) -> str:
    data = validation.cohort.dataset
    pooled = "The tests of all folds are shown together. " if len(validation.folds) > 1 else ""
    if pooled and data.target_kind == "survival":
        pooled += "The log-rank test and the hazard ratio compare patients only within their fold. "
    if data.target_kind != "class":
        return pooled + CAPTIONS[data.target_kind]
    if len(data.labels.names) > 2:
        return f"{pooled}Each ROC curve is of one class against the rest."
    has_thin_lines = has_fold_curves(validation.outcomes(next(iter(validation.fits))))
    return pooled + ("Thin ROC curves are single folds." if has_thin_lines else "")


def _curves(validation: CrossValidation, name: str, figures: Figures) -> Html:
    result = validation.result
    classes = result.dataset.labels.names
    if classes:
        parts = [
            figures.add(f"mil-roc-{name}", roc_curves, validation.outcomes(name), classes, name),
            figures.add(f"mil-confusion-{name}", confusion_matrix, result.confusions[name], classes, name),
        ]
    else:
        parts = [answers_figure(result, name, each_patient_once(validation.answers(name)), figures)]
    fit = validation.fits[name]
    return join([*parts, figures.add(f"mil-loss-{name}", loss_curves, fit.losses, fit.best_epochs, name)])


def _attention(validation: CrossValidation, count: int) -> Iterator[Html]:
    attending = [name for name, fit in validation.fits.items() if fit.ensemble.networks[0].attends]
    if count and attending:
        yield join([tag("h2", "Attention"), tag("p", ATTENTION)])
        with SlideReader() as reader:
            for name in attending:
                yield folded(validation.result, name, join(examples(validation, name, count, reader)))
