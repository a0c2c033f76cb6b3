"""Try every installed back end against the plain reference, on a synthetic slide, without any download."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
import openslide
import torch

from slidewise.engine.core.devices import usable_gpus
from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.core.settings import Device, Runtime
from slidewise.engine.encoders.load import load_encoder
from slidewise.engine.pipeline.choose import pixel_mismatch
from slidewise.engine.pipeline.decoders import LIBRARY_DECODERS, CpuDecoder, NvImageCodecDecoder
from slidewise.engine.pipeline.embedder import embed
from slidewise.engine.pipeline.nvimgcodec import BufferedDecoder
from slidewise.engine.reference import MIN_COSINE, worst_cosine
from slidewise.engine.sample.kidney import draw_kidney
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.stored import CodedLevel
from slidewise.engine.slides.svs import CODECS, write_svs
from slidewise.engine.training.data.augmenters import (
    TRIAL_TILES,
    DaliAugmenter,
    TritonAugmenter,
    has_dali,
    view_mismatch,
)
from slidewise.engine.training.data.recipes import recipe
from slidewise.kernels import onednn
from slidewise.kernels.filters import InputFormat

ENCODERS = ("resnet50@random", "ctranspath@random")
SIDE_PX = 1680
MPP = 0.25


@dataclass(frozen=True)
class Check:
    """One line of `slidewise doctor`."""

    name: str
    verdict: Literal["ok", "unused", "absent", "FAILED"]  # unused: it fails the trial, so `auto` never takes it
    detail: str


def run_checks() -> Iterator[Check]:
    """Each of the engine's checks, as soon as it has been made."""
    gpus = usable_gpus()
    device = torch.device("cuda:0" if gpus else "cpu")
    found = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else "none found"
    yield Check("GPU", "ok" if gpus else "absent", f"{found} (torch {torch.__version__})")
    problem = onednn.int8_problem()
    yield Check("oneDNN's operators", "unused" if problem else "ok", problem or "they match torch's public ones")
    with TemporaryDirectory() as folder:
        pixels = draw_kidney(SIDE_PX, SIDE_PX, MPP, seed=0).pixels
        slides = {codec: write_svs(Path(folder, f"{codec}.svs"), pixels, MPP, codec) for codec in CODECS}
        for codec, path in slides.items():
            yield from check_decoders(codec, path, device)
        devices: list[Device] = ["cpu", "cuda"] if gpus else ["cpu"]
        for name in devices:
            yield from check_pipeline(slides["jpeg-rgb"], Path(folder, name), name)
    yield from check_augmenters(device)


def check_decoders(codec: str, path: Path, device: torch.device) -> Iterator[Check]:
    """The CPU decoder against OpenSlide, and NVIDIA's against the CPU decoder, on one slide."""
    with open_slide(path) as slide, openslide.OpenSlide(path) as reference:
        level = slide.levels[0]
        chunks = list(range(level.chunks))
        region = partial(reference.read_region, level=0, size=(level.chunk_width, level.chunk_height))
        error = max(np.abs(np.asarray(region(level.origin(i)), int)[..., :3] - level.read(i)).max() for i in chunks)
        yield Check(f"CPU decoder, {codec}", "FAILED" if error else "ok", f"{error} grey levels from OpenSlide")
        if not isinstance(level, CodedLevel):
            return
        for name, kind in LIBRARY_DECODERS.items():
            label = f"{name} on the {'GPU' if device.type == 'cuda' else 'CPU'}, {codec}"
            try:
                kind.library()
            except SlidewiseError:
                yield Check(label, "absent", "it comes with the gpu extra")
                continue
            decoder = kind(path, level, 0, device, CpuDecoder(level.read))
            problem = pixel_mismatch(decoder, chunks)
            yield Check(label, "unused" if problem else "ok", problem or "matches the CPU decoder")
            if isinstance(decoder, NvImageCodecDecoder) and device.type == "cuda" and level.codec == "jpeg":
                yield check_jpeg_engine(codec, decoder, chunks)


def check_jpeg_engine(codec: str, decoder: NvImageCodecDecoder, chunks: list[int]) -> Check:
    """Whether the card's own JPEG engine takes these tiles. If not, nvJPEG shares the card's cores with the encoder."""
    label = f"nvJPEG's hardware engine, {codec}"
    streams = decoder.sound_streams(chunks)
    try:
        taken = decoder.decode_with(BufferedDecoder(decoder.device, hardware_only=True), streams).indices
    except Exception as error:  # the library has errors of its own
        return Check(label, "unused", f"it cannot be started: {cause(error)}")
    if len(taken) < len(streams.indices):
        return Check(label, "unused", "this card has none, or it does not take such tiles; the GPU's cores decode them")
    return Check(label, "ok", "nvImageCodec decodes such tiles there")


def check_augmenters(device: torch.device) -> Iterator[Check]:
    """Against the Numba kernels, on a view that has every step."""
    view = replace(recipe("byol", 64)[1], turns=True, stain=0.05, hsv=(0.1, 0.1))
    affine = InputFormat(view.size, "bilinear", (0.5, 0.5, 0.5), (0.25, 0.25, 0.25)).affine
    for kind in (DaliAugmenter, TritonAugmenter) if device.type == "cuda" else (DaliAugmenter,):
        label = f"{kind.name} views on the {'GPU' if device.type == 'cuda' else 'CPU'}"
        optional = kind is DaliAugmenter
        if optional and not has_dali():
            yield Check(label, "absent", "it comes with the gpu extra")
        elif problem := view_mismatch(kind(affine, torch.float32, device, TRIAL_TILES), [view]):
            yield Check(label, "unused" if optional else "FAILED", problem)
        else:
            yield Check(label, "ok", "matches the CPU kernels")


def check_pipeline(slide: Path, out: Path, device: Device) -> Iterator[Check]:
    """Embed one slide into `out`, and hold its features against the plain float32 reference."""
    label = f"embedding on the {'GPU' if device == 'cuda' else 'CPU'}"
    try:
        report = embed(slide, out, ENCODERS, runtime=Runtime(device=device))
        if report.failed:
            raise SlidewiseError(report.failed[0].reason)
    except SlidewiseError as error:
        yield Check(label, "FAILED", str(error))
        return
    for encoder in map(load_encoder, ENCODERS):
        stored = report.store.slide(slide.stem, encoder.name)
        cosine = worst_cosine(slide, stored, encoder)
        detail = f"worst cosine {cosine:.6f}, {stored.provenance['precision']}, {stored.provenance['decoder']} decoder"
        yield Check(f"{label}, {encoder.spec}", "ok" if cosine >= MIN_COSINE[device] else "FAILED", detail)
