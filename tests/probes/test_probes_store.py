"""From a store to a report, and the command line."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
from base64 import b64decode
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest
import typer
from conftest import run_command
from PIL import Image

from slidewise import probes
from slidewise.cli import probe, system
from slidewise.engine import SlidewiseError, Store, doctor
from slidewise.engine.slides.supervised import SlideReader
from slidewise.engine.slides.svs import write_svs
from slidewise.probes import Linear, Retrieval, Svm, Tsne, from_arrays, from_store
from slidewise.probes.report import tiles
from slidewise.probes.report.folder import ReportFolder


def pictures(places, rows):
    with SlideReader() as reader:
        return tiles.tile_pictures(places, rows, reader)


@pytest.fixture(scope="module")
def slides(tmp_path_factory, embedder, kidney):
    """A store of four slides, of which the records know s0 and s1 to be one patient's."""
    folder = tmp_path_factory.mktemp("slides")
    for n in range(4):
        write_svs(folder / f"s{n}.svs", np.ascontiguousarray(np.rot90(kidney[256:1280, 256:1280], n)), 0.5)
    (folder / "manifest.csv").write_text("path,patient_id\ns0.svs,A\ns1.svs,A\ns2.svs,B\ns3.svs,C\n")
    (folder / "labels.csv").write_text("slide_id,label\ns0,x\ns1,y\ns2,x\ns3,y\n")
    embedder.embed(folder / "manifest.csv", folder / "store")
    return folder


@pytest.fixture(scope="module")
def patches(tmp_path_factory, embedder):
    folder, rng = tmp_path_factory.mktemp("patches"), np.random.default_rng(0)
    for n in range(24):
        (path := folder / "set" / ("train", "test")[n % 3 == 0] / ("red", "blue")[n % 2]).mkdir(
            parents=True, exist_ok=True
        )
        pixels = rng.integers(60, size=(32, 32, 3)) + np.roll([180, 0, 0], 2 * (n % 2))
        Image.fromarray(pixels.astype(np.uint8)).save(path / f"{n}.png")
    embedder.embed(folder / "set", folder / "store")
    return folder


def second_encoder(store, copy, rows=slice(None)):
    """A copy of the store with the same features under another name, cut down to `rows`."""
    store = Store(shutil.copytree(store, copy))
    for path in shutil.copytree(store.root / store.encoders[0], store.root / "twin").glob("*.h5"):
        with h5py.File(path, "r+") as file:
            for name in list(file):
                values, attrs = file[name][:][rows], dict(file[name].attrs)
                del file[name]
                file.create_dataset(name, data=values).attrs.update(attrs)
    return store


def test_patients_come_from_the_records_and_the_table_together(slides, tmp_path):
    dataset = from_store(slides / "store", slides / "labels.csv")
    assert dataset.patients.names == ("A", "B", "C")
    (tmp_path / "more.csv").write_text("slide_id,case_id,label\ns0,1,x\ns1,2,y\ns2,2,x\ns9,3,y\n")
    dataset = from_store(slides / "store", tmp_path / "more.csv")
    assert len(dataset.patients.names) == 1
    assert "'s9'" in dataset.notes[0] and "Slides with none: s3" in dataset.notes[1]


def test_a_split_file_that_divides_a_patient_is_refused(slides, tmp_path):
    (tmp_path / "split.csv").write_text("train,test\ns0,s1\ns3,s2\n")
    with pytest.raises(SlidewiseError, match=r"leaks.*: A\.$"):
        probes.svm_probe(from_store(slides / "store", slides / "labels.csv", split_file=tmp_path / "split.csv"))


@pytest.mark.parametrize("split", ["train,test\ns0,s8\ns1,s9\n", "train,val,test\ns0,s2,s8\ns1,s3,s9\n"])
def test_a_split_file_whose_test_matches_nothing_is_refused(slides, tmp_path, split):
    (tmp_path / "split.csv").write_text(split)
    with pytest.raises(SlidewiseError, match=r"No test entry of .*split\.csv.* names 's8', 's9'.* holds s0"):
        from_store(slides / "store", slides / "labels.csv", split_file=tmp_path / "split.csv")


def test_a_lone_train_folder_is_no_split(patches, embedder, tmp_path):
    embedder.embed(patches / "set/train", tmp_path / "store")
    dataset = from_store(tmp_path / "store")
    assert "only train" in dataset.notes[0] and probes.retrieval_probe(dataset).design.kind == "random"


def test_evaluate_takes_probes_by_name(tmp_path):
    dataset = from_arrays(np.random.default_rng(0).normal(size=(20, 4)), np.arange(20) % 2)
    assert list(probes.evaluate(dataset, tmp_path, ["retrieval", Svm(folds=2)]).results) == ["retrieval", "svm"]
    assert list(probes.evaluate(dataset, tmp_path, "retrieval").results) == ["retrieval"]
    for wrong in ("knn", [Linear]):
        with pytest.raises(SlidewiseError, match="one of linear, svm, retrieval, tsne"):
            probes.evaluate(dataset, tmp_path, wrong)


