"""The store's format, read with plain h5py, and its reader."""

import json
import os
import shutil
import subprocess
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
from conftest import run_command
from stores import SIDE, h5_path, provenance, put, read, served, slide, snapshot, states

from slidewise.engine import Settings, SlidewiseError, Store
from slidewise.engine.core.atomic import atomic_file, write_atomically, writer_name
from slidewise.engine.store.writer import FeatureWriter
from slidewise.kernels import int16


@pytest.fixture
def store(tmp_path, embedder):
    slide(tmp_path / "in/a.svs")
    slide(tmp_path / "in/sub/b.svs", 1)
    embedder.embed(tmp_path / "in", tmp_path / "store")
    return tmp_path / "store"


def test_a_store_holds_features_records_and_overlays_and_nothing_else(store):
    [encoder] = Store(store).encoders
    assert encoder.endswith(provenance(store, "a")["weights_hash"][:8])
    assert {path.relative_to(store).as_posix() for path in snapshot(store, "*")} == {
        f"{folder}/{slide_id}{suffix}"
        for folder, suffix in ((encoder, ".h5"), ("records", ".json"), ("overlays", ".jpg"))
        for slide_id in ("a", "sub/b")
    }
    record = json.loads((store / "records/sub/b.json").read_text())
    assert (record["source"], record["patient"], record["reason"]) == (str(store.parent / "in/sub/b.svs"), None, None)
    assert record["fingerprint"] == provenance(store, "sub/b")["fingerprint"]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_file_has_tridents_layout(tmp_path, embedder, dtype):
    settings = Settings(mpp=1.0, tile=64, overlap=16, dtype=dtype)
    embedder.embed(slide(tmp_path / "x.svs", mpp=0.25), tmp_path / "store", settings)
    with h5py.File(path := h5_path(tmp_path / "store", "x")) as file:
        features, coords = file["features"], file["coords"]
        assert set(file) == {"features", "coords", "tissue_share", "focus"}
        assert (features.dtype, features.chunks, features.compression) == (dtype, None, None)
        assert np.array_equal(np.memmap(path, dtype, "r", features.id.get_offset(), features.shape), features[:])
        assert (coords.dtype, coords.shape) == (np.int64, (len(features), 2))
        assert len(coords) > 4
        assert not (coords[:] % 192).any()
        assert coords[:].tolist() == sorted(coords[:].tolist(), key=lambda xy: xy[::-1])
        assert dict(coords.attrs) == {
            "patch_size": 64,
            "patch_size_level0": 256,
            "patch_height_level0": 256,
            "overlap": 16,
            "name": "x",
            "level0_magnification": 40,
            "target_magnification": 10,
            "level0_width": SIDE,
            "level0_height": SIDE,
        }
        root = dict(file.attrs)
    made = json.loads(root.pop("provenance"))
    assert root == {"format_version": 1, "level": 1, "mpp": 1.0, "input_size": 160, "interpolation": "bilinear"}
    assert (made["mpp_source"], made["slide_mpp"]) == ("file", [0.25, 0.25])
    assert (made["device"], made["decoder"]) == ("cpu", "cpu")
    assert made["precision"] == ("int16" if int16.is_faster() else "float32")
    assert made["settings"].items() >= {"mpp": 1.0, "tile": 64, "overlap": 16, "dtype": dtype}.items()
    assert not {"device", "decoder", "batch"} & set(made["settings"])
    assert {"slidewise", "torch"} <= set(made["versions"])


def test_the_magnifications_give_the_scale_that_was_achieved(tmp_path, embedder):
    embedder.embed(slide(tmp_path / "x.svs", mpp=0.265), tmp_path / "store")
    attrs = Store(tmp_path / "store")["x"].attrs
    assert attrs["patch_size_level0"] == 483
    assert attrs["level0_magnification"] / attrs["target_magnification"] == pytest.approx(483 / 256)
    assert attrs["mpp"] == pytest.approx(483 * 0.265 / 256)


def test_the_reader_gives_the_files_arrays_and_keeps_nothing_open(store):
    opened = Store(store)
    assert [found.id for found in opened] == ["a", "sub/b"]
    found = opened["sub/b"]
    assert isinstance(found.features, np.memmap)
    assert not found.features.flags.writeable
    assert np.array_equal(found.features, read(store, "sub/b"))
    assert np.array_equal(found.coords, read(store, "sub/b", "coords"))
    assert (len(found), found.paths) == (len(found.coords), None)
    h5py.File(found.path, "r+").close()  # HDF5 refuses this while the process has the file open


def test_the_reader_names_what_is_wrong(store, tmp_path):
    for call, message in [
        (lambda: Store(tmp_path / "in"), "not a Slidewise store"),
        (lambda: Store(store)["c"], "no slide 'c'"),
        (lambda: Store(store)[f"../{Store(store).encoders[0]}/a"], "no slide"),
        (lambda: Store(store).slide("a", "uni"), "no encoder 'uni'"),
    ]:
        with pytest.raises(SlidewiseError, match=message):
            call()
    with h5py.File(h5_path(store, "a"), "r+") as file:
        file.attrs["format_version"] = 2
    with pytest.raises(SlidewiseError, match="newer Slidewise"):
        served(store)


