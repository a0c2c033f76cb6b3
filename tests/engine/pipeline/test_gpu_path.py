"""The GPU path's own code, against the CPU path. Without a GPU it runs in Triton's interpreter."""

import numpy as np
import pytest
import tifffile
import torch
from conftest import DEVICES, needs
from PIL import Image

from slidewise.engine import Runtime, Settings, embed
from slidewise.engine.encoders.load import Encoder, load_encoder
from slidewise.engine.inputs.collect import collect
from slidewise.engine.pipeline.choose import DecoderChooser
from slidewise.engine.pipeline.cpu import CpuRunner
from slidewise.engine.pipeline.job import Job
from slidewise.engine.pipeline.task import Request, Task
from slidewise.engine.reference import worst_cosine
from slidewise.engine.slides.svs import CODECS, write_svs
from slidewise.engine.store.store import create_store


def pixel_encoders():
    """Their features are their inputs, so that a tile in the wrong row or place cannot pass."""
    return {
        name: Encoder(torch.nn.Flatten(), name=name, spec="resnet18", size=size, interpolation=mode, width=3 * size**2)
        for name, size, mode in (("small", 16, "bicubic"), ("large", 32, "bilinear"))
    }


def both_paths(source, folder, device, settings):
    needs("triton")
    from slidewise.engine.pipeline.cuda import CudaRunner

    (source,) = collect(source).sources
    encoders, stored = pixel_encoders(), []
    gpu = CudaRunner(list(encoders.values()), 2, torch.device(device), batch=3, compile=False)
    for name, runner in (("gpu", gpu), ("cpu", CpuRunner(list(encoders.values()), 2))):
        task = Task(source, Request(settings), create_store(folder / name), list(encoders), "0", None)
        chooser = DecoderChooser("cpu", runner)
        outcome = Job(task, encoders, runner, chooser, lambda done, total: None).run()
        assert outcome.status == "done", outcome.reason
        stored.append([task.store.slide(source.id, encoder) for encoder in encoders])
    for ours, expected in zip(*stored, strict=True):
        assert ours.provenance["precision"] == "float16"
        assert np.array_equal(ours.coords, expected.coords)
        assert ours.paths == expected.paths
        if not ours.holds_patches:
            assert np.allclose([ours.tissue_share, ours.focus], [expected.tissue_share, expected.focus], atol=0.01)
        assert np.abs(ours.features - expected.features).max() < 1e-3  # float16; a grey level is 0.016
    return stored[0][0]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_overlapping_tiles_around_a_broken_chunk(kidney, tmp_path, device):
    path = write_svs(tmp_path / "a.svs", kidney[600:800, 600:900].copy(), 0.5, chunk=48, downsamples=[1])
    with path.open("r+b") as file:
        file.seek(tifffile.TiffFile(path).pages[0].dataoffsets[9])
        file.write(bytes(8))
    stored = both_paths(path, tmp_path, device, Settings(tile=56, overlap=8, min_tissue=0))
    assert (len(stored), stored.provenance["dropped"]) == (6 * 4 - 4, 4)


@pytest.mark.parametrize("device", DEVICES)
def test_patches_of_several_sizes_keep_their_order(tmp_path, device):
    (folder := tmp_path / "patches").mkdir()
    rng = np.random.default_rng(0)
    for number, size in enumerate([(40, 40), (24, 50), (40, 40), (32, 32), (24, 50), (40, 40), (32, 32)]):
        Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8)).save(folder / f"{number}.png")
    (folder / "4.png").write_bytes((folder / "4.png").read_bytes()[:200])
    assert both_paths(folder, tmp_path, device, Settings()).paths == [f"{n}.png" for n in (0, 1, 2, 3, 5, 6)]


@pytest.mark.gpu
def test_embedding_on_a_gpu_keeps_the_bound(kidney, tmp_path):
    slides = [
        write_svs(tmp_path / f"{c}-{mpp}.svs", kidney, mpp, c, size=(4096, 4096))
        for c in CODECS
        for mpp in (0.25, 0.499)
    ]
    specs = ["resnet50@random", "ctranspath@random"]
    report = embed(slides, tmp_path / "store", specs, runtime=Runtime(device="cuda", batch=32))
    assert not report.failed
    for encoder in map(load_encoder, specs):
        for path in slides:
            stored = report.store.slide(path.stem, encoder.name)
            assert stored.provenance["device"] == "cuda"
            assert worst_cosine(path, stored, encoder, samples=40) >= 0.999
