"""Tell YCbCr from RGB, and brightfield from fluorescence, where a file's tags are silent or contradict each other."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from slidewise.engine.core.errors import BrokenChunkError
from slidewise.engine.slides.base import Level, not_brightfield, unreadable

SAMPLE_SIDE = 64  # a chunk is judged by about this many pixels across and down
PADDING = 8  # a pixel with no channel above this is taken for padding
GAMUT_MARGIN = 20  # what lossy compression may add to a colour
MAX_IMPOSSIBLE_SHARE = 0.1
MAX_CHROMA_SLOPE = 0.4
MAX_LEVEL_DIFFERENCE = 6  # in grey levels, between the mean colours of two levels

LIGHT = 160  # glass has all its channels above this
DARK = 60  # and the background of fluorescence has all below this
MIN_LIGHT_SHARE = 0.01
SAMPLED_CHUNKS = 16
MAX_SAMPLED_PX = 100_000_000

COLOUR_NAMES = {"r": "red", "g": "green", "b": "blue"}
PRIMARIES = {0xFF0000: "red", 0x00FF00: "green", 0x0000FF: "blue"}
FLUOROPHORE = re.compile(
    r"dapi|hoechst|fitc|tritc|alexa|opal|texas|[gry]fp|cherry|(?<![a-z])(cy ?\d|af ?\d{3})", re.IGNORECASE
)


@dataclass(frozen=True)
class Channel:
    """What a file says about one of its channels."""

    name: str = ""
    colour: int | None = None  # 0xRRGGBB, in which a viewer shows it
    method: str = ""  # how it was lit and imaged, in the file's own words
    fluorophore: str = ""

    @property
    def is_transmitted(self) -> bool:
        """Zeiss's brightfield channels name a fluorophore too, and call it `TL Brightfield`."""
        return bool(re.search("bright|transmitted", f"{self.name} {self.method} {self.fluorophore}", re.IGNORECASE))

    @property
    def is_fluorescence(self) -> bool:
        return not self.is_transmitted and bool(self.fluorophore or "fluorescence" in self.method.lower())

    @property
    def primary(self) -> str | None:
        """`red`, `green` or `blue`, if its name or else its display colour is one of them."""
        name = self.name.strip().lower()
        if name in COLOUR_NAMES.values():
            return name
        return COLOUR_NAMES.get(name) or PRIMARIES.get(self.colour or 0)


def rgb_order(channels: Sequence[Channel]) -> list[int]:
    """Which of three channels are red, green and blue. Unless all three say, they are taken in that order."""
    primaries = [channel.primary for channel in channels]
    if len(primaries) == 3 and set(primaries) == set(COLOUR_NAMES.values()):
        return [primaries.index(name) for name in COLOUR_NAMES.values()]
    return [0, 1, 2]


def check_not_fluorescence(channels: Sequence[Channel]) -> None:
    """Refuse an image whose metadata says fluorescence."""
    if any(channel.is_fluorescence for channel in channels):
        raise not_brightfield("its metadata says fluorescence")


def check_channels_are_brightfield(channels: Sequence[Channel], level: Level) -> None:
    """Refuse three separate channels unless their metadata or their pixels show brightfield.

    Names such as `Red` prove nothing, since fluorescence channels have them too.
    """
    check_not_fluorescence(channels)
    if channels and all(channel.is_transmitted for channel in channels):
        return
    for channel in channels:
        if FLUOROPHORE.search(channel.name):
            raise not_brightfield(f"its channel {channel.name!r} is named after a fluorescent dye")
    damage: list[BrokenChunkError] = []
    pixels = sample_level(level, damage)
    if damage and not len(pixels):
        raise unreadable(damage[0])
    if not looks_brightfield(pixels):
        raise not_brightfield("it has three separate channels and no light background, as fluorescence does")


