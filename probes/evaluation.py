"""Run several probes on one dataset, and write their report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.validation import check_range
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.settings import Protocol
from slidewise.probes.linear import linear_probe
from slidewise.probes.report.files import check_folder, check_kinds, write_report
from slidewise.probes.retrieval import retrieval_probe
from slidewise.probes.scoring.results import Result
from slidewise.probes.scoring.saved import check_task
from slidewise.probes.settings import ALL_PROBES, EXAMPLES, Compute, Probe, Svm
from slidewise.probes.solvers import backends
from slidewise.probes.svm import plan_folds, svm_probe
from slidewise.probes.tsne import tsne_probe

MAX_EXAMPLES = 20
RUNNERS: dict[str, Callable[..., Result]] = {
    "linear": linear_probe,
    "svm": svm_probe,
    "retrieval": retrieval_probe,
    "tsne": tsne_probe,
}


@dataclass(frozen=True)
class Evaluation:
    results: dict[str, Result]  # by probe
    report: Path


def _settings(probe: Probe | str) -> Probe:
    if isinstance(probe, Probe):
        return probe
    for default in ALL_PROBES:
        if probe == default.name:
            return default
    raise SlidewiseError(f"A probe is one of {', '.join(RUNNERS)}, or settings such as Linear(); not {probe!r}.")


def evaluate(
    dataset: Dataset,
    out: str | Path,
    probes: Probe | str | Sequence[Probe | str] = ALL_PROBES,
    protocol: Protocol = Protocol(),
    compute: Compute = Compute(),
    examples: int = EXAMPLES,
    note: Callable[[str], None] = lambda _: None,
) -> Evaluation:
    """Write results.json, results.csv, report.html, figures/ and models/ in `out`. `note` hears of each step.

    A probe is given as its settings, or by name for its defaults.
    """
    out = user_path(out)
    chosen = [_settings(probe) for probe in ([probes] if isinstance(probes, Probe | str) else probes)]
    check_kinds([probe.name for probe in chosen])
    check_range("examples", examples, 0, MAX_EXAMPLES)
    check_folder(out)
    check_task(out, "linear")
    for probe in chosen:
        if isinstance(probe, Svm):  # its limit must not be met after the others have run
            plan_folds(dataset, probe, protocol, backends.choose(compute, probe.name)[1])
    results = {}
    for probe in chosen:
        note(f"Running {probe.name} on {len(dataset):,} tiles, for {', '.join(dataset.features)}.")
        results[probe.name] = RUNNERS[probe.name](dataset, probe, protocol, compute)
    return Evaluation(results, write_report(list(results.values()), out, examples))
