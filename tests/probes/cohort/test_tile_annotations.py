"""Tiles labelled from annotations."""

import json
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import shapely
from annotation_files import aperio, asap, feature, geojson, halo, ring
from openslide import OpenSlide
from slide_files import CHUNK, write_mrxs, write_scn
from stores import h5_path, pixels, provenance, put
from stores import slide as slide_file

from slidewise.engine import SlidewiseError, Store
from slidewise.engine.core.progress import code_of
from slidewise.engine.store.records import Record
from slidewise.probes import Annotations, from_store
from slidewise.probes.cohort.aligned import Tiles
from slidewise.probes.cohort.annotations import Annotator
from slidewise.probes.cohort.dataset import Origin
from slidewise.probes.predict.geojson import Shape, write_geojson

ROW = np.array([[0, 0], [100, 0], [200, 0], [300, 0]])


@pytest.fixture
def label(tmp_path):
    """The classes of 100 px tiles, and the warnings by their code."""

    def label(text, corners=ROW, size=(400, 100), bounds=None, rename=None, **options):
        put(tmp_path / "s.xml", text)
        slide = Tiles(
            Origin("s", None, (100, 100)), [SimpleNamespace(provenance={"bounds": bounds})], [], corners, size
        )
        annotator = Annotator(Annotations(tmp_path, **options), ["s"], lambda name: (rename or {}).get(name, name))
        return annotator.label(slide), {code_of(note): note for note in annotator.notes}

    return label


@pytest.mark.parametrize("write", [geojson, asap, aperio, halo])
def test_a_tile_takes_the_class_that_covers_most_of_it(label, write):
    text = write(("a", ring(0, 140)), ("b", ring(140, 230)), ("b", ring(200, 230)))
    assert label(text) == (["a", "b", None, None], {})
    assert label(text, min_cover=0.25, background="rest")[0] == ["a", "b", "b", "rest"]


def test_nested_regions_holes_ties_and_crossed_outlines(label):
    nested = geojson(("cortex", ring(0, 400, -5, 105), ring(300, 395, 1, 99)), ("glomerulus", ring(120, 200)))
    assert label(nested)[0] == ["cortex", "glomerulus", "cortex", None]
    assert label(geojson(("a", ring(0, 50)), ("b", ring(50, 200)), ("Ignore*", ring(110, 200))))[0] == [None] * 4
    bow = [[-200, -200], [400, 300], [400, -200], [-200, 300], [-200, -200]]
    assert label(geojson(("a", bow)))[0] == ["a"] * 4


def test_ignored_regions_are_not_background_and_the_frame_is(label):
    text = geojson(("Region*", ring(0, 400)), ("a", ring(0, 200)), ("Ignore*", ring(100, 300)))
    assert label(text, background="rest")[0] == ["a", None, None, "rest"]


@pytest.mark.parametrize("exclusion", ["_2", "Exclusion"])
def test_camelyons_groups_are_merged_and_its_exclusions_are_holes(label, exclusion):
    text = asap(
        ("_0", ring(0, 30)), ("_1", ring(30, 60)), ("Tumor", ring(100, 400)),
        (exclusion, ring(200, 300)), ("None", ring(300, 400)),
    )  # fmt: skip
    merged = {"_0": "tumour", "_1": "tumour", "Tumor": "tumour"}
    classes, warnings = label(text, rename=merged, background="normal")
    assert classes == ["tumour", "tumour", "normal", None]
    assert exclusion in warnings["annotations-excluded"]
    assert "1 in s.xml" in warnings["annotations-unclassified"]
    assert label(text, rename=merged | {"None": "Exclusion"}, background="normal")[0][3] == "normal"
    assert label(text, rename=merged | {"None": "tumour", exclusion: "fat"}) == (["tumour"] * 2 + ["fat", "tumour"], {})


def test_the_options_map_and_drop_reach_annotations(tmp_path, embedder):
    embedder.embed(slide_file(tmp_path / "s.svs"), tmp_path / "store")
    row = {"top": 256, "bottom": 512}
    regions = ("_0", ring(256, 350, **row)), ("_1", ring(350, 440, **row)), ("fold", ring(512, 768, **row))
    folder = put(tmp_path / "drawn/s.xml", asap(*regions)).parent
    tiles = from_store(tmp_path / "store", annotations=folder, map={"_0": "tumour", "_1": "tumour"}, drop=["fold"])
    assert (tiles.labels.tolist(), tiles.places.table[:, 1:].tolist()) == (["tumour"], [[256, 256]])


def test_a_dropped_class_is_neither_its_surroundings_nor_background(label):
    text = geojson(("a", ring(0, 200)), ("fold", ring(110, 200)), ("fold", ring(200, 300)))
    assert label(text, rename={"fold": None}, background="rest")[0] == ["a", None, None, "rest"]


