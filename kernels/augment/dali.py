"""Make views with DALI, from the same drawn parameters as our own kernels. It runs on a CPU too.

DALI launches every operator by itself, so the graph is kept small. The host turns each view's parameters into matrices,
and a step that a view does not have becomes an identity, so the graph never branches. DALI's own contrast pivots on a
fixed grey, and its hue is a rotation in RGB, so both are built from its arithmetic to be torchvision's.
Images hold grey levels from 0 to 255, as floats.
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
Parameters = dict[str, np.ndarray]  # by the name of the graph's input, a row for each view

GPU_THREADS = 2
TO_GREY = np.array([at.LUMA] * 3)
BLENDS = at.SLOTS - 1  # brightness, contrast and saturation, which may all come before the hue or all after it
NO_BLUR_SIGMA = 1e-3
NEVER = 1e6  # a grey level from which to solarise
CHANNEL_DIFFERENCES = [0.0, 1, -1, -1, 0, 1, 1, -1, 0]  # green - blue, blue - red, red - green
CHANNEL_HUES = np.array([[[0, 1 / 3, 2 / 3]]], np.float32)  # of red, green and blue, in turns


class Steps(NamedTuple):
    """Those that a pipeline has, besides the crop, the flips and the turns."""

    stain: bool
    jitter: bool
    hsv: bool
    grey: bool
    blur: bool
    solarise: bool


def parameters_of(table: np.ndarray, size: int, steps: Steps) -> Parameters:
    """The inputs of `view_graph`, from (n, COLUMNS) drawn parameters."""
    found = {
        "corner": table[:, [at.LEFT, at.TOP]],
        "sides": table[:, [at.WIDTH, at.HEIGHT]],
        "orientation": orientations(table, size),
    }
    if steps.stain:
        # The table's map is of log2((level + 1) / 256), and the graph's is of log(level + 1).
        maps = table[:, at.STAIN : at.JITTER].reshape(-1, 3, 4).astype(float)
        maps[:, :, 3] = np.log(2) * (maps[:, :, 3] + 8 - 8 * maps[:, :, :3].sum(2))
        found["stain"] = maps
    if steps.jitter:
        found |= jitter_parameters(table)
    if steps.hsv:
        found["hsv_turns"] = table[:, at.HSV_HUE, None, None, None] - CHANNEL_HUES
        found["hsv_gain"] = 1 + table[:, [at.HSV_GAIN]]
    if steps.grey:
        found["grey"] = np.where(table[:, at.GREY, None, None] > 0, TO_GREY, np.eye(3))
    if steps.blur:
        found["sigma"] = np.maximum(table[:, [at.SIGMA]], NO_BLUR_SIGMA)
    if steps.solarise:
        found["solarise_from"] = np.where(table[:, [at.SOLARISE]] > 0, 255 * at.SOLARISE_FROM, NEVER)
    return {name: np.ascontiguousarray(values, np.float32) for name, values in found.items()}


def orientations(table: np.ndarray, size: int) -> np.ndarray:
    """(n, 2, 3): maps from a view's x and y to the resized crop's, which undo the flips and then the transposition."""
    flips = table[:, [at.FLIP_X, at.FLIP_Y]]
    maps = np.zeros((len(table), 2, 3))
    maps[:, [0, 1], [0, 1]] = 1 - 2 * flips
    maps[:, :, 2] = size * flips
    return np.where(table[:, at.TRANSPOSE, None, None] > 0, maps[:, ::-1], maps)


def jitter_parameters(table: np.ndarray) -> Parameters:
    """Lay each view's steps out around one shift of hue, so that this costly step stands in the graph only once."""
    views = np.arange(len(table))
    steps = table[:, at.JITTER : at.HSV_HUE : 2]
    amounts = table[:, at.JITTER + 1 : at.HSV_HUE : 2]
    is_hue = steps == at.HUE
    # Blends keep their order. Those before the hue take the first BLENDS places, and those after it the others.
    places = np.arange(at.SLOTS) + np.where(is_hue.cumsum(1) > 0, BLENDS - 1, 0)
    of_pixel = np.tile(np.eye(3), (2 * BLENDS, len(table), 1, 1))
    of_mean = np.zeros_like(of_pixel)
    for slot in range(at.SLOTS):
        blends = np.isin(steps[:, slot], (at.BRIGHTNESS, at.CONTRAST, at.SATURATION))
        step = steps[blends, slot, None, None]
        amount = amounts[blends, slot, None, None]
        where = (places[blends, slot], views[blends])
        of_pixel[where] = amount * np.eye(3) + (step == at.SATURATION) * (1 - amount) * TO_GREY
        of_mean[where] = (step == at.CONTRAST) * (1 - amount) * TO_GREY
    found = {"jitter_turns": (amounts * is_hue).sum(1)[:, None, None, None] - CHANNEL_HUES}
    for place in range(2 * BLENDS):
        found[f"of_pixel_{place}"] = of_pixel[place]
        found[f"of_mean_{place}"] = of_mean[place]
    return found


