"""Sites, robustness, slide retrieval and sampling in the probes, on synthetic features and against brute force."""

import csv
import json
import re

import numpy as np
import pytest
from sklearn.metrics import accuracy_score
from sklearn.preprocessing import normalize

from slidewise import probes
from slidewise.engine import SlidewiseError
from slidewise.probes import Linear, Protocol, Retrieval, Robustness, Svm, from_arrays, linear, svm
from slidewise.probes.cohort import splits
from slidewise.probes.report.conclusions import conclusion
from slidewise.probes.robustness import balanced_rows
from slidewise.probes.solvers.settings import MOSAIC_TILES

PATIENTS = np.arange(480) // 12
CLASSES = PATIENTS % 2
SITES = PATIENTS // 2 % 4


def features(class_gap, site_gap, classes=CLASSES, sites=SITES):
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(2, 10, 16))
    return rng.normal(size=(len(classes), 16)) + class_gap * centres[0, classes] + site_gap * centres[1, sites]


def test_the_robustness_index_matches_a_count():
    encoders = {"biology": features(1, 0.1), "laboratory": features(0.1, 1)}
    dataset = from_arrays(encoders, CLASSES, patients=PATIENTS, sites=SITES)
    result = probes.robustness_probe(dataset, Robustness(neighbours=7))
    for encoder, matrix in encoders.items():
        unit = normalize(matrix)
        by_class = by_site = 0
        for row in range(480):
            others = [other for other in np.argsort(-unit @ unit[row]) if PATIENTS[other] != PATIENTS[row]]
            for other in others[:7]:
                by_class += CLASSES[other] == CLASSES[row] and SITES[other] != SITES[row]
                by_site += CLASSES[other] != CLASSES[row] and SITES[other] == SITES[row]
        assert result.details["counts"][encoder] == {"SO": by_class, "OS": by_site}
        assert result.mean("robustness_index", encoder) == pytest.approx(by_class / (by_class + by_site))
    assert result.difference("robustness_index", "biology", "laboratory").value.ci95[0] > 0.8
    assert result.mean("site_probe_accuracy", "biology") < 0.45 < 0.9 < result.mean("site_probe_accuracy", "laboratory")


