"""Patients' ids, the choice of columns in a manifest, and splits in paths."""

from pathlib import Path

import pytest
from stores import put

from slidewise.engine import SlidewiseError
from slidewise.engine.inputs.collect import collect
from slidewise.engine.inputs.patients import barcode_in, numbered_patient_in, patient_key
from slidewise.engine.inputs.source import Source
from slidewise.engine.inputs.splits import class_of, split_of
from slidewise.engine.training.data.corpus import select


def manifest(tmp_path, text):
    return collect(put(tmp_path / "m.csv", text)).sources


def test_spellings_of_one_patient_share_a_key_and_other_patients_do_not():
    patients = [
        ["7", "007", "7.0", "7,0", "'007", "7\u200b"],
        ["70", "070"],
        ["0", "000"],
        ["1234", "1,234", "1234.00"],
        ["P1", "p1", "P-01", "p_001", "P 1", "P\u20131"],
        ["P10"],
        ["1-11", "1_11", "01-011"],
        ["S19-0042", "s19_42"],
        ["S19-420"],
        ["11-1"],
        ["111"],
        ["0A01"],
        ["00A1"],
        ["TCGA-A6-2686", "tcga-a6-2686", "TCGA.A6.2686", "TCGA-A6-2686-01A"],
    ]
    keys = [{patient_key(spelling) for spelling in spellings} for spellings in patients]
    assert all(len(own) == 1 for own in keys)
    assert len(set().union(*keys)) == len(patients)


def test_names_that_tell_of_a_patient():
    name = "TCGA-COAD/tcga-a6-2686-01z-00-dx1.0540a027-2a0c-46c7-9af0-7b8672631de7"
    assert barcode_in(name) == ("TCGA-A6-2686", "A6", "TCGA-A6-2686-01Z-00-DX1")
    assert barcode_in("blk-X-TCGA-2G-AAFG_tile_3.png").patient == "TCGA-2G-AAFG"
    assert barcode_in("TCGA-OV-data/1") is None
    names = {"patient3_slide1_tile_7": "patient3", "a/Case12_HE": "Case12", "case_2021_001": None, "outpatient2": None}
    assert {name: numbered_patient_in(name) for name in names} == names


@pytest.mark.parametrize(
    "header",
    ["Patient Number", "subject_id", "PatientID", "Patient ID (anonymised)", "MRN", "PID", "Pat. Nr", "SUBJID"],
)
def test_the_patients_column_wins_over_an_accession(tmp_path, header):
    sources = manifest(tmp_path, f"path,SlideID,case_id,{header}\na.svs,1,S-1,P\nb.svs,2,S-2,P\nc.svs,3,S-3,NA")
    assert [(source.id, source.patient) for source in sources] == [("1", "P"), ("2", "P"), ("3", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,patient_id\na.svs,1.23457E+11", "row 2: the patient .* has rounded"),
        ("path,patient_id,mrn\na.svs,1,9\nb.svs,2,9", "'patient_id' and 'mrn', and they disagree"),
    ],
)
def test_patients_that_cannot_be_trusted_are_refused(tmp_path, text, message):
    with pytest.raises(SlidewiseError, match=message):
        manifest(tmp_path, text)


def test_train_leaves_out_what_a_folder_a_name_or_a_manifest_holds_out(tmp_path):
    patches = ("train/a/1.png", "testA/a/2.png", "val2017/a/3.png", "a/testB_4.png", "testis/5.png")
    assert [split_of(patch) for patch in patches] == ["train", "test", "val", "test", None]
    assert [split_of(f"{name}/a/1.png") for name in ("training_set", "TestSet", "dataset")] == ["train", "test", None]
    assert class_of("testA/1.png") is None
    sources = [Source("p", Path("p"), patches=patches), Source("testA/s", Path("s")), Source("test3", Path("t"))]
    sources += manifest(tmp_path, "path,subset\nlearn.svs,Train\nheld.svs,TEST\nfar.svs,external")
    wanted, _ = select(sources, None, ["train"], ())
    kept = [name for source, own in wanted.items() for name in own or [source.id]]
    assert kept == ["train/a/1.png", "testis/5.png", "test3", "learn"]
