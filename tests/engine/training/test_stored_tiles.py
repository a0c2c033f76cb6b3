"""Training on the tiles that a store already has."""

import shutil

import numpy as np
import pytest
from archives import write_archive
from conftest import QUICK_ENCODER
from PIL import Image

from slidewise.engine import Settings, SlidewiseError, Training, train
from slidewise.engine.training.data import members
from slidewise.engine.training.data.corpus import open_corpus

TILES = Settings(mpp=1.7, tile=48, overlap=10)


@pytest.fixture(autouse=True)
def warm_search(warm_worker, monkeypatch):
    monkeypatch.setattr(members, "Worker", lambda: warm_worker)


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    folder = write_archive(tmp_path_factory.mktemp("slides"), 3)
    (folder / "two.csv").write_text("path,patient_id\n0000.svs,p1\n0001.svs,p2\n")
    return folder


@pytest.fixture(scope="module")
def store(slides, embedder, tmp_path_factory):
    return embedder.embed(slides / "two.csv", tmp_path_factory.mktemp("store"), TILES).store


def places(member):
    tiles = member.tissue
    return sorted(tiles.lattice.grid(tiles.cells(tiles.blocks()[0])).coords.tolist())


def test_a_stores_tiles_are_taken_without_a_search(slides, store, tmp_path, monkeypatch):
    searched = open_corpus(slides, TILES)
    reused = open_corpus(slides, tiles_from=store.root)
    assert (reused.digest, reused.settings) == (searched.digest, TILES)
    assert "2 slides" in reused.notes[-1] and "lacks 0002" in reused.notes[-1]
    assert [info.patient for info in reused.sources] == ["p1", "p2", None]
    monkeypatch.setattr(members, "find_tile_map", None)
    renamed = shutil.copy(slides / "0001.svs", tmp_path / "renamed.svs")
    (member,) = open_corpus(renamed, tiles_from=store.root / store.encoders[0]).members
    assert places(member) == sorted(store["0001"].coords.tolist())


def test_a_mask_that_embed_used_still_holds(slides, embedder, tmp_path):
    (tmp_path / "masks").mkdir()
    Image.fromarray(np.tri(96, dtype=np.uint8) * 255).save(tmp_path / "masks/0000.png")
    store = embedder.embed(slides / "0000.svs", tmp_path / "store", TILES, masks=tmp_path / "masks").store
    corpus = open_corpus(slides, tiles_from=store.root)
    assert places(corpus.members[0]) == sorted(store["0000"].coords.tolist())
    assert corpus.failed.keys() == {"0001", "0002"} and "masks or regions" in corpus.failed["0001"]


def test_what_differs_from_the_store_is_refused(slides, store, tmp_path):
    with pytest.raises(SlidewiseError, match=r"no tiles with --mpp 0.5 --tile 48 \(.* has --mpp 1.7 --tile 48\)"):
        open_corpus(slides, Settings(mpp=0.5, tile=48), tiles_from=store.root)
    with pytest.raises(SlidewiseError, match="source has changed"):
        open_corpus(shutil.copy(slides / "0002.svs", tmp_path / "0000.svs"), tiles_from=store.root)
    (tmp_path / "scale.csv").write_text(f"path,mpp\n{slides}/0000.svs,0.25\n")
    with pytest.raises(SlidewiseError, match=r"embedded as 0.5 µm/px, and is now said to be 0.25"):
        open_corpus(tmp_path / "scale.csv", tiles_from=store.root)
    with pytest.raises(SlidewiseError, match="not a Slidewise store"):
        open_corpus(slides, tiles_from=slides)
    with pytest.raises(SlidewiseError, match=r"is a store.*--tiles-from"):
        open_corpus(store.root)


def test_a_run_takes_the_stores_scale_and_the_manifests_split(slides, store, tmp_path, warm_reader):
    (tmp_path / "split.csv").write_text(f"path,split\n{slides}/0000.svs,train\n{slides}/0001.svs,test\n")
    training = Training("simclr", epochs=1, batch=len(store["0000"]), size=32)
    run = train(tmp_path / "split.csv", tmp_path / "run", QUICK_ENCODER, training, tiles_from=store.root)
    assert run.tiles == len(store["0000"]) and run.verdict.helped is None
