"""The steps of `gpu_embedding` that are timed: the card's limits, each stage alone, the whole, and the baseline."""

import platform
from contextlib import closing
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import contenders
from benchmarks.contenders import repeat_rate
from benchmarks.gpu_case import KINDS, TINY, Case
from benchmarks.schedule import record
from slidewise.engine import Settings, Store
from slidewise.engine.core.settings import usable_cores
from slidewise.engine.inputs.source import Source

LIBRARIES = ("torch", "timm", "triton", "cucim-", "nvidia-nvimgcodec", "nvidia-nvjpeg", "nvidia-cudnn", "openslide-bin")
DECODED_CHUNKS = 2048


def limits(case: dict) -> None:
    import torch

    this = Case(**case)
    on_gpu = this.device == "cuda"
    seconds = this.sizes.timed_s
    versions = {d.name: d.version for d in distributions() if d.name.replace("_", "-").startswith(LIBRARIES)}
    card = torch.cuda.get_device_name() if on_gpu else "none"
    record("machine", card=card, cores=usable_cores(), python=platform.python_version(), **versions)
    for library, flops in contenders.matrix_product(this.device, seconds).items():
        record(f"matrix product, {library}", tflop_s=flops / 1e12)
    size = 1 << (20 if this.rehearse else 29)
    a, b = torch.randint(256, (2, size), dtype=torch.uint8, device=this.device)
    host = torch.empty(size, dtype=torch.uint8, pin_memory=on_gpu)

    def copy(to: torch.Tensor, source: torch.Tensor, passes: int) -> int:
        for _ in range(4):
            to.copy_(source, non_blocking=True)
        torch.get_device_module(this.device).synchronize()
        return 4 * passes * size

    copies = {
        "device memory, read and written": (a, b, 2),
        "device to host": (host, a, 1),
        "host to device": (a, host, 1),
    }
    for what, arguments in copies.items():
        record(what, gb_s=repeat_rate(partial(copy, *arguments), seconds=seconds) / 1e9)


def stages(case: dict) -> None:
    """In tiles a second, so that each can be held against the whole."""
    import torch

    from benchmarks.gpu_checks import torch_device, usable_decoders
    from slidewise.engine.encoders.load import load_encoder
    from slidewise.engine.pipeline.cuda import BATCH, CudaRunner
    from slidewise.engine.pipeline.survey import survey
    from slidewise.engine.slides.formats import open_slide
    from slidewise.engine.store.writer import FeatureWriter
    from slidewise.kernels.filters import InputFormat
    from slidewise.kernels.gather import gather_resample

    this = Case(**case)
    device = torch_device(this)
    rate = partial(repeat_rate, seconds=this.sizes.timed_s)
    batch, to = (1, 32) if this.rehearse else (BATCH, 224)
    runner = CudaRunner([load_encoder(TINY)], usable_cores(), device, batch, compile=False)

    def resample(side: int, pool: torch.Tensor, slots: torch.Tensor) -> int:
        form = InputFormat(to, "bicubic", (0.5,) * 3, (0.25,) * 3)
        gather_resample(pool, slots, slots.new_full((batch, 2), 100), (side, side), form)
        runner.driver.synchronize()
        return batch

    for power, side, span in (("20x", 257, 2), ("40x", 512, 3)):
        slots = torch.arange(batch * span**2, dtype=torch.int32, device=device).view(batch, span, span)
        pool = torch.randint(256, (slots.numel(), 240, 240, 3), dtype=torch.uint8, device=device)
        record(f"resample, {power}", rate=rate(partial(resample, side, pool, slots)))

    def write(rows: np.ndarray) -> int:
        with closing(FeatureWriter(Path(this.folder, "written.h5"), rows.shape[1], "float32")) as writer:
            writer.append(rows)
            writer.publish("coords", np.zeros((len(rows), 2), int), {}, {})
        return len(rows)

    record("write", rate=rate(partial(write, np.random.default_rng(0).random((this.sizes.slide_tiles, 2048), "f"))))
    path = Path(this.slides(KINDS[0]).paths[0])
    record("open, tissue and grid, one core", rate=rate(lambda: survey(Source("", path), Settings(), None).tiles))

    def decode(decoder: Any, chunks: range) -> int:
        runner.decode_only(decoder, chunks)
        return len(chunks)

    for kind in KINDS:
        slides = this.slides(kind)
        tile_px = next(iter(Store(slides.store))).attrs["patch_size_level0"] ** 2
        with open_slide(Path(slides.paths[0])) as slide:
            level = slide.levels[0]
            for decoder in usable_decoders(slide, device):
                chunks = rate(partial(decode, decoder, range(min(level.chunks, DECODED_CHUNKS))))
                tiles = chunks * level.chunk_width * level.chunk_height / tile_px
                record(f"read, decode and upload, {kind}, {decoder.name}", rate=tiles)


def encoder_alone(name: str, case: dict, timed: bool = True) -> None:
    """Untimed, it fills the compiler's cache."""
    this = Case(**case)
    found = contenders.encoder_alone(this.sizes.encoders[name], this.device, 3 * this.sizes.timed_s * timed)
    if timed:
        record(f"{name} alone", rate=found["rate"], tflop_s=found["rate"] * found["flops"] / 1e12)


def whole(name: str, kinds: list[str], case: dict, decoder: str = "auto") -> None:
    """A small slide goes first, to pay for the decoders' trial. A named decoder gets two slides."""
    this = Case(**case)
    runs = {}
    for kind in kinds:
        slides = this.slides(kind)
        runs |= {f"first small slide, {kind}": [slides.small], kind: slides.paths[: None if decoder == "auto" else 2]}
    label = name if decoder == "auto" else f"{name} with --decoder {decoder}"
    results = contenders.slidewise_runs(
        this.sizes.encoders[name], runs, this.folder, device=this.device, decoder=decoder
    )
    for number, (run, result) in enumerate(results):
        if "error" in result:
            refused = decoder != "auto" and "--decoder" in result["error"]
            record(
                f"{label}, {run}", **{"refused_by_the_trial": result["error"]} if refused else {"ok": False, **result}
            )
        elif run in kinds:
            facts = ("rate", "tiles", "decoder", "precision", "limit", "stage_seconds")
            record(f"{label}, {run}", **{key: result[key] for key in facts})
        elif decoder == "auto":
            if not number:
                record(f"{label}, start-up", seconds=result["start_up_s"])
            record(f"{label}, {run}", seconds=result["tiles"] / result["rate"])


def baseline(kinds: list[str], case: dict) -> None:
    """OpenSlide, Pillow and a DataLoader on all cores, at each batch size on each kind. The targets take the best."""
    from benchmarks.plain_loop import time_settings

    this = Case(**case)
    for batch in sorted(this.sizes.baseline_batches, key=lambda batch: batch != 64):  # the likeliest first
        for kind in kinds:
            slides = this.slides(kind)
            run = {"slide": slides.paths[0], "store": slides.store, "limit": None, "batch": batch}
            run |= {"workers": usable_cores(), "channels_last": True}
            (timed,) = time_settings(this.sizes.encoders["ResNet-50"], this.device, [run])
            record(f"baseline, {kind}", rate=timed["rate"], batch=batch)
