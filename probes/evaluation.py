"""Run several probes on one dataset, and write their report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Observer, as_observer
from slidewise.engine.core.validation import check_range
from slidewise.probes.cohort.by_slide import by_slide
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.settings import Protocol
from slidewise.probes.report import summary
from slidewise.probes.report.files import KEEP_THE_MODEL, check_kinds, publish_probes
from slidewise.probes.report.folder import ReportFolder
from slidewise.probes.scoring.results import Result
from slidewise.probes.scoring.saved import model_file
from slidewise.probes.solvers.settings import (
    ALL_PROBES,
    EXAMPLES,
    PROBES,
    Compute,
    Linear,
    Probe,
    Retrieval,
    Robustness,
)

MAX_EXAMPLES = 20


def _run(name: str, dataset: Dataset, probe: Probe, protocol: Protocol, compute: Compute) -> Result:
    """A probe's module is imported only to run it, since some need torch and others do not."""
    run = getattr(import_module(f"slidewise.probes.{name}"), f"{name}_probe")
    return run(dataset, probe, protocol, compute)


RUNNERS: dict[str, Callable[..., Result]] = {name: partial(_run, name) for name in PROBES}


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` found, and where its page is."""

    results: dict[str, Result]  # by probe
    report: Path


def _settings(probe: Probe | str) -> Probe:
    if isinstance(probe, Probe):
        return probe
    if isinstance(probe, str) and probe in PROBES:
        return PROBES[probe]()
    raise SlidewiseError(f"A probe is one of {', '.join(RUNNERS)}, or settings such as Linear(); not {probe!r}.")


def check_probe(dataset: Dataset, probe: Probe) -> None:
    """Refuse a probe that does not suit the labels, before any other has run. No feature is read."""
    if isinstance(probe, Robustness):
        from slidewise.probes.robustness import balanced_rows

        balanced_rows(dataset, probe.sample, 0)
    if isinstance(probe, Retrieval) and probe.level == "slide":
        dataset.check_classes()
        by_slide(dataset)


def evaluate(
    dataset: Dataset,
    out: str | Path,
    probes: Probe | str | Sequence[Probe | str] = ALL_PROBES,
    protocol: Protocol = Protocol(),
    compute: Compute = Compute(),
    examples: int = EXAMPLES,
    observer: Observer | Callable[[str], None] | None = None,
) -> Evaluation:
    """Run some probes on a dataset, and write one report of them.

    It replaces an earlier report of the probes in `out`, but is refused if a saved model would be lost.

    Args:
        dataset: The tiles, from `from_store` or `from_arrays`.
        out: The folder for report.html, results.json, results.csv, figures/ and models/.
        probes: Each probe as its settings, such as `Svm(folds=5)`, or by name for its defaults.
        protocol: Which tiles train, and which are scored.
        compute: The device and the libraries to use.
        examples: How many good and how many bad retrieval queries are pictured. 0 keeps tissue out of the page.
        observer: Hears of each probe as it starts, and of the warnings at the end.
    """
    observer = as_observer(observer)
    chosen = [_settings(probe) for probe in ([probes] if isinstance(probes, Probe | str) else probes)]
    names = [probe.name for probe in chosen]
    check_kinds(names)
    check_range("examples", examples, 0, MAX_EXAMPLES)
    with ReportFolder(out, "probe") as folder:
        models = [model_file(encoder) for encoder in dataset.made_by] if Linear.name in names else []
        folder.expect_models(models, observer, KEEP_THE_MODEL)
        for probe in chosen:
            check_probe(dataset, probe)
        results = {}
        for probe in chosen:
            observer.note(f"Running {probe.name} on {len(dataset):,} tiles, for {', '.join(dataset.features)}.")
            results[probe.name] = RUNNERS[probe.name](dataset, probe, protocol, compute)
        report = publish_probes(list(results.values()), folder, examples)
    _, warnings = summary.statements(list(results.values()))
    for warning in warnings:
        observer.warn(warning)
    return Evaluation(results, report)
