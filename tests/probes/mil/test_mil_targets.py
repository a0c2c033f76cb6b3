"""Survival, values, several models and a user's own network: from the table to `predict`."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from bag_stores import cohort, invoke, measured_cohort, read_csv
from scipy.stats import pearsonr
from sksurv.compare import compare_survival
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv
from torch import nn

from slidewise.cli.mil import mil
from slidewise.engine import SlidewiseError, Store
from slidewise.engine.core.progress import code_of
from slidewise.probes.cohort.overlap import Used
from slidewise.probes.cohort.settings import TableOptions
from slidewise.probes.mil import Mil, classify_slides
from slidewise.probes.mil.cutoffs import called, threshold_for
from slidewise.probes.mil.evaluation import cross_validate
from slidewise.probes.mil.heatmaps import choose
from slidewise.probes.mil.labelled import gather, make_folds
from slidewise.probes.mil.models import MODELS
from slidewise.probes.mil.objectives import Survival
from slidewise.probes.predict import predict

CPU = torch.device("cpu")
QUICK = Mil(model="abmil", folds=2, epochs=2, lr=1e-3)
SURVIVAL = replace(QUICK, target="survival")


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    """Drawing takes the longest, and the tests of validation draw each kind."""
    monkeypatch.setattr("slidewise.probes.report.sections.Figures.add", lambda *_: "")


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    root = tmp_path_factory.mktemp("measured")
    measured_cohort(root, 30, slides=2)
    return root


def gathered(root, settings, *split_files, **options):
    store, labels = Store(root / "store"), [root / "labels.csv"]
    options = TableOptions(label_column="dose", **options)
    return gather(store, labels, ["enc"], settings.bag, options, split_files, settings.table_target)


def patient_means(rows, fold, *names):
    own = {}
    for row in rows:
        if fold in (None, row["fold"]):
            own.setdefault(row["patient_id"], []).append([float(row[name]) for name in names])
    return np.array([np.mean(each, 0) for each in own.values()]).T


@pytest.mark.parametrize(("target", "metric"), [("value", "pearson"), ("survival", "c_index")])
@pytest.mark.parametrize("model", MODELS)
def test_every_model_learns_every_target(measured, tmp_path, model, target, metric):
    parts = ["train"] * 12 + ["val"] * 2 + ["test"] * 16
    lines = [f"p{n:02d}a,{part == 'train'},{part == 'val'},{part == 'test'}" for n, part in enumerate(parts)]
    (split := tmp_path / "split.csv").write_text("\n".join([",train,val,test", *lines]))
    settings = Mil(
        model=model, target=target, epochs=1 if model == "transmil" else 3, lr=2e-2 if model == "dsmil" else 2e-3
    )
    assert cross_validate(gathered(measured, settings, split), settings, CPU).result.mean(metric) > 0.8


def test_survival_with_no_two_test_patients_to_compare_is_refused(measured, tmp_path):
    used = Used(frozenset(f"p{number:02d}a" for number in range(1, 30)))
    with pytest.raises(SlidewiseError, match="No two test patients can be compared"):
        classify_slides(measured / "store", measured / "labels.csv", tmp_path, SURVIVAL, untested=used)


def test_the_survival_loss_and_risk_are_those_of_discrete_hazards():
    objective, hazards = Survival(), np.array([0.1, 0.2, 0.3, 0.4])
    truths = np.array([[10, 1], [20, 1], [30, 1], [40, 1], [50, 1], [1000, 0], [25, 0], [0, 1], [5000, 1]], float)
    labels = objective.fit(truths, np.arange(7))  # the last two are not trained on, and cut no bin
    assert [last for last, _ in labels] == [0, 0, 1, 2, 3, 3, 1, 0, 3]
    logits = torch.tensor(hazards).logit()
    assert objective.loss(logits, (2, True)).item() == pytest.approx(-np.log(0.9 * 0.8 * 0.3))
    assert objective.loss(logits, (1, False)).item() == pytest.approx(-np.log(0.9 * 0.8))
    assert objective.answers(logits).item() == pytest.approx(-np.cumprod(1 - hazards).sum())


def test_survival_is_scored_by_patient_as_scikit_survival_scores_the_written_predictions(measured, tmp_path):
    options = ["--time-column", "time", "--model", "abmil", "--folds", 2, "--epochs", 2, "--examples", 2]
    done = invoke(mil, measured / "store", "--labels", measured / "labels.csv", "--out", tmp_path, *options)
    assert done.exit_code == 0 and "C-index" in done.stdout and "Of 30 patients" in done.stderr
    rows, results = read_csv(tmp_path / "predictions.csv"), json.loads((tmp_path / "results.json").read_text())
    folds = [patient_means(rows, fold, "event", "time", "risk") for fold in "01"]
    expected = np.mean([concordance_index_censored(event > 0, *rest)[0] for event, *rest in folds])
    assert (results["rows"][0]["metric"], results["rows"][0]["mean"]) == ("c_index", pytest.approx(expected))
    for row in rows:
        row["high"] = row["risk_group"] == "high"
    excess = variance = 0
    for event, time, high in (patient_means(rows, fold, "event", "time", "high") for fold in "01"):
        *_, table, covariance = compare_survival(Surv.from_arrays(event > 0, time), high, return_stats=True)
        excess, variance = excess + table["statistic"].iloc[1], variance + covariance[1, 1]
    groups = results["probes"]["mil"]["risk_groups"]["enc"]
    assert groups["log_rank_chi2"] == pytest.approx(excess**2 / variance)
    assert (
        "log-rank p" in results["found"][-1]
        and "highest and the lowest risks" in (tmp_path / "report.html").read_text()
    )


def test_values_are_predicted_and_scored_in_their_own_units(measured, tmp_path):
    settings = replace(QUICK, target="value", bag="patient", epochs=4)
    done = classify_slides(measured / "store", measured / "labels.csv", tmp_path, settings, label_column="dose")
    folds = [patient_means(read_csv(tmp_path / "predictions.csv"), fold, "value", "predicted") for fold in "01"]
    assert done.result.mean("pearson") == pytest.approx(np.mean([pearsonr(*fold).statistic for fold in folds]))
    assert done.result.mean("mae") == pytest.approx(np.mean([np.abs(np.subtract(*fold)).mean() for fold in folds]))
    assert 1 < done.result.mean("mae") < 30


@pytest.mark.parametrize("target", ["value", "survival"])
def test_the_outcomes_of_test_patients_reach_neither_the_network_nor_its_cutoff(measured, monkeypatch, target):
    settings = replace(QUICK, model="mean", target=target, epochs=1)
    bags = gathered(measured, settings)
    before = cross_validate(bags, settings, CPU)
    monkeypatch.setattr("slidewise.probes.mil.evaluation.make_folds", lambda *_: (before.result.design, before.folds))
    tested = before.folds[0].test
    bags.dataset.values[tested] = 1e6 / bags.dataset.values[tested]
    old, new = before.fits["enc"], cross_validate(bags, settings, CPU).fits["enc"]
    np.testing.assert_array_equal(old.tested[0], new.tested[0])
    assert old.cutoffs[0] == new.cutoffs[0] and not np.array_equal(old.tested[1], new.tested[1])


def test_named_sites_stay_whole_in_folds_of_survival(measured):
    bags = gathered(measured, SURVIVAL, site_column="site")
    tested = [bags.dataset.sites.take(fold.test).names for fold in make_folds(bags, SURVIVAL)[1]]
    assert sorted(tested) == [("A",), ("B",)]


def test_outcomes_that_cannot_be_learnt_are_refused_with_the_cause(measured, tmp_path):
    with pytest.raises(SlidewiseError, match=r"30 different numbers.*--target value"):
        make_folds(gathered(measured, QUICK), QUICK)
    for rows, settings, message in [
        (["A,p00a,1,5,1", "A,p00b,1,6,1", "B,p01a,1,5,1"], SURVIVAL, "differ in time or event: A"),
        (["A,p00a,1,5,1", "B,p01a,1,5,0"], SURVIVAL, "Fewer than two patients had the event"),
        (["A,p00a,1,5,1", "B,p01a,1.0,5,0"], replace(QUICK, target="value"), "Every value is 1"),
    ]:
        (table := tmp_path / "labels.csv").write_text("\n".join(["patient,slide,label,time,event", *rows]))
        with pytest.raises(SlidewiseError, match=message):
            classify_slides(measured / "store", table, tmp_path / "run", settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "clam"}, "model must be one of clam-sb"),
        ({"model": []}, "at least one"),
        ({"target": "value", "time_column": "days"}, "are for survival"),
        ({"target": "survival", "sensitivity": 0.9}, "are for classes"),
    ],
)
def test_settings_that_contradict_each_other(settings, message):
    with pytest.raises(SlidewiseError, match=message):
        Mil(**settings)


def test_several_models_share_their_folds_and_each_is_as_it_would_be_alone(tmp_path):
    store, labels = cohort(tmp_path, 12)
    models = ["--model", "mean", "--model", "c2c", "--folds", 2, "--epochs", 1, "--examples", 1]
    assert "enc, c2c" in invoke(mil, store, "--labels", labels, "--out", tmp_path / "both", *models).stdout
    classify_slides(store, labels, tmp_path / "alone", Mil(model="c2c", folds=2, epochs=1), examples=0)
    rows = [row for row in read_csv(tmp_path / "both/predictions.csv") if row.pop("model") == "c2c"]
    assert rows == read_csv(tmp_path / "alone/predictions.csv")
    first = json.loads((tmp_path / "both/results.json").read_text())["differences"][0]
    assert (first["model"], first["minus_model"]) == ("mean", "c2c")
    with pytest.raises(SlidewiseError, match="holds the models c2c, mean: name one with --model"):
        predict(tmp_path / "both", store, tmp_path / "a")
    chosen, alone = (
        predict(tmp_path / "both", store, tmp_path / "a", model="c2c"),
        predict(tmp_path / "alone", store, tmp_path / "b"),
    )
    assert chosen.table.read_bytes() == alone.table.read_bytes()


def test_a_threshold_for_sensitivity_comes_from_validation_and_is_saved(tmp_path):
    positive = np.array([0.9, 0.8, 0.4, 0.3, 0.1, 0.35])
    probabilities, classes = np.column_stack([positive, 1 - positive]), ("cancer", "normal")
    threshold = threshold_for(0.8, probabilities, np.array([0, 0, 0, 0, 0, 1]), classes)
    assert threshold == 0.3 and called(probabilities, classes, threshold).tolist() == [0, 0, 0, 0, 1, 0]

    store, labels = cohort(tmp_path, 16)
    done = classify_slides(store, labels, tmp_path / "run", replace(QUICK, sensitivity=0.95), examples=0)
    assert "uncertain-threshold" in map(code_of, done.result.design.warnings)
    for row in read_csv(tmp_path / "run/predictions.csv"):
        assert (row["predicted"] == "c1") == (
            float(row["p_c1"]) >= done.result.details["cutoffs"]["enc"][int(row["fold"])]
        )
    for row in read_csv(predict(tmp_path / "run", store, tmp_path / "out").table):
        assert (row["predicted"] == "c1") == (float(row["p_c1"]) >= done.result.models[0].details["cutoff"])


def test_with_twenty_classes_the_page_pictures_what_it_says(tmp_path):
    truth = np.arange(60) % 20
    assert choose(truth, np.where(np.arange(60) < 5, 19, truth), np.arange(60) / 60, 6) == ([59, 58, 57, 56], [4, 3])
    store, labels = cohort(tmp_path, 60)
    labels.write_text("slide_id,label\n" + "".join(f"s{n:02d}a,c{n % 20}\n" for n in range(60)))
    page = classify_slides(store, labels, tmp_path / "run", Mil(model="abmil", folds=3, epochs=1)).report.read_text()
    assert page.count('alt="Attention on') == 6 and page.count("<b>wrong</b>") >= 2
    assert "Thin" not in page and "of each class" not in page


class Gated(nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(width, 16), nn.ReLU(), nn.Dropout(0.25))
        self.attend, self.head = nn.Linear(16, 1), nn.Linear(16, outputs)

    def forward(self, bag):
        hidden = self.embed(bag)
        weights = self.attend(hidden).softmax(0)
        return self.head(weights.T @ hidden), weights


class Edited(Gated):
    def forward(self, bag):
        return super().forward(bag.relu())


def test_a_users_own_class_repeats_exactly_and_is_loaded_only_as_it_was(measured, tmp_path):
    store, labels = measured / "store", measured / "labels.csv"
    settings = replace(SURVIVAL, model=Gated, lr=1e-2)
    for name in "ab":
        assert classify_slides(store, labels, tmp_path / name, settings, examples=1).result.mean("c_index") > 0.8
    assert (tmp_path / "a/predictions.csv").read_bytes() == (tmp_path / "b/predictions.csv").read_bytes()
    assert predict(tmp_path / "a", store, tmp_path / "out", network=Gated).done == 60
    for network, message in [(Edited, "gives other answers"), (nn.Linear, "must return 4 logits"), (dict, "torch.nn")]:
        with pytest.raises(SlidewiseError, match=message):
            predict(tmp_path / "a", store, tmp_path / "other", network=network)


def test_the_module_that_a_saved_model_names_is_imported_only_when_the_user_names_it(tmp_path, monkeypatch):
    (tmp_path / "pooling_of_mine.py").write_text(
        "import torch\nclass Max(torch.nn.Linear):\n    def forward(self, bag): return super().forward(bag).amax(0)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    store, labels = cohort(tmp_path, 8)
    classify_slides(store, labels, tmp_path / "run", replace(QUICK, model="py:pooling_of_mine:Max"))
    del sys.modules["pooling_of_mine"]
    with pytest.raises(SlidewiseError, match="py:pooling_of_mine:Max, whose code is not in the file"):
        predict(tmp_path / "run", store, tmp_path / "out")
    assert "pooling_of_mine" not in sys.modules
    assert predict(tmp_path / "run", store, tmp_path / "out", network="py:pooling_of_mine:Max").done == 8
