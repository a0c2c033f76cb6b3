"""The scale that a TIFF states: in OME-XML, in Aperio's description, or in its resolution tags."""

import math
import re
from xml.etree import ElementTree

from tifffile import TiffPage

from slidewise.engine.slides.base import StatedScale, number, stated

MICRONS_PER_TIFF_UNIT = {2: 25_400, 3: 10_000, 4: 1_000, 5: 1}
MICRONS_PER_OME_UNIT = {"µm": 1, "μm": 1, "um": 1, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}


def base_scale(page: TiffPage) -> StatedScale:
    """The format's own statement comes before the resolution tags, which converters fill with anything."""
    return (ome_scale(page) if page.parent.is_ome else aperio_scale(page)) or tag_scale(page)


def aperio_scale(page: TiffPage) -> StatedScale | None:
    found = re.search(r"\|\s*(MPP\s*=\s*([^|;\s]*))", page.description)
    return stated(number(found[2]), number(found[2]), found[1]) if found else None


def ome_scale(page: TiffPage) -> StatedScale | None:
    for pixels in ElementTree.fromstring(page.parent.pages.first.description).iterfind(".//{*}Pixels"):
        if pixels.get("SizeX") == str(page.imagewidth) and "PhysicalSizeX" in pixels.attrib:
            sizes = [(pixels.get(f"PhysicalSize{a}"), pixels.get(f"PhysicalSize{a}Unit", "µm")) for a in "XY"]
            x, y = (number(size) * MICRONS_PER_OME_UNIT.get(unit, math.nan) for size, unit in sizes)
            return stated(x, y, "PhysicalSize = " + " x ".join(f"{size} {unit}" for size, unit in sizes))
    return None


def tag_scale(page: TiffPage) -> StatedScale:
    if "XResolution" not in page.tags:
        return StatedScale(None, "no resolution tag")
    x, y = page.get_resolution()
    unit = getattr(page.resolutionunit, "name", str(page.resolutionunit)).lower()
    microns = MICRONS_PER_TIFF_UNIT.get(page.resolutionunit, math.nan)
    if unit == "none" and (page.parent.imagej_metadata or {}).get("unit") in ("um", "micron", "\\u00B5m"):
        unit, microns = "micron", 1
    return stated(microns / (x or math.nan), microns / (y or math.nan), f"XResolution = {x:g}, ResolutionUnit = {unit}")
