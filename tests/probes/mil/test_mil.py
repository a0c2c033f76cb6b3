import json
import os
import re
import shutil
import signal
import threading
from dataclasses import replace
from functools import partial

import h5py
import numpy as np
import pytest
import torch
from bag_stores import MARKED, WIDTH, cohort, invoke, marked_bag, put_bag, read_csv
from conftest import DEVICES
from sklearn.metrics import accuracy_score, roc_auc_score
from stores import snapshot

from slidewise import probes
from slidewise.cli.mil import mil
from slidewise.engine import SlidewiseError, Store
from slidewise.engine.core.progress import code_of
from slidewise.engine.store.records import Record, write_record
from slidewise.probes.cohort.dataset import from_arrays
from slidewise.probes.cohort.settings import TableOptions
from slidewise.probes.cohort.split_files import find_split_files
from slidewise.probes.mil import Mil, classify_slides
from slidewise.probes.mil.bags import BagLoader
from slidewise.probes.mil.evaluation import cross_validate
from slidewise.probes.mil.labelled import LabelledBags, gather, make_folds
from slidewise.probes.mil.models import MODELS
from slidewise.probes.mil.training import FoldTrainer, moments
from slidewise.probes.predict.tiles import TileModel

CPU = torch.device("cpu")
QUICK = Mil(folds=2, epochs=3, lr=1e-3)


def gathered(root, *split_files, kind="slide", encoders=("enc",)):
    return gather(Store(root / "store"), [root / "labels.csv"], encoders, kind, TableOptions(), split_files)


def add_rows(root, *rows):
    with (root / "labels.csv").open("a") as file:
        file.writelines(f"{row}\n" for row in rows)


