"""Fine-tuning and prediction from end to end, with a tiny encoder on synthetic discs."""

import csv
import json
import signal
import threading
import tracemalloc
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import shapely
import torch
from archives import Faults
from conftest import QUICK_ENCODER, run_command
from PIL import Image
from printing import assert_prints_whole
from scipy import ndimage
from scipy.spatial.distance import cdist
from slide_files import overwrite, write_tiff
from tifffile import TiffFile
from typer.testing import CliRunner

from slidewise.cli.finetune import app
from slidewise.engine.core import allocator
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Observer
from slidewise.engine.core.settings import Runtime
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.encoders.snapshots import MARK_DIGITS, Seen, write_snapshot
from slidewise.engine.inputs.fingerprint import fingerprint, patch_fingerprint
from slidewise.engine.inputs.source import Source
from slidewise.engine.slides.formats import open_slide
from slidewise.probes.dense import windows
from slidewise.probes.dense.examples import Boxes
from slidewise.probes.dense.finetuning import finetune
from slidewise.probes.dense.matching import Pairing, best_threshold, pooled
from slidewise.probes.dense.model import TaskModel
from slidewise.probes.dense.pyramid import STRIDES
from slidewise.probes.dense.regions import regions
from slidewise.probes.dense.scaled import ScaledImage
from slidewise.probes.dense.segmenting import dice, whole_mask
from slidewise.probes.dense.settings import Classify, Detect, Segment
from slidewise.probes.predict import Reading, predict
from slidewise.probes.scoring.intervals import Resamples
from slidewise.probes.scoring.saved import load_model

pytestmark = pytest.mark.slow

RADIUS, PINK, PURPLE, GLASS = 7, (225, 150, 190), (70, 30, 120), 244
QUICK = {"slide_mpp": 1.0, "encoder_lr": 3e-3, "lr": 3e-3, "validations": 1, "examples": 1, "device": "cpu"}
SEGMENT = Segment(steps=40, batch=4, crop=64, **QUICK)
DETECT = Detect(steps=70, batch=2, crop=64, radius_um=4, **QUICK | {"lr": 1e-3})
SMALL = windows.Windows(step=128, overlap=96)


def discs(height, width, seed, zoom=1):
    """Pixels, the mask, and the centres as x, y. At a zoom of 1 they are at 1 µm/px."""
    rng = np.random.default_rng(seed)
    grid = np.stack(np.meshgrid(np.arange(16, width - 15, 32), np.arange(16, height - 15, 32)), -1).reshape(-1, 2)
    centres = zoom * (grid + rng.integers(-6, 7, grid.shape))[rng.random(len(grid)) < 0.7]
    seeds = np.ones((height * zoom, width * zoom), bool)
    seeds[centres[:, 1], centres[:, 0]] = False
    mask = ndimage.distance_transform_edt(seeds) <= RADIUS * zoom
    pixels = np.where(mask[..., None], PURPLE, PINK) + rng.integers(-12, 13, (*mask.shape, 3))
    return pixels.astype(np.uint8), mask, centres + 0.5


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def outlines(path):
    return [shapely.geometry.shape(each["geometry"]) for each in json.loads(path.read_text())["features"]]


def points(centres, scores=1.0):
    centres = np.array(centres, float).reshape(-1, 2)
    return Boxes(np.hstack([centres - 1, centres + 1]), np.zeros(len(centres), int), np.ones(len(centres)) * scores)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("discs")
    for seed, name in enumerate(["train_1", "train_2", "train_3", "val_1", "test_<b>1", "test_2"]):
        pixels, mask, _ = discs(96, 128, seed)
        save(root / f"images/{name}.png", pixels)
        save(root / f"masks/{name}.png", mask)
    return root


@pytest.fixture(scope="module")
def segmenter(data, tmp_path_factory):
    return finetune("segment", data, QUICK_ENCODER, tmp_path_factory.mktemp("segmenter"), SEGMENT)


@pytest.fixture(scope="module")
def detector(data, tmp_path_factory):
    return finetune("detect", data, QUICK_ENCODER, tmp_path_factory.mktemp("detector"), DETECT)


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    """Tissue at 0.5 µm/px that lies across a join of the windows, with glass to its left."""
    tissue, mask, centres = discs(160, 320, 9, zoom=2)
    pixels = np.pad(tissue, ((0, 0), (1700, 60), (0, 0)), constant_values=GLASS)
    write_tiff(path := tmp_path_factory.mktemp("slides") / "case.1.tif", pixels, 0.5, (1, 4))
    return path, mask, centres + np.array([1700, 0])


