"""Time slide2vec. This runs in slide2vec's own environment, so it imports nothing of Slidewise.

It contacts nobody: its Python interface reports nothing, its default tissue finder needs no download, and the two
libraries that could reach out are turned off below.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"
sys.modules["wandb"] = ModuleType("wandb")  # its tiling library imports wandb even where nothing is to be logged

import slide2vec  # noqa: E402
import timm  # noqa: E402
from hs2p import PreviewConfig  # noqa: E402


def untrained(architecture: str, options: dict[str, Any], device: str) -> Any:
    """A timm network as a slide2vec model, which lays its own tiles of 224 px at 0.5 µm/px."""
    network = timm.create_model(architecture, num_classes=0, **options)

    @slide2vec.register_encoder(
        "untrained",
        encode_dim=network.num_features,
        input_size=224,
        supports_variable_input_size=False,
        supported_spacing_um=0.5,
        precision="fp16" if device == "cuda" else "fp32",  # it never lowers the precision on a CPU
    )
    class Untrained(slide2vec.TorchTileEncoder):
        def __init__(self, *, output_variant: str | None = None) -> None:
            colours = {"mean": timm.data.IMAGENET_DEFAULT_MEAN, "std": timm.data.IMAGENET_DEFAULT_STD}
            sizes = {"encode_dim": network.num_features, "input_size": 224}
            super().__init__(network, output_variant=output_variant, **colours, **sizes)

    return slide2vec.Model.from_preset("untrained", device=device)


def time_run(model: Any, slide: str, options: dict[str, Any]) -> float:
    """From opening the slide to the saved features. Its preview pictures are not drawn."""
    previews = PreviewConfig(save_mask_preview=False, save_tiling_preview=False)
    preprocessing = slide2vec.PreprocessingConfig(preview=previews)
    with tempfile.TemporaryDirectory() as folder:
        execution = slide2vec.ExecutionOptions(output_dir=Path(folder), num_gpus=1, **options)
        start = time.perf_counter()
        embedded = model.embed_slide(slide, preprocessing=preprocessing, execution=execution)
        return len(embedded.tile_embeddings) / (time.perf_counter() - start)


def time_runs(
    architecture: str, options: dict[str, Any], device: str, warm_up: str, runs: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Each run has `slide` and `options`. Loading and a first call's imports are not timed."""
    model = untrained(architecture, options, device)
    time_run(model, warm_up, {})
    return [run | {"rate": time_run(model, run["slide"], run["options"])} for run in runs]


if __name__ == "__main__":
    print(json.dumps(time_runs(**json.loads(sys.argv[1]))))