@pytest.mark.parametrize("kind", ["slides", "patches"])
def test_encoders_are_aligned_by_place(kind, request, tmp_path):
    store = second_encoder(request.getfixturevalue(kind) / "store", tmp_path / "store", slice(None, 1, -1))
    (store.root / "twin/s3.h5").unlink(missing_ok=True)
    dataset = from_store(store)
    one, other = (matrix[np.arange(len(dataset))[::-1]] for matrix in dataset.features.values())
    assert len(dataset) == sum(len(slide.features) for slide in store.slides("twin"))
    np.testing.assert_array_equal(one, other)
    assert "every encoder has" in dataset.notes[0]


def test_encoders_with_other_tiles_are_not_compared(slides, tmp_path):
    store = second_encoder(slides / "store", tmp_path / "store")
    with h5py.File(store.root / "twin/s1.h5", "r+") as file:
        file["coords"].attrs["patch_size_level0"] = 512
    with pytest.raises(SlidewiseError, match=r"same tiles of s1.*--encoder"):
        from_store(store)
    assert list(from_store(store, encoders="twin").features) == ["twin"]


def test_tiles_are_labelled_by_place_and_pictured_from_it(slides, kidney, tmp_path):
    square = {"type": "Polygon", "coordinates": [[[500, 250], [780, 250], [780, 520], [500, 520], [500, 250]]]}
    (tmp_path / "s0.svs.geojson").write_text(json.dumps([{"geometry": square, "properties": {"name": "spot"}}]))
    (tmp_path / "tiles.csv").write_text("slide_id,x,y,label\ns0,512,256,spot\ns0,5,5,spot\n")
    for dataset in (
        from_store(slides / "store", annotations=tmp_path),
        from_store(slides / "store", tmp_path / "tiles.csv"),
    ):
        assert (len(dataset), dataset.place(0), dataset.labels[0]) == (1, "s0 at 512, 256", "spot")
    stored = Store(slides / "store")["s0"]
    np.testing.assert_array_equal(
        next(iter(dataset.features.values()))[:1], stored.features[(stored.coords == [512, 256]).all(1)]
    )
    picture = Image.open(io.BytesIO(pictures(dataset.places, [0])[0]))
    expected = Image.fromarray(kidney[512:768, 768:1024]).resize(picture.size)
    assert np.abs(np.asarray(picture, int) - expected).mean() < 8


def test_a_replaced_slide_is_not_pictured(slides, tmp_path):
    store = Store(shutil.copytree(slides / "store", tmp_path / "store"))
    record = store.record_path("s0")
    record.write_text(record.read_text().replace("s0.svs", "s1.svs"))
    dataset = from_store(store)
    assert list(pictures(dataset.places, [0, len(dataset) - 1])) == [len(dataset) - 1]


def test_patch_folders_give_classes_and_splits_and_a_table_adds_patients(patches, tmp_path):
    dataset = from_store(patches / "store")
    assert all(dataset.place(row).startswith(f"{dataset.splits[row]}/{dataset.labels[row]}/") for row in range(24))
    rows = "".join(f"{path},P{int(path.stem) % 6}\n" for path in (patches / "set").rglob("*.png"))
    (tmp_path / "ids.csv").write_text(f"path,patient_id\n{rows}")
    result = probes.retrieval_probe(from_store(patches / "store", tmp_path / "ids.csv"))
    assert (result.design.kind, result.design.unit, result.mean("acc@1")) == ("supplied", "patient", 1)


@pytest.mark.slow
def test_the_command_writes_one_report_of_every_encoder(slides, tmp_path):
    store = second_encoder(slides / "store", tmp_path / "store")
    options = ("--labels", slides / "labels.csv", "--fractions", "0.2,0.5", "--examples", 1, "--out", tmp_path / "out")
    done = run_command("probe", "all", store.root, *options)
    assert done.returncode == 0, done.stderr
    results, page = json.loads((tmp_path / "out/results.json").read_text()), (tmp_path / "out/report.html").read_text()
    assert "Split by patient" in done.stdout and results["split"]["statement"] in page
    assert {row["encoder"] for row in results["rows"]} == set(store.encoders)
    assert {row["metric"] for row in results["rows"]} >= {"accuracy", "train_accuracy", "f1", "auc", "acc@3", "mmv@5"}
    assert {row["mean"] for row in results["differences"]} == {0}
    with (tmp_path / "out/results.csv").open() as table:
        assert [float(row["mean"]) for row in csv.DictReader(table)] == [row["mean"] for row in results["rows"]]
    assert set(re.findall(r'(?:src|href)="([^;]*)', page)) == {"data:image/svg+xml", "data:image/jpeg"}
    assert (tmp_path / "out/figures/tsne-twin.pdf").read_bytes().startswith(b"%PDF")


