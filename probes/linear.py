"""The linear probe: logistic regression on frozen features, with more and more of the labels."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import some
from slidewise.probes.cohort import splits
from slidewise.probes.cohort.dataset import MEMORY_SHARE, Dataset, memory_bytes
from slidewise.probes.cohort.sampling import sample_notice, sampled
from slidewise.probes.cohort.settings import Protocol
from slidewise.probes.cohort.splits import Design, Split
from slidewise.probes.scoring.classes import Outcome
from slidewise.probes.scoring.intervals import Estimate
from slidewise.probes.scoring.metrics import best_marginal_fraction
from slidewise.probes.scoring.results import Result, Row
from slidewise.probes.scoring.rows import ClassScorer, Scored, add_scored, add_site_baseline
from slidewise.probes.scoring.saved import SavedModel, seen_patches
from slidewise.probes.solvers import backends, rapids
from slidewise.probes.solvers.linear_model import LinearModel, logits
from slidewise.probes.solvers.logistic import MAX_LOGITS, fit_logistic, working_bytes
from slidewise.probes.solvers.settings import FRACTIONS, Compute, Linear

FAR_BELOW = 0.8  # of the share of labels that was asked for
MIN_SAMPLE = 1000  # a device that cannot hold so many tiles is refused


def linear_probe(
    dataset: Dataset, settings: Linear = Linear(), protocol: Protocol = Protocol(), compute: Compute = Compute()
) -> Result:
    """Fit and score logistic regressions on growing fractions of the labels, with the same draws for every encoder.

    For the encoders of a store, the result also holds a model that is fitted on all the training labels.
    Where the tiles do not fit into memory, a sample of them is used.

    Args:
        dataset: The tiles, from `from_store` or `from_arrays`.
        settings: The fractions, the number of draws, and the penalty.
        protocol: Which tiles train, and which are scored.
        compute: The device and the libraries to use.
    """
    dataset.check_classes()
    whole_plan = splits.design(dataset, protocol)
    chosen, cuml = backends.choose(compute, "linear")
    device = torch.device(chosen)
    sample = dataset
    plan = whole_plan
    room = tiles_that_fit(dataset, settings, device)
    if MIN_SAMPLE <= room < len(dataset):
        sample, plan = sampled(dataset, plan, room // 2 if plan.supplied else room, protocol.seed)
    labels = sample.labels.codes
    draws = draw_splits(labels, plan, settings, protocol.seed)
    every = [split for drawn in draws.values() for split in drawn]
    trains = [split.train for split in every]
    whole = plan.supplied.train if plan.supplied else np.arange(len(sample))
    if dataset.made_by and len(trains[-1]) < len(whole):
        trains.append(whole)

    result = Result(settings.name, dataset, whole_plan, _method(plan, settings), asdict(settings) | asdict(protocol))
    tests = {fraction: [split.test for split in drawn] for fraction, drawn in draws.items()}
    scorers = {fraction: ClassScorer(result, plan, own, "draws", fraction, sample) for fraction, own in tests.items()}
    scored: dict[float, dict[str, Scored]] = {fraction: {} for fraction in draws}
    final = {}  # each encoder's fit on all the training labels
    for encoder in sample.features:
        features = sample.matrix(encoder, device)
        estimator = rapids.logistic_regression(settings) if cuml else None
        models = fit_logistic(features, torch.as_tensor(labels, device=device), trains, settings, estimator)
        fits = _predictions(models[: len(every)], every, features, labels)
        for fraction, scorer in scorers.items():
            outcomes, on_train = zip(*islice(fits, len(draws[fraction])), strict=True)
            own = scorer.score(encoder, outcomes, by_site=fraction == max(draws))
            spread = float(np.std(on_train, ddof=1)) if len(on_train) > 1 else None
            value = Estimate(float(np.mean(on_train)), spread)
            own.rows.append(Row(encoder, "train_accuracy", value, fraction, converged=own.converged))
            scored[fraction][encoder] = own
        final[encoder] = models[-1]
        del features, fits

    for fraction, by_encoder in scored.items():
        add_scored(result, by_encoder, fraction)
    result.details = {
        "backend": backends.describe(device, "cuML" if cuml else "torch"),
        "tiles": [
            {"fraction": fraction, "train": [len(s.train) for s in drawn], "test": [len(s.test) for s in drawn]}
            for fraction, drawn in draws.items()
        ],
        "marginal_benefit": _marginal_benefit(result),
    }
    result.warnings = splits.lone_classes(sample.labels, plan) + _warnings(result, plan, draws)
    if sample is not dataset:
        result.warnings.append(sample_notice("The linear probe", sample, dataset, "no more fit into memory"))
    add_site_baseline(result, whole_plan)
    for encoder, model in final.items():
        if encoder not in dataset.made_by:
            continue
        if model.converged:
            result.models.append(_saved(model, encoder, sample, whole, settings))
        else:
            text = f"No model is saved for {encoder}: its fit on all the labels has not converged."
            result.warnings.append(Notice("no-model-saved", f"{text} Any earlier model in the folder stays."))
    return result


def tiles_that_fit(dataset: Dataset, settings: Linear, device: torch.device) -> int:
    """How many tiles the linear probe can hold, with the widest encoder, in 80% of the device's memory."""
    fixed, each = memory_needed(dataset, settings)
    return int((MEMORY_SHARE * memory_bytes(device) - fixed) // each)


def memory_needed(dataset: Dataset, settings: Linear) -> tuple[int, int]:
    """The linear probe's peak, at most: some bytes in any case, and more for each tile."""
    width = max(matrix.shape[1] for matrix in dataset.features.values())
    classes = len(dataset.labels.names)
    fits = settings.draws * len(settings.fractions or (*FRACTIONS, 1.0)) + 1
    fixed, for_fitting = working_bytes(len(dataset), width, classes, fits)
    for_splits = 24 * fits  # the rows of each draw's two sides, and of its test once more for scoring
    for_scoring = 40 * settings.draws * classes  # one fraction's predictions and probabilities, and those joined
    return fixed, for_fitting + for_splits + for_scoring


def _method(plan: Design, settings: Linear) -> str:
    others = f"all {plan.kept_apart}s that gave no training tile, so on fewer as the fraction grows"
    tested = "the supplied split" if plan.supplied else others
    return (
        f"Multinomial logistic regression (L2, C = {settings.c:g}) on features standardised on its training tiles, "
        f"scored on {tested}. Stratified draws, shared by all encoders: {settings.draws} of each fraction below 100%."
    )


def _saved(model: LinearModel, encoder: str, dataset: Dataset, rows: np.ndarray, settings: Linear) -> SavedModel:
    """The fit on every training label. It lists its slides and patches, so that `predict` knows them again."""
    places = dataset.places
    origins = [places.origins[number] for number in np.unique(places.table[rows, 0])] if places else []
    seen = sorted({mark for origin in origins if origin.patches is None for mark in origin.fingerprints})
    tensors = {"centre": model.centre, "weights": model.weights, "bias": model.bias}
    details = {"c": settings.c, "tiles": len(rows), "seen": seen}
    details |= seen_patches(places.patch_fingerprints(rows) if places else ())
    patients = frozenset(key for name in dataset.patients.take(rows).names for key in dataset.keys_of(name))
    return SavedModel("linear", encoder, dataset.labels.names, tensors, details, dataset.made_by[encoder], patients)


def draw_splits(labels: np.ndarray, plan: Design, settings: Linear, seed: int) -> dict[float, list[Split]]:
    """The training and test rows of each draw, by ascending fraction. All of the labels can be drawn only once."""
    usual = (*FRACTIONS, 1.0) if plan.supplied else FRACTIONS
    fractions = sorted(set(settings.fractions or usual))
    if fractions[-1] == 1 and not plan.supplied:
        raise SlidewiseError("The fraction 1.0 leaves nothing to test on: it needs a supplied split.")
    draws = [splits.draw(labels, plan, fractions, (seed, number)) for number in range(settings.draws)]
    return {float(f): [draw[n] for draw in (draws[:1] if f == 1 else draws)] for n, f in enumerate(fractions)}


def _predictions(
    models: list[LinearModel], drawn: list[Split], features: Tensor, labels: np.ndarray
) -> Iterator[tuple[Outcome, float]]:
    """Each fit's predictions for its test tiles, and its accuracy on its training tiles."""
    together = max(1, MAX_LOGITS // (len(features) * len(models[0].bias)))
    for start in range(0, len(models), together):
        batch = models[start : start + together]
        for model, found, (train, test) in zip(batch, logits(batch, features).cpu(), drawn[start:], strict=False):
            predicted = found.argmax(1).numpy()
            scores = found[test].double().log_softmax(1).numpy()
            outcome = Outcome(labels[test], predicted[test], scores, model.converged, np.exp(scores))
            yield outcome, float((predicted[train] == labels[train]).mean())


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
    stalled = [f"{row.encoder} at {row.fraction:g}" for row in result.find("accuracy") if not row.converged]
    if stalled:
        text = f"NOT CONVERGED: {some(stalled, 12)}. Do not quote these scores; raise --max-iterations."
        found.append(Notice("not-converged", text))
    pool = len(plan.supplied.train if plan.supplied else plan.groups)
    shares = {fraction: np.mean([len(split.train) for split in drawn]) / pool for fraction, drawn in draws.items()}
    off = [
        f"{100 * share:.3g}% in place of {100 * fraction:g}%"
        for fraction, share in shares.items()
        if not FAR_BELOW < share / fraction < 1 / FAR_BELOW
    ]
    if off:
        text = f"The classes or {plan.kept_apart}s are too few to divide finely"
        found.append(Notice("coarse-fractions", f"{text}: the share of labels used is {some(off, 12)}."))
    return found