def test_files_of_two_settings_in_one_folder_are_not_served(store, tmp_path, embedder):
    embedder.embed(slide(tmp_path / "c.svs", 2), tmp_path / "other", Settings(tile=200))
    shutil.copy(h5_path(tmp_path / "other", "c"), h5_path(store, "a").parent)
    with pytest.raises(SlidewiseError, match="tile is 256, not 200"):
        served(store)


def test_the_files_are_the_truth_without_their_records(store):
    (store / "records/a.json").unlink()
    (store / "records/sub/b.json").write_text("")
    assert states(store) == {"a": "done", "sub/b": "done"}
    assert served(store) == ["a", "sub/b"]


def test_writing_many_rows_takes_little_memory(tmp_path):
    rows, writer = (
        np.random.default_rng(0).random((500, 2048), np.float32),
        FeatureWriter(tmp_path / "x.h5", 2048, "f4"),
    )
    tracemalloc.start()
    for _ in range(16):
        writer.append(rows)
    writer.publish("paths", np.array([b"%d.png" % n for n in range(8000)], object), {}, {"provenance": "{}"})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    writer.close()
    assert peak < 6 * rows.nbytes
    with h5py.File(tmp_path / "x.h5") as file:
        assert np.array_equal(file["features"][7500:], rows)
        assert file["paths"][-1] == b"7999.png"


def test_status_shows_all_four_states(store, tmp_path, embedder):
    slide(tmp_path / "in/glass.svs", "glass")
    put(tmp_path / "in/zero.svs", b"")
    embedder.embed(tmp_path / "in", store)
    h5_path(store, "sub/b").unlink()
    listed = json.loads(run_command("status", store, "--json").stdout)
    tiles = len(read(store, "a"))
    assert [(row["id"], row["status"], row["tiles"], row["reason"]) for row in listed] == [
        ("a", "done", tiles, None),
        ("glass", "empty", 0, "no tissue was found"),
        ("sub/b", "pending", 0, None),
        ("zero", "failed", 0, "the file is empty"),
    ]
    shown = run_command("status", store, "--sheet", tmp_path / "sheet.html")
    assert shown.stdout.splitlines()[-1] == f"1 done, 1 empty, 1 failed, 1 pending; {tiles} tiles."
    assert "the file is empty" in (tmp_path / "sheet.html").read_text()


def test_a_rerun_removes_temporary_files_unless_their_writer_may_still_need_them(store, tmp_path, embedder):
    folder, ended = h5_path(store, "a").parent, subprocess.Popen(["true"])
    ended.wait()
    needless = [
        put(folder / ".a.h5.far-node-1.tmp", "x"),
        put(store / "records/sub/.b.json.far-node-1.tmp", "x"),
        put(folder / f".c.h5.{writer_name(ended.pid)}.tmp", "x"),
    ]
    needed = [put(folder / ".c.h5.far-node-1.tmp", "x"), put(folder / f".c.h5.{writer_name()}.tmp", "x")]
    needed.append(put(folder / "sub/.b.h5.far-node-1.tmp", "x"))  # the file that it will replace is out of date
    slide(tmp_path / "in/sub/b.svs", 2)
    embedder.embed(tmp_path / "in", store)
    assert [path for path in needless + needed if path.exists()] == needed
    assert set(states(store)) == {"a", "sub/b"}


def test_a_file_gets_its_name_only_when_it_is_whole(tmp_path):
    with pytest.raises(KeyError), atomic_file(tmp_path / "a.h5") as file:
        file.write(b"half")
        assert os.listdir(tmp_path) == [f".a.h5.{writer_name()}.tmp"]  # noqa: PTH208
        raise KeyError
    assert not any(tmp_path.iterdir())


def test_a_writer_whose_file_was_swept_finds_the_slide_done(tmp_path):
    with atomic_file(tmp_path / "a.h5") as file:
        put(tmp_path / "a.h5", "theirs")
        Path(file.name).unlink()
    assert (tmp_path / "a.h5").read_text() == "theirs"


def test_a_first_record_never_replaces_another_jobs(tmp_path):
    write_atomically(tmp_path / "a.json", b"first", replace=False)
    write_atomically(tmp_path / "a.json", b"second", replace=False)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["first"]


def test_a_store_knows_which_ids_it_holds(store):
    assert [slide_id in Store(store) for slide_id in ("a", "sub/b", "b", "../a")] == [True, True, False, False]


def test_numpys_numbers_are_stored_as_plain_ones(tmp_path, embedder):
    settings = Settings(mpp=np.float32(0.5), tile=np.int64(256), overlap=0.0, icc=np.False_)
    embedder.embed(slide(tmp_path / "a.svs"), tmp_path / "store", settings, slide_mpp=np.float32(0.5))
    assert embedder.embed(tmp_path / "a.svs", tmp_path / "store").already_done == 1
    with pytest.raises(SlidewiseError, match=r"overlap must be a whole number, not 25\.6"):
        Settings(overlap=0.1 * 256)
