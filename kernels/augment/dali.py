"""Make views with DALI, from the same drawn parameters as our own kernels. It runs on a CPU too.

DALI's contrast pivots on a fixed grey, and its hue is a rotation in RGB. Both are built from its arithmetic instead,
so that they are torchvision's. Each `if` on a parameter splits the batch, so a step runs only on views that have it.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia.dali import fn, math, pipeline_def
from nvidia.dali.plugin.pytorch import feed_ndarray
from nvidia.dali.types import DALIDataType, DALIInterpType
from torch import Tensor

from slidewise.kernels.augment import table as at

Node = Any
LUMA = list(at.LUMA)
GPU_THREADS = 2


class Steps(NamedTuple):
    """Those that a pipeline has, besides crop and flip."""

    turns: bool
    stain: bool
    jitter: bool
    hsv: bool
    grey: bool
    blur: bool
    solarise: bool


def clamp(image: Node) -> Node:
    return math.clamp(image, 0.0, 1.0)


def luma(image: Node) -> Node:
    return fn.coord_transform(image, M=LUMA)


def shift_hsv(image: Node, turns: Node, gain: Node) -> Node:
    r, g, b = (fn.coord_transform(image, M=unit) for unit in np.eye(3).tolist())
    value = math.max(r, math.max(g, b))
    chroma = value - math.min(r, math.min(g, b))
    red, green = value == r, (value != r) & (value == g)
    rise = red * (g - b) + green * (b - r + 2 * chroma) + (red == green) * (r - g + 4 * chroma)
    sector = rise / math.max(chroma, 1e-12) + (6 * turns + np.array([[[5, 3, 1]]], np.float32))
    sector = sector - 6 * math.floor(sector / 6)
    return value - math.min(value, chroma * (1 + gain)) * clamp(math.min(sector, 4 - sector))


def jitter(image: Node, step: Node, amount: Node) -> Node:
    if step == at.HUE:
        image = shift_hsv(image, amount, 0.0)
    elif step == at.BRIGHTNESS:
        image = clamp(amount * image)
    elif step == at.CONTRAST:
        image = clamp(amount * image + (1 - amount) * fn.reductions.mean(luma(image)))
    elif step == at.SATURATION:
        image = clamp(amount * image + (1 - amount) * luma(image))
    return image


def restain(image: Node, affine: Node) -> Node:
    density = fn.coord_transform(math.log2(255 * image + 1) - 8, MT=fn.reshape(affine, shape=[3, 4]))
    return clamp((math.exp((math.min(density, 0.0) + 8) * float(np.log(2))) - 1) / 255)


def recolour(image: Node, row: Node, steps: Steps) -> Node:
    if steps.stain:
        image = restain(image, row[at.STAIN : at.JITTER])
    for slot in range(at.JITTER, at.JITTER + 2 * at.SLOTS * steps.jitter, 2):
        image = jitter(image, row[slot], row[slot + 1])
    if steps.hsv:
        image = shift_hsv(image, row[at.HSV_HUE], row[at.HSV_GAIN])
    if steps.grey and row[at.GREY] > 0:
        image = fn.coord_transform(image, M=LUMA * 3)
    return image


def view_graph(size: int, steps: Steps, affine: np.ndarray, device: str) -> Node:
    tile = fn.external_source(name="tiles", device=device, dtype=DALIDataType.UINT8, layout="HWC")
    row = fn.external_source(name="table", dtype=DALIDataType.FLOAT, ndim=1)
    whole = fn.cast(row, dtype=DALIDataType.INT32)
    crop = fn.slice(tile, start=whole[at.LEFT : at.TOP + 1], shape=whole[at.WIDTH : at.HEIGHT + 1], axis_names="WH")
    image: Node = fn.resize(
        crop, size=[size, size], interp_type=DALIInterpType.INTERP_LINEAR, antialias=True, dtype=DALIDataType.FLOAT
    )
    if steps.turns and whole[at.TRANSPOSE] > 0:
        image = fn.transpose(image, perm=[1, 0, 2], transpose_layout=False)
    image = fn.flip(image, horizontal=whole[at.FLIP_X], vertical=whole[at.FLIP_Y]) / 255
    image = recolour(image, row, steps)
    if steps.blur and row[at.SIGMA] > 0:
        image = fn.gaussian_blur(image, sigma=row[at.SIGMA])
    if steps.solarise and row[at.SOLARISE] > 0:
        image = image + (image >= at.SOLARISE_FROM) * (1 - 2 * image)
    return fn.coord_transform(image, M=np.diag(255 * affine[0]).ravel().tolist(), T=affine[1].tolist())


class DaliViews:
    def __init__(self, size: int, steps: Steps, affine: np.ndarray, device: torch.device, largest: int) -> None:
        self.size, self.device, self.on_gpu, self._lock = size, device, device.type == "cuda", threading.Lock()
        self.pipeline = pipeline_def(enable_conditionals=True)(view_graph)(
            *(size, steps, affine, "gpu" if self.on_gpu else "cpu"),
            batch_size=largest,
            num_threads=GPU_THREADS if self.on_gpu else 1,
            device_id=device.index if self.on_gpu else None,
            prefetch_queue_depth=1,
        )
        self.pipeline.build()

    def __call__(self, tiles: Tensor | Sequence[Tensor], table: np.ndarray) -> Tensor:
        """n tiles (H, W, 3) uint8 on the device, and (n, COLUMNS) parameters -> (n, 3, S, S), channels last."""
        stream = torch.cuda.current_stream() if self.on_gpu else None
        out = torch.empty(len(tiles), self.size, self.size, 3, device=self.device)
        with self._lock:
            # Given any torch tensor, DALI asks for a CUDA stream.
            self.pipeline.feed_input("tiles", tiles if self.on_gpu else [t.numpy() for t in tiles], cuda_stream=stream)
            self.pipeline.feed_input("table", table)
            (views,) = self.pipeline.run(stream)
            feed_ndarray(views.as_tensor(), out, stream)
            if stream:
                stream.synchronize()  # before DALI has its buffer back
        return out.permute(0, 3, 1, 2)
