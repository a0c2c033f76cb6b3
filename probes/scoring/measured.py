"""From predicted values or risks to a result's rows. Each patient counts once, with the mean over their slides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from slidewise.probes.cohort.splits import Design
from slidewise.probes.cohort.table import Cohort
from slidewise.probes.scoring import sites, survival, values
from slidewise.probes.scoring.intervals import CORRELATION, POSITIVE, Resamples, Score
from slidewise.probes.scoring.metrics import ranks
from slidewise.probes.scoring.results import Result, Row, name_of
from slidewise.probes.scoring.rows import AnyEntry, add_by_site, add_scores, uneven_folds

FEWEST_TO_CORRELATE = 5  # patients
# For a site-only score: chance, what is warned of if its interval is above chance, and what always is.
SITE_LIMITS = {"c_index": (0.5, 0.56, 0.75), "pearson": (0.0, 0.2, 0.6)}


@dataclass(frozen=True)
class Answers:
    """One model's answers for the patients of one test."""

    rows: np.ndarray  # (n,): the first row of the cohort that each patient has
    predicted: np.ndarray  # (n,) values or risks, or (n, classes) probabilities
    is_high: np.ndarray | None = None  # whether a risk is above the median of the training patients
    folds: np.ndarray | None = None  # where several tests have been joined, the one that each answer is from


def by_patient(cohort: Cohort, groups: np.ndarray, rows: np.ndarray, predicted: np.ndarray) -> Answers:
    """The mean prediction over each patient's rows. Rows of one patient that differ in their label stay apart.

    Args:
        cohort: Gives the labels.
        groups: (N,) each of its rows' patient.
        rows: The rows that have a prediction.
        predicted: (n,) or (n, K), in the order of `rows`.
    """
    pairs = np.column_stack([groups, cohort.truth_codes()])[rows]
    _, first, owners, counts = np.unique(pairs, True, True, True, axis=0)
    sums = np.zeros((len(first), *predicted.shape[1:]))
    np.add.at(sums, owners, predicted)
    return Answers(rows[first], (sums.T / counts).T)


def each_patient_once(tests: Sequence[Answers]) -> Answers:
    """The answers of several tests as one. Of a patient whom several supplied splits test, the first is taken."""
    rows, first = np.unique(np.concatenate([each.rows for each in tests]), return_index=True)
    groups = [each.is_high for each in tests if each.is_high is not None]
    predicted = np.concatenate([each.predicted for each in tests])[first]
    folds = np.repeat(np.arange(len(tests)), [len(each.rows) for each in tests])[first]
    return Answers(rows, predicted, np.concatenate(groups)[first] if groups else None, folds)


def add_answers(result: Result, plan: Design, answers: Mapping[AnyEntry, Sequence[Answers]]) -> None:
    """Add all that there is to say of some models of a value or of survival.

    Args:
        result: Gives the cohort and the seed.
        plan: Gives the patients.
        answers: For each encoder or model, its answers on each fold or test. All have the same tests.
    """
    cohort = result.dataset
    seed = result.settings.get("seed", 0)
    pooled = {name: each_patient_once(own) for name, own in answers.items()}
    tests = next(iter(answers.values()))
    result.pooling = f"Each score comes from the one test set, in which each {plan.unit} counts once."
    if len(tests) > 1 and cohort.target_kind == "value" and min(len(each.rows) for each in tests) < FEWEST_TO_CORRELATE:
        answers = {name: [own] for name, own in pooled.items()}
        result.pooling = f"The folds are too small to score alone, so the {plan.unit}s of all are scored together."
    elif len(tests) > 1:
        result.pooling = (
            f"Each score is computed on the {plan.unit}s of each of the {len(tests)} folds, and then averaged."
        )
        result.pooling += uneven_folds([each.rows for each in tests])
    if plan.unit == "patient" and len(cohort) > plan.groups.max() + 1:
        result.pooling += " A patient's prediction is the mean over their slides."

    resamples = Resamples(plan.groups, plan.unit, np.concatenate([each.rows for each in tests]), seed)
    add_scores(result, {name: _scores(cohort, resamples, own) for name, own in answers.items()})
    for name, own in pooled.items():
        add_by_site(result, plan, own.rows, name, partial(_scores_of_some, cohort, own))
    _add_site_baseline(result, plan, seed)
    if cohort.target_kind == "survival":
        result.details["risk_groups"] = {name_of(name): _risk_groups(cohort, own) for name, own in pooled.items()}


