"""Each probe against scikit-learn or brute force, on synthetic features."""

import numpy as np
import pytest
import torch
from conftest import needs
from scipy.spatial.distance import squareform
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import _t_sne, trustworthiness
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import kneighbors_graph
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize
from sklearn.svm import SVC

from slidewise import probes
from slidewise.engine import SlidewiseError
from slidewise.probes import Compute, Linear, Retrieval, Svm, Tsne, from_arrays
from slidewise.probes.solvers import logistic, rapids, rbf, trials
from slidewise.probes.solvers import tsne_solver as layout
from slidewise.probes.solvers.linear_model import logits

PLAIN = Compute(device="cpu")


def blobs(count=300, width=12, classes=3, seed=0, gap=0.5):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) % classes
    features = rng.normal(size=(count, width)) + gap * rng.normal(size=(classes, width))[labels]
    return features.astype(np.float32), labels


def scikit_learn(features, labels, c=1.0):
    model = make_pipeline(StandardScaler(), LogisticRegression(C=c, tol=1e-9, max_iter=10_000))
    return model.fit(features.astype(float), labels)


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "c", "width"), [(2, 1.0, 12), (3, 0.05, 12), (5, 1.0, 200), (3, 100.0, 6)])
def test_logistic_fits_are_scikit_learns(classes, c, width, monkeypatch):
    monkeypatch.setattr(logistic, "MAX_LOGITS", 300 * classes * 3)
    features, labels = blobs(width=width, classes=classes)
    features[:, 0] = 7
    features[:, 1] = 1000 + features[:, 1]
    features[:, 2] = features[:, 2].clip(2) - 2  # nearly always 0
    features[:30, 3] = 5 + 1e-3 * features[:30, 3]  # barely varies within the first fit
    trains = [np.arange(30), np.arange(100), np.arange(50, 300), np.arange(0, 300, 2)]
    models = logistic.fit_logistic(torch.tensor(features), torch.tensor(labels), trains, Linear(c=c))
    found = logits(models, torch.tensor(features)).softmax(2)
    for model, probabilities, train in zip(models, found, trains, strict=True):
        expected = scikit_learn(features[train], labels[train], c).predict_proba(features[train].astype(float))
        assert model.converged
        np.testing.assert_allclose(probabilities[train], expected, atol=3e-3)


@pytest.mark.parametrize("classes", [2, 3])
def test_another_librarys_fit_is_accepted_if_converged_and_else_finished(classes):
    features, labels = map(torch.tensor, blobs(classes=classes))
    exact, rough = (
        logistic.fit_logistic(features, labels, [np.arange(200)], Linear(tolerance=1e-4), LogisticRegression(tol=tol))[
            0
        ]
        for tol in (1e-7, 1e-1)
    )
    assert exact.iterations == 0 < rough.iterations and rough.converged
    torch.testing.assert_close(exact.weights, rough.weights, atol=5e-3, rtol=0)


def test_linear_probe_on_a_supplied_split_never_sees_the_test_rows():
    features, labels = blobs()
    parts = ["train"] * 200 + ["test"] * 100
    features[200:] = 3 * features[200:] + 1
    result = probes.linear_probe(from_arrays(torch.tensor(features), torch.tensor(labels), split=parts), compute=PLAIN)
    model = scikit_learn(features[:200], labels[:200])
    assert [row.fraction for row in result.find("accuracy")] == [0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 1.0]
    assert result.mean("accuracy", fraction=1) == model.score(features[200:], labels[200:])
    assert result.mean("train_accuracy", fraction=1) == model.score(features[:200], labels[:200])
    expected = roc_auc_score(labels[200:], model.predict_proba(features[200:]), multi_class="ovr")
    assert result.mean("auc", fraction=1) == pytest.approx(expected, abs=1e-3)


def test_encoders_share_their_draws():
    features, labels = blobs()
    dataset = from_arrays({"a": features, "twin": features[:, ::-1] * 4, "noise": blobs(seed=1)[0]}, labels)
    result = probes.linear_probe(dataset, Linear(fractions=(0.5,)))
    twin, noise = (result.difference("accuracy", "a", other).value for other in ("twin", "noise"))
    assert (twin.mean, twin.sd, twin.ci95) == (0, 0, None)
    assert noise.ci95[0] > 0.1 and noise.ci95_repeats[0] > 0.2
    assert result.difference("accuracy", "noise", "a").value.ci95 == (-noise.ci95[1], -noise.ci95[0])


def test_an_unconverged_fit_is_marked():
    result = probes.linear_probe(from_arrays(*blobs()), Linear(fractions=(0.3, 0.5), max_iterations=1), compute=PLAIN)
    assert {row.as_dict()["converged"] for row in result.rows} == {False}
    assert "NOT CONVERGED" in result.warnings[0] and not result.details["marginal_benefit"]


