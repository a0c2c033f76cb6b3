"""Cross-validate a MIL model on each encoder of a store, and write the report."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slidewise.engine.core.checkpoint import Checkpoint
from slidewise.engine.core.devices import choose_device
from slidewise.engine.core.paths import Paths, user_paths
from slidewise.engine.core.progress import Notice, Observer, as_observer
from slidewise.engine.core.run_folder import RunFolder
from slidewise.engine.core.settings import Device
from slidewise.engine.core.validation import check_range
from slidewise.engine.store.store import Store, as_store
from slidewise.probes.cohort.folds import Fold
from slidewise.probes.cohort.label_tables import Tables
from slidewise.probes.cohort.settings import TableOptions
from slidewise.probes.cohort.split_files import find_split_files
from slidewise.probes.cohort.stored import choose_encoders
from slidewise.probes.mil.bags import BagLoader
from slidewise.probes.mil.checkpoints import CHECKPOINTS, announce_checkpoints, fold_checkpoints, remove_checkpoints
from slidewise.probes.mil.labelled import LabelledBags, gather, make_folds
from slidewise.probes.mil.models import MODELS, Ensemble
from slidewise.probes.mil.outcome import CrossValidation, EncoderFit, log_odds
from slidewise.probes.mil.report import FILES, write_report
from slidewise.probes.mil.settings import HEATMAPS, MAX_HEATMAPS, Mil
from slidewise.probes.mil.training import FoldTrainer, train_folds
from slidewise.probes.report.folder import ReportFolder
from slidewise.probes.scoring.results import Result, Row
from slidewise.probes.scoring.rows import add_outcomes, outcome
from slidewise.probes.scoring.saved import SavedModel, model_file
from slidewise.probes.solvers import backends

NOTE_EVERY_S = 30
KEEP_THE_MODEL = "Choose another --out, or replace the whole run with --overwrite."


@dataclass(frozen=True)
class Classification:
    """What `classify_slides` found, and where its page is."""

    result: Result  # scores, paired differences between encoders, and warnings
    report: Path

    @property
    def rows(self) -> list[Row]:
        """The scores, as in results.csv."""
        return self.result.rows


def classify_slides(
    store: Store | str | Path,
    labels: Tables,
    out: str | Path,
    settings: Mil = Mil(),
    *,
    encoders: str | Sequence[str] | None = None,
    split_files: Paths = (),
    examples: int = HEATMAPS,
    device: Device = "auto",
    overwrite: bool = False,
    observer: Observer | Callable[[str], None] | None = None,
    **table_options: Any,
) -> Classification:
    """Cross-validate a MIL model on a store's slides, and write its report and its saved model.

    Every encoder is trained and tested on the same folds. The same call resumes an interrupted run. A finished run in
    `out` is replaced, with a warning.

    Args:
        store: The store of features, or its folder.
        labels: One or more tables that give each slide or patient a class.
        out: The folder for report.html, results.json, results.csv, predictions.csv, splits.csv, figures/ and models/.
        settings: The model, the folds and the training.
        encoders: The encoders of the store to compare. None takes all of them.
        split_files: Split files in CLAM's form, each of which is one fold, or folders of such files.
        examples: How many bags are pictured with their attention, for each encoder. 0 keeps tissue out of the page.
        device: "auto", "cpu" or "cuda".
        overwrite: Also delete an earlier run's models of encoders that this run leaves out, instead of refusing.
        observer: Hears of the progress and of warnings.
        **table_options: The fields of `TableOptions`, such as `label_column`.
    """
    observer = as_observer(observer)
    store = as_store(store)
    options = TableOptions(**table_options)
    check_range("examples", examples, 0, MAX_HEATMAPS)
    chosen_device = choose_device(device)
    with ReportFolder(out, "mil", (*FILES, CHECKPOINTS)) as folder:
        splits = find_split_files(user_paths(split_files))
        names = choose_encoders(store, encoders)
        folder.expect_models([model_file(name) for name in names], observer, KEEP_THE_MODEL, overwrite)
        cohort = gather(store, labels, names, settings.bag, options, splits)
        validation = cross_validate(cohort, settings, chosen_device, observer, folder)
        report = write_report(validation, folder, examples)
        remove_checkpoints(folder.path / CHECKPOINTS)
    return Classification(validation.result, report)


def cross_validate(
    cohort: LabelledBags,
    settings: Mil,
    device: torch.device,
    observer: Observer = Observer(),
    folder: RunFolder | None = None,
) -> CrossValidation:
    """Train and score a network for each encoder and fold. With a `folder`, the training keeps checkpoints in it."""
    plan, folds = make_folds(cohort, settings)
    labels = cohort.dataset.labels.codes
    for text in (*cohort.dataset.describe(), plan.statement):
        observer.note(text)
    for warning in (*cohort.dataset.notes, *plan.warnings):  # before the hours of training
        observer.warn(warning)
    checkpoints: dict[str, list[Checkpoint]] = {encoder: [] for encoder in cohort.bags}
    if folder:
        folder.begin()
        for encoder, bags in cohort.bags.items():
            checkpoints[encoder] = fold_checkpoints(folder.path / CHECKPOINTS, bags, labels, folds, settings)
        announce_checkpoints(folder.path / CHECKPOINTS, list(chain.from_iterable(checkpoints.values())), observer)

    fits = {}
    outcomes = {}
    for encoder, bags in cohort.bags.items():
        observer.note(f"Training {MODELS[settings.model].title} on {encoder}.")
        fit = _fit(BagLoader(bags, device), labels, folds, settings, checkpoints[encoder], observer)
        fits[encoder] = fit
        outcomes[encoder] = [
            outcome(labels[fold.test], tested.argmax(1), log_odds(tested))
            for fold, tested in zip(folds, fit.tested, strict=True)
        ]

    result = Result("mil", cohort.dataset, plan, _method(settings), asdict(settings))
    add_outcomes(result, plan, [fold.test for fold in folds], outcomes, "folds")
    result.details = {
        "backend": backends.describe(device, "torch"),
        "bags": [{part: len(rows) for part, rows in fold._asdict().items()} for fold in folds],
        "best_epochs": {encoder: fit.best_epochs for encoder, fit in fits.items()},
        "losses": {encoder: [np.round(each, 5).tolist() for each in fit.losses] for encoder, fit in fits.items()},
    }
    result.models = [_saved(cohort, encoder, folds, fit.ensemble) for encoder, fit in fits.items()]
    improving = ", ".join(encoder for encoder, fit in fits.items() if settings.epochs in fit.best_epochs)
    if improving:
        text = f"With {improving}, a fold's validation loss was lowest in the last epoch: more --epochs may help."
        result.warnings.append(Notice("still-improving", text))
        observer.warn(result.warnings[-1])
    return CrossValidation(cohort, folds, fits, result)


def _fit(
    loader: BagLoader,
    labels: np.ndarray,
    folds: list[Fold],
    settings: Mil,
    checkpoints: list[Checkpoint],
    observer: Observer,
) -> EncoderFit:
    noted_at = time.monotonic()

    def on_epoch(number: int, trainer: FoldTrainer) -> None:
        nonlocal noted_at
        if trainer.finished or time.monotonic() - noted_at > NOTE_EVERY_S:
            noted_at = time.monotonic()
            observer.note(
                f"Fold {number}: {'ended after' if trainer.finished else 'at'} epoch {len(trainer.history)}, "
                f"lowest validation loss {trainer.best_loss:.3f} in epoch {trainer.best_epoch}."
            )

    trainers = train_folds(loader, labels, folds, settings, on_epoch, checkpoints)
    return EncoderFit(
        Ensemble([trainer.network for trainer in trainers], settings),
        [trainer.predict(fold.test) for trainer, fold in zip(trainers, folds, strict=True)],
        [np.array(trainer.history) for trainer in trainers],
        [trainer.best_epoch for trainer in trainers],
    )


def _saved(cohort: LabelledBags, encoder: str, folds: list[Fold], ensemble: Ensemble) -> SavedModel:
    """It lists its slides, so that `predict` can tell them from new ones."""
    used = np.unique(np.concatenate([rows for fold in folds for rows in (fold.train, fold.val)]))
    pieces = [piece for number in used for piece in cohort.bags[encoder][number].pieces if piece.rows is None]
    details = {"settings": asdict(ensemble.settings), "seen": sorted(p.file.provenance["fingerprint"] for p in pieces)}
    data = cohort.dataset
    return SavedModel("mil", encoder, data.labels.names, ensemble.tensors(), details, data.made_by[encoder])


def _method(settings: Mil) -> str:
    scaled = ", standardised on each fold's training bags" if settings.standardise else ""
    return (
        f"{MODELS[settings.model].title} on frozen features{scaled}. One {settings.bag} is one bag and one step, with "
        f"the classes drawn equally often, for at most {settings.epochs} epochs. Each fold's test bags are scored "
        "once, with the weights of its lowest validation loss."
    )
