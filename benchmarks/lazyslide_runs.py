"""Time LazySlide. This runs in LazySlide's own environment, so it imports nothing of Slidewise."""

import json
import sys
import tempfile
import time
from typing import Any

import lazyslide
from lazyslide_models import TimmModel
from wsidata import open_wsi


def time_run(model: Any, slide: str, options: dict[str, Any]) -> float:
    """From opening the slide to the closed store."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        wsi = open_wsi(slide, store=f"{folder}/slide.zarr")
        lazyslide.pp.find_tissues(wsi)
        lazyslide.pp.tile_tissues(wsi, 256, mpp=0.5)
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


if __name__ == "__main__":
    print(json.dumps(time_runs(**json.loads(sys.argv[1]))))
