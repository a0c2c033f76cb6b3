"""The GPU's own branches on a simulated card: their results are the CPU's, and each of their waits is needed."""

import gc
import re
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import needs
from simulated_gpu import GPU, RaceError, simulated_gpu

from slidewise.engine import Settings, doctor
from slidewise.engine.encoders.cuda import replay
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.pipeline import choose, nvimgcodec
from slidewise.engine.pipeline.batches import slide_batches
from slidewise.engine.pipeline.cpu import CpuRunner
from slidewise.engine.pipeline.decoders import CpuDecoder, NvImageCodecDecoder
from slidewise.engine.pipeline.runner import Stopwatch, Work
from slidewise.engine.pipeline.tile_streams import Streams
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.svs import write_svs
from slidewise.engine.tissue.grid import Grid
from slidewise.engine.training.data import augmenters, feed, reader
from slidewise.engine.training.data.corpus import open_corpus
from slidewise.engine.training.data.recipes import plain

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU's own tests run instead")
CPU = torch.device("cpu")
GRID = Grid(0, (1, 1), 24, 24, np.array([(x, y) for y in (0, 30, 60) for x in (10, 70)]))


@pytest.fixture(autouse=True)
def libraries(monkeypatch):
    monkeypatch.setattr(augmenters, "view_mismatch", lambda *_: None)  # which takes seconds in the interpreter
    needs("triton")
    needs("nvidia.nvimgcodec")


@pytest.fixture(scope="module")
def path(kidney, tmp_path_factory):
    pixels = kidney[700:796, 700:828].copy()
    return write_svs(tmp_path_factory.mktemp("slide") / "a.svs", pixels, 0.5, "jpeg-rgb", chunk=32, downsamples=[1])


def runner_on(device):
    """Its encoder's features are its inputs."""
    from slidewise.engine.pipeline.cuda import CudaRunner

    encoder = Encoder(torch.nn.Flatten(), name="e", spec="resnet18", size=8, width=192)
    return CpuRunner([encoder], 2) if device == CPU else CudaRunner([encoder], 2, device, batch=1, compile=False)


def embed(path, decoder_name, device):
    runner = runner_on(device)
    with open_slide(path) as slide, runner.pool:
        level = slide.levels[0]
        decoder = CpuDecoder(level.read, jpeg_level=level)
        if decoder_name == "nvimgcodec":
            decoder = NvImageCodecDecoder(path, level, 0, device, decoder)
        work = Work(slide_batches(level, GRID, runner.batch), decoder, ["e"], Stopwatch(), scoring=True)
        return np.concatenate([np.hstack([done.features["e"], done.scores]) for done in runner.encode(work)])


def feed_views(path, device):
    corpus = open_corpus(path, Settings(tile=48, min_tissue=0))
    options = {"mean": (0.5,) * 3, "std": (0.25,) * 3, "batch": 1, "seed": 0, "augment": "torch", "threads": 4}
    with feed.Feed(corpus, [plain(8)], **options, device=device, decoder="nvimgcodec") as made:
        views = [batch.views[0] + 0 for batch in islice(made.batches(0), 3)]  # as a step, which never waits
    # The batches must be freed before the wait below. A thread may hold one, and so may a cycle of references.
    gc.collect()
    return torch.cat(views).cpu().numpy()


def read_on_another_stream(path, device):
    """A tile that one of the feed's threads has read is made into views by another."""
    corpus = open_corpus(path, Settings(tile=48, min_tissue=0))
    tiles = reader.TileReader(corpus, "nvimgcodec", device)
    with torch.get_device_module(device).stream(torch.get_device_module(device).Stream()):
        tile = tiles.read_tile(0)
    tiles.close()
    return torch.as_tensor(tile).cpu().numpy()


def decode_on_two_streams(path, device):
    """As many calls as it takes for one of the library's buffers to be used again."""
    driver = torch.get_device_module(device)
    decoded = []
    with open_slide(path) as slide:
        decoder = NvImageCodecDecoder(path, slide.levels[0], 0, device, CpuDecoder(slide.levels[0].read))
        for index in range(nvimgcodec.DECODERS + 1):
            with driver.stream(driver.Stream()):
                decoded += decoder.decode([index])
    driver.synchronize()
    return np.stack([torch.as_tensor(pixels).cpu().numpy() for pixels in decoded])


