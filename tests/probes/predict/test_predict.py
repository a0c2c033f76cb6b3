import io
import json
import shutil

import numpy as np
import pytest
import shapely
import torch
from archives import Faults
from bag_stores import MARKED, WIDTH, cohort, invoke, marked_bag, put_bag, read_csv, save_model
from conftest import DEVICES, QUICK_ENCODER
from PIL import Image
from safetensors.torch import save_file
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from stores import pixels, put, slide, snapshot

from slidewise import probes
from slidewise.cli import predict as command
from slidewise.engine import Settings, SlidewiseError, Store
from slidewise.engine.annotations.reader import read_annotations
from slidewise.engine.core.progress import Observer, code_of
from slidewise.engine.core.settings import Runtime
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.encoders.networks import build_backbone, randomise
from slidewise.engine.encoders.resolve import resolve
from slidewise.engine.encoders.spec import parse_spec
from slidewise.engine.slides.supervised import SlideReader
from slidewise.engine.store.features import tile_level0
from slidewise.probes.cohort.dataset import FittedOn
from slidewise.probes.mil import Mil, classify_slides
from slidewise.probes.predict import Reading, predict
from slidewise.probes.predict.embedding import spec_for, tiling_for
from slidewise.probes.predict.features import FeaturePredictor
from slidewise.probes.predict.geojson import Shape, write_geojson
from slidewise.probes.predict.tiles import TileModel
from slidewise.probes.report.overlays import Overlay
from slidewise.probes.report.palette import class_colours
from slidewise.probes.scoring.saved import SavedModel, load_model

ONE_FIT = [probes.Linear(fractions=0.5, draws=1)]
TILING = Settings(mpp=1.0, tile=96, overlap=32)


class Settled(Observer):
    def __init__(self):
        self.ids = []

    def settled(self, record):
        self.ids.append(record.id)


def probe(store, out, labels=()):
    probes.evaluate(probes.from_store(store, labels), out, ONE_FIT)
    return out


def columns(rows, names):
    return np.array([[float(row[name]) for name in names] for row in rows])


def blank(encoder="enc", **fitted_on):
    tensors = {"centre": torch.zeros(WIDTH), "weights": torch.ones(2, WIDTH), "bias": torch.zeros(2)}
    return SavedModel("linear", encoder, ("a", "b"), tensors, {}, FittedOn({"weights_hash": "0123456789"}, **fitted_on))


@pytest.fixture(scope="module")
def made_up(tmp_path_factory):
    """A linear probe and CLAM-MB on patients' bags, from made-up features, and a store of new slides."""
    root, rng = tmp_path_factory.mktemp("made_up"), np.random.default_rng(1)
    store, labels = cohort(root, 16, slides=2)
    probe(store, root / "linear", labels)
    classify_slides(
        store, labels, root / "mil", Mil(model="clam-mb", bag="patient", folds=2, epochs=8, lr=1e-3), examples=0
    )
    for name, (code, patient) in {"=x": (0, "A"), "sub/y": (1, "B"), "z": (0, "B")}.items():
        put_bag(root / "new", name, marked_bag(code, rng), "renamed", patient)
    return root


@pytest.fixture(scope="module")
def embedded(tmp_path_factory, embedder):
    """A linear probe on slides that really were embedded."""
    root = tmp_path_factory.mktemp("embedded")
    embedder.embed([slide(root / f"in/{n}.svs", n) for n in range(4)], root / "store", TILING)
    probe(root / "store", root / "run", put(root / "labels.csv", "slide_id,label\n0,a\n1,b\n2,a\n3,b\n"))
    return root


@pytest.mark.parametrize("device", DEVICES)
def test_the_saved_probe_is_scikit_learns_fit_on_all_the_labels(made_up, device):
    slides = list(Store(made_up / "store"))
    rows, labels = np.concatenate([s.features for s in slides]), np.repeat([int(s.id[1:3]) % 2 for s in slides], 12)
    theirs = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-9)).fit(rows.astype(float), labels)
    new = Store(made_up / "new")["sub/y"]
    ours = TileModel.load(made_up / "linear", device=torch.device(device)).score(new)
    np.testing.assert_allclose(ours, theirs.predict_proba(new.features), atol=1e-4)


def test_the_saved_probe_never_sees_a_supplied_test_set(made_up, tmp_path):
    lines = [f"s{n:02d}{s},c{n % 2},{'train' if n < 6 else 'test'}" for n in range(16) for s in "ab"]
    saved = load_model(
        probe(made_up / "store", tmp_path / "run", put(tmp_path / "l.csv", "slide,label,split\n" + "\n".join(lines)))
    )
    assert saved.details["tiles"] == 6 * 2 * 12 and saved.details["seen"] == [line[:4] for line in lines[:12]]


