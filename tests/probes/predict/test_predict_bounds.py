"""Predictions on a slide whose scanned area lies inside a larger image."""

import json

import pytest
import shapely
from annotation_files import geojson, ring
from bag_stores import read_csv
from slide_files import write_scn
from stores import pixels, put, slide

from slidewise import probes
from slidewise.probes.predict import Reading, predict


@pytest.mark.slow
def test_qupaths_region_comes_back_as_tiles_in_the_same_place(tmp_path, embedder):
    embedder.embed([slide(tmp_path / f"in/{n}.svs", n) for n in range(4)], tmp_path / "store")
    labels = put(tmp_path / "labels.csv", "slide_id,label\n0,a\n1,b\n2,a\n3,b\n")
    probes.evaluate(probes.from_store(tmp_path / "store", labels), tmp_path / "run", [probes.Linear(draws=1)])
    write_scn(tmp_path / "s.scn", pixels(0), (2048, 2048), (512, 256))
    put(tmp_path / "drawn/s.geojson", geojson(("a", ring(256, 512, 256, 512)), ("b", ring(512, 768, 256, 768))))

    predict(
        tmp_path / "run", tmp_path / "s.scn", tmp_path / "out", Reading(regions=tmp_path / "drawn", region_classes="a")
    )
    assert [(row["x"], row["y"]) for row in read_csv(tmp_path / "out/tiles/s.csv")] == [("768", "512")]
    [tile] = json.loads((tmp_path / "out/geojson/s.geojson").read_text())["features"]
    assert shapely.geometry.shape(tile["geometry"]).bounds == (256, 256, 512, 512)
