"""The one table reader, on files as people save them."""

import csv
import gzip
import io
import random
from datetime import date, datetime
from functools import partial
from zipfile import ZIP_DEFLATED, ZipFile

import odf.opendocument
import odf.table
import odf.text
import openpyxl
import pandas as pd
import pytest
import xlwt

from slidewise.engine import SlidewiseError
from slidewise.engine.core import tables
from slidewise.engine.core.tables import is_spreadsheet_error, is_table_file, read_table

ROWS = [["SlideID", "PatientID", "Label"], ["007", "P1", "tumeur bénigne"], ["Søren 2", "NA", "5 µm"]]
TEXT = "".join(",".join(row) + "\r\n" for row in ROWS)


def read(source, names=("slide_id", "patient_id", "label"), **options):
    table = read_table(source, names[:1], **options)
    columns = [table.find(name) for name in names]
    return [[row[column] for column in columns] for row in table]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_text_as_excel_saves_it(tmp_path, encoding, delimiter):
    (tmp_path / "t.csv").write_bytes(TEXT.replace(",", delimiter).encode(encoding))
    assert read(tmp_path / "t.csv") == ROWS[1:]


def test_any_cells_come_back_as_they_were_written(tmp_path):
    rng = random.Random(0)
    words = ["007", "1e5", "NA", "Müller", "é", "a,b", 'say "x"', "a;b", "a|b", "two\nlines", "µm", "Größe", "TCGA-A6"]
    words += ["ßTCGA", "ñ", "½<5%", "±5", "°C"]
    for _ in range(60):
        rows = [rng.choices(words, k=3) for _ in range(rng.randint(1, 6))]
        text = io.StringIO()
        csv.writer(text, delimiter=rng.choice(",;\t|")).writerows([ROWS[0], *rows])
        (tmp_path / "t.csv").write_bytes(text.getvalue().encode(rng.choice(["utf-8", "cp1252", "utf-16"])))
        assert read(tmp_path / "t.csv") == rows


def test_packed_text_and_its_limit(tmp_path, monkeypatch):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress((TEXT + "\n" * 5000).encode()))
    with ZipFile(tmp_path / "t.CSV.zip", "w", ZIP_DEFLATED) as archive:
        archive.writestr("t.csv", TEXT + "\n" * 5000)
        archive.writestr("__MACOSX/._t.csv", b"\0\5")
    for name in ("t.csv.gz", "t.CSV.zip"):
        assert is_table_file(tmp_path / name)
        assert read(tmp_path / name) == ROWS[1:]
    assert not is_table_file(tmp_path / "slides.zip")
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 2000)
    for name in ("t.csv.gz", "t.CSV.zip"):
        with pytest.raises(SlidewiseError, match="more than 2,000 bytes"):
            read(tmp_path / name)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.zip", "t.xlsx", "t.xls", "t.ods"])
def test_a_file_that_is_not_what_its_name_says_is_refused(tmp_path, name):
    (tmp_path / name).write_text(TEXT)
    with pytest.raises(SlidewiseError, match="cannot be read as a"):
        read(tmp_path / name)


def test_like_named_columns_matter_only_when_used(tmp_path):
    (tmp_path / "t.csv").write_text("slide_id,MSI status,MSI_Status,age,Age\na,MSS,MSI-H,50,50\n")
    table = read_table(tmp_path / "t.csv", ["slide_id"])
    assert table[0][table.find("Slide ID")] == "a"
    assert table[0][table.find("age")] == "50"
    assert table[0][table.find("MSI_Status", exact_first=True)] == "MSI-H"
    with pytest.raises(SlidewiseError, match=r"'MSI status' \(column 2\) and 'MSI_Status' \(column 3\)"):
        table.find("msi_status")


def test_a_table_without_the_key_names_its_columns(tmp_path):
    (tmp_path / "t.csv").write_text("Cohort\nBlock;Grade\na;1\n")
    with pytest.raises(SlidewiseError, match=r"no column named slide_id.*'Block', 'Grade'"):
        read(tmp_path / "t.csv")


@pytest.mark.parametrize("suffix", [".xlsx", ".xlsm"])
def test_the_cells_of_a_workbook(tmp_path, suffix):
    values = [1008.0, 0.1 + 0.2, 123456789012, 1234567890123456789, date(2020, 2, 1), datetime(2020, 2, 1, 8), True]
    book = workbook(tmp_path / f"t{suffix}", data=[["slide_id"], *([value] for value in [*values, "#REF!", 7, "8"])])
    book["data"]["A10"].number_format = book["data"]["A11"].number_format = "000"
    book.save(tmp_path / f"t{suffix}")
    assert [cell for [cell] in read(tmp_path / f"t{suffix}", ["slide_id"])] == [
        "1008", "0.3", "123456789012", "1.23456789012346E+18", "2020-02-01", "2020-02-01 08:00:00", "True", "#REF!",
        "007", "8",
    ]  # fmt: skip


