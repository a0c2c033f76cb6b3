"""The key below an overlay: a swatch and a name for every colour."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache

from matplotlib.font_manager import findfont, findSystemFonts
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from slidewise.probes.report.names import distinct_lines

Colour = tuple[int, int, int]
Entry = tuple[str, Colour]

MIN_TEXT_PX = 13
TEXTS_ACROSS = 70  # the text grows with the picture, which is seldom seen at its full size
LINE_SPACING = 1.6


def draw_key(colours: Mapping[str, Colour], width: int) -> Image.Image:
    """The key, in as many columns as fit into `width` pixels. It is wider only if one name needs that."""
    return _drawn_key(tuple(colours.items()), width)


@lru_cache(maxsize=16)  # the slides of one run share their classes
def _drawn_key(entries: tuple[Entry, ...], width: int) -> Image.Image:
    text_px = max(MIN_TEXT_PX, width // TEXTS_ACROSS)
    line_px = round(text_px * LINE_SPACING)
    margin = text_px // 2
    labels = readable_labels([name for name, _ in entries])
    fonts = [ImageFont.truetype(font_for(label) or default_font(), text_px) for label in labels]
    longest = max(font.getlength(label) for font, label in zip(fonts, labels, strict=True))
    column_px = math.ceil(longest) + line_px + 2 * margin
    rows = math.ceil(len(entries) / max(1, width // column_px))

    key = Image.new("RGB", (max(width, column_px), rows * line_px + 2 * margin), "white")
    pen = ImageDraw.Draw(key)
    for position, (_, colour) in enumerate(entries):
        column, row = divmod(position, rows)
        left = margin + column * column_px
        middle = margin + (row + 0.5) * line_px
        pen.rectangle((left, middle - 0.6 * text_px, left + 1.2 * text_px, middle + 0.6 * text_px), colour)
        pen.text((left + line_px, middle), labels[position], "black", fonts[position], anchor="lm")
    return key


def readable_labels(names: list[str]) -> list[str]:
    """One line for each name. A name that no installed font can write gives way to its number, not to empty boxes."""
    labels = distinct_lines(names)
    return [
        label if font_for(label) else f"class {number} (no font for its name)" for number, label in enumerate(labels, 1)
    ]


@lru_cache(maxsize=1024)
def font_for(text: str) -> str | None:
    """The file of a font that has every character of `text`: matplotlib's own, or else one of the system's."""
    if _covers(default_font(), text):
        return default_font()
    return next((path for path in _system_fonts() if _covers(path, text)), None)


def default_font() -> str:
    """The file of the font that comes with matplotlib."""
    return str(findfont("DejaVu Sans"))


@cache
def _system_fonts() -> list[str]:
    return sorted(findSystemFonts())


def _covers(path: str, text: str) -> bool:
    with suppress(OSError, RuntimeError):  # a font that FreeType cannot use
        font = FT2Font(path)
        return font.scalable and all(font.get_char_index(ord(character)) for character in text)
    return False
