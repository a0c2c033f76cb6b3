"""Each tool's file, read into classes and shapes."""

import json
import math
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from annotation_files import aperio, asap, feature, geojson, halo, layers, ring, xml_region
from stores import put

from slidewise.engine import SlidewiseError
from slidewise.engine.annotations.reader import read_annotations


@pytest.fixture
def read(tmp_path):
    def read(content, suffix=".xml"):
        outlines = read_annotations(put(tmp_path / f"s{suffix}", content)).outlines
        return [(name, shape.area) for name, shape in outlines]

    return read


@pytest.mark.parametrize("write", [geojson, asap, aperio, halo])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_content_decides_the_format(read, write, encoding):
    text = write(("Nécrose", ring(0, 140)), ("b", ring(140, 230))).replace("\\u00e9", "é")
    assert read(text.encode(encoding)) == [("Nécrose", 14000), ("b", 9000)]


@pytest.mark.parametrize(
    ("tag", "kinds"), [("Vertex", ("0", "1", "2", "4")), ("V", ("Polygon", "Rectangle", "Ellipse", "Ruler"))]
)
def test_negative_regions_are_holes_in_their_own_layer(read, tag, kinds):
    def region(kind, points, negative=0):
        return xml_region(points, f'Type="{kinds[kind]}" NegativeROA="{negative}"', tag)

    with_hole = region(1, [[0, 0], [200, 100]]) + region(0, ring(110, 190, 10, 90), negative=1)
    island = region(0, ring(120, 130, 20, 30))
    others = region(2, [[100, 0], [200, 100]]) + region(3, [[300, 0], [400, 100], [300, 100]])
    assert read(layers(("a", with_hole + island), ("b", others))) == [
        ("a", 20000 - 6400),
        ("a", 100),
        ("b", pytest.approx(math.pi * 50**2, rel=0.002)),
    ]


def test_an_unnamed_aperio_layer_takes_each_regions_text(read):
    regions = xml_region(ring(0, 10), 'Text="a"') + xml_region(ring(0, 20))
    assert read(layers(("", regions))) == [("a", 1000), ("Layer 1", 2000)]


@pytest.mark.parametrize(
    ("properties", "name"),
    [
        ({"classification": {"name": "Tumor"}, "name": "Annotation 3"}, "Tumor"),
        ({"classification": {"names": ["Tumor", "Positive"]}}, "Tumor: Positive"),
        ({"classification": '{ "name": "Tumor", "color": [200, 0, 0] }'}, "Tumor"),
        ({"objectType": "annotation", "name": "UT"}, "UT"),
        ({"objectType": "annotation", "name": "Annotation 3"}, None),
        ({"objectType": "annotation", "name": "ROI_12"}, None),
        ({"objectType": "annotation"}, None),
        ({"lineColor": "red", "group": "default", "label": {"value": "TILs"}}, "TILs"),
        ({"lineColor": "red", "group": "Tumor", "label": {"value": "look here"}}, "Tumor"),
        ({"label": 0}, "0"),
    ],
)
def test_the_class_of_a_geojson_feature(read, properties, name):
    assert read(json.dumps([feature([ring(0, 10)], **properties)]), ".geojson") == [(name, 1000)]


def test_the_cells_of_an_early_qupath_are_passed_over(read):
    region = feature([ring(0, 10)], classification={"name": "Tumor"}) | {"id": "PathAnnotationObject"}
    cell = feature([ring(0, 2)], classification={"name": "Positive"}) | {"id": "PathCellObject"}
    stated = feature([ring(0, 3)], objectType="annotation", name="gland") | {"id": "PathCellObject"}
    assert read(json.dumps([region, cell, stated]), ".geojson") == [("Tumor", 1000), ("gland", 300)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it is empty"),
        ("{", "cannot be read as annotations"),
        ("[3]", "is no GeoJSON feature"),
        ('{"images": []}', "is no GeoJSON feature"),
        ("[" * 100_000, "cannot be read as annotations"),
        ("<svg/>", "not the XML of ASAP, Aperio or HALO"),
        (layers(("a", xml_region(ring(0, 10), tag="Point"))), "points are not laid out"),
        (asap(("a", ring(0, "far"))), "not a number"),
        (geojson(("a", ring(0, 1e300))), "far beyond any slide"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_read_says_why(read, text, message):
    with pytest.raises(SlidewiseError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("CMU-1_segmentation.xml", ["malignant", "malignant", "benign", "benign"]),
        ("qupath05.geojson", ["UT", "I", "I"]),
        ("test_cell_detections.geojson", []),
    ],
)
def test_real_files(real_data, file, names):
    assert [name for name, _ in read_annotations(real_data / "annotations" / file).outlines] == names


def test_a_real_dsa_file_keeps_its_classes(real_data):
    path = real_data / "annotations/dsa.geojson"
    groups = [each["properties"]["group"] for each in json.loads(path.read_text())["features"]]
    assert [name for name, _ in read_annotations(path).outlines] == groups
    assert {"Tumor", "TILs", "Other"} <= set(groups)


def test_a_real_halo_file_named_xml(real_data, tmp_path):
    path = shutil.copy(real_data / "annotations/halo_layers.annotations", tmp_path / "s.xml")
    outlines = read_annotations(path).outlines
    assert [name for name, _ in outlines] == ["myfirstlayer", "secondlayer", "secondlayer", "thishasafour"]
    x, y = np.array([[float(v.get(axis)) for axis in "XY"] for v in ElementTree.parse(path).find(".//Vertices")]).T
    assert outlines[0].shape.area == pytest.approx(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2, rel=1e-3)
