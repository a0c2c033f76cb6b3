"""Slides at URLs, against MinIO and an emulator of Google's storage. test_buckets.py runs these, on loopback alone."""

import json
import logging
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from archives import content, wait_until
from bucket_servers import KEY, SECRET, Relay, bytes_below, check_isolated, minio

from slidewise.engine import Embedder, Runtime, SlidewiseError, Store, inspect
from slidewise.engine.core.errors import SlideError
from slidewise.engine.inputs import clients, remote
from slidewise.engine.inputs.collect import collect
from slidewise.engine.inputs.copies import full_digest
from slidewise.engine.inputs.fingerprint import WINDOW_BYTES, fingerprint
from slidewise.engine.inputs.scratch import Scratch
from slidewise.engine.inputs.shards import size_of, take_shard
from slidewise.engine.store.sources import checked_source

check_isolated()
LOCAL = Path(os.environ["TEST_LOCAL"])
SLIDES = LOCAL / "slides"
SCRATCH = LOCAL / "scratch"
FIRST = SLIDES / "plain/0000.svs"
TLS_PORT = 9443
CERTIFICATE = LOCAL / "certificate.pem"
SELF_SIGNED = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
subprocess.run([*SELF_SIGNED.split(), "-keyout", CERTIFICATE, "-out", CERTIFICATE], check=True, capture_output=True)
os.environ["SSL_CERT_FILE"] = str(CERTIFICATE)  # aiohttp reads it when it is imported


