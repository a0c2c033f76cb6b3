"""Label tables and split files, joined to slides."""

import openpyxl
import pytest
from conftest import needs

from slidewise.engine import SlidewiseError
from slidewise.probes.cohort.identity import Item
from slidewise.probes.cohort.join import read_cohort
from slidewise.probes.cohort.settings import TableOptions

IDS = ["007", "07", "7", "NA", "1e5", "site/case.1.HE"]
UUID = "0540a027-2a0c-46c7-9af0-7b8672631de7"
BARCODES = [f"TCGA-A6-2686-01Z-00-DX1.{UUID}", f"tcga-a6-2686-01z-00-dx2.{UUID}", f"x/TCGA-AA-3489-01Z-00-DX1.{UUID}"]


@pytest.fixture
def read(tmp_path):
    def read(*tables, slides=IDS, split=None, **options):
        paths = [tmp_path / f"{n}.csv" for n in range(len(tables) + 1)]
        for path, text in zip(paths, [split or "", *tables], strict=True):
            path.write_text(text)
        items = [slide if isinstance(slide, Item) else Item(slide) for slide in slides]
        return read_cohort(items, paths[1:], TableOptions(**options), paths[:1] if split else []).cohort

    return read


@pytest.mark.parametrize(
    "header",
    [
        "case_id,slide_id,label",
        "PATIENT,Slide,Class",
        "PatientID,SlideID,Label",
        "\ufeffCohort A\n\nPatient ID;Slide-ID; Label ",
    ],
)
def test_slide_ids_are_text_and_unmatched_rows_are_reported(read, header):
    rows = "p,007,a\np,07.svs,b\nq,7.h5,none\nNA,NA,NA\n\nr,1e5,a\ns,case.1.HE,b\nt,100000,a\nt,other/7,a\n"
    cohort = read(f"{header}\n{rows.replace(',', ';') if ';' in header else rows}")
    assert cohort.labels.tolist() == ["a", "b", "none", None, "a", "b"]
    assert cohort.patients.tolist() == ["p", "p", "q", None, "r", "s"]
    assert "'100000', 'other/7'" in cohort.notes[0]


def test_accents_match_in_either_form(read):
    assert read("slide_id,label\nn\xe9\xa01,a\n", slides=["ne\u0301 1"]).labels[0] == "a"
    assert read("slide_id,label\na,n\xe9o\nb,ne\u0301o", slides="ab").labels.names == ("n\xe9o",)


def test_spellings_of_a_patient_are_one_patient_in_every_table(read):
    slides = "slide_id,patient_id\na,007\nb,7\nc,7.0\nd,70\n"
    cohort = read(slides, "patient_id,label\n07,x\n70.0,y\n", slides="abcd")
    assert cohort.patients.tolist() == ["007", "007", "007", "70"] and cohort.labels.tolist() == list("xxxy")
    assert "'007' and '7' and '7.0'" in cohort.notes[0]


@pytest.mark.parametrize(
    "table",
    [
        f"slide_id,label\n{BARCODES[0]}.svs,a\n{BARCODES[1].upper()},a\n{BARCODES[2][2:]},b",
        "slide_id,label\nTCGA-A6-2686-01Z-00-DX1,a\nTCGA-A6-2686-01Z-00-DX2.svs,a\ntcga-aa-3489-01z-00-dx1,b",
        "slide_id,label\nTCGA-A6-2686-01,a\nTCGA-A6-2686-11,b\nTCGA-AA-3489,b",
        "case_id,label\nTCGA-A6-2686,a\ntcga-aa-3489,b",
        "bcr_patient_barcode,label\nTCGA.A6.2686,a\nTCGA.AA.3489,b",
    ],
)
def test_barcodes_give_patients_and_sites_and_match_in_every_form(read, table):
    cohort = read(table, slides=BARCODES)
    assert cohort.labels.tolist() == list("aab") and cohort.sites.tolist() == ["A6", "A6", "AA"]
    assert cohort.patients.tolist() == ["TCGA-A6-2686", "TCGA-A6-2686", "TCGA-AA-3489"]


def test_a_row_about_another_scan_of_a_slide_labels_nothing(read):
    table = f"slide_id,label\nTCGA-A6-2686-01Z-00-DX1.{UUID[::-1]},a\n{BARCODES[2]},b"
    assert read(table, slides=BARCODES).labels.tolist() == [None, None, "b"]


def test_normal_tissue_that_takes_its_patients_class_is_named(read):
    cohort = read("case_id,label\nTCGA-A6-2686,a", slides=["TCGA-A6-2686-01A-01-TS1", "TCGA-A6-2686-11A-01-TS1"])
    assert cohort.notes[0].endswith("take their patient's class: TCGA-A6-2686-11A-01-TS1.")


