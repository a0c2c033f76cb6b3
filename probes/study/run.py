"""Run a study: hold out, train, embed, probe, report. Each step keeps what an earlier call finished."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Observer
from slidewise.engine.core.settings import Runtime
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.inputs.splits import SPLITS
from slidewise.engine.pipeline.embedder import Embedder
from slidewise.engine.sample.files import write_sample
from slidewise.engine.training import ranks
from slidewise.engine.training.report import Run
from slidewise.engine.training.run import check_run, train
from slidewise.engine.training.settings import Hardware
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.settings import Protocol
from slidewise.probes.cohort.stored import from_store
from slidewise.probes.demo import SYNTHETIC
from slidewise.probes.evaluation import RUNNERS
from slidewise.probes.linear import linear_probe
from slidewise.probes.report.files import check_folder
from slidewise.probes.settings import Compute, Linear
from slidewise.probes.study.config import Study, read_study
from slidewise.probes.study.findings import Entry, Findings
from slidewise.probes.study.holdout import RUNS, Holdout, annotations_of, hold_out
from slidewise.probes.study.report import FILES, write_report
from slidewise.probes.study.tasks import check_tasks, run_task

STORE, TASKS, SAMPLE = "store", "tasks", "sample"


def run_study(
    file: str | Path, out: str | Path, hardware: Hardware = Hardware(), observer: Observer | None = None
) -> Findings | None:
    """Under torchrun every process trains, and the first goes on alone: the others return None."""
    study, out = read_study(file), user_path(out).absolute()
    check_folder(out, FILES)
    check_tasks(study)
    with ranks.joined(hardware.device) as device:
        observer = observer if observer and not ranks.rank() else Observer()
        with ranks.first_rank_first():
            entries = [Entry(name, None, spec, load_encoder(spec).name) for name, spec in study.baselines.items()]
            for name, (encoder, training) in study.runs.items():  # a fault in the last must not wait for the first
                check_run(out / RUNS / name, encoder, training, hardware, device)
            study = _with_sample(study, out / SAMPLE) if study.data.sample else study
            holdout = hold_out(study, out, observer)
            holdout.commit(study, out)
        for note in (holdout.statement, *holdout.warnings):
            observer.note(note)
        runs = {
            name: train(holdout.corpus, out / RUNS / name, encoder, training, hardware=hardware, observer=observer)
            for name, (encoder, training) in study.runs.items()
        }
        if ranks.rank():
            return None
    findings = _judge(study, holdout, runs, [*_snapshots(runs), *entries], out, hardware, observer)
    findings.report = write_report(findings, out)
    return findings


def _with_sample(study: Study, folder: Path) -> Study:
    manifest = str(folder / "manifest.csv")
    if not Path(manifest).exists():
        write_sample(folder)
    data = replace(study.data, sample=False, inputs=(manifest,), annotations=str(folder / "annotations"))
    return replace(study, data=data, notes=(SYNTHETIC,))


def _snapshots(runs: dict[str, Run]) -> list[Entry]:
    listed = ((name, epoch, spec) for name, run in runs.items() for epoch, spec in run.snapshots.items())
    return [Entry(name, epoch, spec, load_encoder(spec).name) for name, epoch, spec in listed]


def _judge(
    study: Study,
    holdout: Holdout,
    runs: dict[str, Run],
    entries: list[Entry],
    out: Path,
    hardware: Hardware,
    observer: Observer,
) -> Findings:
    data, folders = study.data, list(dict.fromkeys(entry.folder for entry in entries))  # runs may share their epoch 0
    observer.note(f"Embedding with {len(folders)} encoders, on one decode.")
    runtime = Runtime(device=hardware.device, decoder=hardware.decoder, compile=hardware.compile)
    with Embedder([entry.spec for entry in entries], runtime) as embedder:
        embedded = embedder.embed(
            *(data.inputs, out / STORE, study.tiles),
            slide_mpp=data.slide_mpp,
            kind=data.kind,
            masks=data.masks,
            observer=observer,
            skip=[out],
        )
    options = {"encoders": folders, "split_file": data.split_file, **data.table_options()}
    stored = from_store(embedded.store, data.labels, annotations_of(data), **options)  # type: ignore[arg-type]
    dataset = holdout.applied(stored).sample(data.probe_tiles, study.seed).noting(*study.notes)
    if lost := [part for part in SPLITS if part not in dataset.splits.names]:
        raise SlidewiseError(
            f"No tile of {lost[0]} is left to probe: raise probe_tiles, or mend the slides that failed."
        )

    linear, compute, protocol = study.probes[Linear.name], Compute(device=hardware.device), Protocol(seed=study.seed)
    assert isinstance(linear, Linear)
    observer.note(f"Choosing snapshots on val, with {len(dataset):,} labelled tiles in all.")
    largest = replace(linear, fractions=(max(linear.fractions or [1.0]),))
    validation = linear_probe(_as_entries(dataset, entries), largest, replace(protocol, score_on="val"), compute)
    findings = Findings(study, holdout, runs, entries, validation)
    findings.failed = holdout.corpus.failed | {record.id: str(record.reason) for record in embedded.failed}
    for name, probe in study.probes.items():
        observer.note(f"Running {name}.")
        judged = entries if name in ("linear", "tsne") else findings.chosen
        findings.results[name] = RUNNERS[name](_as_entries(dataset, judged), probe, protocol, compute)
    for name in study.tasks:
        observer.note(f"Running the task {name}.")
        folder = out / TASKS / name
        findings.tasks[name] = run_task(study, name, findings.chosen, embedded, folder, hardware.device, observer.note)
    return findings


def _as_entries(dataset: Dataset, entries: Sequence[Entry]) -> Dataset:
    """Under the study's names, in place of the store's."""
    seen = {entry.name: dataset.trained_on[entry.folder] for entry in entries if entry.folder in dataset.trained_on}
    features = {entry.name: dataset.features[entry.folder] for entry in entries}
    return replace(dataset, features=features, trained_on=seen, made_by={})
