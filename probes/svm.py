"""The SVM probe: an RBF support vector machine on frozen features, cross-validated."""

from dataclasses import asdict

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.probes.cohort import splits
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.settings import Protocol
from slidewise.probes.cohort.splits import Design, Split
from slidewise.probes.scoring.results import Result
from slidewise.probes.scoring.rows import add_outcomes, outcome
from slidewise.probes.settings import Compute, Svm
from slidewise.probes.solvers import backends
from slidewise.probes.solvers.rbf import MAX_TRAIN_ROWS, fit_predict


def svm_probe(
    dataset: Dataset, settings: Svm = Svm(), protocol: Protocol = Protocol(), compute: Compute = Compute()
) -> Result:
    """Cross-validate an RBF support vector machine, or score it on the supplied split where there is one.

    Args:
        dataset: The tiles, from `from_store` or `from_arrays`.
        settings: The number of folds and the penalty.
        protocol: Which tiles train, and which are scored.
        compute: The device and the libraries to use.
    """
    device, cuml = backends.choose(compute, "svm")
    plan, folds = plan_folds(dataset, settings, protocol, cuml)
    labels = dataset.labels.codes
    classes = len(dataset.labels.names)
    # A fold without a class hides that class's false alarms: alone in its fold, any class has a precision of 1.
    pooled = not plan.supplied and any(len(np.unique(labels[test])) < classes for _, test in folds)
    tests = [np.arange(len(labels))] if pooled else [test for _, test in folds]
    outcomes = {}
    for encoder in dataset.features:
        features = dataset.matrix(encoder, device)
        predicted = np.empty_like(labels)
        scores = np.empty((len(labels), classes))
        for train, test in folds:
            fit = fit_predict(features[train], labels[train], features[test], classes, settings.c, cuml)
            predicted[test], scores[test] = fit
        outcomes[encoder] = [outcome(labels[test], predicted[test], scores[test]) for test in tests]

    tested = "the supplied split" if plan.supplied else f"{len(folds)} stratified folds, shared by all encoders"
    method = f"RBF SVM (C = {settings.c:g}) on features standardised on its training tiles, scored on {tested}."
    result = Result(settings.name, dataset, plan, method, asdict(settings) | asdict(protocol))
    add_outcomes(result, plan, tests, outcomes, "folds")
    result.details = {
        "backend": backends.describe(device, "cuML" if cuml else "libsvm, with a kernel from torch"),
        "folds": len(folds),
        "pooled": pooled,
    }
    result.warnings = splits.lone_classes(dataset.labels, plan)
    if not plan.supplied and len(folds) < settings.folds:
        text = f"There are {plan.unit}s for only {len(folds)} of the SVM's {settings.folds} folds."
        result.warnings.append(Notice("few-folds", text))
    if pooled:
        text = (
            "Some of the SVM's folds lack a class, so the predictions of all folds are scored together. "
            "Such folds tend to lower the scores, and the AUC most."
        )
        result.warnings.append(Notice("pooled-folds", text))
    return result


def plan_folds(dataset: Dataset, settings: Svm, protocol: Protocol, cuml: bool) -> tuple[Design, list[Split]]:
    """The SVM's folds. It refuses at once what could not be fitted."""
    dataset.check_classes()
    plan = splits.design(dataset, protocol)
    labels = dataset.labels.codes
    count = len(plan.supplied.train) if plan.supplied else round(len(dataset) * (1 - 1 / settings.folds))
    limit = MAX_TRAIN_ROWS["cuml" if cuml else "libsvm"]
    if count > limit:
        raise SlidewiseError(
            f"The SVM would train on {count:,} tiles, and its limit is {limit:,}, since its cost grows with their "
            "square. Take a sample with --max-tiles."
        )
    folds = splits.folds(labels, plan, settings.folds, protocol.seed)
    if any(len(np.unique(labels[train])) < 2 for train, _ in folds):
        raise SlidewiseError(f"Too few {plan.unit}s: a fold of the SVM would have only one class to train on.")
    return plan, folds
