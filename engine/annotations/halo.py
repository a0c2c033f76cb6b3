"""The XML of Indica Labs' HALO, which it saves as `.annotations`."""

from pathlib import Path
from xml.etree.ElementTree import Element

from slidewise.engine.annotations.layers import read_layers
from slidewise.engine.annotations.outlines import AnnotationFile, ellipse, rectangle

SHAPES = {"Rectangle": rectangle, "Ellipse": ellipse, "Ruler": None, "Pin": None}


def read_halo(path: Path, root: Element) -> AnnotationFile:
    """The class is the layer's name. Coordinates count from the corner of the scanned area."""
    return AnnotationFile.of(path, read_layers(root, "V", SHAPES, lambda layer, _: layer.get("Name")), "bounds")
