"""Label tables, split files and annotations."""

import json

import numpy as np
import openpyxl
import pytest

from slidewise.engine import SlidewiseError
from slidewise.engine.annotations.outlines import read_outlines
from slidewise.probes import Annotations
from slidewise.probes.cohort.labels import read_labels

IDS = ["007", "07", "7", "NA", "1e5", "site/case.1.HE"]
CORNERS = np.array([[0, 0], [100, 0], [200, 0], [300, 0]])


@pytest.fixture
def read(tmp_path):
    def read(*tables, slides=IDS, split=None, **options):
        paths = [tmp_path / f"{n}.csv" for n in range(len(tables) + 1)]
        for path, text in zip(paths, [split or "", *tables], strict=True):
            path.write_text(text)
        return read_labels(paths[1:], dict.fromkeys(slides), split_file=split and paths[0], **options)

    return read


@pytest.mark.parametrize(
    "header", ["case_id,slide_id,label", "PATIENT,Slide,Class", "\ufeffCohort A\n\nPatient ID;Slide-ID; Label "]
)
def test_ids_are_text_and_unmatched_rows_are_reported(read, header):
    rows = "p,007,a\np,07.svs,b\nq,7.h5,none\nNA,NA,NA\n\nr,1e5,a\ns,case.1.HE,b\nt,100000,a\nt,other/7,a\n"
    labels = read(f"{header}\n{rows.replace(',', ';') if ';' in header else rows}")
    assert [labels.of(name).get("label") for name in IDS] == ["a", "b", "none", None, "a", "b"]
    assert labels.of("NA") == {"patient": "NA"}
    assert "'100000', 'other/7'" in labels.notes[0]


def test_accents_match_in_either_form_and_lookalike_patients_are_named(read):
    labels = read("slide_id,patient_id,label\nn\xe9\xa01,P1,a\n2,p1,b\n", slides=["ne\u0301 1", "2"])
    assert labels.of("ne\u0301 1")["label"] == "a"
    assert "'P1' and 'p1'" in labels.notes[0]


def test_a_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["slide_id", "label", "PatientID"], ["007", 1, 12], [7, 0, 13]):
        workbook.active.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    labels = read_labels([tmp_path / "labels.xlsx"], dict.fromkeys(IDS))
    assert labels.items == {"007": {"label": "1", "patient": "12"}, "7": {"label": "0", "patient": "13"}}


def test_stamps_two_tables_are_joined_in_any_order(read):
    labels = read(
        "PATIENT,isMSIH\nP1,MSIH\nP9,nonMSIH\n", "PATIENT,FILENAME\nP1,7.h5\nP1,07.h5\n", label_column="isMSIH"
    )
    assert labels.of("7") == labels.of("07") == {"patient": "P1", "label": "MSIH"}
    assert "'P9'" in labels.notes[0]


@pytest.mark.parametrize(
    "split",
    [",train,val,test\n0,007,7,NA\n1,07,,\n", ",train,val,test\n007,True,False,False\n07,True,False,False\n"
     "7,False,True,False\nNA,False,False,True\n", "test,val,train,id\n0,0,1,007\n0,0,1,07\n0,1,0,7\n1,0,0,NA\n",
     ",train,val,test,\n007,True,False,False,\n07,True,False,False,\n7,False,True,False,\nNA,False,False,True\n"],
)  # fmt: skip
def test_clams_split_files(read, split):
    labels = read(split=split)
    assert [labels.of(name).get("split") for name in IDS[:5]] == ["train", "train", "val", "test", None]


def test_a_slide_that_differs_from_its_patient_is_named(read):
    labels = read("slide_id,patient,label\n7,A,normal\n07,A,tumour\n007,A,\n", "patient,label\nA,tumour\n")
    assert [labels.of(name)["label"] for name in ("7", "07", "007")] == ["normal", "tumour", "tumour"]
    assert labels.notes == ["These keep their own label, which is not their patient's: 7."]


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        (["slide_id,label\n7,a\n7.svs,b\n"], {}, "row 3 gives 7 the label 'b', after 'a'"),
        (["slide_id,label\n1,a\n"], {"slides": ["a/1", "b/1"]}, "could be any of a/1, b/1"),
        (["path,label\n/a/7.svs,a\n/b/7.svs,a\n"], {}, "both '/a/7.svs' and '/b/7.svs'"),
        (["slide_id,label\n8,a\n"], {}, "Nothing in .* It names '8'"),
        (["slide_id,label\n"], {}, "no rows"),
        (["slide_id,label\n7,Tumour\n07,tumour\n"], {}, "differ only in spelling"),
        (["slide_id,label\n7,1\n07,1.0\n"], {}, "differ only in spelling"),
        (["slide_id,grade\n7,a\n"], {"label_column": "stage"}, "no table has a column stage.*grade"),
        (["slide_id,label,split\n7,a,later\n"], {}, "row 2: the split is 'later'"),
        (["slide_id,x,y,label\n7,1.5,0,a\n"], {}, "whole level-0 pixels"),
        ([], {"split": "slide_id,split\n7,train\n07,test\n"}, "column split to --labels"),
        ([], {"split": "train,test\n7,7\n"}, "gives 7 the split 'test', after 'train'"),
    ],
)
def test_table_refusals(read, tables, options, message):
    with pytest.raises(SlidewiseError, match=f"(?i){message}"):
        read(*tables, **options)


