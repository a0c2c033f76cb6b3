"""Files and names: every input gets its own id, and one status with its true reason."""

import os

import pydicom
import pytest
from pydicom import uid
from stores import h5_path, provenance, put, reasons, served, slide, slide_bytes, states

from slidewise.engine import SlidewiseError
from slidewise.engine.inputs.collect import collect
from slidewise.engine.inputs.fingerprint import fingerprint
from slidewise.engine.inputs.source import Source


def ids(inputs, **options):
    return [source.id for source in collect(inputs, **options).sources]


def radiograph(path, series):
    header = pydicom.Dataset()
    header.SOPClassUID, header.SOPInstanceUID, header.SeriesInstanceUID = uid.CTImageStorage, uid.generate_uid(), series
    path.parent.mkdir(parents=True, exist_ok=True)
    header.save_as(path, implicit_vr=True, enforce_file_format=True)


def test_each_name_is_its_own_whole_id(tmp_path, embedder):
    names = {
        "case.1.HE.tif": "case.1.HE",
        "case.1.PAS.tif": "case.1.PAS",
        "case.ome.tif": "case",
        "X.SVS": "X",
        "a/1.svs": "a/1",
        "b/1.svs": "b/1",
        "rein gauche é 腎.svs": "rein gauche é 腎",
        "007.svs": "007",
        os.fsdecode(b"caf\xe9.svs"): os.fsdecode(b"caf\xe9"),
    }
    for variant, name in enumerate(names):
        slide(tmp_path / "in" / name, variant)
    embedder.embed(tmp_path / "in", store := tmp_path / "store")
    assert states(store) == dict.fromkeys(names.values(), "done")
    for name, slide_id in names.items():
        assert provenance(store, slide_id)["fingerprint"] == fingerprint(Source("", tmp_path / "in" / name))


def test_two_files_with_one_id_are_refused_until_one_is_renamed(tmp_path, embedder):
    for variant, name in enumerate(["a/1.svs", "a/1.tif", "a/2.svs"]):
        slide(tmp_path / "in" / name, variant)
    embedder.embed(tmp_path / "in", store := tmp_path / "store")
    assert states(store) == {"a/1.svs": "failed", "a/1.tif": "failed", "a/2": "done"}
    assert all(str(tmp_path / "in" / name) in reasons(store)["a/1.svs"] for name in ("a/1.svs", "a/1.tif"))
    (tmp_path / "in/a/1.tif").rename(tmp_path / "in/a/3.tif")
    embedder.embed(tmp_path / "in", store)
    assert states(store) == {"a/1": "done", "a/2": "done", "a/3": "done"}


def test_refused_inputs_never_take_the_id_of_another(tmp_path):
    for name in ["one/1.svs", "one/1.tif", "one/1.tif.svs", "two/2.svs", "three/2.svs"]:
        put(tmp_path / name, name)
    sources = collect([tmp_path / "one", tmp_path / "two", tmp_path / "three"]).sources
    assert len({source.id for source in sources}) == 5
    assert [source.id for source in sources if not source.problem] == ["1.tif"]


