"""Other tools' features, in each version's layout. The right place of every tile is worked out by hand."""

import os
import pickle
from itertools import product

import h5py
import numpy as np
import pytest
import torch
from conftest import run_command
from openslide import OpenSlide
from stores import put, reasons, slide, snapshot, states
from tool_files import save_by_rows, write_clam, write_stamp, write_trident

from slidewise.engine import SlidewiseError, Store, Units, export, import_features
from slidewise.engine.core.progress import code_of
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.store.importing.chunk_index import row_chunk_offsets
from slidewise.engine.store.importing.matrices import hdf5_matrix

SIZE = (1024, 1024)  # at 0.25 µm/px, with levels 1 and 4
CORNERS = np.array([(256, 0), (512, 0), (0, 256), (256, 256), (512, 256), (512, 512)])  # tiles of 256 px, or 64 µm
VALUES = np.random.default_rng(0).standard_normal((6, 12)).astype(np.float16).astype(np.float32)


class SameProcessReader:
    """Spares each test the start of a child process. The test of the command uses the real one."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def call(self, files, function, *arguments):
        with open_slide(*files) as opened:
            return function(opened, *arguments)


@pytest.fixture(autouse=True)
def slides(tmp_path, monkeypatch):
    monkeypatch.setattr("slidewise.engine.store.importing.run.SlideReader", SameProcessReader)
    return slide(tmp_path / "slides/a.svs", mpp=0.25).parent


def trident(root, name="a", values=VALUES, corners=CORNERS, **more):
    return write_trident(root / "job", name, values, corners, scanned_at=40, tile=128, **more)


def clam(root, **more):
    return write_clam(root, "a", VALUES, CORNERS, SIZE, **more)


def stamp(root, **more):
    return write_stamp(root / "stamp", "a", VALUES, CORNERS * 0.25, 64.0, tile=32, **more)


def codes(report):
    return [code_of(warning) for warning in report.warnings]


LEVEL_1 = {"level": 1, "downsample": 4.0, "tile": 64}
LAYOUTS = {
    "TRIDENT": lambda root: (trident(root, slide_size=SIZE), {}),
    "TRIDENT, early, by its job folder": lambda root: (trident(root).parents[1], {}),
    "TRIDENT, pickled": lambda root: (trident(root, saveas="pt"), {}),
    "CLAM": lambda root: (clam(root), {"patches": root / "results"}),
    "CLAM, level 1": lambda root: (clam(root, **LEVEL_1), {"patches": root / "results/patches"}),
    "CLAM, tensors": lambda root: (clam(root, **LEVEL_1) / "pt_files", {"patches": root / "results"}),
    "CLAM, older": lambda root: (clam(root, **LEVEL_1, older=True), {"patches": root / "results"}),
    "CLAM, as told": lambda root: (clam(root, **LEVEL_1), {"units": Units(patch_size=64, patch_level=1)}),
    "STAMP 2.4": lambda root: (stamp(root), {}),
    "STAMP 2.0": lambda root: (stamp(root, version="2.0"), {}),
    "STAMP 1": lambda root: (stamp(root, version="1"), {}),
    "STAMP 1, y first": lambda root: (stamp(root, version="1", cached=True), {}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_values_at_the_same_places(layout, tmp_path, slides):
    features, options = LAYOUTS[layout](tmp_path)
    report = import_features(features, tmp_path / "store", "theirs", slides=slides, **options)
    assert (states(tmp_path / "store"), report.warnings) == ({"a": "done"}, [])
    stored = report.store["a"]
    assert np.array_equal(stored.features, VALUES) and np.array_equal(stored.coords, CORNERS)
    assert (stored.attrs["patch_size_level0"], stored.attrs["level0_width"]) == (256, 1024)
    assert layout.startswith(stored.provenance["imported"]["tool"])
    level = int(stored.attrs["patch_size"] <= 64)
    with OpenSlide(slides / "a.svs") as opened:
        expected = opened.read_region((512, 256), level, (256 // 4**level,) * 2).convert("RGB").resize((32, 32))
    assert np.array_equal(report.store.tile_image("a", 4, size=32), expected)

    before = snapshot(tmp_path / "store")
    again = import_features(features, tmp_path / "store", "theirs")  # told less, it forgets nothing
    assert (again.already_done, snapshot(tmp_path / "store")) == (1, before)


def without_info(root):
    (write_stamp(root / "stamp", "a", VALUES, CORNERS * 0.25, 64.0, "1") / "info.json").unlink()
    return root / "stamp"


@pytest.mark.parametrize(
    ("write", "units", "asked_for"),
    [
        (lambda root: clam(root), Units(), "--patches"),
        (lambda root: clam(root) / "pt_files", Units(patch_size=256, patch_level=0), "--patches"),
        (lambda root: clam(root), Units(patch_size=128, patch_level=0), "256 px apart"),
        (lambda root: clam(root), Units(patch_size=64, patch_level=1), "--slides"),
        (lambda root: stamp(root), Units(), "--slide-mpp"),
        (without_info, Units(slide_mpp=0.25), "--tile-microns"),
        (
            lambda root: write_stamp(root / "s", "a", VALUES[:2], [(0, 0), (256, 0)], version="1"),
            Units(),
            "either order",
        ),
    ],
)
def test_a_unit_is_never_guessed(write, units, asked_for, tmp_path):
    report = import_features(write(tmp_path), tmp_path / "store", "theirs", units=units)
    stored = report.store["a"]
    assert (stored.has_coords, stored.coords, codes(report)) == (False, None, ["no-coordinates"])
    assert asked_for in report.warnings[0] and np.array_equal(stored.features[:2], VALUES[:2])
    with pytest.raises(SlidewiseError, match="without coordinates"):
        export(report.store, "stamp", tmp_path / "out")


def test_the_older_clam_is_not_taken_for_the_newer_on_the_users_word(tmp_path, slides):
    features = clam(tmp_path, **LEVEL_1, older=True)
    units = Units(patch_size=64, patch_level=1)
    assert codes(import_features(features, tmp_path / "store", "x", slides=slides, units=units)) == ["no-coordinates"]


def test_slides_and_units_can_be_given_later(tmp_path, slides):
    features = stamp(tmp_path)
    store = import_features(features, tmp_path / "store", "theirs").store
    import_features(features, store.root, "theirs", units=Units(slide_mpp=0.25))
    assert np.array_equal(store["a"].coords, CORNERS)
    with pytest.raises(SlidewiseError, match="with --slides"):
        store.tile_image("a", 0)
    manifest = put(tmp_path / "m.csv", "path,slide_id,patient_id\nslides/a.svs,renamed,P7")
    import_features(features, store.root, "theirs", slides=manifest)
    assert (states(store.root), store.patient("a"), store.tile_image("a", 0).size) == ({"a": "done"}, "P7", (32, 32))


def test_embedded_and_imported_features_share_a_store(tmp_path, slides, embedder):
    features = trident(tmp_path)
    store = import_features(features, tmp_path / "store", "theirs").store
    assert not embedder.embed(slides, store.root).failed
    assert "run `slidewise import` again" in reasons(store.root, "theirs")["a"]  # nobody has checked that they fit
    import_features(features, store.root, "theirs")
    assert all(states(store.root, encoder) == {"a": "done"} for encoder in store.encoders)
    [ours] = set(store.encoders) - {"theirs"}
    with pytest.raises(SlidewiseError, match="Slidewise embedded"):
        import_features(features, store.root, ours)
    other = slide(tmp_path / "other/a.svs", 1, mpp=0.25)
    [refused] = import_features(features, store.root, "more", slides=other, overwrite=True).failed
    assert "belongs to another slide" in refused.reason and states(store.root, ours) == {"a": "done"}


def test_names_are_matched_as_the_tools_write_them(tmp_path, slides):
    for variant, name in enumerate(("x/1.svs", "y/1.svs", "x/case.2.ome.tif"), 1):
        slide(slides / name, variant, mpp=0.25)
    for name in ("1", "case.2.ome", "lost"):
        features = trident(tmp_path, name)
    report = import_features(features, tmp_path / "store", "theirs", slides=slides)
    assert states(report.store.root) == {"1": "failed", "x/case.2": "done", "lost": "done"}
    assert "several slides" in report.failed[0].reason and codes(report) == ["no-slide"]
    assert import_features(features, tmp_path / "store", "theirs").already_done == 2

    for name in ("uni-0a1b2c3d/a", "z/case.2"):
        features = write_stamp(tmp_path / "stamp", name, VALUES, CORNERS * 0.25, 64.0)
    store = import_features(features, tmp_path / "second", "theirs", slides=slides).store
    assert {name: record.source for name, record in store.records().items()} == {
        "a": str(slides / "a.svs"),
        "z/case.2": "",
    }


def test_tiles_that_do_not_fit_their_slide_are_refused(tmp_path, slides):
    for number, more in enumerate(({"slide_size": (2048, 2048)}, {"corners": CORNERS * 2})):
        report = import_features(trident(tmp_path, **more), tmp_path / f"store{number}", "theirs", slides=slides)
        assert "has 1,024 x 1,024 px" in report.failed[0].reason and not report.store.encoders


def test_one_level_on_two_scanners_is_a_warning(tmp_path, slides):
    slide(slides / "b.svs", 1, mpp=0.5)
    clam(tmp_path)
    features = write_clam(tmp_path, "b", VALUES + 1, CORNERS, SIZE)
    report = import_features(features, tmp_path / "store", "x", slides=slides, patches=tmp_path / "results")
    assert codes(report) == ["mixed-scales"] and "64 µm wide in a, and 128 µm in b" in report.warnings[0]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_each_bad_file_fails_alone_and_no_pickle_runs(tmp_path):
    folder = trident(tmp_path)
    trident(tmp_path, "empty", VALUES[:0], CORNERS[:0])
    trident(tmp_path, "nan", np.where(VALUES > 1, np.nan, VALUES))
    trident(tmp_path, "nan16", np.where(VALUES > 1, -np.inf, VALUES).astype(np.float16))
    trident(tmp_path, "narrow", VALUES[:, :5])
    (trident(tmp_path, "other-scale", mag=10) / "other-scale.h5").rename(folder / "other-scale.h5")
    trident(tmp_path, "uneven", VALUES[:4])
    trident(tmp_path, "whole-slide", VALUES[0])
    trident(tmp_path, "locked")
    put(folder / "locked.h5.lock", "")
    put(folder / "cut.h5", (folder / "a.h5").read_bytes()[:3000])
    put(folder / "text.pt", "version https://git-lfs.github.com/spec/v1")
    torch.save(Trap(tmp_path / "ran"), folder / "trap.pt")
    torch.save(np.array([[Trap(tmp_path / "ran")]]), folder / "trap-in-array.pt")
    put(folder / "trap-bare.pt", pickle.dumps(Trap(tmp_path / "ran"), 2))
    torch.save({"weight": torch.zeros(2, 2)}, folder / "model.pt")
    with h5py.File(folder / "huge.h5", "w") as file:
        file.create_dataset("features", (10**10, 12), "f4", chunks=(1, 12))
    import_features(folder, tmp_path / "store", "theirs")
    expected = {
        "empty": "no tiles",
        "nan": "NaN",
        "nan16": "dtype is float16",
        "narrow": "5 wide",
        "other-scale": "mpp is 1.0, not 0.5",
        "uneven": "4 rows of features, but 6",
        "whole-slide": "one vector",
        "locked": "not finished",
        "cut": "damaged",
        "text": "damaged",
        "model": "holds a dict",
        "huge": "limits",
        **dict.fromkeys(("trap", "trap-in-array", "trap-bare"), "could run code"),
    }
    found = reasons(tmp_path / "store")
    assert found.pop("a") is None and not (tmp_path / "ran").exists()
    assert {name: text for name, text in expected.items() if text in found[name]} == expected
    assert [path.name for path in (tmp_path / "store/theirs").iterdir()] == ["a.h5"]
    assert {record.tissue_rule for record in Store(tmp_path / "store").status()} == {None}  # nothing to retile
    assert "NaN" in import_features(folder / "nan16.h5", tmp_path / "half", "theirs").failed[0].reason


def test_a_clam_file_that_was_cut_short_is_noticed(tmp_path):
    features = clam(tmp_path)
    write_clam(tmp_path, "b", VALUES, CORNERS, SIZE)
    save_by_rows(features / "h5_files/b.h5", {"features": VALUES[:4], "coords": CORNERS[:4]})
    [failed] = import_features(features, tmp_path / "one", "x", patches=tmp_path / "results").failed
    assert "lists 6 tiles" in failed.reason
    (features / "pt_files/b.pt").unlink()
    assert "not finished" in import_features(features, tmp_path / "two", "x").failed[0].reason


@pytest.mark.parametrize("suffix", [".h5", ".pt"])
def test_a_change_to_any_row_is_noticed(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr("slidewise.engine.store.importing.matrices.BLOCK_BYTES", 1000)
    values = np.random.default_rng(0).standard_normal((100, 12)).astype(np.float32)
    corners = 256 * np.stack(np.divmod(np.arange(100), 10), 1)

    def run(**options):
        return import_features(tmp_path / f"in/a{suffix}", tmp_path / "store", "theirs", **options)

    def write():
        path = put(tmp_path / f"in/a{suffix}", b"")
        if suffix == ".pt":
            torch.save(torch.from_numpy(values), path)
        else:
            next(trident(tmp_path, values=values, corners=corners).glob("a.h5")).replace(path)

    write()
    store = run().store
    with monkeypatch.context() as patch:  # an untouched file is not read again
        patch.delattr("slidewise.engine.store.importing.matrices.Matrix.equals")
        assert run().already_done == 1
    write()
    assert run().already_done == 1

    values[97, 3] += 1  # in none of the sampled rows
    write()
    assert "--overwrite" in run().failed[0].reason
    assert not np.array_equal(store["a"].features, values)
    assert run(overwrite=True).tiles == 100
    assert np.array_equal(store["a"].features, values)


def test_nothing_is_replaced_unasked(tmp_path):
    features = trident(tmp_path)
    store = import_features(features, tmp_path / "store", "theirs").store
    trident(tmp_path, values=VALUES + 1)
    assert "--overwrite" in import_features(features, store.root, "theirs").failed[0].reason
    assert np.array_equal(store["a"].features, VALUES)
    import_features(features, store.root, "theirs", overwrite=True)
    assert np.array_equal(store["a"].features, VALUES + 1)

    before = snapshot(tmp_path / "job", "*")
    for out, name, message in (
        (features.parent, features.name, "no record of writing"),
        (features / "store", "theirs", "is inside"),
        (tmp_path / "new", "../theirs", "cannot name"),
        (tmp_path / "new", "records", "cannot name"),
    ):
        with pytest.raises(SlidewiseError, match=message):
            import_features(features, out, name)
    assert snapshot(tmp_path / "job", "*") == before
    (features.parent / "features_conch_v1").mkdir()
    with pytest.raises(SlidewiseError, match="several sets"):
        import_features(tmp_path / "job", tmp_path / "new", "theirs")


@pytest.mark.parametrize("seed", range(10))
def test_any_way_of_storing_the_rows_gives_what_h5py_reads(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("slidewise.engine.store.importing.matrices.BLOCK_BYTES", 5000)
    rng = np.random.default_rng(seed)
    count, width = (5000, 3) if seed == 0 else rng.integers(1, (700, 40)).tolist()
    values = rng.standard_normal((count, width)).astype(("<f4", "<f2", "<f8", ">f4")[seed % 4])
    layouts = ({"chunks": (1, width)}, {}, {"chunks": (1, width), "compression": "gzip"}, {"chunks": True})
    options = {"libver": "latest"} if seed % 3 == 1 else {"userblock_size": 512} if seed == 5 else {}
    with h5py.File(tmp_path / "a.h5", "w", **options) as file:
        dataset = file.create_dataset("features", values.shape, values.dtype, **layouts[seed % 5 % 4])
        parts = np.array_split(np.arange(count), min(count, 7))
        for part in (parts[number] for number in rng.permutation(len(parts))):
            dataset[part[0] : part[-1] + 1] = values[part]
            file.flush()
    stored = import_features(tmp_path / "a.h5", tmp_path / "store", "x").store["a"]
    assert np.array_equal(stored.rows[:], values.astype(np.float32))


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("layout", [{"chunks": (1, 12)}, {"chunks": (4, 5)}, {"chunks": (1, 12), "compression": "lzf"}])
def test_rows_that_were_never_written_are_not_taken_for_zeros(layout, libver, tmp_path):
    for name, written in (("half", 3), ("whole", 6)):
        with h5py.File(tmp_path / f"slides/{name}.h5", "w", libver=libver) as file:
            file.create_dataset("features", VALUES.shape, "f4", **layout)[:written] = VALUES[:written]
    with h5py.File(tmp_path / "slides/virtual.h5", "w") as file:
        parts = h5py.VirtualLayout(VALUES.shape, "f4")
        parts[:] = h5py.VirtualSource("lost.h5", "features", VALUES.shape)
        file.create_virtual_dataset("features", parts)
    store = import_features(tmp_path / "slides", tmp_path / "store", "x").store
    found = reasons(store.root)
    assert "not all of its 6 rows" in found["half"] and "other files" in found["virtual"]
    assert np.array_equal(store["whole"].features, VALUES)


@pytest.mark.parametrize("layout", ["TRIDENT", "CLAM, level 1", "STAMP 2.4"])
def test_the_clam_export_comes_back_with_its_places(layout, tmp_path, slides):
    features, options = LAYOUTS[layout](tmp_path)
    store = import_features(features, tmp_path / "store", "x", slides=slides, **options).store
    export(store, "clam", tmp_path / "out")
    back = import_features(tmp_path / "out", tmp_path / "back", "x").store["a"]
    assert np.array_equal(back.coords, CORNERS) and back.attrs["patch_size_level0"] == 256


def test_every_filter_and_byte_order_reads_as_hdf5_reads_it(tmp_path):
    filters = ({}, {"shuffle": True}, {"fletcher32": True}, {"compression": "lzf"}, {"track_order": True})
    layouts = [{}, *({"chunks": (1, 12), "maxshape": (None, 12)} | each for each in filters)]
    for number, options in enumerate(({}, {"libver": "latest"}, {"userblock_size": 512})):
        with h5py.File(path := tmp_path / f"{number}.h5", "w", **options) as file:
            for dtype, layout in product(("<f4", ">f4", ">f2", ">f8"), layouts):
                file.create_dataset(str(len(file)), data=VALUES.astype(dtype), **layout)
        put(shifted := tmp_path / f"{number}-shifted.h5", bytes(512) + path.read_bytes())
        for each in (path, shifted):
            with h5py.File(each, "r", locking=False) as file:
                assert all(np.array_equal(hdf5_matrix(each, file, name).read(), VALUES) for name in file)


def test_the_tools_chunks_are_found_where_hdf5_lists_them(tmp_path):
    values = np.ones((5000, 3), np.float32)  # enough for an index of three levels
    attributes = {"features": {f"key{number}": "text" * number for number in range(20)}}
    path = save_by_rows(tmp_path / "a.h5", {"features": values, "coords": values[:, :2]}, attributes, batch=256)
    with h5py.File(path) as file:
        for dataset in file.values():
            listed = []
            dataset.id.chunk_iter(listed.append)
            assert row_chunk_offsets(dataset).tolist() == [chunk.byte_offset for chunk in listed]


def test_the_command(tmp_path, slides):
    features = stamp(tmp_path)
    put(features / "bad.h5", "x")
    shown = run_command("import", features, "--out", tmp_path / "store", "--name", "uni", "--slides", slides)
    assert (shown.returncode, "1 done, 1 failed" in shown.stdout, "Traceback" in shown.stderr) == (1, True, False)
    assert np.array_equal(Store(tmp_path / "store")["a"].coords, CORNERS)
