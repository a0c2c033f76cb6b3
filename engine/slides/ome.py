"""What OME-XML says of a page: whether it is a label, how it was lit, and its scale."""

import math
import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tifffile import TiffFile

from slidewise.engine.slides.base import StatedScale, number, stated

MICRONS_PER_UNIT = {"µm": 1, "μm": 1, "um": 1, "pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}
ASSOCIATED_NAME = re.compile(r"(^|[\[ ])(label|macro|overview|thumbnail)( mask)?([ _]?image)?\]?$", re.I)


def images_by_page(file: TiffFile) -> dict[int, Element]:
    """Each Image element, under the number of its first page."""
    root = ElementTree.fromstring(file.pages.first.description)
    images = root.findall("{*}Image")
    # A set of files shares one description, which names each image's file.
    own = [image for image in images if image.findtext("{*}Pixels/{*}TiffData/{*}UUID") in (None, root.get("UUID"))]
    return {first_page(image): image for image in reversed(own or images)}


def first_page(image: Element) -> int:
    data = image.find("{*}Pixels/{*}TiffData")
    return 0 if data is None else int(data.get("IFD", 0))


def is_associated(image: Element) -> bool:
    return ASSOCIATED_NAME.search(image.get("Name", "")) is not None


def is_fluorescence(image: Element) -> bool:
    """Zeiss's brightfield channels name a fluor too, and call it `TL Brightfield`."""
    return any(
        re.search("fluorescence", f"{channel.get('ContrastMethod')} {channel.get('IlluminationType')}", re.I)
        or channel.get("Fluor")
        for channel in image.iterfind("{*}Pixels/{*}Channel")
        if not re.search("bright|transmitted", " ".join(channel.attrib.values()), re.I)
    )


def ome_scale(image: Element) -> StatedScale | None:
    pixels = image.find("{*}Pixels")
    if pixels is None or "PhysicalSizeX" not in pixels.attrib:
        return None
    sizes = [(pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "µm")) for axis in "XY"]
    x, y = (number(size) * MICRONS_PER_UNIT.get(unit, math.nan) for size, unit in sizes)
    return stated(x, y, "PhysicalSize = " + " x ".join(f"{size} {unit}" for size, unit in sizes))
