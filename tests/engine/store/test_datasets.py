"""The torch datasets and stored tiles' pictures, against OpenSlide and Pillow."""

import pickle

import numpy as np
import pytest
import torch
from openslide import OpenSlide
from PIL import Image
from slide_files import corrupt_chunks
from stores import put, read, slide
from torch.utils.data import DataLoader

from slidewise.engine import BagDataset, Settings, SlidewiseError, Store, TileDataset
from slidewise.engine.core.progress import NoteObserver

SETTINGS = Settings(tile=96)


@pytest.fixture
def store(tmp_path, embedder):
    slide(tmp_path / "slides/a.svs", mpp=0.25)
    slide(tmp_path / "slides/b.svs", 1, mpp=0.125)  # read from level 1
    return embedder.embed(tmp_path / "slides", tmp_path / "store", SETTINGS).store


def with_openslide(path, stored, row, size, resampling=Image.Resampling.BICUBIC):
    level = int(stored.attrs["level"])
    with OpenSlide(path) as opened:
        side = round(stored.attrs["patch_size_level0"] / opened.level_downsamples[level])
        region = opened.read_region(stored.coords[row].tolist(), level, (side, side))
    return np.asarray(region.convert("RGB").resize((size, size), resampling))


@pytest.mark.parametrize(("size", "interpolation"), [(None, "bicubic"), (70, "bilinear")])
def test_tiles_have_the_pixels_of_openslide_and_pillow(store, tmp_path, size, interpolation):
    dataset = TileDataset.from_store(store, size=size, interpolation=interpolation)
    assert [(item["slide"], item["row"]) for item in dataset] == [(s.id, row) for s in store for row in range(len(s))]
    for item in (dataset[0], dataset[5], dataset[-1]):
        stored = store[item["slide"]]
        path = tmp_path / f"slides/{stored.id}.svs"
        expected = with_openslide(path, stored, item["row"], size or 96, Image.Resampling[interpolation.upper()])
        assert item["image"].dtype == torch.uint8 and np.array_equal(item["image"].permute(1, 2, 0), expected)
        assert [item["x"], item["y"]] == stored.coords[item["row"]].tolist()
        if size is None:
            assert np.array_equal(store.tile_image(stored.id, item["row"]), expected)


def test_real_tiles_have_the_pixels_of_openslide_and_pillow(real_data, tmp_path, embedder):
    path = real_data / "slides/CMU-1-Small-Region.svs"
    [stored] = embedder.embed(path, tmp_path / "store").store
    for row, item in enumerate(TileDataset.from_store(tmp_path / "store", size=224, transform=np.asarray)):
        assert np.array_equal(item["image"], with_openslide(path, stored, row, 224))


def test_slides_give_the_tiles_that_embed_cuts_also_in_workers(store, tmp_path):
    put(tmp_path / "slides/broken.svs", "x")
    slide(tmp_path / "slides/glass.svs", "glass")
    heard = []
    dataset = TileDataset.from_slides(tmp_path / "slides", SETTINGS, observer=NoteObserver(heard.append))
    assert set(dataset.left_out) == {"broken", "glass"} and "Left out 2 slides" in heard[0]
    expected = torch.stack([item["image"] for item in TileDataset.from_store(store)])
    assert torch.equal(dataset[0]["image"], expected[0])  # the workers now inherit an open slide
    assert torch.equal(torch.cat([batch["image"] for batch in DataLoader(dataset, 4, num_workers=2)]), expected)
    assert torch.equal(pickle.loads(pickle.dumps(dataset))[3]["image"], expected[3])  # as for spawned workers


def test_no_tile_comes_from_a_changed_or_damaged_slide(store, tmp_path):
    dataset = TileDataset.from_store(store, slide_ids=["a"])
    corrupt_chunks(tmp_path / "slides/a.svs", range(25))
    with pytest.raises(SlidewiseError, match=r"tile of a at \d+, \d+ is damaged"):
        dataset[0]
    slide(tmp_path / "slides/a.svs", 2, mpp=0.25)
    for call in (lambda: TileDataset.from_store(store), lambda: store.tile_image("a", 0)):
        with pytest.raises(SlidewiseError, match="has changed"):
            call()
    with pytest.raises(SlidewiseError, match="no row 999"):
        store.tile_image("b", 999)


def test_a_patch_has_its_own_picture(tmp_path, embedder, kidney):
    (tmp_path / "set/x").mkdir(parents=True)
    Image.fromarray(kidney[700:764, 700:780]).save(tmp_path / "set/x/1.png")
    [part] = embedder.embed(tmp_path / "set", tmp_path / "store").store
    assert np.array_equal(Store(tmp_path / "store").tile_image(part.id, 0), kidney[700:764, 700:780])


def test_bags_are_the_stored_rows_and_samples_follow_torchs_seed(store):
    bags = list(DataLoader(BagDataset(store, slide_ids=["b", "a"]), batch_size=None, num_workers=2))
    assert [bag["slide"] for bag in bags] == ["b", "a"]
    for bag in bags:
        assert np.array_equal(bag["features"], read(store.root, bag["slide"]))
        assert np.array_equal(bag["coords"], read(store.root, bag["slide"], "coords"))

    sampled = BagDataset(store, max_tiles=4)
    torch.manual_seed(0)
    first, second = sampled[0], sampled[0]
    torch.manual_seed(0)
    assert torch.equal(sampled[0]["rows"], first["rows"]) and not torch.equal(first["rows"], second["rows"])
    assert np.array_equal(first["features"], read(store.root, "a")[first["rows"]]) and len(first["rows"].unique()) == 4
    assert np.array_equal(first["coords"], read(store.root, "a", "coords")[first["rows"]])
