"""Choose what makes the views: DALI, or our own kernels, which are Triton's on a GPU and Numba's on a CPU."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.errors import SlidewiseError, cause, missing_extra
from slidewise.engine.core.settings import DEFAULT_TILE
from slidewise.engine.core.timings import fastest
from slidewise.engine.core.validation import check_choice
from slidewise.engine.pipeline.decoders import Pixels
from slidewise.engine.training.data.draws import NUMBERS, draw
from slidewise.engine.training.data.recipes import Augment, View
from slidewise.kernels.augment.plain import augment
from slidewise.kernels.filters import InputFormat

TRIAL_TILES = 8
# In grey levels, for every view. DALI repeats a crop's edge where we renormalise, so that is left out.
MAX_MEAN_ERROR = 0.25
MAX_ERROR = 4


@dataclass
class Augmenter:
    """The Numba kernels, which the others are held against. All are safe to call from many threads."""

    name: ClassVar[str] = "numba"
    affine: np.ndarray  # InputFormat's
    dtype: torch.dtype
    device: torch.device
    largest: int  # the most tiles in one call

    def load(self, tiles: Sequence[Pixels]) -> Any:
        """Bring (H, W, 3) uint8 tiles to where `make` needs them."""
        return tiles

    def make(self, loaded: Any, table: np.ndarray, view: View) -> Tensor:
        """(n, 3, size, size), normalised and channels-last."""
        return augment(loaded, table, view.size, self.affine, self.dtype)


class TritonAugmenter(Augmenter):
    """Four Triton kernels for each view."""

    name = "triton"

    def load(self, tiles: Sequence[Pixels]) -> list[Tensor]:
        """Those on the host go up in one copy, from pinned memory."""
        on_host = [tile for tile in tiles if isinstance(tile, np.ndarray)]
        sizes = [tile.size for tile in on_host]
        staged = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=self.device.type == "cuda")
        if on_host:
            np.concatenate([tile.reshape(-1) for tile in on_host], out=staged.numpy())
        uploaded = iter(staged.to(self.device, non_blocking=True).split(sizes))
        return [next(uploaded).view(tile.shape) if isinstance(tile, np.ndarray) else tile for tile in tiles]

    def make(self, loaded: list[Tensor], table: np.ndarray, view: View) -> Tensor:
        from slidewise.kernels.augment.fused import augment_on_device

        return augment_on_device(loaded, table, view.size, self.affine, self.dtype)


@dataclass
class DaliAugmenter(TritonAugmenter):
    """A DALI pipeline for each kind of view, built when it is first needed."""

    name = "dali"
    pipelines: dict[tuple, Any] = field(default_factory=dict)

    def load(self, tiles: Sequence[Pixels]) -> Any:
        """DALI takes one tensor far more quickly than a list of them."""
        loaded = super().load(tiles)
        return torch.stack(loaded) if len({tile.shape for tile in loaded}) == 1 else loaded

    def make(self, loaded: Any, table: np.ndarray, view: View) -> Tensor:
        from slidewise.kernels.augment.dali import DaliViews, Steps

        # A view's pipeline holds only the steps that it can have.
        probabilities = (view.stain, view.jitter_p, any(view.hsv), view.grey_p, view.blur_p, view.solarise_p)
        key = (view.size, Steps(*map(bool, probabilities)))
        if key not in self.pipelines:
            self.pipelines[key] = DaliViews(*key, self.affine, self.device, self.largest)
        return self.pipelines[key](loaded, table).to(self.dtype)


def choose_augmenter(
    asked: Augment,
    views: Sequence[View],
    mean: Sequence[float],
    std: Sequence[float],
    dtype: torch.dtype,
    device: torch.device,
    largest: int,
) -> tuple[Augmenter, list[str]]:
    """The back end for a run, which has matched the Numba kernels on its views, and notes for the user.

    On a GPU, `auto` takes the faster of DALI and the Triton kernels.

    Args:
        asked: The user's choice.
        views: The views that the run makes.
        mean: The red, green and blue means to normalise with.
        std: The standard deviations to normalise with.
        dtype: The type of the views.
        device: Where they are made.
        largest: The most tiles in one call.
    """
    check_choice("augment", asked, Augment)
    affine = InputFormat(0, "bilinear", (mean[0], mean[1], mean[2]), (std[0], std[1], std[2])).affine
    arguments = (affine, dtype, device, max(largest, TRIAL_TILES))
    if asked == "dali":
        if not has_dali():
            raise missing_extra("DALI", "gpu")
        dali = DaliAugmenter(*arguments)
        problem = view_mismatch(dali, views)
        if problem:
            raise SlidewiseError(f"--augment dali cannot be used: {problem}.")
        return dali, []
    if device.type == "cpu":
        return Augmenter(*arguments), []

    triton = TritonAugmenter(*arguments)
    problem = view_mismatch(triton, views)
    if problem:
        raise SlidewiseError(f"Views cannot be made on this GPU: {problem}.")
    if asked != "auto" or not has_dali():
        return triton, []
    dali = DaliAugmenter(*arguments)
    problem = view_mismatch(dali, views)
    if problem:
        return triton, [f"DALI is not used: {problem}."]
    return faster_augmenter([triton, dali], views), []


def faster_augmenter(augmenters: Sequence[Augmenter], views: Sequence[View]) -> Augmenter:
    """The one that makes a whole batch of these views most quickly on this machine."""
    count = augmenters[0].largest
    rng = np.random.default_rng(0)
    tiles = [rng.integers(0, 256, (DEFAULT_TILE, DEFAULT_TILE, 3), np.uint8)] * count
    tables = [draw(view, np.full((count, 2), DEFAULT_TILE), rng.random((count, NUMBERS))) for view in views]

    def make_batch(augmenter: Augmenter) -> None:
        loaded = augmenter.load(tiles)
        for view, table in zip(views, tables, strict=True):
            augmenter.make(loaded, table, view)

    by_name = {augmenter.name: augmenter for augmenter in augmenters}
    contenders = {name: partial(make_batch, augmenter) for name, augmenter in by_name.items()}
    return by_name[fastest(f"make {count} of each of {list(views)}", contenders, augmenters[0].device)]


def has_dali() -> bool:
    """Whether DALI can be imported."""
    try:
        import nvidia.dali  # noqa: F401
    except ImportError:
        return False
    return True


def view_mismatch(augmenter: Augmenter, views: Sequence[View]) -> str | None:
    """How a back end's views of some noise differ from the Numba kernels', if they do."""
    rng = np.random.default_rng(0)
    affine = augmenter.affine
    for view in dict.fromkeys(views):
        shapes = rng.integers(view.size, 2 * view.size, (TRIAL_TILES, 2))
        tiles = [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]
        # Every step that the view can have is likely to be tried.
        probabilities: dict[str, Any] = {n: 0.6 for n in ("jitter_p", "blur_p", "solarise_p") if getattr(view, n)}
        table = draw(replace(view, **probabilities), shapes, rng.random((TRIAL_TILES, NUMBERS)))
        try:
            made = replace(augmenter, dtype=torch.float32).make(augmenter.load(tiles), table, view).cpu()
        except Exception as error:  # each library has errors of its own
            return f"it fails: {cause(error)}"
        errors = (made - augment(tiles, table, view.size, affine)).abs() / torch.tensor(affine[0])[:, None, None]
        edge = min(8, view.size // 3)
        inner = errors[..., edge:-edge, edge:-edge]
        if not (inner.mean((1, 2, 3)).max() <= MAX_MEAN_ERROR and inner.max() <= MAX_ERROR):
            return f"its pixels are off by {inner.mean():.2f} grey levels on average, and {inner.max():.0f} at most"
    return None