def _scores(cohort: Cohort, resamples: Resamples, tests: Sequence[Answers]) -> dict[str, Score]:
    truth = cohort.values
    events = cohort.events
    assert truth is not None
    weighted = [(each.rows, each.predicted, resamples.weights(each.rows)) for each in tests]
    if events is not None:
        found = [survival.c_index(truth[rows], events[rows], risks, weights) for rows, risks, weights in weighted]
        tested = np.unique(np.concatenate([each.rows for each in tests]))
        return {"c_index": resamples.score(np.array(found), trials=_disjoint_pairs(events[tested]))}
    scorers = {"mae": (values.mean_absolute_error, POSITIVE)}
    if resamples.count >= FEWEST_TO_CORRELATE:
        scorers = {"pearson": (values.pearson, CORRELATION), "spearman": (values.spearman, CORRELATION)} | scorers
    return {
        metric: resamples.score(np.array([score(truth[rows], own, weights) for rows, own, weights in weighted]), limits)
        for metric, (score, limits) in scorers.items()
    }


def _scores_of_some(cohort: Cohort, answers: Answers, resamples: Resamples, places: np.ndarray) -> dict[str, Score]:
    return _scores(cohort, resamples, [Answers(answers.rows[places], answers.predicted[places])])


def _disjoint_pairs(events: np.ndarray) -> int:
    return min(int(events.sum()), len(events) // 2)


def _add_site_baseline(result: Result, plan: Design, seed: int) -> None:
    """Predict each patient from the others of the site: by their mean value, or by their rate of events.

    Where the site tells nothing, leaving each patient out gives a score below chance, which is reported as chance.
    """
    cohort = result.dataset
    if len(cohort.sites.names) < 2 or cohort.values is None:
        return
    rows = by_patient(cohort, plan.groups, np.arange(len(cohort)), cohort.values).rows
    truth = cohort.values[rows]
    site = cohort.sites.codes[rows]
    resamples = Resamples(plan.groups, plan.unit, rows, seed)
    weights = resamples.weights(rows)
    if cohort.events is None:
        metric = "pearson"
        means = sites.others_at_site(truth[:, None], site, plan.groups[rows])[:, 0]
        score = resamples.score(np.maximum(values.pearson(truth, means, weights), 0), CORRELATION)
    else:
        metric = "c_index"
        events = cohort.events[rows]
        seen, followed = sites.others_at_site(np.column_stack([events, truth]), site, plan.groups[rows]).T
        rates = ranks(seen / np.maximum(followed, 1e-30)) / len(rows)
        # As for the AUC, two patients of one site are a tie: their part of the score is taken back.
        whole, within, tied = (survival.c_index(truth, events, by, weights) for by in (rates, 2 * site + rates, site))
        score = resamples.score(np.maximum(whole - within + tied, 0.5), trials=_disjoint_pairs(events))
    found = score.estimate()
    if found is None:
        return
    for encoder, model in dict.fromkeys((row.encoder, row.model) for row in result.rows):
        result.rows.append(Row(encoder, f"site_only_{metric}", found, model=model))
    chance, weak, strong = SITE_LIMITS[metric]
    if found.mean >= strong or (found.mean >= weak and found.ci95 and found.ci95[0] > chance):
        what = "survival, with a C-index" if metric == "c_index" else "the value, with a correlation"
        text = f"The site alone predicts {what} of {found.mean:.2f}."
        result.warnings.append(sites.site_notice(text, plan.site_groups is not None))


def _risk_groups(cohort: Cohort, answers: Answers) -> dict[str, Any]:
    """The patients at high risk against those at low risk, as plain values. What cannot be computed is None.

    They are compared within each fold, since folds differ in their network, and may differ in their hospitals.
    """
    assert cohort.values is not None and cohort.events is not None and answers.is_high is not None
    times = cohort.values[answers.rows]
    events = cohort.events[answers.rows]
    test = survival.log_rank(times, events, answers.is_high, answers.folds)
    hazard = survival.hazard_ratio(times, events, answers.is_high, answers.folds)
    groups = {"high": answers.is_high, "low": ~answers.is_high}
    return {
        **{name: {"n": int(own.sum()), "events": int(events[own].sum())} for name, own in groups.items()},
        "log_rank_chi2": test and test[0],
        "log_rank_p": test and test[1],
        "hazard_ratio": hazard and hazard[0],
        "hazard_ratio_ci95": hazard and hazard[1:],
    }