def test_centres_are_paired_as_well_as_can_be():
    rng = np.random.default_rng(0)
    for _ in range(30):
        found, truth = rng.uniform(0, 20, (4, 2)), rng.uniform(0, 20, (5, 2))
        near = cdist(found * (1, 2), truth * (1, 2)) <= 8
        most = max(near[range(4), order].sum() for order in permutations(range(5), 4))
        assert Pairing(points(found), points(truth), np.array([8, 4])).counts(0.5) == (most, 4 - most, 5 - most)
    assert Pairing(points([0, 0]), points([18, 24]), np.full(2, 30)).counts(0.5) == (1, 0, 0)
    assert Pairing(points([]), points([5, 5]), np.ones(2)).counts(0.5) == (0, 0, 1)
    assert Pairing(points([5, 5]), points([]), np.ones(2)).counts(0.5) == (0, 1, 0)
    assert Pairing(replace(points([5, 5]), classes=np.ones(1)), points([5, 5]), np.ones(2)).counts(0.5) == (0, 1, 1)


def test_scores_by_hand():
    found = points([(0, 0), (10, 0), (50, 50)], np.array([0.9, 0.6, 0.395]))
    assert best_threshold([Pairing(found, points([(0, 0), (10, 0)]), np.ones(2))]) == 0.5
    scores = pooled(np.array([[1, 0, 0], [2, 3, 1]]), Resamples(np.arange(2), "image"), np.arange(2))
    assert [scores[name].estimate().mean for name in ("f1", "precision", "recall")] == [0.6, 0.5, 0.75]
    assert dice(np.array([1, 1, 0], bool), np.array([0, 1, 0], bool)) == 2 / 3
    assert dice(np.zeros(3, bool), np.zeros(3, bool)) == 1


def test_a_segmenter_learns_and_reports(segmenter, data, tmp_path):
    run = segmenter.report.parent
    assert segmenter.mean() > 0.85
    assert [row["mean"] for row in json.loads((run / "results.json").read_text())["rows"]] == [segmenter.mean()]
    page = segmenter.report.read_text()
    assert "data:image/jpeg" in page
    assert "<b>" not in page
    assert "not for diagnosis" in page
    assert not (run / "checkpoint.pt").exists()

    found = predict(run, data / "images", tmp_path, Reading(slide_mpp=1.0))
    for name, score in segmenter.each.items():
        ours, truth = (
            np.asarray(Image.open(f / f"{name}.png")) > 0 for f in (tmp_path / "segmentations", data / "masks")
        )
        assert 2 * (ours & truth).sum() / (ours.sum() + truth.sum()) == pytest.approx(score, abs=1e-3)
    assert "learnt from 4 of these" in found.warnings[0]
    assert "scale is unknown" in predict(run, data / "images/val_1.png", tmp_path / "unscaled").failed["val_1"]


def test_a_detector_learns_and_its_threshold_comes_from_val(detector):
    about = json.loads(detector.report.with_name("results.json").read_text())["probes"]["detect"]
    assert detector.mean() > 0.85
    assert about["threshold"] == about["chosen"]["threshold"] == load_model(detector.model).details["threshold"]


def test_coco_files_give_the_split_and_several_classes(tmp_path):
    kinds = [{"id": number, "name": name} for number, name in enumerate(("round", "hard negative", "dark"))]
    for seed, part in enumerate(("train", "val", "test")):
        pixels, _, centres = discs(128, 128, seed)
        write_tiff(tmp_path / f"{seed}.tiff", pixels, 1.0)
        marks = [
            {"image_id": 1, "category_id": n % 3, "bbox": [x - 7, y - 7, 14, 14]} for n, (x, y) in enumerate(centres)
        ]
        images = [{"id": 1, "file_name": f"{seed}.tiff", "width": 128, "height": 128}]
        (tmp_path / f"{part}.json").write_text(
            json.dumps({"images": images, "categories": kinds, "annotations": marks})
        )
    result = finetune("detect", tmp_path, QUICK_ENCODER, tmp_path / "run", replace(DETECT, steps=2, slide_mpp=None))
    assert {row.label for row in result.rows} == {None, "round", "dark"}
    (row,) = table(tmp_path / "run/test.csv")
    assert (row["image"], int(row["found"]) + int(row["missed"])) == ("2", sum(m["category_id"] != 1 for m in marks))


