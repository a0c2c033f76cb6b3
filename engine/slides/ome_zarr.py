"""OME-Zarr folders, in Zarr's versions 2 and 3, alone or as bioformats2raw lays them out."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from slidewise.engine.core.errors import BrokenChunkError, SlideError
from slidewise.engine.core.progress import Notice
from slidewise.engine.slides import ome
from slidewise.engine.slides.base import (
    WHITE,
    XY,
    Level,
    Slide,
    StatedScale,
    check_chunk,
    check_size,
    have_same_shape,
    needs_extra,
    not_brightfield,
    stated,
    unreadable,
)
from slidewise.engine.slides.colours import Channel, check_channels_are_brightfield, rgb_order
from slidewise.engine.slides.planes import default_plane, plane_warnings
from slidewise.engine.slides.tiff import MAX_ASSOCIATED_PX

MICRONS_PER_UNIT = {"angstrom": 1e-4, "nanometer": 1e-3, "micrometer": 1, "millimeter": 1e3, "centimeter": 1e4}
MICRONS_PER_UNIT |= {"meter": 1e6, "micron": 1, **ome.MICRONS_PER_UNIT}
OLDEST_AXES = "tczyx"  # before version 0.3, every image had these
BLURRED_PX = 2  # how far shrinking a level carries a chunk's neighbours into its area, in the coarser level's pixels
VISIBLE_DIFFERENCE = 20  # in grey levels
MIN_LOST_SHARE = 0.01


@dataclass(eq=False)
class ZarrLevel(Level):
    """One array of the pyramid, at one focal plane.

    Zarr needs no file for a chunk that holds only the fill value, so a file that was lost looks like an area that was
    not scanned. Only the other levels can tell them apart.
    """

    array: Any
    axes: str  # a letter of `tczyx` for each dimension
    plane: int
    order: list[int]  # the red, green and blue channels
    other_levels: list["ZarrLevel"] = field(default_factory=list, repr=False)  # the coarser ones, then the finer

    @property
    def fill(self) -> int:
        return int(self.array.fill_value or 0)

    def decode(self, index: int) -> np.ndarray:
        pixels = self._stored(index)
        missing = self._missing_channels(index)
        if missing.any() and any(self._lacks(part, missing) for part in self._in_other_levels(index)):
            raise BrokenChunkError("a chunk's file is missing, though another level shows that it was not empty")
        if (pixels == self.fill).all():
            return np.full_like(pixels, WHITE)
        return pixels

    def _stored(self, index: int) -> np.ndarray:
        """(h, w, 3) uint8, with the fill value where there is no file."""
        x, y = self.origin(index)
        selection = {"t": 0, "z": self.plane, "c": slice(0, 3)}
        selection |= {"y": slice(y, y + self.chunk_height), "x": slice(x, x + self.chunk_width)}
        try:
            block = self.array[tuple(selection[axis] for axis in self.axes)]
        except OSError as error:
            if error.errno is None:  # how gzip reports damage
                raise
            raise unreadable(error) from error  # a fault of the disk fails the slide, not a tile
        kept = [axis for axis in self.axes if axis in "cyx"]
        return block.transpose([kept.index(axis) for axis in "yxc"]).take(self.order, axis=2)

    def _missing_channels(self, index: int) -> np.ndarray:
        """(3,) bool: whether the file that would hold the chunk's red, green or blue is not there."""
        x, y = self.origin(index)
        file_shape = self.array.shards or self.array.chunks
        folder = self.array.store.root / self.array.path
        missing = []
        for channel in self.order:
            position = {"t": 0, "z": self.plane, "c": channel, "y": y, "x": x}
            key = tuple(position[axis] // size for axis, size in zip(self.axes, file_shape, strict=True))
            missing.append(not os.access(folder / self.array.metadata.encode_chunk_key(key), os.F_OK))
        return np.array(missing)

    def _in_other_levels(self, index: int) -> Iterator[np.ndarray]:
        """(h, w, 3) uint8: what each readable chunk of the other levels holds of this chunk's area."""
        x, y = self.origin(index)
        corners = np.array([(x, y), (min(x + self.chunk_width, self.width), min(y + self.chunk_height, self.height))])
        for other in self.other_levels:
            zoom = np.divide(self.downsample, other.downsample)
            margin = BLURRED_PX * np.maximum(zoom, 1)
            left, top = np.ceil(corners[0] * zoom + margin).astype(int).tolist()
            right, bottom = np.floor(corners[1] * zoom - margin).astype(int).tolist()
            for number in other.chunks_in(left, top, right - left, bottom - top):
                if other._missing_channels(number).all():
                    continue
                try:
                    pixels = other._stored(number)
                except SlideError:
                    raise
                except Exception:  # codecs raise anything at all on damaged data, which then shows nothing
                    continue
                own_x, own_y = other.origin(number)
                yield pixels[max(top - own_y, 0) : bottom - own_y, max(left - own_x, 0) : right - own_x]

    def _lacks(self, elsewhere: np.ndarray, missing: np.ndarray) -> bool:
        """Whether another level's pixels show something that the fill value in the `missing` channels would hide."""
        is_lost = (np.abs(elsewhere[..., missing].astype(np.int16) - self.fill) > VISIBLE_DIFFERENCE).any(2)
        if missing.all():  # a writer may leave out glass, which has no colour
            is_lost &= np.ptp(elsewhere, axis=2) > VISIBLE_DIFFERENCE
        return bool(is_lost.mean() > MIN_LOST_SHARE)


@dataclass(frozen=True)
class ZarrImage:
    """One group with a pyramid."""

    group: Any
    attributes: dict[str, Any]
    ome_image: Element | None = None  # where bioformats2raw kept the source's OME-XML

    @property
    def multiscale(self) -> dict[str, Any]:
        return self.attributes["multiscales"][0]

    @property
    def axes(self) -> list[dict[str, str]]:
        axes = self.multiscale.get("axes", OLDEST_AXES)
        return [axis if isinstance(axis, dict) else {"name": axis} for axis in axes]

    @property
    def letters(self) -> str:
        """A letter of `tczyx` for each dimension."""
        by_type = {"channel": "c", "time": "t"}
        letters = [by_type.get(axis.get("type", ""), axis["name"].lower()) for axis in self.axes]
        if not {"x", "y"} <= set(letters) <= set(OLDEST_AXES) or len(set(letters)) < len(letters):
            raise SlideError(f"its axes ({', '.join(letters)}) are not supported: they must be among t, c, z, y and x")
        return "".join(letters)

    def array(self, level: int) -> Any:
        array = self.group[self.multiscale["datasets"][level]["path"]]
        codecs = {key: value for key, value in array.metadata.to_dict().items() if key != "attributes"}
        if "pickle" in str(codecs).lower():  # Zarr refuses most such arrays by itself
            raise SlideError("its chunks are pickled, and reading them could run any code")
        return array

    def sizes(self, level: int = 0) -> dict[str, int]:
        """The length of each axis, 1 for those that it lacks."""
        return dict.fromkeys(OLDEST_AXES, 1) | dict(zip(self.letters, self.array(level).shape, strict=True))

    def spacing(self, level: int) -> XY | None:
        """The size of a pixel across and down, in the axes' units."""
        steps = list(self.multiscale["datasets"][level].get("coordinateTransformations", []))
        steps += self.multiscale.get("coordinateTransformations", [])
        scales = [step["scale"] for step in steps if "scale" in step]
        if not scales:
            return None
        x, y = (math.prod(scale[self.letters.index(axis)] for scale in scales) for axis in "xy")
        return x, y

    @property
    def scale(self) -> StatedScale:
        spacing = self.spacing(0)
        units = [self.axes[self.letters.index(axis)].get("unit") for axis in "xy"]
        if spacing is None or not all(units):  # writers put a scale of 1 where they know none
            from_xml = None if self.ome_image is None else ome.ome_scale(self.ome_image)
            return from_xml or StatedScale(None, "its axes have no unit")
        x, y = (size * MICRONS_PER_UNIT.get(str(unit), math.nan) for size, unit in zip(spacing, units, strict=True))
        return stated(x, y, f"scale = {spacing[0]:g} {units[0]} x {spacing[1]:g} {units[1]}")

    @property
    def channels(self) -> list[Channel]:
        if self.ome_image is not None:
            return ome.channels(self.ome_image)
        found = []
        for channel in self.attributes.get("omero", {}).get("channels", []):
            rgb = re.fullmatch(r"#?([0-9A-Fa-f]{6})", str(channel.get("color")))
            found.append(Channel(str(channel.get("label", "")), int(rgb[1], 16) if rgb else None))
        return found

    @property
    def plane(self) -> int:
        """The focal plane that the image names as its default, or else the middle one."""
        planes = self.sizes()["z"]
        named = self.attributes.get("omero", {}).get("rdefs", {}).get("defaultZ")
        return int(named) if named in range(planes) else default_plane(planes)


def open_zarr(folder: Path, resources: ExitStack) -> Slide:
    """Open an OME-Zarr folder. It holds no file open."""
    try:
        import zarr
    except ImportError as error:
        raise needs_extra("zarr", "zarr") from error
    store = zarr.storage.LocalStore(folder, read_only=True)  # so that no name is ever taken for a URL
    resources.callback(store.close)
    try:
        root = zarr.open_group(store, mode="r", use_consolidated=False)
    except (FileNotFoundError, zarr.errors.ContainsArrayError) as error:
        raise SlideError("it is not OME-Zarr: the folder holds no Zarr group") from error
    try:
        return zarr_slide(folder, specimen_images(root, folder))
    except KeyError as error:
        raise SlideError(f"it is incomplete or damaged OME-Zarr: {error} is missing") from error


def zarr_slide(folder: Path, images: list[ZarrImage]) -> Slide:
    """The largest of the images, unless another is too large to be a label."""
    image, *others = sorted(images, key=lambda image: image.sizes()["x"] * image.sizes()["y"], reverse=True)
    sizes = image.sizes()
    scenes = [other for other in others if is_scene(other.sizes(), sizes)]
    if scenes or sizes["t"] > 1:
        raise SlideError(f"it holds {len(scenes) + sizes['t']} scenes or time points; save each as a slide of its own")
    kind = image.array(0).dtype
    if sizes["c"] != 3 or kind != np.uint8:
        raise not_brightfield(f"it has {sizes['c']} channel(s) of type {kind}")

    levels = zarr_levels(image)
    check_channels_are_brightfield(image.channels, levels[0])
    doubts = plane_warnings(sizes["z"], image.plane)
    if others:
        doubts.append(Notice("unused-images", f"{len(others)} smaller image(s) in the folder not used"))
    return Slide(folder, "ome-zarr", levels, image.scale, doubts=doubts)


def is_scene(sizes: dict[str, int], largest: dict[str, int]) -> bool:
    """Whether an image of these `sizes` is too large to be a label or macro image beside the `largest` one."""
    return sizes == largest or max(sizes["x"], sizes["y"]) > MAX_ASSOCIATED_PX


def ome_attributes(group: Any) -> dict[str, Any]:
    """Version 0.5 moved them under one key."""
    attributes = dict(group.attrs)
    return attributes.get("ome", attributes)


def specimen_images(root: Any, folder: Path) -> list[ZarrImage]:
    """The root's own image, or its numbered ones that are no label or macro image."""
    attributes = ome_attributes(root)
    if "multiscales" in attributes:
        return [ZarrImage(root, attributes)]
    if "plate" in attributes or "bioformats2raw.layout" not in attributes:
        raise SlideError("it is Zarr, but not the OME-Zarr of one slide: it has no `multiscales`")
    xml = folder / "OME" / "METADATA.ome.xml"
    described = dict(enumerate(ElementTree.parse(xml).findall("{*}Image"))) if xml.is_file() else {}
    images = []
    for name in sorted(path.name for path in folder.iterdir() if path.name.isdecimal()):
        group = root[name]
        image = ZarrImage(group, ome_attributes(group), described.get(int(name)))
        title = image.multiscale.get("name") if image.ome_image is None else image.ome_image.get("Name")
        if not ome.ASSOCIATED_NAME.search(title or ""):
            images.append(image)
    if not images:
        raise SlideError("it holds only a label or macro image")
    return images


def zarr_levels(image: ZarrImage) -> list[Level]:
    """Level 0, and each smaller array that has its proportions, channels and focal planes."""
    full = image.sizes()
    full_size = (full["x"], full["y"])
    levels: list[ZarrLevel] = []
    for number in range(len(image.multiscale["datasets"])):
        array = image.array(number)
        sizes = image.sizes(number)
        size = (sizes["x"], sizes["y"])
        check_size(*size)
        is_alike = have_same_shape(size, full_size) and all(sizes[axis] == full[axis] for axis in "tcz")
        if levels and not (is_alike and size[0] < levels[-1].width):
            continue
        chunk = dict(zip(image.letters, array.chunks, strict=True))
        check_chunk(chunk["x"], chunk["y"] * chunk.get("z", 1) * chunk.get("t", 1))
        geometry = (*size, chunk["x"], chunk["y"], (full["x"] / size[0], full["y"] / size[1]))
        levels.append(ZarrLevel(*geometry, array, image.letters, image.plane, rgb_order(image.channels)))
    for number, level in enumerate(levels):
        level.other_levels = levels[number + 1 :] + levels[:number][::-1]
    return list(levels)
