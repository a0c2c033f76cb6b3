"""A user's own scores, as a picture, GeoJSON and a layer. The store's tiles are 16 px, four to a row."""

import json

import numpy as np
import pytest
import torch
from bag_stores import put_bag
from PIL import Image

from slidewise.engine import SlidewiseError, Store
from slidewise.engine.store.layers import read_layer
from slidewise.probes import paint_scores


@pytest.fixture
def store(tmp_path):
    put_bag(tmp_path / "store", "a", np.ones((5, 3)))
    return Store(tmp_path / "store")


def colour_of(picture, row):
    side = picture.width / 4
    return np.array(picture.getpixel(((row % 4 + 0.5) * side, (row // 4 + 0.5) * side)))


def tiles_in(path):
    features = json.loads(path.read_text())["features"]
    return {tuple(np.min(each["geometry"]["coordinates"][0], 0)): each["properties"] for each in features}


def test_numbers_land_on_their_tiles(store, tmp_path):
    scores = torch.tensor([-3.0, 1.0, float("nan"), 1.0, 5.0], requires_grad=True)
    files = {"overlay": tmp_path / "a.png", "geojson": tmp_path / "a.geojson", "layer": tmp_path / "layer"}
    picture = paint_scores(store, "a", scores, **files)
    low, _, unpainted, _, high = (colour_of(picture, row) for row in range(5))
    assert low[2] > low[0] + 40 and high[0] > high[2] + 40 and unpainted.min() > 250
    assert np.array_equal(Image.open(files["overlay"]), picture)
    written = {corner: each["measurements"]["score"] for corner, each in tiles_in(files["geojson"]).items()}
    assert written == {(0, 0): -3, (16, 0): 1, (48, 0): 1, (0, 16): 5}
    assert np.array_equal(read_layer(files["layer"], store["a"]).values[:, 0], scores.detach(), equal_nan=True)


@pytest.mark.parametrize(
    "scores",
    [
        ["fat", "tumour", None, "fat", "tumour"],
        np.array([0, 1, np.nan, 0, 1]),
        [[-1, -2], [-9, -3], [np.nan, np.nan], [2, 1], [0, 4]],
    ],
)
def test_classes_by_name_by_number_or_by_their_scores(store, tmp_path, scores):
    picture = paint_scores(store, "a", scores, classes=["fat", "tumour"], geojson=tmp_path / "a.geojson")
    names = [each["classification"]["name"] for each in tiles_in(tmp_path / "a.geojson").values()]
    assert names == ["fat", "tumour", "fat", "tumour"]
    fat, tumour, _, more_fat, more_tumour = (colour_of(picture, row) for row in range(5))
    assert abs(fat - more_fat).max() < 8 and abs(tumour - more_tumour).max() < 8 and abs(fat - tumour).max() > 40


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        (np.ones(4), {}, "5 tiles"),
        (np.ones((5, 2)), {}, "Name each"),
        ([1, 2, 3, 4, np.inf], {}, "infinite"),
        ([0, 1, 2, 0, 1], {"classes": ["a", "b"]}, "score 2 in row 2"),
        (np.ones(5), {"limits": (1, 1)}, "limits"),
        (np.ones(5), {"overlay": "a.h5"}, "must end in"),
    ],
)
def test_scores_that_do_not_fit_are_refused(store, tmp_path, scores, options, message):
    with pytest.raises(SlidewiseError, match=message):
        paint_scores(store, "a", scores, layer=tmp_path / "layer", **options)
    assert not (tmp_path / "layer").exists()


def test_a_layer_is_never_shown_on_other_tiles(store, tmp_path):
    paint_scores(store, "a", {"ki67": np.arange(5), "area": np.ones((5, 1))}, limits=(0, 9), layer=tmp_path / "layer")
    layer = read_layer(tmp_path / "layer", store["a"])
    assert (layer.columns, layer.limits, layer.is_classes) == (("ki67", "area"), (0, 9), False)
    assert read_layer(tmp_path / "elsewhere", store["a"]) is None
    put_bag(store.root, "a", np.ones((6, 3)))
    with pytest.raises(SlidewiseError, match="other tiles"):
        read_layer(tmp_path / "layer", store["a"])
