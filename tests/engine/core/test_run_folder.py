"""A run's folder belongs to one job, and never costs the user a file."""

import errno
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from slidewise.engine import SlidewiseError
from slidewise.engine.core import claim
from slidewise.engine.core.run_folder import MANIFEST, Manifest, RunFolder, read_manifest


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def test_of_jobs_that_start_at_once_exactly_one_gets_the_folder(tmp_path):
    start = threading.Barrier(4)
    end = threading.Barrier(4)

    def job(_):
        start.wait()
        try:
            with RunFolder(tmp_path / "run", "train"):
                end.wait(30)
                return "held"
        except SlidewiseError as error:
            end.wait(30)
            return str(error)

    with ThreadPoolExecutor(4) as pool:
        outcomes = list(pool.map(job, range(4)))
    assert outcomes.count("held") == 1
    assert sum("is writing to" in outcome for outcome in outcomes) == 3


def test_a_killed_job_leaves_nothing_that_looks_finished_and_is_taken_over(tmp_path):
    code = f"""
import os
from slidewise.engine.core.run_folder import RunFolder
with RunFolder({str(tmp_path)!r}, "export") as folder, folder.staging() as staging:
    with staging.open("a.h5") as file:
        file.write(b"a")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    assert not list(tmp_path.rglob("*.h5")) and list(tmp_path.glob("UNFINISHED*"))
    with RunFolder(tmp_path, "export") as folder:
        folder.publish({"b.h5": b"b"})
    assert files_in(tmp_path) == {"b.h5": b"b"} and read_manifest(tmp_path).finished


def test_another_machines_claim_holds_only_while_its_heart_beats(tmp_path, monkeypatch):
    monkeypatch.setattr(claim, "HEARTBEAT_S", 0.02)
    with monkeypatch.context() as far:
        far.setattr(claim, "writer_name", lambda: "far-node-1")
        other = claim.Claim(tmp_path)
    with pytest.raises(SlidewiseError, match="far-node-1"), RunFolder(tmp_path, "train"):
        pass
    other.release()
    other.path.touch()
    os.utime(other.path, (time.time() - 59.8,) * 2)
    monkeypatch.setattr(claim, "ABANDONED_S", 59.9)
    with RunFolder(tmp_path, "train"), pytest.raises(SlidewiseError, match="no longer holds"):
        other.check()


def test_a_folder_is_tied_to_its_command_and_its_job(tmp_path):
    with RunFolder(tmp_path, "mil", ["results.json"]) as folder:
        assert not folder.check_job({"seed": 0, "ks": (1, 3)})
        folder.publish({"models/a": b"a", "results.json": b"1"})
    with pytest.raises(SlidewiseError, match="holds the results of `mil`"), RunFolder(tmp_path, "study"):
        pass
    with RunFolder(tmp_path, "mil", ["results.json"]) as folder:
        assert folder.check_job({"seed": 0, "ks": (1, 3)})
        with pytest.raises(SlidewiseError, match="seed is 0, not 1"):
            folder.check_job({"seed": 1, "ks": (1, 3)})
    assert files_in(tmp_path) == {"models/a": b"a", "results.json": b"1"}


def test_only_its_own_files_are_replaced_or_deleted(tmp_path):
    with RunFolder(tmp_path, "probe") as folder:
        folder.publish({"figures/a": b"a", "figures/b": b"b", "model": b"m"})
    (tmp_path / "figures/mine").write_bytes(b"mine")
    with RunFolder(tmp_path, "probe") as folder:
        with pytest.raises(SlidewiseError, match="mine exists and was not written by `probe`"):
            folder.publish({"figures/a": b"new", "figures/mine": b"new"})
        assert (tmp_path / "figures/a").read_bytes() == b"a"
        folder.publish({"figures/a": b"new"}, keep=["model"])
    assert files_in(tmp_path) == {"figures/a": b"new", "figures/mine": b"mine", "model": b"m"}


def test_a_users_file_under_an_outputs_name_is_refused_before_any_work(tmp_path):
    (tmp_path / "log.csv").write_bytes(b"mine")
    with pytest.raises(SlidewiseError, match=r"log\.csv exists"), RunFolder(tmp_path, "train", ["log.csv"]):
        pass
    assert os.listdir(tmp_path) == ["log.csv"]  # noqa: PTH208
    with RunFolder(tmp_path, "train", ["log.csv"], lambda _: Manifest("train", outputs=["log.csv"])) as folder:
        assert folder.earlier


def test_a_job_that_fails_before_it_writes_leaves_no_trace(tmp_path):
    with pytest.raises(KeyboardInterrupt), RunFolder(tmp_path / "a/b", "mil") as folder, folder.staging() as staging:
        with staging.open("results.json") as file:
            file.write(b"1")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("count", [1, 30])
def test_no_result_takes_its_name_if_one_cannot_reach_the_disk(tmp_path, monkeypatch, count):
    def fail_on_the_marked_file(descriptor):
        if os.pread(descriptor, 3, 0) == b"bad":
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fail_on_the_marked_file)
    with RunFolder(tmp_path, "export") as folder, pytest.raises(SlidewiseError, match=r"file-0.*Input/output"):
        folder.publish({f"file-{number}": b"good" if number else b"bad" for number in range(count)})
    assert files_in(tmp_path) == {}