def ring(left, right, top=0, bottom=100):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def geojson(*regions):
    features = [
        {"geometry": {"type": "Polygon", "coordinates": rings}, "properties": {"classification": {"name": name}}}
        for name, *rings in regions
    ]
    return json.dumps({"features": features})


def asap(*regions):
    text = ""
    for name, points in regions:
        vertices = [f'<Coordinate Order="{n}" X="{x},0" Y="{y}"/>' for n, (x, y) in enumerate(points[:-1])]
        text += (
            f'<Annotation Type="Polygon" PartOfGroup="{name}">{"".join(vertices[::2] + vertices[1::2])}</Annotation>'
        )
    return f"<ASAP_Annotations><Annotations>{text}</Annotations></ASAP_Annotations>"


def aperio_region(points, attributes='Type="0"'):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
    return f"<Region {attributes}><Vertices>{vertices}</Vertices></Region>"


def aperio(*regions):
    layers = (f'<Annotation Name="{name}">{aperio_region(points)}</Annotation>' for name, points in regions)
    return f"<Annotations>{''.join(layers)}</Annotations>"


@pytest.fixture
def classes(tmp_path):
    def classes(text, **options):
        (path := tmp_path / ("s.xml" if text.startswith("<") else "s.geojson")).write_text(text)
        return Annotations(tmp_path, **options).label(path, CORNERS, (100, 100), (400, 100))[0]

    return classes


@pytest.mark.parametrize("write", [geojson, asap, aperio])
def test_a_tile_takes_the_class_that_covers_most_of_it(classes, write):
    text = write(("a", ring(0, 140)), ("b", ring(140, 230)), ("b", ring(200, 230)))
    assert classes(text) == ["a", "b", None, None]
    assert classes(text, min_cover=0.25, background="rest") == ["a", "b", "b", "rest"]


def test_nested_regions_holes_ties_and_crossed_outlines(classes):
    nested = geojson(("cortex", ring(0, 400, -5, 105), ring(300, 395, 1, 99)), ("glomerulus", ring(120, 200)))
    assert classes(nested) == ["cortex", "glomerulus", "cortex", None]
    assert classes(geojson(("a", ring(0, 50)), ("b", ring(50, 200)), ("Ignore*", ring(110, 200)))) == [None] * 4
    bow = [[-200, -200], [400, 300], [400, -200], [-200, 300], [-200, -200]]
    assert classes(geojson(("a", bow))) == ["a"] * 4


def test_aperios_negative_regions_ellipses_and_rulers(classes):
    regions = [
        aperio_region(ring(0, 200), 'Type="1" Text="a"'),
        aperio_region(ring(110, 190), 'Type="0" NegativeROA="1"'),
        aperio_region([[200, 0], [300, 100]], 'Type="2" Text="b"'),
        aperio_region([[300, 0], [400, 100]], 'Type="4" Text="c"'),
    ]
    text = f'<Annotations><Annotation Id="1" Name="">{"".join(regions)}</Annotation></Annotations>'
    assert classes(text, min_cover=0.78) == ["a", None, "b", None]
    assert classes(text, min_cover=0.79) == ["a", None, None, None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "cannot be read as annotations"),
        ("[3]", "cannot be read as annotations"),
        ('{"images": []}', "'geometry' is missing"),
        ("<svg/>", "neither ASAP nor Aperio"),
        (asap(("a", ring(0, "far"))), "not a number"),
        (geojson(("a", ring(900, 999))), "level-0 pixels"),
    ],
)
def test_annotation_refusals(classes, text, message):
    with pytest.raises(SlidewiseError, match=message):
        classes(text)


def test_real_annotations_and_tables(real_data):
    def names(file):
        return [name for name, _ in read_outlines(real_data / "annotations" / file)]

    assert names("CMU-1_segmentation.xml") == ["malignant", "malignant", "benign", "benign"]
    assert names("qupath05.geojson") == ["UT", "I", "I"]
    assert names("test_cell_detections.geojson") == []
    slides, tables = dict.fromkeys(f"slide_{n}" for n in range(500)), real_data / "tables"
    labels = read_labels([tables / "clam_labels.csv"], slides, split_file=tables / "clam_splits_0.csv")
    assert labels.of("slide_13") == {"patient": "patient_11", "label": "subtype_1", "split": "test"}