def test_a_probes_tables_and_geojson_hold_its_scores_at_the_tiles_places(made_up, tmp_path):
    found = predict(made_up / "linear", made_up / "new", tmp_path)
    stored = Store(made_up / "new")["sub/y"]
    scores, rows = TileModel.load(made_up / "linear").score(stored), read_csv(tmp_path / "tiles/sub/y.csv")
    np.testing.assert_allclose(columns(rows, ["p_c0", "p_c1"]), scores, rtol=1e-5)
    np.testing.assert_array_equal(columns(rows, "xy"), stored.coords)
    outlines = read_annotations(tmp_path / "geojson/sub/y.geojson").outlines
    assert [name for name, _ in outlines] == [row["predicted"] for row in rows] == [f"c{n}" for n in scores.argmax(1)]
    assert [shape.bounds for _, shape in outlines] == [(x, y, x + 16, y + 16) for x, y in stored.coords]
    table = read_csv(found.table)
    assert [row["slide_id"] for row in table] == ["'=x", "sub/y", "z"] and (found.done, found.failed) == (3, {})
    assert float(table[1]["share_c1"]) == scores.argmax(1).mean()


def test_a_model_of_patients_pools_their_slides_and_attends_to_the_tiles_that_matter(made_up, tmp_path):
    table = read_csv(predict(made_up / "mil", made_up / "new", tmp_path).table)
    assert [row["predicted"] for row in table] == ["c0", "c1", "c1"] and table[1]["p_c1"] == table[2]["p_c1"]
    rows = read_csv(tmp_path / "tiles/sub/y.csv") + read_csv(tmp_path / "tiles/z.csv")
    attention = columns(rows, ["attention_c0", "attention_c1"])
    assert attention.sum(0) == pytest.approx(1, abs=1e-4) and attention[:, 1].argmax() < MARKED
    [first, *_] = json.loads((tmp_path / "geojson/sub/y.geojson").read_text())["features"]
    assert first["properties"]["measurements"]["attention_rank"] > 0.9


@pytest.mark.parametrize("task", ["linear", "mil"])
def test_slides_that_the_model_learnt_from_are_marked(made_up, tmp_path, task):
    for name in ("s03a", "other"):
        put_bag(tmp_path / "store", name, np.ones((2, WIDTH)))
    found = predict(made_up / task, tmp_path / "store", tmp_path / "out")
    assert [row["seen_in_training"] for row in read_csv(found.table)] == ["False", "True"]
    assert (
        "The model learnt from 1 of these inputs or from their patients, so they are no test of it: s03a."
        in found.warnings
    )
    assert "seen-in-training" in json.loads((tmp_path / "out/predictions.json").read_text())["warning_codes"]


@pytest.mark.parametrize("task", ["linear", "mil"])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"weights_hash": "f" * 64}, "weights_hash is ffffffff, and the model's is 00000000"),
        ({"mpp": 1.0}, "mpp is 1.0, and the model's is 0.5"),
        ({"tile": 512}, "tile is 512, and the model's is 256"),
        ({"precision": "int8"}, "precision is int8"),
    ],
)
def test_features_of_another_encoder_or_scale_are_refused(made_up, tmp_path, task, other, message):
    put_bag(tmp_path / "store", "a", np.ones((2, WIDTH)), **other)
    with pytest.raises(SlidewiseError, match=message):
        predict(made_up / task, tmp_path / "store", tmp_path / "out")
    with pytest.raises(SlidewiseError, match=message):
        TileModel.load(made_up / task).score(Store(tmp_path / "store")["a"])
    assert not (tmp_path / "out").exists()


def test_a_broken_slide_fails_alone_and_its_old_files_go(made_up, tmp_path):
    store = shutil.copytree(made_up / "new", tmp_path / "store")
    predict(made_up / "linear", store, tmp_path / "out")
    put(store / "renamed/z.h5", b"not HDF5")
    heard = Settled()
    found = predict(made_up / "linear", store, tmp_path / "out", observer=heard)
    assert found.done == 2 and "not a readable" in found.failed["z"] and not list(tmp_path.glob("out/*/z.*"))
    assert heard.ids == ["z"]