def test_each_broken_input_gets_one_status_with_its_reason(tmp_path, embedder):
    folder, whole = tmp_path / "in", slide_bytes(1, 0.5)
    slide(folder / "good.svs")
    put(folder / "cut.svs", whole[: len(whole) // 2])
    put(folder / "zero.svs", b"")
    put(folder / "philips.isyntax", "<DataObject>")
    put(folder / "lone.mrxs", b"\xff\xd8 a thumbnail")
    put(folder / "orphan/Slidedat.ini", "[GENERAL]")
    (folder / "dangling.svs").symlink_to("nowhere.svs")
    (folder / "circle.svs").symlink_to("circle.svs")
    os.mkfifo(folder / "pipe.svs")
    for number in range(5):
        radiograph(folder / f"ct/IM{number}", "1.2.3")
    embedder.embed(folder, store := tmp_path / "store")
    expected = {
        "cut": "truncated",
        "zero": "is empty",
        "philips": "not supported",
        "lone": "needs its folder lone/",
        "orphan": "orphan.mrxs is not beside",
        "dangling": "No such file",
        "circle": "symbolic links",
        "pipe": "not a slide file",
        "ct": "DICOM",
    }
    assert states(store) == {"good": "done", **dict.fromkeys(expected, "failed")}
    assert {name: why for name, why in reasons(store).items() if why and expected[name] not in why} == {}
    assert served(store) == ["good"]


def test_the_files_of_one_slide_are_one_input(tmp_path):
    for name, series in [("one/a.dcm", 1), ("one/b.dcm", 1), ("two/a.dcm", 2), ("two/b.dcm", 2), ("two/c.dcm", 3)]:
        radiograph(tmp_path / name, f"1.2.{series}")
    for name in ["m.mrxs", "m/Slidedat.ini", "m/Data0000.dat", "v/h.vms", "v/h_macro.jpg"]:
        put(tmp_path / name, name)
    found = {source.id: len(source.files) for source in collect(tmp_path).sources}
    assert found == {"one": 2, "two/a": 2, "two/c": 1, "m": 3, "v/h": 1}
    assert ids([tmp_path / "one/b.dcm", tmp_path / "one/a.dcm"]) == ids(tmp_path / "one") == ["one"]


def test_a_real_dicom_series_is_one_slide(real_data, tmp_path, embedder):
    embedder.embed(real_data / "slides/boxes_dicom", tmp_path, slide_mpp=0.5)
    assert list(states(tmp_path)) == ["boxes_dicom"]


def test_clutter_is_passed_over_and_counted(tmp_path):
    for name in ["a.svs", "._a.svs", ".trash/b.svs", "__MACOSX/c.svs", "a.xml", "b.xml"]:
        put(tmp_path / name, name)
    (tmp_path / "loop").symlink_to(tmp_path)
    found = collect([tmp_path, tmp_path / "a.svs"])
    assert [source.id for source in found.sources] == ["a"]
    assert found.notes == ["Found 1 slide.", "Passed over, as not images: 2 .xml."]


@pytest.mark.parametrize("out", [".", "store"])
def test_a_store_among_the_slides_is_no_input(tmp_path, embedder, out):
    slide(tmp_path / "a.svs")
    for _ in range(2):
        embedder.embed(tmp_path, tmp_path / out)
    assert states(tmp_path / out) == {"a": "done"}
    assert ids(tmp_path) == ["a"]


def test_an_id_never_leads_outside_the_store(tmp_path, embedder):
    slide(tmp_path / "in/deep/a.svs")
    slide(tmp_path / f"in/{'n' * 230}.svs", 1)
    embedder.embed(tmp_path / "in/deep/..", store := tmp_path / "store")
    assert sorted(states(store).values()) == ["done", "failed"]
    assert h5_path(store, "deep/a").is_file()
    assert {path.name for path in tmp_path.iterdir()} == {"in", "store"}


def test_inputs_that_name_nothing_stop_the_run(tmp_path):
    put(tmp_path / "notes/readme.md", "")
    for inputs, message in [
        (tmp_path / "x.svs", "does not exist"),
        (tmp_path / "notes", "no slides"),
        ([], "No input"),
    ]:
        with pytest.raises(SlidewiseError, match=message):
            collect(inputs)


def test_a_fingerprint_samples_a_bounded_part_of_a_huge_file(tmp_path):
    def mark(name, size, ending):
        with (tmp_path / name).open("wb") as file:
            file.seek(size)
            file.write(ending)
        return fingerprint(Source(name, tmp_path / name))

    huge = 200 << 30  # sparse; reading it would take minutes
    assert mark("a.svs", huge, b"x") == mark("b.tif", huge, b"x")
    assert len({mark("a.svs", huge, b"x"), mark("a.svs", huge, b"y"), mark("a.svs", huge + 1, b"x")}) == 3
