"""GeoJSON, as QuPath, the Digital Slide Archive (DSA) and people's own scripts write it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import numpy as np
import shapely

from slidewise.engine.annotations.outlines import NO_AREA, AnnotationFile, Origin, Outline, area_of, check_coordinates

QUPATH_KEYS = frozenset({"objectType", "object_type", "classification", "isLocked"})
DSA_KEYS = frozenset({"annotation_girder_id", "element_girder_id", "lineColor"})
QUPATH_CELL_IDS = ("PathCellObject", "PathDetectionObject")  # QuPath 0.2 gives the type of an object as its id
# What a tool calls a region that nobody has classed.
AUTOMATIC_NAME = re.compile(
    r"unclassified|(path)?annotation(object)?[ _#-]*\d*( \(.*\))?|(region|roi|polygon|rectangle|ellipse)[ _#-]*\d+",
    re.IGNORECASE,
)

Properties = dict[str, Any]


def read_geojson(path: Path, document: Any, with_detections: bool) -> AnnotationFile:
    """QuPath and DSA count from the corner of the scanned area, and other files from that of the whole image."""
    drawn = []
    origin: Origin = "image"
    for properties, geometry in _geometries(document, {}):
        if properties.keys() & (QUPATH_KEYS | DSA_KEYS):
            origin = "bounds"
        is_detection = properties.get("objectType", properties.get("object_type")) in ("cell", "detection")
        if is_detection and not with_detections:
            drawn.append(Outline(None, NO_AREA))
            continue
        with np.errstate(invalid="ignore"):
            drawn.append(Outline(_class_name(properties), area_of(_shape(geometry))))

    stated = document.get("origin") if isinstance(document, dict) else None
    is_stated = stated in get_args(Origin)
    return AnnotationFile.of(path, drawn, stated if is_stated else origin, is_stated)  # type: ignore[arg-type]


def _geometries(node: Any, properties: Properties) -> Iterator[tuple[Properties, dict[str, Any]]]:
    """Each geometry with the properties of its feature, however they are nested."""
    if isinstance(node, list):
        for item in node:
            yield from _geometries(item, properties)
    elif isinstance(node, dict) and "features" in node:
        yield from _geometries(node["features"], properties)
    elif isinstance(node, dict) and "geometry" in node:
        if node["geometry"] is not None:
            yield from _geometries(node["geometry"], _properties_of(node))
    elif isinstance(node, dict) and "geometries" in node:
        yield from _geometries(node["geometries"], properties)
    elif isinstance(node, dict) and "type" in node and node.get("coordinates") is not None:
        yield properties, node
    else:
        raise ValueError(f"{json.dumps(node)[:40]} is no GeoJSON feature or geometry")


def _properties_of(feature: dict[str, Any]) -> Properties:
    properties = feature.get("properties") or {}
    if feature.get("id") in QUPATH_CELL_IDS:
        return {"object_type": "detection", **properties}
    return properties


def _shape(geometry: dict[str, Any]) -> shapely.Geometry:
    if geometry["type"] == "Polygon" and geometry["coordinates"]:  # shapely reads arrays much faster than lists
        shell, *holes = (np.array(ring, float) for ring in geometry["coordinates"])
        check_coordinates(shell)
        return shapely.Polygon(shell, holes)
    return shapely.geometry.shape(geometry)


def _class_name(properties: Properties) -> str | None:
    classification = _text(properties.get("classification"))
    if classification:
        return classification
    keys = ("group", "label", "name") if properties.keys() & DSA_KEYS else ("name", "label", "class", "group")
    for key in keys:
        name = _text(properties.get(key))
        if name and not AUTOMATIC_NAME.fullmatch(name) and (key, name) != ("group", "default"):
            return name
    return None


def _text(value: Any) -> str:
    """A class is text, or an object that holds it. GeoPandas saves such an object as a string of JSON."""
    if isinstance(value, str) and value.startswith("{"):
        value = json.loads(value)
    if isinstance(value, dict):
        value = value.get("name", value.get("value")) if "names" not in value else ": ".join(value["names"])
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).strip()
