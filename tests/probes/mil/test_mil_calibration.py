"""A rare class: its probabilities fit its share, and it is still called."""

from dataclasses import replace

import numpy as np
import pytest
from bag_stores import WIDTH, put_bag, read_csv, save_model
from scipy.special import log_softmax

from slidewise.engine import SlidewiseError
from slidewise.probes.mil import Mil, classify_slides
from slidewise.probes.mil.calibration import adjustments
from slidewise.probes.mil.cutoffs import called
from slidewise.probes.predict import predict
from slidewise.probes.scoring.saved import load_model

PREVALENCE = 0.1


def rare_cohort(root, prefix, count, seed):
    """Every tenth slide is positive, and the classes overlap."""
    rng = np.random.default_rng(seed)
    lines = ["slide_id,patient_id,label"]
    for number in range(count):
        code = int(number % 10 == 0)
        put_bag(root / "store", f"{prefix}{number}", rng.standard_normal((4, WIDTH)) + 0.35 * code)
        lines.append(f"{prefix}{number},{prefix}{number},c{code}")
    (root / "labels.csv").write_text("\n".join(lines))
    return root / "store", root / "labels.csv"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    root = tmp_path_factory.mktemp("rare")
    settings = Mil(model="dsmil", folds=2, epochs=4, lr=2e-3)
    classify_slides(*rare_cohort(root, "old", 500, 0), root / "run", settings, examples=0)
    return root / "run"


def training_shares(run):
    """Of the positive class, in each fold."""
    trained = [row for row in read_csv(run / "splits.csv") if row["split"] == "train"]
    return {fold: np.mean([row["label"] == "c1" for row in trained if row["fold"] == fold]) for fold in "01"}


def assert_is_calibrated_and_sensitive(rows, is_positive, share):
    probability = np.array([float(row["p_c1"]) for row in rows])
    is_called = np.array([row["predicted"] == "c1" for row in rows])
    assert probability.mean() == pytest.approx(PREVALENCE, abs=0.035)
    assert np.array_equal(is_called, probability > share)
    assert is_called[is_positive].mean() >= 0.7 > (probability[is_positive] > 0.5).mean()
    assert is_called[~is_positive].mean() < 0.35


def test_cross_validation_gives_a_rare_class_its_share_and_still_calls_it(run):
    rows = read_csv(run / "predictions.csv")
    shares = training_shares(run)
    is_positive = np.array([row["label"] == "c1" for row in rows])
    assert_is_calibrated_and_sensitive(rows, is_positive, [shares[row["fold"]] for row in rows])


def test_the_saved_model_does_so_on_a_new_cohort_and_overstates_it_without_its_offsets(run, tmp_path):
    store, labels = rare_cohort(tmp_path, "new", 200, 1)
    done = predict(run, store, tmp_path / "out", labels=labels)
    rows = read_csv(done.table)
    is_positive = np.array([row["slide_id"].endswith("0") for row in rows])
    assert_is_calibrated_and_sensitive(rows, is_positive, np.mean(list(training_shares(run).values())))
    is_right = np.array([row["predicted"] == "c1" for row in rows]) == is_positive
    assert done.result.mean("accuracy") == pytest.approx(is_right.mean())

    saved = load_model(run)
    details = {key: value for key, value in saved.details.items() if key not in ("class_shares", "logit_offsets")}
    plain = save_model(tmp_path / "plain", replace(saved, details=details))
    rows = read_csv(predict(plain, store, tmp_path / "plain-out").table)
    assert np.mean([float(row["p_c1"]) for row in rows]) > 2 * PREVALENCE
    assert all((row["predicted"] == "c1") == (float(row["p_c1"]) > 0.5) for row in rows)


def test_a_model_with_impossible_shares_is_refused(run, tmp_path):
    saved = load_model(run)
    file = save_model(tmp_path, replace(saved, details=saved.details | {"class_shares": [[1, 0], [1, 0]]}))
    with pytest.raises(SlidewiseError, match="is damaged"):
        predict(file, run.parent / "store", tmp_path / "out")


def test_validation_bags_undo_a_bias_whatever_their_own_shares():
    rng = np.random.default_rng(0)
    shares = np.array([0.7, 0.2, 0.1])
    truth = np.arange(6000) % 3
    logits = rng.standard_normal((len(truth), 3)) + np.eye(3)[truth]  # the true log-likelihoods, but for a constant
    bias = np.array([1.0, 0.0, -1.0])
    biased = log_softmax(logits + np.log(shares) + bias, 1)
    assert adjustments(biased, truth, shares) == pytest.approx(-bias, abs=0.05)
    assert not adjustments(biased[:2], truth[:2], shares).any()


def test_the_call_among_three_classes_is_the_largest_multiple_of_a_share():
    probabilities = np.array([[0.8, 0.15, 0.05], [0.5, 0.35, 0.15], [0.5, 0.3, 0.2]])
    assert called(probabilities, "abc", None, [0.7, 0.2, 0.1]).tolist() == [0, 1, 2]
