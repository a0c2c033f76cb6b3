"""How long the GPU path holds Python's interpreter lock for each stored tile: `python -m benchmarks.gpu_lock`.

Only one thread at a time can hold the lock, so this limits the tiles a second however many cores feed the card. A whole
slide goes through the GPU path's host side, from opening it to writing its features, with the resampling kernel and the
encoder left out. nvImageCodec runs in its CPU mode. It needs Linux, and no GPU.

All the work is done on one thread, which a timer interrupts to ask whether it holds the lock. Time that several threads
would lose in handing the lock over is therefore not counted.
"""

import argparse
import ctypes
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

from benchmarks.embedding import MPP
from benchmarks.gpu_case import APERIO, FULL
from benchmarks.harness import Bench
from benchmarks.schedule import is_installed
from slidewise.engine import Settings
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.inputs.collect import collect
from slidewise.engine.pipeline import cuda
from slidewise.engine.pipeline.batches import chunks_under
from slidewise.engine.pipeline.choose import DecoderChooser
from slidewise.engine.pipeline.job import Job
from slidewise.engine.pipeline.task import Request, Task
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.store.store import create_store
from slidewise.engine.tissue.grid import Grid
from slidewise.engine.workers.process import ENVIRONMENT

TARGET_US = 5
INTERVAL_S = 200e-6
THREADS = 16  # that the work is divided for
WIDTH = 2048  # of the features that are written, as ResNet-50's
CPU = torch.device("cpu")


class LockSampler:
    """Counts, in a signal handler of machine code, how often the main thread is found holding the lock."""

    def __init__(self) -> None:
        self._counts = np.zeros(2, np.int64)  # of samples without the lock, and with it
        holds_lock = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))
        address = self._counts.ctypes.data

        @numba.extending.intrinsic
        def as_pointer(_: Any, number: Any) -> Any:
            def cast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
                return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

            return numba.types.CPointer(numba.int64)(numba.int64), cast

        @numba.cfunc("void(int32)")
        def sample(_: int) -> None:
            as_pointer(address)[holds_lock()] += 1

        self._handler = sample
        ctypes.CDLL(None).signal(signal.SIGALRM, ctypes.c_void_p(sample.address))

    def seconds_held(self, work: Callable[[], object]) -> float:
        """For how long `work` holds the lock."""
        self._counts[:] = 0
        start = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, INTERVAL_S, INTERVAL_S)
        work()
        signal.setitimer(signal.ITIMER_REAL, 0)
        return (time.perf_counter() - start) * self._counts[1] / self._counts.sum()


class OnThisThread(Executor):
    """Does each task at once."""

    def submit(self, function: Callable, /, *arguments: object) -> Future:
        future: Future = Future()
        future.set_result(function(*arguments))
        return future


class NoEncoder(torch.nn.Module):
    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        return tiles.new_ones(len(tiles), WIDTH)


def no_resampling(chunks: Any, slots: torch.Tensor, offsets: Any, shape: Any, to: Any) -> torch.Tensor:
    return torch.zeros(len(slots), 3, to.size, to.size, dtype=torch.half)


def measure(warm_up: Path, path: Path, decoder: str, sampler: LockSampler) -> tuple[float, int, int]:
    """The seconds for which a slide holds the lock, its tiles, and the stored tiles under them.

    The slide `warm_up` goes first, to pay for the decoder's trial.
    """
    encoder = Encoder(NoEncoder(), name="none", spec="resnet50", size=8, width=WIDTH)
    runner = cuda.CudaRunner([encoder], THREADS, CPU, compile=False)
    runner.pool = OnThisThread()
    chooser = DecoderChooser(decoder, runner)
    store = create_store(Path(tempfile.mkdtemp(dir=path.parent)))
    for each in (warm_up, path):
        (source,) = collect(each).sources
        task = Task(source, Request(Settings()), store, [encoder.name], "0", None)
        seconds = sampler.seconds_held(Job(task, {encoder.name: encoder}, runner, chooser, lambda *_: None).run)

    stored = store.slide(source.id, encoder.name)
    assert stored.provenance["decoder"] == decoder
    side = int(stored.attrs["patch_size_level0"])
    grid = Grid(0, (1, 1), side, side, np.asarray(stored.coords))
    with open_slide(path) as slide:
        chunks = len(np.unique(chunks_under(slide.levels[0], grid, grid.corners)))
    return seconds, len(grid), chunks


def check_sampler(sampler: LockSampler) -> None:
    """Print what it finds of work that always holds the lock, and of work that never does."""
    for title, work in {"Python's arithmetic": lambda: sum(range(10**7)), "sleeping": lambda: time.sleep(0.1)}.items():
        start = time.perf_counter()
        held = sampler.seconds_held(work)
        print(f"The sampler finds the lock held for {held / (time.perf_counter() - start):.0%} of {title}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_lock", description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("SLIDEWISE_TEST_DATA"), help="for real tissue")
    parser.add_argument("--tiles", type=int, default=FULL.slide_tiles, help="the room on the slide, in tiles")
    parser.add_argument("--codec", default="jpeg-rgb", choices=["jpeg-rgb", "jpeg-ycbcr"], help="of the stored tiles")
    options = parser.parse_args()
    if not ENVIRONMENT.items() <= os.environ.items():  # a worker's settings, which count only at a process's start
        os.execve(sys.executable, sys.orig_argv, os.environ | ENVIRONMENT)
    cuda.gather_resample = no_resampling
    sampler = LockSampler()
    check_sampler(sampler)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), "cpu", options.data / "slides" / APERIO if options.data else None)
        warm_up = Path(bench.slides(FULL.small_tiles, MPP["40x"], options.codec)[0])
        path = Path(bench.slides(options.tiles, MPP["40x"], options.codec)[0])
        for decoder in ["cpu", "nvimgcodec"] if is_installed("nvidia.nvimgcodec") else ["cpu"]:
            seconds, tiles, chunks = measure(warm_up, path, decoder, sampler)
            each_us = 1e6 * seconds / chunks
            print(
                f"--decoder {decoder}: {each_us:.1f} µs for each of {chunks:,} stored tiles "
                f"({'met' if each_us < TARGET_US else 'MISSED'}: under {TARGET_US}), "
                f"which allows {tiles / seconds:,.0f} tiles/s at 40x"
            )


if __name__ == "__main__":
    main()
