"""Tissue masks that users bring."""

import json

import numpy as np
import pytest
from PIL import Image
from stores import SIDE, put, read, reasons, served, slide, snapshot, states

from slidewise.engine import SlidewiseError
from slidewise.engine.inputs.collect import collect

KEPT = [[256, 0], [512, 0], [0, 768]]  # corners of tiles, in the order of the rows


def box(x, y, side=256):
    return [[x, y], [x + side, y], [x + side, y + side], [x, y + side], [x, y]]


def polygon(*rings):
    return {"type": "Polygon", "coordinates": rings}


def feature(geometry):
    return {"type": "Feature", "geometry": geometry, "properties": {"name": "Tumeur é"}}


def picture(tissue, background, dtype=np.uint8, side=64):
    values = np.array([[background] * side] * side, dtype)
    for x, y in np.array(KEPT) * side // SIDE:
        values[y : y + side // 4, x : x + side // 4] = tissue
    return Image.fromarray(values)


POLYGONS = [polygon(box(*corner)) for corner in KEPT]
MULTI = {"type": "MultiPolygon", "coordinates": [[box(*corner)] for corner in KEPT]}


@pytest.fixture
def run(tmp_path, embedder):
    """Embed a slide of bare glass, so that only the mask can give it tiles."""
    slide(tmp_path / "in/sub/a.svs", "glass")
    (tmp_path / "masks/sub").mkdir(parents=True)

    def embed(mask=None, suffix=".png", **options):
        if isinstance(mask, Image.Image):
            mask.save(tmp_path / f"masks/sub/a{suffix}")
        elif mask is not None:
            put(tmp_path / "masks/sub/a.geojson", mask if isinstance(mask, str) else json.dumps(mask))
        [record] = embedder.embed(tmp_path / "in", tmp_path / "store", masks=tmp_path / "masks", **options).records
        return read(tmp_path / "store", "sub/a", "coords").tolist() if record.status == "done" else record.reason

    return embed


@pytest.mark.parametrize(
    ("mask", "suffix"),
    [
        (picture(255, 0), ".png"),
        (picture(1, 0, side=4), ".bmp"),
        (picture(True, False, bool), ".png"),
        (picture(256, 0, np.uint16), ".png"),
        (picture(0.5, 0, np.float32), ".tif"),
        (picture((0, 0, 9), (0, 0, 0)), ".png"),
        (picture((0, 0, 200), (0, 0, 0)).quantize(), ".png"),
        (picture((255, 255, 255, 255), (0, 0, 0, 255)), ".png"),
        (picture((255, 0, 0, 128), (255, 255, 255, 0)), ".png"),
        (picture((0, 0, 0, 255), (0, 0, 0, 0)), ".png"),
    ],
)
def test_a_picture_of_any_size_and_mode(run, mask, suffix):
    assert run(mask, suffix) == KEPT


@pytest.mark.parametrize(
    "document",
    [
        {"type": "FeatureCollection", "features": [*map(feature, POLYGONS), feature(None)]},
        [*map(feature, POLYGONS), feature({"type": "Point", "coordinates": [900, 900]})],
        feature(MULTI),
        "\ufeff" + json.dumps(MULTI),
        feature({"type": "GeometryCollection", "geometries": [MULTI]}),
        [polygon([[x, y, 0] for x, y in box(*corner)[:-1]]) for corner in KEPT],
        [*POLYGONS[:2], polygon(box(-300, 768, 556)), polygon(box(5000, 0)), polygon(box(-900, -900))],
    ],
)
def test_polygons_however_they_are_wrapped(run, document):
    assert run(document) == KEPT


@pytest.mark.parametrize(("other", "tiles"), [([], 12), ([box(256, 256)], 13), ([box(-9, -9, 2000)], 16)])
def test_a_hole_is_left_out_unless_another_polygon_covers_it(run, other, tiles):
    assert len(run([*map(polygon, other), polygon(box(0, 0, SIDE), box(256, 256, 512))])) == tiles


@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (None, "it has no mask"),
        (Image.new("L", (64, 32), 255), "not the shape of the slide"),
        (Image.new("L", (64, 64)), "no tissue was found"),
        ([], "no tissue was found"),
        (polygon(box(5000, 5000)), "must be level-0 pixels"),
        (polygon(box(0, 0, 1e300)), "far beyond any slide"),
        ({"annotations": [MULTI]}, "no GeoJSON feature"),
        (polygon([[1, 2]]), "a.geojson cannot be used"),
        ('{"type": "Poly', "a.geojson cannot be used"),
    ],
)
def test_a_mask_that_gives_no_tiles_says_why(run, mask, reason):
    assert reason in run(mask)


def test_two_masks_or_no_folder_are_refused(run, tmp_path):
    run(MULTI)
    assert "it has 2 masks" in run(picture(255, 0))
    with pytest.raises(SlidewiseError, match="does not exist"):
        collect(tmp_path / "in", masks=tmp_path / "typo")


def test_masks_may_lie_among_the_slides(tmp_path):
    slide(tmp_path / "a.tif")
    (tmp_path / "masks").mkdir()
    for folder in (tmp_path / "masks", tmp_path):
        picture(255, 0).save(folder / "a.png")
        assert [(s.id, s.mask) for s in collect(tmp_path, masks=folder).sources] == [("a", folder / "a.png")]


def test_a_changed_mask_puts_the_features_out_of_use(run, tmp_path):
    store = tmp_path / "store"
    assert run([]) == "no tissue was found"
    assert run(MULTI) == KEPT
    before = snapshot(store)
    run(POLYGONS[0])
    assert reasons(store)["sub/a"].startswith("its mask has changed")
    assert (served(store), snapshot(store)) == ([], before)
    assert run(overwrite=True) == KEPT[:1]
    (tmp_path / "masks/sub/a.geojson").unlink()
    assert "no mask" in run(overwrite=True)
    assert states(store) == {"sub/a": "done"}