def test_a_folder_belongs_to_one_model_and_one_store(made_up, tmp_path):
    predict(made_up / "linear", made_up / "new", tmp_path / "out")
    put(tmp_path / "mine/predictions.csv", "mine")
    before = snapshot(tmp_path, "*")
    for run, store, out, message in [
        ("mil", "new", "out", "another model"),
        ("linear", "store", "out", "holds predictions for"),
        ("linear", "new", "mine", "not written by `predict`"),
    ]:
        with pytest.raises(SlidewiseError, match=message):
            predict(made_up / run, made_up / store, tmp_path / out)
    assert snapshot(tmp_path, "*") == before


def test_no_later_probe_deletes_the_saved_model(made_up, tmp_path):
    data = probes.from_store(made_up / "store", made_up / "labels.csv")
    run = shutil.copytree(made_up / "linear", tmp_path / "run")
    retrieval = probes.retrieval_probe(data)
    for written_by in ("today", "0.2.0"):
        if written_by == "0.2.0":
            (run / ".slidewise-run.json").unlink()
        before = snapshot(run, "*")
        with pytest.raises(SlidewiseError, match=r"would delete: models/enc\.safetensors"):
            probes.evaluate(data, run, "retrieval")
        with pytest.raises(SlidewiseError, match="would delete"):
            probes.write_report([retrieval], run)
        assert snapshot(run, "*") == before
    heard = []
    model = (run / "models/enc.safetensors").read_bytes()
    probes.evaluate(data, run, probes.Linear(fractions=0.5, draws=1, max_iterations=1), observer=heard.append)
    assert {"model-replaced", "no-model-saved"} <= set(map(code_of, heard))
    assert (run / "models/enc.safetensors").read_bytes() == model


@pytest.mark.slow
def test_new_slides_are_embedded_as_the_models_were_and_a_rerun_resumes(embedded, tmp_path):
    slide(tmp_path / "new.svs", 1)
    slide(tmp_path / "glass.svs", "glass")
    put(tmp_path / "torn.svs", b"II*\0")
    done = invoke(command.predict, embedded / "run", tmp_path, "--out", out := tmp_path / "out")
    assert done.exit_code == 1 and "1 done, 1 not done" in done.stdout
    assert done.output.count("torn:") == done.output.count("The model learnt from") == 1
    expected = TileModel.load(embedded / "run").score(Store(embedded / "store")["1"])
    np.testing.assert_allclose(columns(read_csv(out / "tiles/new.csv"), ["p_a", "p_b"]), expected, atol=2e-3)
    before = snapshot(out)
    again = predict(embedded / "run", tmp_path, out)  # whose overlays now lie among the inputs
    statuses = {row["slide_id"]: row["status"] for row in read_csv(again.table)}
    assert statuses == {"glass": "empty", "new": "done", "torn": "failed"} and snapshot(out) == before


def test_an_input_that_cannot_be_read_does_not_get_the_answer_stored_under_its_name(made_up, tmp_path):
    store = Store(made_up / "new")
    predictor = FeaturePredictor(load_model(made_up / "mil"), store, tmp_path, Reading(), Runtime(), Observer())
    with SlideReader() as reader:
        found = list(predictor.score_store(store, "renamed", reader, [store.record("z").failed("it cannot be read")]))
    assert [(each.slide_id, each.status) for each in found] == [("z", "failed"), ("=x", "done"), ("sub/y", "done")]
    assert (found[0].reason, found[0].reported) == ("it cannot be read", True)
    assert predictor.warnings[-1] == "These patients' answers lack a slide that was not done: B."


@pytest.mark.parametrize("beside", ["its labels", "nothing"])
def test_new_slides_never_join_a_training_store_that_lies_in_out(embedded, tmp_path, beside):
    shutil.copytree(embedded / "store", tmp_path / "here/store")
    if beside == "its labels":
        shutil.copy(embedded / "labels.csv", tmp_path / "here")
    before = snapshot(tmp_path / "here", "*")
    for inputs in (slide(tmp_path / "new.svs", 1), embedded / "in"):
        with pytest.raises(SlidewiseError, match="store exists and was not written by `predict`"):
            predict(embedded / "run", inputs, tmp_path / "here")
    assert snapshot(tmp_path / "here", "*") == before


def test_a_store_that_version_0_2_began_before_it_marked_the_folder_is_resumed(embedded, embedder, tmp_path):
    new = slide(tmp_path / "new.svs", 5)
    embedder.embed(new, tmp_path / "out/store", TILING)
    before = snapshot(tmp_path / "out")
    assert predict(embedded / "run", new, tmp_path / "out").done == 1
    assert snapshot(tmp_path / "out") == before