JOBS = {
    "embed, cpu decoder": lambda path, device: embed(path, "cpu", device),
    "embed, nvimgcodec": lambda path, device: embed(path, "nvimgcodec", device),
    "decode": decode_on_two_streams,
    "read": read_on_another_stream,
    "feed": feed_views,
}
# Where each file's waits are put to the test.
JOB_OF_FILE = {
    "engine/pipeline/cuda.py": "embed, cpu decoder",
    "engine/encoders/cuda/replay.py": "embed, cpu decoder",
    "engine/pipeline/nvimgcodec.py": "decode",
    "engine/training/data/reader.py": "read",
    "engine/training/data/feed.py": "feed",
}
ENGINE = Path(replay.__file__).resolve().parents[2]
WAITS = [
    pytest.param(job, (ENGINE.parent / file, number), id=f"{Path(file).name}: {line.split('#')[0].strip()}")
    for file, job in JOB_OF_FILE.items()
    for number, line in enumerate((ENGINE.parent / file).read_text().splitlines(), 1)
    if re.search(r"\.(synchronize|record_stream)\(", line)
]


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_the_streams_never_race_and_give_what_the_cpu_gives(job, path, warm_reader):
    with simulated_gpu():
        found = JOBS[job](path, GPU)
    np.testing.assert_allclose(found, JOBS[job](path, CPU), atol=2e-3)  # a grey level is 0.016


@pytest.mark.slow
@pytest.mark.parametrize(("job", "place"), WAITS)
def test_leaving_out_any_wait_is_caught(job, place, path, warm_reader):
    with pytest.raises(RaceError), simulated_gpu(left_out=place):
        JOBS[job](path, GPU)


@pytest.mark.parametrize("slowed", ["cpu", "nvimgcodec"])
def test_auto_times_the_decoders_once_while_other_work_stands_still(slowed, path, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(choose.TRIAL_TILES, "cuda", 1)
    monkeypatch.setattr(choose, "TIMED_CHUNKS", 4)
    clock = [0]
    monkeypatch.setattr("slidewise.engine.core.timings.perf_counter", lambda: clock[0])
    others = []

    def decode_only(runner, decode, decoder, chunks):
        others.append(runner.pool.submit(int))
        decode(decoder, chunks)
        assert not any(other.running() or other.done() for other in others)
        clock[0] += 2 if decoder.name == slowed else 1

    with simulated_gpu(), open_slide(path) as slide:
        for _ in range(2):  # two runs on one machine
            runner = runner_on(GPU)
            runner.decode_only = partial(decode_only, runner, runner.decode_only)
            notes = []
            chosen = choose.DecoderChooser("auto", runner).choose(slide, GRID, CpuDecoder(slide.levels[0].read), notes)
            assert chosen.name != slowed and not notes
    assert len(others) == 2 * 4


def test_auto_says_once_why_it_refuses_the_library(path, monkeypatch):
    monkeypatch.setattr(choose, "MAX_ERROR", -1)
    notes = []
    with simulated_gpu(), open_slide(path) as slide:
        chooser = choose.DecoderChooser("auto", runner_on(GPU))
        chosen = [chooser.choose(slide, GRID, CpuDecoder(slide.levels[0].read), notes).name for _ in range(2)]
    assert chosen == ["cpu", "cpu"]
    assert len(notes) == 1 and "nvimgcodec cannot be used: its pixels are off" in notes[0]


def test_doctor_says_whether_the_jpeg_engine_takes_the_tiles(path):
    with simulated_gpu(), open_slide(path) as slide:
        level = slide.levels[0]
        decoder = NvImageCodecDecoder(path, level, 0, GPU, CpuDecoder(level.read))
        assert doctor.check_jpeg_engine("jpeg", decoder, [0, 1]).verdict == "ok"
        decoder.sound_streams = lambda chunks: Streams(
            [0], np.frombuffer(level.stream(0), np.uint8).copy(), np.array([[0, 200]])
        )
        assert doctor.check_jpeg_engine("jpeg", decoder, [0]).verdict == "unused"
