"""Stores whose tiles an older tissue rule chose: they take new slides and encoders, and `retile` updates them."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace

import h5py
import numpy as np
import pytest
from conftest import QUICK_ENCODER
from stores import served, slide, snapshot, states
from typer.testing import CliRunner

from slidewise.cli.main import make_app
from slidewise.engine import Embedder, Runtime, SlidewiseError, Store, retile
from slidewise.engine.core.progress import code_of
from slidewise.engine.pipeline import retile as retiling
from slidewise.engine.store.records import write_record
from slidewise.engine.tissue.rule import RULE_VERSION
from slidewise.probes.search import Archive, build_index

OLD = RULE_VERSION - 1


@pytest.fixture(scope="module")
def pair():
    with Embedder([QUICK_ENCODER, "timm:test_efficientnet@random"], Runtime(device="cpu")) as warm:
        yield warm


@pytest.fixture
def warm_retile(monkeypatch, pair, embedder):
    """`retile` with the workers that are already running, in place of new ones."""

    def reuse(specs, runtime, ray):
        return nullcontext(next(each for each in (pair, embedder) if sorted(each.specs) == sorted(specs)))

    monkeypatch.setattr(retiling, "Embedder", reuse)
    return retile


def age(path, rows):
    """Rewrite a feature file as an older rule, which kept only `rows`, would have written it."""
    with h5py.File(path) as file:
        attrs, of_coords = dict(file.attrs), dict(file["coords"].attrs)
        features, coords = file["features"][rows], file["coords"][rows]
    provenance = json.loads(attrs["provenance"]) | {"tiles": len(coords)}
    provenance["settings"]["tissue"] = f"rule {OLD}"
    with h5py.File(path, "w") as file:
        file.attrs.update(attrs | {"provenance": json.dumps(provenance)})
        file["features"] = features
        file.create_dataset("coords", data=coords).attrs.update(of_coords)


def old_store(tmp_path, embedder):
    """The older rule missed two tiles of `a`, and gave `b` today's tiles. `fresh` is the store of today's rule."""
    slide(tmp_path / "in/a.svs")
    slide(tmp_path / "in/b.svs", 1)
    embedder.embed(tmp_path / "in", tmp_path / "fresh")
    store = Store(shutil.copytree(tmp_path / "fresh", tmp_path / "store"))
    for name, rows in (("a", slice(2, None)), ("b", slice(None))):
        for encoder in store.encoders:
            age(store.features_path(encoder, name), rows)
        write_record(store.record_path(name), replace(store.record(name), tissue_rule=None))
    return store


def rules(store):
    return {record.id: record.tissue_rule for record in store.status()}


def assert_as_fresh(store):
    fresh = Store(store.root.with_name("fresh"))
    for encoder in fresh.encoders:
        for expected in fresh.slides(encoder):
            found = store.slide(expected.id, encoder)
            assert np.array_equal(found.coords, expected.coords)
            assert np.allclose(found.features, expected.features, atol=1e-4)


def test_an_old_store_resumes_takes_new_slides_and_counts_its_old_ones(tmp_path, embedder):
    store = old_store(tmp_path, embedder)
    before = snapshot(store.root)
    slide(tmp_path / "in/c.svs", 2)
    report = embedder.embed(tmp_path / "in", store.root)
    assert (report.already_done, served(store.root)) == (2, ["a", "b", "c"])
    assert before.items() < snapshot(store.root).items()
    assert rules(store) == {"a": OLD, "b": OLD, "c": RULE_VERSION}
    assert (store["a"].focus, store["a"].tissue_share) == (None, None)
    assert "mixed-tissue-rules" in map(code_of, store.warnings())
    assert "mixed-tissue-rules" not in map(code_of, store.warnings(["a", "b"]))
    assert "older tissue rule: 2 slides" in CliRunner().invoke(make_app(), ["status", str(store.root)]).stdout


def test_a_new_encoder_takes_the_old_tiles(tmp_path, embedder, pair, warm_retile):
    store = old_store(tmp_path, embedder)
    [first] = store.encoders
    pair.embed(tmp_path / "in", store.root)
    pair.embed(tmp_path / "in", tmp_path / "fresh")
    [second] = set(store.encoders) - {first}
    assert np.array_equal(store.slide("a", second).coords, store.slide("a", first).coords)
    expected = Store(tmp_path / "fresh").slide("a", second).features[2:]
    assert np.allclose(store.slide("a", second).features, expected, atol=1e-4)
    assert [record.tissue_rule for record in store.status(second)] == [OLD, OLD]
    warm_retile(store)
    assert_as_fresh(store)


def test_retile_embeds_only_the_slides_whose_tiles_change(tmp_path, embedder):
    store = old_store(tmp_path, embedder)
    kept = snapshot(store.root, "b.h5")
    done = CliRunner().invoke(make_app(), ["retile", str(store.root), "--device", "cpu"])
    assert (done.exit_code, "Embedded again: 1. Same tiles as before: 1." in done.stdout) == (0, True)
    assert_as_fresh(store)
    assert snapshot(store.root, "b.h5") == kept
    embedder.embed(tmp_path / "in", store.root)
    assert rules(store) == {"a": RULE_VERSION, "b": RULE_VERSION}
    assert retile(store).records == []


def test_readers_and_the_index_notice_a_redone_file(tmp_path, embedder, warm_retile):
    store = old_store(tmp_path, embedder)
    build_index(store)
    opened = store["a"]
    missed = Store(tmp_path / "fresh")["a"]
    warm_retile(store)
    with pytest.raises(SlidewiseError, match="was replaced"):
        _ = opened.features
    [hit] = Archive(store).like_vector(missed.features[0], k=1)
    assert (hit.slide, hit.x, hit.y) == ("a", *missed.coords[0])


def test_an_interrupted_retile_loses_nothing_and_goes_on(tmp_path, pair, embedder, warm_retile):
    store = old_store(tmp_path, pair)

    def interrupted(tasks, loaded):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pair._pool, "embed", interrupted)
        patch.setattr(pair, "close", lambda: None)
        warm_retile(store)
    assert (states(store.root), rules(store)) == ({"a": "done", "b": "done"}, {"a": OLD, "b": OLD})

    # As if it had been killed between the renames of one slide's two files.
    ahead = next(name for name in store.encoders if "efficientnet" in name)
    for name in "ab":
        shutil.copy(tmp_path / f"fresh/{ahead}/{name}.h5", store.features_path(ahead, name))
    assert rules(store) == {"a": OLD, "b": OLD}
    assert not warm_retile(store).failed
    assert_as_fresh(store)
    assert rules(store) == {"a": RULE_VERSION, "b": RULE_VERSION}


def test_a_slide_that_is_gone_or_changed_keeps_its_features(tmp_path, embedder, warm_retile):
    store = old_store(tmp_path, embedder)
    before = snapshot(store.root, "*")
    (tmp_path / "in/a.svs").unlink()
    slide(tmp_path / "in/b.svs", 2)
    gone, changed = warm_retile(store).failed
    assert "no longer at" in gone.reason and "has changed" in changed.reason
    assert snapshot(store.root, "*") == before


def test_a_slide_that_the_old_rule_found_empty_is_looked_at_again(tmp_path, embedder, warm_retile):
    store = old_store(tmp_path, embedder)
    store.features_path(store.encoders[0], "a").unlink()
    write_record(store.record_path("a"), replace(store.record("a"), status="empty", tiles=0, tissue_rule=OLD))
    for shard in ("0/2", "1/2"):
        assert len(warm_retile(store, shard=shard).records) == 1
    assert_as_fresh(store)
    assert states(store.root) == {"a": "done", "b": "done"}
