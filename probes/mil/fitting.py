"""Train one model on every fold of one encoder's bags, and get its answers and its cut-offs."""

import time
from collections.abc import Sequence

import numpy as np

from slidewise.engine.core.checkpoint import Checkpoint
from slidewise.engine.core.progress import Observer
from slidewise.probes.cohort.folds import Fold
from slidewise.probes.cohort.table import Cohort
from slidewise.probes.mil.bags import BagLoader
from slidewise.probes.mil.calibration import adjustments
from slidewise.probes.mil.cutoffs import threshold_for
from slidewise.probes.mil.labelled import LabelledBags
from slidewise.probes.mil.models import Ensemble
from slidewise.probes.mil.outcome import Fit
from slidewise.probes.mil.settings import Mil
from slidewise.probes.mil.training import FoldTrainer, train_folds
from slidewise.probes.scoring.measured import by_patient

NOTE_EVERY_S = 30

Cutoffs = tuple[list[float | None], float | None]  # of each fold's network, and of their mean answer


def fit_model(
    entry: tuple[str, str | None],
    loader: BagLoader,
    cohort: LabelledBags,
    groups: np.ndarray,
    folds: Sequence[Fold],
    settings: Mil,
    checkpoints: Sequence[Checkpoint],
    observer: Observer,
) -> Fit:
    """Train a network for each fold, and apply it to that fold's test bags.

    Args:
        entry: The encoder, and the model's name where the run has several.
        loader: Reads every bag of the cohort.
        cohort: Gives the truths.
        groups: Each bag's patient.
        folds: The bags of each network.
        settings: Of one model.
        checkpoints: One for each fold, or none.
        observer: Hears of the epochs.
    """
    noted_at = time.monotonic()

    def on_epoch(number: int, trainer: FoldTrainer) -> None:
        nonlocal noted_at
        if trainer.finished or time.monotonic() - noted_at > NOTE_EVERY_S:
            noted_at = time.monotonic()
            observer.note(
                f"Fold {number}: {'ended after' if trainer.finished else 'at'} epoch {len(trainer.history)}, "
                f"lowest validation loss {trainer.best_loss:.3f} in epoch {trainer.best_epoch}."
            )

    trainers = train_folds(loader, cohort.truths, folds, settings, on_epoch, checkpoints)
    if settings.target == "class":
        for trainer in trainers:
            _calibrate(trainer)
    cutoffs: Cutoffs = [None] * len(folds), None
    if settings.target == "survival":
        cutoffs = _median_risks(trainers, cohort.dataset, groups)
    elif settings.sensitivity:
        cutoffs = _thresholds(trainers, cohort.dataset, settings.sensitivity)
    return Fit(
        entry,
        Ensemble([trainer.network for trainer in trainers], settings),
        [trainer.predict(fold.test) for trainer, fold in zip(trainers, folds, strict=True)],
        [np.array(trainer.history) for trainer in trainers],
        [trainer.best_epoch for trainer in trainers],
        *cutoffs,
    )


def _calibrate(trainer: FoldTrainer) -> None:
    objective = trainer.network.objective
    assert objective.shares
    added = adjustments(trainer.predict(trainer.val), trainer.truths[trainer.val], objective.shares)
    objective.offsets = (np.log(objective.shares) + added).tolist()


def _median_risks(trainers: Sequence[FoldTrainer], cohort: Cohort, groups: np.ndarray) -> Cutoffs:
    """Over the patients that each network, or any of them, was trained on."""
    trained = np.unique(np.concatenate([trainer.train for trainer in trainers]))
    risks = np.full((len(trainers), len(cohort)), np.nan)
    risks[:, trained] = [trainer.predict(trained)[:, 0] for trainer in trainers]

    def median(rows: np.ndarray, of_bags: np.ndarray) -> float:
        return float(np.median(by_patient(cohort, groups, rows, of_bags[rows]).predicted))

    of_folds: list[float | None] = [median(trainer.train, own) for trainer, own in zip(trainers, risks, strict=True)]
    return of_folds, median(trained, risks.mean(0))


def _thresholds(trainers: Sequence[FoldTrainer], cohort: Cohort, sensitivity: float) -> Cutoffs:
    """On each fold's validation bags, and on those of all folds together."""
    probabilities = [np.exp(trainer.predict(trainer.val)) for trainer in trainers]
    truths = [cohort.labels.codes[trainer.val] for trainer in trainers]
    classes = cohort.labels.names
    of_folds: list[float | None] = [
        threshold_for(sensitivity, own, truth, classes) for own, truth in zip(probabilities, truths, strict=True)
    ]
    return of_folds, threshold_for(sensitivity, np.concatenate(probabilities), np.concatenate(truths), classes)
