"""Find the colour of a slide's bare glass, against which everything else on it is judged."""

from dataclasses import dataclass

import numpy as np

from slidewise.engine.tissue.cells import Cells

# Colours and grain are in grey levels of 255.
WHITE_LEVEL = 251  # absent regions, even after lossy compression, or glass that the scanner clipped
GLASS_LIMITS = (170, 24)  # its darkest channel at least; its tint plus twice its grain at most
STRICT_GLASS_LIMITS = (200, 14)  # where white may be the glass, and this pale tissue
GLASS_SHADING = 12  # its colour is taken from cells this close to the brightest
MIN_GLASS_SHARE = 0.005
CURVED_CORNER_SHARE = 0.1  # an outline with fewer corners a step is that of absent tiles

Colour = tuple[int, int, int]
WHITE: Colour = (255, 255, 255)


@dataclass(frozen=True)
class Glass:
    """What a slide's bare glass looks like."""

    colour: Colour | None  # None if no glass was seen
    grain: float  # the scanner's noise

    def absorbed(self, colour: np.ndarray) -> np.ndarray:
        """(3, h, w) int16: how many grey levels each channel of `colour` lies below the glass."""
        return np.array(self.colour or WHITE, np.int16)[:, None, None] - colour


def find_glass(cells: Cells, grain: np.ndarray) -> Glass:
    """The brightest plain, near-grey region. Pure white counts only if there is no other."""
    low = cells.colour.min(0)
    white = low >= WHITE_LEVEL
    much_white = np.count_nonzero(cells.shrink(white)) > MIN_GLASS_SHARE * white.size
    level, impurity = STRICT_GLASS_LIMITS if much_white and _is_curved(white) else GLASS_LIMITS
    plain = cells.colour.max(0) - low + 2 * grain.astype(np.int16) <= impurity
    glass = cells.shrink(plain & ~white & (low >= level))
    if np.count_nonzero(glass) <= MIN_GLASS_SHARE * np.count_nonzero(~white):
        return Glass(WHITE if much_white or white.all() else None, 0.0)
    glass &= low >= _quantile(low[glass], 0.98) - GLASS_SHADING
    red, green, blue = (_quantile(channel[glass], 0.5) for channel in cells.colour)
    return Glass((red, green, blue), float(grain[glass].mean()))


def _is_curved(mask: np.ndarray) -> bool:
    """Whether the outline of `mask` is not made of long runs along the rows and columns."""
    across = mask[:, 1:] ^ mask[:, :-1]
    down = mask[1:] ^ mask[:-1]
    corners = np.count_nonzero(across[1:] ^ across[:-1])
    return bool(corners > CURVED_CORNER_SHARE * (np.count_nonzero(across) + np.count_nonzero(down)))


def _quantile(levels: np.ndarray, share: float) -> int:
    """A quantile of grey levels, from at most about 100,000 of them."""
    counts = np.bincount(levels[:: 1 + len(levels) // 100_000]).cumsum()
    return int(np.searchsorted(counts, share * counts[-1]))
