"""Manifests, and tables as people save them."""

from zipfile import ZipFile

import openpyxl
import pytest
from stores import provenance, put, slide, states

from slidewise.engine import SlidewiseError, Store
from slidewise.engine.inputs.collect import collect

CLEAN = "path,slide_id,patient_id,mpp\nin/a.svs,007,P1,0.25\nin/é b.svs,1e5,07,\n"
EXPECTED = [("in/a.svs", "007", "P1", 0.25), ("in/é b.svs", "1e5", "07", None)]


def listed(manifest):
    return [(s.path.relative_to(manifest.parent).as_posix(), s.id, s.patient, s.mpp) for s in collect(manifest).sources]


def workbook(path, *sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace("0.25", "0,25"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Kidney cohort, 2024\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("path,slide_id,patient_id,mpp", " Path , Slide ID,PATIENT-ID , MPP"),
        CLEAN.replace("path", "wsi").replace("patient_id", "case_id"),
        CLEAN.replace(",", " , ").replace("in/", "in\\"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("07,\n", "07,NA\n"),
        CLEAN + CLEAN,
        CLEAN.encode("cp1252"),
        CLEAN.encode("utf-16"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    assert listed(put(tmp_path / "m.csv", text)) == EXPECTED


def test_a_workbook_reads_as_it_is_shown(tmp_path):
    rows = [["Cohort"], [], ["Path", "slide_id", "patient_id", "mpp"], ["in/a.svs", 7, "P1", 0.25], EXPECTED[1]]
    book = workbook(tmp_path / "m.xlsx", [["Notes"]], rows)
    book.worksheets[-1]["B4"].number_format = "000"
    book.save(tmp_path / "m.xlsx")
    assert listed(tmp_path / "m.xlsx") == EXPECTED
    workbook(tmp_path / "m.xlsx", rows, rows)
    with pytest.raises(SlidewiseError, match="several sheets"):
        collect(tmp_path / "m.xlsx")


def test_a_workbook_that_understates_its_size_loses_no_row(tmp_path):
    workbook(tmp_path / "whole.xlsx", [CLEAN.partition("\n")[0].split(","), *EXPECTED])
    with ZipFile(tmp_path / "whole.xlsx") as whole, ZipFile(tmp_path / "m.xlsx", "w") as understated:
        assert b'ref="A1:D3"' in whole.read("xl/worksheets/sheet2.xml")
        for name in whole.namelist():
            understated.writestr(name, whole.read(name).replace(b'ref="A1:D3"', b'ref="A1:B2"'))
    assert listed(tmp_path / "m.xlsx") == EXPECTED


def test_an_odd_space_makes_no_second_patient(tmp_path):
    manifest = put(tmp_path / "m.csv", "path,patient_id\na.svs,P 1\nb.svs,P\u00a01")
    assert [row[2] for row in listed(manifest)] == ["P 1", "P 1"]


def test_a_path_that_the_system_refuses_fails_alone(tmp_path, embedder):
    slide(tmp_path / "a.svs")
    embedder.embed(put(tmp_path / "m.csv", f"path,slide_id\na.svs,a\n{'n' * 300}.svs,b"), tmp_path / "store")
    assert states(tmp_path / "store") == {"a": "done", "b": "failed"}


def test_a_single_column_may_hold_any_delimiter(tmp_path):
    manifest = put(tmp_path / "m.txt", 'path\na, b;c.svs\n"d,e.svs"\n')
    assert [row[1] for row in listed(manifest)] == ["a, b;c", "d,e"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no column named path"),
        ("file,label\na.svs,1", "no column named path"),
        ("path,mpp\n", "lists no slides"),
        ("path,mpp,MPP\na.svs,1,2", "two columns named mpp"),
        ("path,mpp\na.svs,0,25", "row 2 has more cells"),
        ("path,mpp\na.svs,0.5\nb.svs,40", "row 3: mpp is '40'"),
        ("path,mpp\na.svs,20x", "row 2: mpp is '20x'"),
        ("path,mpp (um)\na.svs,0.5", "name it mpp"),
        ("path,slide_id\n,a", "row 2 has no path"),
        ("path,slide_id\na.svs,../a", "outside its folder"),
        ("path,slide_id\na.svs,/tmp/a", "outside its folder"),
        ("path,slide_id\na.svs,._a", "hidden files"),
        ('path,slide_id\n"a.svs,a\nb.svs,b', "cannot be read as a table"),
    ],
)
def test_a_faulty_manifest_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(SlidewiseError, match=message):
        collect(put(tmp_path / "m.csv", content))


def test_what_a_manifest_lacks_or_adds_is_noted(tmp_path):
    notes = collect(put(tmp_path / "m.csv", "path,patient_id,stain\na.svs,P1,HE\nb.svs,,PAS")).notes
    assert notes[1:] == ["Columns of m.csv that are not used: stain.", "1 of the 2 rows of m.csv name no patient."]


def test_a_manifest_gives_ids_patients_and_scales(tmp_path, embedder):
    for variant, name in enumerate(["list/in/a.svs", "list/in/b.svs", "far/c.svs", "far/d.svs", "far/e.svs"]):
        slide(tmp_path / name, variant)
    text = f"path,slide_id,patient_id,mpp\nin/a.svs,007,07,0.25\nin/b.svs\n{tmp_path}/far/c.svs\ngone.svs,,P2\n"
    text += "../far/d.svs,twice\n../far/e.svs,twice"
    report = embedder.embed(put(tmp_path / "list/m.csv", text), store := tmp_path / "store")
    assert [name for name, state in states(store).items() if state == "done"] == ["007", "c", "in/b"]
    assert sorted("share the id twice" in record.reason for record in report.failed) == [False, True, True]
    assert (Store(store).record("007").patient, Store(store).record("gone").patient) == ("07", "P2")
    assert [provenance(store, "007")[key] for key in ("slide_mpp", "mpp_source")] == [[0.25, 0.25], "manifest"]
