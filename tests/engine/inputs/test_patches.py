"""Folders of patch images."""

import shutil

import numpy as np
import pytest
from PIL import Image
from stores import pixels, provenance, put, read, reasons, served, slide, states

from slidewise.engine import Store
from slidewise.engine.core.progress import NoteObserver
from slidewise.engine.inputs import folders
from slidewise.engine.inputs.collect import collect
from slidewise.probes import from_store


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or patch(0)).save(path, **options)
    return path


def patch(number, size=(64, 64)):
    return Image.fromarray(pixels(0)[480:, 400 + 8 * number :][: size[1], : size[0]])


def taken(inputs, kind="auto"):
    """The slides, and the patches."""
    sources = collect(inputs, kind).sources
    return [source.id for source in sources if not source.patches], [name for s in sources for name in s.patches]


def rows(store):
    return [(path, row) for part in Store(store) for path, row in zip(part.paths, part.features, strict=True)]


def paths(store):
    return [path for path, _ in rows(store)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Seven patches, in parts of three."""
    monkeypatch.setattr(folders, "PATCHES_A_PART", 3)
    for number in range(7):
        save(tmp_path / f"set/{'test' if number < 2 else 'train'}/tumour/{number}.png", patch(number))
    return tmp_path / "set"


def test_what_is_taken_for_a_patch(tmp_path):
    save(tmp_path / "a.png", dpi=(72, 72))
    save(tmp_path / "b.JPG", Image.new("RGB", (2048, 8)))
    save(tmp_path / "c.tif")
    assert taken(tmp_path) == ([], ["a.png", "b.JPG", "c.tif"])
    assert collect(tmp_path).notes == ["Found 3 patch images, taken as they are."]
    assert taken(tmp_path, "slides") == (["a", "b", "c"], [])

    save(tmp_path / "large.png", Image.new("RGB", (2049, 8)))
    save(tmp_path / "scaled.png", dpi=(50_800, 50_800))
    slide(tmp_path / "tiled.tif")
    assert taken(tmp_path) == (["c", "large", "scaled", "tiled"], ["a.png", "b.JPG"])
    assert collect(tmp_path).notes == ["Found 4 slides and 2 patch images, taken as they are."]
    assert len(taken(tmp_path, "patches")[1]) == 6
    assert taken([tmp_path / "a.png", tmp_path / "c.tif"]) == (["c"], ["a.png"])


def test_parts_hold_paths_in_place_of_coords_and_shard_as_slides_do(folder, tmp_path, embedder):
    for shard in ("1/2", "2/2"):
        embedder.embed(folder, store := tmp_path / "store", shard=shard)
    assert served(store) == [f"set.part-0000{number}" for number in range(3)]
    names = read(store, "set.part-00000", "paths").tolist()
    assert names == [b"test/tumour/0.png", b"test/tumour/1.png", b"train/tumour/2.png"]
    assert Store(store)["set.part-00000"].coords is None
    assert embedder.embed(folder, store).already_done == 3

    embedder.embed(folder / "train/tumour/4.png", tmp_path / "one")
    distances = [np.abs(row - read(tmp_path / "one", "4")).max() for _, row in rows(store)]
    assert [distance < 1e-4 for distance in distances] == [number == 4 for number in range(7)]


def test_sizes_and_modes_mix_and_a_broken_patch_is_dropped_and_named(tmp_path, embedder):
    grey, clear = patch(1).convert("L"), patch(2).convert("RGBA")
    clear.putalpha(0)
    images = {
        "grey": grey,
        "grey-rgb": grey.convert("RGB"),
        "clear": clear,
        "white": Image.new("RGB", (9, 9), "white"),
        "palette": patch(3).quantize(),
        "palette-rgb": patch(3).quantize().convert("RGB"),
        "wide": patch(4, (300, 90)),
    }
    for name, image in images.items():
        save(tmp_path / f"set/{name}.png", image)
    put(tmp_path / "set/cut.png", (tmp_path / "set/wide.png").read_bytes()[:2000])
    put(tmp_path / "set/empty.jpg", b"")
    [record] = embedder.embed(tmp_path / "set", tmp_path / "store").records
    assert (record.status, record.tiles, record.dropped) == ("done", 7, 2)
    assert all(name in record.doubts[0] for name in ("cut.png", "empty.jpg"))
    assert provenance(tmp_path / "store", record.id)["dropped"] == 2
    found = dict(rows(tmp_path / "store"))
    assert set(found) == {f"{name}.png" for name in images}
    for one, other in [("grey", "grey-rgb"), ("clear", "white"), ("palette", "palette-rgb")]:
        assert np.allclose(found[f"{one}.png"], found[f"{other}.png"], atol=1e-4)
    assert not np.allclose(found["grey.png"], found["palette.png"], atol=1e-4)


def assert_same_as_a_new_store(folder, store, embedder):
    embedder.embed(folder, fresh := store.with_name("fresh"))
    assert sorted(paths(store)) == sorted(taken(folder)[1])
    assert set(states(store).values()) == {"done"}
    expected = dict(rows(fresh))
    assert all(np.allclose(row, expected[path], atol=1e-4) for path, row in rows(store))
    shutil.rmtree(fresh)


@pytest.mark.parametrize(("change", "new"), [("added", 1), ("removed", 0), ("relabelled", 5), ("both", 1)])
def test_a_changed_folder_embeds_only_what_is_new(folder, tmp_path, embedder, change, new):
    embedder.embed(folder, store := tmp_path / "store")
    before = {path.read_bytes() for path in store.rglob("*.h5")}
    if change in ("added", "both"):
        save(folder / "test/tumour/00.png", patch(9))
    if change in ("removed", "both"):
        (folder / "train/tumour/3.png").unlink()
    if change == "relabelled":
        (folder / "train/tumour").rename(folder / "train/normal")
    report = embedder.embed(folder, store)
    assert (report.tiles, report.failed) == (new, [])
    assert_same_as_a_new_store(folder, store, embedder)
    assert before <= {path.read_bytes() for path in store.rglob("*.h5")}  # in use, or in replaced/
    assert embedder.embed(folder, store).tiles == 0


def test_an_edited_patch_needs_overwrite_and_is_embedded_alone(folder, tmp_path, embedder):
    embedder.embed(folder, store := tmp_path / "store")
    save(folder / "train/tumour/3.png", patch(9))
    assert [record.id for record in embedder.embed(folder, store).failed] == ["set.part-00001"]
    heard = []
    assert len(list(Store(store).slides(observer=NoteObserver(heard.append)))) == 2
    assert [(warning.code, "set.part-00001 (its source has" in warning) for warning in heard] == [("left-out", True)]
    assert embedder.embed(folder, store, overwrite=True).tiles == 1
    assert_same_as_a_new_store(folder, store, embedder)


def test_shards_agree_on_the_parts_whatever_is_added_and_removed(folder, tmp_path, embedder):
    rng = np.random.default_rng(0)
    store = tmp_path / "store"
    for turn in range(4):
        for shard in rng.permutation(3):
            assert not embedder.embed(folder, store, shard=f"{shard}/3").failed
        assert_same_as_a_new_store(folder, store, embedder)
        for path in rng.choice(sorted(folder.rglob("*.png")), 4, replace=False):
            path.unlink()
        for number in range(5):
            save(folder / f"{rng.choice(['a', 'z'])}/{turn}{number}.png", patch(10 + 5 * turn + number))


def test_an_unreadable_patch_stays_in_its_part(folder, tmp_path, embedder):
    put(folder / "train/tumour/3.png", b"broken")
    embedder.embed(folder, store := tmp_path / "store")
    save(folder / "a.png", patch(9))
    report = embedder.embed(folder, store)
    assert (report.tiles, report.already_done, report.failed) == (1, 3, [])


def test_a_probe_scores_every_patch_of_a_grown_folder(tmp_path, embedder, monkeypatch):
    """As with 3,000 patches of five classes in parts of 2,048, at a twentieth of the size."""
    monkeypatch.setattr(folders, "PATCHES_A_PART", 102)
    for number in range(150):
        save(tmp_path / f"set/{'abcde'[number // 30]}/{number}.png", patch(number % 60, (32 + number // 60, 32)))
    embedder.embed(tmp_path / "set", store := tmp_path / "store")
    save(tmp_path / "set/e/new.png", patch(61))
    assert embedder.embed(tmp_path / "set", store).tiles == 1
    dataset = from_store(store)
    assert (len(dataset.labels.codes), dataset.labels.names) == (151, tuple("abcde"))


def test_a_folder_that_was_moved_and_shrunk_keeps_no_surplus_part(folder, tmp_path, embedder):
    embedder.embed(folder, store := tmp_path / "store")
    moved = shutil.move(folder, tmp_path / "moved/set")
    (moved / "test/tumour/0.png").unlink()
    embedder.embed(moved, store, overwrite=True)
    assert sorted(paths(store)) == taken(moved)[1]


def test_patches_that_come_back_are_served_again(folder, tmp_path, embedder):
    embedder.embed(folder, store := tmp_path / "store")
    (folder / "train").rename(tmp_path / "away")
    embedder.embed(folder, store)
    (tmp_path / "away").rename(folder / "train")
    assert not embedder.embed(folder, store).failed
    assert_same_as_a_new_store(folder, store, embedder)


def test_two_folders_keep_apart_unless_they_share_a_name_or_are_copies(folder, tmp_path, embedder):
    embedder.embed([folder / "train", folder / "test"], store := tmp_path / "store")
    assert served(store) == ["test.part-00000", "train.part-00000", "train.part-00001"]
    embedder.embed(shutil.copytree(folder / "test", tmp_path / "val"), store)
    assert "duplicate of test.part-00000" in reasons(store)["val.part-00000"]
    sources = collect([folder / "train/tumour", folder / "test/tumour"]).sources
    assert sum("would share the id tumour.part-00000" in (source.problem or "") for source in sources) == 2