def test_a_decoders_crash_costs_only_the_tissue_under_one_overlay(embedded, tmp_path, monkeypatch):
    faults = Faults(tmp_path / "faults")
    faults.order("1.segfault")
    for name, value in faults.variables.items():
        monkeypatch.setenv(name, value)
    found = predict(embedded / "run", embedded / "store", tmp_path / "out")
    assert (found.done, found.failed) == (4, {})
    assert "source-gone" in [warning.code for warning in found.warnings]
    corners = [np.asarray(Image.open(tmp_path / f"out/overlays/{name}.jpg"))[:8, :8].mean() for name in "12"]
    assert corners[0] > 254 > corners[1]  # plain white, and the slide's own glass


def test_weights_that_have_moved_are_named_again_and_checked_by_their_hash(embedded, tmp_path):
    saved = load_model(embedded / "run")
    assert saved.fitted_on.spec == QUICK_ENCODER
    fitted_on = FittedOn(saved.fitted_on.settings, f"timm:test_resnet@{tmp_path / 'old.safetensors'}")
    run = save_model(tmp_path / "run", SavedModel("linear", saved.encoder, saved.classes, saved.tensors, {}, fitted_on))
    randomise(backbone := build_backbone(resolve(parse_spec(QUICK_ENCODER)).preset))
    save_file(backbone.state_dict(), right := tmp_path / "right.safetensors")
    save_file({name: 2 * each for name, each in backbone.state_dict().items()}, wrong := tmp_path / "wrong.safetensors")
    new, out = embedded / "in/0.svs", tmp_path / "out"
    with pytest.raises(SlidewiseError, match=r"were in .*old.safetensors. Say where they are now"):
        predict(run, new, out)
    with pytest.raises(SlidewiseError, match="is not the encoder that the model was fitted on: weights_hash"):
        predict(run, new, out, Reading(weights=wrong))
    assert not out.exists()
    assert load_encoder(spec_for(TileModel.load(run), right)).weights_hash == fitted_on.settings["weights_hash"]


@pytest.mark.parametrize(
    ("folder", "spec"),
    [
        ("resnet50", "resnet50"),
        ("timm-a.b", "timm:a.b"),
        ("swin-t-random-01234567", "swin-t@random"),
        ("swin-t-01234567", None),
    ],
)
def test_a_store_that_recorded_no_spec_still_names_its_encoder(folder, spec):
    if spec:
        assert spec_for(TileModel(blank(folder)), None) == spec
    else:
        with pytest.raises(SlidewiseError, match="give --weights"):
            spec_for(TileModel(blank(folder)), None)


def test_patches_as_classes_and_as_bags(embedded, embedder, tmp_path):
    for n in range(24):
        Image.fromarray(pixels(0)[40 * n :][:64, 480:544]).save(put(tmp_path / f"in/case{n % 8}/{n}.png", b""))
    store = embedder.embed(tmp_path / "in", tmp_path / "store").store
    found = predict(embedded / "run", store, tmp_path / "a")
    assert "only if each is 96 µm wide" in found.warnings[0]
    assert {row["path"] for row in read_csv(tmp_path / "a/patches.csv")} == set(map(str, tmp_path.glob("in/*/*")))

    labels = put(tmp_path / "labels.csv", "slide_id,label\n" + "".join(f"case{n},c{n % 2}\n" for n in range(8)))
    page = classify_slides(store, labels, tmp_path / "run", Mil(folds=2, epochs=1), examples=1).report.read_text()
    assert "over 8 slides" in page and page.count("data:image/jpeg") == 3
    table = read_csv(predict(tmp_path / "run", store, tmp_path / "b").table)
    assert [(row["slide_id"], row["tiles"]) for row in table] == [(f"in/case{n}", "3") for n in range(8)]
    assert "whose scale is not known" in predict(tmp_path / "run", embedded / "store", tmp_path / "c").warnings[0]
    assert tiling_for(TileModel.load(tmp_path / "run"), Reading(mpp=1.0, tile=64)) == Settings(mpp=1.0, tile=64)
    with pytest.raises(SlidewiseError, match="96 px at 1 µm/px, and works on no others"):
        tiling_for(TileModel.load(embedded / "run"), Reading(mpp=0.5))


