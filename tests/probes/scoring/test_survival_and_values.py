"""Survival statistics against scikit-survival and SciPy, and scores of values against SciPy and scikit-learn."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import mean_absolute_error
from sksurv.compare import compare_survival
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv

from slidewise.engine.core.progress import code_of
from slidewise.probes.cohort.dataset import Dataset, from_arrays
from slidewise.probes.cohort.splits import Design
from slidewise.probes.scoring import survival, values
from slidewise.probes.scoring.measured import Answers, add_answers
from slidewise.probes.scoring.results import Result

CASES = pytest.mark.parametrize(("seed", "seen"), [(0, 1), (1, 0.7), (2, 0.4), (3, 0.1)])


def followed(seed, seen, count=150):
    """Times and risks with many ties, and a time of zero. Only the share `seen` has the event."""
    rng = np.random.default_rng(seed)
    risks = rng.integers(12, size=count) / 4
    return np.floor(rng.exponential(20 * np.exp(-risks / 2))), rng.random(count) < seen, risks


@CASES
def test_the_c_index_of_every_resample_is_scikit_survivals(seed, seen):
    times, events, risks = followed(seed, seen)
    weights = np.vstack([np.ones(150), np.random.default_rng(0).poisson(1, (3, 150))]).astype(np.float32)
    drawn = [np.repeat(np.arange(150), line.astype(int)) for line in weights]
    expected = [concordance_index_censored(events[rows], times[rows], risks[rows])[0] for rows in drawn]
    np.testing.assert_allclose(survival.c_index(times, events, risks, weights), expected, rtol=1e-12)


@CASES
def test_kaplan_meier_and_its_band(seed, seen):
    times, events, _ = followed(seed, seen)
    curve = survival.kaplan_meier(times, events)
    when, share, band = kaplan_meier_estimator(events, times, conf_type="log-log")
    np.testing.assert_allclose([curve.times, curve.survival, curve.low, curve.high], [when, share, *band], atol=1e-12)


@CASES
def test_log_rank_and_the_hazard_ratio(seed, seen):
    times, events, risks = followed(seed, seen)
    high = risks > 1.3
    outcomes = Surv.from_arrays(events, times)
    assert survival.log_rank(times, events, high) == pytest.approx(compare_survival(outcomes, high), rel=1e-9)
    cox = CoxPHSurvivalAnalysis(ties="efron").fit(high[:, None].astype(float), outcomes)
    assert survival.hazard_ratio(times, events, high)[0] == pytest.approx(np.exp(cox.coef_[0]), rel=1e-5)


def test_the_hazard_ratio_of_the_leukaemia_trial_is_the_published_one():
    """Freireich et al. 1963, as in R's `gehan`: coxph gives 4.817, from 2.147 to 10.81, and survdiff 16.8."""
    placebo = [1, 1, 2, 2, 3, 4, 4, 5, 5, 8, 8, 8, 8, 11, 11, 12, 12, 15, 17, 22, 23]
    relapsed, censored = [6, 6, 6, 7, 10, 13, 16, 22, 23], [6, 9, 10, 11, 17, 19, 20, 25, 32, 32, 34, 35]
    trial = np.array(placebo + relapsed + censored), np.arange(42) < 30, np.arange(42) < 21
    assert survival.hazard_ratio(*trial) == pytest.approx((4.817, 2.147, 10.81), rel=1e-3)
    assert survival.log_rank(*trial)[0] == pytest.approx(16.8, abs=0.01)


def test_two_hospitals_are_not_compared_with_each_other_where_they_are_strata():
    times, events, risks = followed(1, 0.7)
    high = risks > 1.3
    both = np.r_[times, 50 * times + 1000], np.tile(events, 2), np.tile(high, 2), np.arange(300) // 150
    assert survival.log_rank(*both)[0] == pytest.approx(2 * survival.log_rank(times, events, high)[0])
    assert survival.hazard_ratio(*both)[0] == pytest.approx(survival.hazard_ratio(times, events, high)[0])


def test_what_cannot_be_computed_is_not_made_up():
    times, first = np.arange(1.0, 7), np.arange(6) < 3
    nobody = np.zeros(6, bool)
    assert np.isnan(survival.c_index(times, nobody, times, np.ones((1, 6))))
    assert survival.log_rank(times, nobody, first) is survival.log_rank(times, first, nobody) is None
    assert survival.hazard_ratio(times, first, first) is survival.hazard_ratio(times, nobody, first) is None
    assert np.isnan(values.pearson(times, np.full(6, 0.1), np.ones((1, 6))))


@pytest.mark.parametrize("offset", [0, 1e9])
def test_the_scores_of_values_on_every_resample(offset):
    rng = np.random.default_rng(0)
    truth = offset + rng.integers(9, size=60)
    predicted = (truth + 2 * rng.standard_normal(60)).round(1)
    weights = rng.poisson(1, (4, 60)).astype(np.float32)
    pairs = [[np.repeat(each, line.astype(int)) for each in (truth, predicted)] for line in weights]
    for ours, theirs in {
        values.pearson: lambda *pair: stats.pearsonr(*pair).statistic,
        values.spearman: lambda *pair: stats.spearmanr(*pair).statistic,
        values.mean_absolute_error: mean_absolute_error,
    }.items():
        np.testing.assert_allclose(ours(truth, predicted, weights), [theirs(*pair) for pair in pairs], rtol=1e-6)


@pytest.mark.parametrize("kind", ["value", "survival"])
@pytest.mark.parametrize("effect", [0, 3])
def test_a_site_that_decides_the_outcome_is_warned_of(kind, effect):
    rng = np.random.default_rng(1)
    rows, sites = np.arange(120), np.arange(120) % 2
    outcome = np.exp(effect * sites + rng.standard_normal(120) / 2)
    cohort = vars(from_arrays(np.ones((120, 1)), patients=rows, sites=sites))
    data = Dataset(**cohort | {"values": outcome, "events": rng.random(120) < 0.8 if kind == "survival" else None})
    result = Result("mil", data, plan := Design("patient", rows, None, "", ()), "", {})
    add_answers(result, plan, {"enc": [Answers(rows, rng.random(120), rows < 60)]})
    metric, chance = ("pearson", 0) if kind == "value" else ("c_index", 0.5)
    assert ("site-predicts-label" in map(code_of, result.warnings)) == bool(effect)
    baseline = result.mean(f"site_only_{metric}")
    assert baseline > 0.7 if effect else baseline == pytest.approx(chance, abs=0.06)
    assert {row.site for row in result.by_site} == {"0", "1"}