def files_below(folder):
    return {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def embedder():
    with Embedder(os.environ["TEST_ENCODER"], Runtime(device="cpu", scratch=SCRATCH)) as warm:
        warm._pool.launch()
        yield warm


@pytest.fixture(scope="module")
def s3(embedder):
    with minio(LOCAL / "minio") as direct:
        direct.mkdir("lab")
        direct.pipe({f"lab/slides/{name}": path.read_bytes() for name, path in files_below(SLIDES).items()})
        yield direct


@pytest.fixture(scope="module")
def relays(s3):
    with Relay() as plain, Relay(TLS_PORT, certificate=CERTIFICATE) as secure:
        yield plain, secure


@pytest.fixture(autouse=True)
def relay(relays, monkeypatch):
    monkeypatch.setattr(clients, "RETRY_WAITS_S", (0, 0, 0))
    monkeypatch.setattr(remote, "PART_BYTES", 50_000)
    for each in relays:
        each.reset()
    return relays[0]


def sources_of(*inputs, **options):
    return collect(inputs, urls=True, **options).sources


def features(store):
    return {name: held for name, held in content(store).items() if name.endswith((".h5", ".jpg"))}


def outcomes(report):
    return {record.id: record.reason or record.status for record in report.records}


def is_download(length):
    return length > WINDOW_BYTES


def signed(path, seconds=600):
    import s3fs

    options = {"endpoint_url": f"https://127.0.0.1:{TLS_PORT}", "config_kwargs": {"signature_version": "s3v4"}}
    return s3fs.S3FileSystem(**options).url(path, seconds)


def manifest(folder, *paths):
    (folder / "manifest.csv").write_text("\n".join(["path", *map(str, paths)]))
    return folder / "manifest.csv"


def test_a_prefix_holds_the_same_slides_and_shards_as_its_folder():
    def facts(sources):
        return [(source.id, size_of(source), fingerprint(source), full_digest(source)) for source in sources]

    listed, local = sources_of("s3://lab/slides"), sources_of(SLIDES)
    assert facts(listed) == facts(local)
    for index in range(3):
        assert [s.id for s in take_shard(listed, index, 3)] == [s.id for s in take_shard(local, index, 3)]


def test_a_manifest_names_slides_of_several_files_as_it_does_on_a_disk(s3, tmp_path):
    rows = ["m.mrxs", "series", "two/IM4", "two/4.dcm", "z.ome.zarr/", "plain/caså 3+a.svs"]
    s3.put_file(manifest(tmp_path, *rows), "lab/slides/cohort.csv")
    copy = shutil.copytree(SLIDES, tmp_path / "slides")
    expected = [(source.id, fingerprint(source)) for source in sources_of(manifest(copy, *rows))]
    assert [(source.id, fingerprint(source)) for source in sources_of("s3://lab/slides/cohort.csv")] == expected
    elsewhere = sources_of(manifest(tmp_path, *(f"s3://lab/slides/{row}" for row in rows)))
    assert [fingerprint(source) for source in elsewhere] == [mark for _, mark in expected]


def test_features_equal_the_local_ones_and_a_rerun_or_a_move_fetches_no_slide(embedder, relay, tmp_path):
    report = embedder.embed("s3://lab/slides/", tmp_path / "store")
    assert not report.failed and features(tmp_path / "store") == features(LOCAL / "store")
    assert not any(SCRATCH.iterdir())
    record = Store(tmp_path / "store").record("m")
    assert (record.source, record.origin) == ("s3://lab/slides/m.mrxs", "s3://lab/slides")

    relay.reset()
    with pytest.raises(SlideError, match=r"is at s3://lab/slides/m\.mrxs.*mount its bucket"):
        checked_source(record)
    assert relay.requests == 0
    assert embedder.embed("s3://lab/slides", tmp_path / "store").already_done == 9
    assert {path.split("/")[3] for path, _, _ in relay.reads} == {"series", "two", "README"}  # DICOM's headers

    assert embedder.embed(SLIDES, tmp_path / "store").already_done == 9
    assert checked_source(Store(tmp_path / "store").record("m")).path == SLIDES / "m.mrxs"
    relay.reset()
    assert embedder.embed(["s3://lab/slides/m.mrxs"], tmp_path / "store").already_done == 1
    assert sum(length for _, _, length in relay.reads) < 20 * WINDOW_BYTES


def test_a_dropped_connection_and_a_busy_server_are_tried_again(embedder, relay, tmp_path):
    attempts = Counter()

    def fault(path, start, length):
        attempts[path, start, length] += 1
        if path.endswith("0001.svs") and is_download(length):
            return "drop"
        if path.endswith("0000.svs") and start == 0:
            return {1: "drop", 2: 503}.get(attempts[path, start, length])
        return None

    relay.fault = fault
    found = outcomes(embedder.embed([f"s3://lab/slides/plain/000{n}.svs" for n in (0, 1)], tmp_path))
    assert found["0000"] == "done" and "could not be fetched in 4 attempts" in found["0001"]
    assert attempts["/lab/slides/plain/0000.svs", 0, 50_000] == 3


def test_a_missing_object_or_a_refused_one_fails_alone(embedder, s3, tmp_path, monkeypatch):
    s3.mkdir("open")
    for name in ("public", "private"):
        s3.put_file(FIRST, f"open/{name}.svs")
    grant = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::open/pub*"}
    s3.call_s3("put_bucket_policy", Bucket="open", Policy=json.dumps({"Version": "2012-10-17", "Statement": [grant]}))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    rows = [f"s3://open/{name}.svs" for name in ("public", "private", "published")]
    assert outcomes(embedder.embed(manifest(tmp_path, *rows), tmp_path / "store")) == {
        "public": "done",
        "private": "access to it was refused (HTTP 403, AccessDenied); no credentials were found, so none were sent",
        "published": "it does not exist (HTTP 404, NoSuchKey)",
    }


@pytest.mark.parametrize(
    ("variable", "code"),
    [("AWS_ACCESS_KEY_ID", "InvalidAccessKeyId"), ("AWS_SECRET_ACCESS_KEY", "SignatureDoesNotMatch")],
)
def test_a_wrong_key_is_named_as_the_cause(variable, code, monkeypatch):
    monkeypatch.setenv(variable, "mistyped")
    wrong, local = sources_of("s3://lab/slides/m.mrxs", FIRST)
    assert (wrong.problem, local.problem) == (f"access to it was refused (HTTP 403, {code})", None)
    with pytest.raises(SlidewiseError, match=f"s3://lab/slides cannot be listed.*{code}"):
        sources_of("s3://lab/slides")


def test_credentials_reach_no_record_log_or_report(embedder, relays, tmp_path, caplog, capfd):
    good, twin = signed("lab/slides/plain/caså 3+a.svs"), signed("lab/slides/plain/0002.svs")
    tampered = signed("lab/slides/plain/0001.svs") + "0"
    broken = signed("lab/slides/plain/0000.svs")
    login = f"https://reader:{SECRET}@127.0.0.1:{TLS_PORT}/lab/login.svs"
    inputs = [good, manifest(tmp_path, tampered, broken, login, twin, "s3://lab/slides/plain/0002.svs")]
    inputs.append("s3://lab/slides/m.mrxs")
    relays[1].fault = lambda path, start, length: "drop" if "0000" in path and is_download(length) else None
    with caplog.at_level(logging.DEBUG):
        report = embedder.embed(inputs, tmp_path / "store", observer=print)
        sources = sources_of(*inputs)
    found = outcomes(report)
    assert (found["caså 3+a"], found["m"]) == ("done", "done")
    assert "HTTP 403" in found["0001"] and "4 attempts" in found["0000"] and "refused" in found["login"]
    assert sum("would share the id" in reason for reason in found.values()) == 2

    stored = b"".join(name.encode() + path.read_bytes() for name, path in files_below(tmp_path / "store").items())
    shown = f"{report} {sources} {caplog.text} {capfd.readouterr()}".encode() + stored
    assert b"/lab/slides/plain/0001.svs" in stored
    for secret in (KEY, SECRET, "X-Amz-Signature", good[-20:]):
        assert secret.encode() not in shown

    relays[1].reset()
    assert embedder.embed(signed("lab/slides/plain/caså 3+a.svs", 900), tmp_path / "store").already_done == 1
    assert [length for _, _, length in relays[1].reads] == [1]


def test_a_server_that_ignores_ranges_is_refused(relays):
    relays[1].fault = lambda *_: "whole"
    assert "does not send parts" in sources_of(signed("lab/slides/plain/0000.svs"))[0].problem


def test_an_object_that_changes_is_never_taken_for_what_it_was(embedder, s3, relay, tmp_path):
    original = FIRST.read_bytes()
    edited = bytearray(original)
    edited[WINDOW_BYTES + 1] ^= 1  # between two windows of the fingerprint
    s3.pipe("lab/changing/a.svs", original)

    def replace_it(path, start, length):
        if start == 50_000:
            s3.pipe("lab/changing/a.svs", bytes(edited))

    relay.fault = replace_it
    assert outcomes(embedder.embed("s3://lab/changing", tmp_path)) == {"a": clients.CHANGED}
    relay.reset()
    s3.pipe("lab/changing/a.svs", original)
    assert outcomes(embedder.embed("s3://lab/changing", tmp_path)) == {"a": "done"}
    s3.put_file(SLIDES / "plain/0001.svs", "lab/changing/a.svs")
    assert "has changed since it was embedded" in outcomes(embedder.embed("s3://lab/changing", tmp_path))["a"]
    assert outcomes(embedder.embed("s3://lab/changing", tmp_path, overwrite=True)) == {"a": "done"}

    s3.put_file(FIRST, "lab/second/a.svs")
    (refusal,) = outcomes(embedder.embed("s3://lab/second", tmp_path, overwrite=True)).values()
    assert "belongs to another slide in this store, s3://lab/changing/a.svs" in refusal


def test_copies_are_compared_once(embedder, s3, relay, tmp_path):
    s3.pipe({f"lab/copies/{name}.svs": FIRST.read_bytes() for name in "ab"})
    for _ in range(2):
        relay.reset()
        found = outcomes(embedder.embed("s3://lab/copies", tmp_path))
        assert found == {"a": "done", "b": "it is a duplicate of a, and is not stored twice"}
    assert relay.reads == []


def test_a_dicom_series_is_not_embedded_without_a_file_that_cannot_be_read(relay):
    relay.fault = lambda path, start, length: 403 if path.endswith("series/1.dcm") else None
    (series,) = sources_of("s3://lab/slides/series")
    assert series.id == "series" and "may be DICOM and cannot be read" in series.problem


def test_the_scratch_folder_keeps_to_its_limit_and_a_larger_slide_fails_alone(relay, tmp_path):
    sources = sources_of("s3://lab/slides")
    limit = 2.5 * FIRST.stat().st_size
    held = []
    relay.fault = lambda *_: held.append(bytes_below(tmp_path))
    problems = {}
    with Scratch(sources, Runtime(scratch=tmp_path, scratch_gb=limit / 1e9), 4) as scratch:
        assert scratch.folder.stat().st_mode & 0o077 == 0
        for source in scratch:
            held.append(bytes_below(tmp_path))
            problems[source.id] = source.problem
            scratch.release(source)
    assert 0 < max(held) <= limit and not any(tmp_path.iterdir())
    assert "raise --scratch-gb" in problems.pop("z") and list(problems.values()) == [None] * 8


FETCH = """
import sys
from slidewise.engine import Runtime
from slidewise.engine.inputs.collect import collect
from slidewise.engine.inputs.scratch import Scratch

with Scratch(collect("s3://lab/slides/plain", urls=True).sources, Runtime(scratch=sys.argv[1]), 1) as scratch:
    list(scratch)
"""


def test_what_a_killed_job_fetched_is_removed_and_a_living_jobs_is_not(relay, tmp_path):
    def start_another():
        with Scratch([], Runtime(scratch=tmp_path), 1):
            pass

    with subprocess.Popen([sys.executable, "-c", FETCH, tmp_path]) as job:
        relay.fault = lambda path, start, length: job.wait() if path.endswith("0001.svs") else None
        try:
            wait_until(lambda: bytes_below(tmp_path) or job.poll() is not None, "a download")
            start_another()
            assert bytes_below(tmp_path)
        finally:
            job.kill()
    start_another()
    assert not any(tmp_path.iterdir())


def test_inspect_finds_what_it_finds_on_a_disk():
    surveys = inspect(["s3://lab/slides/m.mrxs", "s3://lab/absent.svs"], runtime=Runtime(scratch=SCRATCH))
    tiles = Store(LOCAL / "store").record("m").tiles
    assert [(each.path, each.tiles) for each in surveys] == [
        ("s3://lab/slides/m.mrxs", tiles),
        ("s3://lab/absent.svs", 0),
    ]
    assert "does not exist" in surveys[1].problem and not any(SCRATCH.iterdir())


def test_a_host_that_does_not_answer_is_not_asked_for_every_row(relays, tmp_path):
    relays[1].fault = lambda *_: 503
    rows = [f"https://127.0.0.1:{TLS_PORT}/lab/{number}.svs" for number in range(200)]
    assert all("HTTP 503" in source.problem for source in sources_of(manifest(tmp_path, *rows)))
    assert relays[1].requests < 200


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("s3://lab/slides", {"urls": False}, "needed as files"),
        ("s3://lab/slides", {"kind": "patches"}, "Patches cannot be read from URLs"),
        (f"s3://{KEY}:a/{SECRET}@lab/a.svs", {}, "no key before it"),
        (f"s3://lab/a.svs?token={SECRET}", {}, "no query after it"),
        (f"https://{KEY}:a/{SECRET}@127.0.0.1/a.svs", {}, "write / as %2F"),
        (f"sftp://{KEY}:{SECRET}@127.0.0.1/a.svs", {}, "sftp:// URLs are not supported"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_before_anyone_is_asked(url, options, message, relay):
    with pytest.raises(SlidewiseError, match=message) as refusal:
        collect(url, **{"urls": True} | options)
    assert SECRET not in str(refusal.value) and relay.requests == 0


def test_the_machines_own_role_is_no_source_of_credentials():
    methods = [provider.METHOD for provider in clients.aws_session(None).get_component("credential_provider").providers]
    assert "env" in methods and "iam-role" not in methods


def test_googles_storage(embedder, tmp_path):
    import gcsfs.core
    from gcp_storage_emulator.server import create_server

    with create_server("127.0.0.1", 9023, in_memory=True, default_bucket="lab"):
        direct = gcsfs.core.GCSFileSystem(token="anon")
        for name, path in files_below(SLIDES).items():
            if name.startswith(("m", "series")):
                direct.pipe(f"lab/slides/{name}", path.read_bytes())
        found = outcomes(embedder.embed(["gs://lab/slides", "gs://lab/absent.svs"], tmp_path))
        assert found == {"m": "done", "series": "done", "absent": "it does not exist (HTTP 404)"}
        assert features(tmp_path).items() <= features(LOCAL / "store").items()
        assert Store(tmp_path).record("m").version
