"""The main job from end to end, on slides that the product draws itself."""

from collections.abc import Sequence
from pathlib import Path

from slidewise.engine.core.errors import writing
from slidewise.engine.core.progress import Observer
from slidewise.engine.pipeline.embedder import embed
from slidewise.engine.pipeline.report import Report
from slidewise.engine.sample.files import write_sample
from slidewise.engine.store.sheet import write_sheet
from slidewise.probes.cohort.stored import from_store
from slidewise.probes.evaluation import Evaluation, evaluate
from slidewise.probes.solvers.settings import Linear, Retrieval, Svm, Tsne

PROBES = (Linear(fractions=(0.1, 0.3, 0.5, 0.7)), Svm(folds=4), Retrieval(), Tsne(perplexity=10))  # for four patients
SYNTHETIC = "These slides are synthetic drawings. The scores show how a report reads, not how good an encoder is."


def embed_sample(out: Path, encoders: str | Sequence[str], observer: Observer) -> tuple[Report, Path]:
    """Draw the sample in `out` and embed it. Returns the report of that run, and the path of its contact sheet."""
    with writing(out):
        write_sample(out)
    report = embed(out / "manifest.csv", out / "store", encoders, overwrite=True, observer=observer)
    write_sheet(report.store, report.records, out / "tissue.html")
    return report, out / "tissue.html"


def run_demo(out: Path, encoders: str | Sequence[str], observer: Observer) -> tuple[Report, Path, Evaluation | None]:
    """Embed the sample and, if no slide failed, probe its annotated structures."""
    report, sheet = embed_sample(out, encoders, observer)
    if report.failed:
        return report, sheet, None
    dataset = from_store(report.store, annotations=out / "annotations").noting(SYNTHETIC)
    return report, sheet, evaluate(dataset, out / "report", PROBES, observer=observer)
