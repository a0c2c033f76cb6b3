"""Tissue masks that users bring: a picture of the whole slide at any size, or polygons in level-0 pixels."""

import json
from pathlib import Path

import numpy as np
import shapely
from PIL import Image, ImageDraw

from slidewise.engine.errors import SlideError, cause
from slidewise.engine.overview import Overview
from slidewise.engine.slides.base import Level
from slidewise.engine.slides.images import FORMATS, MAX_IMAGE_PX

PICTURE_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")  # not JPEG, whose noise would count as tissue
MASK_SUFFIXES = (*PICTURE_SUFFIXES, ".geojson")


def read_mask(path: Path, base: Level, overview: Overview) -> np.ndarray:
    """(H, W) bool, on the overview's pixels."""
    try:
        return (draw_polygons if path.suffix.lower() == ".geojson" else fit_picture)(path, base, overview)
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        shapely.errors.ShapelyError,
    ) as error:
        raise SlideError(f"its mask {path.name} cannot be used: {cause(error)}") from error


def fit_picture(path: Path, base: Level, overview: Overview) -> np.ndarray:
    """Any pixel that is neither black (or value 0) nor transparent is tissue."""
    with Image.open(path, formats=FORMATS) as image:
        width, height = image.size
        if width * height > MAX_IMAGE_PX:
            raise ValueError(f"it has {width:,} x {height:,} px, and the limit is {MAX_IMAGE_PX:,}; save it smaller")
        if abs(width * base.height - height * base.width) > max(
            0.02 * width * base.height, 1.5 * max(base.width, base.height)
        ):
            raise ValueError(f"its {width} x {height} px are not the shape of the slide's {base.width} x {base.height}")
        values = np.atleast_3d(np.asarray(image.convert("RGBA") if image.mode == "P" else image)) != 0
        tissue = values[..., :-1].any(2) & values[..., -1] if image.mode in ("P", "RGBA", "LA") else values.any(2)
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
    document = json.loads(path.read_bytes())
    features = document if isinstance(document, list) else document.get("features", [document])
    shapes = [shapely.geometry.shape(feature.get("geometry", feature)) for feature in features]
    polygons = [part for part in shapely.get_parts(shapes) if isinstance(part, shapely.Polygon)] if shapes else []
    if shapes and not shapely.intersects(polygons, shapely.box(0, 0, base.width, base.height)).any():
        raise ValueError("it has no polygon on the slide; coordinates must be level-0 pixels")
    mask = Image.new("1", overview.unreadable.shape[::-1])
    draw = ImageDraw.Draw(mask)
    for polygon in sorted(polygons, key=lambda polygon: -shapely.Polygon(polygon.exterior).area):  # islands after holes
        for ring in (polygon.exterior, *polygon.interiors):
            points = shapely.get_coordinates(ring) / overview.downsample - 0.5
            draw.polygon(np.rint(points).ravel().tolist(), fill=ring == polygon.exterior)
    return np.array(mask)
