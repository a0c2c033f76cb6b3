"""Cross-validate MIL models on each encoder of a store, and write the report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
from slidewise.engine.inputs.patients import patient_key
from slidewise.engine.store.store import Store, as_store
from slidewise.probes.cohort.folds import Fold
from slidewise.probes.cohort.label_tables import Tables
from slidewise.probes.cohort.overlap import Used
from slidewise.probes.cohort.settings import TableOptions
from slidewise.probes.cohort.split_files import find_split_files
from slidewise.probes.cohort.stored import choose_encoders
from slidewise.probes.mil.bags import BagLoader
from slidewise.probes.mil.checkpoints import CHECKPOINTS, announce_checkpoints, fold_checkpoints, remove_checkpoints
from slidewise.probes.mil.checks import check_survival_can_be_scored
from slidewise.probes.mil.cutoffs import CALLED_BY_SHARE
from slidewise.probes.mil.fitting import fit_model
from slidewise.probes.mil.labelled import LabelledBags, gather, make_folds
from slidewise.probes.mil.models import build
from slidewise.probes.mil.outcome import CrossValidation, Fit
from slidewise.probes.mil.report import FILES, write_report
from slidewise.probes.mil.settings import HEATMAPS, MAX_HEATMAPS, Mil
from slidewise.probes.mil.training import check_memory
from slidewise.probes.report.folder import ReportFolder
from slidewise.probes.scoring.measured import add_answers
from slidewise.probes.scoring.results import Result, Row, name_of
from slidewise.probes.scoring.rows import add_outcomes
from slidewise.probes.scoring.saved import SavedModel, model_file, seen_patches
from slidewise.probes.solvers import backends

KEEP_THE_MODEL = "Choose another --out, or replace the whole run with --overwrite."
LEARNT_BY = {
    "class": "The classes are drawn equally often, and the probabilities are then calibrated to the classes' shares of "
    "each fold's training bags.",
    "value": "The loss is the squared error of the value, standardised on each fold's training bags.",
    "survival": "The loss is the censored likelihood of hazards in four bins of time, which are cut at the quartiles "
    "of each fold's training events. The risk is minus the sum of the probabilities of surviving the bins.",
}


@dataclass(frozen=True)
class Classification:
    """What `classify_slides` found, and where its page is."""

    result: Result  # scores, paired differences between encoders and models, and warnings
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
    untested: Used = Used(),
    examples: int = HEATMAPS,
    device: Device = "auto",
    overwrite: bool = False,
    observer: Observer | Callable[[str], None] | None = None,
    **table_options: Any,
) -> Classification:
    """Cross-validate MIL models of a class, a value or survival, and write the report and the saved models.

    Every encoder and model is trained and tested on the same folds. The same call resumes an interrupted run. A
    finished run in `out` is replaced, with a warning.

    Args:
        store: The store of features, or its folder.
        labels: One or more tables that give each slide or patient a class, a value, or a time and an event.
        out: The folder for report.html, results.json, results.csv, predictions.csv, splits.csv, figures/ and models/.
        settings: The models, the target, the folds and the training.
        encoders: The encoders of the store to compare. None takes all of them.
        split_files: Split files in CLAM's form, each of which is one fold, or folders of such files.
        untested: The slides and patients that the encoders were trained or chosen on. They are never tested.
        examples: How many bags are pictured with their attention, for each encoder and model. 0 keeps tissue out.
        device: "auto", "cpu" or "cuda".
        overwrite: Also delete an earlier run's saved models that this run does not train again, instead of refusing.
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
        variants = [_variant(model, settings) for model in settings.for_each_model()]
        files = [model_file(name, variant) for name in names for variant in variants]
        folder.expect_models(files, observer, KEEP_THE_MODEL, overwrite)
        cohort = gather(store, labels, names, settings.bag, options, splits, settings.table_target, untested)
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
    """Train and score a network for each encoder, model and fold. With a `folder`, checkpoints are kept in it."""
    plan, folds = make_folds(cohort, settings)
    check_survival_can_be_scored(cohort.dataset, np.concatenate([fold.test for fold in folds]))
    for text in (*cohort.dataset.describe(), plan.statement):
        observer.note(text)
    for warning in (*cohort.dataset.notes, *plan.warnings):  # before the hours of training
        observer.warn(warning)
    models = settings.for_each_model()
    titles = _check_models(cohort, models, device)
    checkpoints = _checkpoints(cohort, folds, models, folder, observer)

    fits = {}
    for encoder, bags in cohort.bags.items():
        loader = BagLoader(bags, device)
        for model, own in models.items():
            observer.note(f"Training {titles[model]} on {encoder}.")
            entry = (encoder, _variant(model, settings))
            kept = checkpoints.get((encoder, model), [])
            fits[name_of(entry)] = fit_model(entry, loader, cohort, plan.groups, folds, own, kept, observer)

    method = _method(list(titles.values()), settings)
    result = Result("mil", cohort.dataset, plan, method, settings.as_stored(), things=f"{cohort.kind}s")
    result.details = {
        "backend": backends.describe(device, "torch"),
        "bags": [{part: len(rows) for part, rows in fold._asdict().items()} for fold in folds],
        "best_epochs": {name: fit.best_epochs for name, fit in fits.items()},
        "losses": {name: [np.round(each, 5).tolist() for each in fit.losses] for name, fit in fits.items()},
    }
    if settings.sensitivity or settings.target == "survival":
        result.details["cutoffs"] = {name: fit.cutoffs for name, fit in fits.items()}
    validation = CrossValidation(cohort, folds, fits, result)
    if settings.target == "class":
        outcomes = {fit.entry: validation.outcomes(name) for name, fit in fits.items()}
        add_outcomes(result, plan, [fold.test for fold in folds], outcomes, "folds")
    else:
        add_answers(result, plan, {fit.entry: validation.answers(name) for name, fit in fits.items()})
    result.models = [_saved(cohort, folds, fit) for fit in fits.values()]
    improving = "; ".join(name for name, fit in fits.items() if settings.epochs in fit.best_epochs)
    if improving:
        text = f"With {improving}, a fold's validation loss was lowest in the last epoch: more --epochs may help."
        result.warnings.append(Notice("still-improving", text))
    for warning in result.warnings:
        observer.warn(warning)
    return validation


