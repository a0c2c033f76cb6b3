"""Clients of buckets may look for a cloud's metadata address, so their cases run in a network of their own."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from archives import PATIENCE_S, write_archive
from bucket_servers import isolated_job
from conftest import QUICK_ENCODER, needs
from slide_files import write_dicom, write_mrxs
from stores import put

from slidewise.engine import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.tables import read_table
from slidewise.engine.core.urls import public_url
from slidewise.engine.inputs.clients import checked_url
from slidewise.engine.inputs.manifest import _url_below
from slidewise.engine.inputs.names import Names
from slidewise.probes.predict.embedding import given_store

SIGNED = "https://reader:hidden@127.0.0.1:9/scans/case%201.svs?X-Amz-Credential=hidden%2Fs3&X-Amz-Signature=hidden"


def write_zarr(path, pixels):
    group = needs("zarr").open_group(path, mode="w", zarr_format=2)
    group.create_array("0", data=pixels.transpose(2, 0, 1), chunks=(3, 256, 256))
    axes = [{"name": "c"}, *({"name": axis, "unit": "micrometer"} for axis in "yx")]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 0.5, 0.5]}]}
    group.attrs["multiscales"] = [{"axes": axes, "datasets": [level]}]


def write_every_layout(folder, kidney):
    def pixels(number):
        return np.roll(kidney[384:1152, 384:1152], number, 0)

    write_archive(folder / "plain", 4)
    (folder / "plain/0003.svs").rename(folder / "plain/caså 3+a.svs")
    write_mrxs(folder / "m.mrxs", pixels(1))
    write_dicom(folder / "series", pixels(2))
    for path in write_dicom(folder / "two", pixels(3)):
        path.rename(path.with_name(f"IM{path.stem}"))
    for path in write_dicom(folder / "other", pixels(4), SeriesInstanceUID="2.25.7"):
        path.rename(folder / "two" / path.name)
    write_zarr(folder / "z.ome.zarr", pixels(5))
    for name in ("notes.txt", "README", ".old/a.svs", "plain/._0000.svs", "z.ome.zarr/.DS_Store"):
        put(folder / name, "no slide")
    for name in ("store/records/a.json", "store/overlays/a.jpg", "__MACOSX/a.svs"):
        put(folder / name, "no slide")


@pytest.mark.slow
def test_the_cases_against_real_servers(empty_network, embedder, kidney, tmp_path):
    for library in ("s3fs", "gcsfs", "gcp_storage_emulator"):
        needs(library)
    if not shutil.which("minio") and not os.environ.get("CI"):
        pytest.skip("needs MinIO's server, as .ci/run installs it")
    write_every_layout(tmp_path / "slides", kidney)
    report = embedder.embed(tmp_path / "slides", tmp_path / "store")
    assert [record.status for record in report.records] == ["done"] * 9

    cases = Path(__file__).with_name("bucket_cases.py")
    command = [sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "--tb=short", str(cases)]
    command += ["--basetemp", str(tmp_path / "cases"), "--durations=8"]
    with isolated_job(empty_network, command, {"TEST_LOCAL": str(tmp_path), "TEST_ENCODER": QUICK_ENCODER}) as job:
        out, errors = job.communicate(timeout=2 * PATIENCE_S)
    print(out, errors)
    assert job.returncode == 0


def test_a_manifest_of_signed_urls_serves_as_labels_and_gives_no_credential_away(tmp_path):
    table = read_table(put(tmp_path / "labels.csv", f"path,label\n{SIGNED},tumour\n"), ["path"])
    (cell,) = table.values(table.find("path"))
    assert cell == public_url(SIGNED) == "https://127.0.0.1:9/scans/case%201.svs"
    assert Names(["case 1", "case 2"]).find(cell, "row 2", is_path=True) == "case 1"


@pytest.mark.parametrize("quoted", [SIGNED, Path(SIGNED), SIGNED.replace("%20", " "), "s3://key:hid/den@bucket/a.svs"])
def test_no_error_quotes_a_credential(quoted):
    message = str(SlidewiseError(f"Cannot read {quoted} today."))
    assert "hid" not in message and message.endswith(".svs today.")


@pytest.mark.parametrize("out", ["s3://lab/store", Path("gs://lab/store"), SIGNED])
def test_a_url_is_never_taken_for_a_folder(out):
    with pytest.raises(SlidewiseError, match="not a URL"):
        user_path(out)
    assert given_store([SIGNED]) is None


@pytest.mark.parametrize("root", ["s3://lab", "https://reader:hidden@127.0.0.1:9"])
def test_a_manifests_relative_path_stays_in_its_bucket(root):
    assert _url_below(f"{root}/lists", "../scans/a.svs", "row 2") == f"{root}/scans/a.svs"
    assert _url_below(root, "./a.svs?mark=x//y", "row 2") == f"{root}/a.svs?mark=x//y"
    for folder, path in ((root, "../scans/a.svs"), (f"{root}/lists", "../../scans/a.svs")):
        with pytest.raises(SlidewiseError, match="row 2: its path leads out"):
            _url_below(folder, path, "row 2")


@pytest.mark.parametrize("password", ["hid#den", "12#hidden", "12/hidden", "12?hidden"])
def test_a_sign_in_a_password_does_not_make_the_users_name_a_host(password):
    with pytest.raises(SlidewiseError, match="# as %23") as refusal:
        checked_url(f"https://reader:{password}@127.0.0.1/a.svs")
    assert "hid" not in str(refusal.value)


def test_a_url_keeps_all_but_its_fragment():
    for url in (SIGNED, "https://127.0.0.1:9/a@2x.svs?by=a@b", "s3://lab/case #2.svs"):
        assert checked_url(url) == url
    assert checked_url("https://127.0.0.1/a.svs#token=hidden") == "https://127.0.0.1/a.svs"


def test_a_table_without_a_header_is_refused_without_its_credentials(tmp_path):
    with pytest.raises(SlidewiseError, match="no column") as refusal:
        read_table(put(tmp_path / "urls.txt", f"{SIGNED}\n"), ["path"])
    assert "hidden" not in str(refusal.value)