def given(name: str) -> Node:
    """One of the inputs that `parameters_of` gives."""
    return fn.external_source(name=name, dtype=DALIDataType.FLOAT)


def blend(image: Node, place: int) -> Node:
    """Brightness, contrast and saturation each mix a pixel with its own grey, or with the image's mean grey."""
    mean = fn.reductions.mean(image, axes=[0, 1], keep_dims=True)
    of_pixel = fn.coord_transform(image, M=given(f"of_pixel_{place}"))
    return math.clamp(of_pixel + fn.coord_transform(mean, M=given(f"of_mean_{place}")), 0.0, 255.0)


def shift_hsv(image: Node, turns: Node, gain: Node | None = None) -> Node:
    """`turns` holds the shift of hue less each channel's own hue. `gain` multiplies the saturation."""
    value = fn.reductions.max(image, axes=[2], keep_dims=True)
    chroma = value - fn.reductions.min(image, axes=[2], keep_dims=True)
    # Each channel gives the hue that holds if it is the largest. Adding a whole turn keeps them all above 0.
    rises = fn.coord_transform(image, M=[entry / 6 for entry in CHANNEL_DIFFERENCES])
    hues = rises / math.max(chroma, 1e-3) + (CHANNEL_HUES + 1)
    from_channel = fn.reductions.max((image == value) * hues, axes=[2], keep_dims=True) + turns
    # A channel is full within a sixth of a turn from its own hue, and lowest within a sixth from the opposite one.
    from_opposite = math.abs(from_channel - math.floor(from_channel) - 0.5)
    if gain is not None:
        chroma = math.min(value, chroma * gain)
    return value - chroma * math.clamp(2 - 6 * from_opposite, 0.0, 1.0)


def view_graph(size: int, steps: Steps, affine: np.ndarray, device: str) -> Node:
    """The operators from a tile to its normalised view."""
    tile = fn.external_source(name="tiles", device=device, dtype=DALIDataType.UINT8, layout="HWC")
    corner = fn.cast(given("corner"), dtype=DALIDataType.INT32)
    sides = fn.cast(given("sides"), dtype=DALIDataType.INT32)
    crop = fn.slice(tile, start=corner, shape=sides, axis_names="WH")
    image: Node = fn.resize(
        crop, size=[size, size], interp_type=DALIInterpType.INTERP_LINEAR, antialias=True, dtype=DALIDataType.FLOAT
    )
    image = fn.warp_affine(image, matrix=given("orientation"), interp_type=DALIInterpType.INTERP_NN)
    if steps.stain:
        image = math.clamp(math.exp(fn.coord_transform(math.log(image + 1), MT=given("stain"))) - 1, 0.0, 255.0)
    if steps.jitter:
        for place in range(BLENDS):
            image = blend(image, place)
        image = shift_hsv(image, given("jitter_turns"))
        for place in range(BLENDS, 2 * BLENDS):
            image = blend(image, place)
    if steps.hsv:
        image = shift_hsv(image, given("hsv_turns"), given("hsv_gain"))
    if steps.grey:
        image = fn.coord_transform(image, M=given("grey"))
    if steps.blur:
        image = fn.gaussian_blur(fn.reshape(image, layout="HWC"), sigma=given("sigma"))
    if steps.solarise:
        image = image + (image >= given("solarise_from")) * (255 - 2 * image)
    return fn.coord_transform(image, M=np.diag(affine[0]).ravel().tolist(), T=affine[1].tolist())


class DaliViews:
    """A built pipeline for one kind of view. Threads take turns to call it.

    Args:
        size: The side of a view.
        steps: The steps that the view can have.
        affine: `InputFormat.affine`, to normalise with.
        device: Where the tiles are, and the views are made.
        largest: The most tiles in one call.
    """

    def __init__(self, size: int, steps: Steps, affine: np.ndarray, device: torch.device, largest: int) -> None:
        self.size = size
        self.steps = steps
        self.device = device
        self.on_gpu = device.type == "cuda"
        self._lock = threading.Lock()
        self.pipeline = pipeline_def(view_graph)(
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
        parameters = parameters_of(table, self.size, self.steps)
        out = torch.empty(len(tiles), self.size, self.size, 3, device=self.device)
        with self._lock:
            # Given any torch tensor, DALI asks for a CUDA stream.
            self.pipeline.feed_input("tiles", tiles if self.on_gpu else [t.numpy() for t in tiles], cuda_stream=stream)
            for name, values in parameters.items():
                self.pipeline.feed_input(name, values)
            (views,) = self.pipeline.run(stream)
            feed_ndarray(views.as_tensor(), out, stream)
            if stream:
                stream.synchronize()  # before DALI has its buffer back
        return out.permute(0, 3, 1, 2)
