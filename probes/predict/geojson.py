"""Write predictions as GeoJSON in the form that QuPath exports and imports: level-0 pixels, y downwards."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
import shapely

from slidewise.engine.core.atomic import atomic_file
from slidewise.probes.report.palette import class_colours

SHAPES_AT_ONCE = 256  # shapely is several times quicker on many
as_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


@dataclass(frozen=True)
class Shape:
    """One predicted object."""

    geometry: shapely.Geometry  # a point, a polygon (holes allowed) or several
    kind: Literal["annotation", "detection", "tile"]  # QuPath draws many detections or tiles fast, and few annotations
    label: str | None = None  # one of the classes
    measurements: Mapping[str, float] = field(default_factory=dict)  # finite numbers


def write_geojson(
    path: Path, shapes: Iterable[Shape], classes: Sequence[str], bounds: Sequence[int] | None = None
) -> None:
    """Write one FeatureCollection, as the shapes come. Empty geometries are left out.

    Args:
        path: The file.
        shapes: The objects, in level-0 pixels of the whole image.
        classes: All the classes, which decide each one's colour.
        bounds: The slide's scanned area, where it states one. QuPath counts from the corner of that.
    """
    colours = dict(zip(classes, class_colours(len(classes)).tolist(), strict=True))
    corner = np.array(bounds[:2] if bounds else (0, 0))
    remaining = iter(shapes)
    separator = ""
    with atomic_file(path) as file:
        file.write(b'{"type":"FeatureCollection","features":[')
        while batch := list(islice(remaining, SHAPES_AT_ONCE)):
            geometries = np.array([shape.geometry for shape in batch])
            if bounds:
                geometries = shapely.transform(geometries, lambda points: (points - corner).round(3))
            texts = shapely.to_geojson(geometries)
            for shape, text, is_empty in zip(batch, texts, shapely.is_empty(geometries), strict=True):
                if is_empty:
                    continue
                properties = as_json(_properties(shape, colours))
                file.write(f'{separator}\n{{"type":"Feature","geometry":{text},"properties":{properties}}}'.encode())
                separator = ","
        file.write(b"\n]}\n")


def _properties(shape: Shape, colours: Mapping[str, list[int]]) -> dict[str, object]:
    properties: dict[str, object] = {"objectType": shape.kind}
    if shape.label is not None:
        properties["classification"] = {"name": shape.label, "color": colours[shape.label]}
    if shape.measurements:
        properties["measurements"] = {name: float(f"{value:.6g}") for name, value in shape.measurements.items()}
    return properties
