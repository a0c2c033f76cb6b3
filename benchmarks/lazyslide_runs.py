"""Time LazySlide. This runs in LazySlide's own environment, so it imports nothing of Slidewise."""

import json
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

import lazyslide
from lazyslide_models import TimmModel
from wsidata import open_wsi


def time_run(
    model: Any, slide: str, options: dict[str, Any], tile: int = 256, mpp: float = 0.5, overlap: int = 0
) -> float:
    """From opening the slide to the closed store."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        wsi = open_wsi(slide, store=f"{folder}/slide.zarr")
        lazyslide.pp.find_tissues(wsi)
        lazyslide.pp.tile_tissues(wsi, tile, stride_px=tile - overlap, mpp=mpp)
        lazyslide.tl.feature_extraction(wsi, model, model_name="features", pbar=False, **options)
        wsi.write()
        return len(wsi["tiles"]) / (time.perf_counter() - start)


def time_runs(device: str, warm_up: str, runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each run has `slide` and `options`. Loading, compiling and a first call's imports are not timed."""
    results = []
    for run in runs:
        options = {"device": device, **run["options"]}
        model = TimmModel("resnet50.a1_in1k", pretrained=False)
        options["transform"] = model.get_transform()  # which it cannot work out once the model is compiled
        if options.pop("compile", False):
            model.try_compile()
        if not results or run["options"].get("compile"):
            time_run(model, warm_up, options)
        results.append(run | {"rate": time_run(model, run["slide"], options)})
    return results


@cache
def untrained(name: str) -> Any:
    return TimmModel(name, pretrained=False)


def embed(given: Path, out: Path, encoder: str, **tiling: Any) -> None:
    """For `benchmarks.commands`: a folder of slides, at the batch size that suits it best on a CPU."""
    for slide in sorted(given.glob("*.svs")):
        time_run(untrained(encoder.partition("@")[0]), str(slide), {"device": "cpu", "batch_size": 8}, **tiling)


if __name__ == "__main__":
    print(json.dumps(time_runs(**json.loads(sys.argv[1]))))
