"""What a rerun takes for done. Stale features are never served, and finished work is never lost."""

import shutil

import numpy as np
import pytest
from conftest import QUICK_ENCODER
from stores import h5_path, provenance, put, read, reasons, served, slide, slide_bytes, snapshot, states

from slidewise.engine import Embedder, Observer, Runtime, Settings, SlidewiseError, Store, export
from slidewise.engine.inputs.collect import collect
from slidewise.engine.pipeline.plan import Plan
from slidewise.engine.pipeline.task import Request


@pytest.fixture(scope="module")
def pair():
    with Embedder([QUICK_ENCODER, "timm:test_efficientnet@random"], Runtime(device="cpu")) as warm:
        yield warm


@pytest.fixture
def folder(tmp_path):
    slide(tmp_path / "in/a.svs")
    slide(tmp_path / "in/b.svs", 1)
    return tmp_path / "in"


@pytest.fixture
def store(tmp_path, folder, embedder):
    embedder.embed(folder, tmp_path / "store")
    return tmp_path / "store"


def plan_only(inputs, store, overwrite=False, **changes):
    """A run that is killed before its first slide."""
    made = provenance(store, "b")
    plan = Plan(Store(store), Request(Settings(), overwrite=overwrite), {made["encoder"]: made["settings"] | changes})
    plan.register(sources := collect(inputs).sources)
    for source in sources:
        plan.add(source)


def twin(path, last):
    """Slides with one fingerprint and different bytes."""
    return put(path, slide_bytes(2, 0.5) + bytes(2_000_000) + bytes([last]) + bytes(10_000))


def test_a_rerun_does_only_what_is_missing(folder, store, embedder):
    slide(folder / "glass.svs", "glass")
    embedder.embed(folder, store)
    before = snapshot(store, "*")
    report = embedder.embed(folder, store, overwrite=True)
    assert (report.already_done, report.tiles, snapshot(store, "*")) == (2, 0, before)

    features = read(store, "b")
    h5_path(store, "b").unlink()
    assert states(store) == {"a": "done", "b": "pending", "glass": "empty"}
    assert embedder.embed(folder, store).tiles == len(features)
    assert np.array_equal(read(store, "b"), features)


def test_a_moved_archive_is_not_embedded_again(folder, store, tmp_path, embedder):
    before = snapshot(store)
    shutil.copytree(folder, tmp_path / "moved", copy_function=shutil.copyfile)
    shutil.rmtree(folder)
    assert embedder.embed(tmp_path / "moved", store).already_done == 2
    assert snapshot(store) == before
    assert Store(store).record("a").source == str(tmp_path / "moved/a.svs")


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"settings": Settings(mpp=1.0)}, "mpp is 0.5, not 1.0"),
        ({"settings": Settings(tile=224, overlap=8)}, "tile is 256, not 224; overlap is 0, not 8"),
        ({"settings": Settings(min_tissue=0.5), "overwrite": True}, "min_tissue is 0.25, not 0.5"),
        ({"masks": "."}, r"tissue is rule \d+, not masks"),
    ],
)
def test_other_settings_are_refused_with_the_difference(folder, store, embedder, options, difference):
    before = snapshot(store, "*")
    with pytest.raises(SlidewiseError, match=difference):
        embedder.embed(folder, store, **options)
    assert snapshot(store, "*") == before


def test_other_weights_under_the_same_name_are_refused(folder, store):
    with pytest.raises(SlidewiseError, match=f"weights_hash is {provenance(store, 'a')['weights_hash']}, not 0123"):
        plan_only(folder, store, weights_hash="0123")


def test_a_replaced_slide_is_neither_served_nor_overwritten_unasked(folder, store, tmp_path, embedder):
    before, old = snapshot(store), read(store, "a")
    slide(folder / "a.svs", 2)
    [failed] = embedder.embed(folder, store).failed
    assert failed.reason.startswith("its source has changed since it was embedded; --overwrite")
    assert (states(store), served(store), snapshot(store)) == ({"a": "failed", "b": "done"}, ["b"], before)
    assert export(store, "stamp", tmp_path / "stamp") == 1
    with pytest.raises(SlidewiseError, match="out of date"):
        Store(store)["a"]

    slide(folder / "a.svs")
    assert embedder.embed(folder, store).already_done == 2

    embedder.embed(slide(folder / "a.svs", 2), tmp_path / "fresh")
    assert embedder.embed(folder, store, overwrite=True).already_done == 1
    assert np.array_equal(Store(store)["a"].features, read(tmp_path / "fresh", "a"))
    assert not np.array_equal(read(store, "a"), old)


