"""Settle what the overview left in doubt, by looking at small squares of a finer level.

Tissue has nuclei and fibres, which run in every direction. Ink lies on the coverslip, out of focus, and has no detail
of that size. A glass edge has detail in one direction only. Whatever is not clear stays as the overview had it.
"""

import enum
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import scipy

from slidewise.engine.slides.base import Slide
from slidewise.engine.slides.regions import RegionReader
from slidewise.engine.tissue.cells import Pieces, cell_side, enlarge, reduce, spread
from slidewise.engine.tissue.glass import WHITE, Colour
from slidewise.engine.tissue.overview import Overview
from slidewise.engine.tissue.rule import FIRM_CONTRAST, Tissue
from slidewise.engine.tissue.scale import Scale, coarsest_level, level_mpp

CLOSEUP_MPP = 4.0  # nuclei still show, and most slides have a level near it
CLOSEUP_PX = 48
BLOCK_UM = 1000  # doubtful regions are settled in blocks of this size
CLOSEUPS_PER_PLACE = 3  # all must agree before anything changes

# The budget grows with the tissue, as the time to embed it does.
BASE_CLOSEUPS = 32
CLOSEUPS_PER_MM2 = 2
MAX_CLOSEUPS = 1000
DECODED_PX_PER_CLOSEUP = 250_000

# Detail is in grey levels, in the direction that has least. Real tissue has 2 or more, and 0.4 when badly blurred.
MIN_DARKNESS = 8  # a paler square, such as one of fat, is never judged
FILM_DETAIL = 0.35
FILM_DETAIL_SHARE = 0.02  # of its darkness
EDGE_DETAIL = 3  # across the edge
EDGE_ISOTROPY = 0.15  # detail along it over detail across it; real tissue has 0.2 or more
TISSUE_DETAIL_SHARE = 0.04  # ink over tissue darkens it and hides its detail
TISSUE_ISOTROPY = 0.4


class Verdict(enum.Enum):
    """What a close-up shows."""

    TISSUE = enum.auto()
    NO_TISSUE = enum.auto()
    UNCLEAR = enum.auto()


def judge(pixels: np.ndarray, glass: Colour) -> Verdict:
    """What a (48, 48, 3) uint8 close-up at 4 µm/px shows."""
    darkness = (glass - pixels.mean((0, 1))).max()
    if darkness < MIN_DARKNESS:
        return Verdict.UNCLEAR
    grey = pixels.mean(2, dtype=np.float32)
    nucleus_sized = scipy.ndimage.gaussian_filter(grey, 0.8) - scipy.ndimage.gaussian_filter(grey, 2)
    slopes = np.array(np.gradient(nucleus_sized))[:, 5:-5, 5:-5].reshape(2, -1)
    least, most = np.sqrt(np.linalg.eigvalsh(np.cov(slopes)).clip(0))
    is_film = least < min(FILM_DETAIL, FILM_DETAIL_SHARE * darkness)
    is_edge = most > EDGE_DETAIL and least < EDGE_ISOTROPY * most
    if is_film or is_edge:
        return Verdict.NO_TISSUE
    if least > max(TISSUE_DETAIL_SHARE * darkness, TISSUE_ISOTROPY * most):
        return Verdict.TISSUE
    return Verdict.UNCLEAR


class CloseUps:
    """Reads and judges close-ups of one slide until its budget is spent."""

    def __init__(self, slide: Slide, scale: Scale, glass: Colour, budget: int) -> None:
        number = coarsest_level(slide, scale, CLOSEUP_MPP)
        self.level = slide.levels[number]
        self.reader = RegionReader(self.level, skip_damage=True)
        self.size = CLOSEUP_PX * CLOSEUP_MPP / np.array(level_mpp(slide, scale, number))  # in the level's pixels
        self.glass = glass
        self.closeups_left = budget
        self.pixels_left = budget * DECODED_PX_PER_CLOSEUP

    @property
    def spent(self) -> bool:
        """Whether no more close-ups may be read."""
        return self.closeups_left <= 0 or self.pixels_left <= 0

    def all_show(self, verdict: Verdict, centres: np.ndarray) -> bool:
        """Whether the close-ups around all (N, 2) level-0 `centres` show this. It stops at the first that does not."""
        return all(self._look(centre) is verdict for centre in centres)

    def _look(self, centre: np.ndarray) -> Verdict:
        room = np.subtract((self.level.width, self.level.height), self.size)
        if self.spent or room.min() < 0:
            return Verdict.UNCLEAR
        left, top = np.clip(centre / self.level.downsample - self.size / 2, 0, room)
        box = (left, top, left + self.size[0], top + self.size[1])
        decoded = len(self.reader.touched)
        pixels = self.reader.read_resized(box, (CLOSEUP_PX, CLOSEUP_PX))
        self.closeups_left -= 1
        self.pixels_left -= (len(self.reader.touched) - decoded) * self.level.chunk_px
        if self.reader.is_damaged(int(left), int(top), math.ceil(self.size[0]), math.ceil(self.size[1])):
            return Verdict.UNCLEAR
        return judge(pixels, self.glass)