def test_unclassified_regions_are_left_out(label):
    features = [feature([ring(0, 100)], name="Annotation 3"), feature([ring(100, 200)], classification="a")]
    classes, warnings = label(json.dumps(features), background="rest")
    assert (classes, list(warnings)) == ([None, "a", "rest", "rest"], ["annotations-unclassified"])


@pytest.mark.parametrize("write", [geojson, asap, aperio])
def test_a_file_without_regions_is_never_silent(label, write):
    classes, warnings = label(write(), background="normal")
    assert (classes, list(warnings)) == (["normal"] * 4, ["annotations-empty"])
    classes, warnings = label(write(("tumour", [[0, 0], [50, 50], [100, 100], [0, 0]])), background="normal")
    assert (classes, list(warnings)) == (None, ["annotations-not-regions"])


def test_regions_off_the_slide_are_refused(label):
    with pytest.raises(SlidewiseError, match="level-0 pixels"):
        label(geojson(("a", ring(900, 999))))


@pytest.mark.parametrize(("factor", "advice"), [(1, None), (2, "multiplied by 0.5"), (0.5, "multiplied by 2")])
def test_coordinates_at_another_scale_get_a_warning(label, factor, advice):
    corners = np.mgrid[2000:3000:100, 2000:3000:100].reshape(2, -1).T
    text = geojson(("a", (np.array(ring(2100, 2700, 2200, 2900)) * factor).tolist()))
    warnings = label(text, corners, (8000, 8000))[1]
    assert advice in warnings["annotations-miss-tissue"] if advice else not warnings


def test_a_loose_box_around_the_tissue_gets_no_warning(label):
    assert label(geojson(("a", ring(0, 4000, 0, 4000))), ROW + 2000, (8000, 8000)) == (["a"] * 4, {})


@pytest.mark.parametrize(
    ("text", "classes", "warned"),
    [
        (geojson(("a", ring(0, 100))), [None, "a", None, None], False),
        (halo(("a", ring(0, 100))), [None, "a", None, None], False),
        (asap(("a", ring(100, 200))), [None, "a", None, None], False),
        (json.dumps([feature([ring(100, 200)], name="a")]), [None, "a", None, None], False),
        (geojson(("a", ring(100, 200)), origin="image"), [None, "a", None, None], False),
        (geojson(("a", ring(200, 400))), [None, None, "a", "a"], True),
    ],
    ids=["qupath", "halo", "asap", "script", "stated", "qupath-uncropped"],
)
def test_each_tool_counts_from_its_own_corner(label, text, classes, warned):
    found, warnings = label(text, bounds=(100, 0, 300, 100))
    assert (found, list(warnings)) == (classes, ["annotation-origin"] * warned)


@pytest.mark.parametrize("suffix", ["scn", "mrxs"])
def test_qupaths_frame_on_a_slide_with_scanned_bounds(tmp_path, embedder, suffix):
    path = tmp_path / f"s.{suffix}"
    if suffix == "scn":
        write_scn(path, pixels(0), (2048, 2048), (512, 256))
    else:
        across = 1024 // CHUNK
        write_mrxs(path, pixels(0), absent=[n for n in range(across**2) if min(divmod(n, across)) < 256 // CHUNK])
    with OpenSlide(path) as opened:
        x, y = (int(opened.properties[f"openslide.bounds-{axis}"]) for axis in "xy")
    assert min(x, y) == 256
    folder = put(tmp_path / "drawn/s.geojson", geojson(("a", ring(256, 512, 256, 512)))).parent

    def labelled():
        return from_store(tmp_path / "store", annotations=folder).places.table[:, 1:].tolist()

    embedder.embed(path, tmp_path / "store")
    assert labelled() == [[x + 256, y + 256]]

    stored = provenance(tmp_path / "store", "s")
    write_geojson(
        folder / "s.geojson",
        [Shape(shapely.box(x + 256, y + 256, x + 512, y + 512), "tile", "a")],
        ["a"],
        stored.pop("bounds"),
    )
    [written] = json.loads((folder / "s.geojson").read_text())["features"]
    assert shapely.geometry.shape(written["geometry"]).bounds == (256, 256, 512, 512)

    with h5py.File(h5_path(tmp_path / "store", "s"), "r+") as file:  # as version 0.2.0 stored it
        file.attrs["provenance"] = json.dumps(stored)
    assert labelled() == [[x + 256, y + 256]]

    unembedded = Tiles(Origin("s", Record("s", str(path)), (256, 256)), [], [], np.array([[x, y]]) + 256, (2048, 2048))
    assert Annotator(Annotations(folder), ["s"]).label(unembedded) == ["a"]

    embedder.embed(path, tmp_path / "masked", masks=folder)
    assert next(iter(Store(tmp_path / "masked").slides())).coords.tolist() == [[x + 256, y + 256]]

    path.unlink()
    with pytest.raises(SlidewiseError, match="scanned area of s is needed"):
        labelled()