def test_a_column_of_cases_and_controls_names_no_patients(read):
    assert not read("slide_id,case\na,case\nb,case\nc,control", slides="abc").patients.names


def test_a_pattern_gives_patients_and_sites(read):
    slides = ["2021/UH-12_a", "2022/UH-12_b", "2022/KC-13_a"]
    cohort = read("patient,label\n12,a\n13,b", slides=slides, patient_pattern=r"^(?P<site>[A-Z]+)-(\d+)")
    assert (cohort.labels.tolist(), cohort.sites.tolist()) == (list("aab"), ["UH", "UH", "KC"])
    assert not read(slides=BARCODES, patient_pattern="none").patients.names


@pytest.mark.parametrize("header", ["Patient Number", "subject_id"])
def test_the_patients_column_wins_over_an_accession_in_either_table(read, header):
    both = f"slide_id,case_id,{header}\na,1,2\nb,2,2\nc,3,1\n"
    for tables in (
        [both, f"{header},label\n2,x\n1,y"],
        [both, "case_id,label\n1,x\n2,x\n3,y"],
        [f"case_id,{header},label\n1,2,x\n2,2,x\n3,1,y", "slide_id,case_id\na,1\nb,2\nc,3"],
        [f"{header},label\n2,x\n1,y", f"case_id,{header}\n1,2\n2,2\n3,1", "slide_id,case_id\na,1\nb,2\nc,3"],
    ):
        cohort = read(*tables, slides="abc")
        assert (cohort.patients.tolist(), cohort.labels.tolist()) == (list("221"), list("xxy"))


def test_a_row_without_its_patient_stays_with_its_case(read):
    cohort = read("slide_id,case_id,patient\na,S1,P\nb,S1,NA\nc,S2,Q\nd,NA,NA", slides="abcd")
    assert cohort.patients.tolist() == ["P", "P", "Q", None]


def test_patients_of_an_old_manifest_are_cleaned_too(read):
    slides = [Item("a", patient="NA"), Item("b", patient="NA"), Item("c", patient="1.23457E+11")]
    assert read("slide_id,patient\nc,123456789012", slides=slides).patients.tolist() == [None, None, "123456789012"]
    with pytest.raises(SlidewiseError, match=r"manifest that listed c.*rounded"):
        read(slides=slides)


@pytest.mark.parametrize("header", ["split", "set", "Subset", "partition", "fold", "Use for"])
def test_a_split_is_honoured_under_any_header(read, header):
    table = f"slide_id,{header},qc\na,Training,valid\nb,testA,valid\nc,NA,NA"
    assert read(table, slides="abc").splits.tolist() == ["train", "test", None]
    assert not read(table, slides="abc", split_column="none").splits.names


@pytest.mark.parametrize("cells", [("Training set", "Test set"), ("train_data", "Testing cohort")])
def test_a_split_is_honoured_where_its_cells_say_set(read, cells):
    assert read("slide_id,set\na,{}\nb,{}".format(*cells), slides="ab").splits.tolist() == ["train", "test"]


@pytest.mark.parametrize("column", ["Cohort Training External", "use train holdout", "is_training 1 0", "holdout 0 1"])
def test_a_split_in_other_words_is_asked_about(read, column):
    with pytest.raises(SlidewiseError, match="seems to give a split"):
        read("slide_id,{}\na,{}\nb,{}".format(*column.split()), slides="ab")


@pytest.mark.parametrize(
    "cell", ["[Not Available]", "[Not Evaluated]", "[Discrepancy]", "[Undefined]", "'--", "#REF!", "<NA>", "n/a", "\\N"]
)
def test_missing_values_are_neither_classes_nor_patients(read, cell):
    cohort = read(f"slide_id,patient_id,label\na,{cell},{cell}\nb,P,x", slides="ab")
    assert (cohort.labels.tolist(), cohort.patients.tolist()) == ([None, "x"], [None, "P"])


def test_classes_are_merged_and_dropped(read):
    table = "slide_id,MSI\na,MSI-L\nb,MSS\nc,MSI-H\nd,unsure\ne,NA\nabsent,POLE"
    options = {"label_column": "msi", "map": ["msi-l=MSS", "NA=untested"], "drop": ["unsure", "POLE"]}
    assert read(table, slides="abcde", **options).labels.tolist() == ["MSS", "MSS", "MSI-H", None, "untested"]


def test_named_columns_are_used_and_stated(read):
    table = "Scan,Who,patient_id,Where,Grade,Arm,other\n"
    table += "a,1,9,X,low,train,test\nb,1,8,X,high,train,train\nc,2,7,Y,low,test,test"
    columns = {"slide": "Scan", "patient": "Who", "site": "Where", "label": "Grade", "split": "Arm"}
    cohort = read(table, slides="abc", **{f"{role}_column": name for role, name in columns.items()})
    assert (cohort.patients.tolist(), cohort.sites.tolist()) == (list("112"), list("XXY"))
    assert cohort.describe() == [
        "Read from 1.csv: names from 'Scan', patients from 'Who', sites from 'Where', classes from 'Grade', "
        "split from 'Arm'.",
        "Target: Grade. Patients in each class: high: 1; low: 2.",
    ]


