"""The files of a report on the probes, and the tables that every report shares."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Observer, as_observer
from slidewise.engine.core.tables import csv_bytes
from slidewise.probes.report import summary
from slidewise.probes.report.folder import PAGE, TABLE, ReportFolder
from slidewise.probes.report.opening import Opening, opening_of
from slidewise.probes.report.sections import Figures, report_page
from slidewise.probes.scoring.metrics import positive_class
from slidewise.probes.scoring.results import Result
from slidewise.probes.solvers.settings import EXAMPLES

POINTS = "tsne.csv"
NEAREST_SLIDES = "nearest_slides.csv"
COLUMNS = (
    "probe", "encoder", "metric", "fraction", "class", "mean", "sd", "ci95_low", "ci95_high", "n", "over", "converged",
    "model",
)  # fmt: skip
QUESTIONS = {
    "robustness": "Does the class or the site decide which tiles each encoder puts near each other?",
    "tsne": "Which tiles does each encoder put near each other?",
}
QUESTION = "How well do the frozen features of each encoder tell the classes apart?"  # of every other probe
KEEP_THE_MODEL = (
    "Choose another --out. To have several probes in one report, run them together with the linear probe, "
    "as `probe all` does."
)


def write_report(
    results: Sequence[Result],
    out: str | Path,
    examples: int = EXAMPLES,
    observer: Observer | Callable[[str], None] | None = None,
) -> Path:
    """Write the report of some probes' results, and return the path of its page.

    It replaces an earlier report of the probes in `out`, and no other file. It never deletes a saved model.

    Args:
        results: At most one result of each kind of probe, all from the same kind of split.
        out: The folder for report.html, results.json, results.csv, figures/ and models/.
        examples: How many good and how many bad retrieval queries are pictured. 0 keeps tissue out of the page.
        observer: Hears if a saved model is replaced.
    """
    with ReportFolder(out, "probe") as folder:
        models = [model.file for result in results for model in result.models]
        folder.expect_models(models, as_observer(observer), KEEP_THE_MODEL)
        return publish_probes(results, folder, examples)


def publish_probes(results: Sequence[Result], folder: ReportFolder, examples: int) -> Path:
    """`write_report` in a folder that has been claimed already."""
    check_kinds([result.probe for result in results])
    if len({(result.design.kind, result.design.unit) for result in results if result.design}) > 1:
        raise SlidewiseError("These results come from different kinds of split: write a report for each.")
    figures = Figures()
    scored = [result for result in results if result.rows] or results
    opening = opening_of(results, " ".join(dict.fromkeys(QUESTIONS.get(each.probe, QUESTION) for each in scored)))
    html = report_page(results, opening, figures, examples)
    files = dict(figures)
    for result in results:
        if result.layouts:
            files[POINTS] = _points(result)
        if result.neighbours and result.things == "slides":
            files[NEAREST_SLIDES] = nearest_slides_csv(result)
    counts = {result.things: len(result.dataset) for result in reversed(results)}
    return publish_results(results, folder, files | {PAGE: html}, opening, **counts)


def publish_results(
    results: Sequence[Result],
    folder: ReportFolder,
    files: dict[str, bytes],
    opening: Opening | None = None,
    **counts: int,
) -> Path:
    """Write `files`, of which one is the page, with results.json, results.csv and the results' models."""
    return folder.publish_report(*results_files(results, files, opening, **counts))


def results_files(
    results: Sequence[Result], files: dict[str, bytes], opening: Opening | None = None, **counts: int
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """What results.json says, and `files` with results.csv and the results' models."""
    rows = [{"probe": result.probe, **row.as_dict()} for result in results for row in result.rows]
    _, warnings = summary.statements(results)
    designs = [result.design for result in results if result.design]
    split = None
    if designs:
        statement = " ".join(dict.fromkeys(design.statement for design in designs))
        split = {"kind": designs[0].kind, "kept_apart": designs[0].kept_apart, "statement": statement}
    document = {
        **(opening.as_dict() if opening else {}),
        "split": split,
        "warnings": warnings,
        **counts,
        **results[0].dataset.summary(),
        "classes": results[0].dataset.labels.names,
        "probes": {result.probe: about(result) for result in results},
        "rows": rows,
        "differences": [{"probe": result.probe, **row.as_dict()} for result in results for row in result.differences],
        "by_site": [{"probe": result.probe, **row.as_dict()} for result in results for row in result.by_site],
    }
    models = {name: data for result in results for model in result.models for name, data in model.files().items()}
    return document, {**files, **models, TABLE: rows_csv(rows)}


def rows_csv(rows: Iterable[dict[str, Any]], columns: Sequence[str] = COLUMNS) -> bytes:
    """results.csv, from the rows of results.json. An interval takes two columns."""
    lines = []
    for row in rows:
        low, high = row.get("ci95", (None, None))
        flat = row | {"ci95_low": low, "ci95_high": high}
        lines.append([flat.get(column) for column in columns])
    return csv_bytes(columns, lines)


def check_kinds(probes: Sequence[str]) -> None:
    """Refuse two probes of one kind, whose rows could not be told apart."""
    if not probes or len(set(probes)) < len(probes):
        raise SlidewiseError("A report takes at least one probe, and each kind only once.")


def about(result: Result) -> dict[str, Any]:
    """What results.json says of a probe, besides its rows."""
    described = {"method": result.method, "pooling": result.pooling, "settings": result.settings, **result.details}
    positive = positive_class(result.dataset.labels.names)
    if positive is not None and result.confusions:
        described["positive_class"] = result.dataset.labels.names[positive]
    if result.calibrations:
        described["calibration"] = {
            name: {key: getattr(found, key).tolist() for key in ("predicted", "observed", "counts")}
            for name, found in result.calibrations.items()
        }
    if result.confusions:
        described["confusion"] = {name: counts.tolist() for name, counts in result.confusions.items()}
    return described


def nearest_slides_csv(result: Result) -> bytes:
    """What slide retrieval found for each query, nearest first."""
    data = result.dataset
    lines = (
        (encoder, data.slides[query], data.labels[query], rank, data.slides[row], data.labels[row], round(score, 4))
        for encoder, found in result.neighbours.items()
        for query, rows, scores in zip(found.queries, found.rows, found.scores.tolist(), strict=True)
        for rank, (row, score) in enumerate(zip(rows, scores, strict=True), 1)
        if row >= 0
    )
    return csv_bytes(("encoder", "query", "query_class", "rank", "slide", "class", "cosine"), lines)


def _points(result: Result) -> bytes:
    data = result.dataset
    rows = (
        (encoder, data.place(row), data.labels[row], data.slides[row], data.patients[row], x, y)
        for encoder, layout in result.layouts.items()
        for row, (x, y) in zip(layout.rows, layout.points.astype(float).round(4).tolist(), strict=True)
    )
    return csv_bytes(("encoder", "tile", "class", "slide", "patient", "x", "y"), rows)
