"""Intervals by resampling patients, and what the sites add, against plain loops and scikit-learn."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

from slidewise.probes import from_arrays
from slidewise.probes.cohort.folds import nested_folds
from slidewise.probes.cohort.leakage import groups_of
from slidewise.probes.scoring import intervals, sites
from slidewise.probes.scoring.classes import Outcome, calibration, class_scores
from slidewise.probes.scoring.intervals import CORRELATION, Resamples


def scored(truth, margins, patients):
    outcome = Outcome(truth, (margins > 0).astype(int), np.column_stack([-margins, margins]))
    resamples = Resamples(patients, "patient")
    return resamples, class_scores(resamples, [np.arange(len(truth))], [outcome], ("a", "b"))


def cohort(rng, patients, gap=1.2):
    """One to four slides a patient, which share most of their noise."""
    owners = np.arange(patients).repeat(rng.integers(1, 5, patients))
    noise = 0.8 * rng.normal(size=patients)[owners] + 0.6 * rng.normal(size=len(owners))
    return owners % 2, gap * (owners % 2 - 0.5) + noise, owners


@pytest.mark.parametrize(("patients", "tolerance"), [(30, 1e-6), (3000, 2e-3)])
def test_each_resample_is_scored_as_scikit_learn_scores_its_rows(patients, tolerance):
    truth, margins, owners = cohort(np.random.default_rng(0), patients)
    resamples, scores = scored(truth, margins.round(2), owners)
    weights = resamples.weights(np.arange(len(truth))).astype(int)
    assert (weights[0] == 1).all() and (weights == weights[:, np.searchsorted(owners, owners)]).all()
    for number in range(4):
        rows = np.arange(len(truth)).repeat(weights[number])
        drawn = truth[rows], margins.round(2)[rows]
        expected = roc_auc_score(*drawn), average_precision_score(*drawn)
        expected += (f1_score(drawn[0], drawn[1] > 0, average="macro"),)
        found = [scores[metric, None].values[number] for metric in ("auc", "auprc", "f1")]
        assert found == pytest.approx(expected, abs=tolerance if number else 1e-12)


def test_the_interval_of_the_auc_covers_the_truth_in_simulated_cohorts():
    rng = np.random.default_rng(0)
    bounds = np.array([scored(*cohort(rng, 60))[1]["auc", None].estimate().ci95 for _ in range(200)])
    truth = stats.norm.cdf(1.2 / 2**0.5)
    assert 0.90 <= np.mean((bounds[:, 0] < truth) & (truth < bounds[:, 1])) <= 0.98


def test_a_rare_class_that_resamples_of_a_fold_lack_does_not_lift_the_balanced_accuracy():
    truth = (np.arange(60) < 5).astype(int)
    tests = [np.arange(fold, 60, 5) for fold in range(5)]
    never_positive = [Outcome(truth[test], np.zeros(12, int), np.zeros((12, 2))) for test in tests]
    scores = class_scores(Resamples(np.arange(60), "patient"), tests, never_positive, ("a", "b"))
    assert scores["balanced_accuracy", None].values == pytest.approx(0.5)
    # Five positives that are all missed allow a sensitivity of up to this.
    assert scores["balanced_accuracy", None].estimate().ci95[1] == pytest.approx((1 + 1 - 0.05 ** (1 / 5)) / 2)


def test_sixteen_perfectly_separated_patients_have_an_exact_bound():
    truth = np.arange(16) % 2
    _, perfect = scored(truth, truth - 0.5 + np.arange(16) / 100, np.arange(16))
    assert perfect["auc", None].estimate().ci95 == pytest.approx((0.05 ** (1 / 8), 1))
    assert perfect["accuracy", None].estimate().ci95 == pytest.approx((0.05 ** (1 / 16), 1))
    assert all(score.estimate().ci95[0] < 0.85 for score in perfect.values())
    _, one_wrong = scored(truth, np.r_[0.52, truth[1:] - 0.5 + np.arange(1, 16) / 100], np.arange(16))
    assert one_wrong["auc", None].estimate().ci95[0] <= perfect["auc", None].estimate().ci95[0]
    assert (perfect["auc", None] - perfect["auc", None]).estimate().ci95 is None


@pytest.mark.parametrize("blocks", [2000, 100])
def test_copies_of_a_patients_tile_do_not_narrow_its_interval(blocks, monkeypatch):
    monkeypatch.setattr(intervals, "MAX_BLOCKS", blocks)
    values = np.random.default_rng(0).random(400)
    found = Resamples(np.arange(400).repeat(20), "patient").share(np.arange(8000), values.repeat(20)).estimate()
    assert (found.n, found.over) == (400, "patients")
    assert found.ci95 == pytest.approx(tuple(stats.ttest_1samp(values, 0).confidence_interval()), abs=0.005)


def test_a_mean_over_folds_keeps_students_interval_beside_its_own():
    folds = [-0.8, -0.82, -0.79, -0.85, -0.81]
    values = np.add.outer([*folds, np.nan], np.r_[0, np.linspace(-0.3, 0.3, 1000)])
    found = Resamples(np.arange(50), "patient").score(values, CORRELATION).estimate()
    assert (found.repeats, found.sd, found.ci95[0]) == (5, pytest.approx(np.std(folds, ddof=1)), -1)
    assert found.ci95_repeats == pytest.approx(tuple(stats.ttest_1samp(folds, 0).confidence_interval()))


def test_calibration_matches_scikit_learn():
    from sklearn.calibration import calibration_curve

    rng = np.random.default_rng(0)
    stated = rng.random(500)
    truth = (rng.random(500) < stated**2).astype(int)
    both = np.column_stack([1 - stated, stated])
    found = calibration(Outcome(truth, both.argmax(1), both, probabilities=both), ("no", "yes"))
    np.testing.assert_allclose((found.observed, found.predicted), calibration_curve(truth, stated, n_bins=10))
    few = calibration(Outcome(truth[:40], both[:40].argmax(1), both[:40], probabilities=both[:40]), ("no", "yes"))
    assert few.counts.sum() == 40 and few.counts.min() >= 10 and len(few.counts) > 1


def labelled(labels, site, patients=None):
    patients = np.arange(len(labels)) if patients is None else patients
    return from_arrays(np.zeros((len(labels), 1)), labels, patients=patients, sites=site)


def baseline(dataset):
    return sites.site_only_auc(dataset, groups_of(dataset), "patient", 0)


def test_the_site_only_auc_matches_a_count_of_pairs():
    rng = np.random.default_rng(0)
    patients = np.arange(30).repeat(2)
    site = (patients % 4)[:60]
    labels = (rng.random(60) < 0.2 + 0.2 * site).astype(int)
    shares = [labels[(site == site[row]) & (patients != patients[row])].mean() for row in range(60)]
    pairs = [
        0.5 if site[one] == site[other] else (1 + np.sign(shares[one] - shares[other])) / 2
        for one in np.flatnonzero(labels)
        for other in np.flatnonzero(labels == 0)
    ]
    assert baseline(labelled(labels, site, patients))[None].mean == pytest.approx(np.mean(pairs))


def test_a_site_that_tells_the_label_is_warned_of_and_one_that_does_not_is_not():
    site = np.arange(200) % 2
    seventy_to_thirty = (np.arange(200) // 2 % 10 < 3 + 4 * site).astype(int)
    found = baseline(labelled(seventy_to_thirty, site))
    assert found[None].mean == pytest.approx(0.7) and "AUC of 0.70" in sites.site_warning(found, False)[0]
    assert baseline(labelled(np.arange(200) // 2 % 2, site))[None].mean == 0.5
    rng = np.random.default_rng(0)
    unrelated = [labelled(rng.integers(2, size=60), rng.integers(4, size=60)) for _ in range(40)]
    assert sum(len(sites.site_warning(baseline(dataset), False)) for dataset in unrelated) <= 4


def test_one_class_from_a_site_of_its_own_is_named():
    labels = np.arange(360) % 12
    found = baseline(labelled(labels, np.where(labels == 3, 9, np.arange(360) // 12 % 2)))
    assert "the class 3 " in sites.site_warning(found, False)[0]


def test_folds_keep_named_sites_whole_unless_a_class_lies_in_one():
    rng = np.random.default_rng(0)
    site = rng.integers(8, size=120)
    plan, folds = nested_folds(
        labelled(rng.integers(2, size=120), site), {}, kind="slide", count=4, held_out=0.2, seed=0
    )
    assert plan.kept_apart == "site" and sorted(np.concatenate([fold.test for fold in folds])) == [*range(120)]
    assert not any(set(site[fold.test]) & {*site[fold.train], *site[fold.val]} for fold in folds)
    plan, folds = nested_folds(labelled(site % 2, site % 2), {}, kind="slide", count=4, held_out=0.2, seed=0)
    assert plan.kept_apart == "patient" and len(folds) == 4 and "only one site has the class" in plan.warnings[0]
