"""Tissue masks and regions that users bring: a picture of the whole slide at any size, or annotations."""

from pathlib import Path

import numpy as np
import shapely
from PIL import Image, ImageDraw

from slidewise.engine.annotations.classes import without_holes
from slidewise.engine.annotations.outlines import Outline, polygons_in
from slidewise.engine.annotations.placing import check_on_tissue, place
from slidewise.engine.annotations.reader import AnnotationError, read_annotations
from slidewise.engine.annotations.regions import SlideRegions
from slidewise.engine.core.errors import SlideError, cause
from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import some
from slidewise.engine.slides.base import Level, Slide
from slidewise.engine.slides.images import MAX_IMAGE_PX, open_picture
from slidewise.engine.tissue.overview import Overview

PICTURE_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")  # not JPEG, whose noise would count as tissue
MASK_SUFFIXES = (*PICTURE_SUFFIXES, ".geojson")
PICTURE_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, SyntaxError, OverflowError)


def read_mask(path: Path, slide: Slide, overview: Overview) -> tuple[np.ndarray, list[Notice]]:
    """A user's tissue mask as (H, W) bool on the overview's pixels, and warnings."""
    try:
        if path.suffix.lower() in PICTURE_SUFFIXES:
            return fit_picture(path, slide.levels[0], overview), []
        outlines, warnings = _placed(path, slide, with_detections=True)
    except (*PICTURE_ERRORS, AnnotationError) as error:
        reason = error.reason if isinstance(error, AnnotationError) else cause(error)
        raise SlideError(f"its mask {path.name} cannot be used: {reason}") from error
    return draw_outlines(outlines, overview), warnings


def within_regions(
    regions: SlideRegions, tissue: np.ndarray, slide: Slide, overview: Overview
) -> tuple[np.ndarray, list[Notice], str]:
    """The part of `tissue` (H, W) that lies inside the regions, warnings, and the reason to give if there is none."""
    name = regions.path.name
    try:
        outlines, warnings = _placed(regions.path, slide, with_detections=False)
    except AnnotationError as error:
        raise SlideError(f"its regions in {name} cannot be used: {error.reason}") from error
    base = slide.levels[0]
    warnings += check_on_tissue(name, outlines, tissue, overview.downsample, (base.width, base.height))
    chosen = [outline for outline in outlines if regions.includes(outline.name)]
    if chosen:
        why_empty = f"no tissue lies inside the regions in {name}"
    elif outlines:
        present = some(sorted({own or "no class" for own, _ in outlines}))
        why_empty = f"{name} has no region of the class {' or '.join(regions.classes)} (it has: {present})"
    else:
        why_empty = f"{name} holds no region to embed"
    return tissue & draw_outlines(chosen, overview), warnings, why_empty


def _placed(path: Path, slide: Slide, with_detections: bool) -> tuple[list[Outline], list[Notice]]:
    file = read_annotations(path, with_detections)
    if file.passed_over and not file.outlines:
        raise AnnotationError(path, "it holds only points, lines or cells")
    outlines, warnings = place(file, (slide.levels[0].width, slide.levels[0].height), slide.bounds)
    return without_holes(outlines), warnings


def draw_outlines(outlines: list[Outline], overview: Overview) -> np.ndarray:
    """(H, W) bool: the union of the regions, on the overview's pixels. A hole in one takes nothing from another."""
    mask = np.zeros(overview.unreadable.shape, bool)
    for polygon in polygons_in([shape for _, shape in outlines]):
        rings = [np.floor(shapely.get_coordinates(ring) / overview.downsample) for ring in shapely.get_rings(polygon)]
        left, top = np.maximum(rings[0].min(axis=0), 0).astype(int)
        right, bottom = np.maximum(rings[0].max(axis=0) + 1, 0).astype(int)
        window = mask[top:bottom, left:right]
        if window.size:
            drawn = Image.new("1", window.shape[::-1])
            pen = ImageDraw.Draw(drawn)
            for number, ring in enumerate(rings):
                pen.polygon((ring - (left, top)).ravel().tolist(), fill=number == 0)
            window |= np.asarray(drawn)
    return mask


def fit_picture(path: Path, base: Level, overview: Overview) -> np.ndarray:
    """(H, W) bool: a picture of the whole slide, on the overview's pixels."""
    with open_picture(path) as image:
        width, height = image.size
        if width * height > MAX_IMAGE_PX:
            raise ValueError(f"it has {width:,} x {height:,} px, and the limit is {MAX_IMAGE_PX:,}; save it smaller")
        tolerance = max(0.02 * width * base.height, 1.5 * max(base.width, base.height))
        if abs(width * base.height - height * base.width) > tolerance:
            raise ValueError(f"its {width} x {height} px are not the shape of the slide's {base.width} x {base.height}")
        tissue = _painted(image)
    rows = _nearest(overview.unreadable.shape[0], overview.downsample[1], height, base.height)
    columns = _nearest(overview.unreadable.shape[1], overview.downsample[0], width, base.width)
    return tissue[np.ix_(rows, columns)]


def _painted(image: Image.Image) -> np.ndarray:
    """Any pixel that is neither black (or value 0) nor transparent is tissue; so is black alone on transparency."""
    has_alpha = image.has_transparency_data
    values = np.atleast_3d(np.asarray(image.convert("RGBA") if has_alpha or image.mode in ("P", "CMYK") else image))
    tissue = np.asarray(values[..., :3].any(axis=2))
    if has_alpha:
        opaque = values[..., 3] != 0
        tissue &= opaque
        if not tissue.any() and not opaque.all():
            return opaque
    return tissue


def _nearest(count: int, downsample: float, picture_px: int, slide_px: int) -> np.ndarray:
    """Along one axis, the picture's pixel under the centre of each of the overview's `count` pixels."""
    centres = (np.arange(count) + 0.5) * downsample
    return np.minimum(centres * picture_px / slide_px, picture_px - 1).astype(int)
