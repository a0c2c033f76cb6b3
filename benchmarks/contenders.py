"""The things that are timed. Each runs in a fresh process: `python -m benchmarks.contenders NAME JSON`."""

import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from slidewise.engine import Embedder, Runtime, Settings, SlidewiseError
from slidewise.engine.core.settings import Precision, usable_cores

TIMED_S = 4


def slidewise_runs(
    encoder: str, runs: dict[str, list[str]], stores: str, precision: Precision = Settings.precision, **runtime: Any
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each run is timed from opening its first slide to closing its last file."""
    with Embedder(encoder, Runtime(**runtime)) as embedder:
        for name, slides in runs.items():
            try:
                report = embedder.embed(slides, out := tempfile.mkdtemp(dir=stores), Settings(precision=precision))
                if report.failed:
                    raise SlidewiseError(report.failed[0].reason)
            except SlidewiseError as error:
                yield name, {"error": str(error)}
                continue
            first = next(iter(report.store))
            result = {
                "rate": report.tiles_per_s,
                "tiles": report.tiles,
                "start_up_s": report.start_up_s,
                "limit": report.limit,
                "decoder": first.provenance["decoder"],
                "precision": first.provenance["precision"],
                "stage_seconds": {stage: round(seconds, 2) for stage, seconds in report.stage_seconds.items()},
                "store": out,
            }
            yield name, result


def slidewise(encoder: str, runs: dict[str, list[str]], stores: str, **options: Any) -> dict[str, Any]:
    results: dict[str, Any] = dict(slidewise_runs(encoder, runs, stores, **options))
    # Kilobytes on Linux. The two peaks need not coincide, so their sum is an upper bound.
    peaks = (resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return results | {"peak_gb": sum(peaks) * 1024 / 1e9}


def repeat_rate(step: Callable[[], int], threads: int = 1, seconds: float = TIMED_S) -> float:
    """Units a second, over all threads, after a warm-up."""

    def stream(_: int) -> float:
        step()
        units, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            units += step()
        return units / (time.perf_counter() - start)

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(stream, range(threads)))


def has_bfloat16() -> bool:
    from slidewise.kernels import onednn

    return onednn.has_bfloat16()


def encoder_alone(encoder: str, device: str, seconds: float = TIMED_S) -> dict[str, float]:
    """The tuned encoder on tensors that are already in place, and its floating-point operations a tile."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from slidewise.engine.encoders.load import load_encoder

    loaded = load_encoder(encoder)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):  # it would miss a fused attention
        loaded.module(torch.zeros(1, 3, loaded.size, loaded.size))

    def tiles(count: int) -> torch.Tensor:
        return torch.randn(count, loaded.size, loaded.size, 3, device=device).permute(0, 3, 1, 2)

    if device == "cuda":
        from slidewise.engine.encoders.cuda.replay import HalfEncoder, fetch
        from slidewise.engine.pipeline.cuda import BATCH as GPU_BATCH

        half = HalfEncoder(loaded, torch.device(device), GPU_BATCH, compile=True).half
        inputs = tiles(GPU_BATCH).half()
        rate = repeat_rate(lambda: sum(len(wait()[0]) for wait in [fetch(half(inputs)) for _ in range(8)]), 1, seconds)
    else:
        from slidewise.engine.encoders.cpu.calibration import calibration_inputs
        from slidewise.engine.encoders.cpu.mixed import CALIBRATION_TILES, mix_precisions
        from slidewise.engine.encoders.cpu.rewrite import tune_for_cpu
        from slidewise.engine.pipeline.cpu import BATCH

        tuned = tune_for_cpu(loaded, BATCH)
        tuned = mix_precisions(tuned, calibration_inputs(loaded, CALIBRATION_TILES)) or tuned
        inputs = tiles(BATCH)
        rate = repeat_rate(lambda: len(tuned(inputs)), usable_cores(), seconds)
    return {"rate": rate, "flops": counter.get_total_flops()}


def matrix_product(device: str, seconds: float = TIMED_S, bfloat16: bool = False) -> dict[str, float]:
    """Operations a second by each library; the best of them is the limit."""
    import torch

    from slidewise.engine.encoders.cpu.layers import PackedLinear, PanelLinear

    if device == "cuda":
        square = torch.randn(8192, 8192, device=device, dtype=torch.half)

        def products_on_gpu() -> int:
            for _ in range(16):
                square @ square
            torch.cuda.synchronize()
            return 16 * 2 * len(square) ** 3

        return {"cuBLAS, float16": repeat_rate(products_on_gpu, 1, seconds)}
    side = 2048
    square = torch.randn(side, side)
    layer = torch.nn.Linear(side, side, bias=False)
    if bfloat16:
        rounded = square.bfloat16()
        packed = PackedLinear(layer, [side, side], torch.bfloat16)
        products = {"oneDNN, bfloat16": lambda: packed(rounded)}
    else:
        own = PanelLinear(layer)
        products = {"MKL": lambda: square @ square, "OpenBLAS": lambda: square.numpy() @ square.numpy()}
        products["Slidewise's own"] = lambda: own(square)
        if torch.backends.mkldnn.is_available():
            packed = PackedLinear(layer, [side, side])
            products["oneDNN"] = lambda: packed(square)
    rates = {name: repeat_rate(lambda f=f: len(f()), usable_cores(), seconds) for name, f in products.items()}
    return {name: rows * 2 * side**2 for name, rows in rates.items()}


def reading(slide: str, store: str, plain: bool) -> float:
    """Tiles a second on one core, from the file to a normalised tensor."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    from benchmarks.reading import read_plainly, read_stored

    return repeat_rate((read_plainly if plain else read_stored)(Path(slide), Path(store)))


def plain_loop(**arguments: Any) -> list[dict[str, Any]]:
    from benchmarks.plain_loop import time_settings

    return time_settings(**arguments)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