def test_an_overwrite_that_is_killed_serves_nothing_stale(folder, store):
    slide(folder / "a.svs", 2)
    plan_only(folder, store, overwrite=True)
    assert (states(store), served(store)) == ({"a": "pending", "b": "done"}, ["b"])


@pytest.mark.parametrize(("variant", "status"), [("glass", "empty"), (None, "failed"), (1, "failed")])
def test_a_slide_replaced_by_glass_rubbish_or_a_copy_keeps_no_features_in_use(folder, store, embedder, variant, status):
    put(folder / "a.svs", slide_bytes(variant, 0.5) if variant else "rubbish")
    for _ in range(2):
        embedder.embed(folder, store, overwrite=True)
        assert (states(store), served(store)) == ({"a": status, "b": "done"}, ["b"])


def test_two_slides_that_swap_names_swap_features(folder, store, embedder):
    features = read(store, "a")
    slide(folder / "a.svs", 1)
    slide(folder / "b.svs", 0)
    assert not embedder.embed(folder, store, overwrite=True).failed
    assert np.array_equal(Store(store)["b"].features, features)


def test_adding_an_encoder_leaves_the_first_alone(folder, store, pair):
    before, [first] = snapshot(store), Store(store).encoders
    pair.embed(folder, store)
    [second] = set(Store(store).encoders) - {first}
    assert before.items() < snapshot(store).items()
    assert served(store, first) == served(store, second) == ["a", "b"]
    assert np.array_equal(Store(store).slide("a", first).coords, Store(store).slide("a", second).coords)
    with pytest.raises(SlidewiseError, match="Name an encoder"):
        served(store)


@pytest.mark.parametrize("change", ["source", "scale"])
def test_an_encoder_left_out_of_an_overwrite_is_out_of_date(folder, store, embedder, pair, change):
    [first] = Store(store).encoders
    pair.embed(folder, store)
    [second] = set(Store(store).encoders) - {first}
    inputs = slide(folder / "a.svs", 2) if change == "source" else put(folder / "m.csv", "path,mpp\na.svs,0.4")
    embedder.embed(inputs, store, overwrite=True)
    assert (served(store, first), served(store, second)) == (["a", "b"], ["b"])
    assert (states(store, first)["a"], states(store, second)["a"]) == ("done", "failed")
    kept = snapshot(store / first)
    pair.embed(folder, store, overwrite=True)
    assert (served(store, second), snapshot(store / first)) == (["a", "b"], kept)
    assert np.array_equal(Store(store).slide("a", first).coords, Store(store).slide("a", second).coords)


def test_a_manifests_scale_holds_until_a_manifest_withdraws_it(folder, store, embedder):
    manifest = put(folder / "m.csv", "path,patient_id,mpp\na.svs,P1,0.4\nb.svs,P2,0.5")
    embedder.embed(manifest, store)
    assert "embedded as 0.5 µm/px, and is now said to be 0.4" in reasons(store)["a"]
    assert served(store) == ["b"]
    embedder.embed(manifest, store, overwrite=True)
    assert embedder.embed(folder, store).already_done == 2
    assert (provenance(store, "a")["slide_mpp"], Store(store).record("a").patient) == ([0.4, 0.4], "P1")

    embedder.embed(put(manifest, "path,mpp\na.svs,"), store)
    assert served(store) == ["b"]
    embedder.embed(manifest, store, overwrite=True)
    assert Store(store)["a"].provenance["slide_mpp"] == [0.5, 0.5]


def test_another_slide_mpp_outdates_only_the_slides_that_used_it(folder, store, embedder):
    slide(folder / "c.svs", 2, mpp="unknown")
    assert [record.id for record in embedder.embed(folder, store).failed] == ["c"]
    embedder.embed(folder, store, slide_mpp=0.5)
    assert embedder.embed(folder, store).already_done == 3
    embedder.embed(folder, store, slide_mpp=0.25)
    assert served(store) == ["a", "b"]


@pytest.mark.parametrize("keep", [0, 0.5, 0.99])
def test_a_damaged_feature_file_is_reported_and_redone_on_request(folder, store, embedder, keep):
    features, whole = read(store, "a"), h5_path(store, "a").read_bytes()
    put(h5_path(store, "a"), whole[: int(keep * len(whole))])
    assert "not a readable Slidewise feature file" in reasons(store)["a"]
    with pytest.raises(SlidewiseError, match="not a readable"):
        served(store)
    assert [record.id for record in embedder.embed(folder, store).failed] == ["a"]
    embedder.embed(folder, store, overwrite=True)
    assert np.array_equal(Store(store)["a"].features, features)


