"""What is done to a tile to make one view of it, and the named sets of views."""

from dataclasses import dataclass, replace
from typing import Literal

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.validation import check_choice, setting, settings_class

RecipeName = Literal["pathology", "simclr", "moco", "byol", "srcl"]
Augment = Literal["auto", "dali", "torch"]

LARGEST_VIEW = 2048


@dataclass(frozen=True)
class View:
    """One random view. Its steps run in the order of these fields; the defaults leave a tile as it is."""

    size: int
    """Side of the view, in pixels."""
    area: tuple[float, float] = (1.0, 1.0)
    """Least and greatest share of the tile that the crop covers. (1, 1) is the whole tile, whatever its shape."""
    flip_p: float = 0.0
    """Chance of a left-right flip."""
    turns: bool = False
    """Turn by a random number of quarters. With flip_p=0.5, all eight orientations are equally likely."""
    stain: float = 0.0
    """Haematoxylin, eosin and the residual are each scaled by 1 ± this, and shifted; 0.05 is light, 0.2 strong."""
    jitter: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    """Brightness, contrast, saturation and hue, as torchvision's ColorJitter takes them; applied in random order."""
    jitter_p: float = 0.0
    hsv: tuple[float, float] = (0.0, 0.0)
    """Greatest shift of HSV hue, in turns, and of saturation, as a share of its own value: glass stays white."""
    grey_p: float = 0.0
    blur_p: float = 0.0
    sigma: tuple[float, float] = (0.1, 2.0)
    """Range of the blur's standard deviation, in pixels of the view."""
    solarise_p: float = 0.0

    def __post_init__(self) -> None:
        if not 8 <= self.size <= LARGEST_VIEW:
            raise SlidewiseError(f"A view must be 8 to {LARGEST_VIEW} px a side, not {self.size}.")
        if not 0 < self.area[0] <= self.area[1] <= 1:
            raise SlidewiseError(f"A crop's area must be a rising pair of shares above 0 and up to 1, not {self.area}.")
        if not 0 < self.sigma[0] <= self.sigma[1] <= 2:
            raise SlidewiseError(f"A blur's sigma must be a rising pair above 0 and up to 2, not {self.sigma}.")
        for name in ("flip_p", "stain", "jitter_p", "grey_p", "blur_p", "solarise_p"):
            if not 0 <= getattr(self, name) <= 1:
                raise SlidewiseError(f"A view's {name} must be from 0 to 1, not {getattr(self, name)}.")
        for name, limits in (("jitter", (1, 1, 1, 0.5)), ("hsv", (0.5, 1))):
            values = getattr(self, name)
            if len(values) != len(limits) or not all(0 <= v <= top for v, top in zip(values, limits, strict=True)):
                raise SlidewiseError(f"A view's {name} must be from 0 to {limits}, not {values}.")


@settings_class
class Gallery:
    """How many sample views to show."""

    rows: int = setting(6, "Number of tiles to show.", low=1, high=64)
    draws: int = setting(3, "Number of sets of views to show for each tile.", low=1, high=16)
    seed: int = setting(0, "Seed of every random choice.", low=0)


def plain(size: int) -> View:
    """The whole tile, unaugmented."""
    return View(size)


def recipe(name: RecipeName, size: int) -> tuple[View, View]:
    """The two views of a named set of augmentations.

    Args:
        name: `pathology` for the mild views that adapt a trained encoder. `simclr`, `moco`, `byol` and `srcl` are
            those that the authors of these methods used.
        size: The side of a view, in pixels.
    """
    check_choice("recipe", name, RecipeName)
    usual = View(size, (0.08, 1.0), flip_p=0.5, jitter_p=0.8, grey_p=0.2, blur_p=0.5)
    match name:
        case "pathology":
            view = View(size, (0.3, 1.0), flip_p=0.5, turns=True, stain=0.05)
        case "simclr":
            view = replace(usual, jitter=(0.8, 0.8, 0.8, 0.2))
        case "moco":
            view = replace(usual, area=(0.2, 1.0), jitter=(0.4, 0.4, 0.4, 0.1))
        case "srcl":
            view = View(size, (0.2, 1.0), flip_p=0.5, turns=True, hsv=(0.1, 0.1), blur_p=0.5)
        case "byol":
            view = replace(usual, jitter=(0.4, 0.4, 0.2, 0.1))
            return replace(view, blur_p=1.0), replace(view, blur_p=0.1, solarise_p=0.2)
    return view, view
