"""Decide a slide's microns per pixel, and the level to read. A scale is never guessed."""

from dataclasses import dataclass

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.settings import MICROSCOPE_MPP
from slidewise.engine.slides.base import XY, Slide, StatedScale

LEVEL_TOLERANCE = 1.05  # a level may be this much coarser than asked
MAX_ENLARGEMENT = 1.25  # and level 0 this much, for want of anything finer
MAX_SCANNER_MPP = 50.0  # beyond this, a tag describes a screen or a printer
HOW_TO_GIVE = "give the true value with --slide-mpp, or in a manifest's mpp column"


@dataclass(frozen=True)
class Scale:
    """A slide's microns per pixel, and who said so."""

    mpp: XY  # of level 0
    source: str  # "file", "manifest" or "--slide-mpp"


def is_believable(stated: StatedScale) -> bool:
    """Whether the file states a scale that a microscope could have."""
    low, high = MICROSCOPE_MPP
    return stated.mpp is not None and all(low <= mpp <= high for mpp in stated.mpp)


def resolve_scale(stated: StatedScale, manifest_mpp: float | None, slide_mpp: float | None) -> Scale:
    """The slide's scale. A manifest's value wins over the file's; `slide_mpp` is for all slides, so only fills gaps."""
    if manifest_mpp is not None:
        return Scale((manifest_mpp, manifest_mpp), "manifest")
    if stated.mpp is not None and is_believable(stated):
        return Scale(stated.mpp, "file")
    if slide_mpp is not None:
        return Scale((slide_mpp, slide_mpp), "--slide-mpp")
    if stated.mpp is not None and min(stated.mpp) >= MICROSCOPE_MPP[0] and max(stated.mpp) <= MAX_SCANNER_MPP:
        return Scale(stated.mpp, "file")  # `choose_level` refuses it, with both figures
    meaning = f", which would mean {stated.mpp[0]:.4g} µm/px" if stated.mpp else ""
    raise SlideError(f"its scale is unknown ({stated.raw}{meaning}): {HOW_TO_GIVE}")


def level_mpp(slide: Slide, scale: Scale, level: int) -> XY:
    """The microns per pixel of one level."""
    x, y = slide.levels[level].downsample
    return scale.mpp[0] * x, scale.mpp[1] * y


def coarsest_level(slide: Slide, scale: Scale, mpp: float) -> int:
    """The coarsest level that is no more than 5% coarser than `mpp`, or else level 0."""
    fine_enough = (n for n in range(len(slide.levels)) if max(level_mpp(slide, scale, n)) <= LEVEL_TOLERANCE * mpp)
    return max(fine_enough, default=0)


def choose_level(slide: Slide, scale: Scale, mpp: float) -> int:
    """The level from which to read tiles at `mpp`. A slide that is much coarser than that is refused."""
    if min(scale.mpp) > MAX_ENLARGEMENT * mpp or max(scale.mpp) > 2 * MAX_ENLARGEMENT * mpp:
        remedy = HOW_TO_GIVE if max(scale.mpp) > MICROSCOPE_MPP[1] else "correct it in a manifest's mpp column"
        raise SlideError(
            f"it is too coarse: {max(scale.mpp):.4g} µm/px, and {mpp:g} µm/px was asked for. "
            f"Ask for a larger --mpp or, if that scale is wrong, {remedy}"
        )
    return slide.exact_level(coarsest_level(slide, scale, mpp))
