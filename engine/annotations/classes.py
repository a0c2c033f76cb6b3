"""The class names that mean something other than a class, and the holes that they cut."""

from shapely import Geometry

from slidewise.engine.annotations.outlines import Outline, cut_holes

FRAME = "Region*"  # QuPath's class for the area that was worked on
UNGROUPED = "None*"  # a region of CAMELYON that is in no group
EXCLUSIONS = ("exclusion", "_2")  # CAMELYON's names for tissue inside a tumour's outline that is not tumour


def is_exclusion(name: str | None) -> bool:
    """Whether a region of this class is only a hole in the regions around it."""
    return name is not None and name.casefold() in EXCLUSIONS


def is_ignored(name: str | None) -> bool:
    """Whether a region of this class must not be used at all. QuPath marks such classes with a star: `Ignore*`."""
    return name is not None and name.endswith("*") and name != FRAME


def without_holes(outlines: list[Outline]) -> list[Outline]:
    """The regions, less the exclusions and the ignored regions."""
    regions = []
    holes: list[Geometry] = []
    for outline in outlines:
        if is_exclusion(outline.name) or is_ignored(outline.name):
            holes.append(outline.shape)
        else:
            regions.append(outline)
    return [outline for outline in cut_holes(regions, holes) if not outline.shape.is_empty]
