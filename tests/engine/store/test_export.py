"""Exports, read back in the way their readers do."""

import importlib
import subprocess

import h5py
import numpy as np
import pyarrow.parquet
import pytest
import torch
from archives import Faults, with_tmpfs
from conftest import command, needs, run_command
from openslide import OpenSlide
from PIL import Image
from stores import h5_path, put, read, slide

from slidewise.engine import Settings, SlidewiseError, Store, export

IDS = ("007", "sub/é")


@pytest.fixture
def store(tmp_path, embedder, request):
    slide(tmp_path / "a.svs", mpp=0.25)
    slide(tmp_path / "b.svs", 1, mpp=0.265)
    manifest = put(tmp_path / "m.csv", "path,slide_id,patient_id\na.svs,007,07\nb.svs,sub/é,\ngone.svs,,")
    embedder.embed(manifest, tmp_path / "store", Settings(tile=128, dtype=getattr(request, "param", "float32")))
    return tmp_path / "store"


@pytest.mark.parametrize("store", ["float32", "float16"], indirect=True)
def test_clam_gets_a_bare_tensor_and_the_hdf5_file(store, tmp_path):
    assert export(store, "clam", tmp_path / "out") == 2
    for slide_id in IDS:
        bag = torch.load(tmp_path / f"out/pt_files/{slide_id}.pt", weights_only=True)
        assert (type(bag), bag.dtype) == (torch.Tensor, torch.float32)
        assert np.array_equal(bag, read(store, slide_id))
        assert (tmp_path / f"out/h5_files/{slide_id}.h5").read_bytes() == h5_path(store, slide_id).read_bytes()


def test_clams_patch_reader_sees_the_tiles_that_were_embedded(store, tmp_path):
    export(store, "clam", tmp_path / "out")
    with h5py.File(tmp_path / "out/patches/007.h5") as file, OpenSlide(tmp_path / "a.svs") as opened:
        attrs = file["coords"].attrs
        seen = opened.read_region(file["coords"][2], attrs["patch_level"], (attrs["patch_size"],) * 2)
    resized = seen.convert("RGB").resize((128, 128), Image.Resampling.BICUBIC)
    assert np.array_equal(resized, Store(store).tile_image("007", 2))


def test_slides_gets_the_mean_of_each(store, tmp_path):
    assert export(store, "slides", tmp_path / "out") == 2
    table = pyarrow.parquet.read_table(tmp_path / "out/slides.parquet").to_pydict()
    assert (table["slide_id"], table["patient_id"]) == (list(IDS), ["07", None])
    assert table["tiles"] == [len(read(store, slide_id)) for slide_id in IDS]
    assert np.allclose(table["features"], [read(store, slide_id).mean(0) for slide_id in IDS], atol=1e-6)


@pytest.mark.filterwarnings("error::anndata.OldFormatWarning")
def test_anndata_reads_every_tile_with_its_place(store, tmp_path):
    anndata = needs("anndata")
    export(store, "anndata", tmp_path / "out")
    data = anndata.read_h5ad(tmp_path / "out/features.h5ad")
    assert data.obs_names.is_unique and data.uns["encoder"] == Store(store).encoders[0]
    for slide_id, patients in zip(IDS, ({"07"}, set()), strict=True):
        own = data[data.obs.slide_id == slide_id]
        coords = read(store, slide_id, "coords")
        assert np.array_equal(own.X, read(store, slide_id))
        assert np.array_equal(own.obs[["x", "y"]], coords)
        assert np.array_equal(own.obs.focus, read(store, slide_id, "focus"))
        assert np.array_equal(own.obsm["spatial"], coords + Store(store)[slide_id].attrs["patch_size_level0"] / 2)
        assert set(own.obs.patient_id.dropna()) == patients


def test_tiles_are_chosen_by_a_table_or_by_number(store, tmp_path):
    x, y = read(store, "007", "coords")[3]
    table = put(tmp_path / "hits.csv", f"Slide;X;Y;score\n007;{x}.0;{y};0,9\n")
    assert export(store, "tiles", tmp_path / "listed", tiles=table) == 1
    [path] = (tmp_path / "listed").rglob("*.png")
    assert path == tmp_path / f"listed/007/{x}_{y}.png"
    assert np.array_equal(Image.open(path), Store(store).tile_image("007", 3))

    assert export(store, "tiles", tmp_path / "some", per_slide=2) == 2
    assert [len(list((tmp_path / "some" / slide_id).iterdir())) for slide_id in IDS] == [2, 2]
    for choice, message in (
        ({}, "Choose the tiles"),
        ({"tiles": put(table, f"slide_id,x,y\n007,{x + 1},{y}")}, "row 2: no tile of 007"),
        ({"tiles": put(tmp_path / "7.csv", f"slide_id,x,y\n7,{x},{y}")}, "'7' is none of the slides"),
    ):
        with pytest.raises(SlidewiseError, match=message):
            export(store, "tiles", tmp_path / "refused", **choice)
    assert not (tmp_path / "refused").exists()


