"""Draw every random parameter of a batch's views, once, for whichever back end makes them."""

from enum import IntEnum

import numpy as np

from slidewise.engine.training.data.recipes import View
from slidewise.kernels.augment import table as at

TRIES = 10  # at a crop that fits, as in torchvision
ASPECT = 4 / 3
NUMBERS = 48  # that one view of one tile may use
# Optical densities of haematoxylin, eosin and DAB, a row each (Ruifrok and Johnston, 2001).
STAINS = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])


class Purpose(IntEnum):
    """Keeps the random numbers of different jobs apart."""

    ORDER = 0
    VIEWS = 1
    NEIGHBOURS = 2
    SUBSTITUTES = 3
    SAMPLE = 4
    MASKS = 5


def generator(seed: int, purpose: Purpose, *key: int) -> np.random.Generator:
    """A generator that depends on nothing but its arguments."""
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=(purpose, *key)))


def uniform(seed: int, purpose: Purpose, key: tuple[int, ...], slots: range, count: int) -> np.ndarray:
    """(len(slots), count) from 0 to 1. A slot's row is the same whichever others are asked for."""
    bits = np.random.PCG64(np.random.SeedSequence(seed % 2**64, spawn_key=(purpose, *key)))
    return np.random.Generator(bits.advance(slots.start * count)).random((len(slots), count))


def draw(view: View, shapes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Tiles' (n, 2) heights and widths, and (n, NUMBERS) uniform numbers -> (n, COLUMNS) parameters."""
    for_crop, for_turns, for_stain, for_jitter, rest = np.split(numbers, np.cumsum([2 * TRIES + 2, 2, 6, 9]), axis=1)
    table = np.zeros((len(shapes), at.COLUMNS), np.float32)
    table[:, : at.HEIGHT + 1] = crops(view, shapes, for_crop)

    # A left-right flip and then anticlockwise quarter turns, as a transposition and then flips.
    flip = for_turns[:, 0] < view.flip_p
    turns = (for_turns[:, 1] * 4).astype(int) * view.turns
    odd = turns % 2 == 1
    table[:, at.TRANSPOSE] = odd
    table[:, at.FLIP_X] = (turns >= 2) ^ (flip & ~odd)
    table[:, at.FLIP_Y] = ((turns == 1) | (turns == 2)) ^ (flip & odd)

    if view.stain:
        table[:, at.STAINED] = 1
        spread = view.stain * (2 * for_stain - 1)
        table[:, at.STAIN : at.JITTER] = stain_maps(1 + spread[:, :3], spread[:, 3:]).reshape(-1, 12)
    table[:, at.JITTER : at.HSV_HUE] = jitters(view, for_jitter)
    table[:, [at.HSV_HUE, at.HSV_GAIN]] = (2 * rest[:, :2] - 1) * view.hsv
    table[:, at.GREY] = rest[:, 2] < view.grey_p
    table[:, at.SIGMA] = (rest[:, 3] < view.blur_p) * np.interp(rest[:, 4], (0, 1), view.sigma)
    table[:, at.SOLARISE] = rest[:, 5] < view.solarise_p
    return table


def crops(view: View, shapes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """(n, 4) left, top, width, height. Where no try fits, the largest central crop of an allowed shape."""
    whole = shapes[:, ::-1]
    if view.area[0] == 1:
        return np.hstack([np.zeros_like(whole), whole])
    areas = shapes.prod(1, keepdims=True) * np.interp(numbers[:, :TRIES], (0, 1), view.area)
    aspects = ASPECT ** (2 * numbers[:, TRIES : 2 * TRIES] - 1)
    tried = np.rint(np.sqrt(np.stack([areas * aspects, areas / aspects], axis=2)))
    fits = ((tried > 0) & (tried <= whole[:, None])).all(2)
    found = fits.any(1, keepdims=True)
    sides = np.where(found, tried[np.arange(len(tried)), fits.argmax(1)], np.minimum(whole, np.rint(shapes * ASPECT)))
    corners = np.where(found, np.floor(numbers[:, -2:] * (whole - sides + 1)), (whole - sides) // 2)
    return np.hstack([corners, sides])


def jitters(view: View, numbers: np.ndarray) -> np.ndarray:
    """(n, 2 * SLOTS): the steps in random order, each followed by its amount."""
    steps = np.array([at.BRIGHTNESS, at.CONTRAST, at.SATURATION, at.HUE]) * (np.array(view.jitter) > 0)
    amounts = (2 * numbers[:, :4] - 1) * view.jitter + (1, 1, 1, 0)
    order = numbers[:, 4:8].argsort(1)
    pairs = np.stack([steps[order], np.take_along_axis(amounts, order, 1)], axis=2)
    return pairs.reshape(-1, 2 * at.SLOTS) * (numbers[:, 8:] < view.jitter_p)


def stain_maps(gains: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """(n, 3, 4): unmix the stains, scale and shift each (Tellez et al., 2018), and mix them again, as one map."""
    linear = (STAINS.T * gains[:, None, :]) @ np.linalg.inv(STAINS.T)
    return np.concatenate([linear, -(shifts @ STAINS)[:, :, None] / np.log(2)], axis=2)
