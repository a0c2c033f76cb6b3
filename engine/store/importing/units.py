"""Turn each tool's coordinates into level-0 pixels. A unit is never guessed: without it, tiles get no places."""

from dataclasses import dataclass

import numpy as np

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import MAX_SIDE_PX
from slidewise.engine.store.features import SlideFeatures, tile_level0
from slidewise.engine.store.importing.settings import Units
from slidewise.engine.store.importing.slides import LinkedSlide
from slidewise.engine.store.importing.tools import STAMP_1, ToolFile, number, pair, stamp_tile_microns

STAMP_TILE_PX = 224
STAMP_BLOCK_PX = 1024  # STAMP 2 cuts its tiles from blocks of up to this size, which may reach past the slide
# The step between tiles as a share of their side. CLAM cuts a level's factor down to a whole number, so 3.999 is 3.
CLAM_STEPS = (0.74, 1.01)
SAME_SIZE_RATIO = 1.005
MAX_TILE_PX = 16_384
GIVE_PATCHES = "Give --patches, the folder of the tool's files of patches"


class UnknownPlacesError(Exception):
    """The features are sound, but nothing says where their tiles lie. The message says what would."""


@dataclass(frozen=True)
class Placement:
    """A slide's tiles, in level-0 pixels."""

    corners: np.ndarray  # (N, 2) x, y
    sides: np.ndarray  # a tile's width and height
    tile_px: int  # the side of the picture that the tool cut
    slide_size: np.ndarray | None = None  # the slide's width and height, where the tool recorded them


def place(file: ToolFile, slide: LinkedSlide | None, units: Units, stored: SlideFeatures | None = None) -> Placement:
    """Where the tiles lie. `stored` is an earlier import of the same values, so that a run told less forgets nothing.

    Raises:
        UnknownPlacesError: Neither the files nor the user say.
        SlideError: What they say does not fit the slide, or any slide.
    """
    try:
        placement = _as_stated(file, slide, units)
    except UnknownPlacesError:
        if stored is None or not stored.has_coords:
            raise
        attrs = stored.attrs
        size = None if slide else np.array([attrs["level0_width"], attrs["level0_height"]])
        placement = Placement(stored.placed_coords(), np.array(tile_level0(attrs)), int(attrs["patch_size"]), size)
    _check(placement, slide, STAMP_BLOCK_PX if file.tool == "STAMP" else 0)
    return placement


def _as_stated(file: ToolFile, slide: LinkedSlide | None, units: Units) -> Placement:
    if file.coords is None:
        raise UnknownPlacesError(f"the file has none. {GIVE_PATCHES}" if file.tool != "STAMP" else "the file has none")
    if file.tool == "STAMP":
        return _stamp(file, file.coords, slide, units)
    if number(file.attrs, "target_magnification"):
        return _trident(file, file.coords)
    if "image_side" in file.attrs:
        return _clam_images(file, file.coords)
    if "patch_level" in file.attrs:
        return _clam(file, file.coords, slide)
    return _clam_as_told(file.coords, slide, units)


def _trident(file: ToolFile, coords: np.ndarray) -> Placement:
    """Level-0 pixels. `patch_size` is at the target magnification."""
    attrs = file.attrs
    tile = number(attrs, "patch_size")
    side = number(attrs, "patch_size_level0")
    magnification = number(attrs, "level0_magnification")
    if tile and magnification and not side:
        side = tile * magnification / float(attrs["target_magnification"])
    if not tile or not side:
        raise UnknownPlacesError("the file does not give the size of its tiles")
    size = [number(attrs, "level0_width"), number(attrs, "level0_height")]
    sides = np.array([side, number(attrs, "patch_height_level0") or side])
    return Placement(coords, sides, round(tile), np.array(size) if all(size) else None)


def _clam(file: ToolFile, coords: np.ndarray, slide: LinkedSlide | None) -> Placement:
    """From create_patches_fp.py: level-0 pixels. `patch_size` is in pixels of `patch_level`."""
    attrs = file.attrs
    tile = number(attrs, "patch_size")
    if not tile:
        raise UnknownPlacesError("the file does not give the size of its tiles")
    downsample = pair(attrs, "downsample")
    if downsample is None:
        downsample = _level_downsample(round(number(attrs, "patch_level") or 0), slide)
    level_size = pair(attrs, "level_dim")
    sides = tile * downsample * (number(attrs, "custom_downsample") or 1)
    return Placement(coords, sides, round(tile), None if level_size is None else level_size * downsample)


def _clam_images(file: ToolFile, coords: np.ndarray) -> Placement:
    """From the older create_patches.py, which divides the coordinates by its level's factor and by any further one."""
    downsample, level_size, reduced_size = (
        pair(file.attrs, key) for key in ("downsample", "level_dim", "downsampled_level_dim")
    )
    if downsample is None or level_size is None:
        raise UnknownPlacesError("its file of patches does not say at which level they were cut")
    further = 1 if reduced_size is None else round(level_size[0] / reduced_size[0])
    tile = file.attrs["image_side"]
    return Placement(
        coords * np.floor(downsample) * further, tile * downsample * further, tile, level_size * downsample
    )


