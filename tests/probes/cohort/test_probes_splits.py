import numpy as np
import pytest

from slidewise.engine import SlidewiseError
from slidewise.probes import Linear, Protocol, Svm, from_arrays, linear_probe, retrieval_probe, svm_probe
from slidewise.probes.cohort import splits


def plan_of(labels, protocol=None, **ids):
    return splits.design(from_arrays(np.ones((len(labels), 1)), labels, **ids), protocol or Protocol())


def test_no_patient_is_on_both_sides_and_every_class_is_learnt():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        patients = rng.integers(rng.integers(8, 40), size=300)
        labels = patients % 3 if seed % 2 else rng.choice(3, 300, p=[0.8, 0.17, 0.03])
        plan = plan_of(labels, patients=patients, slides=2 * patients + rng.integers(2, size=300))
        drawn = splits.draw(labels, plan, (0.01, 0.5, 0.99), (seed, 0))
        folds = splits.folds(labels, plan, 5, seed)
        for train, test in drawn + folds:
            assert not set(patients[train]) & set(patients[test])
        for train, test in drawn:
            assert set(labels[train]) == set(labels[test]) == {0, 1, 2}
        assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(300))


def test_random_draws_are_stratified_nested_and_seeded():
    labels = np.repeat([0, 1, 2], [200, 99, 1])
    plan = plan_of(labels)
    small, large = splits.draw(labels, plan, (0.01, 0.5), (0, 0))
    assert np.bincount(labels[small.train]).tolist() == [2, 1, 1]
    assert np.bincount(labels[large.train]).tolist() == [100, 50, 1]
    assert set(small.train) < set(large.train)
    assert sorted([*large.train, *large.test]) == list(range(300))
    assert np.array_equal(large.train, splits.draw(labels, plan, [0.5], (0, 0))[0].train)
    assert not np.array_equal(large.train, splits.draw(labels, plan, [0.5], (0, 1))[0].train)
    assert plan.kind == "random" and splits.OPTIMISTIC in plan.warnings


def test_tiles_without_a_patient_stay_with_their_slide():
    plan = plan_of([0, 1] * 3, patients=["p", None, "p", np.nan, "", None], slides=list("aabccd"))
    assert plan.groups.tolist() == [0, 0, 0, 1, 1, 2]


def test_a_supplied_split_is_honoured_and_validation_rows_are_kept_out():
    labels, parts = np.arange(40) % 2, ["Train"] * 20 + ["validation"] * 8 + ["test"] * 12
    half, whole = splits.draw(labels, plan_of(labels, split=parts), (0.5, 1.0), (0, 0))
    assert len(half.train) == 10 and whole.train.tolist() == list(range(20))
    assert half.test.tolist() == whole.test.tolist() == list(range(28, 40))
    assert plan_of(labels, Protocol(score_on="val"), split=parts).supplied.test.tolist() == list(range(20, 28))
    assert plan_of(labels, Protocol("random"), split=parts).supplied is None


@pytest.mark.parametrize(
    ("protocol", "ids", "message"),
    [
        (Protocol(), {"patients": ["P1", "P2", "P2", "P3"], "split": ["train", "train", "test", "test"]}, "it: P2.$"),
        (Protocol(), {"split": ["train", "test", "train", "test"]}, "no train tile of b"),
        (Protocol(), {"split": ["train", "test", "train", "holdout"]}, "'holdout'"),
        (Protocol(), {"slides": ["s"] * 4}, "from one slide"),
        (Protocol("patient"), {"slides": list("abcd")}, "patient_id"),
        (Protocol(score_on="val"), {}, "needs a supplied split"),
        (Protocol(), {"patients": list("ABCD"), "split": ["train", "train", None, None]}, "no labelled tile in test"),
        (Protocol(), {"split": ["val", "val", "test", "test"]}, "no labelled tile in train"),
        (Protocol(score_on="val"), {"split": ["train", "train", "test", "test"]}, "no labelled tile in val"),
    ],
)
def test_refusals(protocol, ids, message):
    with pytest.raises(SlidewiseError, match=message):
        plan_of(list("abab"), protocol, **ids)


def test_random_labels_score_chance_by_patient_and_leak_by_patch():
    rng = np.random.default_rng(0)
    patients = np.arange(200).repeat(10)
    features = rng.normal(size=(200, 256))[patients] + rng.normal(0, 0.01, (2000, 256))
    dataset = from_arrays(features, rng.integers(2, size=200)[patients], patients=patients)
    honest, leaky = linear_probe(dataset), linear_probe(dataset, Linear(fractions=(0.3, 0.9)), Protocol("random"))
    assert all(abs(row.value.mean - 0.5) < 0.1 for row in honest.find("auc"))
    assert all(row.value.mean > 0.9 for row in leaky.find("auc"))
    assert abs(svm_probe(dataset, Svm(folds=4)).mean("auc") - 0.5) < 0.1
    assert abs(retrieval_probe(dataset).mean("acc@1") - 0.5) < 0.1
    assert retrieval_probe(dataset, protocol=Protocol("random")).mean("acc@1") == 1