def test_random_features_score_the_stated_chance_when_patients_have_several_classes():
    patients = np.arange(240) // 40
    noise = np.random.default_rng(0).normal(size=(240, 8))
    result = probes.robustness_probe(from_arrays(noise, np.arange(240) % 2, patients=patients, sites=patients // 3))
    # A tile can find its class in the other site's three patients, and the other class in two of its own site.
    assert result.details["chance"] == pytest.approx(3 / 5)
    assert result.mean("robustness_index") == pytest.approx(3 / 5, abs=0.03)
    assert "Neither" in conclusion(result)
    with pytest.raises(SlidewiseError, match="several patients"):
        probes.robustness_probe(from_arrays(noise, np.arange(240) % 2, patients=patients, sites=patients))


def test_the_page_gives_the_sizes_of_uneven_folds_and_their_auprc_by_chance():
    sites = (PATIENTS >= 4).astype(int)
    result = probes.svm_probe(from_arrays(features(1, 0), CLASSES, patients=PATIENTS, sites=sites))
    assert "from 48 to 432 predictions" in result.pooling and "an AUPRC of 0.52" in result.pooling


def test_the_sample_is_balanced_and_what_it_leaves_out_is_named():
    sizes = {
        ("a", "x"): 90,
        ("a", "y"): 30,
        ("b", "x"): 20,
        ("b", "y"): 50,
        ("c", "x"): 40,
        ("a", "z"): 40,
        ("b", "z"): 3,
    }
    classes, sites = np.repeat(list(sizes), list(sizes.values()), 0).T
    dataset = from_arrays(np.random.default_rng(0).normal(size=(len(sites), 4)), classes, sites=sites)
    rows = balanced_rows(dataset, 1000, 0)
    cells, counts = np.unique(np.char.add(classes[rows], sites[rows]), return_counts=True)
    assert cells.tolist() == ["ax", "ay", "bx", "by"] and set(counts) == {20}
    warnings = " ".join(probes.robustness_probe(dataset).warnings)
    assert "the classes c:" in warnings and "the sites z:" in warnings


@pytest.mark.parametrize(("sites", "message"), [(None, "--site-column"), (CLASSES, "site goes with the class")])
def test_robustness_is_refused_without_sites_to_compare_before_any_probe_runs(sites, message, tmp_path):
    heard = []
    dataset = from_arrays(features(1, 1), CLASSES, patients=PATIENTS, sites=sites)
    with pytest.raises(SlidewiseError, match=message):
        probes.evaluate(dataset, tmp_path, ["linear", "robustness"], observer=heard.append)
    assert not heard


def test_every_probe_keeps_named_sites_apart():
    dataset = from_arrays(features(0.3, 1), CLASSES, patients=PATIENTS, sites=SITES)
    plan = splits.design(dataset, Protocol())
    drawn = [split for own in linear.draw_splits(CLASSES, plan, Linear(), 0).values() for split in own]
    for train, test in (*drawn, *splits.folds(CLASSES, plan, 10, 0)):
        assert len(test) and not set(SITES[train]) & set(SITES[test])
    result = probes.retrieval_probe(dataset)
    assert (SITES[result.neighbours["features"].rows] != SITES[:, None]).all() and result.design.kind == "site"
    nearest = CLASSES[result.neighbours["features"].rows[:, 0]]
    by_site = {row.site: row.value.mean for row in result.by_site if row.metric == "acc@1"}
    assert by_site == {str(n): accuracy_score(CLASSES[n == SITES], nearest[n == SITES]) for n in range(4)}
    assert splits.design(dataset, Protocol("patient")).kind == "patient"


def test_a_report_opens_with_the_site_that_decides_the_label(tmp_path):
    dataset = from_arrays(features(0, 2, sites=CLASSES), CLASSES, patients=PATIENTS, sites=CLASSES)
    page = probes.evaluate(dataset, tmp_path, [Linear(fractions=0.5, draws=2)]).report.read_text()
    assert page.partition("</h1>")[2].startswith('<p class="warning"><strong>The site alone predicts the label')
    results = json.loads((tmp_path / "results.json").read_text())
    whole = {row["metric"]: row for row in results["rows"] if "class" not in row}
    assert whole["auc"]["mean"] == whole["site_only_auc"]["mean"] == 1 and whole["auc"]["ci95"][0] < 0.9
    assert {"site-predicts-label", "sites-not-apart"} <= set(results["warning_codes"])
    assert results["asked"]["data"] == "480 tiles, 40 patients, 2 sites" and "AUC 1.000 (95%" in results["found"][0]
    assert {row["site"] for row in results["by_site"]} == {"0", "1"} and "linear-calibration" in page
    with pytest.raises(SlidewiseError, match="only one site has the class"):
        probes.svm_probe(dataset, protocol=Protocol("site"))


@pytest.mark.parametrize("distance", ["mean", "yottixel"])
@pytest.mark.parametrize("supplied", [False, True])
def test_slide_retrieval_matches_brute_force(distance, supplied):
    """Each slide has as many tiles as a mosaic, which is then the whole slide."""
    slides = np.random.default_rng(0).permutation(40 * MOSAIC_TILES) % 40
    matrix = features(0.15, 0, slides // 2 % 3, slides % 1)
    split = np.where(slides < 12, "test", "train") if supplied else None
    dataset = from_arrays(matrix, slides // 2 % 3, slides=slides, patients=slides // 2, split=split)
    result = probes.retrieval_probe(dataset, Retrieval(level="slide", distance=distance))
    tiles = np.array([matrix[slides == slide] for slide in range(40)])
    if distance == "mean":
        cosines = normalize(tiles.mean(1)) @ normalize(tiles.mean(1)).T
    else:
        cosines = np.array([[np.median((normalize(a) @ normalize(b).T).max(1)) for b in tiles] for a in tiles])
    patients = np.arange(40) // 2
    barred = (patients[:, None] == patients) | (supplied & (np.arange(40) < 12))
    nearest = np.argsort(-np.where(barred, -2, cosines))[: 12 if supplied else 40, :5]
    np.testing.assert_array_equal(result.neighbours["features"].rows, nearest)
    same = patients[nearest] % 3 == patients[: len(nearest), None] % 3
    assert (result.mean("acc@3"), result.mean("mmv@5")) == (same[:, :3].any(1).mean(), (same.sum(1) > 2).mean())


def test_slide_retrieval_lists_what_it_found_and_needs_one_class_a_slide(tmp_path):
    dataset = from_arrays(features(1, 0), CLASSES, slides=PATIENTS)
    page = probes.evaluate(dataset, tmp_path, Retrieval(level="slide", ks=2)).report.read_text()
    with (tmp_path / "nearest_slides.csv").open() as file:
        lines = list(csv.DictReader(file))
    assert len(lines) == 80 and all(
        line["class"] == line["query_class"] and line["slide"] != line["query"] for line in lines
    )
    assert "Slide retrieval" in page and "40 slides" in page
    for wrong, message in ((PATIENTS // 2, "one class for each slide"), (None, "each tile's slide")):
        with pytest.raises(SlidewiseError, match=message):
            probes.retrieval_probe(from_arrays(features(1, 0), CLASSES, slides=wrong), Retrieval(level="slide"))


@pytest.mark.parametrize("split", [None, np.where(PATIENTS < 10, "test", "train")])
def test_the_svm_and_the_linear_probe_sample_what_they_cannot_hold(split, monkeypatch):
    dataset = from_arrays(features(1, 0), CLASSES, patients=PATIENTS, split=split)
    settings = Linear(fractions=0.5, draws=1)
    fixed, each = linear.memory_needed(dataset, settings)
    monkeypatch.setattr(linear, "memory_bytes", lambda device: (fixed + 200.5 * each) / linear.MEMORY_SHARE)
    monkeypatch.setattr(linear, "MIN_SAMPLE", 100)
    monkeypatch.setitem(svm.MAX_TRAIN_ROWS, "libsvm", 100 if split is not None else 200)
    for result in (probes.linear_probe(dataset, settings), probes.svm_probe(dataset, Svm(folds=2))):
        assert [warning.code for warning in result.warnings] == ["sampled"]
        assert re.search("sample of (198|200) of the 480 tiles", result.warnings[0]) and result.mean("accuracy") > 0.9
