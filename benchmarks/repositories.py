"""`hf:` encoders beside transformers' own outputs, and beside timm's speed: `python -m benchmarks.repositories`."""

import argparse
import importlib
import statistics
import sys
import tempfile
from functools import cache
from pathlib import Path
from types import ModuleType

import numpy as np
from openslide import OpenSlide
from PIL import Image

from slidewise.engine import Embedder, Runtime
from slidewise.engine.store.features import tile_level0

# The same architecture from timm. Its weights do not change its speed.
TWINS = {
    "facebook/dinov2-small": "dinov2-s@random",
    "google/vit-base-patch16-224": "timm:vit_base_patch16_224@random",
    "microsoft/resnet-50": "resnet50@random",
}


@cache
def import_transformers() -> ModuleType:
    """It imports a library named `kernels`, which this checkout's own folder of that name would hide."""
    search_path = list(sys.path)
    sys.path[:] = [folder for folder in search_path if Path(folder).resolve() != Path(__file__).resolve().parents[1]]
    sys.modules.pop("kernels", None)
    try:
        importlib.import_module("transformers.activations")
    finally:
        sys.path[:] = search_path
    return importlib.import_module("transformers")


def compare_outputs(repo: str, slide: Path, folder: str) -> None:
    """The stored features of every tile, against transformers' processor and model on the tile that OpenSlide reads."""
    import torch

    transformers = import_transformers()
    with Embedder(f"hf:{repo}", Runtime(device="cpu")) as embedder:
        (stored,) = embedder.embed(slide, tempfile.mkdtemp(dir=folder)).store
    side = [round(px) for px in tile_level0(stored.attrs)]
    with OpenSlide(slide) as reader:
        tiles = [reader.read_region(corner, 0, side).convert("RGB") for corner in np.asarray(stored.coords).tolist()]
    processor = transformers.AutoImageProcessor.from_pretrained(repo)
    model = transformers.AutoModel.from_pretrained(repo).eval()
    whole = [tile.resize((224, 224), Image.Resampling(processor.resample)) for tile in tiles]
    for label, inputs in (
        ("the whole tile", processor(whole, do_resize=False, return_tensors="pt")),
        ("the processor's own resize and crop", processor(tiles, return_tensors="pt")),
    ):
        with torch.no_grad():
            output = model(**inputs)
        theirs = output.last_hidden_state[:, 0] if model.config.model_type == "vit" else output.pooler_output.flatten(1)
        cosines = torch.cosine_similarity(theirs.double(), torch.tensor(np.asarray(stored.features)).double())
        print(f"{repo}, {label}: worst cosine {cosines.min():.7f} over {len(tiles)} tiles", flush=True)


def compare_rates(repo: str, slide: Path, folder: str, rounds: int) -> None:
    """The whole pipeline, with the two encoders taking turns."""
    runtime = Runtime(device="cpu")
    with Embedder(f"hf:{repo}", runtime) as ours, Embedder(TWINS[repo], runtime) as twin:
        rates: dict[Embedder, list[float]] = {ours: [], twin: []}
        for _ in range(rounds):
            for embedder, found in rates.items():
                found.append(embedder.embed(slide, tempfile.mkdtemp(dir=folder)).tiles_per_s)
    rate, timm_rate = map(statistics.median, rates.values())
    print(f"{repo}: {rate:.1f} tiles/s, and {timm_rate:.1f} from timm: {rate / timm_rate:.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.repositories", description=__doc__)
    parser.add_argument("what", choices=("outputs", "rates"))
    parser.add_argument("slide", type=Path, help="a small real slide at 20x")
    parser.add_argument("--repo", nargs="+", choices=list(TWINS), default=list(TWINS))
    parser.add_argument("--rounds", type=int, default=3, help="of each encoder, whose median rate is taken")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for repo in options.repo:
            if options.what == "outputs":
                compare_outputs(repo, options.slide, folder)
            else:
                compare_rates(repo, options.slide, folder, options.rounds)


if __name__ == "__main__":
    main()
