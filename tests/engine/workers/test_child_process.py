"""Functions in a supervised child: their results, errors, crashes and hangs, all for real."""

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from archives import Faults, write_archive

from slidewise.engine import Slide, SlidewiseError, open_slide
from slidewise.engine.core.validation import check_range
from slidewise.engine.slides.supervised import SlideReader
from slidewise.engine.workers.child import SLOT_BYTES, SLOTS
from slidewise.engine.workers.worker import CrashError, Worker, WorkerLostError


def test_arrays_of_any_size_and_layout_come_back_whole_to_many_threads():
    sizes = [0, 10, SLOT_BYTES // 8 + 1, *range(20_000, 20_000 + 4 * SLOTS)]
    with Worker() as worker, ThreadPoolExecutor(2 * SLOTS) as threads:
        found = list(threads.map(lambda size: worker.call(np.arange, size, 2 * size), sizes))
        square = np.arange(40_000).reshape(200, 200)
        assert np.array_equal(worker.call(np.transpose, square), square.T)
        assert np.array_equal(worker.call(np.split, square, 2, 1), np.split(square, 2, 1))
        with pytest.raises(SlidewiseError, match="at least 1"):
            worker.call(check_range, "size", 0, 1)
    assert all(np.array_equal(array, np.arange(size, 2 * size)) for array, size in zip(found, sizes, strict=True))
    with pytest.raises(WorkerLostError):
        worker.call(os.getpid)


def test_a_call_that_crashes_or_hangs_fails_alone_and_is_not_made_again():
    with Worker(timeout_s=60) as worker, ThreadPoolExecutor(1) as threads:
        beside = threads.submit(worker.call, time.sleep, 0.2)
        with pytest.raises(CrashError, match=r"crashed \(SIGSEGV\)"):
            worker.call(ctypes.string_at, 0, subject="bad")
        assert beside.result() is None
        pid = worker.call(os.getpid)
        with pytest.raises(CrashError, match="SIGSEGV"):
            worker.call(ctypes.string_at, 0, subject="bad")
        assert worker.call(os.getpid) == pid
    with Worker(timeout_s=0.1) as worker, pytest.raises(CrashError, match="hung"):
        worker.call(time.sleep, 600)


def test_a_supervised_slide_has_the_same_pixels_and_outlives_another_that_crashes(tmp_path, monkeypatch):
    sound, bad = sorted(write_archive(tmp_path / "archive", 2).iterdir())
    faults = Faults(tmp_path / "faults")
    for name, value in faults.variables.items():
        monkeypatch.setenv(name, value)
    faults.order("0001.segfault")
    with SlideReader() as reader, reader.open(sound) as supervised, open_slide(sound) as plain:
        with pytest.raises(CrashError, match="SIGSEGV"):
            reader.call([bad], Slide.thumbnail, 100)
        assert (supervised.width, supervised.mpp, len(supervised.levels)) == (plain.width, plain.mpp, 2)
        assert supervised.read_region(200, 300, 400, 100) == plain.read_region(200, 300, 400, 100)
        assert supervised.thumbnail(100) == reader.call([sound], Slide.thumbnail, 100) == plain.thumbnail(100)