def test_doctor_tries_the_probes_back_ends(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "run_checks", list)
    with pytest.raises(typer.Exit):
        system.doctor()
    assert "FAISS on the CPU" in capsys.readouterr().out


def test_options_of_annotations_are_not_ignored_without_them():
    with pytest.raises(SlidewiseError, match="need --annotations"):
        probe.ProbedTiles(background="stroma")


def test_help_imports_nothing_heavy():
    code = "import sys, slidewise.cli.probe; print({'numpy', 'torch', 'sklearn', 'matplotlib'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.fixture
def odd():
    names = ["<script>alert(1)</script>", r"$\frac$", "=1+1", "_low", "caf\udce9\x07"]
    return from_arrays({'"><b>/..': np.random.default_rng(0).normal(size=(40, 4))}, names * 8)


def test_users_text_stays_text(odd, tmp_path):
    page = probes.evaluate(odd, tmp_path, [Svm(folds=2), Tsne(iterations=300)]).report.read_text()
    assert "<script" not in page and "<b>/.." not in page and "&lt;script&gt;" in page
    for figure in re.findall(r"svg\+xml;base64,([^\"]*)", page):
        assert {r"$\frac$", "_low"} <= set(ElementTree.fromstring(b64decode(figure)).itertext())
    for name in ("results.csv", "tsne.csv"):
        with (tmp_path / name).open() as table:
            assert "'=1+1" in {row["class"] for row in csv.DictReader(table)}
    assert "Random patch split" in page and len(list((tmp_path / "figures").iterdir())) == 4


def test_results_that_could_not_be_told_apart_share_no_report(tmp_path):
    dataset = from_arrays(np.eye(12), np.arange(12) % 2, patients=np.arange(12) // 2)
    honest, leaky = probes.retrieval_probe(dataset), probes.svm_probe(dataset, Svm(folds=2), probes.Protocol("random"))
    for results, message in (([], "at least one"), ([honest, honest], "only once"), ([honest, leaky], "of split")):
        with pytest.raises(SlidewiseError, match=message):
            probes.write_report(results, tmp_path)


def test_numpys_and_hdf5s_values_are_taken_as_plain_ones(tmp_path):
    assert Linear(fractions=np.array([0.5])) == Linear(fractions=0.5) == Linear(fractions=(0.5,))
    dataset = from_arrays(np.eye(4, dtype=">f4"), np.array([b"a", b"b"] * 2))
    probes.evaluate(dataset, tmp_path, [Retrieval(ks=np.arange(1, 3))], probes.Protocol(seed=np.int64(3)))
    results = json.loads((tmp_path / "results.json").read_text())
    assert (results["classes"], results["probes"]["retrieval"]["settings"]["ks"]) == (["a", "b"], [1, 2])


def test_a_report_replaces_only_its_own_files(odd, tmp_path):
    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    report = probes.evaluate(odd, tmp_path, [Linear(fractions=(0.5,), max_iterations=1)]).report
    assert "not converged" in report.read_text() and "Predicted class" not in report.read_text()
    (tmp_path / "figures/mine.svg").write_text("mine")
    probes.evaluate(odd, tmp_path, [Retrieval()])
    before = contents()
    assert set(before) == {
        "results.json",
        "results.csv",
        "report.html",
        "mine.svg",
        ".slidewise-run.json",
    }
    with pytest.raises(SlidewiseError, match=r"mine\.svg exists"), ReportFolder(tmp_path, "probe") as folder:
        folder.publish_report({}, {"report.html": b"new", "figures/mine.svg": b""})
    before[".slidewise-run.json"] = (tmp_path / ".slidewise-run.json").read_bytes()
    assert contents() == before
    (tmp_path / "results.json").write_text('{"rows": []}')
    with pytest.raises(SlidewiseError, match="not part of a Slidewise report"):
        probes.evaluate(odd, tmp_path, [Retrieval()])


@pytest.mark.slow
def test_reference_scores_on_real_colon_patches(real_data, tmp_path):
    """The values are scikit-learn's, on timm's ResNet-50 features of the same patches."""
    assert run_command("embed", real_data / "colon", "--out", tmp_path).returncode == 0
    dataset = from_store(tmp_path)
    linear, retrieval = probes.linear_probe(dataset, Linear(fractions=(1.0,))), probes.retrieval_probe(dataset)
    classifiers = linear.mean("accuracy"), linear.mean("f1"), probes.svm_probe(dataset).mean("accuracy")
    assert classifiers == pytest.approx((0.792, 0.789, 0.814), abs=0.005)
    found = [retrieval.mean(metric) for metric in ("acc@1", "acc@3", "acc@5", "mmv@5")]
    assert found == pytest.approx([0.665, 0.877, 0.926, 0.680], abs=0.002)
