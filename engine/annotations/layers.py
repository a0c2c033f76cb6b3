"""The layers of regions that the XML of Aperio and of HALO both consist of."""

from collections.abc import Callable, Mapping
from xml.etree.ElementTree import Element

import numpy as np
from shapely import Geometry

from slidewise.engine.annotations.outlines import NO_AREA, Outline, cut_holes, polygon, vertices_of


def read_layers(
    root: Element,
    vertex_tag: str,
    shapes: Mapping[str, Callable[[np.ndarray], Geometry] | None],
    class_of: Callable[[Element, Element], str | None],
) -> list[Outline]:
    """The regions of all layers. A negative region is a hole in its own layer.

    Args:
        root: The file's top element.
        vertex_tag: The name of the elements that hold the points.
        shapes: For each type of region that is no polygon, what makes its shape from its points. None has no area.
        class_of: Gives the class of a region, from its layer and the region itself.
    """
    drawn = []
    for layer in root.iter("Annotation"):
        outlines = []
        holes = []
        for region in layer.iter("Region"):
            make = shapes.get(region.get("Type", ""), polygon)
            shape = make(vertices_of(region.iter(vertex_tag))) if make else NO_AREA
            if region.get("NegativeROA") == "1":
                holes.append(shape)
            else:
                outlines.append(Outline(class_of(layer, region), shape))
        drawn += cut_holes(outlines, holes)
    return drawn