@pytest.mark.parametrize("task", ["linear", "mil"])
def test_patches_of_training_are_recognised_under_other_names(task, embedder, tmp_path):
    def save(path, number):
        patch = np.full((64, 64, 3), 255, np.uint8) if number is None else pixels(0)[30 * number :][:64, 480:544]
        Image.fromarray(patch).save(put(tmp_path / f"{path}.png", b""))

    for number in range(24):
        save(f"in/{'abcdefgh'[number % 8]}/{number}", number)
    save("in/a/blank", None)
    folders = {"one": [5, 24, 25], "copy": [0, 8], "twin": [0, 8], "new": [26, 27, None], "newer": [28, 29, None]}
    for folder, numbers in folders.items():
        for name, number in zip("xyz", numbers, strict=False):
            save(f"other/{folder}/{name}", number)
    store = embedder.embed(tmp_path / "in", tmp_path / "store").store
    if task == "linear":
        rows = [f"{path.relative_to(tmp_path / 'in')},c{path.parent.name < 'e'}" for path in tmp_path.glob("in/*/*")]
        probe(store, tmp_path / "run", put(tmp_path / "labels.csv", "\n".join(["path,label", *rows])))
    else:
        rows = [f"{name},c{name < 'e'}" for name in "abcdefgh"]
        labels = put(tmp_path / "labels.csv", "\n".join(["slide_id,label", *rows]))
        classify_slides(store, labels, tmp_path / "run", Mil(folds=2, epochs=1), examples=0)

    other = embedder.embed(tmp_path / "other", tmp_path / "other-store").store
    found = predict(tmp_path / "run", other, tmp_path / "out")
    seen = {row["slide_id"].removeprefix("other/"): row["seen_in_training"] for row in read_csv(found.table)}
    assert seen == {"one": "True", "copy": "True", "twin": "True", "new": "False", "newer": "False"}
    assert "seen-in-training" in map(code_of, found.warnings)


def test_an_overlay_colours_each_tiles_place_and_overlap_leaves_no_seam(embedded):
    store = Store(embedded / "store")
    stored = store["0"]
    tiles = np.asarray(stored.coords), tile_level0(stored.attrs)
    with SlideReader() as reader:
        classes, heat = (Overlay.of_stored(stored, None, reader, 512) for _ in range(2))
        assert not classes.has_tissue and Overlay.of_stored(stored, store.record("0"), reader, 64).has_tissue
    lower = stored.coords[:, 1] > 400
    classes.class_map(*tiles, np.eye(2)[lower * 1], ("a", "b"))
    picture = np.asarray(Image.open(io.BytesIO(classes.jpeg()))).astype(float)
    for (x, y), code in zip((stored.coords + 96) // 2, lower * 1, strict=True):
        np.testing.assert_allclose(picture[y, x], 0.55 * class_colours(2)[code] + 0.45 * 255, atol=6)
    heat.heatmap(*tiles, np.full(len(stored), 0.9))
    even = np.asarray(Image.open(io.BytesIO(heat.jpeg())))
    assert max(np.ptp(even[y + 12 : y + 84, x + 12 : x + 84], (0, 1)).max() for x, y in stored.coords // 2) <= 6


def test_geojson_has_the_keys_of_qupaths_own(tmp_path, real_data):
    ring = shapely.box(0, 0, 9, 9) - shapely.box(3, 3, 5, 5)
    shapes = [Shape(shapely.Polygon(), "annotation"), Shape(ring, "annotation", 'a "b"', {"area": np.float32(77)})]
    write_geojson(tmp_path / "a.geojson", shapes, ['a "b"'])
    [ours] = json.loads((tmp_path / "a.geojson").read_text())["features"]
    theirs = json.loads((real_data / "annotations/test_cell_detections.geojson").read_text())["features"][0]
    assert ours.keys() <= theirs.keys() and ours["properties"].keys() == theirs["properties"].keys()
    assert ours["properties"]["classification"].keys() == theirs["properties"]["classification"].keys()
    assert ours["properties"]["measurements"] == {"area": 77} and shapely.geometry.shape(ours["geometry"]).equals(ring)


def test_a_file_that_is_no_usable_model_says_why(tmp_path):
    path = save_model(tmp_path / "run", blank())
    assert load_model(tmp_path / "run").fitted_on == blank().fitted_on
    save_file({"a": torch.ones(1)}, tmp_path / "weights.safetensors")
    save_model(tmp_path / "nan", SavedModel("linear", "enc", (), {"bias": torch.tensor([torch.nan])}))
    for given, message in {
        put(
            tmp_path / "newer", path.read_bytes().replace(b'version\\": 1', b'version\\": 2')
        ): "from a newer Slidewise",
        put(tmp_path / "cut", path.read_bytes()[:-9]): "cannot be read as a model",
        tmp_path / "weights.safetensors": "is not a model that",
        tmp_path / "nan": "bias holds NaN",
        tmp_path / "nothing": "does not exist",
        tmp_path: "holds no saved model",
    }.items():
        with pytest.raises(SlidewiseError, match=message):
            load_model(given)
