"""What every annotation format is read into, and the geometry that the formats share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from shapely import Geometry

from slidewise.engine.slides.base import MAX_SIDE_PX, number

ELLIPSE_POINTS = 72
NO_AREA = shapely.Polygon()

Origin = Literal["image", "bounds"]  # coordinates count from the corner of the whole image, or of its scanned area


class Outline(NamedTuple):
    """One drawn object. Points, lines and rulers have an empty shape."""

    name: str | None  # its class
    shape: Geometry


@dataclass(frozen=True)
class AnnotationFile:
    """The regions of one file, in the coordinates of the tool that wrote it."""

    path: Path
    outlines: list[Outline]
    passed_over: int  # points, lines and detected cells
    origin: Origin
    origin_is_stated: bool = False

    @property
    def shapes(self) -> list[Geometry]:
        return [outline.shape for outline in self.outlines]

    @classmethod
    def of(
        cls, path: Path, drawn: Iterable[Outline], origin: Origin, origin_is_stated: bool = False
    ) -> "AnnotationFile":
        """Keep the objects that have an area, and count the others."""
        objects = list(drawn)
        regions = [Outline((name or "").strip() or None, shape) for name, shape in objects if not shape.is_empty]
        return cls(path, regions, len(objects) - len(regions), origin, origin_is_stated)


def check_coordinates(points: np.ndarray) -> None:
    """Raise ValueError unless all of them could be pixels."""
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is missing or is not a number")
    if (np.abs(points) > 10 * MAX_SIDE_PX).any():
        raise ValueError("some of its coordinates lie far beyond any slide")


def area_of(shape: Geometry) -> Geometry:
    """The polygons of any geometry, as one valid shape. Freehand outlines often cross themselves."""
    check_coordinates(shapely.get_coordinates(shape))
    if isinstance(shape, shapely.Polygon | shapely.MultiPolygon) and shape.is_valid:
        return shape
    polygons = polygons_in(shape)
    return shapely.union_all(shapely.make_valid(polygons, method="structure", keep_collapsed=False))


def polygons_in(shapes: Geometry | Sequence[Geometry] | np.ndarray) -> np.ndarray:
    """The single polygons that the shapes consist of."""
    parts = shapely.get_parts(shapely.get_parts(np.array(shapes, object)))  # a collection may hold multipolygons
    return parts[(shapely.get_type_id(parts) == shapely.GeometryType.POLYGON) & ~shapely.is_empty(parts)]


def vertices_of(elements: Iterable[Element]) -> np.ndarray:
    """(N, 2): the X and Y attributes of XML elements."""
    points = np.array([(number(element.get("X")), number(element.get("Y"))) for element in elements])
    check_coordinates(points)
    return points


def polygon(points: np.ndarray) -> Geometry:
    """The area within (N, 2) points."""
    return area_of(shapely.Polygon(points)) if len(points) > 2 else NO_AREA


def rectangle(points: np.ndarray) -> Geometry:
    """A rectangle, given by two opposite corners or by all four."""
    return area_of(shapely.box(*points.ravel())) if len(points) == 2 else polygon(points)


def ellipse(points: np.ndarray) -> Geometry:
    """An ellipse, given by two opposite corners of its box or by its whole outline."""
    if len(points) != 2:
        return polygon(points)
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_POINTS, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return polygon(points.mean(axis=0) + circle * np.ptp(points, axis=0) / 2)


def cut_holes(outlines: list[Outline], holes: Sequence[Geometry]) -> list[Outline]:
    """Take the holes out of the regions. A smaller region that lies wholly within a hole is an island, and stays."""
    if not holes:
        return outlines
    tree = shapely.STRtree(holes)
    shapely.prepare(tree.geometries)
    hole_areas = shapely.area(tree.geometries)
    cut = []
    for name, shape in outlines:
        near = tree.query(shape, "intersects")
        surrounds = (hole_areas[near] > shape.area) & shapely.covers(tree.geometries[near], shape)
        own = tree.geometries[near[~surrounds]]
        cut.append(Outline(name, shape.difference(shapely.disjoint_subset_union_all(own)) if len(own) else shape))
    return cut
