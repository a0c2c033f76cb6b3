"""Masks as people save them: 0/1, 0/255, instance labels, palettes, colours, transparency, and JPEG."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence
from scipy import ndimage

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.core.text import some
from slidewise.engine.slides.images import MAX_IMAGE_PX, open_picture
from slidewise.engine.tissue.masks import PICTURE_ERRORS

NOISE = 8  # grey levels that lossy compression adds to black
MIN_JPEG_PEAK = 48  # a JPEG mask whose brightest value is lower cannot be told from its noise


def read_mask(path: Path, size: tuple[int, int], foreground: Sequence[str] = ()) -> np.ndarray:
    """(H, W) integers: 0 for background, and a value for each label or colour.

    Args:
        path: The mask's file.
        size: The width and height of its image, which it must share.
        foreground: The values, or colours as `#rrggbb`, that are objects. By default all but 0 are.
    """
    try:
        with open_picture(path) as image:
            if image.size != size:
                raise ValueError(f"it has {image.width} x {image.height} px, and its image {size[0]} x {size[1]}")
            if image.width * image.height > MAX_IMAGE_PX:
                raise ValueError(f"it has {image.width:,} x {image.height:,} px, and the limit is {MAX_IMAGE_PX:,}")
            if sum(frame.size == size for frame in islice(ImageSequence.Iterator(image), 2)) > 1:  # not a pyramid
                raise ValueError("it holds several pictures")
            image.seek(0)
            return _labels(image, foreground)
    except PICTURE_ERRORS as error:
        raise SlidewiseError(f"The mask {path} cannot be used: {cause(error)}.") from error


def _labels(image: Image.Image, foreground: Sequence[str]) -> np.ndarray:
    colours = [int(text[1:], 16) for text in foreground if text.startswith("#")]
    numbers = [int(text) for text in foreground if not text.startswith("#")]
    if image.mode == "P" and not colours and (numbers or _first_entry_is_background(image)):
        values = np.asarray(image)
        blurred = False
    else:
        values, brightness = _values(image)
        blurred = image.format == "JPEG" or values.dtype.kind == "f" or _is_blurred(brightness)
        if blurred:
            values = _threshold(brightness, image.format == "JPEG")
        elif values.dtype == np.uint8:  # grey, so that a colour is its level
            colours = [colour & 255 for colour in colours if colour == (colour & 255) * 0x010101]
        elif image.mode not in ("I", "I;16", "I;16B", "F"):
            numbers = [number * 0x010101 for number in numbers]
    if foreground and blurred:
        if {*numbers, *colours} - {0, 255, 0xFFFFFF}:
            raise ValueError("its values are blurred, as by JPEG or resizing, so --foreground can only be 0 or 255")
        numbers = [min(value, 1) for value in numbers + colours]
        colours = []
    if foreground:
        return np.where(np.isin(values, numbers + colours), values.astype(np.int64) + 1, 0)
    if values.min() < 0 or (values.min() > 0 and values.min() != values.max()):
        packed = values.dtype == np.int32 and image.mode not in ("I", "F")
        found = [f"#{value:06x}" if packed else value for value in np.unique(values).tolist()]
        raise ValueError(
            f"its background is not zero or black. Its values are {some(found)}: say which are wanted with --foreground"
        )
    return values


def _first_entry_is_background(image: Image.Image) -> bool:
    """In a map of labels it is. A picture that was reduced to a palette has its black or clear entry anywhere."""
    indices = np.asarray(image)
    colours = np.asarray(image.convert("RGBA"))
    blank = ~colours[..., :3].any(2) | (colours[..., 3] == 0)
    return not blank.any() or bool((indices[blank] == 0).any())


def _values(image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
    """Each pixel's grey level, label or packed colour, and its brightness."""
    if len(image.getbands()) == 1 and image.mode != "P":
        values = np.asarray(image.convert("L") if image.mode == "1" else image)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise ValueError("some of its values are not numbers")
        whole = values.dtype.kind == "f" and not (values % 1).any()
        return values.astype(np.int32) if whole else values, values
    if any(";16" in str(tile.args) for tile in getattr(image, "tile", ())):
        raise ValueError("it has several channels of 16 bits; save one")
    pixels = np.asarray(image.convert("RGBA"))
    colour = pixels[..., :3]
    alpha = pixels[..., 3]
    if alpha.min() == 0 and alpha.max() > 0:  # painted on a clear layer
        if not colour[alpha > 0].any():
            return alpha, alpha
        colour = colour * (alpha > 0)[..., None]
    brightness = colour.max(2)
    if (brightness == colour.min(2)).all():
        return brightness, brightness
    return colour.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32), brightness


def _is_blurred(brightness: np.ndarray) -> bool:
    """Labels fill flat areas. The greys of a black and white mask that was resized or compressed do not."""
    if brightness.dtype != np.uint8 or brightness.max() < 255:
        return False
    inner = brightness[:-1, :-1]
    between = (inner > NOISE) & (inner < 255)
    flat = between & (inner == brightness[1:, :-1]) & (inner == brightness[:-1, 1:])
    return bool(3 * flat.sum() < between.sum()) and len(np.unique(inner[between])) > 1


def _threshold(brightness: np.ndarray, lossy: bool) -> np.ndarray:
    if lossy and 0 < brightness.max() < MIN_JPEG_PEAK:
        raise ValueError(f"JPEG does not keep values as small as its {brightness.max()}; save it as PNG, or as 0/255")
    return (brightness > max(brightness.max() / 2, 0.5)).astype(np.uint8)


def boxes_in(labels: np.ndarray) -> np.ndarray:
    """(N, 4) corners: a box for each connected piece of each value, so objects that touch stay apart."""
    values = np.union1d(labels, [0])
    boxes = []
    compact = np.searchsorted(values, labels)
    for value, (rows, columns) in enumerate(ndimage.find_objects(compact), start=1):
        for down, across in ndimage.find_objects(ndimage.label(compact[rows, columns] == value)[0]):
            left = columns.start
            top = rows.start
            boxes.append((left + across.start, top + down.start, left + across.stop, top + down.stop))
    return np.array(boxes, float).reshape(-1, 4)
