"""Write an evaluation's folder. Every file is complete on the disk before the first takes its name."""

import csv
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from slidewise.engine.core.atomic import atomic_file, remove
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.text import printable
from slidewise.probes.report import summary
from slidewise.probes.report.sections import FIGURES, Figures, report_page
from slidewise.probes.scoring.results import Result
from slidewise.probes.scoring.saved import MODELS
from slidewise.probes.settings import EXAMPLES

GENERATOR = "Slidewise"
RESULTS, TABLE, PAGE, POINTS = "results.json", "results.csv", "report.html", "tsne.csv"
COLUMNS = (
    "probe",
    "encoder",
    "metric",
    "fraction",
    "class",
    "mean",
    "sd",
    "ci95_low",
    "ci95_high",
    "n",
    "over",
    "converged",
)
FORMULA_STARTS = tuple("=+-@")


def write_report(results: Sequence[Result], out: str | Path, examples: int = EXAMPLES) -> Path:
    """Replaces an earlier report in `out`, and no other file. Returns the page's path."""
    check_kinds([result.probe for result in results])
    if len({(result.design.kind, result.design.unit) for result in results if result.design}) > 1:
        raise SlidewiseError("These results come from different kinds of split: write a report for each.")
    html = report_page(results, drawn := Figures(), examples)
    files = dict(drawn)
    if mapped := next((result for result in results if result.layouts), None):
        files[POINTS] = _points(mapped)
    return publish_results(results, user_path(out), files | {PAGE: html}, tiles=len(results[0].dataset))


def publish_results(results: Sequence[Result], out: Path, files: dict[str, bytes], **counts: int) -> Path:
    """Write `files`, of which one is the page, with results.json, results.csv and the results' models."""
    rows = [{"probe": result.probe, **row.as_dict()} for result in results for row in result.rows]
    warnings = summary.statements(results)[1]
    splits = dict.fromkeys(result.design.statement for result in results if result.design)
    design = next((result.design for result in results if result.design), None)
    document = {
        "split": design and {"kind": design.kind, "kept_apart": design.unit, "statement": " ".join(splits)},
        "warnings": warnings,
        **counts,
        **results[0].dataset.summary(),
        "classes": results[0].dataset.labels.names,
        "probes": {result.probe: about(result) for result in results},
        "rows": rows,
        "differences": [{"probe": result.probe, **row.as_dict()} for result in results for row in result.differences],
    }
    files = files | {model.file: model.as_bytes() for result in results for model in result.models}
    publish(out, document, files | {TABLE: rows_csv(rows)})
    return out / PAGE


def rows_csv(rows: Iterable[dict[str, Any]], columns: Sequence[str] = COLUMNS) -> bytes:
    flat = (row | dict(zip(("ci95_low", "ci95_high"), row.get("ci95", ()), strict=False)) for row in rows)
    return csv_bytes(columns, ([row.get(key) for key in columns] for row in flat))


def check_kinds(probes: Sequence[str]) -> None:
    """The rows of two probes of one kind could not be told apart."""
    if not probes or len(set(probes)) < len(probes):
        raise SlidewiseError("A report takes at least one probe, and each kind only once.")


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return "'" * value.lstrip().startswith(FORMULA_STARTS) + printable(value)

    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([header, *(map(cell, row) for row in rows)])
    return text.getvalue().encode()


def check_folder(out: Path, names: Iterable[str] = (RESULTS, TABLE, PAGE)) -> list[str]:
    """Refuse a folder that cannot take a report. Returns the files of the earlier report there, if any."""
    nearest = next(folder for folder in (out.absolute(), *out.absolute().parents) if os.path.lexists(folder))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise SlidewiseError(f"Cannot write to {out}: {nearest} is not a folder that can be written to.")
    earlier = []
    with suppress(OSError, ValueError, LookupError, TypeError):
        document = json.loads((out / RESULTS).read_bytes())
        earlier = [RESULTS, *document["files"]] if document["generator"] == GENERATOR else []
    for name in names:
        if (out / name).is_dir() or (os.path.lexists(out / name) and name not in earlier):
            raise SlidewiseError(f"{out / name} exists and is not part of a Slidewise report: choose another --out.")
    return earlier


def publish(out: Path, document: Mapping[str, Any], files: Mapping[str, bytes]) -> None:
    """`document` becomes results.json, which lists `files` so that a later run knows what it may replace."""
    earlier = check_folder(out, [RESULTS, *files])
    whole = {"generator": GENERATOR, "version": version("slidewise"), **document, "files": list(files)}
    text = json.dumps(whole, indent=1, allow_nan=False, default=np.generic.item)
    with ExitStack() as pending:  # they are renamed in reverse, so results.json is first
        for name, content in {**files, RESULTS: text.encode()}.items():
            file = pending.enter_context(atomic_file(out / name))
            file.write(content)
            file.flush()
    for path in (*(out / FIGURES).glob("*"), *(out / MODELS).glob("*"), out / POINTS):
        if (name := path.relative_to(out).as_posix()) in earlier and name not in files:
            remove(path)


def about(result: Result) -> dict[str, Any]:
    confusions = {"confusion": {name: counts.tolist() for name, counts in result.confusions.items()}}
    return {"method": result.method, "settings": result.settings, **result.details} | (
        confusions if result.confusions else {}
    )


def _points(result: Result) -> bytes:
    data = result.dataset
    rows = (
        (encoder, data.place(row), data.labels[row], data.slides[row], data.patients[row], x, y)
        for encoder, layout in result.layouts.items()
        for row, (x, y) in zip(layout.rows, layout.points.astype(float).round(4).tolist(), strict=True)
    )
    return csv_bytes(("encoder", "tile", "class", "slide", "patient", "x", "y"), rows)
