"""The XML of Aperio ImageScope."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from slidewise.engine.annotations.layers import read_layers
from slidewise.engine.annotations.outlines import AnnotationFile, ellipse, rectangle

SHAPES = {"1": rectangle, "2": ellipse, "3": None, "4": None}  # 3 is an arrow, and 4 a ruler
UNNAMED_LAYER = re.compile(r"(Layer ?\d+)?")


def read_aperio(path: Path, root: Element) -> AnnotationFile:
    """The class is the layer's name or, in an unnamed layer, the region's text or else the layer's description."""
    return AnnotationFile.of(path, read_layers(root, "Vertex", SHAPES, _class_name), "image")


def _class_name(layer: Element, region: Element) -> str:
    title = layer.get("Name", "").strip()
    if not UNNAMED_LAYER.fullmatch(title):
        return title
    descriptions = [attribute.get("Value") for attribute in layer.findall("Attributes/Attribute")]
    return next(filter(None, [region.get("Text"), *descriptions, title]), f"Layer {layer.get('Id', '')}")
