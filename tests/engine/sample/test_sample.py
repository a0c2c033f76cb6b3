"""The synthetic sample: its files, its truth, and its care for other people's files."""

import csv
import json

import numpy as np
import openslide
import pytest
from PIL import Image, ImageDraw

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.sample.files import write_sample
from slidewise.engine.sample.kidney import draw_kidney
from slidewise.engine.tissue.rule import find_tissue

TILE_UM = 128


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    assert write_sample(folder) == sorted((folder / "slides").iterdir())
    return folder


def rows(folder):
    return list(csv.DictReader((folder / "manifest.csv").read_text().splitlines()))


def overview(path):
    """The coarsest level at 8 µm/px, and the slide's own scale."""
    with openslide.OpenSlide(path) as slide:
        assert slide.properties["openslide.vendor"] == "aperio"
        assert "synthetic" in slide.properties["openslide.comment"]
        assert slide.level_downsamples == (1, 4, 16)
        mpp = float(slide.properties["openslide.mpp-x"])
        image = slide.read_region((0, 0), 2, slide.level_dimensions[2]).convert("RGB")
    return np.asarray(image.reduce(round(0.5 / mpp))), mpp


def outlines(folder, row, mpp):
    """Each annotation's class and mask at 8 µm/px."""
    for feature in json.loads((folder / "annotations" / f"{row['slide_id']}.geojson").read_text())["features"]:
        (ring,) = feature["geometry"]["coordinates"]
        assert ring[0] == ring[-1]
        mask = Image.new("1", (200, 180))
        ImageDraw.Draw(mask).polygon((np.array(ring) * mpp / 8).ravel().tolist(), 1)
        yield feature["properties"]["classification"]["name"], np.asarray(mask)


def tile_cover(mask):
    side = TILE_UM // 8
    return np.asarray(Image.fromarray(mask.astype(np.float32)).reduce(side))


def test_each_label_comes_at_both_scales(folder):
    assert [row["slide_id"] for row in rows(folder)] == [f"synthetic-0{n}" for n in (1, 2, 3, 4)]
    assert len({row["patient_id"] for row in rows(folder)}) == 4
    pairs = {(row["label"], overview(folder / row["path"])[1]) for row in rows(folder)}
    assert pairs == {(label, mpp) for label in ("normal", "sclerotic") for mpp in (0.5, 0.25)}


def test_slides_hold_enough_tiles_and_one_has_ink(folder):
    found = [find_tissue(overview(folder / row["path"])[0], 8) for row in rows(folder)]
    assert all(60 <= (tile_cover(tissue.mask) > 0.5).sum() <= 100 for tissue in found)
    assert [tissue.removed.any() for tissue in found] == [False, True, False, False]


def test_annotations_lie_on_tissue_and_own_tiles(folder):
    for row in rows(folder):
        pixels, mpp = overview(folder / row["path"])
        tissue = find_tissue(pixels, 8).mask
        owned = dict.fromkeys(("glomerulus", "tubule", "vessel"), 0)
        for name, mask in outlines(folder, row, mpp):
            assert tissue[mask].mean() > 0.98
            owned[name] += (tile_cover(mask) > 0.5).sum()
        assert min(owned.values()) >= 3


def test_the_label_shows_in_the_glomeruli(folder):
    for row in rows(folder):
        pixels, mpp = overview(folder / row["path"])
        for name, mask in outlines(folder, row, mpp):
            if name == "glomerulus":
                assert (pixels[mask, 1].std() < 20) == (row["label"] == "sclerotic")


def test_a_rerun_gives_the_same_bytes_and_another_seed_does_not(folder, tmp_path):
    first = (folder / "slides/synthetic-01.svs").read_bytes()
    assert write_sample(tmp_path, 1, seed=1)[0].read_bytes() != first
    assert write_sample(tmp_path, 1)[0].read_bytes() == first
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 3


@pytest.mark.parametrize("name", ["manifest.csv", "slides/synthetic-02.svs", "annotations/synthetic-01.geojson"])
def test_a_users_file_stops_the_sample_before_anything_is_written(tmp_path, name):
    path, text = tmp_path / name, "path,slide_id,patient_id,label\nmine.svs,mine,p1,normal\n"
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    with pytest.raises(SlidewiseError, match=path.name):
        write_sample(tmp_path)
    assert path.read_text() == text
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]


def test_a_folder_that_cannot_be_made_gives_a_plain_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SlidewiseError, match="Cannot write"):
        write_sample(tmp_path / "file", 1)


@pytest.mark.parametrize(("width", "height", "mpp"), [(900, 700, 0.25), (1001, 803, 1.0), (150, 200, 8)])
def test_the_truth_marks_the_stained_pixels(width, height, mpp):
    drawing = draw_kidney(width, height, mpp, seed=3)
    assert drawing.pixels.shape == (height, width, 3)
    assert drawing.pixels.dtype == np.uint8
    assert drawing.tissue.shape == (height, width)
    stained = drawing.pixels[..., 1] < 210
    assert stained[drawing.tissue].mean() > 0.8
    assert stained[~drawing.tissue].mean() < 0.03


def test_a_single_pixel_can_be_drawn():
    assert draw_kidney(1, 1, 0.25, seed=0).pixels.shape == (1, 1, 3)
