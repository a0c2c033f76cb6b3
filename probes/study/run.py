"""Run a study: hold out, train, embed, probe, report. Each step keeps what an earlier call finished."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Observer, as_observer
from slidewise.engine.core.run_folder import Manifest
from slidewise.engine.core.settings import Runtime
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.inputs.splits import SPLITS
from slidewise.engine.sample.files import write_sample
from slidewise.engine.training import ranks
from slidewise.engine.training.runs.folder import TrainingFolder
from slidewise.engine.training.runs.report import Run
from slidewise.engine.training.runs.run import check_run, train
from slidewise.engine.training.runs.start import settle_defaults
from slidewise.engine.training.settings import Hardware
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.settings import Protocol
from slidewise.probes.cohort.stored import from_store
from slidewise.probes.demo import SYNTHETIC
from slidewise.probes.evaluation import RUNNERS
from slidewise.probes.linear import linear_probe
from slidewise.probes.report.folder import ReportFolder, unlisted_manifest
from slidewise.probes.report.opening import scale_text
from slidewise.probes.solvers.settings import Compute, Linear, Tsne
from slidewise.probes.study.config import Study, read_study
from slidewise.probes.study.embedding import STORE, embed_cohort
from slidewise.probes.study.external import score_external
from slidewise.probes.study.findings import Candidate, Findings
from slidewise.probes.study.holdout import RUNS, Holdout, annotations_of, hold_out, tiles_for
from slidewise.probes.study.report import FILES, write_report
from slidewise.probes.study.tasks import check_tasks, check_tasks_can_be_tested, run_task, under_study_names

TASKS = "tasks"
SAMPLE = "sample"


def run_study(
    file: str | Path,
    out: str | Path,
    hardware: Hardware = Hardware(),
    observer: Observer | Callable[[str], None] | None = None,
) -> Findings | None:
    """Train a study's runs, embed and probe their snapshots and the baselines, and write one report.

    The same call resumes. Under torchrun, every process trains and the first does the rest; the others return None.

    Args:
        file: The study's TOML file.
        out: The folder for the runs, the store and the report.
        hardware: The device, the precision and the libraries to train with.
        observer: Hears of the progress and of warnings.
    """
    study = read_study(file)
    check_tasks(study)
    outputs = [*FILES, RUNS, STORE, TASKS]
    if study.data.sample:
        outputs.append(SAMPLE)
    folder = ReportFolder(user_path(out).absolute(), "study", outputs, _unlisted_study)
    out = folder.path
    with ExitStack() as claimed:
        with ranks.joined(hardware.device) as device:
            is_first = not ranks.rank()
            observer = as_observer(observer if is_first else None)
            with ranks.first_rank_first():
                if is_first:
                    claimed.enter_context(folder)
                baselines = [
                    Candidate(name, None, spec, load_encoder(spec).name) for name, spec in study.baselines.items()
                ]
                study = _with_defaults_as_begun(study, out)
                for name, (encoder, training) in study.runs.items():  # a fault in the last must not wait for the first
                    check_run(out / RUNS / name, encoder, training, hardware, device)
                if is_first:
                    folder.begin()
                if study.data.sample:
                    study = _with_sample(study, out / SAMPLE)
                holdout = hold_out(study, out, observer)
                check_tasks_can_be_tested(study, holdout)
                holdout.commit(study, out)
            observer.note(holdout.statement)
            for warning in holdout.warnings:
                observer.warn(warning)
            runs = {
                name: train(holdout.corpus, out / RUNS / name, encoder, training, hardware=hardware, observer=observer)
                for name, (encoder, training) in study.runs.items()
            }
        if not is_first:
            return None
        findings = _evaluate(study, holdout, runs, [*_snapshots(runs), *baselines], out, hardware, observer)
        findings.report = write_report(findings, folder)
    return findings


def _with_defaults_as_begun(study: Study, out: Path) -> Study:
    """Where a run has begun with the published defaults and would not take them today, the other runs take them too."""
    left_open = {name: run for name, run in study.runs.items() if run[1].defaults == "auto"}
    for name, (encoder, training) in left_open.items():
        as_begun = settle_defaults(training, encoder, TrainingFolder(out / RUNS / name).binding_identity())
        if as_begun != settle_defaults(training, encoder, None):
            alike = {name: (spec, replace(run, defaults=as_begun.defaults)) for name, (spec, run) in left_open.items()}
            return replace(study, runs=study.runs | alike)
    return study


def _unlisted_study(path: Path) -> Manifest | None:
    """A study of version 0.2.0 listed only its report, but owns its other folders too."""
    manifest = unlisted_manifest(path)
    if manifest and manifest.command == "study":
        return replace(manifest, outputs=[RUNS, STORE, TASKS, SAMPLE])
    return manifest


def _with_sample(study: Study, folder: Path) -> Study:
    manifest = str(folder / "manifest.csv")
    if not Path(manifest).exists():
        write_sample(folder)
    data = replace(study.data, sample=False, inputs=(manifest,), annotations=str(folder / "annotations"))
    return replace(study, data=data, notes=(SYNTHETIC,))


def _snapshots(runs: dict[str, Run]) -> list[Candidate]:
    listed = ((name, epoch, spec) for name, run in runs.items() for epoch, spec in run.snapshots.items())
    return [Candidate(name, epoch, spec, load_encoder(spec).name) for name, epoch, spec in listed]


def _evaluate(
    study: Study,
    holdout: Holdout,
    runs: dict[str, Run],
    candidates: list[Candidate],
    out: Path,
    hardware: Hardware,
    observer: Observer,
) -> Findings:
    """Embed the inputs with every candidate, choose each run's snapshot, and run the probes and the tasks."""
    data = study.data
    folders = list(dict.fromkeys(candidate.folder for candidate in candidates))  # runs may share their epoch 0
    observer.note(f"Embedding with {len(folders)} encoders, on one decode.")
    runtime = Runtime(device=hardware.device, decoder=hardware.decoder, compile=hardware.compile)
    embedded = embed_cohort(data, candidates, study.tiles, out, out, runtime, observer)
    options = {"encoders": folders, "split_file": data.split_file, **data.table_options()}
    stored = from_store(embedded.store, data.labels, annotations_of(data), **options)
    dataset = holdout.applied(stored).sample(data.probe_tiles, study.seed).noting(*study.notes)
    lost = [part for part in SPLITS if part not in dataset.splits.names]
    if lost:
        raise SlidewiseError(
            f"No tile of {lost[0]} is left to probe: raise probe_tiles, or mend the slides that failed."
        )

    compute = Compute(device=hardware.device)
    protocol = Protocol(seed=study.seed)
    linear = study.probes[Linear.name]
    assert isinstance(linear, Linear)
    observer.note(f"Choosing snapshots on val, with {len(dataset):,} labelled tiles in all.")
    largest = replace(linear, fractions=(max(linear.fractions or [1.0]),))
    validation = linear_probe(_as_candidates(dataset, candidates), largest, replace(protocol, score_on="val"), compute)
    findings = Findings(study, holdout, runs, candidates, validation, scale_text(stored.made_by))
    findings.failed = holdout.corpus.failed | {record.id: str(record.reason) for record in embedded.failed}
    for name, probe in study.probes.items():
        observer.note(f"Running {name}.")
        probed = candidates if isinstance(probe, Linear | Tsne) else findings.chosen
        tiles = _as_candidates(tiles_for(probe, dataset), probed)
        findings.results[name] = RUNNERS[probe.name](tiles, probe, protocol, compute)
    for name in study.tasks:
        observer.note(f"Running the task {name}.")
        folder = out / TASKS / name
        findings.tasks[name] = run_task(
            study, name, findings.chosen, embedded, holdout.used, folder, hardware.device, observer
        )
        if name in study.externals:
            observer.note(f"Scoring the task {name} on its external cohort.")
            own = f"{name} external"  # no task's name has a space
            scores, failed = score_external(study, name, findings.chosen, folder, out / TASKS / own, runtime, observer)
            findings.tasks[own] = under_study_names(scores, findings.chosen)
            findings.failed |= failed
    return findings


def _as_candidates(dataset: Dataset, candidates: Sequence[Candidate]) -> Dataset:
    """The dataset with only these encoders, under the study's names for them in place of the store's."""
    seen = {
        candidate.name: dataset.trained_on[candidate.folder]
        for candidate in candidates
        if candidate.folder in dataset.trained_on
    }
    features = {candidate.name: dataset.features[candidate.folder] for candidate in candidates}
    return replace(dataset, features=features, trained_on=seen, made_by={})
