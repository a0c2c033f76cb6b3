"""What OME-XML says of a page: whether it is a label, how it was lit, and its scale."""

import math
import re
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tifffile import TiffFile

from slidewise.engine.slides.base import StatedScale, number, stated
from slidewise.engine.slides.colours import Channel
from slidewise.engine.slides.tiff_directories import MAX_PAGES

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
    """The number of the image's first page."""
    data = image.find("{*}Pixels/{*}TiffData")
    return 0 if data is None else int(data.get("IFD", 0))


def pages(image: Element) -> set[int]:
    """The numbers of the image's pages."""
    numbers = {first_page(image)}
    for data in image.iterfind("{*}Pixels/{*}TiffData"):
        first = int(data.get("IFD", 0))
        numbers.update(range(first, first + min(int(data.get("PlaneCount", 1)), MAX_PAGES)))
    return numbers


def is_associated(image: Element) -> bool:
    """Whether the image is named as a label, macro image, overview or thumbnail."""
    return ASSOCIATED_NAME.search(image.get("Name", "")) is not None


def channels(image: Element) -> list[Channel]:
    """What the image says of each of its channels."""
    found = []
    for channel in image.iterfind("{*}Pixels/{*}Channel"):
        method = " ".join(channel.get(name, "") for name in ("ContrastMethod", "IlluminationType", "AcquisitionMode"))
        rgba = int(channel.get("Color", 0))  # a signed 32-bit number
        found.append(Channel(channel.get("Name", ""), rgba >> 8 & 0xFFFFFF, method, channel.get("Fluor", "")))
    return found


def ome_scale(image: Element) -> StatedScale | None:
    """The image's PhysicalSize, if it has one."""
    pixels = image.find("{*}Pixels")
    if pixels is None or "PhysicalSizeX" not in pixels.attrib:
        return None
    sizes = [(pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "µm")) for axis in "XY"]
    x, y = (number(size) * MICRONS_PER_UNIT.get(unit, math.nan) for size, unit in sizes)
    return stated(x, y, "PhysicalSize = " + " x ".join(f"{size} {unit}" for size, unit in sizes))
