"""The main job, on slides that the product draws itself."""

from collections.abc import Sequence
from pathlib import Path

from slidewise.engine.pipeline.embedder import embed
from slidewise.engine.pipeline.report import Observer, Report
from slidewise.engine.sample import write_sample
from slidewise.engine.store.atomic import writing
from slidewise.engine.store.sheet import write_sheet


def run_demo(out: Path, encoders: str | Sequence[str], observer: Observer) -> tuple[Report, Path]:
    """The report of the run, and its contact sheet."""
    with writing(out):
        write_sample(out)
    report = embed(out / "manifest.csv", out / "store", encoders, overwrite=True, observer=observer)
    write_sheet(report.store, report.records, out / "tissue.html")
    return report, out / "tissue.html"
