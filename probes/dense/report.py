"""A fine-tuning run's folder: results.json, results.csv, the tables of images, the model and the page."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from slidewise.probes.dense.checkpoint import TuningProgress
from slidewise.probes.dense.task import Assessment, TuningTask
from slidewise.probes.report import figures, summary
from slidewise.probes.report.files import csv_bytes, rows_csv
from slidewise.probes.report.folder import PAGE, TABLE, ReportFolder
from slidewise.probes.report.markup import Html, folding, image, page, table, tag
from slidewise.probes.report.sections import FOOTER, Figures, grid_table
from slidewise.probes.scoring.results import Row
from slidewise.probes.scoring.saved import SavedModel

SPLIT = "split.csv"
TESTED = "test.csv"
FILES = (SPLIT, TESTED)
TITLES = {"classify": "Fine-tuned classifier", "detect": "Fine-tuned detector", "segment": "Fine-tuned segmenter"}
METRICS = {
    "classify": ("accuracy", "precision", "recall", "f1", "auc"),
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

    def mean(self, metric: str | None = None, label: str | None = None) -> float:
        """A test score: by default the headline one, over all classes unless `label` names one."""
        return {(row.metric, row.label): row.value.mean for row in self.rows}[metric or self.metric, label]

    def grid(self, by_class: bool = False) -> summary.Grid:
        """The scores as a table, for the page and the terminal."""
        return summary.grid([row for row in self.rows if (row.label is not None) == by_class], METRICS[self.task])


def write_report(
    folder: ReportFolder,
    task: TuningTask,
    assessment: Assessment,
    progress: TuningProgress,
    model: SavedModel,
    split: str,
) -> Finetuned:
    """Publish the model with its page and tables. `split` says in words how the images were divided."""
    out = folder.path
    found = task.found
    tested = found.subset("test")
    rows = [Row(model.encoder, metric, value, label=label) for (metric, label), value in assessment.scores.items()]
    each = {example.id: score for example, score in zip(tested, assessment.each, strict=True)}
    groups = {example.id: example.group for example in tested}
    result = Finetuned(
        model.task, model.encoder, task.metric, rows, each, groups, split, found.warnings, out / PAGE, out / model.file
    )
    drawn = Figures()
    html = page(f"{TITLES[model.task]}: {model.encoder}", *_content(result, task, assessment, progress, model, drawn))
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
    document = {"split": {"statement": split}, "notes": found.notes, "warnings": found.warnings}
    document |= found.cohort.summary() if found.cohort else {}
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
    yield tag("p", result.split, style="split")
    yield from (tag("p", text, style="warning") for text in result.warnings)
    yield tag("p", " ".join([task.method, *task.found.notes]))

    yield tag("h2", "Test scores")
    yield grid_table(result.grid())
    headline = assessment.scores[task.metric, None]
    remarks = []
    if headline.ci95:
        remarks.append(f"Small figures are 95% intervals over {headline.n} {headline.over}, for this one training run.")
    if 1 < (headline.n or 0) < FEW_GROUPS:
        remarks.append("With so few, they are rough.")
    if "dice_of_all_foreground" in assessment.details:
        remarks.append(f"Calling every pixel foreground scores {assessment.details['dice_of_all_foreground']:.3f}.")
    if "threshold" in assessment.details:
        remarks.append(f"The score threshold is {assessment.details['threshold']:.2f}.")
    yield tag("p", " ".join(remarks))
    if any(row.label is not None for row in result.rows):
        yield grid_table(result.grid(by_class=True))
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