def looks_brightfield(pixels: np.ndarray) -> bool:
    """Whether (N, 3) uint8 pixels have some that are near white, and far fewer that are near black."""
    light = np.count_nonzero(pixels.min(axis=1) >= LIGHT)
    dark = np.count_nonzero(pixels.max(axis=1) < DARK)
    return bool(light > 2 * dark and light >= MIN_LIGHT_SHARE * len(pixels))


def sample_level(level: Level, damage: list[BrokenChunkError] | None = None) -> np.ndarray:
    """(N, 3) uint8 from scanned chunks all over the level. The first that does not decode is noted in `damage`."""
    tries = min(level.chunks, max(1, MAX_SAMPLED_PX // level.chunk_px))
    samples = [np.zeros((0, 3), np.uint8)]
    for index in np.random.default_rng(0).choice(level.chunks, tries, replace=False).tolist():
        x, y = level.origin(index)
        try:
            pixels = thin_out(level.read(index)[: level.height - y, : level.width - x])
        except BrokenChunkError as error:
            if damage is not None and not damage:
                damage.append(error)
            continue
        if pixels.max() > 0 and pixels.min() < 255:
            samples.append(pixels)
        if len(samples) > SAMPLED_CHUNKS:
            break
    return np.concatenate(samples)


def have_same_colours(coarse: Level, fine: Level) -> bool:
    """Whether two levels agree on the mean colour of the slide's middle. Damage there counts as disagreement."""
    width = min(SAMPLE_SIDE, coarse.width)
    height = min(SAMPLE_SIDE, coarse.height)
    x = (coarse.width - width) // 2
    y = (coarse.height - height) // 2
    by_x, by_y = np.divide(coarse.downsample, fine.downsample).tolist()
    try:
        own = coarse.read_box(x, y, width, height, coarse.read)
        expected = fine.read_box(round(x * by_x), round(y * by_y), round(width * by_x), round(height * by_y), fine.read)
    except BrokenChunkError:
        return False
    return bool(np.abs(own.mean(axis=(0, 1)) - expected.mean(axis=(0, 1))).max() <= MAX_LEVEL_DIFFERENCE)


def thin_out(chunk: np.ndarray) -> np.ndarray:
    """(h, w, 3 or 4) -> (N, 3), evenly spaced."""
    down, across = (max(1, side // SAMPLE_SIDE) for side in chunk.shape[:2])
    return chunk[::down, ::across, :3].reshape(-1, 3)


def holds_ycbcr(decode: Callable[[int], np.ndarray], chunks: Iterable[int]) -> bool:
    """Whether the stored channels are Y, Cb and Cr rather than red, green and blue, judged by their values.

    RGB gives itself away twice. Its glass, read as YCbCr, is a colour that cannot exist. And in stained tissue green
    rises and falls with red, whereas Cb hardly follows Y.

    Args:
        decode: Gives a chunk's three channels as they are stored.
        chunks: The chunks to look at. Those that do not decode are passed over.
    """
    samples = [np.zeros((0, 3), np.uint8)]
    for index in chunks:
        with suppress(Exception):  # codecs raise anything at all on damaged data, which is reported when it is read
            samples.append(thin_out(decode(index)))
    pixels = np.concatenate(samples)
    pixels = pixels[pixels.max(axis=1) > PADDING].astype(float)
    if len(pixels) < 2:
        return False
    luma, blue, red = (pixels - (0, 128, 128)).T
    rgb = np.stack([luma + 1.402 * red, luma - 0.344 * blue - 0.714 * red, luma + 1.772 * blue])
    impossible = ((rgb < -GAMUT_MARGIN) | (rgb > 255 + GAMUT_MARGIN)).any(axis=0)
    slope = np.cov(luma, blue)[0, 1] / (luma.var() + 4)  # the 4 keeps the noise of bare glass from giving a slope
    return bool(impossible.mean() <= MAX_IMPOSSIBLE_SHARE and slope <= MAX_CHROMA_SLOPE)
