"""Write predictions as GeoJSON in the form that QuPath exports and imports: level-0 pixels, y downwards."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import shapely

from slidewise.engine.core.atomic import atomic_file
from slidewise.probes.report.figures import palette


@dataclass(frozen=True)
class Shape:
    geometry: shapely.Geometry  # a point, a polygon (holes allowed) or several
    kind: Literal["annotation", "detection", "tile"]  # QuPath draws many detections or tiles fast, and few annotations
    label: str | None = None  # one of the classes
    measurements: Mapping[str, float] = field(default_factory=dict)  # finite numbers


def class_colours(count: int) -> np.ndarray:
    """(count, 3) uint8: the colours that the reports give the classes."""
    return np.rint(255 * palette(count)[:, :3]).astype(np.uint8)


def write_geojson(path: Path, shapes: Iterable[Shape], classes: Sequence[str]) -> None:
    """One FeatureCollection, written as the shapes come. Empty geometries are left out."""
    colours = dict(zip(classes, class_colours(len(classes)).tolist(), strict=True))
    with atomic_file(path) as file:
        file.write(b'{"type":"FeatureCollection","features":[')
        for number, shape in enumerate(shape for shape in shapes if not shape.geometry.is_empty):
            properties: dict[str, object] = {"objectType": shape.kind}
            if shape.label is not None:
                properties["classification"] = {"name": shape.label, "color": colours[shape.label]}
            if shape.measurements:
                properties["measurements"] = {name: float(f"{value:.6g}") for name, value in shape.measurements.items()}
            geometry = shapely.to_geojson(shape.geometry)
            about = json.dumps(properties, allow_nan=False, separators=(",", ":"))
            file.write(
                f'{"," * bool(number)}\n{{"type":"Feature","geometry":{geometry},"properties":{about}}}'.encode()
            )
        file.write(b"\n]}\n")
