"""A study from its file to its report."""

import csv
import html
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import QUICK_ENCODER, run_command
from PIL import Image
from printing import assert_prints_whole

from slidewise.engine import Observer, SlidewiseError, Store
from slidewise.engine.slides.svs import write_svs
from slidewise.probes import run_study
from slidewise.probes.mil import Mil
from slidewise.probes.mil.labelled import gather, make_folds
from slidewise.probes.study.conclusions import conclusions
from slidewise.probes.study.config import read_study
from slidewise.probes.study.holdout import hold_out
from slidewise.probes.study.report import place
from slidewise.probes.study.run import _with_defaults_as_begun

pytestmark = pytest.mark.slow

STUDIES = Path(__file__).parents[3] / "studies"
STUDY = f"""
title = "<b>Mine</b>"
baselines = ["{QUICK_ENCODER}"]
[data]
inputs = "manifest.csv"
labels = "manifest.csv"
tile = 64
[train]
encoder = "{QUICK_ENCODER}"
size = 32
epochs = 2
snapshot-every = 1
batch = 16
[runs]
simclr = {{ lr = 3 }}
"queue=on" = {{ method = "moco-v2" }}
[probes]
linear = {{ fractions = [0.2, 1], draws = 2 }}
tsne = {{ points = 30, perplexity = 5, iterations = 300 }}
retrieval = {{ ks = 1 }}
slides = {{ probe = "retrieval", level = "slide", ks = 1 }}
[tasks]
mil = {{ model = "mean", folds = 2, epochs = 2 }}
patches = {{ task = "classify", data = "patches", steps = 1, batch = 2, validations = 1, examples = 0 }}
[tasks.survival]
task = "mil"
model = ["mean", "abmil"]
labels = "clinical.csv"
time-column = "months"
event-column = "died"
folds = 2
epochs = 1
external = {{ inputs = "other.csv", labels = "clinical.csv" }}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, kidney):
    """Ten patients, the first with three slides. Class b is darker."""
    folder, rows = tmp_path_factory.mktemp("study"), ["path,patient_id,label"]
    for number, patient in enumerate([0, 0, *range(10)]):
        pixels = kidney[620:812, 560 + 12 * number :][:, :192]
        write_svs(folder / f"s{number}.svs", (pixels * (1 - 0.2 * (patient % 2))).astype(np.uint8), 0.5)
        rows.append(f"s{number}.svs,p{patient},{'ab'[patient % 2]}")
        (own := folder / "patches" / ("train", "val", "test")[number % 3] / "ab"[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels[:64, :64]).save(own / f"{number}.png")
    (folder / "manifest.csv").write_text("\n".join(rows))
    for number in range(4):
        write_svs(folder / f"other{number}.svs", kidney[660 + 20 * number :, 600:][:128, :128], 0.5)
    (folder / "other.csv").write_text("path,patient_id\n" + "".join(f"other{n}.svs,p{9 + n}\n" for n in range(4)))
    (folder / "clinical.csv").write_text("patient_id,months,died\n" + "".join(f"p{n},{n + 5},1\n" for n in range(13)))
    (folder / "study.toml").write_text(STUDY)
    return folder


@pytest.fixture(scope="module")
def findings(folder):
    return run_study(folder / "study.toml", folder / "out")


@pytest.fixture
def patches(tmp_path):
    """Twenty of each class in train, and three in test."""
    for number in range(46):
        (own := tmp_path / "crc" / ("train" if number < 40 else "test") / "ab"[number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.new("RGB", (8, 8), (number, 0, 0)).save(own / f"{number}.png")
    return tmp_path


def held_out(folder, data, out="out"):
    (file := folder / "other.toml").write_text(f"[data]\n{data}\n[runs.simclr]")
    return hold_out(read_study(file), folder / out, Observer())


def numbers(holdout, *parts):
    """Of the patches in these parts, or else of those that are trained on."""
    names = [name for (_, name), part in holdout.splits.items() if part in parts]
    return {int(Path(name).stem) for name in names or [n for seen in holdout.corpus.sources for n in seen.patches]}


def test_no_run_sees_a_patient_of_val_or_test(findings, folder):
    with (folder / "out/split.csv").open() as file:
        parts = {row["id"]: row["split"] for row in csv.DictReader(file)}
    assert len(parts) == 12 and parts["s0"] == parts["s1"] == parts["s2"] and len(set(parts.values())) == 3
    for run in findings.runs.values():
        seen = {slide["id"] for slide in json.loads((run.root / "seen.json").read_text())}
        assert seen == {name for name, part in parts.items() if part == "train"}
    assert not any("OVERLAP" in text for text in findings.results["linear"].design.warnings)


def test_mil_says_that_it_tests_slides_that_a_snapshot_saw(findings, folder):
    cohort = gather(Store(folder / "out/store"), [folder / "manifest.csv"], [findings.of_run("simclr")[-1].folder])
    trained = sum(part == "train" for part in findings.holdout.splits.values())
    assert any(f"OVERLAP: {trained} of the 12 slides" in text for text in make_folds(cohort, Mil(folds=2))[0].warnings)


def slides_tested_by(folder, task):
    with (folder / "out/tasks" / task / "splits.csv").open() as file:
        return {row["slide_id"] for row in csv.DictReader(file) if row["split"] == "test"}


@pytest.mark.parametrize("task", ["mil", "survival"])
def test_a_mil_task_is_tested_on_no_patient_that_trained_a_run_or_chose_its_snapshot(findings, folder, task):
    assert slides_tested_by(folder, task) == {
        name for (name, _), part in findings.holdout.splits.items() if part == "test"
    }
    assert not any("OVERLAP" in text for text in findings.tasks[task].warnings)
    assert "no encoder was trained or chosen on those" in " ".join(findings.tasks[task].statements)


def test_with_a_separate_archive_a_mil_task_tests_all_that_the_runs_did_not_use(findings, folder, kidney):
    parts = {name: part for (name, _), part in findings.holdout.splits.items()}
    copied, related = [name for name, part in parts.items() if part == "train" and int(name[1:]) > 2][:2]
    write_svs(folder / "relative.svs", kidney[700:892, 610:802], 0.5)
    rows = f"path,slide_id,patient_id\n{copied}.svs,renamed,\nrelative.svs,relative,p{int(related[1:]) - 2}"
    (folder / "archive.csv").write_text(rows)
    data = 'inputs = "manifest.csv"\nlabels = "manifest.csv"\ntile = 64\npretrain = "archive.csv"'
    used = held_out(folder, data).used
    cohort = gather(Store(folder / "out/store"), [folder / "manifest.csv"], [findings.chosen[0].folder], untested=used)
    folds = make_folds(cohort, Mil())[1]
    tested = [cohort.dataset.slides[row] for fold in folds for row in fold.test]
    assert sorted(tested) == sorted({name for name, part in parts.items() if part != "val"} - {copied, related})
    assert len(folds) > 1 and all(sum(map(len, fold)) == 12 for fold in folds)


def test_a_mil_task_with_nobody_to_test_is_refused_before_any_training(findings, folder, tmp_path):
    trained = [name for (name, _), part in findings.holdout.splits.items() if part == "train"]
    rows = [f"{name},{'ab'[max(0, int(name[1:]) - 2) % 2]}" for name in trained]
    (folder / "few.csv").write_text("\n".join(["slide_id,label", *rows]))
    (folder / "few.toml").write_text(STUDY.replace("mil = { model", 'mil = { labels = "few.csv", model'))
    with pytest.raises(SlidewiseError, match=r"tasks.mil\]: No labelled slide is left to test on"):
        run_study(folder / "few.toml", tmp_path)
    assert not (tmp_path / "runs/simclr").exists()


def test_snapshots_are_chosen_on_val_and_ranked_on_test(findings):
    results = json.loads(findings.report.with_name("results.json").read_text())
    whole = [row for row in results["validation"] if row["metric"] == "accuracy"]
    assert len(whole) == 7 and len(results["ranking"]) == 3
    for ranked in results["ranking"]:
        best = max((row for row in whole if row["run"] == ranked["run"]), key=lambda row: row["mean"])
        assert (ranked["encoder"], ranked["val"]) == (best["encoder"], best["mean"])
    assert (tests := [ranked["test"] for ranked in results["ranking"]]) == sorted(tests, reverse=True)
    scored = {(row["probe"], row["encoder"]) for row in results["rows"]}
    counts = [sum(probe == name for probe, _ in scored) for name in ("linear", "retrieval", "slides", "mil", "patches")]
    assert counts == [7, 3, 3, 3, 3]
    assert {row["probe"] for row in results["differences"]} >= {"linear", "retrieval", "slides"}
    page = findings.report.read_text()
    assert "&lt;b&gt;Mine" in page and all(text in page for text in ("tsne-simclr", "accuracy-by-epoch", "By class"))
    assert "runs embed at 32 px" in page and "are not used" not in page


def test_a_task_compares_models_of_survival_and_scores_them_on_another_cohort(findings):
    for name, patients in (("survival", 2), ("survival external", 3)):
        task = findings.tasks[name]
        rows = {(row.encoder, row.model): row.value.n for row in task.rows if row.metric == "c_index"}
        assert rows == {(each.name, model): patients for each in findings.chosen for model in ("mean", "abmil")}
        assert {(row.model, row.minus_model) for row in task.differences} >= {("mean", "abmil"), ("mean", "mean")}
    assert any("trained on: p9" in text for text in findings.tasks["survival external"].warnings)
    assert "Tasksurvivalexternal" in assert_prints_whole(findings.report)


def test_identical_encoders_tie_and_the_page_says_whether_training_helped(findings):
    untrained = [candidate for candidate in findings.candidates if not candidate.epoch]
    unhelped = replace(findings, candidates=untrained)
    assert [place(unhelped, candidate) for candidate in untrained[:2]] in (["=1", "=1"], ["=2", "=2"])
    training = conclusions(unhelped)[1]
    assert "Training simclr did not help" in training and "so tie: simclr, epoch 0; queue=on, epoch 0" in training
    results = json.loads(findings.report.with_name("results.json").read_text())
    opening = html.unescape(findings.report.read_text().partition("<h2>")[0])
    assert all(text in opening for text in (*results["asked"].values(), results["date"], "Training simclr", "Task mil"))
    assert results["asked"]["scale"] == "tiles of 64 px at 0.5 µm per pixel"


def test_named_sites_are_held_out_whole_and_a_probe_that_cannot_run_stops_the_study_at_once(patches):
    rows = [f"{n}.png,p{n},{'ab'[n % 2]},h{n // 2 % 5}" for n in range(46)]
    (patches / "labels.csv").write_text("\n".join(["path,patient_id,label,lab", *rows]))
    data = 'inputs = "crc"\nlabels = "labels.csv"\nsplit_column = "none"\nsite_column = "lab"'
    holdout = held_out(patches, data)
    tested, others = ({n // 2 % 5 for n in numbers(holdout, *parts)} for parts in (["test"], ["train", "val"]))
    assert len(tested) == 1 and not tested & others and "no site is in both" in holdout.statement
    with pytest.raises(SlidewiseError, match=r"probes.robustness\], on val and test: .* needs two sites"):
        held_out(patches, f"{data}\n[probes.robustness]")


def test_the_same_command_resumes_without_training_again(findings, folder):
    kept = [*(folder / "out").glob("runs/*/snapshots/*"), *(folder / "out").glob("store/*/*.h5")]
    kept += (folder / "out/tasks/mil/models").iterdir()
    before, rows = [path.stat().st_mtime_ns for path in kept], (folder / "out/results.csv").read_text()
    done = run_command("study", folder / "study.toml", "--out", folder / "out")
    assert done.returncode == 0 and "Against its epoch 0" in done.stdout, done.stderr
    assert before == [path.stat().st_mtime_ns for path in kept] and rows == (folder / "out/results.csv").read_text()


def test_a_separate_archive_loses_the_held_out_slides_and_patients(findings, folder, kidney):
    held = next(name for (name, _), part in findings.holdout.splits.items() if part == "test")
    for number, name in enumerate(("sibling", "stranger")):
        write_svs(folder / f"{name}.svs", kidney[700:892, 600 + number :][:, :192], 0.5)
    patient = max(0, int(held[1:]) - 2)
    rows = f"path,slide_id,patient_id\n{held}.svs,renamed,\nsibling.svs,sibling,p{patient}\nstranger.svs,stranger,new"
    (folder / "more.csv").write_text(rows)
    (file := folder / "more.toml").write_text(STUDY.replace("tile = 64", 'tile = 64\npretrain = "more.csv"'))
    assert [seen.id for seen in hold_out(read_study(file), folder / "out", Observer()).corpus.sources] == ["stranger"]


@pytest.mark.parametrize("data", ['inputs = "crc"\npretrain = "crc/train"', 'inputs = ["crc/train", "crc/test"]'])
def test_no_patch_of_val_or_test_is_trained_on_under_another_name(patches, data):
    holdout = held_out(patches, data)
    assert numbers(holdout, "test") == {*range(40, 46)} and len(numbers(holdout, "val")) == 8
    assert numbers(holdout) == numbers(holdout, "train") and bool(holdout.warnings) == ("pretrain" in data)
    shutil.copy(patches / "crc/test/a/40.png", patches / "crc/train/a/99.png")
    assert 99 not in numbers(held_out(patches, data))


def test_a_table_of_labels_names_the_patients_of_pretrain_too(patches):
    (patches / "more").mkdir()
    rows = [f"{n}.png,p{n},{'ab'[n % 2]},{'train' if n < 40 else 'test'}" for n in range(46)]
    for number, patient in ((100, "p45"), (101, "new")):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(patches / f"more/{number}.png")
        rows.append(f"{number}.png,{patient},,")
    (patches / "labels.csv").write_text("\n".join(["path,patient_id,label,split", *rows]))
    holdout = held_out(patches, 'inputs = "crc"\npretrain = "more"\nlabels = "labels.csv"')
    assert numbers(holdout) == {101} and not holdout.warnings


@pytest.mark.parametrize("marks", [{"test": 6}, {"test": 6, "val": 12}, {"val": 6}, {"train": 30}])
def test_a_split_that_names_only_some_parts_is_kept(patches, marks):
    said = {n: part for part, end in reversed(marks.items()) for n in range(end)}
    (patches / "split.csv").write_text("\n".join(["path,split", *(f"{n}.png,{part}" for n, part in said.items())]))
    holdout = held_out(patches, 'inputs = "crc"\nlabels = "split.csv"')
    for part in marks.keys() - {"train"}:
        assert numbers(holdout, part) == {n for n in said if said[n] == part}
    assert len(set(holdout.splits.values())) == 3 and not numbers(holdout) & numbers(holdout, "val", "test")
    assert "train" not in marks or numbers(holdout, "train", "val", "test") == set(said)


def test_mended_labels_cost_no_run_and_other_data_is_refused_before_any_work(findings, folder, tmp_path):
    for name in ("runs", "tiles"):
        shutil.copytree(folder / "out" / name, tmp_path / name)
    rows = (folder / "manifest.csv").read_text().splitlines()
    (folder / "mended.csv").write_text("\n".join([*rows[:-3], "s9.svs,p7,a", "s10.svs,p8,", rows[-1]]))
    holdout = held_out(folder, 'inputs = "manifest.csv"\nlabels = "mended.csv"\ntile = 64', tmp_path)
    assert (holdout.splits, holdout.corpus.digest) == (findings.holdout.splits, findings.holdout.corpus.digest)
    fewer = STUDY.replace("tile = 64", "tile = 64\nmax_tiles = 8").replace("[runs]", "[runs]\nbyol = {}")
    (folder / "fewer.toml").write_text(fewer)
    with pytest.raises(SlidewiseError, match="simclr was trained on other tiles"):
        run_study(folder / "fewer.toml", tmp_path)
    assert not (tmp_path / "runs/byol").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("epochs = 2\n", "epoch = 2\n", r"\[runs.simclr\], with \[train\], has no key 'epoch'. Did you mean epochs"),
        ("batch = 16", 'batch = "16"', "batch must be a whole number"),
        ("batch = 16", "batch = true", "batch must be a whole number"),
        ("simclr =", "sim =", "needs method"),
        ("simclr =", '"../x" =', "a name is"),
        ("lr = 3", "positives = 2", "a setting of srcl"),
        ("lr = 3", "lr = nan", "lr must be between"),
        ("tsne =", "umap =", "no probe 'umap'"),
        ("[0.2, 1]", "[20, 100]", "10% is 0.1"),
        ('inputs = "manifest.csv"', 'inputs = "data\\new"', "control character"),
        ('data = "patches"', 'data = "gone"', "gone"),
        ('inputs = "other.csv"', 'inputs = "lost.csv"', "lost.csv"),
        ('inputs = "other.csv", ', "", r"external\]: give both inputs and labels"),
        ("[data]", "[data", "not valid TOML.*line 4"),
        ("epochs = 2\n", "epochs = 500\n", "1 to 200 are needed"),
        ("[train]", "deep = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_before_any_work(folder, tmp_path, old, new, message):
    (file := folder / "wrong.toml").write_text(STUDY.replace(old, new))
    with pytest.raises(SlidewiseError, match=message):
        run_study(file, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_batch_larger_than_the_data_is_refused_before_any_run(folder, tmp_path):
    (file := folder / "large.toml").write_text(STUDY.replace('method = "moco-v2"', 'method = "moco-v2", batch = 999'))
    with pytest.raises(SlidewiseError, match=r"runs.queue=on\]: batch is more"):
        run_study(file, tmp_path)
    assert not (tmp_path / "runs").exists()


def test_a_file_from_windows_reads_the_same(folder):
    (folder / "windows.toml").write_text(STUDY, encoding="utf-8-sig", newline="\r\n")
    assert read_study(folder / "windows.toml") == read_study(folder / "study.toml")


def test_a_title_may_be_pasted(folder):
    (folder / "pasted.toml").write_text(STUDY.replace("Mine", "5\xa0µm"), encoding="utf-8")
    assert read_study(folder / "pasted.toml").title == "<b>5\xa0µm</b>"


def test_the_shipped_studies_are_what_they_say():
    kidney, ablations, sample = (read_study(STUDIES / f"{name}.toml") for name in ("kidney", "ctranspath", "sample"))
    assert [training.snapshots for _, training in kidney.runs.values()] == [[0, 100, 200, 300, 400, 500]] * 4
    assert {training.positives for _, training in ablations.runs.values()} == {0, 1, 2, 4, 6, 8}
    assert len({training.method for _, training in ablations.runs.values()}) == 7 and sample.data.sample


@pytest.mark.parametrize(("stored", "taken"), [({}, "published"), ({"defaults": "adapting"}, "auto")])
def test_the_other_runs_take_the_defaults_that_a_study_began_with(stored, taken, tmp_path):
    (tmp_path / "study.toml").write_text(
        '[data]\nsample = true\n[train]\nencoder = "resnet18"\n[runs]\nsimclr = {}\nswav = {}\n'
    )
    begun = tmp_path / "runs/simclr"
    begun.mkdir(parents=True)
    (begun / "run.json").write_text(json.dumps({"format_version": 1, "settings": {"recipe": None} | stored}))
    (begun / "checkpoint.pt").touch()
    study = _with_defaults_as_begun(read_study(tmp_path / "study.toml"), tmp_path)
    assert study.runs["swav"][1].defaults == taken