@pytest.mark.parametrize("array", [np.array, torch.tensor])
@pytest.mark.parametrize("classes", [2, 5])
def test_svm_is_scikit_learns(classes, array):
    features, labels = blobs(classes=classes)
    features[:, 0], features[:, 1] = 3, 100 * features[:, 1] + 50
    model = make_pipeline(StandardScaler(), SVC(C=2)).fit(features[:200], labels[:200])
    predicted, scores = rbf.fit_predict(array(features[:200]), labels[:200], array(features[200:]), classes, 2)
    np.testing.assert_array_equal(predicted, model.predict(features[200:]))
    np.testing.assert_allclose(
        scores[:, 1] if classes == 2 else scores, model.decision_function(features[200:]), atol=5e-3
    )


def test_a_class_with_one_member_is_named_and_never_scored_as_found():
    features, labels = blobs(61, gap=3)
    dataset = from_arrays(features, [*map(str, labels[:60]), "lone"])
    linear, svm = probes.linear_probe(dataset, Linear(fractions=(0.5,))), probes.svm_probe(dataset, Svm(folds=3))
    retrieval = probes.retrieval_probe(dataset)
    assert linear.find("recall", label="lone") == []
    assert svm.mean("recall", label="lone") == retrieval.mean("acc@5", label="lone") == 0
    assert all("class lone" in result.warnings[0] for result in (linear, svm, retrieval))


def test_folds_that_lack_a_class_are_scored_together():
    """With one patient of one class in each fold, every fold's own precision is 1, whatever the features."""
    patients = np.arange(200) // 20
    result = probes.svm_probe(from_arrays(blobs(200, gap=0)[0], patients % 2, patients=patients))
    counts = result.confusions["features"]
    assert result.mean("precision", label="1") == counts[1, 1] / counts[:, 1].sum() < 0.6
    assert result.find("accuracy")[0].value.over == "patients" and "scored together" in result.warnings[0]


def test_a_class_that_the_supplied_split_never_tests_is_named():
    features, labels = blobs(60)
    dataset = from_arrays(features, labels, split=np.where((labels == 0) & (np.arange(60) < 30), "test", "train"))
    assert "no test tile of 1, 2" in probes.svm_probe(dataset).design.warnings[0]


def test_nothing_is_read_from_a_fit_that_has_not_converged():
    result = probes.linear_probe(from_arrays(*blobs()), Linear(fractions=(0.1, 0.5), max_iterations=1))
    assert result.confusions == result.details["marginal_benefit"] == {}
    with pytest.raises(SlidewiseError, match="not converged"):
        result.mean("accuracy", fraction=0.5)


def test_a_flat_curve_has_no_fraction_of_greatest_benefit():
    assert (
        probes.linear_probe(from_arrays(*blobs(gap=50)), Linear(fractions=(0.3, 0.5))).details["marginal_benefit"] == {}
    )


@pytest.mark.parametrize("search", ["auto", "torch"])
def test_retrieval_leaves_out_the_querys_patient(search):
    features, labels = blobs()
    patients = np.arange(300) % 7
    result = probes.retrieval_probe(from_arrays(features, labels, patients=patients), compute=Compute(search=search))
    cosines = normalize(features.astype(float)) @ normalize(features.astype(float)).T
    same = labels[np.argsort(-np.where(patients[:, None] == patients, -2, cosines))[:, :5]] == labels[:, None]
    assert result.mean("acc@3") == same[:, :3].any(1).mean()
    assert result.mean("mmv@5") == (same.sum(1) >= 3).mean()
    assert result.mean("acc@1", label="2") == same[labels == 2, 0].mean()
    assert result.mean("macro_acc@1") == pytest.approx(np.mean([same[labels == c, 0].mean() for c in range(3)]))


def test_retrieval_with_duplicate_rows_and_k_beyond_the_database():
    features, parts = [[1, 0], [1, 0], [0, 1], [1, 0]], ["train", "train", "train", "test"]
    result = probes.retrieval_probe(from_arrays(features, list("abbb"), split=parts), Retrieval(ks=(1, 9)))
    assert result.neighbours["features"].rows.tolist() == [[0, 1, 2, *[-1] * 6]]
    assert [result.mean(metric) for metric in ("acc@1", "acc@9", "mmv@9")] == [0, 1, 1]
    assert "a copy" in result.warnings[0] and "under 9" in result.warnings[1]


