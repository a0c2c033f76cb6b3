import os
import subprocess
import sys

import pytest
from archives import can_unshare
from ray_cluster import OWN_PROCESSES
from stores import put

from slidewise.engine import Runtime
from slidewise.engine.core import quota
from slidewise.engine.core.atomic import atomic_file
from slidewise.engine.core.settings import keep_libraries_to_quota, usable_cores
from slidewise.engine.pipeline.workers import WorkerPool

V1_LINES = "5:cpuset:/other\n4:cpu,cpuacct:/docker/3fa9\n0::/"
V1_PERIOD = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.fixture
def large_host(tmp_path, monkeypatch):
    """128 cores, and control groups' files as the kernel writes them."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(128)), raising=False)
    monkeypatch.setattr(quota, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(quota, "GROUPS", tmp_path)

    def write(own, files):
        for name, text in {"own": own, **files}.items():
            put(tmp_path / name, text + "\n")

    return write


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "max 100000"}, 128),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "20000000 100000"}, 128),
        ("0::/pod/job", {"pod/cpu.max": "125000 50000", "pod/job/cpu.max": "800000 100000"}, 3),
        (V1_LINES, {"cpu/cpu.cfs_quota_us": "400000", **V1_PERIOD}, 4),
        (V1_LINES, {"cpu/cpu.cfs_quota_us": "-1", **V1_PERIOD}, 128),
    ],
)
def test_no_more_streams_start_than_the_quota_has_cores(large_host, own, files, cores):
    assert usable_cores() == 128  # without control groups
    large_host(own, files)
    assert usable_cores() == WorkerPool([], Runtime(), None)._cores == cores


def test_libraries_keep_to_the_quota_unless_the_user_has_chosen(large_host, monkeypatch):
    monkeypatch.setattr(os, "environ", {"NUMBA_NUM_THREADS": "2"})
    keep_libraries_to_quota()
    assert os.environ == {"NUMBA_NUM_THREADS": "2"}
    large_host("0::/", {"cpu.max": "400000 100000"})
    keep_libraries_to_quota()
    assert os.environ == {"NUMBA_NUM_THREADS": "2", "OMP_NUM_THREADS": "4"}


CLEAR_UP = """
import sys
from pathlib import Path
from slidewise.engine.core.atomic import remove_abandoned

remove_abandoned(Path(sys.argv[1]))
"""


def test_a_container_with_our_host_name_and_other_process_ids_spares_our_temporary_file(tmp_path):
    if not can_unshare(*OWN_PROCESSES[1:]):
        pytest.skip("needs a namespace of process ids")
    in_container = ["unshare", "--map-root-user", *OWN_PROCESSES[1:], sys.executable, "-c", CLEAR_UP]
    with atomic_file(tmp_path / "a.h5") as file:
        file.write(b"features")
        subprocess.run([*in_container, tmp_path / "a.h5"], check=True)
    assert (tmp_path / "a.h5").read_bytes() == b"features"
