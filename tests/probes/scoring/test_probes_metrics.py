import warnings
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference

from slidewise.probes.scoring import metrics


def test_classification_matches_scikit_learn_with_ties_and_absent_classes():
    for seed in range(25):
        rng = np.random.default_rng(seed)
        truth = np.r_[0, 2, rng.choice(5, rng.integers(1, 30), p=[0.5, 0.02, 0.3, 0.15, 0.03])]
        scores = rng.integers(4, size=(len(truth), 5)).astype(float)
        predicted, present = scores.argmax(1), np.unique(truth)
        found = metrics.classification(truth, predicted, scores)
        expected = reference.precision_recall_fscore_support(truth, predicted, labels=present, zero_division=0)[:3]
        aucs = [reference.roc_auc_score(truth == c, scores[:, c]) for c in present]
        for metric, values in zip(("precision", "recall", "f1", "auc"), (*expected, aucs), strict=True):
            assert [found[metric, c] for c in present] == pytest.approx(values)
            assert found[metric, None] == pytest.approx(np.mean(values))
        average_precisions = [reference.average_precision_score(truth == c, scores[:, c]) for c in present]
        specificities = [reference.recall_score(truth != c, predicted != c) for c in present]
        assert [found["auprc", c] for c in present] == pytest.approx(average_precisions)
        assert [found["specificity", c] for c in present] == pytest.approx(specificities)
        assert [found["sensitivity", c] for c in present] == pytest.approx(expected[1])
        with warnings.catch_warnings(action="ignore"):  # of predicted classes that the truth lacks
            assert found["balanced_accuracy", None] == pytest.approx(
                reference.balanced_accuracy_score(truth, predicted)
            )
        assert found["accuracy", None] == reference.accuracy_score(truth, predicted)
        assert {code for _, code in found} == {None, *present}
        expected = reference.confusion_matrix(truth, predicted, labels=range(5))
        np.testing.assert_array_equal(metrics.confusion(truth, predicted, 5), expected)


@pytest.mark.parametrize(
    ("classes", "positive"),
    [("0 1", "1"), ("MSI MSS", "MSI"), ("carcinoma normal", "carcinoma"), ("ER+ ER-", "ER+"), ("mutant WT", "mutant"),
     ("high low", "high"), ("no yes", "yes"), ("LUAD LUSC", "LUSC"), ("cancer non-cancer", "cancer"),
     ("methylated unmethylated", "methylated"), ("IDHmut IDHwt", "IDHmut"), ("dead living", "dead")],
)  # fmt: skip
def test_the_positive_class_is_not_the_one_that_says_normal(classes, positive):
    assert classes.split()[metrics.positive_class(classes.split())] == positive


def test_auc_by_hand():
    assert metrics.auc(np.array([True, True, False, False]), np.array([3, 1, 1, 0])) == 3.5 / 4
    assert np.isnan(metrics.auc(np.array([True, True]), np.array([1, 2])))


@pytest.mark.parametrize(
    ("neighbours", "expected"),
    [
        ([0, 0, 0, 1, 1], (True, True, True)),
        ([1, 0, 2, 0, 3], (True, False, True)),
        ([0, 1, 1, 0, 2], (True, False, True)),
        ([1, 0, 0, 1, 2], (True, False, False)),
        ([1, 1, 2, 2, 3], (False, False, False)),
        ([1, 0, 0, -1, -1], (True, True, True)),
        ([0, 1, -1, -1, -1], (True, False, True)),
        ([-1] * 5, (False, False, False)),
    ],
)
def test_retrieval_by_hand(neighbours, expected):
    found = metrics.retrieval(np.array([0]), np.array([neighbours]), 5)
    assert (found["acc@5"][0], found["mmv@5"][0], found["mmv_plurality@5"][0]) == expected


def test_plurality_matches_a_counter():
    rng = np.random.default_rng(0)
    truth, neighbours = rng.integers(4, size=300), rng.integers(4, size=(300, 7))
    expected = [Counter(row[:6]).most_common(1)[0][0] == own for own, row in zip(truth, neighbours, strict=True)]
    assert metrics.retrieval(truth, neighbours, 6)["mmv_plurality@6"].tolist() == expected


def test_marginal_benefit_of_the_published_example():
    assert metrics.best_marginal_fraction({0.3: 0.9122, 0.01: 0.8144, 0.1: 0.8844}) == pytest.approx((0.1, 0.778), 1e-3)
    assert metrics.best_marginal_fraction({0.1: 0.9}) is None


def test_ranks_match_scipy_with_ties_infinities_and_nan():
    for seed in range(25):
        rng = np.random.default_rng(seed)
        values = rng.choice([-np.inf, -0.0, 0.0, 1.5, 2.0, np.inf, *[np.nan] * (seed % 5 == 0)], rng.integers(1, 30))
        np.testing.assert_array_equal(metrics.ranks(values), stats.rankdata(values))


@pytest.mark.parametrize("count", [1, 3])
def test_the_auprc_by_chance_is_the_mean_over_all_rankings(count):
    rankings = [np.isin(range(7), places) for places in combinations(range(7), count)]
    expected = np.mean([reference.average_precision_score(positive, range(7)) for positive in rankings])
    assert metrics.auprc_by_chance(rankings[0]) == pytest.approx(expected)
