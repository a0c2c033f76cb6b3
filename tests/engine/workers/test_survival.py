"""Crashes, hangs, signals, kills, rivals and a full disk, all for real."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from archives import (
    PATIENCE_S,
    Faults,
    can_unshare,
    differences,
    fill_disk,
    finished,
    group_members,
    job,
    kill_at_random,
    wait_until,
    with_few_files,
    with_tmpfs,
    write_archive,
)
from conftest import QUICK_ENCODER, command

from slidewise.engine import Embedder, Observer, Runtime, SlidewiseError, Store
from slidewise.engine.workers.process import MAX_OVERTAKEN, Watchdog

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="watches processes through /proc")
SLIDES = 24


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return write_archive(tmp_path_factory.mktemp("archive"), SLIDES)


@pytest.fixture(scope="module")
def clean(archive, embedder, tmp_path_factory):
    store = tmp_path_factory.mktemp("clean")
    embedder.embed(archive, store)
    assert finished(store) == SLIDES
    return store


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def faults(tmp_path):
    return Faults(tmp_path / "faults")


def embed_command(archive, store, *more):
    return command("embed", archive, "--out", store, "--encoder", QUICK_ENCODER, "--device", "cpu", *more)


def run(arguments, **options):
    return subprocess.run(arguments, capture_output=True, text=True, timeout=PATIENCE_S, **options)


@pytest.mark.slow
def test_slides_that_crash_or_hang_fail_alone(archive, clean, store, faults, embedder):
    faults.order("0003.segfault", "0011.block")
    result = run(embed_command(archive, store, "--timeout", 2), env=faults.environment)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert {record.id: record.reason for record in Store(store).status() if record.status != "done"} == {
        "0003": "the process that read it crashed (SIGSEGV)",
        "0011": "the process that read it hung, with no progress for 2 s",
    }
    assert {Path(name).stem for name in differences(store, clean)} == {"0003", "0011"}
    embedder.embed(archive, store)
    assert differences(store, clean) == []


@pytest.mark.slow
def test_a_worker_that_dies_on_everything_stops_the_run_and_blames_no_slide(archive, store, faults):
    faults.order("all.segfault")
    result = run(embed_command(archive, store), env=faults.environment)
    assert result.returncode == 2
    assert result.stderr.endswith("Error: The worker process crashed (SIGSEGV) while embedding a sound test slide.\n")
    assert {record.status for record in Store(store).status()} == {"pending"}


def test_a_waiting_call_is_hung_only_once_later_ones_keep_passing_it():
    watchdog = Watchdog(timeout_s=0.001)
    watchdog.began(0)
    time.sleep(0.002)
    assert watchdog.finds_hang()
    watchdog.timeout_s = 0.2
    time.sleep(0.2)
    watchdog.finds_hang()
    for number, tiles in enumerate([0] * 100 + [8] * MAX_OVERTAKEN, 1):  # slides without tiles take no turn
        watchdog.began(number)
        watchdog.advanced(number, tiles)
        assert not watchdog.finds_hang()
        watchdog.ended(number)
    assert watchdog.finds_hang()


def assert_stops(process, send, number, store):
    send(process.pid, number)
    errors = process.communicate(timeout=PATIENCE_S)[1]
    assert process.returncode == 128 + number
    assert "Traceback" not in errors and errors.splitlines()[-1].startswith("Stopped.")
    assert group_members(process.pid) == [] and list(store.rglob("*.tmp")) == []


def handles_signals(pid):
    """Whether the command has come as far as its first slow import, which follows its handlers."""
    return "_hashlib" in Path(f"/proc/{pid}/maps").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("moment", [handles_signals, lambda pid: len(group_members(pid)) > 1], ids=["imports", "spawn"])
def test_a_signal_during_start_up_stops_cleanly(archive, store, number, moment):
    with job(embed_command(archive, store)) as process:
        wait_until(lambda: moment(process.pid), "start-up")
        assert_stops(process, os.killpg, number, store)


@pytest.mark.slow
def test_a_signal_among_slides_stops_cleanly(archive, clean, store, faults, embedder):
    faults.order("0011.block")
    with job(embed_command(archive, store), env=faults.environment) as process:
        wait_until(lambda: finished(store) > 2, "some slides")
        assert_stops(process, os.kill, signal.SIGTERM, store)
    kept = finished(store)
    assert embedder.embed(archive, store).already_done == kept
    assert differences(store, clean) == []


def test_a_frozen_worker_ends_with_its_killed_parent(archive, faults):
    faults.order("all.freeze")
    with job(command("inspect", archive), env=faults.environment) as process:
        faults.wait()
        assert len(group_members(process.pid)) == 2
        process.kill()
        wait_until(lambda: not group_members(process.pid), "the worker to end")


@pytest.mark.slow
def test_kills_lose_nothing(archive, clean, store, embedder):
    rng = random.Random(0)
    assert any([kill_at_random(embed_command(archive, store), store, rng, most_slides=4) for _ in range(2)])  # noqa: C419
    embedder.embed(archive, store)
    assert differences(store, clean) == []


@pytest.mark.slow
def test_two_jobs_share_a_store(archive, clean, store, faults):
    faults.order("all.block")
    arguments = embed_command(archive, store)
    with job(arguments, env=faults.environment) as one, job(arguments, env=faults.environment) as other:
        faults.wait(processes=2)
        faults.order()
        assert [process.wait(PATIENCE_S) for process in (one, other)] == [0, 0]
    assert differences(store, clean) == []


@pytest.mark.slow
@pytest.mark.skipif(not can_unshare("--mount"), reason="needs a mount namespace")
def test_a_full_disk_stops_the_run_and_leaves_only_whole_files(archive, clean, store, tmp_path, embedder):
    size = sum(path.stat().st_size for path in clean.rglob("*.*")) // 2 + 4096 * SLIDES
    result = fill_disk(embed_command(archive, tmp_path / "disk/store"), tmp_path / "disk", size, store)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.endswith("No space left on device. Finished slides are kept; a rerun goes on.\n")
    assert 0 < finished(store) < SLIDES
    assert [name for name in differences(store, clean) if (store / name).exists() and not name.endswith(".json")] == []
    embedder.embed(archive, store)
    assert differences(store, clean) == []


@pytest.mark.slow
@pytest.mark.skipif(not can_unshare("--mount"), reason="needs a mount namespace")
def test_few_handles_little_shared_memory_and_no_locks_make_no_difference(archive, clean, store, faults):
    if not faults.refuses_locks():
        pytest.skip("needs a kernel that filters system calls")
    result = run(with_tmpfs(with_few_files(embed_command(archive, store)), "/dev/shm", 4096), env=faults.environment)
    assert result.returncode == 0, result.stderr
    assert differences(store, clean) == []


def test_a_run_leaves_no_handles_open(archive, store, embedder):
    def handles():
        embedder.embed(archive, store)
        shutil.rmtree(store)
        return [len(os.listdir(f"/proc/{pid}/fd")) for pid in (os.getpid(), worker.process.pid)]  # noqa: PTH208

    embedder.embed(archive / "0000.svs", store)
    (worker,) = embedder._pool.workers
    assert handles() == handles()


def test_an_absent_input_does_not_wait_for_the_encoders(store, tmp_path):
    os.mkfifo(weights := tmp_path / "never-arrives.pt")
    with Embedder(f"resnet18@{weights}") as waiting, pytest.raises(SlidewiseError, match=r"absent.* does not exist"):
        waiting.embed(tmp_path / "absent", store)


@pytest.mark.slow
def test_one_worker_for_each_gpu_and_the_rest_go_on_when_one_is_lost(archive, clean, store, monkeypatch):
    """CPU workers stand in the GPUs' places."""
    notes, observer = [], Observer()
    observer.note = notes.append
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, 6")
    with Embedder(QUICK_ENCODER, Runtime(device="cpu", threads=5)) as several:
        several._pool.launch()
        several._pool.spread(2)
        workers = several._pool.workers
        assert [(w.threads, w.process.environment.get("CUDA_VISIBLE_DEVICES")) for w in workers] == [
            (2, None),
            (2, "6"),
        ]
        workers[0].close()
        several.embed(archive, store, observer=observer)
    assert sum("The other workers take over" in note for note in notes) == 1
    assert differences(store, clean) == []
