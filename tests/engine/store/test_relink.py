"""`relink` finds moved slides by their content, and changes nothing but their records."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import stores
from bag_stores import invoke
from PIL import Image

from slidewise.cli import view
from slidewise.engine import SlidewiseError, relink
from slidewise.engine.inputs.fingerprint import WINDOW_BYTES, fingerprint
from slidewise.engine.inputs.remote import RemoteSlide
from slidewise.engine.inputs.source import Source
from slidewise.engine.store.records import write_record
from slidewise.engine.store.sources import checked_source


@pytest.fixture
def store(tmp_path, embedder):
    for variant, name in enumerate("abc"):
        stores.slide(tmp_path / "old" / f"{name}.svs", variant)
    manifest = stores.put(
        tmp_path / "old" / "slides.csv", "path,slide_id,patient_id\na.svs,1,P\nb.svs,2,P\nc.svs,3,Q\n"
    )
    return embedder.embed(manifest, tmp_path / "store").store


def test_moved_and_renamed_slides_keep_their_ids_patients_and_features(store, tmp_path):
    features = stores.snapshot(store.root)
    (tmp_path / "new" / "deeper").mkdir(parents=True)
    (tmp_path / "old" / "a.svs").rename(tmp_path / "new" / "deeper" / "b.svs")  # under the other's name
    (tmp_path / "old" / "b.svs").rename(tmp_path / "away.svs")
    stores.slide(tmp_path / "new" / "stranger.svs", 5)
    result = invoke(view.relink, store.root, tmp_path / "new")
    assert result.exit_code == 1 and "Relinked 1 slide." in result.output and "same content: 2." in result.output
    assert checked_source(store.record("1")).path == tmp_path / "new" / "deeper" / "b.svs"

    relinked = relink(store, tmp_path)
    assert (relinked.moved, relinked.unchanged, relinked.missing) == (["2"], ["1", "3"], [])
    assert {record.id: record.patient for record in store.status()} == {"1": "P", "2": "P", "3": "Q"}
    assert stores.snapshot(store.root) == features and set(stores.states(store.root).values()) == {"done"}
    with pytest.raises(SlidewiseError, match="does not exist"):
        relink(store, tmp_path / "typo")


def test_a_copy_is_taken_only_if_the_original_is_not_named_too(store, tmp_path):
    shutil.copytree(tmp_path / "old", tmp_path / "copy")
    assert relink(store, [tmp_path / "copy", tmp_path / "old"]).moved == []
    assert relink(store, tmp_path / "copy").moved == ["1", "2", "3"]


def test_a_slide_never_takes_the_file_of_another_with_its_fingerprint_and_name(store, tmp_path):
    for name in "12":
        content = bytearray(100 * WINDOW_BYTES)
        content[WINDOW_BYTES] = int(name)  # between two of the windows that are sampled
        path = stores.put(tmp_path / "old" / f"case{name}" / "scan.svs", bytes(content))
        record = replace(store.record(name), source=str(path), fingerprint=fingerprint(Source(name, path)))
        write_record(store.record_path(name), record)
    assert store.record("1").fingerprint == store.record("2").fingerprint
    (tmp_path / "new").mkdir()
    (tmp_path / "old" / "case2").rename(tmp_path / "new" / "case2")
    assert relink(store, tmp_path / "new").moved == ["2"]
    (tmp_path / "old" / "case1").rename(tmp_path / "new" / "unnamed")
    assert relink(store, tmp_path / "new").missing == ["1"]


def test_a_slide_in_a_bucket_is_recorded_by_its_url(store, monkeypatch):
    remote = RemoteSlide("s3://bucket/a.svs", fingerprint=store.record("1").fingerprint)
    listed = SimpleNamespace(sources=[Source("a", Path("a.svs"), remote=remote)])
    monkeypatch.setitem(relink.__globals__, "collect", lambda *_: listed)
    assert relink(store, remote.url).moved == ["1"] and store.record("1").source == remote.url
    assert relink(store, remote.url).unchanged == ["1"]


def test_a_folder_of_patches_is_relinked(tmp_path, embedder):
    (tmp_path / "patches" / "tubule").mkdir(parents=True)
    Image.fromarray(stores.pixels(0)[400:464, 400:464]).save(tmp_path / "patches" / "tubule" / "0.png")
    store = embedder.embed(tmp_path / "patches", tmp_path / "store").store
    (tmp_path / "patches").rename(tmp_path / "renamed")
    assert relink(store, tmp_path / "renamed").moved == ["patches.part-00000"]
    assert store.record("patches.part-00000").source == str(tmp_path / "renamed")
