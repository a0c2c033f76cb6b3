"""The steps of `gpu_embedding` that ask whether the GPU path is right. Without a GPU they use its CPU modes."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from openslide import OpenSlide

from benchmarks.gpu_case import APERIO, APERIO_JPEG2000, KINDS, WEIGHTS, Case, of_kind
from benchmarks.schedule import record, skip
from slidewise.engine import Embedder, Runtime, SlidewiseError
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.pipeline.batches import slide_batches
from slidewise.engine.pipeline.choose import MAX_ERROR, MAX_MEAN_ERROR, pixel_mismatch
from slidewise.engine.pipeline.decoders import (
    LIBRARY_DECODERS,
    CpuDecoder,
    Decoder,
    LibraryDecoder,
    NvImageCodecDecoder,
)
from slidewise.engine.pipeline.runner import Stopwatch, Work
from slidewise.engine.reference import MIN_COSINE, worst_cosine
from slidewise.engine.slides.base import Level, Slide
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.svs import write_svs
from slidewise.engine.tissue.grid import Grid

ODD_SIZE_PX = (4432, 4208)  # no level is a whole number of stored tiles, and the coarsest holds a whole one


def torch_device(case: Case) -> torch.device:
    return torch.device("cuda:0" if case.device == "cuda" else "cpu")


def usable_decoders(slide: Slide, device: torch.device) -> Iterator[Decoder]:
    """For level 0: those that `auto` chooses between. cuCIM may hang, so it has steps of its own."""
    level = slide.levels[0]
    cpu = CpuDecoder(level.read, jpeg_level=level if level.codec == "jpeg" else None)
    yield cpu
    with suppress(SlidewiseError):
        NvImageCodecDecoder.library()
        decoder = NvImageCodecDecoder(slide.path, level, 0, device, cpu)
        if not pixel_mismatch(decoder, list(range(min(level.chunks, 16)))):
            yield decoder


def errors_from_openslide(pixels: list, chunks: list[int], level: Level, number: int, path: Path) -> tuple[float, int]:
    """The worst chunk's mean and the worst pixel, in grey levels. A missing chunk is 255 off."""
    errors = []
    factor = round(level.downsample[0])
    with OpenSlide(path) as reference:
        for index, decoded in zip(chunks, pixels, strict=True):
            x, y = level.origin(index)
            size = (min(level.chunk_width, level.width - x), min(level.chunk_height, level.height - y))
            expected = np.asarray(reference.read_region((x * factor, y * factor), number, size), int)[..., :3]
            ours = expected + 255 if decoded is None else torch.as_tensor(decoded).cpu().numpy()[: size[1], : size[0]]
            errors.append(np.abs(ours - expected))
    return max(error.mean() for error in errors), int(max(error.max() for error in errors))


def compare_level(decoder: LibraryDecoder, what: str) -> None:
    """Record how far one level's pixels are from OpenSlide's. A decoder may be wrong where the trial turns it away."""
    level = decoder.level
    everything = list(range(level.chunks))
    sound = decoder.sound_streams(everything).indices
    problem = pixel_mismatch(decoder, sound[:8])
    if problem:
        record(what, refused_by_the_trial=problem)
        return
    mean, worst = errors_from_openslide(decoder.decode(everything), everything, level, decoder.number, decoder.path)
    ok = bool(mean <= MAX_MEAN_ERROR and worst <= MAX_ERROR)
    record(what, ok=ok, chunks=level.chunks, by_the_library=len(sound), mean_error=mean, worst_error=worst)


def decoder_against_openslide(name: str, case: dict) -> None:
    this = Case(**case)
    bench = this.bench(name)
    size = (1168, 1104) if this.rehearse else ODD_SIZE_PX
    codecs = dict.fromkeys(kind.split()[1] for kind in KINDS)
    paths = [write_svs(bench.folder / f"{codec}.svs", bench.tissue, 0.5, codec, size=size) for codec in codecs]
    for real in (APERIO, APERIO_JPEG2000):
        if path := this.real(f"slides/{real}"):
            paths.append(path)
        else:
            record(real, not_run="it is not under --data")
    for path in paths:
        with open_slide(path) as slide:
            for number, level in enumerate(slide.levels):
                if not any(factor % 1 for factor in level.downsample):  # on the others OpenSlide interpolates
                    decoder = LIBRARY_DECODERS[name](path, level, number, torch_device(this), CpuDecoder(level.read))
                    compare_level(decoder, f"{path.name}, level {number}")


def fidelity(decoder: str, case: dict) -> None:
    """Every tile against the plain float32 reference, with ImageNet's ResNet-18."""
    this = Case(**case)
    weights = this.real(WEIGHTS)
    if not weights:
        skip(f"{WEIGHTS} is not under --data")
    bench = this.bench(f"fidelity-{decoder}")
    spec = f"resnet18@{weights}"
    paths = [Path(of_kind(bench, kind, min(64, this.sizes.small_tiles))[0]) for kind in KINDS]
    encoder = load_encoder(spec)
    with Embedder(spec, Runtime(device=this.device, decoder=decoder, compile=decoder == "auto")) as embedder:
        for path in filter(None, [bench.tissue_slide, *paths]):
            report = embedder.embed(path, tempfile.mkdtemp(dir=bench.folder))
            if report.failed:
                reason = str(report.failed[0].reason)
                record(
                    path.name,
                    **{"refused_by_the_trial": reason} if "--decoder" in reason else {"ok": False, "why": reason},
                )
                continue
            stored = report.store[path.stem]
            cosine = worst_cosine(path, stored, encoder, samples=2 * len(stored))
            how = {key: stored.provenance[key] for key in ("tiles", "precision", "decoder")}
            record(path.name, ok=cosine >= MIN_COSINE[this.device], worst_cosine=cosine, **how)


@torch.no_grad()
def pipelined_against_serial(case: dict) -> None:
    """The whole path, with its streams, chunk pool and graph, against the same batches with nothing else under way."""
    from slidewise.engine.pipeline.cuda import CudaRunner

    this = Case(**case)
    batches, batch = this.sizes.pipelined
    bench = this.bench("pipelined")
    device = torch_device(this)
    across = math.ceil(math.sqrt(batches * batch))
    step = 96
    side = across * step + 512
    path = write_svs(bench.folder / "slide.svs", bench.tissue, 0.5, size=(side, side), downsamples=[1])
    corners = step * np.argwhere(np.ones((across, across)))[: batches * batch, ::-1]
    encoder = load_encoder(this.sizes.encoders["ResNet-50"])
    runner = CudaRunner([encoder], 8, device, batch, compile=False)

    with open_slide(path) as slide:
        level = slide.levels[0]

        def features(decoder: Decoder, corners: np.ndarray) -> np.ndarray:
            planned = slide_batches(level, Grid(0, level.downsample, 256, 256, corners), batch)
            results = runner.encode(Work(planned, decoder, [encoder.name], Stopwatch()))
            rows = np.concatenate([encoded.features[encoder.name] for encoded in results])
            runner.driver.synchronize()
            return rows

        for decoder in usable_decoders(slide, device):
            pipelined = features(decoder, corners)
            serial = np.concatenate([features(decoder, part) for part in np.split(corners, batches)])
            differing = int((pipelined != serial).any(1).sum())
            record(f"{decoder.name} decoder", ok=not differing, batches=batches, rows_that_differ=differing)