def test_a_decoders_crash_stops_an_export_of_tiles_with_a_message(store, tmp_path, monkeypatch):
    faults = Faults(tmp_path / "faults")
    faults.order("a.segfault")
    for name, value in faults.variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SlidewiseError, match=r"(007|a\.svs).*crashed"):
        export(store, "tiles", tmp_path / "out", per_slide=1)
    assert not (tmp_path / "out").exists()


def test_stamp_gets_half_precision_and_microns(store, tmp_path):
    shown = run_command("export", store, "--to", "stamp", "--out", tmp_path / "out")
    assert (shown.returncode, "Not exported: 1 failed" in shown.stdout) == (0, True)
    for slide_id, mpp in zip(IDS, (0.25, 0.265), strict=True):
        with h5py.File(tmp_path / f"out/{slide_id}.h5") as file:
            assert (file["feats"].dtype, file["coords"].dtype) == (np.float16, np.float32)
            assert np.array_equal(file["feats"], read(store, slide_id).astype(np.float16))
            assert np.allclose(file["coords"], read(store, slide_id, "coords") * mpp)
            assert np.diff(np.unique(file["coords"][:, 1])).min() == pytest.approx(file.attrs["tile_size_um"])
            assert dict(file.attrs) == {
                "extractor": Store(store).encoders[0],
                "unit": "um",
                "feat_type": "tile",
                "tile_size_um": pytest.approx(64, rel=0.01),
                "tile_size_px": 128,
            }


def test_parquet_has_a_row_for_each_tile(store, tmp_path):
    export(store, "parquet", tmp_path / "out")
    table = needs("pandas").read_parquet(tmp_path / "out")
    assert list(table) == ["slide_id", "patient_id", "x", "y", "path", "features"]
    for slide_id, patients in zip(IDS, ({"07"}, set()), strict=True):
        rows = table[table.slide_id == slide_id]
        assert np.array_equal(np.stack(rows.features), read(store, slide_id))
        assert np.array_equal(rows[["x", "y"]], read(store, slide_id, "coords"))
        assert set(rows.patient_id.dropna()) == patients


def test_patches_go_to_parquet_only(tmp_path, embedder):
    (tmp_path / "set/red").mkdir(parents=True)
    Image.new("RGB", (32, 32), "red").save(tmp_path / "set/red/1.png")
    store = embedder.embed(tmp_path / "set", tmp_path / "store").store
    with pytest.raises(SlidewiseError, match="clam takes slides"):
        export(store, "clam", tmp_path / "out")
    export(store, "parquet", tmp_path / "out")
    [row] = pyarrow.parquet.read_table(tmp_path / "out").to_pylist()
    assert (row["path"], row["x"]) == ("red/1.png", None)
    assert row["features"] == read(store.root, "set.part-00000")[0].tolist()


def test_an_export_replaces_nothing_and_leaves_no_half(store, tmp_path):
    for out, message in [(tmp_path, "not an empty folder"), (store / "out", "inside the store")]:
        with pytest.raises(SlidewiseError, match=message):
            export(store, "clam", out)
    with h5py.File(h5_path(store, IDS[1]), "r+") as file:
        file["features"][0, 0] = 1e6
    with pytest.raises(SlidewiseError, match="do not fit float16"):
        export(store, "stamp", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_stopped_export_removes_only_its_own_files_and_bars_a_rival(store, tmp_path, monkeypatch):
    exporters = importlib.import_module("slidewise.engine.store.export").EXPORTERS
    to_stamp = exporters["stamp"]
    out = tmp_path / "out"

    def interrupted(*arguments):
        to_stamp(*arguments)
        assert not list(out.rglob("*.h5"))  # so a kill here leaves no smaller cohort
        with pytest.raises(SlidewiseError, match="is writing to"):
            export(store, "parquet", out)
        put(out / "notes.txt", "mine")
        raise KeyboardInterrupt

    monkeypatch.setitem(exporters, "stamp", interrupted)
    with pytest.raises(KeyboardInterrupt):
        export(store, "stamp", out)
    assert [path.name for path in out.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("to", ["clam", "stamp", "parquet"])
def test_a_full_disk_is_named(store, tmp_path, to):
    (tmp_path / "disk").mkdir()
    exporting = command("export", store, "--to", to, "--out", tmp_path / "disk/out")
    listing = f"ls -A {tmp_path / 'disk'}"
    result = subprocess.run(with_tmpfs(exporting, tmp_path / "disk", 4096, listing), capture_output=True, text=True)
    if result.returncode == 99:
        pytest.skip("needs to mount a small file system")
    assert result.returncode == 2 and "No space left on device" in result.stderr and "Traceback" not in result.stderr
    assert result.stdout == ""
