"""The comparisons. Every peer's best settings are found on a small slide, then timed on the large one."""

import subprocess
import time
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median
from sys import executable
from typing import Any

from benchmarks.harness import PEERS, SLIDE2VEC, Bench, heading, line
from slidewise.engine.core.settings import usable_cores

MPP = {"20x": 0.499, "40x": 0.25}
RESNET, CTRANSPATH, VIT_L = "resnet50@random", "ctranspath@random", "uni@random"
DINOV2 = "dinov2-s@random"
VIT_L_SHARE = 0.05  # of the usual slide, on a CPU


@dataclass(frozen=True)
class Sizes:
    tiles: int  # a slide
    copies: int
    trial: int  # tiles on which a peer's settings are tried
    peer_tiles: int | None  # at most, for the plain loop
    batches: tuple[int, ...]
    like_a_gpu: bool = True  # whether the sections take all their kinds of slide


CPU = Sizes(1400, 1, 120, None, (2, 4, 8, 16), like_a_gpu=False)
GPU = Sizes(12_000, 5, 3000, 8000, (64, 256))
REHEARSAL = Sizes(25, 2, 9, None, (4,))


def slidewise_line(result: dict[str, Any], name: str = "Slidewise") -> float:
    if "error" in result:
        print(f"  {name}: {result['error']}")
        return 0.0
    line(f"{name} ({result['decoder']} decoder, limited by {result['limit']})", result["rate"])
    return result["rate"]


def matrix_product_limit(bench: Bench, bfloat16: bool = False) -> tuple[str, float]:
    """Its line's label, and the operations a second of the fastest library."""
    rates = bench.run("matrix_product", streams=True, device=bench.device, bfloat16=bfloat16)
    library = max(rates, key=rates.get)
    return f"the matrix-product limit ({library}, {rates[library] / 1e9:,.0f} GFLOP/s)", rates[library]


def can_time_bfloat16(bench: Bench, what: str) -> bool:
    """Whether this is a CPU that multiplies in bfloat16. On one that does not, it says that `what` is left out."""
    if bench.device != "cpu":
        return False
    if not bench.run("has_bfloat16"):
        print(f"\n{what} is not timed in bfloat16, which this processor lacks.")
        return False
    return True


def compare(bench: Bench, sizes: Sizes, encoder: str, kinds: list[tuple[str, str]]) -> None:
    """One encoder, on slides of each (magnification, codec)."""
    runs = {f"{power} {codec}": bench.slides(sizes.tiles, MPP[power], codec, sizes.copies) for power, codec in kinds}
    results = bench.slidewise(encoder, runs)
    alone = bench.run("encoder_alone", streams=True, encoder=encoder, device=bench.device)
    limit, flops = matrix_product_limit(bench)
    plain = plain_loop_rates(
        bench, sizes, encoder, {name: (slides[0], results[name]["store"]) for name, slides in runs.items()}
    )

    first = next(iter(runs))
    repeats = [results, bench.slidewise(encoder, runs)] if bench.device == "cpu" else [results]
    peers = lazyslide_rates(bench, sizes, runs[first][0], MPP[kinds[0][0]]) if encoder == RESNET else {}
    if encoder in (RESNET, DINOV2):
        peers |= slide2vec_rates(bench, sizes, encoder, runs[first][0], MPP[kinds[0][0]])
    if bench.device == "cpu":  # a shared machine's speed drifts, so Slidewise is timed before, between and after
        repeats += [bench.slidewise(encoder, runs)]

    for name in runs:
        results[name]["rate"] = median(repeat[name]["rate"] for repeat in repeats)
        heading(f"{encoder}, {name}, {results[name]['tiles']:,} tiles, on the {bench.device}")
        ours = slidewise_line(results[name])
        for label, rate in (plain[name] | (peers if name == first else {})).items():
            line(label, rate, ours)
        line("the tuned encoder alone", alone["rate"], ours, as_share=True)
        line(limit, flops / alone["flops"], ours, as_share=True)
    print(f"  Start-up, which is not in the rates: {results[first]['start_up_s']:.1f} s")