def split_file(path, train, val, test):
    columns = [[f"s{n:02d}a" for n in part] + [""] * 30 for part in (train, val, test)]
    path.write_text(
        ",train,val,test\n" + "".join(f"{n},{','.join(row)}\n" for n, row in enumerate(zip(*columns, strict=False)))
    )
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Three classes, two slides a patient and two encoders, of which one sees only noise."""
    root = tmp_path_factory.mktemp("mil")
    store, labels = cohort(root, 18, classes=3, slides=2)
    for number, slide in enumerate(Store(store)):
        put_bag(store, slide.id, marked_bag(0, np.random.default_rng(number), 5), "noise", dtype="float16")
    labels.write_text(labels.read_text().replace("c2", "=<b>c2</b>"))
    return root, classify_slides(store, labels, root / "run", replace(QUICK, epochs=5))


@pytest.mark.slow
def test_the_scores_are_scikit_learns_on_the_written_predictions(run):
    root, done = run
    rows, classes = read_csv(root / "run/predictions.csv"), done.result.dataset.labels.names
    stored = json.loads((root / "run/results.json").read_text())["rows"]
    for encoder in ("enc", "noise"):
        scores = []
        for fold in "01":
            own = [row for row in rows if (row["encoder"], row["fold"]) == (encoder, fold)]
            truth, found = (
                [row["label"].lstrip("'") for row in own],
                [[float(row[f"p_{c}"]) for c in classes] for row in own],
            )
            predicted = [row["predicted"].lstrip("'") for row in own]
            scores.append([accuracy_score(truth, predicted), roc_auc_score(truth, found, multi_class="ovr")])
        for metric, expected in zip(("accuracy", "auc"), np.mean(scores, 0), strict=True):
            [row] = [r for r in stored if (r["encoder"], r["metric"], r.get("class")) == (encoder, metric, None)]
            assert row["mean"] == pytest.approx(expected)
    assert done.result.mean("auc", "enc") > 0.95 > 0.75 > done.result.mean("auc", "noise")
    assert done.result.differences[0].minus == "noise"


def test_every_encoder_tests_each_slide_once_in_the_fold_that_splits_csv_gives(run):
    root, _ = run
    tested = sorted(
        (row["slide_id"], row["fold"]) for row in read_csv(root / "run/splits.csv") if row["split"] == "test"
    )
    assert len(tested) == len(dict(tested)) == 36
    for encoder in ("enc", "noise"):
        rows = [row for row in read_csv(root / "run/predictions.csv") if row["encoder"] == encoder]
        assert sorted((row["slide_id"], row["fold"]) for row in rows) == tested


def test_the_page_has_curves_and_heatmaps_and_keeps_names_as_text(run):
    root, done = run
    page = done.report.read_text()
    assert "<b>c2</b>" not in page and "=&lt;b&gt;c2&lt;/b&gt;" in page
    assert page.count('alt="Attention on') == 12 and 'alt="mil-roc-noise"' in page
    assert "2-fold cross-validation over 36 slides of 18 patients" in page
    assert {row["label"] for row in read_csv(root / "run/predictions.csv")} == {"c0", "c1", "'=<b>c2</b>"}


def test_the_most_attended_tiles_that_the_page_names_are_those_that_carry_the_class(run):
    page = run[1].report.read_text().partition("<h2>Attention")[2].partition("<h3>noise")[0]
    firsts = re.findall(r"is (?:c1|=&lt;\S+)\. .*?the mean</b><br>\w+ at (\d+), (\d+)", page)
    assert firsts and all(int(x) < 16 * MARKED and y == "0" for x, y in firsts)


@pytest.mark.slow
@pytest.mark.parametrize("written_by", ["today", "0.2.0"])
def test_neither_a_study_nor_a_run_of_fewer_encoders_deletes_a_trained_model(run, tmp_path, written_by):
    root, _ = run
    out = shutil.copytree(root / "run", tmp_path / "run")
    if written_by == "0.2.0":
        (out / ".slidewise-run.json").unlink()
    before = snapshot(out, "*")
    (tmp_path / "study.toml").write_text('baselines = ["resnet18@random"]\n[data]\nsample = true')
    with pytest.raises(SlidewiseError, match="holds the results of `mil`"):
        probes.run_study(tmp_path / "study.toml", out)
    again = partial(classify_slides, root / "store", root / "labels.csv", out, replace(QUICK, epochs=1), encoders="enc")
    with pytest.raises(SlidewiseError, match=r"would delete: models/noise\.safetensors.*--overwrite"):
        again()
    assert snapshot(out, "*") == before
    heard = []
    again(examples=0, overwrite=True, observer=heard.append)
    assert sorted(path.name for path in (out / "models").iterdir()) == ["enc.patients.json", "enc.safetensors"]
    assert "models/noise.safetensors" in next(text for text in heard if code_of(text) == "model-replaced")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["clam-sb", "transmil"])
def test_a_run_that_is_stopped_within_an_epoch_resumes_to_the_same_result(tmp_path, monkeypatch, model):
    store, labels = cohort(tmp_path, 12)
    settings = replace(QUICK, model=model, epochs=2)
    monkeypatch.setattr("slidewise.probes.mil.training.POLL_S", 0.001)
    monkeypatch.setattr("slidewise.probes.report.sections.Figures.add", lambda *_: "")  # drawing takes the longest
    whole = classify_slides(store, labels, tmp_path / "whole", settings, examples=0)

    run_epoch, step, steps = FoldTrainer.run_epoch, FoldTrainer._step, []

    def remembering(trainer, stop):
        trainer.stop = stop
        run_epoch(trainer, stop)

    def interrupting(trainer, bag, label):
        steps.append(trainer)
        if trainer is steps[0] and steps.count(trainer) == len(trainer.train) + 2:
            os.kill(os.getpid(), signal.SIGINT)
            assert trainer.stop.wait(60)
        return step(trainer, bag, label)

    with monkeypatch.context() as patch:
        patch.setattr(FoldTrainer, "run_epoch", remembering)
        patch.setattr(FoldTrainer, "_step", interrupting)
        with pytest.raises(KeyboardInterrupt):
            classify_slides(store, labels, tmp_path / "cut", settings, examples=0)
    assert any(torch.load(path).get("remaining") for path in (tmp_path / "cut/checkpoints").iterdir())
    shutil.copytree(tmp_path / "cut", tmp_path / "other")

    heard = []
    copy = shutil.copytree(store, tmp_path / "copy")
    resumed = classify_slides(copy, labels, tmp_path / "cut", settings, examples=0, observer=heard.append)
    assert "Resuming 2 of the 2 networks from their checkpoints." in heard
    assert resumed.result.details == whole.result.details
    for name in ("models/enc.safetensors", "predictions.csv"):
        assert (tmp_path / "cut" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert not (tmp_path / "cut/checkpoints").exists()

    heard.clear()
    put_bag(store, "s00a", np.ones((12, WIDTH)))
    classify_slides(store, labels, tmp_path / "other", settings, examples=0, observer=heard.append)
    assert "other-checkpoints" in map(code_of, heard) and not any("Resuming" in text for text in heard)


def test_no_other_report_replaces_a_trained_model(run):
    root, _ = run
    with pytest.raises(SlidewiseError, match="holds the results of `mil`"):
        probes.evaluate(from_arrays(np.eye(4), [0, 1, 0, 1]), root / "run")
    with pytest.raises(SlidewiseError, match=r"Name an encoder.*enc, noise"):
        TileModel.load(root / "run")


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", MODELS)
def test_every_model_learns(tmp_path, model, device):
    cohort(tmp_path, 30)
    split = split_file(tmp_path / "split.csv", range(16), range(16, 20), range(20, 30))
    settings = Mil(model=model, epochs=2 if model == "transmil" else 5, lr=2e-3)
    assert cross_validate(gathered(tmp_path, split), settings, torch.device(device)).result.mean("auc") >= 0.9


@pytest.mark.parametrize("seed", range(25))
def test_patients_never_straddle_the_sets_of_a_fold(seed):
    rng = np.random.default_rng(seed)
    patients = rng.integers(rng.integers(25, 60), size=120)
    labels = np.where(rng.random(120) < 0.2, rng.integers(3, size=120), patients % 3)  # some patients have several
    data = from_arrays(np.ones((120, 1)), labels, patients=patients, slides=np.arange(120))
    _, folds = make_folds(LabelledBags(None, data, {}, "slide", {}), Mil(seed=seed))
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(120))
    for fold in folds:
        assert sorted(np.concatenate(fold)) == list(range(120))
        assert sum(len(set(patients[rows])) for rows in fold) == len(set(patients))
        assert set(labels[fold.val]) == set(labels[fold.train]) == {0, 1, 2} and len(fold.val) < 30


def test_a_folds_test_bags_have_no_effect_on_its_training(tmp_path):
    cohort(tmp_path, 12)
    before = cross_validate(gathered(tmp_path), QUICK, CPU)
    for number in before.folds[0].test:
        put_bag(tmp_path / "store", f"s{number:02d}a", np.full((3, WIDTH), 50.0))
    after = cross_validate(gathered(tmp_path), QUICK, CPU)
    old, new = ([net.state_dict() for net in each.fits["enc"].ensemble.networks] for each in (before, after))
    torch.testing.assert_close(old[0], new[0], rtol=0, atol=0)
    assert not torch.equal(old[1]["embed.weight"], new[1]["embed.weight"])


def test_early_stopping_waits_for_the_least_epochs_and_keeps_the_best_weights(tmp_path):
    cohort(tmp_path, 8)
    labels = np.arange(8) % 2
    labels[6:] = 1 - labels[6:]  # so the validation loss rises as the training succeeds
    loader = BagLoader(gathered(tmp_path).bags["enc"], CPU)
    for least in (0, 9):
        trainer = FoldTrainer(
            loader, labels, np.arange(6), np.arange(6, 8), Mil(model="mean", min_epochs=least, patience=3)
        )
        while not trainer.finished:
            trainer.run_epoch(threading.Event())
        losses = np.array(trainer.history)[:, 1]
        assert trainer.best_epoch == losses.argmin() + 1 and len(losses) == max(least, trainer.best_epoch + 3)
        assert -trainer.predict(np.arange(6, 8))[[0, 1], labels[6:]].mean() == pytest.approx(losses.min())


def test_features_are_standardised_on_the_training_bags(tmp_path):
    rng = np.random.default_rng(0)
    bags = [(1000 + rng.standard_normal((n, 3)) * [1, 3, 0]).astype(np.float32) for n in (5, 1500, 9, 30)]
    for number, rows in enumerate(bags):
        put_bag(tmp_path / "store", str(number), rows)
    (tmp_path / "labels.csv").write_text("slide_id,label\n0,a\n1,b\n2,a\n3,b\n")
    mean, scale = moments(BagLoader(gathered(tmp_path).bags["enc"], CPU), [np.arange(3)])
    rows, weights = (
        np.concatenate(bags[:3], dtype=float),
        np.concatenate([np.full(len(b), 1 / len(b)) for b in bags[:3]]),
    )
    variance = np.cov(rows.T, aweights=weights, ddof=0).diagonal()
    np.testing.assert_allclose(mean[0], np.average(rows, 0, weights), atol=1e-4)
    np.testing.assert_allclose(scale[0], (variance + variance.mean() / 100) ** -0.5, rtol=1e-3)


def test_a_patients_slides_can_be_one_bag(tmp_path):
    store, labels = cohort(tmp_path, 6, slides=2)
    found = gathered(tmp_path, kind="patient")
    assert found.dataset.slides.names == tuple(f"p{n}" for n in range(6))
    expected = np.concatenate([Store(store)[name].features for name in ("s03a", "s03b")])
    np.testing.assert_array_equal(found.bags["enc"][3].read(), expected)
    labels.write_text(labels.read_text().replace("s03b,c1", "s03b,c0"))
    with pytest.raises(SlidewiseError, match=r"differ in their label.*p3"):
        gathered(tmp_path, kind="patient")


def test_stamps_two_tables_and_the_stores_own_patients_are_joined(tmp_path):
    rng = np.random.default_rng(0)
    for name, patient in {"007": None, "07": "B", "7": "B", "NA": None}.items():
        put_bag(tmp_path / "store", name, marked_bag(0, rng), patient=patient)
    (tmp_path / "slides.csv").write_text("FILENAME;PATIENT\n007.h5;A\n07.svs;X\nNA;C\n")
    (tmp_path / "clini.csv").write_text("PATIENT,isMSIH\nA,yes\nB,no\nC,yes\n")
    data = gather(
        Store(tmp_path / "store"),
        [tmp_path / "clini.csv", tmp_path / "slides.csv"],
        ["enc"],
        "slide",
        TableOptions(label_column="isMSIH"),
    ).dataset
    found = [(data.slides[n], data.patients[n], data.labels[n]) for n in range(4)]
    assert found == [("007", "A", "yes"), ("07", "B", "no"), ("7", "B", "no"), ("NA", "C", "yes")]


def test_whatever_is_left_out_is_named(tmp_path):
    store, _ = cohort(tmp_path, 6)
    put_bag(store, "unlabelled", np.ones((2, WIDTH)))
    write_record(Store(store).record_path("glass"), Record("glass", "glass.svs", "empty", reason="no tissue"))
    write_record(Store(store).record_path("torn"), Record("torn", "torn.svs", "failed", reason="it is damaged"))
    put_bag(store, "hollow", np.ones((1, WIDTH)))
    with h5py.File(Store(store).features_path("enc", "hollow"), "r+") as file:
        del file["features"]
        file["features"] = np.empty((0, WIDTH), np.float32)
    add_rows(tmp_path, "p7,glass,c0", "p8,torn,c1", "p9,nowhere,c1", "p10,hollow,c1")
    data = gathered(tmp_path).dataset
    assert len(data) == 6
    assert data.notes == (
        "1 of the 10 entries of labels.csv match nothing: 'nowhere'.",
        "Left out, for having no label: 1 slide(s), unlabelled.",
        "Left out, for having no tiles, so an empty bag: 2 slide(s), glass (no tissue), hollow.",
        "Left out, for having no features: 1 slide(s), torn (it is damaged).",
    )


def test_a_class_that_a_fold_lacks(tmp_path):
    store, _ = cohort(tmp_path, 20)
    for name in ("x", "y"):
        put_bag(store, name, np.ones((2, WIDTH)))
    add_rows(tmp_path, "px,x,rare")
    with pytest.raises(SlidewiseError, match="Only one patient has the class rare"):
        make_folds(gathered(tmp_path), Mil())
    add_rows(tmp_path, "py,y,rare")
    warnings = " ".join(make_folds(gathered(tmp_path), Mil())[0].warnings)
    assert re.search(r"Not every test set has every class: fold \d lacks rare", warnings)
    assert "Early stopping is blind to a class" in warnings
    with pytest.raises(SlidewiseError, match="cannot be learnt: fold 0 lacks rare"):
        make_folds(gathered(tmp_path, split_file(tmp_path / "split.csv", range(10), [], range(10, 20))), Mil())


def test_a_test_set_of_one_class_has_no_auc(tmp_path):
    store, labels = cohort(tmp_path, 10)
    split = split_file(tmp_path / "split.csv", range(6), [], [6, 8])
    done = classify_slides(store, labels, tmp_path / "run", Mil(model="mean", epochs=1), split_files=split)
    assert not done.result.find("auc") and done.result.find("accuracy")
    assert "fold 0 lacks c1" in (page := done.report.read_text()) and "in no part of split.csv: s07a, s09a" in page


def test_clams_split_files_are_followed_and_checked(tmp_path):
    cohort(tmp_path, 12)
    (folder := tmp_path / "splits").mkdir()
    split_file(folder / "splits_10.csv", range(6, 12), [], range(6))
    split_file(folder / "splits_2.csv", range(6), [6, 7], range(8, 12))
    (folder / "splits_2_descriptor.csv").write_text(",train,val,test\nc0,3,1,2\n")
    _, (first, second) = make_folds(gathered(tmp_path, *find_split_files([folder])), Mil())
    assert [rows.tolist() for rows in first] == [[0, 1, 2, 3, 4, 5], [6, 7], [8, 9, 10, 11]]
    assert len(second.val) == 2 and sorted([*second.train, *second.val]) == list(range(6, 12))
    with pytest.raises(SlidewiseError, match="no labelled slide of the store is in test"):
        make_folds(gathered(tmp_path, split_file(tmp_path / "two.csv", range(6), range(6, 12), [])), Mil())
    (tmp_path / "labels.csv").write_text((tmp_path / "labels.csv").read_text().replace("p7,", "p9,"))
    with pytest.raises(SlidewiseError, match=r"splits_2.csv leaks. On more than one side of it: p9\."):
        make_folds(gathered(tmp_path, folder / "splits_2.csv"), Mil())


@pytest.mark.slow
def test_clams_own_tables_are_read_as_they_are_and_its_example_split_leaks(tmp_path, real_data):
    table, split = real_data / "tables/clam_labels.csv", real_data / "tables/clam_splits_0.csv"
    for row in read_csv(table):
        put_bag(tmp_path / "store", row["slide_id"], np.ones((1, 2)))
    found = gather(Store(tmp_path / "store"), [table], ["enc"], split_files=[split])
    for part in ("train", "val", "test"):
        named = found.dataset.slides.take(found.supplied[str(split)].rows(part)).names
        assert set(named) == {row[part] for row in read_csv(split)} - {""}
    with pytest.raises(SlidewiseError, match=r"leaks.*patient_11, patient_192"):
        make_folds(found, Mil())


def test_features_that_are_broken_or_replaced_stop_the_run(tmp_path):
    store, _ = cohort(tmp_path, 12)
    earlier = gathered(tmp_path)
    with h5py.File(Store(store).features_path("enc", "s04a"), "r+") as file:
        file["features"][3, 1] = np.nan
    with pytest.raises(SlidewiseError, match=r"s04a\.h5 was replaced or changed while it was in use"):
        cross_validate(earlier, QUICK, CPU)
    with pytest.raises(SlidewiseError, match="The features of s04a hold NaN"):
        cross_validate(gathered(tmp_path), QUICK, CPU)


@pytest.mark.gpu
@pytest.mark.parametrize("share", [0, 0.6])
def test_a_gpu_gets_the_right_bags_whether_or_not_it_keeps_them(tmp_path, monkeypatch, share):
    monkeypatch.setattr("slidewise.probes.mil.bags.GPU_MEMORY_SHARE", share)
    cohort(tmp_path, 10)
    bags, order = gathered(tmp_path).bags["enc"], np.random.default_rng(0).integers(10, size=200).tolist()
    for number, bag in zip(order, list(BagLoader(bags, torch.device("cuda"))(order)), strict=True):
        assert bag.is_cuda and torch.equal(bag.cpu(), bags[number].read())


def test_the_command(tmp_path):
    store, labels = cohort(tmp_path, 8, slides=2)
    options = ["--model", "dsmil", "--bag", "patient", "--folds", 2, "--epochs", 1, "--no-standardise", "--seed", 3]
    done = invoke(mil, store, "--labels", labels, "--out", tmp_path / "run", *options)
    assert done.exit_code == 0 and "AUC" in done.stdout and "over 8 patients" in done.stderr
    settings = json.loads((tmp_path / "run/results.json").read_text())["probes"]["mil"]["settings"]
    assert Mil(**settings) == Mil(model="dsmil", bag="patient", folds=2, epochs=1, standardise=False, seed=3)
