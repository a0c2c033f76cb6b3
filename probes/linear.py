"""The linear probe: logistic regression on frozen features, with more and more of the labels."""

from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import some
from slidewise.probes.cohort import splits
from slidewise.probes.cohort.dataset import Dataset
from slidewise.probes.cohort.settings import Protocol
from slidewise.probes.cohort.splits import Design, Split
from slidewise.probes.scoring.metrics import best_marginal_fraction
from slidewise.probes.scoring.results import Result
from slidewise.probes.scoring.rows import Outcome, add_outcomes, outcome
from slidewise.probes.scoring.saved import SavedModel
from slidewise.probes.settings import FRACTIONS, Compute, Linear
from slidewise.probes.solvers import backends, rapids
from slidewise.probes.solvers.logistic import MAX_LOGITS, LinearModel, fit_logistic, logits

FAR_BELOW = 0.8  # of the share of labels that was asked for


def linear_probe(
    dataset: Dataset, settings: Linear = Linear(), protocol: Protocol = Protocol(), compute: Compute = Compute()
) -> Result:
    """Fit and score logistic regressions on growing fractions of the labels, with the same draws for every encoder.

    For the encoders of a store, the result also holds a model that is fitted on all the training labels.

    Args:
        dataset: The tiles, from `from_store` or `from_arrays`.
        settings: The fractions, the number of draws, and the penalty.
        protocol: Which tiles train, and which are scored.
        compute: The device and the libraries to use.
    """
    dataset.check_classes()
    plan = splits.design(dataset, protocol)
    draws = draw_splits(dataset.labels.codes, plan, settings, protocol.seed)
    device, cuml = backends.choose(compute, "linear")
    every = [split for fraction in draws.values() for split in fraction]
    trains = [split.train for split in every]
    whole = plan.supplied.train if plan.supplied else np.arange(len(dataset))
    if dataset.made_by and len(trains[-1]) < len(whole):
        trains.append(whole)
    outcomes = {}
    final = {}  # each encoder's fit on all the training labels
    for encoder in dataset.features:
        features = dataset.matrix(encoder, device)
        models = fit_logistic(
            features,
            torch.as_tensor(dataset.labels.codes, device=device),
            trains,
            settings,
            rapids.logistic_regression(settings) if cuml else None,
        )
        outcomes[encoder] = iter(_score(models[: len(every)], every, features, dataset.labels.codes))
        final[encoder] = models[-1]
        del features

    others = f"all {plan.unit}s that gave no training tile, so on fewer as the fraction grows"
    tested = "the supplied split" if plan.supplied else others
    method = (
        f"Multinomial logistic regression (L2, C = {settings.c:g}) on features standardised on its training tiles, "
        f"scored on {tested}. Stratified draws, shared by all encoders: {settings.draws} of each fraction below 100%."
    )
    result = Result(settings.name, dataset, plan, method, asdict(settings) | asdict(protocol))
    for fraction, drawn in draws.items():
        fits = {encoder: [next(each) for _ in drawn] for encoder, each in outcomes.items()}
        add_outcomes(result, plan, [split.test for split in drawn], fits, "draws", fraction)
    result.details = {
        "backend": backends.describe(device, "cuML" if cuml else "torch"),
        "tiles": [
            {"fraction": fraction, "train": [len(s.train) for s in drawn], "test": [len(s.test) for s in drawn]}
            for fraction, drawn in draws.items()
        ],
        "marginal_benefit": _marginal_benefit(result),
    }
    result.warnings = splits.lone_classes(dataset.labels, plan) + _warnings(result, plan, draws)
    for encoder, model in final.items():
        if encoder not in dataset.made_by:
            continue
        if model.converged:
            result.models.append(_saved(model, encoder, dataset, whole, settings))
        else:
            text = f"No model is saved for {encoder}: its fit on all the labels has not converged."
            result.warnings.append(Notice("no-model-saved", f"{text} Any earlier model in the folder stays."))
    return result


def _saved(model: LinearModel, encoder: str, dataset: Dataset, rows: np.ndarray, settings: Linear) -> SavedModel:
    """The fit on every training label. It lists its slides, so that `predict` can tell them from new ones."""
    places = dataset.places
    origins = [places.origins[number] for number in np.unique(places.table[rows, 0])] if places else []
    seen = sorted(o.record.fingerprint for o in origins if o.patches is None and o.record and o.record.fingerprint)
    tensors = {"centre": model.centre, "weights": model.weights, "bias": model.bias}
    details = {"c": settings.c, "tiles": len(rows), "seen": seen}
    return SavedModel("linear", encoder, dataset.labels.names, tensors, details, dataset.made_by[encoder])


def draw_splits(labels: np.ndarray, plan: Design, settings: Linear, seed: int) -> dict[float, list[Split]]:
    """The training and test rows of each draw, by ascending fraction. All of the labels can be drawn only once."""
    usual = (*FRACTIONS, 1.0) if plan.supplied else FRACTIONS
    fractions = sorted(set(settings.fractions or usual))
    if fractions[-1] == 1 and not plan.supplied:
        raise SlidewiseError("The fraction 1.0 leaves nothing to test on: it needs a supplied split.")
    draws = [splits.draw(labels, plan, fractions, (seed, number)) for number in range(settings.draws)]
    return {float(f): [draw[n] for draw in (draws[:1] if f == 1 else draws)] for n, f in enumerate(fractions)}


def _score(models: list[LinearModel], drawn: list[Split], features: Tensor, labels: np.ndarray) -> list[Outcome]:
    outcomes = []
    together = max(1, MAX_LOGITS // (len(features) * len(models[0].bias)))
    for start in range(0, len(models), together):
        batch = models[start : start + together]
        for model, found, (train, test) in zip(batch, logits(batch, features).cpu(), drawn[start:], strict=False):
            predicted = found.argmax(1).numpy()
            fit = outcome(labels[test], predicted[test], found[test].double().log_softmax(1).numpy(), model.converged)
            fit.scores["train_accuracy", None] = float((predicted[train] == labels[train]).mean())
            outcomes.append(fit)
    return outcomes


def _marginal_benefit(result: Result) -> dict[str, dict[str, float]]:
    found = {}
    for encoder in result.dataset.features:
        rows = result.find("accuracy", encoder)
        best = best_marginal_fraction({row.fraction or 0: row.value.mean for row in rows})
        if best and best[1] > 0 and all(row.converged for row in rows):
            found[encoder] = {"fraction": best[0], "slope": best[1]}
    return found


def _warnings(result: Result, plan: Design, draws: dict[float, list[Split]]) -> list[str]:
    found: list[str] = []
    if stalled := [f"{row.encoder} at {row.fraction:g}" for row in result.find("accuracy") if not row.converged]:
        text = f"NOT CONVERGED: {some(stalled, 12)}. Do not quote these scores; raise --max-iterations."
        found.append(Notice("not-converged", text))
    pool = len(plan.supplied.train if plan.supplied else result.dataset)
    shares = {fraction: np.mean([len(split.train) for split in drawn]) / pool for fraction, drawn in draws.items()}
    if off := [f"{share:.3g} for {f:g}" for f, share in shares.items() if not FAR_BELOW < share / f < 1 / FAR_BELOW]:
        text = f"The classes or {plan.unit}s are too few to divide finely: the share of labels used is {some(off, 12)}."
        found.append(Notice("coarse-fractions", text))
    return found
