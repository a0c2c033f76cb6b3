"""Zeiss CZI. OpenSlide reads the kinds that it knows, and Zeiss's own pylibCZIrw the rest."""

import math
import re
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from openslide import OpenSlideError

from slidewise.engine.core.errors import SlideError, cause
from slidewise.engine.slides.base import (
    Level,
    Slide,
    StatedScale,
    check_chunk,
    check_size,
    needs_extra,
    not_brightfield,
    number,
    stated,
)
from slidewise.engine.slides.colours import Channel, check_channels_are_brightfield, check_not_fluorescence, rgb_order
from slidewise.engine.slides.planes import default_plane, plane_warnings
from slidewise.engine.slides.vendors import open_vendor

CHUNK_PX = 1024
CACHE_BYTES = 128 << 20  # of decoded camera fields, each of which lies under several chunks
WHITE_BACKGROUND = (1.0, 1.0, 1.0)

Rectangle = tuple[int, int, int, int]  # x, y, width and height


@dataclass(eq=False)
class CziLevel(Level):
    """Camera fields that overlap, which the library paints onto one canvas."""

    reader: Any
    corner: tuple[int, int]  # of level 0, in the file's own coordinates
    planes: list[dict[str, int]]  # the one of a colour camera, or the red, green and blue ones
    scanned: np.ndarray  # (rows, columns) bool

    def is_absent(self, index: int) -> bool:
        return not self.scanned.item(index)

    def decode(self, index: int) -> np.ndarray:
        factor = int(self.downsample[0])
        x, y = self.origin(index)
        area = (self.corner[0] + x * factor, self.corner[1] + y * factor, CHUNK_PX * factor, CHUNK_PX * factor)
        # The library rounds a size down, in float32.
        zoom = 1.0 if factor == 1 else 1.00001 / factor
        parts = [self.reader.read(area, plane, zoom=zoom, background_pixel=WHITE_BACKGROUND) for plane in self.planes]
        if len(parts) == 1:
            return np.ascontiguousarray(parts[0][..., ::-1])  # from BGR
        return np.concatenate(parts, axis=-1)


def open_czi(path: Path, resources: ExitStack) -> Slide:
    """Open a CZI file. All its scenes lie on one canvas, as they do on the glass."""
    with suppress(OpenSlideError):
        return open_vendor(path, resources)
    try:
        from pylibCZIrw import czi
    except ImportError as error:
        raise needs_extra("pylibCZIrw", "czi") from error
    cache = czi.CacheOptions(max_memory_usage=CACHE_BYTES)
    options = czi.ReaderOptions(enable_mask_awareness=True)
    try:
        reader = resources.enter_context(czi.open_czi(str(path), cache_options=cache, reader_options=options))
    except RuntimeError as error:
        raise SlideError(f"it is a truncated or damaged CZI file: {cause(error)}") from error

    metadata = ElementTree.fromstring(reader.raw_metadata)
    channels = czi_channels(metadata)
    check_not_fluorescence(channels)
    check_one_image(reader)
    depths = reader.total_bounding_box["Z"][1]
    plane = {"Z": default_plane(depths)}
    kinds = list(reader.pixel_types.values())
    if kinds == ["Bgr24"]:
        levels = czi_levels(reader, [plane])
    elif kinds == ["Gray8"] * 3:
        levels = czi_levels(reader, [plane | {"C": channel} for channel in rgb_order(channels)])
        check_channels_are_brightfield(channels, levels[0])
    else:
        raise not_brightfield(f"it has {len(kinds)} channel(s) of type {', '.join(sorted(set(kinds)))}")
    return Slide(path, "zeiss", levels, czi_scale(metadata), doubts=plane_warnings(depths, plane["Z"]))


def check_one_image(reader: Any) -> None:
    """Refuse a file of which one image would hide others."""
    for axis, (start, stop) in reader.total_bounding_box.items():
        if axis not in "XYZC" and stop - start > 1:
            raise SlideError(f"it holds {stop - start} images along its {axis} axis; save each as a file of its own")
    corners = [(scene.x, scene.y) for scene in reader.scenes_bounding_rectangle_no_pyramid.values()]
    if len(set(corners)) < len(corners):
        raise SlideError(f"it holds {len(corners)} scenes that lie on one another; save each as a file of its own")


def czi_levels(reader: Any, planes: list[dict[str, int]]) -> list[Level]:
    """Level 0, and a level for each layer of the file's pyramid."""
    fields: list[Rectangle] = []
    factors: Counter[int] = Counter()

    def note_block(_: int, block: Any) -> bool:
        area = block.logicalRect
        check_chunk(block.physicalSize.w, block.physicalSize.h)
        if area.w == block.physicalSize.w:
            fields.append((area.x, area.y, area.w, area.h))
        factors[max(1, round(area.w / block.physicalSize.w))] += 1
        return True

    reader.enumerate_subblocks(note_block)
    left, top, width, height = reader.total_bounding_rectangle_no_pyramid
    check_size(width, height)
    levels: list[Level] = []
    for factor in layer_factors(factors):
        side = CHUNK_PX * factor
        size = (math.ceil(width / factor), math.ceil(height / factor))
        scanned = np.zeros((math.ceil(height / side), math.ceil(width / side)), bool)
        for x, y, across, down in fields:
            rows = slice((y - top) // side, math.ceil((y - top + down) / side))
            columns = slice((x - left) // side, math.ceil((x - left + across) / side))
            scanned[rows, columns] = True
        geometry = (*size, CHUNK_PX, CHUNK_PX, (float(factor), float(factor)))
        # A layer's fields lie between its pixels, and the library moves them to the nearest.
        levels.append(CziLevel(*geometry, reader, (left, top), planes, scanned, interpolated=factor > 1))
    return levels


def layer_factors(factors: Counter[int]) -> list[int]:
    """1 and the powers of the pyramid's step. Small blocks at the edges have other factors, through rounding."""
    step = min((factor for factor in factors if factor > 1), default=2)
    return [1, *(step**power for power in range(1, 13) if step**power in factors)]


def czi_channels(metadata: Element) -> list[Channel]:
    """What the file says of each of its channels."""
    found = []
    for channel in metadata.iterfind("Metadata/Information/Image/Dimensions/Channels/Channel"):
        method = " ".join(channel.findtext(name, "") for name in ("ContrastMethod", "IlluminationType"))
        argb = re.fullmatch(r"#[0-9A-Fa-f]{2}([0-9A-Fa-f]{6})", channel.findtext("Color", ""))
        colour = int(argb[1], 16) if argb else None
        found.append(Channel(channel.get("Name", ""), colour, method, channel.findtext("Fluor", "")))
    return found


def czi_scale(metadata: Element) -> StatedScale:
    """The file's Scaling, which is always in metres."""
    x, y = (metadata.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value") for axis in "XY")
    if x is None:
        return StatedScale(None, "no Scaling")
    return stated(round(number(x) * 1e6, 12), round(number(y) * 1e6, 12), f"Scaling = {x} x {y} m")