def settle(slide: Slide, scale: Scale, overview: Overview, tissue: Tissue) -> Tissue:
    """Give back what was removed and proves to be tissue, and remove what was uncertain and proves not to be.

    Args:
        slide: The open slide.
        scale: Its microns per pixel.
        overview: The overview that `tissue` was found in.
        tissue: The answer of `find_tissue`.
    """
    if max(scale.mpp) > CLOSEUP_MPP or not (tissue.removed.any() or tissue.uncertain.any()):
        return tissue
    glass = tissue.glass or WHITE
    area_mm2 = np.count_nonzero(tissue.mask) * (overview.mpp / 1000) ** 2
    closeups = CloseUps(slide, scale, glass, min(MAX_CLOSEUPS, BASE_CLOSEUPS + int(CLOSEUPS_PER_MM2 * area_mm2)))
    side = cell_side(overview.mpp)
    cell_um = side * overview.mpp

    def proven(mask: np.ndarray, verdict: Verdict, block: int) -> np.ndarray:
        """The places of `mask` whose close-ups all show `verdict`."""
        if not mask.any():
            return mask
        cells = reduce(mask.view(np.uint8) * np.uint8(255), side) > 0
        chosen = np.zeros_like(cells)
        for box, place in _places(cells, cell_um, block):
            if closeups.spent:
                break
            corner = (box[1].start, box[0].start)
            centres = (_spots(place) + corner + 0.5) * side * overview.downsample
            if closeups.all_show(verdict, centres):
                chosen[box] |= place
        return enlarge(chosen, side, mask.shape) & mask

    # Losing tissue is the worse error, so it has the first claim on the budget. A mark is given back whole or not at
    # all, since thin ink over tissue may look like tissue in places.
    restored = proven(tissue.removed, Verdict.TISSUE, max(tissue.mask.shape))
    rejected = proven(tissue.uncertain, Verdict.NO_TISSUE, round(BLOCK_UM / cell_um))
    mask = tissue.mask & ~rejected
    mask[restored] = (overview.pixels[restored] <= np.subtract(glass, FIRM_CONTRAST)).any(1)
    removed = (tissue.removed & ~restored) | rejected
    return replace(tissue, mask=mask, removed=removed, uncertain=tissue.uncertain & ~rejected)


def _places(cells: np.ndarray, cell_um: float, block: int) -> Iterator[tuple[tuple[slice, slice], np.ndarray]]:
    """The connected pieces of `cells`, largest first, cut into blocks of `block` cells: each one's box and its mask."""
    pieces = Pieces(cells, cell_um)
    boxes = pieces.boxes()
    for index in np.argsort(-pieces.areas_mm2(), kind="stable"):
        rows, columns = boxes[index]
        for block_rows in _cut(rows, block):
            for block_columns in _cut(columns, block):
                place = pieces.labels[block_rows, block_columns] == index + 1
                if place.any():
                    yield (block_rows, block_columns), place


def _cut(span: slice, longest: int) -> list[slice]:
    """`span` in equal parts of `longest` at most."""
    count = math.ceil((span.stop - span.start) / longest)
    ends = np.linspace(span.start, span.stop, count + 1).astype(int).tolist()
    return [slice(start, stop) for start, stop in pairwise(ends)]


def _spots(place: np.ndarray) -> np.ndarray:
    """(N, 2) x, y: a few cells spread over `place`, as far inside it as half a close-up if it is wide enough."""
    inner = np.pad(place, 1)
    for _ in range(4):
        deeper = spread(inner, 1, np.minimum)
        if not deeper.any():
            break
        inner = deeper
    rows, columns = inner.nonzero()
    chosen = np.unique((np.arange(CLOSEUPS_PER_PLACE) + 0.5) * len(rows) // CLOSEUPS_PER_PLACE).astype(int)
    return np.stack([columns[chosen], rows[chosen]], axis=1) - 1