def test_a_workbook_with_like_named_columns_that_are_not_used(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["slide_id", "label", "PatientID", "T stage", "T_stage"], ["007", 1, 12, 1, 2], [7, 0, 13, 3, 4]):
        workbook.active.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    cohort = read_cohort([Item("007"), Item("7")], tmp_path / "labels.xlsx").cohort
    assert (cohort.labels.tolist(), cohort.patients.tolist()) == (["1", "0"], ["12", "13"])


def test_a_named_sheet_need_be_in_only_one_of_the_workbooks(tmp_path):
    paths = [tmp_path / "slides.xlsx", tmp_path / "clinical.xlsx"]
    slides = {"slides": [["slide_id", "patient_id"], ["a", "P"]]}
    clinical = {year: [["patient_id", "label"], ["P", label]] for year, label in (("2019", "low"), ("2020", "high"))}
    for path, sheets in zip(paths, (slides, clinical), strict=True):
        workbook = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = workbook.create_sheet(name)
            for row in rows:
                sheet.append(row)
        workbook.save(path)
    assert read_cohort([Item("a")], paths, TableOptions(sheet_name="2020")).cohort.labels.tolist() == ["high"]
    with pytest.raises(SlidewiseError, match="no sheet named '2021'"):
        read_cohort([Item("a")], paths, TableOptions(sheet_name="2021"))


def test_a_data_frame():
    pandas = needs("pandas")
    frame = pandas.DataFrame({"slide_id": list("abc"), "patient_id": [7, 7, None], "label": ["x", "y", pandas.NA]})
    cohort = read_cohort([Item(name) for name in "abc"], frame).cohort
    assert (cohort.patients.tolist(), cohort.labels.tolist()) == (["7", "7", None], ["x", "y", None])


def test_stamps_two_tables_are_joined_in_any_order(read):
    tables = "PATIENT,isMSIH\nP1,MSIH\nP9,nonMSIH\n", "PATIENT,FILENAME\nP1,7.h5\nP1,07.h5\n"
    cohort = read(*tables, slides=["7", "07"], label_column="isMSIH")
    assert (cohort.patients.tolist(), cohort.labels.tolist()) == (["P1"] * 2, ["MSIH"] * 2)
    assert "'P9'" in cohort.notes[0]


@pytest.mark.parametrize(
    "split",
    [",train,val,test\n0,007,7,NA\n1,07,,\n", ",train,val,test\n007,True,False,False\n07,True,False,False\n"
     "7,False,True,False\nNA,False,False,True\n", "test,val,train,id\n0,0,1,007\n0,0,1,07\n0,1,0,7\n1,0,0,NA\n",
     ",train,val,test,\n007,True,False,False,\n07,True,False,False,\n7,False,True,False,\nNA,False,False,True\n"],
)  # fmt: skip
def test_clams_split_files(read, split):
    assert read(split=split).splits.tolist() == ["train", "train", "val", "test", None, None]


def test_numbers_that_pandas_wrote_with_a_decimal_point(read):
    cohort = read(split=",train,val,test\n0,1001,1008.0,9.0\n1,1002,,\n", slides=["1001", "1002", "1008", "009"])
    assert cohort.splits.tolist() == ["train", "train", "val", "test"]


