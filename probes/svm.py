"""The SVM probe: an RBF support vector machine on frozen features, cross-validated."""

from dataclasses import asdict

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.probes.cohort import splits
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.sampling import sample_notice, sampled
from slidewise.probes.cohort.settings import Protocol
from slidewise.probes.scoring.classes import Outcome
from slidewise.probes.scoring.results import Result
from slidewise.probes.scoring.rows import ClassScorer, add_scored, add_site_baseline
from slidewise.probes.solvers import backends
from slidewise.probes.solvers.rbf import MAX_TRAIN_ROWS, fit_predict
from slidewise.probes.solvers.settings import Compute, Svm


def svm_probe(
    dataset: Dataset, settings: Svm = Svm(), protocol: Protocol = Protocol(), compute: Compute = Compute()
) -> Result:
    """Cross-validate an RBF support vector machine, or score it on the supplied split where there is one.

    Its cost grows with the square of the number of tiles, so beyond 20,000 (200,000 with cuML) it takes a sample.

    Args:
        dataset: The tiles, from `from_store` or `from_arrays`.
        settings: The number of folds and the penalty.
        protocol: Which tiles train, and which are scored.
        compute: The device and the libraries to use.
    """
    device, cuml = backends.choose(compute, "svm")
    dataset.check_classes()
    whole_plan = splits.design(dataset, protocol)
    limit = MAX_TRAIN_ROWS["cuml" if cuml else "libsvm"]
    sample, plan = sampled(dataset, whole_plan, limit, protocol.seed)
    labels = sample.labels.codes
    folds = splits.folds(labels, plan, settings.folds, protocol.seed)
    if any(len(np.unique(labels[train])) < 2 for train, _ in folds):
        raise SlidewiseError(f"Too few {plan.kept_apart}s: a fold of the SVM would have only one class to train on.")

    tested = "the supplied split" if plan.supplied else f"{len(folds)} stratified folds, shared by all encoders"
    method = f"RBF SVM (C = {settings.c:g}) on features standardised on its training tiles, scored on {tested}."
    result = Result(settings.name, dataset, whole_plan, method, asdict(settings) | asdict(protocol))
    result.warnings = splits.lone_classes(sample.labels, plan)
    if max(map(len, whole_plan.supplied or [dataset])) > limit:
        result.warnings.append(sample_notice("The SVM", sample, dataset, "its cost grows with their square"))
    if not plan.supplied and len(folds) < settings.folds:
        text = f"There are {plan.kept_apart}s for only {len(folds)} of the SVM's {settings.folds} folds."
        result.warnings.append(Notice("few-folds", text))

    scorer = ClassScorer(result, plan, [test for _, test in folds], "folds", cohort=sample)
    classes = len(sample.labels.names)
    scored = {}
    for encoder in sample.features:
        features = sample.matrix(encoder, device)
        outcomes = []
        for train, test in folds:
            predicted, scores = fit_predict(features[train], labels[train], features[test], classes, settings.c, cuml)
            outcomes.append(Outcome(labels[test], predicted, scores))
        scored[encoder] = scorer.score(encoder, outcomes)
    add_scored(result, scored)
    add_site_baseline(result, whole_plan)
    result.details = {
        "backend": backends.describe(device, "cuML" if cuml else "libsvm, with a precomputed kernel"),
        "folds": len(folds),
        "pooled": scorer.is_pooled,
        "tiles": len(sample),
    }
    return result