def test_windows_leave_no_seam(segmenter, tmp_path):
    model, (pixels, _, _) = TaskModel.rebuild(load_model(segmenter.model)), discs(300, 420, 7)
    single, tiled = windows.segment_window(model, pixels), np.full(pixels.shape[:2], np.nan)
    with open_slide(save(tmp_path / "a.png", pixels)) as image:
        cells = list(windows.segment(model, canvas := ScaledImage(image, None, None), SMALL))
    for x, y, cell in cells:
        tiled[y : y + cell.shape[0], x : x + cell.shape[1]] = cell
    assert len(cells) == 6
    assert np.abs(tiled - single).max() < 0.05
    assert dice(whole_mask(cells, canvas), single > 0.5) > 0.998


def test_windows_find_each_object_once(detector, tmp_path):
    model, (pixels, _, centres) = TaskModel.rebuild(load_model(detector.model)), discs(256, 352, 7)
    single = windows.detect_window(model, pixels)
    with open_slide(save(tmp_path / "a.png", pixels)) as image:
        tiled = windows.detect(model, ScaledImage(image, None, None), model.threshold, SMALL)
    assert (np.abs(centres - 176).min(1) < RADIUS).sum() > 5  # on the joins
    assert Pairing(tiled, single[single.scores >= model.threshold], np.ones(2)).counts(0) == (len(tiled), 0, 0)
    assert len(tiled) > 0.9 * len(centres)


def test_no_limit_makes_detections_depend_on_how_full_the_window_is(detector):
    network, counts = TaskModel.rebuild(load_model(detector.model)).network, []
    network.rpn.register_forward_hook(lambda _, __, output: counts.append(len(output[0][0])))
    logits = [torch.full((1, 6, 192 // stride, 192 // stride), -9.0) for stride in STRIDES]
    logits[0][0, 0] = 1  # every cell holds something, and one in four stands out
    logits[0][0, 2, ::2, ::2] = 2
    found = [network.rpn.head._peaks(level) for level in logits]
    assert torch.equal(found[0].isfinite(), logits[0] == 2)
    shifts = [torch.zeros(1, 24, *level.shape[2:]) for level in logits]
    network.rpn.head.register_forward_hook(lambda *_: (found, shifts))
    with torch.no_grad():
        network(torch.zeros(1, 3, 192, 192))
    assert counts == [24 * 24]


def test_a_taller_slide_is_segmented_in_the_same_memory(monkeypatch):
    monkeypatch.setattr(windows, "segment_window", lambda _, pixels: np.pad(np.ones((64, 64), np.float32), 80))
    peaks = []
    for rows in (3, 30):
        canvas = SimpleNamespace(width=3 * 128 + 96, height=rows * 128 + 96, read=lambda *_: None)
        tracemalloc.start()
        assert sum(1 for _ in regions(windows.segment(None, canvas, SMALL))) == 3 * rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


@pytest.mark.parametrize("seed", range(4))
def test_regions_across_cells_are_whole(seed):
    chances = 0.5 + 5 * ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(90, 120)), 4)
    chances = chances.clip(0, 1)
    cells = [(x, y, chances[y : y + 30, x : x + 40]) for y in range(0, 90, 30) for x in range(0, 120, 40)]
    found = list(regions(cells))
    rows, columns = np.indices(chances.shape) + 0.5
    assert len(found) == ndimage.label(chances > 0.5)[1]
    assert all(polygon.is_valid for polygon in found)
    assert (shapely.contains_xy(shapely.union_all(found), columns, rows) == (chances > 0.5)).mean() > 0.985


def test_a_very_long_outline_comes_in_parts_that_cover_the_same_area(monkeypatch):
    cells = [(x, y, np.ones((30, 40))) for y in range(0, 90, 30) for x in range(0, 120, 40)]
    monkeypatch.setattr("slidewise.probes.dense.regions.MAX_POINTS", 100)
    (region,) = regions(cells)
    assert [part.area for part in region.geoms] == [30 * 120] * 3


@pytest.mark.parametrize("limit", [0, 60, 200])
@pytest.mark.parametrize("seed", range(6))
def test_a_region_that_comes_in_parts_counts_once(monkeypatch, seed, limit):
    chances = 0.52 + 5 * ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(120, 120)), 4)
    chances = chances.clip(0, 1)
    cells = [(x, y, chances[y : y + 15, x : x + 40]) for y in range(0, 120, 15) for x in range(0, 120, 40)]
    whole = list(regions(cells))
    monkeypatch.setattr("slidewise.probes.dense.regions.MAX_POINTS", limit)
    found = list(regions(cells))
    assert max(len(region.geoms) for region in found) > 1
    assert sorted(shapely.area(found)) == pytest.approx(sorted(shapely.area(whole)), rel=0.02, abs=2)


