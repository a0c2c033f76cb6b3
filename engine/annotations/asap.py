"""ASAP's XML, in which the CAMELYON sets are annotated."""

from pathlib import Path
from xml.etree.ElementTree import Element

from slidewise.engine.annotations.classes import UNGROUPED
from slidewise.engine.annotations.outlines import NO_AREA, AnnotationFile, Outline, polygon, vertices_of

WITHOUT_AREA = ("Dot", "PointSet", "Measurement")
CAMELYON_TUMOUR = frozenset({"_0", "_1", "Tumor"})


def read_asap(path: Path, root: Element) -> AnnotationFile:
    """The class is the group. A spline is taken as the polygon through its control points."""
    annotations = list(root.iter("Annotation"))
    groups = [annotation.get("PartOfGroup") for annotation in annotations]
    # CAMELYON does not say what a region without a group is, so the tumour around one must not lend it its class.
    ungrouped = UNGROUPED if CAMELYON_TUMOUR.intersection(groups) else None
    drawn = []
    for annotation, group in zip(annotations, groups, strict=True):
        vertices = sorted(annotation.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", 0)))
        shape = NO_AREA if annotation.get("Type") in WITHOUT_AREA else polygon(vertices_of(vertices))
        drawn.append(Outline(ungrouped if group == "None" else group, shape))
    return AnnotationFile.of(path, drawn, "image")
