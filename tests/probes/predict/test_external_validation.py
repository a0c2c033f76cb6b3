"""`predict --labels`: a saved model, scored on another cohort."""

import json
import shutil

import numpy as np
import pytest
from bag_stores import cohort, invoke, marked_bag, measured_cohort, put_bag, read_csv
from printing import assert_prints_whole
from scipy.stats import spearmanr
from sklearn.metrics import average_precision_score, balanced_accuracy_score, roc_auc_score
from sksurv.metrics import concordance_index_censored

from slidewise import probes
from slidewise.cli import predict as command
from slidewise.engine import SlidewiseError
from slidewise.engine.core.progress import code_of
from slidewise.probes.mil import Mil, classify_slides
from slidewise.probes.predict import predict

NO_FIGURES = ("slidewise.probes.report.sections.Figures.add", lambda *_: "")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model of classes, and a new cohort of two slides a patient in which a few labels are wrong."""
    root, rng = tmp_path_factory.mktemp("external"), np.random.default_rng(5)
    store, labels = cohort(root, 12)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(*NO_FIGURES)
        classify_slides(store, labels, root / "run", Mil(model="mean", folds=2, epochs=5, lr=1e-3))
        probes.evaluate(probes.from_store(store, labels), root / "linear", probes.Linear(fractions=0.5, draws=1))
    lines = ["patient_id,slide_id,label"]
    for number in range(24):
        put_bag(root / "new", f"n{number}", marked_bag((number // 2 + (number < 4)) % 2, rng))
        lines.append(f"q{number // 2},n{number},C{number // 2 % 2}")
    put_bag(root / "new", "rescan", marked_bag(1, rng))
    put_bag(root / "new", "s04a", marked_bag(0, rng))  # the very file, under a patient's new id
    put_bag(root / "new", "sibling", marked_bag(0, rng))
    (root / "new.csv").write_text("\n".join([*lines, "P-03,rescan,C1", "other,s04a,C0", "other,sibling,C0"]))
    return root


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(*NO_FIGURES)


def left_out(found):
    return found.result.details["left_out"]["seen_in_training"]


def test_classes_are_scored_by_patient_without_those_of_training(trained, tmp_path):
    done = invoke(command.predict, trained / "run", trained / "new", "--labels", trained / "new.csv", "--out", tmp_path)
    assert done.exit_code == 0 and "AUPRC" in done.stdout
    assert done.output.count("2 patients that the model was trained on: P-03, other") == 1
    slides = {row["slide_id"]: row for row in read_csv(tmp_path / "predictions.csv")}
    assert [name for name, row in slides.items() if row["seen_in_training"] == "True"] == ["rescan", "s04a", "sibling"]
    means = np.array([float(slides[f"n{n}"]["p_c1"]) for n in range(24)]).reshape(12, 2).mean(1)
    truth, results = np.arange(12) % 2, json.loads((tmp_path / "results.json").read_text())
    rows = {row["metric"]: row for row in results["rows"] if "class" not in row}
    assert rows["auc"]["mean"] == pytest.approx(roc_auc_score(truth, means)) and rows["auc"]["mean"] < 1
    assert rows["auprc"]["mean"] == pytest.approx(average_precision_score(truth, means))
    assert rows["balanced_accuracy"]["mean"] == pytest.approx(balanced_accuracy_score(truth, means > 0.5))
    assert (rows["auc"]["n"], rows["auc"]["over"]) == (12, "patients") and len(
        read_csv(tmp_path / "patients.csv")
    ) == 12
    page = (tmp_path / "report.html").read_text()
    start = page.partition("<h2>")[0]
    assert all(text in start for text in ("Does the saved model run", "reaches AUC", "0.5 µm", results["date"], "new"))
    assert all(f'alt="predict-{name}' in page for name in ("roc", "confusion", "calibration"))


def test_the_models_file_names_no_patient_and_says_so_when_it_is_alone(trained, tmp_path, quick):
    alone = shutil.copy(trained / "run/models/enc.safetensors", tmp_path)
    assert b"p3" not in (trained / "run/models/enc.safetensors").read_bytes().partition(b"}}")[0]
    found = predict(alone, trained / "new", tmp_path / "a", labels=trained / "new.csv")
    assert left_out(found) == ["other"] and "training-patients-unknown" in map(code_of, found.warnings)
    released = shutil.copytree(trained / "run", tmp_path / "run")
    (released / "models/enc.patients.json").unlink()
    assert left_out(predict(released, trained / "new", tmp_path / "b", labels=trained / "new.csv")) == ["P-03", "other"]


def test_equal_ids_of_another_hospital_can_be_declared_new_but_equal_files_cannot(trained, tmp_path, quick):
    found = predict(trained / "run", trained / "new", tmp_path, labels=trained / "new.csv", new_patients=True)
    assert left_out(found) == ["other"]
    again = predict(trained / "run", trained / "new", tmp_path, labels=trained / "new.csv", label_column="none")
    assert again.result is None and not list(tmp_path.glob("re*")) and read_csv(again.table)[0]["patient_id"] == "q0"


def test_a_linear_probe_is_scored_by_its_share_of_tiles(trained, tmp_path, quick):
    found = predict(trained / "linear", trained / "new", tmp_path, labels=trained / "new.csv")
    rows = read_csv(tmp_path / "patients.csv")
    expected = roc_auc_score([row["label"] for row in rows], [float(row["share_c1"]) for row in rows])
    assert found.result.mean("auc") == pytest.approx(expected) and left_out(found) == ["P-03", "other"]


def test_a_cohort_of_one_class_has_a_sensitivity_and_no_auc(trained, tmp_path, quick):
    found = predict(trained / "run", trained / "new", tmp_path, labels=trained / "new.csv", drop="c0")
    assert found.result.find("sensitivity") and not found.result.find("auc")
    assert "absent-class" in map(code_of, found.warnings)


def test_labels_that_cannot_be_scored(trained, tmp_path):
    with pytest.raises(SlidewiseError, match=r"No table has a column grade.*--label-column none"):
        predict(trained / "run", trained / "new", tmp_path / "a", labels=trained / "new.csv", label_column="grade")
    assert not (tmp_path / "a").exists()
    with pytest.raises(SlidewiseError, match=r"does not know the class 'tumour'.*--map"):
        predict(trained / "run", trained / "new", tmp_path / "a", labels=trained / "new.csv", map="C1=tumour")
    with pytest.raises(SlidewiseError, match=r"No slide can be scored.*12 patients that the model was trained on"):
        predict(trained / "run", trained / "store", tmp_path / "b", labels=trained / "labels.csv")
    assert len(read_csv(tmp_path / "b/predictions.csv")) == 12 and not (tmp_path / "b/results.json").exists()


@pytest.mark.parametrize("target", ["value", pytest.param("survival", marks=pytest.mark.slow)])
def test_values_and_survival_on_a_new_cohort_whose_table_gives_the_patients_bags(tmp_path, monkeypatch, target):
    settings = Mil(model="mean", target=target, bag="patient", folds=2, held_out=0.3, epochs=4, lr=1e-3)
    with monkeypatch.context() as patch:
        patch.setattr(*NO_FIGURES)
        classify_slides(*measured_cohort(tmp_path / "old", 40), tmp_path / "run", settings, label_column="dose")
    store, labels = measured_cohort(tmp_path / "new", 16, slides=2, seed=1, prefix="q")
    found = predict(tmp_path / "run", store, tmp_path / "out", labels=labels)
    slides, rows = read_csv(found.table), read_csv(tmp_path / "out/patients.csv")
    answer = "risk" if target == "survival" else "predicted"
    assert slides[0][answer] == slides[1][answer] == rows[0][answer]

    def column(name):
        return np.array([float(row[name]) for row in rows])

    if target == "value":
        assert found.result.mean("spearman") == pytest.approx(spearmanr(column("value"), column(answer)).statistic)
        assert found.result.mean("mae") < 30 and "predict-scatter" in found.report.read_text()
    else:
        expected = concordance_index_censored(column("event") > 0, column("time"), column(answer))[0]
        assert found.result.mean("c_index") == pytest.approx(expected) and expected > 0.8
        assert [row["risk_group"] == "high" for row in rows] == list(column(answer) > found.result.details["cutoff"])
        assert "predict-survival" in found.report.read_text() and "logrank" in assert_prints_whole(found.report)


def test_codes_that_training_renamed_are_not_read_in_another_way_unasked(trained, tmp_path, quick):
    swap = {"c0": "c1", "c1": "c0"}
    settings = Mil(model="mean", folds=2, epochs=3, lr=1e-3)
    classify_slides(trained / "store", trained / "labels.csv", tmp_path / "run", settings, map=swap)
    given = tmp_path / "run", trained / "new", tmp_path / "out"
    with pytest.raises(SlidewiseError, match="trained with --map c0=c1 --map c1=c0"):
        predict(*given, labels=trained / "new.csv")
    assert predict(*given, labels=trained / "new.csv", map=swap).result.mean("auc") > 0.5
