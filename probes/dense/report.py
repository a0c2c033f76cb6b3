"""A fine-tuning run's folder: results.json, results.csv, the tables of images, the model and the page."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from slidewise.probes.dense.checkpoint import TuningProgress
from slidewise.probes.dense.task import Assessment, TuningTask, group_unit, resamples_of
from slidewise.probes.report import figures, summary
from slidewise.probes.report.calibration import calibration_curves
from slidewise.probes.report.conclusions import score_sentence
from slidewise.probes.report.files import csv_bytes, rows_csv
from slidewise.probes.report.folder import PAGE, TABLE, ReportFolder
from slidewise.probes.report.markup import Html, folding, image, page, table, tag
from slidewise.probes.report.opening import Opening, data_text, target_text
from slidewise.probes.report.sections import (
    CALIBRATION,
    FOOTER,
    Figures,
    grid_table,
    interval_notes,
    metric_notes,
    site_table,
)
from slidewise.probes.scoring.intervals import Score
from slidewise.probes.scoring.results import Row
from slidewise.probes.scoring.rows import site_rows
from slidewise.probes.scoring.saved import SavedModel
from slidewise.probes.scoring.sites import SITE_ONLY_AUC

SPLIT = "split.csv"
TESTED = "test.csv"
FILES = (SPLIT, TESTED)
TITLES = {"classify": "Fine-tuned classifier", "detect": "Fine-tuned detector", "segment": "Fine-tuned segmenter"}
QUESTIONS = {
    "classify": "How well does {}, trained whole, classify the test patches?",
    "detect": "How well does {}, trained whole, find the objects in the test images?",
    "segment": "How well does {}, trained whole, outline the foreground of the test images?",
}
METRICS = {
    "classify": ("accuracy", "balanced_accuracy", "auc", "auprc", "sensitivity", "specificity", "precision", "f1"),
    "detect": ("f1", "precision", "recall"),
    "segment": ("dice",),
}
PATCHES_A_ROW = 6
LISTED_IMAGES = 200
FEW_GROUPS = 10


@dataclass(frozen=True)
class Finetuned:
    """What `finetune` found, and where it wrote it."""

    task: str
    encoder: str  # its name, as in the rows
    metric: str  # the headline: accuracy, f1 or dice
    rows: list[Row]  # on the test images
    each: dict[str, float]  # each test image's own score, for paired comparisons of encoders
    groups: dict[str, str]  # each test image's patient, or its own id
    split: str  # in words
    warnings: list[str]
    report: Path
    model: Path
    by_site: list[Row]
    resampled: dict[str, Score]  # by metric. Those of two encoders on the same data subtract to a paired difference

    def mean(self, metric: str | None = None, label: str | None = None) -> float:
        """A test score: by default the headline one, over all classes unless `label` names one."""
        return {(row.metric, row.label): row.value.mean for row in self.rows}[metric or self.metric, label]

    def grid(self, by_class: bool = False) -> summary.Grid:
        """The scores as a table, for the page and the terminal."""
        rows = [row for row in self.rows if (row.label is not None) == by_class]
        return summary.grid(rows, (*METRICS[self.task], SITE_ONLY_AUC))


def write_report(
    folder: ReportFolder,
    task: TuningTask,
    assessment: Assessment,
    progress: TuningProgress,
    model: SavedModel,
    split: str,
    source: str,
) -> Finetuned:
    """Publish the model with its page and tables. `split` says how the images of the folder `source` were divided."""
    out = folder.path
    found = task.found
    tested = found.subset("test")
    rows = [Row(model.encoder, metric, value, label=label) for (metric, label), value in assessment.scores.items()]
    each = {example.id: score for example, score in zip(tested, assessment.each, strict=True)}
    groups = {example.id: example.group for example in tested}
    if found.site_only_auc:
        rows.append(Row(model.encoder, SITE_ONLY_AUC, found.site_only_auc))
    assert found.cohort
    places = np.arange(len(tested))
    resamples = resamples_of(tested)
    test_cohort = found.cohort.take(found.cohort.splits.rows("test"))
    by_site = site_rows(test_cohort, resamples.groups, group_unit(tested), places, model.encoder, assessment.rescore)
    result = Finetuned(
        task=model.task,
        encoder=model.encoder,
        metric=task.metric,
        rows=rows,
        each=each,
        groups=groups,
        split=split,
        warnings=found.warnings,
        report=out / PAGE,
        model=out / model.file,
        by_site=by_site,
        resampled=dict(assessment.rescore(resamples, places)),
    )
    mpp = task.spec_fields["mpp"]
    opening = Opening(
        question=QUESTIONS[model.task].format(model.encoder),
        data=data_text(found.cohort, "images", source),
        target=target_text(found.cohort) if model.task == "classify" else ", ".join(found.classes),
        scale=f"{mpp:g} µm per pixel" if mpp else "the images' own, which is not known",
        found=[score_sentence(row) for row in rows if (row.metric, row.label) == (task.metric, None)],
        statements=[split],
        warnings=found.warnings,
    )
    drawn = Figures()
    content = _content(result, task, assessment, progress, model, drawn)
    html = page(f"{TITLES[model.task]}: {model.encoder}", opening.html(), *content)
    listed = [{"probe": model.task, **row.as_dict()} for row in rows]
    files = drawn | {
        model.file: model.as_bytes(),
        SPLIT: csv_bytes(("image", "split", "patient_id"), ((e.id, e.split, e.group) for e in found.examples)),
        TESTED: csv_bytes(("image", *assessment.columns), _lines(result, assessment)),
        TABLE: rows_csv(listed),
        PAGE: html,
    }
    about = {
        "method": task.method,
        "settings": model.details["run"],
        "mpp": task.spec_fields["mpp"],
        **assessment.details,
    }
    about |= {"chosen": asdict(progress.chosen), "validation": model.details["history"]}
    document: dict[str, Any] = {"split": {"statement": split}, "notes": found.notes, "warnings": found.warnings}
    document |= opening.as_dict() | found.cohort.summary()
    document["by_site"] = [{"probe": model.task, **row.as_dict()} for row in by_site]
    folder.publish_report(document | {"classes": found.classes, "probes": {model.task: about}, "rows": listed}, files)
    return result


def _lines(result: Finetuned, assessment: Assessment) -> list[list[object]]:
    return [
        [name, *(round(cell, 4) if isinstance(cell, float) else cell for cell in line)]
        for name, line in zip(result.each, assessment.lines, strict=True)
    ]


def _content(
    result: Finetuned,
    task: TuningTask,
    assessment: Assessment,
    progress: TuningProgress,
    model: SavedModel,
    drawn: Figures,
) -> Iterator[Html]:
    yield tag("p", " ".join([task.method, *task.found.notes]))

    yield tag("h2", "Test scores")
    yield grid_table(result.grid())
    headline = assessment.scores[task.metric, None]
    remarks = ["The scores are of one training run.", *interval_notes(result.rows)]
    if 1 < (headline.n or 0) < FEW_GROUPS:
        remarks.append(f"With only {headline.n} {headline.over}, the intervals are rough.")
    remarks += metric_notes([row.metric for row in result.rows], model.classes)
    if "dice_of_all_foreground" in assessment.details:
        remarks.append(f"Calling every pixel foreground scores {assessment.details['dice_of_all_foreground']:.3f}.")
    if "threshold" in assessment.details:
        remarks.append(f"The score threshold is {assessment.details['threshold']:.2f}.")
    yield tag("p", " ".join(remarks))
    if any(row.label is not None for row in result.rows):
        yield grid_table(result.grid(by_class=True))
    if result.by_site and task.found.cohort:
        yield site_table(result.by_site, METRICS[result.task], len(task.found.cohort.sites.names))
    if assessment.calibration:
        picture = drawn.add("calibration", calibration_curves, {model.encoder: assessment.calibration})
        yield tag("figure", picture, tag("figcaption", CALIBRATION))
    if counts := assessment.details.get("confusion"):
        yield drawn.add("confusion", figures.confusion_matrix, np.array(counts), model.classes, model.encoder)
    else:
        headers = ["Image", *(summary.title(name).replace("_", " ") for name in assessment.columns)]
        listing = table(headers, _lines(result, assessment)[:LISTED_IMAGES])
        yield folding(f"By image (all are in {TESTED})", listing)

    yield tag("h2", "Training")
    yield tag("p", f"The weights are those of step {progress.chosen.step:,}, which did best on the val images.")
    yield tag("figure", drawn.add("training", _curves, progress, summary.title(task.metric)))
    settings = ((key, value) for key, value in model.details["run"].items() if value not in (None, []))
    yield folding("Settings", table(("Setting", "Value"), settings))

    if assessment.pictures:
        yield tag("h2", "Predictions")
        yield tag("p", f"Test images from the worst to the best, evenly spaced in rank. {task.legend}")
    shown = [tag("figure", image(jpeg, "jpeg", text), tag("figcaption", text)) for text, jpeg in assessment.pictures]
    if result.task == "classify":
        shown = [tag("div", *shown[n : n + PATCHES_A_ROW], style="strip") for n in range(0, len(shown), PATCHES_A_ROW)]
    yield from shown
    yield FOOTER


def _curves(progress: TuningProgress, metric: str) -> Figure:
    figure = Figure((7.6, 2.6), layout="constrained")
    steps = [each.step for each in progress.history]
    for axes, key, name in zip(
        figure.subplots(1, 2), ("loss", "score"), ("Training loss", f"Val {metric}"), strict=True
    ):
        axes.plot(steps, [getattr(each, key) for each in progress.history], "o-", ms=4, color=figures.COLOURS[0])
        axes.axvline(progress.chosen.step, color=figures.COLOURS[1], linewidth=1, linestyle=":")
        axes.set(xlabel="Step", ylabel=name, xlim=(0, None))
        axes.grid(axis="y", color="#e6e9ec")
    return figure
