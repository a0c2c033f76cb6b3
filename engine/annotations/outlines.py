"""Read classed regions, in level-0 pixels, from QuPath GeoJSON, ASAP XML and Aperio XML."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import shapely
from shapely import Geometry

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.slides.base import number

SUFFIXES = (".geojson", ".json", ".xml")
MAX_BYTES = 256_000_000
APERIO_ELLIPSE, APERIO_LINES = "2", ("3", "4")  # arrows and rulers
ELLIPSE_POINTS = 72
MALFORMED = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, ElementTree.ParseError)

Outline = tuple[str | None, Geometry]  # without a class, it labels nothing


def read_outlines(path: Path) -> list[Outline]:
    """Regions only: points, lines and detected cells are passed over."""
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise ValueError(f"it holds {size:,} bytes, and the limit is {MAX_BYTES:,}")
        if path.suffix.lower() != ".xml":
            found = _geojson(json.loads(path.read_bytes()))
        elif (root := ElementTree.parse(path).getroot()).tag in XML_READERS:
            found = XML_READERS[root.tag](root)
        else:
            raise ValueError(f"it begins with <{root.tag}>, so it is neither ASAP nor Aperio XML")
        return [((name or "").strip() or None, shape) for name, shape in found if not shape.is_empty]
    except (*MALFORMED, shapely.errors.ShapelyError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else cause(error)
        raise SlidewiseError(f"{path} cannot be read as annotations: {reason}.") from error


def _region(shape: Geometry) -> Geometry:
    """Freehand outlines often cross themselves."""
    if not np.isfinite(shapely.get_coordinates(shape)).all():
        raise ValueError("a coordinate is not a number")
    parts = [part for part in shapely.get_parts(shapely.get_parts(shape)) if isinstance(part, shapely.Polygon)]
    return shapely.union_all([shapely.make_valid(part, method="structure", keep_collapsed=False) for part in parts])


def _polygon(points: Any) -> Geometry:
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is missing or is not a number")
    return _region(shapely.Polygon(points if len(points) > 2 else None))


def _points(vertices: list[ElementTree.Element]) -> np.ndarray:
    return np.array([[number(vertex.get(axis)) for axis in "XY"] for vertex in vertices])


def _geojson(document: Any) -> Iterator[Outline]:
    for feature in document if isinstance(document, list) else document.get("features", [document]):
        properties, geometry = feature.get("properties") or {}, feature["geometry"]
        if geometry is None or properties.get("objectType", properties.get("object_type")) in ("cell", "detection"):
            continue
        name = properties.get("classification")
        if isinstance(name, dict):
            name = name.get("name") or ": ".join(name.get("names", ()))
        name = properties.get("name") if name in (None, "") else name
        with np.errstate(invalid="ignore"):
            yield None if name is None else str(name), _region(shapely.geometry.shape(geometry))


def _asap(root: ElementTree.Element) -> Iterator[Outline]:
    """A spline is taken as the polygon through its control points."""
    for annotation in root.iter("Annotation"):
        if annotation.get("Type") not in ("Dot", "PointSet", "Measurement"):
            vertices = sorted(annotation.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", 0)))
            group = annotation.get("PartOfGroup")
            yield None if group == "None" else group, _polygon(_points(vertices))


def _aperio(root: ElementTree.Element) -> Iterator[Outline]:
    """The class is the layer's name or, in an unnamed layer, the region's text. Negative regions are holes."""
    for layer in root.iter("Annotation"):
        title = layer.get("Name", "").strip()
        described = [attribute.get("Value") for attribute in layer.findall("Attributes/Attribute")]
        fallback = next(filter(None, described), title or f"Layer {layer.get('Id', '')}")
        regions = [(region, _aperio_shape(region)) for region in layer.iter("Region")]
        holes = shapely.STRtree([shape for region, shape in regions if region.get("NegativeROA") == "1"])
        for region, shape in regions:
            if region.get("NegativeROA") != "1":
                own = [hole for hole in holes.geometries[holes.query(shape)] if not hole.contains_properly(shape)]
                name = region.get("Text") or fallback if re.fullmatch(r"(Layer ?\d+)?", title) else title
                yield name, shape.difference(shapely.union_all(own))


def _aperio_shape(region: ElementTree.Element) -> Geometry:
    points = _points([] if region.get("Type") in APERIO_LINES else list(region.iter("Vertex")))
    if len(points) != 2:
        return _polygon(points)
    if region.get("Type") != APERIO_ELLIPSE:
        return _polygon(shapely.get_coordinates(shapely.box(*points.ravel())) if region.get("Type") == "1" else [])
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_POINTS, endpoint=False)
    return _polygon(points.mean(0) + np.ptp(points, 0) / 2 * np.stack([np.cos(angles), np.sin(angles)], 1))


XML_READERS = {"ASAP_Annotations": _asap, "Annotations": _aperio}
