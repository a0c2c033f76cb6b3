"""A cross-validation as files: the page, each bag's predictions, and the folds."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from slidewise.engine.slides.supervised import SlideReader
from slidewise.probes.mil.figures import loss_curves, roc_curves
from slidewise.probes.mil.heatmaps import examples
from slidewise.probes.mil.outcome import CrossValidation
from slidewise.probes.report import summary
from slidewise.probes.report.figures import confusion_matrix
from slidewise.probes.report.files import csv_bytes, publish_results
from slidewise.probes.report.folder import PAGE, ReportFolder
from slidewise.probes.report.markup import Html, join, page, table, tag
from slidewise.probes.report.sections import FOOTER, Figures, folded, score_tables

PREDICTIONS = "predictions.csv"
SPLITS = "splits.csv"
FILES = (PREDICTIONS, SPLITS)
LISTED_PREDICTIONS = 2000
ATTENTION = (
    "The surest right answers of each class, and the surest wrong ones. Colour ranks a bag's tiles from the least "
    "attended (blue) to the most (red), and the most attended follow. Attention shows which tiles decided the answer, "
    "for or against a class; it is not a map of disease."
)


def write_report(validation: CrossValidation, folder: ReportFolder, heatmaps: int) -> Path:
    """Publish the page, the tables and the models, and return the page's path. `heatmaps` bags are pictured."""
    result = validation.result
    data = validation.cohort.dataset
    kind = validation.cohort.kind
    figures = Figures()
    splits, warnings = summary.statements([result])
    html = page(
        "Slide classification",
        *(tag("p", text, style="split") for text in splits),
        *(tag("p", text, style="warning") for text in warnings),
        _classes(validation),
        tag("h2", "Scores"),
        tag("p", result.method, f" Back end: {result.details['backend']}."),
        *score_tables(result, f"{kind}s"),
        tag("h2", "Curves"),
        tag("p", "ROC curves and confusion pool the test bags of all folds. Thin lines are single folds."),
        *(folded(result, encoder, _curves(validation, encoder, figures)) for encoder in validation.fits),
        *_attention(validation, heatmaps),
        tag("h2", "Predictions"),
        *(_listing(validation, encoder) for encoder in validation.fits),
        FOOTER,
    )
    names = ["slide_id", "patient_id"] if kind == "slide" else ["patient_id"]
    predictions = (row for encoder in validation.fits for row in _predictions(validation, encoder))
    parts = (
        (number, *_names(validation, bag), data.labels[bag], part)
        for number, fold in enumerate(validation.folds)
        for part, bags in fold._asdict().items()
        for bag in bags
    )
    columns = ["encoder", "fold", *names, "label", "predicted", *(f"p_{name}" for name in data.labels.names)]
    files = figures | {PAGE: html}
    files |= {
        PREDICTIONS: csv_bytes(columns, predictions),
        SPLITS: csv_bytes(["fold", *names, "label", "split"], parts),
    }
    return publish_results([result], folder, files, bags=len(data))


def _names(validation: CrossValidation, bag: int) -> list[str | None]:
    data = validation.cohort.dataset
    return [data.slides[bag], data.patients[bag]] if validation.cohort.kind == "slide" else [data.patients[bag]]


def _predictions(validation: CrossValidation, encoder: str) -> Iterator[list[Any]]:
    labels = validation.cohort.dataset.labels
    for (fold, bag), found in zip(
        validation.tests.tolist(), np.concatenate(validation.fits[encoder].tested), strict=True
    ):
        yield [
            encoder,
            fold,
            *_names(validation, bag),
            labels[bag],
            labels.names[found.argmax()],
            *np.exp(found).tolist(),
        ]


def _classes(validation: CrossValidation) -> Html:
    data = validation.cohort.dataset
    bags = next(iter(validation.cohort.bags.values()))
    lines = []
    for name in data.labels.names:
        rows = data.labels.rows(name)
        patients = len(data.patients.take(rows).names)
        tiles = np.median([bags[row].shape[0] for row in rows])
        lines.append([name, f"{len(rows):,}", f"{patients:,}" if patients else "unknown", f"{tiles:,.0f}"])
    return table(["Class", "Bags", "Patients", "Median tiles"], lines)


def _curves(validation: CrossValidation, encoder: str, figures: Figures) -> Html:
    fit = validation.fits[encoder]
    labels = validation.cohort.dataset.labels
    truths = [labels.codes[fold.test] for fold in validation.folds]
    counts = validation.result.confusions[encoder]
    return join(
        [
            figures.add(f"mil-roc-{encoder}", roc_curves, fit, truths, labels.names, encoder),
            figures.add(f"mil-confusion-{encoder}", confusion_matrix, counts, labels.names, encoder),
            figures.add(f"mil-loss-{encoder}", loss_curves, fit, encoder),
        ]
    )


def _attention(validation: CrossValidation, count: int) -> Iterator[Html]:
    if count and next(iter(validation.fits.values())).ensemble.networks[0].attends:
        yield join([tag("h2", "Attention"), tag("p", ATTENTION)])
        with SlideReader() as reader:
            for encoder in validation.fits:
                yield folded(validation.result, encoder, join(examples(validation, encoder, count, reader)))


def _listing(validation: CrossValidation, encoder: str) -> Html:
    data = validation.cohort.dataset
    tests = validation.tests
    tested = np.concatenate(validation.fits[encoder].tested)
    truth = data.labels.codes[tests[:, 1]]
    predicted = tested.argmax(1)
    lines = []
    for row in np.lexsort([-tested.max(1), truth == predicted])[:LISTED_PREDICTIONS]:
        fold, bag = tests[row]
        name = data.labels.names[predicted[row]]
        said = name if truth[row] == predicted[row] else tag("b", name, " (wrong)")
        lines.append(
            [
                data.slides[bag],
                data.patients[bag] or "",
                fold,
                data.labels[bag],
                said,
                f"{np.exp(tested[row].max()):.3f}",
            ]
        )
    title = f"{encoder}: {(truth != predicted).sum():,} of {len(truth):,} are wrong, and come first"
    rest = tag("p", f"{PREDICTIONS} has every bag, with the probability of every class.")
    listing = table(["Bag", "Patient", "Fold", "Label", "Predicted", "Probability"], lines)
    return tag("details", tag("summary", title), listing, rest)
