"""The loop that most projects write: OpenSlide, Pillow and a DataLoader. It is given the tiles, and finds no tissue."""

import tempfile
import time
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from openslide import OpenSlide
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from slidewise.engine import Store
from slidewise.engine.encoders.load import Encoder, load_encoder


class Tiles(Dataset):
    def __init__(self, slide: Path, store: Path, encoder: Encoder, limit: int | None = None) -> None:
        stored = Store(store)[slide.stem]
        self.path, self.coords, self.level = slide, np.asarray(stored.coords)[:limit], int(stored.attrs["level"])
        self.side = round(stored.attrs["patch_size_level0"] / OpenSlide(slide).level_downsamples[self.level])
        self.size, self.filter = (encoder.size, encoder.size), Image.Resampling[encoder.interpolation.upper()]
        self.normalise = transforms.Compose([transforms.ToTensor(), transforms.Normalize(encoder.mean, encoder.std)])
        self.slide: OpenSlide | None = None

    def __len__(self) -> int:
        return len(self.coords)

    def __getitem__(self, row: int) -> torch.Tensor:
        self.slide = self.slide or OpenSlide(self.path)
        region = self.slide.read_region(self.coords[row].tolist(), self.level, (self.side, self.side))
        return self.normalise(region.convert("RGB").resize(self.size, self.filter))


def time_settings(encoder: str, device: str, runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each run has `slide`, `store`, `batch`, `workers`, `channels_last` and `limit`. Half precision on a GPU.

    On a CPU, a run may also have `autocast`, which is to bfloat16.
    """
    loaded = load_encoder(encoder)
    torch.backends.cudnn.benchmark = True
    return [run | {"rate": time_run(loaded, device, run)} for run in runs]


def time_run(encoder: Encoder, device: str, run: dict[str, Any]) -> float:
    on_gpu = device == "cuda"
    dtype = torch.half if on_gpu else torch.float32
    layout = torch.channels_last if run["channels_last"] else torch.contiguous_format
    model = encoder.module.to(device, dtype, memory_format=layout)  # type: ignore[call-overload]
    autocast = run.get("autocast", False)
    # Autocast keeps its bfloat16 copy of a weight only if that is trainable, and only outside inference mode.
    model.requires_grad_(autocast)
    with torch.inference_mode(not autocast), torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        model(torch.zeros(run["batch"], 3, encoder.size, encoder.size).to(device, dtype, memory_format=layout)).cpu()
        tiles = Tiles(Path(run["slide"]), Path(run["store"]), encoder, run["limit"])
        start = time.perf_counter()
        loader = DataLoader(tiles, run["batch"], num_workers=run["workers"], pin_memory=on_gpu)
        features = torch.cat([model(x.to(device, non_blocking=True).to(dtype, memory_format=layout)) for x in loader])
    with tempfile.TemporaryFile() as file, h5py.File(file, "w") as out:
        out["features"] = features.float().cpu().numpy()
        out["coords"] = tiles.coords
    return len(tiles) / (time.perf_counter() - start)
