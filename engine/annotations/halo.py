"""The XML of Indica Labs' HALO, which it saves as `.annotations`."""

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

SHAPES = {"Rectangle": rectangle, "Ellipse": ellipse}
WITHOUT_AREA = ("Ruler", "Pin")


def read_halo(path: Path, root: Element) -> AnnotationFile:
    """The class is the layer's name. Negative regions are holes in their own layer."""
    drawn = []
    for layer in root.iter("Annotation"):
        outlines = []
        holes = []
        for region in layer.iter("Region"):
            if region.get("NegativeROA") == "1":
                holes.append(_shape(region))
            else:
                outlines.append(Outline(layer.get("Name"), _shape(region)))
        drawn += cut_holes(outlines, holes)
    return AnnotationFile.of(path, drawn, "bounds")


def _shape(region: Element) -> Geometry:
    kind = region.get("Type", "")
    if kind in WITHOUT_AREA:
        return NO_AREA
    return SHAPES.get(kind, polygon)(vertices_of(region.iter("V")))