def test_a_source_out_of_reach_costs_no_finished_work(folder, store, tmp_path, embedder):
    manifest = put(folder / "m.csv", "path\na.svs\nb.svs")
    (folder / "a.svs").rename(tmp_path / "away.svs")
    assert [record.id for record in embedder.embed(manifest, store, overwrite=True).failed] == ["a"]
    embedder.embed(folder, store, overwrite=True)
    assert (states(store), served(store)) == ({"a": "done", "b": "done"}, ["a", "b"])
    (tmp_path / "away.svs").rename(folder / "a.svs")
    assert embedder.embed(manifest, store).already_done == 2


def test_a_failure_stays_listed_until_its_own_manifest_is_mended(folder, store, embedder):
    embedder.embed(manifest := put(folder / "one.csv", "path\ntypo.svs"), store)
    embedder.embed(put(folder / "two.csv", "path\nb.svs"), store)
    assert states(store)["typo"] == "failed"
    embedder.embed(put(manifest, "path\na.svs"), store)
    assert states(store) == {"a": "done", "b": "done"}


@pytest.mark.parametrize("overwrite", [False, True])
def test_another_archives_slide_does_not_take_a_stored_id(store, tmp_path, embedder, overwrite):
    before = snapshot(store)
    [failed] = embedder.embed(other := slide(tmp_path / "other/a.svs", 2).parent, store, overwrite=overwrite).failed
    assert f"belongs to another slide in this store, {tmp_path / 'in/a.svs'}" in failed.reason
    assert (states(store), snapshot(store)) == ({"a": "done", "b": "done", failed.id: "failed"}, before)
    embedder.embed(put(other / "m.csv", "path,slide_id\na.svs,c"), store)
    assert states(store) == dict.fromkeys("abc", "done")


def test_a_copy_is_reported_once_and_not_stored(folder, store, embedder):
    for name, variant in [("0", 0), ("c", 2), ("d", 2), ("e", "glass"), ("f", "glass")]:
        slide(folder / f"{name}.svs", variant)
    observer, heard = Observer(), []
    observer.settled = heard.append
    for _ in range(2):
        embedder.embed(folder, store, observer=observer)
        assert {name: why for name, why in reasons(store).items() if why} == {
            "0": "it is a duplicate of a, and is not stored twice",
            "d": "it is a duplicate of c, and is not stored twice",
            "e": "no tissue was found",
            "f": "no tissue was found (a copy of e)",
        }
    assert sorted(record.id for record in heard if record.status == "failed") == ["0", "0", "d", "d"]
    assert sorted(path.stem for path in snapshot(store)) == ["a", "b", "c"]


def test_equal_fingerprints_alone_make_no_duplicate(folder, store, tmp_path, embedder):
    twin(folder / "c.svs", 1)
    embedder.embed(folder, store)
    moved = folder.rename(tmp_path / "moved")
    twin(moved / "0.svs", 2)
    twin(moved / "d.svs", 2)
    for _ in range(2):
        embedder.embed(moved, store)
        assert (served(store), reasons(store)["d"][:22]) == (["0", "a", "b", "c"], "it is a duplicate of 0")
    assert provenance(store, "0")["fingerprint"] == provenance(store, "c")["fingerprint"]


@pytest.mark.parametrize("loss", ["file", "content", "record"])
def test_a_copy_that_cannot_be_compared_is_not_stored(folder, store, tmp_path, embedder, loss):
    if loss == "content":
        slide(folder / "a.svs", 2)
    else:
        (folder / "a.svs" if loss == "file" else store / "records/a.json").unlink()
    embedder.embed(copy := slide(tmp_path / "copy.svs"), store)
    assert "looks like a duplicate of a" in reasons(store)["copy"]
    h5_path(store, "a").unlink()
    embedder.embed(copy, store)
    assert served(store) == ["b", "copy"]


def test_copies_that_two_jobs_stored_at_once_are_served_once_after_a_rerun(folder, store, tmp_path, embedder):
    embedder.embed(slide(folder / "c.svs"), tmp_path / "other")
    shutil.copytree(tmp_path / "other", store, dirs_exist_ok=True)
    for _ in range(2):
        embedder.embed(folder, store)
        assert (served(store), states(store)["c"]) == (["a", "b"], "failed")
