"""Tissue masks that users bring: a picture of the whole slide at any size, or polygons in level-0 pixels."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image, ImageDraw

from slidewise.engine.core.errors import SlideError, cause
from slidewise.engine.slides.base import MAX_SIDE_PX, Level
from slidewise.engine.slides.images import MAX_IMAGE_PX, open_picture
from slidewise.engine.tissue.overview import Overview

PICTURE_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")  # not JPEG, whose noise would count as tissue
MASK_SUFFIXES = (*PICTURE_SUFFIXES, ".geojson")
CONTAINERS = ("features", "geometry", "geometries")
READ_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, SyntaxError, OverflowError, RecursionError)


def read_mask(path: Path, base: Level, overview: Overview) -> np.ndarray:
    """(H, W) bool, on the overview's pixels."""
    try:
        return (draw_polygons if path.suffix.lower() == ".geojson" else fit_picture)(path, base, overview)
    except (*READ_ERRORS, shapely.errors.ShapelyError) as error:
        raise SlideError(f"its mask {path.name} cannot be used: {cause(error)}") from error


def fit_picture(path: Path, base: Level, overview: Overview) -> np.ndarray:
    """Any pixel that is neither black (or value 0) nor transparent is tissue; so is black alone on transparency."""
    with open_picture(path) as image:
        width, height = image.size
        if width * height > MAX_IMAGE_PX:
            raise ValueError(f"it has {width:,} x {height:,} px, and the limit is {MAX_IMAGE_PX:,}; save it smaller")
        if abs(width * base.height - height * base.width) > max(
            0.02 * width * base.height, 1.5 * max(base.width, base.height)
        ):
            raise ValueError(f"its {width} x {height} px are not the shape of the slide's {base.width} x {base.height}")
        clear = image.has_transparency_data
        values = np.atleast_3d(np.asarray(image.convert("RGBA") if clear or image.mode in ("P", "CMYK") else image))
        tissue = np.asarray(values[..., :3].any(2))
        if clear:
            opaque = values[..., 3] != 0
            tissue &= opaque
            if not tissue.any() and not opaque.all():
                tissue = opaque
    rows, columns = (
        np.minimum((np.arange(count) + 0.5) * factor * own / whole, own - 1).astype(int)
        for count, factor, own, whole in zip(
            overview.unreadable.shape,
            overview.downsample[::-1],
            (height, width),
            (base.height, base.width),
            strict=True,
        )
    )
    return tissue[np.ix_(rows, columns)]


def draw_polygons(path: Path, base: Level, overview: Overview) -> np.ndarray:
    """The union of all polygons: a hole in one takes nothing from another."""
    shapes = list(shapes_in(json.loads(path.read_bytes())))
    polygons = [part for shape in shapes for part in shapely.get_parts(shape) if isinstance(part, shapely.Polygon)]
    if not (np.abs(shapely.get_coordinates(polygons)) <= 10 * MAX_SIDE_PX).all():
        raise ValueError("some of its coordinates are not numbers, or lie far beyond any slide")
    if shapes and not shapely.intersects(polygons, shapely.box(0, 0, base.width, base.height)).any():
        raise ValueError("it has no polygon on the slide; coordinates must be level-0 pixels")
    mask = np.zeros(overview.unreadable.shape, bool)
    for polygon in (polygon for polygon in polygons if not polygon.is_empty):
        rings = [np.floor(shapely.get_coordinates(ring) / overview.downsample) for ring in shapely.get_rings(polygon)]
        left, top = corner = np.maximum(rings[0].min(0), 0).astype(int)
        right, bottom = np.maximum(rings[0].max(0) + 1, 0).astype(int)
        if (window := mask[top:bottom, left:right]).size:
            drawn = Image.new("1", window.shape[::-1])
            for number, ring in enumerate(rings):
                ImageDraw.Draw(drawn).polygon((ring - corner).ravel().tolist(), fill=number == 0)
            window |= np.asarray(drawn)
    return mask


def shapes_in(node: Any) -> Iterator[shapely.Geometry]:
    """The geometries of a GeoJSON object, or of a list of them as QuPath writes it, however they are nested."""
    if isinstance(node, list):
        for item in node:
            yield from shapes_in(item)
    elif isinstance(node, dict) and (key := next((key for key in CONTAINERS if key in node), None)):
        yield from shapes_in([] if key == "geometry" and node[key] is None else node[key])
    elif isinstance(node, dict) and "type" in node and node.get("coordinates") is not None:
        yield shapely.geometry.shape(node)
    else:
        raise ValueError(f"{json.dumps(node)[:40]} is no GeoJSON feature or geometry")
