"""Colour steps on a CPU core, in place, on planes (3, n) of float32 from 0 to 1.

Every constant is float32 and every choice a select, so that Numba vectorises each loop at full width.
"""

import numpy as np
from numba import float32, int32, njit

from slidewise.kernels.augment import table as at

FAST = {"nnan", "ninf", "nsz", "arcp", "contract"}
kernel = njit(nogil=True, cache=True, fastmath=FAST, error_model="numpy")
inlined = njit(inline="always")
ZERO, ONE, TWO, FOUR, SIX, TINY = np.array([0, 1, 2, 4, 6, 1e-12], np.float32)
RED, GREEN, BLUE = np.array(at.LUMA, np.float32)
# Series for log2(m) in (m - 1) / (m + 1), and for 2**f. Both are good to a hundredth of a grey level.
LOG = tuple((2 / np.log(2) / np.array([1, 3, 5, 7])).astype(np.float32))
EXP = tuple(np.cumprod(np.log(2) / np.arange(1, 7)).astype(np.float32))


@kernel
def clamp(value: float) -> float:
    """Keep within 0 and 1."""
    return min(max(value, ZERO), ONE)


@kernel
def blend(planes: np.ndarray, own: float, grey: float, shift: float) -> None:
    """Brightness, contrast, saturation and greyscale are all this."""
    red = planes[0]
    green = planes[1]
    blue = planes[2]
    for i in range(len(red)):
        r = red[i]
        g = green[i]
        b = blue[i]
        base = grey * (RED * r + GREEN * g + BLUE * b) + shift
        red[i] = clamp(own * r + base)
        green[i] = clamp(own * g + base)
        blue[i] = clamp(own * b + base)


@njit(nogil=True, cache=True, fastmath=FAST | {"reassoc"})
def mean_grey(planes: np.ndarray) -> float:
    """The grey on which contrast pivots."""
    total = ZERO
    red = planes[0]
    green = planes[1]
    blue = planes[2]
    for i in range(len(red)):
        total += RED * red[i] + GREEN * green[i] + BLUE * blue[i]
    return total / float32(len(red))


@kernel
def hue_share(sector: float) -> float:
    """How much of the chroma a channel loses, at `sector` sixths of a turn from its own place."""
    sector -= SIX * np.floor(sector / SIX)
    return clamp(min(sector, FOUR - sector))


@kernel
def shift_hsv(planes: np.ndarray, turns: float, gain: float) -> None:
    """Move the hue by `turns`, and raise the saturation by the share `gain`."""
    red = planes[0]
    green = planes[1]
    blue = planes[2]
    for i in range(len(red)):
        r = red[i]
        g = green[i]
        b = blue[i]
        value = max(r, max(g, b))
        chroma = value - min(r, min(g, b))
        rise = g - b if value == r else b - r + TWO * chroma if value == g else r - g + FOUR * chroma
        sector = rise / max(chroma, TINY) + SIX * turns + ONE
        chroma = min(value, chroma + chroma * gain)
        red[i] = value - chroma * hue_share(sector + FOUR)
        green[i] = value - chroma * hue_share(sector + TWO)
        blue[i] = value - chroma * hue_share(sector)


@inlined
def to_density(value: float) -> float:
    """log2((255 * value + 1) / 256), from the float's bits, since a call to libm would not vectorise."""
    bits = np.float32(value * float32(255) + ONE).view(np.int32)
    mantissa = np.int32(bits & 0x7FFFFF | 0x3F800000).view(np.float32)
    t = (mantissa - ONE) / (mantissa + ONE)
    u = t * t
    return float32(int32((bits >> 23) - 135)) + t * (LOG[0] + u * (LOG[1] + u * (LOG[2] + u * LOG[3])))


@inlined
def from_density(density: float) -> float:
    """The inverse of `to_density`."""
    density = min(max(density, -FOUR * TWO), ZERO)
    whole = np.floor(density)
    f = density - whole
    fraction = ONE + f * (EXP[0] + f * (EXP[1] + f * (EXP[2] + f * (EXP[3] + f * (EXP[4] + f * EXP[5])))))
    return clamp((np.int32((np.int32(whole) + 135) << 23).view(np.float32) * fraction - ONE) / float32(255))


@kernel
def restain(planes: np.ndarray, affine: np.ndarray) -> None:
    """Apply a 3 x 4 affine map to each pixel's optical densities."""
    red = planes[0]
    green = planes[1]
    blue = planes[2]
    rr, rg, rb, r0, gr, gg, gb, g0, br, bg, bb, b0 = affine
    for i in range(len(red)):
        r = to_density(red[i])
        g = to_density(green[i])
        b = to_density(blue[i])
        red[i] = from_density(rr * r + rg * g + rb * b + r0)
        green[i] = from_density(gr * r + gg * g + gb * b + g0)
        blue[i] = from_density(br * r + bg * g + bb * b + b0)


@kernel
def recolour(planes: np.ndarray, row: np.ndarray) -> None:
    """All the steps from stain to greyscale."""
    if row[at.STAINED]:
        restain(planes, row[at.STAIN : at.JITTER])
    for slot in range(at.JITTER, at.JITTER + 2 * at.SLOTS, 2):
        step = row[slot]
        amount = row[slot + 1]
        if step == at.HUE:
            shift_hsv(planes, amount, ZERO)
        elif step != at.NOTHING:
            grey = ONE - amount if step == at.SATURATION else ZERO
            blend(planes, amount, grey, (ONE - amount) * mean_grey(planes) if step == at.CONTRAST else ZERO)
    if row[at.HSV_HUE] or row[at.HSV_GAIN]:
        shift_hsv(planes, row[at.HSV_HUE], row[at.HSV_GAIN])
    if row[at.GREY]:
        blend(planes, ZERO, ONE, ZERO)
