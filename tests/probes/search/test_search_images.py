"""Queries by image, and the two commands, on stores that `embed` wrote."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest
import stores
import torch
from conftest import QUICK_ENCODER, needs, run_command
from feature_files import put_slide
from openslide import OpenSlide
from PIL import Image
from safetensors.torch import save_file
from typer import Typer
from typer.testing import CliRunner

from slidewise.cli import search
from slidewise.engine import Settings, SlidewiseError, Store
from slidewise.engine.encoders.agreement import LOSSY_VERSION
from slidewise.engine.encoders.cpu.lossy import approximate
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.encoders.snapshots import Seen, write_snapshot
from slidewise.engine.pipeline.cpu import BATCH
from slidewise.engine.reference import encode_plainly
from slidewise.engine.store.records import write_record
from slidewise.kernels.filters import InputFormat
from slidewise.kernels.resample import resample
from slidewise.probes.search import Archive, build_index, sources
from slidewise.probes.search.images import embed_pixels, stored_encoder

needs("faiss")


def invoke(*arguments):
    app = Typer()
    for command in (search.index, search.search):
        app.command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, embedder):
    folder = tmp_path_factory.mktemp("search")
    for variant, name in enumerate("abc"):
        stores.slide(folder / f"{name}.svs", variant)
    stores.put(folder / "m.csv", "path,patient_id\na.svs,p\nb.svs,p\nc.svs,q\n")
    embedder.embed([folder / "m.csv"], folder / "store", Settings(overlap=128))
    return folder


def test_a_tile_cut_from_a_slide_finds_its_own_place_first(folder, embedder, tmp_path):
    (in_float32,) = embedder.embed(folder / "b.svs", tmp_path, Settings(overlap=128, precision="float32")).store
    build_index(folder / "store")
    archive, stored = Archive(folder / "store"), Store(folder / "store")["b"]
    with OpenSlide(folder / "b.svs") as slide:
        for row, (x, y) in list(enumerate(stored.coords.tolist()))[::5]:
            slide.read_region((x, y), 0, (256, 256)).save(folder / "tile.png")
            first = archive.like_image(folder / "tile.png")[0]
            assert (first.slide, first.x, first.y) == ("b", x, y)
            assert archive.embed(np.asarray(Image.open(folder / "tile.png"))) == pytest.approx(
                in_float32.features[row], abs=1e-4
            )
            assert archive.tile_at("b", x, y)[0].row == archive.tile_at("b", x + 150, y + 110)[0].row == row


def test_an_image_needs_the_very_weights(folder, tmp_path):
    tensors = {name: value.clone() for name, value in load_encoder(QUICK_ENCODER).module.state_dict().items()}
    save_file(tensors, tmp_path / "same.safetensors")
    save_file(tensors | {"conv1.0.weight": -tensors["conv1.0.weight"]}, tmp_path / "other.safetensors")
    tile, (encoder,) = stores.pixels(0)[:256, :256], Store(folder / "store").encoders
    renamed = tmp_path / "store" / encoder.replace("-random", "")
    renamed.parent.mkdir()
    renamed.symlink_to(folder / "store" / encoder)
    with pytest.raises(SlidewiseError, match=r"is not the encoder that made .* weights_hash"):
        Archive(renamed.parent, weights=tmp_path / "other.safetensors").like_image(tile)
    found = Archive(renamed.parent, weights=tmp_path / "same.safetensors").embed(tile)
    assert found == pytest.approx(Archive(folder / "store").embed(tile))


def test_an_image_finds_a_snapshot_where_it_was_and_takes_its_size(folder, tmp_path):
    plain, store = load_encoder(QUICK_ENCODER), shutil.copytree(folder / "store", tmp_path / "store")
    write_snapshot(file := tmp_path / "epoch.safetensors", plain.module, replace(plain.preset, size=64), Seen())
    for slide in "abc":
        with h5py.File(stores.h5_path(store, slide), "r+") as stored:
            provenance = json.loads(stored.attrs["provenance"])
            provenance["spec"], provenance["settings"]["input_size"] = f"timm:test_resnet@{file}", 64
            stored.attrs["provenance"] = json.dumps(provenance)
    tile = stores.pixels(0)[400:656, 400:656]
    expected = encode_plainly(Image.fromarray(tile), replace(plain, size=64))
    assert Archive(store).embed(tile) == pytest.approx(expected.numpy(), abs=1e-4)
    moved = file.rename(tmp_path / "moved.safetensors")
    with pytest.raises(SlidewiseError, match=r"were in .*epoch.safetensors.* --weights FILE"):
        Archive(store).embed(tile)
    assert Archive(store, weights=moved).embed(tile) == pytest.approx(expected.numpy(), abs=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_an_image_is_embedded_in_the_stores_precision():
    plain, tile = load_encoder("timm:test_vit@random"), stores.pixels(0)[400:656, 400:656]
    settings = plain.identity() | {"precision": "int8", "lossy_version": LOSSY_VERSION}
    form = InputFormat(plain.size, plain.interpolation, plain.mean, plain.std)
    stored = approximate(plain, "int8", BATCH).module(resample([tile] * BATCH, BATCH, [form])[form])[0].numpy()
    ours, faithful = (embed_pixels(tile, each) for each in (stored_encoder(plain.name, settings, [], None), plain))
    assert np.linalg.norm(ours - stored) < np.linalg.norm(faithful - stored) / 10
    with pytest.raises(SlidewiseError, match="lossy_version is 0"):
        stored_encoder(plain.name, settings | {"lossy_version": 0}, [], None)


@pytest.mark.parametrize("rounds", [1, sources.ROUNDS])
def test_a_slide_whose_file_holds_another_is_left_out_and_one_out_of_reach_is_not(
    folder, tmp_path, monkeypatch, rounds
):
    monkeypatch.setattr(sources, "ROUNDS", rounds)
    store = Store(shutil.copytree(folder / "store", tmp_path / "store"))
    file = stores.slide(tmp_path / "b.svs", 1)
    write_record(store.record_path("b"), replace(store.record("b"), source=str(file)))
    build_index(store)
    archive, (x, y), vector = Archive(store), store["b"].coords[3].tolist(), store["b"].features[3]
    before = archive.like_vector(vector)
    assert (before[0].slide, before[0].source) == ("b", str(file))

    stores.slide(file, 5)
    hits = archive.like_vector(vector)
    assert len(hits) == 10 and "b" not in {hit.slide for hit in hits} and list(archive.unreadable) == ["b"]
    assert [hit.slide for hit in Archive(store).similar_slides("a")] == ["c"]
    for ask in (lambda: archive.at("b", x, y), lambda: archive.similar_slides("b")):
        with pytest.raises(SlidewiseError, match=r"b.svs has changed since it was embedded"):
            ask()
    assert invoke("search", store.root, "--slide", "a").exit_code == 1
    assert invoke("search", store.root, "--slide", "b", "--no-check-sources").exit_code == 0

    file.unlink()
    assert (archive.like_vector(vector)[0], archive.unreadable) == (replace(before[0], source=None), {})
    done = invoke("search", store.root, "--slide", "a")
    assert done.exit_code == 0 and "1 slide(s) among the hits are out of reach" in done.stderr
    stores.slide(file, 1)
    assert archive.like_vector(vector) == before


def test_hits_without_a_patient_are_not_passed_off_as_another_patients(folder, tmp_path):
    store = Store(shutil.copytree(folder / "store", tmp_path / "store"))
    query = ("search", store.root, "--slide", "a", "--exclude", "patient")
    assert "no recorded patient" not in invoke(*query).stderr
    write_record(store.record_path("b"), replace(store.record("b"), patient=None))
    assert "1 slide(s) among the hits have no recorded patient" in invoke(*query).stderr


def test_a_table_or_a_barcode_gives_the_patients_that_the_store_lacks(tmp_path):
    one, two = "TCGA-AB-1234-01Z-00-DX1", "TCGA-AB-1234-01Z-00-DX2"
    for number, name in enumerate(["a", "b", "c", one, two]):
        put_slide(tmp_path / "store", name, np.random.default_rng(number).normal(size=(4, 8)))
    table = stores.put(tmp_path / "patients.csv", "slide_id,donor\na,007\nb,7\nc,8\n")

    def others(slide, *options):
        done = invoke("search", tmp_path / "store", "--slide", slide, "--exclude", "patient", "--json", *options)
        return {hit["slide"] for hit in json.loads(done.stdout)}

    assert others("a", "--labels", table, "--patient-column", "donor") == {"c", one, two}
    assert others(one) == {"a", "b", "c"}


def test_hits_among_patches_carry_their_paths(tmp_path, embedder):
    for number in range(6):
        (path := tmp_path / f"patches/class {number % 2}/{number}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(stores.pixels(0)[400:500, 120 * number : 120 * number + 150]).save(path)
    embedder.embed([tmp_path / "patches"], tmp_path / "store")
    assert "Exact index of 6 tiles" in invoke("index", tmp_path / "store").stdout
    found = invoke("search", tmp_path / "store", "--image", tmp_path / "patches/class 1/3.png", "--json")
    first = json.loads(found.stdout)[0]
    assert (first["path"], first["x"], first["score"]) == ("class 1/3.png", None, pytest.approx(1, abs=1e-5))
    with pytest.raises(SlidewiseError, match="holds patches"):
        Archive(tmp_path / "store").at(first["slide"], 0, 0)


def test_the_commands(folder, embedder):
    store, (x, y) = folder / "store", Store(folder / "store")["a"].coords[3].tolist()
    report = json.loads(invoke("index", store, "--json").stdout)
    assert (report["kind"], report["slides"], report["recall"]) == ("exact", 3, 1)
    assert embedder.embed([folder / "m.csv"], store, Settings(overlap=128)).already_done == 3
    assert "no change" in invoke("index", store).stdout
    hits = json.loads(invoke("search", store, "--slide", "a", "--at", x, y, "-k", 3, "--json").stdout)
    assert (len(hits), hits[0]["slide"], hits[0]["x"], hits[0]["y"]) == (3, "a", x, y)
    table = invoke("search", store, "--slide", "a", "--exclude", "patient").stdout.splitlines()
    assert [line.split()[1:] for line in table] == [["slide", "patient"], ["c", "q"]]
    for query in ([], ["--at", 0, 0], ["--image", "i.png", "--slide", "a", "--at", 0, 0]):
        with pytest.raises(SlidewiseError, match="Give one query"):
            invoke("search", store, *query)


def test_an_unreadable_slide_is_named_and_the_rest_answer(tmp_path, folder):
    shutil.copytree(folder / "store", tmp_path / "store")
    stores.h5_path(tmp_path / "store", "b").write_bytes(b"")
    done = run_command("search", tmp_path / "store", "--slide", "a", "--json")
    assert (done.returncode, [hit["slide"] for hit in json.loads(done.stdout)]) == (1, ["c"])
    assert "b: left out" in done.stderr


def test_a_query_by_place_imports_no_torch(folder):
    build_index(folder / "store")
    x, y = Store(folder / "store")["a"].coords[0]
    script = "import sys; from slidewise.probes.search import Archive; "
    script += f"Archive(sys.argv[1]).at('a', {x}, {y}); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, folder / "store"], check=True)