def _clam_as_told(coords: np.ndarray, slide: LinkedSlide | None, units: Units) -> Placement:
    """CLAM's feature files state nothing. The user's word is checked against the steps between the tiles."""
    if units.patch_size is None or units.patch_level is None:
        raise UnknownPlacesError(
            f"the file does not give their unit or the size of its tiles. {GIVE_PATCHES}, or else the --patch-size "
            "and --patch-level that CLAM was run with"
        )
    sides = units.patch_size * _level_downsample(units.patch_level, slide)
    step = _usual_step(coords)
    low, high = CLAM_STEPS
    if step and not low <= step / sides[0] <= high:
        raise UnknownPlacesError(
            f"its tiles lie {step:.0f} px apart, which does not fit tiles of {sides[0]:.0f} level-0 pixels. Check "
            f"--patch-size and --patch-level. If the tiles overlap or come from create_patches.py, give --patches"
        )
    return Placement(coords, sides, units.patch_size)


def _level_downsample(level: int, slide: LinkedSlide | None) -> np.ndarray:
    if level == 0:
        return np.ones(2)
    if slide is None:
        raise UnknownPlacesError(f"only the slide can say how large tiles of its level {level} are. Give --slides")
    if level >= len(slide.downsamples):
        raise SlideError(f"its tiles are of level {level}, which {slide.source.path} does not have")
    return np.array(slide.downsamples[level])


def _usual_step(coords: np.ndarray) -> float | None:
    """The commonest distance from a tile to the next in its row or column. None if no two tiles share either."""
    steps = []
    for along in (0, 1):
        ordered = coords[np.lexsort((coords[:, along], coords[:, 1 - along]))]
        moves = np.diff(ordered, axis=0)
        steps.append(moves[(moves[:, 1 - along] == 0) & (moves[:, along] > 0), along])
    values, counts = np.unique(np.concatenate(steps), return_counts=True)
    return float(values[counts.argmax()]) if len(values) else None


def _stamp(file: ToolFile, coords: np.ndarray, slide: LinkedSlide | None, units: Units) -> Placement:
    """Version 2 writes microns. Version 1 writes pixels of a copy of the slide that is resized to the tiles' scale."""
    microns = stamp_tile_microns(file.attrs)
    tile = number(file.attrs, "tile_size_px") or number(file.attrs, "patch_size") or STAMP_TILE_PX
    if not microns:
        if not STAMP_1.match(str(file.attrs.get("extractor"))) or (coords % tile).any():
            raise UnknownPlacesError("the file does not give their unit, and is of no version of STAMP that is known")
        microns = number(file.attrs, "microns") or units.tile_microns
        if not microns:
            raise UnknownPlacesError(
                "STAMP 1 keeps their unit in info.json, and it is not there. Give --tile-microns, which is 256 "
                "unless STAMP's `microns` was changed"
            )
        coords = _x_first(coords) * microns / tile
    # STAMP takes the scale across for both axes, and prefers the file's to any that it is given.
    scale = slide and (slide.stated_mpp or slide.mpp)
    mpp = scale[0] if scale else units.slide_mpp
    if not mpp:
        remedy = "Give --slide-mpp, since the slide states none" if slide else "Give --slides, or else --slide-mpp"
        raise UnknownPlacesError(f"they are in microns, and the slide's microns per pixel are not known. {remedy}")
    return Placement(coords / mpp, np.full(2, microns / mpp), round(tile))


def _x_first(coords: np.ndarray) -> np.ndarray:
    """STAMP 1 writes x, y when it reads the slide, and y, x when it reads its cached picture of it.

    Either way it goes row by row, so y is the coordinate that never falls.
    """
    first_rises, second_rises = (bool((np.diff(column) >= 0).all()) for column in coords.T)
    if first_rises == second_rises:
        raise UnknownPlacesError("STAMP 1 writes x and y in either order, and these tiles do not show which")
    return coords if second_rises else coords[:, ::-1]


def _check(placement: Placement, slide: LinkedSlide | None, overhang_px: int) -> None:
    """`overhang_px` is how far beyond the slide a tile may start."""
    farthest = placement.corners.max(axis=0)
    if farthest.max() > MAX_SIDE_PX or not 1 <= placement.sides.min() <= placement.sides.max() <= MAX_TILE_PX:
        raise SlideError(
            f"its tiles would be {placement.sides[0]:,.0f} px wide and reach to {farthest.max():,.0f} px, "
            f"and the limits are {MAX_TILE_PX:,} and {MAX_SIDE_PX:,}"
        )
    if slide is None:
        return
    has = f"{slide.source.path} has {slide.size[0]:,} x {slide.size[1]:,} px"
    stated = placement.slide_size
    if stated is not None and max(*(stated / slide.size), *(slide.size / stated)) > SAME_SIZE_RATIO:
        raise SlideError(f"it was made from a slide of {stated[0]:,.0f} x {stated[1]:,.0f} px, but {has}")
    outside = (placement.corners >= slide.size).any(axis=1)
    if (farthest >= np.add(slide.size, overhang_px)).any() or outside.mean() > 0.5:
        raise SlideError(
            f"its tiles reach to {farthest[0]:,.0f}, {farthest[1]:,.0f}, but {has}: "
            "it is of another slide, or the slide's scale is wrong"
        )
