"""Cross-validate a MIL model on each encoder of a store, and write the report."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slidewise.engine.core.devices import choose_device
from slidewise.engine.core.paths import Paths, user_path, user_paths
from slidewise.engine.core.settings import Device
from slidewise.engine.core.validation import check_range
from slidewise.engine.store.store import Store, as_store
from slidewise.probes.cohort.folds import Fold
from slidewise.probes.cohort.label_tables import Tables
from slidewise.probes.cohort.settings import TableOptions
from slidewise.probes.cohort.split_files import find_split_files
from slidewise.probes.cohort.stored import choose_encoders
from slidewise.probes.mil.bags import BagLoader
from slidewise.probes.mil.labelled import LabelledBags, gather, make_folds
from slidewise.probes.mil.models import MODELS, Ensemble
from slidewise.probes.mil.outcome import Fitted, Validated, log_odds
from slidewise.probes.mil.report import FILES, write_report
from slidewise.probes.mil.settings import HEATMAPS, MAX_HEATMAPS, Mil
from slidewise.probes.mil.training import FoldTrainer, train_folds
from slidewise.probes.report.files import check_folder
from slidewise.probes.scoring.results import Result, Row
from slidewise.probes.scoring.rows import add_outcomes, outcome
from slidewise.probes.scoring.saved import SavedModel, check_task
from slidewise.probes.solvers import backends

NOTE_EVERY_S = 30

Note = Callable[[str], None]


@dataclass(frozen=True)
class Classification:
    result: Result  # scores, paired differences between encoders, and warnings
    report: Path

    @property
    def rows(self) -> list[Row]:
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
    note: Note = lambda _: None,
    **table_options: Any,
) -> Classification:
    """Write report.html, results.json, results.csv, predictions.csv, splits.csv, figures/ and models/ in `out`.

    Every encoder is trained and tested on the same folds. `note` hears of the progress.
    """
    store, out = as_store(store), user_path(out)
    options = TableOptions(**table_options)
    check_range("examples", examples, 0, MAX_HEATMAPS)
    check_folder(out, FILES)
    check_task(out, "mil")
    chosen = choose_device(device)
    splits = find_split_files(user_paths(split_files))
    cohort = gather(store, labels, choose_encoders(store, encoders), settings.bag, options, splits)
    validated = cross_validate(cohort, settings, chosen, note)
    return Classification(validated.result, write_report(validated, out, examples))


def cross_validate(cohort: LabelledBags, settings: Mil, device: torch.device, note: Note = lambda _: None) -> Validated:
    plan, folds = make_folds(cohort, settings)
    for text in (*cohort.dataset.describe(), plan.statement, *cohort.dataset.notes):
        note(text)
    for text in plan.warnings:  # before the hours of training
        note(f"Warning: {text}")
    fitted = {encoder: _fit(cohort, encoder, folds, settings, device, note) for encoder in cohort.bags}
    result = Result("mil", cohort.dataset, plan, _method(settings), asdict(settings))
    truths = [cohort.dataset.labels.codes[fold.test] for fold in folds]
    outcomes = {
        encoder: [
            outcome(truth, found.argmax(1), log_odds(found)) for truth, found in zip(truths, fit.tested, strict=True)
        ]
        for encoder, fit in fitted.items()
    }
    add_outcomes(result, plan, [fold.test for fold in folds], outcomes, "folds")
    result.details = {
        "backend": backends.describe(device, "torch"),
        "bags": [{part: len(rows) for part, rows in fold._asdict().items()} for fold in folds],
        "best_epochs": {encoder: fit.best_epochs for encoder, fit in fitted.items()},
        "losses": {encoder: [np.round(each, 5).tolist() for each in fit.losses] for encoder, fit in fitted.items()},
    }
    result.models = [_saved(cohort, encoder, folds, fit.ensemble) for encoder, fit in fitted.items()]
    if rising := [name for name, fit in fitted.items() if settings.epochs in fit.best_epochs]:
        result.warnings.append(
            f"With {', '.join(rising)}, a fold's validation loss was lowest in the last epoch: more --epochs may help."
        )
    return Validated(cohort, folds, fitted, result)


def _fit(
    cohort: LabelledBags, encoder: str, folds: list[Fold], settings: Mil, device: torch.device, note: Note
) -> Fitted:
    note(f"Training {MODELS[settings.model].title} on {encoder}.")
    noted = time.monotonic()

    def on_epoch(number: int, trainer: FoldTrainer) -> None:
        nonlocal noted
        if trainer.finished or time.monotonic() - noted > NOTE_EVERY_S:
            noted, lowest = time.monotonic(), trainer.history[trainer.best_epoch - 1][1]
            note(
                f"Fold {number}: {'ended after' if trainer.finished else 'at'} epoch {len(trainer.history)}, "
                f"lowest validation loss {lowest:.3f} in epoch {trainer.best_epoch}."
            )

    trainers = train_folds(
        BagLoader(cohort.bags[encoder], device), cohort.dataset.labels.codes, folds, settings, on_epoch
    )
    return Fitted(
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
    scaled = ", standardised on each fold's training bags" * settings.standardise
    return (
        f"{MODELS[settings.model].title} on frozen features{scaled}. One {settings.bag} is one bag and one step, with "
        f"the classes drawn equally often, for at most {settings.epochs} epochs. Each fold's test bags are scored "
        "once, with the weights of its lowest validation loss."
    )
