"""The one palette of classes, for the viewer, the overlays, GeoJSON and the figures."""

from colorsys import hsv_to_rgb

import numpy as np

# These were searched for the greatest distance from each other (in Oklab) after being laid over dark H&E, eosin and
# glass. None is grey. The first six have a hue each, and also stay apart for readers with red-green colour blindness.
COLOURS = (
    "#0044ff", "#ee7711", "#00aa77", "#990022", "#dddd00", "#33ffff", "#ee00ff", "#005500", "#ff0044", "#33ff00",
    "#115588", "#99bbff", "#777700", "#8855ff", "#ffbb99", "#00bb00", "#0099ff", "#5500bb", "#ff88ff", "#aa1199",
)  # fmt: skip
GOLDEN_TURN = 0.618034  # this step around the hue circle gives neighbours distant hues


def class_colours(count: int) -> np.ndarray:
    """(count, 3) uint8: red, green and blue for each of `count` classes. A colour does not depend on `count`."""
    colours = [list(bytes.fromhex(colour[1:])) for colour in COLOURS[:count]]
    for number in range(len(COLOURS), count):
        brightness = (255, 200, 145)[number % 3]
        colours.append([round(channel) for channel in hsv_to_rgb(number * GOLDEN_TURN % 1, 0.8, brightness)])
    return np.array(colours, np.uint8).reshape(count, 3)


def palette(count: int) -> np.ndarray:
    """(count, 4): the colours of `count` classes as matplotlib takes them, which is RGBA from 0 to 1."""
    return np.column_stack([class_colours(count) / 255, np.ones(count)])