@pytest.mark.parametrize("probe", [probes.linear_probe, probes.svm_probe, probes.retrieval_probe, probes.tsne_probe])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "infinite")])
def test_non_finite_features_are_refused_by_name(probe, value, word):
    features, labels = blobs(40)
    features[17, 3] = value
    with pytest.raises(SlidewiseError, match=f"of broken hold {word}.* row 17"):
        probe(from_arrays({"broken": features}, labels))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: from_arrays(np.ones((3, 2)), [0, 1]), "each of the 3 rows"),
        (lambda: from_arrays({"a": np.ones((3, 2)), "b": np.ones((4, 2))}), "same rows"),
        (lambda: from_arrays(np.ones(3)), r"\(rows, width\)"),
        (lambda: from_arrays([["a"]]), "not a matrix of numbers"),
        (lambda: probes.linear_probe(from_arrays(np.ones((3, 2)), [0, np.nan, 1])), "no label.*row 1"),
        (lambda: probes.linear_probe(from_arrays(np.ones((3, 2)), ["a", "a", "a"])), "1 class "),
        (lambda: probes.linear_probe(from_arrays(*blobs()), Linear(fractions=(1.0,))), "nothing to test on"),
        (lambda: probes.linear_probe(from_arrays(np.ones((2, 2)), [0, 1])), "Too few tiles"),
        (lambda: probes.linear_probe(from_arrays(np.broadcast_to(1.0, (9, 10**12)), np.arange(9) % 2)), "--max-tiles"),
        (lambda: probes.svm_probe(from_arrays(*blobs()), compute=Compute(device="cpu", backend="cuml")), "gpu|GPU"),
        (lambda: Linear(fractions=(10, 50)), "10% is 0.1"),
        (lambda: Retrieval(ks=()), "ks must be"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises(SlidewiseError, match=message):
        attempt()


def test_tsne_affinities_and_gradient_are_scikit_learns():
    features = normalize(blobs(200)[0])
    joint = layout.affinities(torch.tensor(features), 10)
    expected = _t_sne._joint_probabilities_nn(kneighbors_graph(features, 30, mode="distance").power(2), 10, 0)
    np.testing.assert_allclose(joint.toarray(), expected.toarray(), atol=2e-7)
    points = 3 * torch.randn(2, 200, generator=torch.Generator().manual_seed(0))
    _, gradient = _t_sne._kl_divergence(points.T.double().numpy().ravel(), squareform(joint.toarray()), 1, 200, 2)
    found = layout.Attraction(joint, points.device)(points) - layout.exact_repulsion(points)
    np.testing.assert_allclose(4 * found.T.flatten(), gradient, atol=1e-7)


@pytest.mark.parametrize("spread", [1e-4, 1, 15])
def test_grid_repulsion_is_near_the_exact_one(spread):
    points = spread * torch.randn(2, 1500, generator=torch.Generator().manual_seed(0))
    exact = layout.exact_repulsion(points)
    assert (layout.grid_repulsion(points) - exact).norm() < 0.04 * exact.norm()


def test_tsne_keeps_neighbours_and_maps_the_same_tiles_for_every_encoder():
    features, labels = blobs(400, gap=2)
    dataset = from_arrays({"good": features, "collapsed": np.ones((400, 3))}, labels)
    good, collapsed = probes.tsne_probe(dataset, Tsne(points=150, perplexity=15, iterations=400)).layouts.values()
    assert trustworthiness(normalize(features[good.rows]), good.points) > 0.94
    assert np.array_equal(good.rows, collapsed.rows) and np.isfinite(collapsed.points).all()


def test_a_back_end_must_pass_its_trial(monkeypatch):
    """scikit-learn's estimators take the part of cuML's, set up rightly and then wrongly."""
    trial = trials.mismatch.__wrapped__
    for factor, passes in ((1, True), (2, False)):
        monkeypatch.setattr(rapids, "svc", lambda c, gamma, f=factor: SVC(C=c, gamma=f * gamma))
        monkeypatch.setattr(rapids, "logistic_regression", lambda s, f=factor: LogisticRegression(C=f * s.c))
        assert [trial(probe, trials.CPU, True) is None for probe in ("linear", "svm")] == [passes] * 2


def test_doctor_lines():
    needs("faiss")
    verdicts = {check.name: check.verdict for check in trials.run_checks()}
    assert verdicts["FAISS on the CPU"] == "ok" and "FAILED" not in verdicts.values()


def test_cuml_builds_the_estimators():
    pytest.importorskip("cuml")
    assert rapids.logistic_regression(Linear(c=3)).get_params()["C"] == 3
    assert rapids.svc(1, 0.25).get_params()["gamma"] == 0.25
    assert rapids.tsne(Tsne(), 2500, 0).get_params()["n_neighbors"] == 151


@pytest.mark.gpu
@pytest.mark.parametrize("probe", list(trials.TRIALS))
@pytest.mark.parametrize("cuml", [False, True])
def test_gpu_paths_match_the_cpu(probe, cuml):
    if cuml:
        pytest.importorskip("cuml")
    assert trials.mismatch(probe, torch.device("cuda"), cuml) is None


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        (Linear, {"draws": 2.5}, "draws must be a whole number, not 2.5"),
        (Linear, {"fractions": "0.1"}, "fractions must be a number"),
        (Svm, {"folds": "ten"}, "folds must be a whole number"),
        (Retrieval, {"ks": (1, 2.5)}, "ks must be a whole number"),
        (Tsne, {"points": None}, "points must be a whole number"),
    ],
)
def test_a_setting_of_the_wrong_type_is_named(kind, values, message):
    with pytest.raises(SlidewiseError, match=message):
        kind(**values)
