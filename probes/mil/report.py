"""A cross-validation as files: the page, each bag's predictions, and the folds."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from slidewise.probes.mil.figures import loss_curves, roc_curves
from slidewise.probes.mil.heatmaps import examples
from slidewise.probes.mil.outcome import Validated
from slidewise.probes.report import summary
from slidewise.probes.report.figures import confusion_matrix
from slidewise.probes.report.files import PAGE, RESULTS, TABLE, csv_bytes, publish_results
from slidewise.probes.report.markup import Html, join, page, table, tag
from slidewise.probes.report.sections import FOOTER, Figures, folded, score_tables

PREDICTIONS, SPLITS = "predictions.csv", "splits.csv"
FILES = (RESULTS, TABLE, PAGE, PREDICTIONS, SPLITS)
LISTED_PREDICTIONS = 2000
ATTENTION = (
    "The surest right answers of each class, and the surest wrong ones. Colour ranks a bag's tiles from the least "
    "attended (blue) to the most (red), and the most attended follow. Attention shows which tiles decided the answer, "
    "for or against a class; it is not a map of disease."
)


def write_report(validated: Validated, out: Path, heatmaps: int) -> Path:
    """The page shows `validated.result.warnings`, with those of the split and the labels."""
    result, data, kind, figures = validated.result, validated.cohort.dataset, validated.cohort.kind, Figures()
    splits, warnings = summary.statements([result])
    html = page(
        "Slide classification",
        *(tag("p", text, style="split") for text in splits),
        *(tag("p", text, style="warning") for text in warnings),
        _classes(validated),
        tag("h2", "Scores"),
        tag("p", result.method, f" Back end: {result.details['backend']}."),
        *score_tables(result, f"{kind}s"),
        tag("h2", "Curves"),
        tag("p", "ROC curves and confusion pool the test bags of all folds. Thin lines are single folds."),
        *(folded(result, encoder, _curves(validated, encoder, figures)) for encoder in validated.fitted),
        *_attention(validated, heatmaps),
        tag("h2", "Predictions"),
        *(_listing(validated, encoder) for encoder in validated.fitted),
        FOOTER,
    )
    names = ["slide_id", "patient_id"] if kind == "slide" else ["patient_id"]
    predictions = (row for encoder in validated.fitted for row in _predictions(validated, encoder))
    parts = (
        (number, *_names(validated, bag), data.labels[bag], part)
        for number, fold in enumerate(validated.folds)
        for part, bags in fold._asdict().items()
        for bag in bags
    )
    columns = ["encoder", "fold", *names, "label", "predicted", *(f"p_{name}" for name in data.labels.names)]
    files = figures | {PAGE: html}
    files |= {
        PREDICTIONS: csv_bytes(columns, predictions),
        SPLITS: csv_bytes(["fold", *names, "label", "split"], parts),
    }
    return publish_results([result], out, files, bags=len(data))


def _names(validated: Validated, bag: int) -> list[str | None]:
    data = validated.cohort.dataset
    return [data.slides[bag]] * (validated.cohort.kind == "slide") + [data.patients[bag]]


def _predictions(validated: Validated, encoder: str) -> Iterator[list[Any]]:
    labels = validated.cohort.dataset.labels
    for (fold, bag), found in zip(
        validated.tests.tolist(), np.concatenate(validated.fitted[encoder].tested), strict=True
    ):
        yield [
            encoder,
            fold,
            *_names(validated, bag),
            labels[bag],
            labels.names[found.argmax()],
            *np.exp(found).tolist(),
        ]


def _classes(validated: Validated) -> Html:
    data, bags = validated.cohort.dataset, next(iter(validated.cohort.bags.values()))
    lines = []
    for name in data.labels.names:
        rows = data.labels.rows(name)
        patients, tiles = len(data.patients.take(rows).names), np.median([bags[row].shape[0] for row in rows])
        lines.append([name, f"{len(rows):,}", f"{patients:,}" if patients else "unknown", f"{tiles:,.0f}"])
    return table(["Class", "Bags", "Patients", "Median tiles"], lines)


def _curves(validated: Validated, encoder: str, figures: Figures) -> Html:
    fit, labels = validated.fitted[encoder], validated.cohort.dataset.labels
    truths, counts = [labels.codes[fold.test] for fold in validated.folds], validated.result.confusions[encoder]
    return join(
        [
            figures.add(f"mil-roc-{encoder}", roc_curves, fit, truths, labels.names, encoder),
            figures.add(f"mil-confusion-{encoder}", confusion_matrix, counts, labels.names, encoder),
            figures.add(f"mil-loss-{encoder}", loss_curves, fit, encoder),
        ]
    )


def _attention(validated: Validated, count: int) -> Iterator[Html]:
    if count and next(iter(validated.fitted.values())).ensemble.networks[0].attends:
        yield join([tag("h2", "Attention"), tag("p", ATTENTION)])
        for encoder in validated.fitted:
            yield folded(validated.result, encoder, join(examples(validated, encoder, count)))


def _listing(validated: Validated, encoder: str) -> Html:
    data, tests, tested = validated.cohort.dataset, validated.tests, np.concatenate(validated.fitted[encoder].tested)
    truth, predicted = data.labels.codes[tests[:, 1]], tested.argmax(1)
    lines = []
    for row in np.lexsort([-tested.max(1), truth == predicted])[:LISTED_PREDICTIONS]:
        (fold, bag), name = tests[row], data.labels.names[predicted[row]]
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
