"""From predictions to a result's rows: scores with intervals, paired differences, and what the sites add."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import TypeVar

import numpy as np

from slidewise.engine.core.progress import Notice
from slidewise.probes.cohort.splits import Design
from slidewise.probes.cohort.table import Cohort
from slidewise.probes.scoring import metrics, sites
from slidewise.probes.scoring.classes import Outcome, ScoreKey, calibration, class_scores, together
from slidewise.probes.scoring.intervals import Resamples, Score, known_mean
from slidewise.probes.scoring.results import Calibration, Entry, Result, Row, encoder_and_model, name_of

PAIRED = ("accuracy", "balanced_accuracy", "f1", "auc", "auprc", "sensitivity", "specificity")
UNEVEN_FOLDS = 2  # the page says so where one fold is this many times the size of another
BY_SITE = ("accuracy", "balanced_accuracy", "auc")

ScoresOf = Callable[[Resamples, np.ndarray], Mapping[str, Score]]  # of some of the predictions, by metric
AnyEntry = TypeVar("AnyEntry", bound=Entry)


@dataclass(frozen=True)
class Scored:
    """What is kept of one encoder's predictions."""

    rows: list[Row]
    paired: dict[str, Score]  # by metric
    converged: bool | None = None
    confusion: np.ndarray | None = None
    calibration: Calibration | None = None
    by_site: list[Row] = field(default_factory=list)


def score_rows(
    entry: Entry, scores: Mapping[ScoreKey, Score], fraction: float | None = None, converged: bool | None = None
) -> list[Row]:
    """A row for each score that the data give."""
    encoder, model = encoder_and_model(entry)
    rows = []
    for (metric, label), score in scores.items():
        value = score.estimate()
        if value:
            rows.append(Row(encoder, metric, value, fraction, label, converged=converged, model=model))
    return rows


def add_scores(result: Result, scores: Mapping[AnyEntry, Mapping[str, Score]]) -> None:
    """Add any scores, by encoder and then by metric, with the differences between the encoders."""
    scored = {
        entry: Scored(score_rows(entry, {(metric, None): score for metric, score in own.items()}), dict(own))
        for entry, own in scores.items()
    }
    add_scored(result, scored)


def add_scored(result: Result, scored: Mapping[AnyEntry, Scored], fraction: float | None = None) -> None:
    """Add each encoder's rows and their differences. A later fraction's confusion and calibration replace these."""
    result.confusions.clear()
    result.calibrations.clear()
    for entry, own in scored.items():
        result.rows += own.rows
        result.by_site += own.by_site
        result.paired[entry] = own.paired
        if own.converged is not False and own.confusion is not None:
            result.confusions[name_of(entry)] = own.confusion
        if own.converged is not False and own.calibration:
            result.calibrations[name_of(entry)] = own.calibration
    result.differences += paired_differences(scored, fraction)


def paired_differences(scored: Mapping[AnyEntry, Scored], fraction: float | None = None) -> list[Row]:
    """Each entry's scores minus each later entry's."""
    rows = []
    for (one, these), (other, those) in combinations(scored.items(), 2):
        encoder, model = encoder_and_model(one)
        minus, minus_model = encoder_and_model(other)
        converged = these.converged and those.converged
        for metric, score in these.paired.items():
            value = (score - those.paired[metric]).estimate() if metric in those.paired else None
            if value:
                rows.append(Row(encoder, metric, value, fraction, None, minus, converged, None, model, minus_model))
    return rows