def plain_loop_rates(
    bench: Bench, sizes: Sizes, encoder: str, slides: dict[str, tuple[str, str]]
) -> dict[str, dict[str, float]]:
    """For each slide and its store: the rate at the usual settings, and at the best in each precision."""
    cores = usable_cores()
    on_gpu = bench.device == "cuda"

    def timed(places: list[tuple[str, str]], limit: int | None, choices: list[dict[str, Any]]) -> list[float]:
        runs = [{"slide": slide, "store": store, "limit": limit} | each for slide, store in places for each in choices]
        return [run["rate"] for run in bench.run("plain_loop", encoder=encoder, device=bench.device, runs=runs)]

    def best(autocast: bool) -> dict[str, dict[str, Any]]:
        grid = product(sizes.batches, [cores] if on_gpu else [0, cores], [True] if on_gpu else [False, True])
        choices = [
            {"batch": batch, "workers": workers, "channels_last": channels_last, "autocast": autocast}
            for batch, workers, channels_last in grid
        ]
        rates = timed(list(slides.values())[:1], sizes.trial, choices)
        choice = choices[rates.index(max(rates))]
        kind = "bfloat16" if autocast else "best"
        layout = ", channels last" if choice["channels_last"] else ""
        return {f"plain loop, {kind}: batch {choice['batch']}, {choice['workers']} workers{layout}": choice}

    settings = {f"plain loop: batch 64, {cores} workers": {"batch": 64, "workers": cores, "channels_last": False}}
    settings |= best(autocast=False)
    if can_time_bfloat16(bench, "The plain loop"):
        settings |= best(autocast=True)
    rates = iter(timed(list(slides.values()), sizes.peer_tiles, list(settings.values())))
    return {name: {label: next(rates) for label in settings} for name in slides}


def lazyslide_rates(bench: Bench, sizes: Sizes, slide: str, mpp: float) -> dict[str, float]:
    if not PEERS.exists():
        print(f"  LazySlide is not timed: {PEERS} is missing, and `make benchmark` creates it.")
        return {}
    (small,) = bench.slides(sizes.trial, mpp)

    def best_of(choices: list[dict[str, Any]]) -> dict[str, Any]:
        trials = bench.lazyslide(small, [{"slide": small, "options": options} for options in choices])
        return max(trials, key=lambda trial: trial["rate"])["options"]

    on_gpu, cores = bench.device == "cuda", usable_cores()
    best = best_of([{"batch_size": batch, "num_workers": cores * on_gpu, "amp": on_gpu} for batch in sizes.batches])
    # Workers and compiling cost a start that a small slide would not repay, so these are tried on the large one.
    finalists = [best] if on_gpu else [best, best | {"compile": True}, best | {"num_workers": cores, "compile": True}]
    default, *others = bench.lazyslide(small, [{"slide": slide, "options": options} for options in [{}, *finalists]])
    fastest = max(others, key=lambda run: run["rate"])
    settings = ", ".join(f"{name}={value}" for name, value in fastest["options"].items() if value)
    return {"LazySlide: defaults": default["rate"], f"LazySlide, best: {settings}": fastest["rate"]}


def slide2vec_rates(bench: Bench, sizes: Sizes, encoder: str, slide: str, mpp: float) -> dict[str, float]:
    if not SLIDE2VEC.exists():
        print(f"  slide2vec is not timed: {SLIDE2VEC} is missing, and `make benchmark` creates it.")
        return {}
    (small,) = bench.slides(sizes.trial, mpp)
    choices = [{"batch_size": batch} for batch in sizes.batches]
    trials = bench.slide2vec(encoder, small, [{"slide": small, "options": options} for options in choices])
    options = max(trials, key=lambda trial: trial["rate"])["options"]
    default, best = bench.slide2vec(encoder, small, [{"slide": slide, "options": each} for each in ({}, options)])
    return {"slide2vec: defaults": default["rate"], f"slide2vec, best: batch {options['batch_size']}": best["rate"]}