def test_a_slide_is_segmented_at_the_models_scale_and_bad_ones_fail_alone(segmenter, slide, tmp_path):
    path, mask, centres = slide
    (cut := tmp_path / "cut.tif").write_bytes(path.read_bytes()[:300])
    for name, mpp in (("unscaled", None), ("coarse", 4.0), ("glass", 0.5)):
        write_tiff(tmp_path / f"{name}.tif", np.full((512, 512, 3), GLASS, np.uint8), mpp)
    inputs, out = [cut, path, *(tmp_path / f"{name}.tif" for name in ("unscaled", "coarse", "glass"))], tmp_path / "out"
    found = predict(segmenter.model, inputs, out)
    assert (found.done, sorted(found.failed)) == (1, ["coarse", "cut", "unscaled"])
    assert "fitted at 1" in found.failed["coarse"]
    rows = {row["slide_id"]: row for row in table(found.table)}
    assert rows["glass"]["status"] == "empty"
    polygons, area = outlines(geojson := out / "geojson/case.1.geojson"), float(rows["case.1"]["area_mm2"])
    assert area == pytest.approx(shapely.area(polygons).sum() * 0.25e-6, rel=0.02)
    assert area == pytest.approx(mask.sum() * 0.25e-6, rel=0.5)  # the model is rough; a wrong scale would give 4x
    assert [sum(shapely.contains_xy(polygons, *centre)) for centre in centres] == [1] * len(centres)
    assert len(polygons) == len(centres)

    written = geojson.stat().st_mtime_ns
    assert predict(segmenter.model, path, out).done == 1
    assert geojson.stat().st_mtime_ns == written
    write_tiff(other := tmp_path / path.name, discs(128, 128, 1)[0], 1.0)
    assert "--overwrite" in predict(segmenter.model, other, out).failed["case.1"]
    assert predict(segmenter.model, other, out, Reading(overwrite=True)).done == 1
    with pytest.raises(SlidewiseError, match="fitted at 1 µm/px"):
        predict(segmenter.model, path, out, Reading(mpp=0.5))


def test_a_large_lumen_is_predicted_and_the_glass_around_the_tissue_is_not(segmenter, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "segment_window", lambda model, pixels: np.ones(pixels.shape[:2], np.float32))
    tissue = discs(640, 640, 0)[0]
    tissue[160:480, 160:480] = GLASS  # 0.1 mm², which the tissue rule leaves out
    pixels = np.pad(tissue, ((160, 160), (160, 160), (0, 0)), constant_values=GLASS)
    write_tiff(tmp_path / "gland.tif", pixels, 1.0, (1, 4))
    predict(segmenter.model, tmp_path / "gland.tif", tmp_path / "out")
    [region] = outlines(tmp_path / "out/geojson/gland.geojson")
    assert shapely.contains_xy(region, 480, 480) and not shapely.contains_xy(region, 60, 60)
    assert region.area == pytest.approx(640**2, rel=0.15)

    holed = np.pad(np.pad(np.zeros((32, 32), bool), 16, constant_values=True), 16)
    masks = save(tmp_path / "masks/gland.png", holed).parent
    predict(segmenter.model, tmp_path / "gland.tif", tmp_path / "masked", Reading(masks=masks))
    [region] = outlines(tmp_path / "masked/geojson/gland.geojson")
    assert not shapely.contains_xy(region, 480, 480)  # the hole of the user's own mask stays