@pytest.mark.parametrize("suffix", [".xls", ".ods"])
def test_older_and_open_workbooks(tmp_path, suffix):
    rows = [["Cohort", "", ""], *ROWS, [1008, 12.0, 0.5]]
    if suffix == ".ods":
        pd.DataFrame(rows).to_excel(tmp_path / "t.ods", header=False, index=False)
    else:
        book = xlwt.Workbook()
        sheet = book.add_sheet("data")
        for number, row in enumerate(rows):
            for column, value in enumerate(row):
                sheet.write(number, column, value)
        book.save(tmp_path / "t.xls")
    assert read(tmp_path / f"t{suffix}") == [*ROWS[1:], ["1008", "12", "0.5"]]


def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path):
    (tmp_path / "t.csv").write_text("id,l\nßTCGA-A6,ñ\0\n", "utf-8")
    assert read(tmp_path / "t.csv", ["id", "l"]) == [["ßTCGA-A6", "ñ"]]


def test_spreadsheet_errors_are_told_from_values():
    assert all(map(is_spreadsheet_error, ["#REF!", "#N/A", "#DIV/0!", "#NAME?", "#BEZUG!", "#NV", "#####", "Err:502"]))
    assert not any(map(is_spreadsheet_error, ["#12", "#A1", "NA", "", "tumour?"]))


def test_a_merged_cell_counts_in_each_of_its_rows(tmp_path):
    book = workbook(tmp_path / "t.xlsx", data=[ROWS[0], ["a", "P1", "x"], ["b", None, "y"], ["c", None, "z"]])
    book["data"].merge_cells("B2:B3")
    book.save(tmp_path / "t.xlsx")
    assert [row[1] for row in read(tmp_path / "t.xlsx")] == ["P1", "P1", ""]


def test_an_ods_file_keeps_its_merged_patients_and_padded_ids(tmp_path):
    def cell(shown, number=None, **more):
        value = {"valuetype": "string"} if number is None else {"valuetype": "float", "value": number}
        made = odf.table.TableCell(**value, **more)
        made.addElement(odf.text.P(text=shown))
        return made

    def add_row(sheet, *cells, **more):
        row = odf.table.TableRow(**more)
        for each in cells:
            row.addElement(each)
        sheet.addElement(row)

    book = odf.opendocument.OpenDocumentSpreadsheet()
    notes = odf.table.Table(name="notes")
    add_row(notes, cell("Another sheet's merges do not count"))
    data = odf.table.Table(name="data")
    add_row(data, odf.table.TableCell(numbercolumnsrepeated=1024), numberrowsrepeated=2)
    margin = partial(odf.table.TableCell, numbercolumnsrepeated=2)
    add_row(data, margin(), *map(cell, ROWS[0]))
    add_row(data, margin(), cell("007", 7), cell("P1", numberrowsspanned=2), cell("1.50", 1.5))
    add_row(data, margin(), cell("8", 8), odf.table.CoveredTableCell(), cell("02", 2.4))
    add_row(data, margin(), cell("c"), odf.table.TableCell(), cell("1,000", 1000))
    add_row(data, odf.table.TableCell(numbercolumnsrepeated=1024), numberrowsrepeated=1_000_000)
    add_row(notes, odf.table.TableCell(), numberrowsrepeated=2)
    add_row(notes, margin(), cell("x", numberrowsspanned=3))
    book.spreadsheet.addElement(notes)
    book.spreadsheet.addElement(data)
    book.save(tmp_path / "t.ods")
    assert read(tmp_path / "t.ods") == [["007", "P1", "1.5"], ["8", "P1", "2.4"], ["c", "", "1000"]]


def test_the_sheet_is_found_or_asked_for(tmp_path):
    path = tmp_path / "t.xlsx"
    dictionary = [["Variable", "Meaning"], ["slide_id", "The slide"], ["label", "Its class"]]
    workbook(path, dictionary=dictionary, data=ROWS, template=ROWS[:1])
    assert read(path) == ROWS[1:]
    workbook(path, data=ROWS, grades=[["slide_id", "grade"], ["007", 2]])
    assert read(path, wanted=["label"]) == ROWS[1:]
    assert read(path, ["slide_id", "grade"], sheet_name="Grades") == [["007", "2"]]
    with pytest.raises(SlidewiseError, match=r"several sheets \('data', 'grades'\).*--sheet-name"):
        read(path)
    with pytest.raises(SlidewiseError, match=r"no sheet named 'other'.*data, grades"):
        read(path, sheet_name="other")


def test_a_data_frame():
    frame = pd.DataFrame({"SlideID": ["007", "b"], "PatientID": [12, None], "Label": pd.array([pd.NA, 1], "Int64")})
    assert read(frame) == read(frame.set_index("SlideID")) == [["007", "12", ""], ["b", "", "1"]]
    with pytest.raises(SlidewiseError, match="The DataFrame has no column named slide_id"):
        read(frame[["Label"]])
    with pytest.raises(SlidewiseError, match="not a dict"):
        read({"slide_id": ["a"]})


def test_the_published_tcga_workbooks(real_data):
    liu = read(real_data / "tables/liu.xlsx", ["TCGA Participant Barcode", "MSI Status"])
    assert (len(liu), liu[0]) == (921, ["TCGA-2H-A9GF", "MSI-L"])
    names = ["bcr_patient_barcode", "OS", "OS.time", "last_contact_days_to"]
    outcome = read(real_data / "tables/outcome.xlsx", names, wanted=names)
    assert (len(outcome), outcome[0]) == (11160, ["TCGA-OR-A5J1", "1", "1355", "#N/A"])