def test_a_slide_that_differs_from_its_patient_is_named(read):
    cohort = read("slide_id,patient,label\n7,A,normal\n07,A,tumour\n007,A,\n", "patient,label\nA,tumour\n")
    assert cohort.labels.tolist()[:3] == ["tumour", "tumour", "normal"]
    assert cohort.notes == ("These keep their own label, which is not their patient's: 7.",)


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        (["slide_id,label\n7,a\n7.svs,b\n"], {}, "row 3 gives 7 the label 'b', after 'a'"),
        (["slide_id,label\n1,a\n"], {"slides": ["a/1", "b/1"]}, "could be any of a/1, b/1"),
        (["slide_id,label\n7.0,a\n"], {}, "could be any of 007, 07, 7"),
        (["path,label\n/a/7.svs,a\n/b/7.svs,a\n"], {}, "both '/a/7.svs' and '/b/7.svs'"),
        (["slide_id,label\n8,a\n"], {}, "Nothing in .* It names '8'"),
        (["slide_id,label\n"], {}, "no rows"),
        (["slide_id,label\n7,Tumour\n07,tumour\n"], {}, "differ only in spelling"),
        (["slide_id,label\n7,1\n07,1.0\n"], {}, "differ only in spelling"),
        (["slide_id,grade\n7,a\n"], {"label_column": "stage"}, "no table has a column stage.*grade"),
        (["slide_id,grade\n7,a\n"], {"patient_column": "who"}, "no table has a column who"),
        (["slide_id,label\n7,a\n"], {"map": "b=a"}, "--map names 'b', which is not a class. The classes are: 'a'"),
        (["slide_id,label\n7,a\n"], {"drop": "b"}, "--drop names 'b'"),
        (["slide_id,patient\n7,1.23457E+11\n"], {}, "row 2: the patient .* rounded"),
        (["slide_id,patient,mrn\n7,a,1\n07,b,1\n"], {}, "two columns that could name the patients.*--patient-column"),
        (["slide_id,label,split\n7,a,later\n"], {}, "row 2: the split is 'later'"),
        (["slide_id,fold\n7,0\n07,test\n"], {}, "'fold' seems to give a split.*--split-column"),
        (["slide_id,a,b\n7,train,test\n07,test,train\n"], {}, "more than one does.*--split-column"),
        (["slide_id,is_test\n7,True\n07,False\n"], {}, "'is_test' seems to give a split"),
        (["slide_id,x,y,label\n7,1.5,0,a\n"], {}, "whole level-0 pixels"),
        ([], {"patient_pattern": r"^(\d+)$"}, "finds nothing in the name of NA"),
        ([], {"patient_pattern": "("}, "not a regular expression"),
        ([], {"split": "slide_id,split\n7,train\n07,test\n"}, "column split to --labels"),
        ([], {"split": "train,test\n7,7\n"}, "gives 7 the split 'test', after 'train'"),
    ],
)
def test_refusals(read, tables, options, message):
    with pytest.raises(SlidewiseError, match=f"(?i){message}"):
        read(*tables, **options)


def test_real_tables(real_data):
    tables = real_data / "tables"
    items = [Item(f"slide_{n}") for n in range(500)]
    cohort = read_cohort(items, tables / "clam_labels.csv", split_files=[tables / "clam_splits_0.csv"]).cohort
    assert (cohort.patients[13], cohort.labels[13], cohort.splits[13]) == ("patient_11", "subtype_1", "test")

    items = [Item(f"TCGA-{case}-01Z-00-DX1.{UUID}") for case in ("OR-A5J1", "OR-A5J2")]
    cohort = read_cohort(
        items, tables / "outcome.xlsx", TableOptions(label_column="ajcc_pathologic_tumor_stage")
    ).cohort
    assert cohort.labels.tolist() == ["Stage II", "Stage IV"]


EIGHT = [f"s{number}" for number in range(8)]


def with_column(header, cells):
    return "\n".join([f"slide_id,label,{header}", *(f"s{n},{'ab'[n // 4]},{cell}" for n, cell in enumerate(cells))])


@pytest.mark.parametrize(("header", "cells"), [("set", "01" * 4), ("Partition", ["tr", "te"] * 4)])
def test_a_set_of_numbers_or_abbreviations_is_asked_about(read, header, cells):
    with pytest.raises(SlidewiseError, match=f"'{header}' seems to give a split"):
        read(with_column(header, cells), slides=EIGHT)
    assert read(with_column(header, cells), slides=EIGHT, split_column="none").splits.names == ()


@pytest.mark.parametrize("header", ["Study ID", "StudyID", "Pseudonym", "anon_id"])
def test_an_id_that_slides_share_is_asked_about_unless_the_patients_are_known(read, header):
    table = with_column(header, "ppqqrrss")
    with pytest.raises(SlidewiseError, match=f"share a value of '{header}'"):
        read(table, slides=EIGHT)
    assert read(table, slides=EIGHT, patient_column=header).patients.tolist() == list("ppqqrrss")
    assert read(table, slides=EIGHT, patient_column="none").patients.names == ()
    assert read(table, slides=[Item(name, patient=name) for name in EIGHT]).patients.tolist() == EIGHT


@pytest.mark.parametrize(("header", "cells"), [("id", "12345678"), ("Study ID", "aaaabbbb"), ("class_id", "ppqqrrss")])
def test_an_id_that_cannot_be_a_shared_patients_is_passed_over(read, header, cells):
    assert read(with_column(header, cells), slides=EIGHT).labels.tolist() == list("aaaabbbb")


@pytest.mark.parametrize("headers", ["left,top", "Centroid X px,Centroid Y px", "x0,y0", "col,row"])
def test_tiles_that_are_placed_by_other_headers_never_label_their_whole_slide(read, headers):
    with pytest.raises(SlidewiseError, match="a row for each tile"):
        read(f"slide_id,label,{headers}\ns0,a,0,0\ns0,a,256,0\ns1,b,0,0\n", slides=EIGHT)