def test_a_slide_that_crashes_its_decoder_fails_alone(segmenter, tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    for name in ("a", "b"):
        write_tiff(tmp_path / f"in/{name}.tif", discs(96, 96, ord(name))[0], 1.0)
    faults = Faults(tmp_path / "faults")
    faults.order("a.segfault")
    for name, value in faults.variables.items():
        monkeypatch.setenv(name, value)
    found = predict(segmenter.model, tmp_path / "in", tmp_path / "out")
    assert found.done == 1
    assert found.failed["a"].startswith("the process that read it")


def test_a_damaged_stored_tile_is_told(segmenter, tmp_path):
    write_tiff(path := tmp_path / "a.tif", discs(300, 300, 1)[0], 1.0)
    with TiffFile(path) as file:
        overwrite(path, file.pages[0].dataoffsets[0], bytes(64))
    found = predict(segmenter.model, path, tmp_path / "out")
    assert found.done == 1
    assert any("stored tiles could not be read" in text for text in found.warnings)


def test_a_blurred_slide_is_told(segmenter, tmp_path):
    sharp = np.pad(discs(512, 512, 1)[0], ((64,), (64,), (0,)), constant_values=GLASS)
    write_tiff(tmp_path / "sharp.tif", sharp, 1.0)
    write_tiff(tmp_path / "blurred.tif", ndimage.gaussian_filter(sharp, (5, 5, 0)), 1.0)
    found = predict(segmenter.model, [tmp_path / "sharp.tif", tmp_path / "blurred.tif"], tmp_path / "out")
    [warning] = [text for text in found.warnings if "out of focus" in text]
    assert warning.startswith("blurred: ")


def test_the_command_detects_on_a_slide(detector, slide, tmp_path):
    path, _, centres = slide
    finished = run_command("predict", detector.report.parent, path, "--out", tmp_path)
    assert finished.returncode == 0, finished.stderr
    found = [(float(row["x"]), float(row["y"])) for row in table(tmp_path / "detections/case.1.csv")]
    near = (cdist(found, centres) < 8).sum(0)
    assert near.max() == 1
    assert near.mean() > 0.9
    assert len(outlines(tmp_path / "geojson/case.1.geojson")) == len(found) < 1.15 * len(centres)
    assert Image.open(tmp_path / "overlays/case.1.jpg").width == 1600


def test_a_classifier_learns_and_maps_a_slide(tmp_path):
    rng, colours = np.random.default_rng(0), {"=pink": PINK, "purple": PURPLE}

    def patch(name, side=32):
        return (colours[name] + rng.integers(-25, 26, (side, side, 3))).astype(np.uint8)

    for part, count in (("train", 6), ("test", 2)):
        for name in colours:
            for number in range(count):
                save(tmp_path / f"data/{part}/{name}/{number}.png", patch(name))
    result = finetune(
        "classify", tmp_path / "data", QUICK_ENCODER, tmp_path / "run", Classify(steps=25, batch=4, **QUICK)
    )
    assert result.mean() == result.mean("recall", "purple") == 1
    assert all(row.value.ci95[0] < 0.5 for row in result.rows)
    assert "trainedwholeclassify" in assert_prints_whole(result.report)

    pixels = np.pad(np.hstack([patch(name, 192) for name in colours]), ((320,), (320,), (0,)), constant_values=GLASS)
    write_tiff(tmp_path / "a.tif", pixels, 0.5)
    predict(result.model, [tmp_path / "a.tif", tmp_path / "data/test"], out := tmp_path / "out")
    assert "each patch is 32 µm wide" in predict(result.model, tmp_path / "data/test/purple", out).warnings[0]
    for mpp, failed in ((1.0, []), (0.5, ["it spans 16 x 16 µm, and the model's patches 32"] * 2)):
        found = predict(result.model, tmp_path / "data/test/purple", tmp_path / str(mpp), Reading(slide_mpp=mpp))
        assert (list(found.failed.values()), found.warnings) == (failed, [])
    assert [row["predicted"] for row in table(out / "patches.csv")] == ["'=pink"] * 2 + ["purple"] * 2
    tiles = [(int(row["x"]), int(row["width"]), row["predicted"]) for row in table(out / "tiles/a.csv")]
    assert tiles == [(x, 64, "'=pink" if x < 512 else "purple") for x in range(320, 704, 64)] * 3


def test_named_sites_are_tested_whole_and_one_that_tells_the_class_is_warned_of(tmp_path):
    lines = ["path,patient_id,label,lab"]
    for number in range(32):
        site = number % 4
        label = "ab"[(site % 2) ^ (number < 4)]
        save(tmp_path / f"data/{number}.png", np.full((32, 32, 3), number, np.uint8))
        lines.append(f"{number}.png,p{number},{label},h{site}")
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    settings = Classify(steps=1, batch=2, labels=tmp_path / "labels.csv", site_column="lab", held_out=0.5, **QUICK)
    result = finetune("classify", tmp_path / "data", QUICK_ENCODER, tmp_path / "run", settings)
    sides = {(int(row["image"][:-4]) % 4, row["split"] == "test") for row in table(tmp_path / "run/split.csv")}
    assert len(sides) == 4 and {row.site for row in result.by_site} == {f"h{site}" for site, test in sides if test}
    assert result.mean("site_only_auc") == (14 * 14 + 28 / 2) / (16 * 16)  # pairs in order, and ties within a site
    assert "The site alone predicts the label" in result.report.read_text().partition("How well")[0]


def test_an_interrupted_run_resumes_exactly_and_no_other_takes_its_folder(data, tmp_path):
    settings, notes = replace(SEGMENT, steps=6, validations=3, examples=0), []

    def interrupt(line):
        if line.startswith("Step 4"):
            raise KeyboardInterrupt

    def run(out, settings=settings, **options):
        return finetune("segment", data, QUICK_ENCODER, tmp_path / out, settings, **options)

    with pytest.raises(KeyboardInterrupt):
        run("cut", observer=interrupt)
    with pytest.raises(SlidewiseError, match="seed is 0, not 1"):
        run("cut", replace(settings, seed=1))
    resumed, whole = run("cut", observer=notes.append), run("whole")
    assert "Resuming after step 4." in notes
    assert resumed.model.read_bytes() == whole.model.read_bytes()
    history = load_model(whole.model).details["history"]
    assert [each["step"] for each in history] == [2, 4, 6]

    assert run("whole", observer=notes.append).rows == whole.rows
    assert "only scored again" in notes[-1]
    with pytest.raises(SlidewiseError, match="--overwrite"):
        run("whole", replace(settings, test="train_1"))


def test_ctrl_c_saves_the_step_that_it_came_in(data, tmp_path):
    settings = replace(SEGMENT, steps=4, examples=0)

    class Interrupting(Observer):
        def stepped(self, done, steps, latest):
            if done == 1:
                signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        finetune("segment", data, QUICK_ENCODER, tmp_path / "cut", settings, observer=Interrupting())
    assert torch.load(tmp_path / "cut/checkpoint.pt")["step"] == 2
    models = [finetune("segment", data, QUICK_ENCODER, tmp_path / out, settings).model for out in ("cut", "whole")]
    assert models[0].read_bytes() == models[1].read_bytes()


def test_of_two_jobs_on_one_folder_the_second_is_refused_and_neither_changes_the_process(data, tmp_path, monkeypatch):
    monkeypatch.setattr(allocator, "_allowed", False)  # a command that ran in this process may have allowed it
    monkeypatch.setattr(allocator, "ctypes", None)  # so any call of mallopt would fail
    settings = replace(SEGMENT, steps=1, examples=0)
    refusals = []

    class StartingAnother(Observer):
        def stepped(self, done, steps, latest):
            with pytest.raises(SlidewiseError, match="Another Slidewise job") as refusal:
                finetune("segment", data, QUICK_ENCODER, tmp_path / "run", replace(settings, seed=1), overwrite=True)
            refusals.append(refusal)

    def state():
        return (
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            torch.backends.cudnn.allow_tf32,
            Image.MAX_IMAGE_PIXELS,
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
            Path(f"/proc/self/task/{threading.get_native_id()}/children").read_text(),
        )

    before = state()
    result = finetune("segment", data, QUICK_ENCODER, tmp_path / "run", settings, observer=StartingAnother())
    assert len(refusals) == 1
    assert load_model(result.model).details["run"]["seed"] == 0
    runtime = Runtime(threads=torch.get_num_threads() + 1)
    assert predict(result.model, data / "images/val_1.png", tmp_path / "out", Reading(slide_mpp=1), runtime).done == 1
    assert state() == before


def test_a_run_that_saved_nothing_does_not_hold_its_folder(data, tmp_path):
    class Failing(Observer):
        def stepped(self, done, steps, latest):
            raise SlidewiseError("the first attempt fails")

    with pytest.raises(SlidewiseError, match="first attempt"):
        finetune("segment", data, QUICK_ENCODER, tmp_path, SEGMENT, observer=Failing())
    assert finetune("segment", data, QUICK_ENCODER, tmp_path, replace(SEGMENT, steps=1, examples=0)).model.exists()


@pytest.mark.parametrize("settings", [SEGMENT, DETECT])
def test_ctranspath_trains_at_other_sizes(data, tmp_path, settings):
    settings = replace(settings, steps=1, batch=2, examples=0, encoder_lr=1e-4)
    saved = load_model(finetune(settings.name, data, "ctranspath@random", tmp_path, settings).model)
    stem = next(tensor for name, tensor in saved.tensors.items() if name.endswith("patch_embed.proj.0.weight"))
    before = load_encoder("ctranspath@random").module.patch_embed.proj[0].weight
    assert 0 < (stem - before).abs().max() < 1e-3
    assert TaskModel.rebuild(saved).spec.mpp == 1


def test_a_snapshot_is_not_needed_again_and_its_overlap_is_told(data, tmp_path):
    start, mark = load_encoder(QUICK_ENCODER), fingerprint(Source("", data / "images/test_2.png"))[:MARK_DIGITS]
    seen = Seen(frozenset([mark, patch_fingerprint(data / "images/test_<b>1.png")]))  # as a slide, and as a patch
    write_snapshot(file := tmp_path / "a.safetensors", start.module, start.preset, seen)
    settings = replace(SEGMENT, steps=1, slide_mpp=None, examples=0)
    result = finetune("segment", data, f"timm:test_resnet@{file}", tmp_path / "run", settings)
    assert any(text.startswith("OVERLAP: 2 of the 2 images") for text in result.warnings)
    file.unlink()
    write_tiff(slide := tmp_path / "slide.tif", discs(64, 64, 0)[0])
    found = predict(result.model, [data / "images/test_2.png", slide], tmp_path / "out")
    assert found.done == 1
    assert "does not know the scale" in found.failed["slide"]
    (manifest := tmp_path / "list.csv").write_text(f"path\n{data}/images/train_1.png\n")
    assert predict(result.model, manifest, tmp_path / "out", Reading(kind="patches")).done == 1


@pytest.mark.parametrize(
    ("encoder", "settings", "message"),
    [
        ("timm:test_vit@random", SEGMENT, "a ViT has one resolution"),
        ("timm:test_vit@random", DETECT, "a ViT has one resolution"),
        (QUICK_ENCODER, replace(DETECT, slide_mpp=None), "--radius-px"),
        (QUICK_ENCODER, replace(SEGMENT, slide_mpp=None, mpp=1), "scale of 6 images is unknown"),
        (QUICK_ENCODER, replace(SEGMENT, mpp=0.25), "too coarse"),
        (QUICK_ENCODER, replace(SEGMENT, foreground=7), "all background"),
    ],
)
def test_what_cannot_start_is_refused(data, tmp_path, encoder, settings, message):
    with pytest.raises(SlidewiseError, match=message):
        finetune(settings.name, data, encoder, tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


def test_the_command_passes_its_options_on(data, tmp_path):
    arguments = ["segment", data, "--out", tmp_path, "--encoder", QUICK_ENCODER, "--steps", 1, "--crop", 64]
    arguments += ["--batch", 2, "--foreground", 1, "--foreground", 255, "--examples", 0, "--test", "test_2"]
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0
    assert load_model(tmp_path).details["run"]["foreground"] == ["1", "255"]


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [SEGMENT, DETECT])
def test_a_gpu_learns_as_the_cpu_does_and_predicts_the_same(data, tmp_path, settings):
    trained = finetune(settings.name, data, QUICK_ENCODER, tmp_path, replace(settings, device="cuda"))
    assert trained.mean() > 0.85
    assert finetune(settings.name, data, QUICK_ENCODER, tmp_path, settings).mean() == pytest.approx(
        trained.mean(), 0.03
    )
    assert torch.cuda.max_memory_allocated() > 0
