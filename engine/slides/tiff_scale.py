"""The scale that a TIFF states: in OME-XML, in Aperio's description, or in its resolution tags."""

import math
import re

from tifffile import TiffPage

from slidewise.engine.slides.base import StatedScale, number, stated
from slidewise.engine.slides.ome import images_by_page, ome_scale

MICRONS_PER_TIFF_UNIT = {2: 25_400, 3: 10_000, 4: 1_000, 5: 1}


def base_scale(page: TiffPage) -> StatedScale:
    """The format's own statement comes before the resolution tags, which converters fill with anything."""
    image = images_by_page(page.parent).get(page.index) if page.parent.is_ome else None
    return (aperio_scale(page) if image is None else ome_scale(image)) or tag_scale(page)


def aperio_scale(page: TiffPage) -> StatedScale | None:
    """The `MPP` in the page's description, if it has one."""
    found = re.search(r"\|\s*(MPP\s*=\s*([^|;\s]*))", page.description)
    return stated(number(found[2]), number(found[2]), found[1]) if found else None


def tag_scale(page: TiffPage) -> StatedScale:
    """What the resolution tags would mean."""
    if "XResolution" not in page.tags:
        return StatedScale(None, "no resolution tag")
    x, y = page.get_resolution()
    unit = getattr(page.resolutionunit, "name", str(page.resolutionunit)).lower()
    microns = MICRONS_PER_TIFF_UNIT.get(page.resolutionunit, math.nan)
    if unit == "none" and (page.parent.imagej_metadata or {}).get("unit") in ("um", "micron", "\\u00B5m"):
        unit = "micron"
        microns = 1
    return stated(microns / (x or math.nan), microns / (y or math.nan), f"XResolution = {x:g}, ResolutionUnit = {unit}")