def resnet(bench: Bench, sizes: Sizes) -> None:
    more = [("20x", "jpeg-rgb"), ("20x", "jpeg2000")] if sizes.like_a_gpu else []
    compare(bench, sizes, RESNET, [("40x", "jpeg-rgb"), *more])


def ctranspath(bench: Bench, sizes: Sizes) -> None:
    compare(bench, sizes, CTRANSPATH, [("20x" if sizes.like_a_gpu else "40x", "jpeg-rgb")])


def dinov2(bench: Bench, sizes: Sizes) -> None:
    compare(bench, sizes, DINOV2, [("40x", "jpeg-rgb")])


def vit(bench: Bench, sizes: Sizes) -> None:
    """ViT-L/16's share of the matrix-product limit."""
    if sizes.like_a_gpu:
        runs = {power: bench.slides(sizes.tiles, mpp)[:1] for power, mpp in MPP.items()}
    else:
        runs = {"40x": bench.slides(round(VIT_L_SHARE * sizes.tiles), MPP["40x"])}
    alone = bench.run("encoder_alone", streams=True, encoder=VIT_L, device=bench.device)
    precisions = ["auto", "float32"] if bench.device == "cpu" else ["auto"]
    if can_time_bfloat16(bench, "ViT-L/16"):
        precisions.append("bfloat16")
    for precision in precisions:
        results = bench.slidewise(VIT_L, runs, precision=precision)
        limit, flops = matrix_product_limit(bench, bfloat16=precision == "bfloat16")
        for power in runs:
            heading(f"{VIT_L} (ViT-L/16), {power}, on the {bench.device}, with --precision {precision}")
            ours = slidewise_line(results[power])
            if precision == "auto":
                line("the tuned encoder alone", alone["rate"], ours, as_share=True)
            line(limit, flops / alone["flops"], ours, as_share=True)


def decoders(bench: Bench, sizes: Sizes) -> None:
    kinds = (("40x", "jpeg-rgb"), ("20x", "jpeg-ycbcr"), ("20x", "jpeg2000"))
    runs = {f"{power} {codec}": bench.slides(sizes.tiles, MPP[power], codec) for power, codec in kinds}
    heading(f"{RESNET} with each decoder, on the {bench.device}")
    for decoder in ("cpu", "nvimgcodec", "cucim"):
        results = bench.slidewise(RESNET, runs, decoder=decoder)
        for name in runs:
            slidewise_line(results[name], name)


def reading(bench: Bench, sizes: Sizes) -> None:
    for power, codec in [*product(MPP, ("jpeg-rgb", "jpeg-ycbcr")), ("20x", "jpeg2000")]:
        slides = bench.slides(min(sizes.tiles, 600), MPP[power], codec)
        store = bench.slidewise("timm:test_resnet@random", {"tiles": slides})["tiles"]["store"]
        ours, plain = (bench.run("reading", True, slide=slides[0], store=store, plain=plain) for plain in (False, True))
        heading(f"File to encoder input on one core, {power} {codec}")
        line("Slidewise", ours)
        line("OpenSlide + Pillow", plain, ours)


def memory(bench: Bench, sizes: Sizes) -> None:
    print(f"\nPeak memory of both processes, {RESNET}, 40x")
    peaks = []
    for tiles in (sizes.tiles, 10 * sizes.tiles):
        result = bench.slidewise(RESNET, {"slide": bench.slides(tiles, MPP["40x"])})
        peaks.append(result["peak_gb"])
        print(
            f"  {result['slide']['tiles']:>7,} tiles: {peaks[-1]:.2f} GB ({peaks[-1] / peaks[0] - 1:+.1%})", flush=True
        )


def help_time(bench: Bench, sizes: Sizes) -> None:
    def once() -> float:
        start = time.perf_counter()
        subprocess.run([Path(executable).with_name("slidewise"), "--help"], check=True, capture_output=True)
        return time.perf_counter() - start

    print(f"\nslidewise --help: {median(once() for _ in range(5)):.2f} s")
