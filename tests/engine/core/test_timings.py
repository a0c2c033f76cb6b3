from functools import partial

import pytest
import torch

from slidewise.engine.core import timings

CPU = torch.device("cpu")


@pytest.fixture
def race(monkeypatch, tmp_path):
    """Runs a timing in which each call takes the next of its contender's seconds. Returns the winner and the calls."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    clock = [0]
    monkeypatch.setattr(timings, "perf_counter", lambda: clock[0])

    def run(job, **seconds):
        calls = []

        def work(name):
            clock[0] += seconds[name][calls.count(name)]
            calls.append(name)

        return timings.fastest(job, {name: partial(work, name) for name in seconds}, CPU), "".join(calls)

    return run


def test_neither_a_slow_start_nor_a_busy_moment_decides(race):
    assert race("job", a=[1, 3, 3, 3], b=[90, 9, 2, 9]) == ("b", "abababab")


def test_a_result_is_kept_for_its_job_unless_its_file_is_damaged(race):
    assert race("job", a=[2] * 4, b=[1] * 4)[0] == "b"
    assert race("job", a=[], b=[]) == ("b", "")
    (kept,) = timings.timings_folder().iterdir()
    assert race("another job", a=[1] * 4, b=[2] * 4)[0] == "a"
    kept.write_text("[]")
    assert race("job", a=[1] * 4, b=[2] * 4)[0] == "a"


def test_a_folder_that_cannot_be_written_is_no_error(race, tmp_path):
    (tmp_path / "cache").touch()
    assert race("job", a=[2] * 4, b=[1] * 4)[0] == "b"