def _variant(model: str, settings: Mil) -> str | None:
    """A model is named in results and paths only where the run has several."""
    return model if len(settings.models) > 1 else None


def _check_models(cohort: LabelledBags, models: dict[str, Mil], device: torch.device) -> dict[str, str]:
    """Each model's title. A model that cannot run is refused now, and not after the others have been trained."""
    titles = {}
    for bags in cohort.bags.values():
        for model, settings in models.items():
            titles[model] = build(bags[0].shape[1], len(cohort.dataset.labels.names), settings).title
            check_memory(bags, device, settings)
    return titles


def _checkpoints(
    cohort: LabelledBags, folds: list[Fold], models: dict[str, Mil], folder: RunFolder | None, observer: Observer
) -> dict[tuple[str, str], list[Checkpoint]]:
    """The folds' checkpoints, by encoder and model."""
    if folder is None:
        return {}
    folder.begin()
    found = {
        (encoder, model): fold_checkpoints(folder.path / CHECKPOINTS, bags, cohort.truths, folds, settings)
        for encoder, bags in cohort.bags.items()
        for model, settings in models.items()
    }
    announce_checkpoints(folder.path / CHECKPOINTS, list(chain.from_iterable(found.values())), observer)
    return found


def _saved(cohort: LabelledBags, folds: list[Fold], fit: Fit) -> SavedModel:
    """It lists its slides, patches and patients, so that `predict` can tell them from new ones."""
    data = cohort.dataset
    encoder, variant = fit.entry
    used = np.unique(np.concatenate([rows for fold in folds for rows in (fold.train, fold.val)]))
    bags = [cohort.bags[encoder][number] for number in used]
    pieces = [piece for bag in bags for piece in bag.pieces if piece.rows is None]
    details = fit.ensemble.details() | {"target": data.target, "cutoff": fit.cutoff}
    seen = sorted(mark for piece in pieces for mark in piece.file.fingerprints)
    details |= {name: getattr(cohort.options, name) for name in ("label_column", "map", "drop")}
    details["seen"] = seen
    details |= seen_patches(mark for bag in bags for piece in bag.pieces for mark in piece.patch_fingerprints())
    # A folder of patches has no fingerprint, so its name stands in for a patient who is not known.
    folders = [bag.name for row, bag in zip(used, bags, strict=True) if bag.is_patches and not data.patients[row]]
    patients = frozenset(data.take(used).all_patient_keys()).union(map(patient_key, folders))
    tensors = fit.ensemble.tensors()
    return SavedModel("mil", encoder, data.labels.names, tensors, details, data.made_by[encoder], patients, variant)


def _method(titles: Sequence[str], settings: Mil) -> str:
    scaled = ", standardised on each fold's training bags" if settings.standardise else ""
    sentences = [
        f"{', '.join(titles)} on frozen features{scaled}.",
        f"One {settings.bag} is one bag and one step, for at most {settings.epochs} epochs.",
        LEARNT_BY[settings.target],
        "Each fold's test bags are scored once, with the weights of its lowest validation loss.",
    ]
    if settings.sensitivity:
        sentences.append(
            f"A bag is called positive from the probability that gives a sensitivity of {settings.sensitivity:g} on "
            "the fold's validation bags."
        )
    elif settings.target == "class":
        sentences.append(CALLED_BY_SHARE)
    return " ".join(sentences)
