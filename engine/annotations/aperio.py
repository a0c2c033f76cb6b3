"""The XML of Aperio ImageScope."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from shapely import Geometry

from slidewise.engine.annotations.outlines import (
    NO_AREA,
    AnnotationFile,
    Outline,
    cut_holes,
    ellipse,
    polygon,
    rectangle,
    vertices_of,
)

SHAPES = {"1": rectangle, "2": ellipse}
WITHOUT_AREA = ("3", "4")  # arrows and rulers
UNNAMED_LAYER = re.compile(r"(Layer ?\d+)?")


def read_aperio(path: Path, root: Element) -> AnnotationFile:
    """The class is the layer's name or, in an unnamed layer, the region's text. Negative regions are holes."""
    drawn = []
    for layer in root.iter("Annotation"):
        title = layer.get("Name", "").strip()
        descriptions = [attribute.get("Value") for attribute in layer.findall("Attributes/Attribute")]
        fallback = next(filter(None, descriptions), title or f"Layer {layer.get('Id', '')}")
        outlines = []
        holes = []
        for region in layer.iter("Region"):
            if region.get("NegativeROA") == "1":
                holes.append(_shape(region))
            elif UNNAMED_LAYER.fullmatch(title):
                outlines.append(Outline(region.get("Text") or fallback, _shape(region)))
            else:
                outlines.append(Outline(title, _shape(region)))
        drawn += cut_holes(outlines, holes)
    return AnnotationFile.of(path, drawn, "image")


def _shape(region: Element) -> Geometry:
    kind = region.get("Type", "")
    if kind in WITHOUT_AREA:
        return NO_AREA
    return SHAPES.get(kind, polygon)(vertices_of(region.iter("Vertex")))