class ClassScorer:
    """Scores one classifier after another on the same tests, and on the same resamples of their patients.

    Args:
        result: Gives the cohort and the seed, and is told how the tests are pooled.
        plan: Gives the patients.
        tests: The rows that each draw or fold is tested on.
        over: What the tests are: "draws" or "folds".
        fraction: The share of the labels that was trained on, where that varies.
        cohort: What `plan` and `tests` are about, if that is only a sample of the result's dataset.
    """

    def __init__(
        self,
        result: Result,
        plan: Design,
        tests: Sequence[np.ndarray],
        over: str,
        fraction: float | None = None,
        cohort: Cohort | None = None,
    ) -> None:
        self.cohort = cohort or result.dataset
        self.plan = plan
        self.tests = tests
        self.fraction = fraction
        self.seed = result.settings.get("seed", 0)
        self.tested = np.concatenate(tests)
        self.resamples = Resamples(plan.groups, plan.unit, self.tested, self.seed)
        # A fold without a class hides that class's false alarms: alone in its fold, any class has a precision of 1.
        labels = self.cohort.labels
        lacks_class = any(len(np.unique(labels.codes[test])) < len(labels.names) for test in tests)
        self.is_pooled = over == "folds" and len(tests) > 1 and lacks_class
        if self.is_pooled:
            result.pooling = f"Each score comes from the predictions of all {len(tests)} folds together."
            text = (
                "Some folds lack a class, so the predictions of all folds are scored together. "
                "Such folds tend to lower the scores, and the AUC most."
            )
            result.warnings.append(Notice("pooled-folds", text))
        elif len(tests) > 1:
            result.pooling = f"Each score is computed in each of the {len(tests)} {over}, and then averaged."
        elif not result.pooling:
            result.pooling = "Each score comes from the one test set."
        if over == "folds":
            scored_apart = [self.tested] if self.is_pooled else tests
            result.pooling += uneven_folds(scored_apart) + self._auprc_by_chance(scored_apart)

    def _auprc_by_chance(self, tests: Sequence[np.ndarray]) -> str:
        """A sentence, since small tests lift the AUPRC of random scores far above the class's share."""
        labels = self.cohort.labels
        positive = metrics.positive_class(labels.names)
        codes = range(len(labels.names)) if positive is None else [positive]
        chances = [[metrics.auprc_by_chance(labels.codes[test] == code) for test in tests] for code in codes]
        chance = known_mean(known_mean(np.array(chances)))
        return "" if np.isnan(chance) else f" Random scores would have an AUPRC of {chance:.2f} here."

    def score(self, entry: Entry, outcomes: Sequence[Outcome], by_site: bool = True) -> Scored:
        """`outcomes` has one for each test. With `by_site`, each site's predictions are also scored on their own."""
        classes = self.cohort.labels.names
        whole = together(outcomes)
        if self.is_pooled:
            scores = class_scores(self.resamples, [self.tested], [whole], classes)
        else:
            scores = class_scores(self.resamples, self.tests, outcomes, classes)
        return Scored(
            score_rows(entry, scores, self.fraction, whole.converged),
            {metric: scores[metric, None] for metric in PAIRED},
            whole.converged,
            metrics.confusion(whole.truth, whole.predicted, len(classes)),
            calibration(whole, classes),
            self._by_site(entry, whole) if by_site else [],
        )

    def _by_site(self, entry: Entry, whole: Outcome) -> list[Row]:
        def scores_of(resamples: Resamples, own: np.ndarray) -> dict[str, Score]:
            scores = class_scores(resamples, [self.tested[own]], [whole.take(own)], self.cohort.labels.names)
            return {metric: scores[metric, None] for metric in BY_SITE}

        rows = site_rows(self.cohort, self.plan.groups, self.plan.unit, self.tested, entry, scores_of, self.seed)
        return [replace(row, fraction=self.fraction, converged=whole.converged) for row in rows]


def uneven_folds(tests: Sequence[np.ndarray]) -> str:
    """A further sentence on a mean over these folds, if their sizes differ much, as those of whole sites may."""
    fewest = min(map(len, tests))
    most = max(map(len, tests))
    if most < UNEVEN_FOLDS * fewest:
        return ""
    return f" Every fold counts equally, though they hold from {fewest:,} to {most:,} predictions."


def add_by_site(result: Result, plan: Design, tested: np.ndarray, entry: Entry, scores_of: ScoresOf) -> None:
    """Add any scores of each site on its own.

    Args:
        result: Gives the sites, and takes the rows.
        plan: Gives the patients.
        tested: The row of each prediction.
        entry: Whose predictions they are.
        scores_of: Gives the scores by metric, from a site's resamples and its places in `tested`.
    """
    seed = result.settings.get("seed", 0)
    result.by_site += site_rows(result.dataset, plan.groups, plan.unit, tested, entry, scores_of, seed)


def site_rows(
    cohort: Cohort, groups: np.ndarray, unit: str, tested: np.ndarray, entry: Entry, scores_of: ScoresOf, seed: int = 0
) -> list[Row]:
    """The rows that `add_by_site` adds. `groups` and `unit` are as for `Resamples`."""
    found = []
    for site, own in sites.rows_by_site(cohort, tested):
        scores = scores_of(Resamples(groups, unit, tested[own], seed), own)
        rows = score_rows(entry, {(metric, None): score for metric, score in scores.items()})
        found += [replace(row, site=site) for row in rows]
    return found


def add_outcomes(
    result: Result, plan: Design, tests: Sequence[np.ndarray], outcomes: Mapping[AnyEntry, Sequence[Outcome]], over: str
) -> None:
    """Add all that there is to say of some classifiers. `outcomes` has one for each of `tests`, by encoder."""
    scorer = ClassScorer(result, plan, tests, over)
    add_scored(result, {entry: scorer.score(entry, own) for entry, own in outcomes.items()})
    add_site_baseline(result, plan)


def add_site_baseline(result: Result, plan: Design) -> None:
    """Where sites are known, put the site-only AUC beside each encoder's scores, and warn if it is high."""
    baseline = sites.site_only_auc(result.dataset, plan.groups, plan.unit, result.settings.get("seed", 0))
    if None in baseline:
        for encoder, model, fraction in dict.fromkeys((row.encoder, row.model, row.fraction) for row in result.rows):
            result.rows.append(Row(encoder, sites.SITE_ONLY_AUC, baseline[None], fraction, model=model))
        result.warnings += sites.site_warning(baseline, plan.site_groups is not None)
