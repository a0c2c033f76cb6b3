"""What is darker than glass and is neither tissue nor ink: black margins and coverslip edges."""

import numpy as np

from slidewise.engine.tissue.cells import Cells, Pieces

MARGIN_LEVEL = 20  # no channel of a black margin is brighter, of 255
LINE_WIDTH_UM = 220  # a coverslip edge is narrower than this
LINE_LENGTH_MM = 1  # shorter lines are no edges
EDGE_LENGTH_MM = 3  # one edge at least is so long, though tissue may cut the others into parts


def black_margins(cells: Cells, grain: np.ndarray) -> np.ndarray:
    """Flat black regions that reach the image's border, with the cells they partly cover."""
    black = (cells.colour.max(0) <= MARGIN_LEVEL) & (grain <= MARGIN_LEVEL // 2)
    if not black.any():
        return black
    pieces = Pieces(black, cells.um)
    return cells.grow(pieces.select(pieces.reach_border()))


def grey_lines(cells: Cells, solid: np.ndarray, grey: np.ndarray, outside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The long, thin, grey parts of `solid`, as two masks: coverslip edges, and lines that may be tissue.

    A pale needle core is long, thin and grey too. But a scan is framed around its tissue, whereas an edge runs on out
    of the image, or into the part of it that lies `outside` the scan.
    """
    broad = cells.grow(cells.shrink(solid, LINE_WIDTH_UM / 2), LINE_WIDTH_UM / 2)
    thin = grey & cells.grow(solid) & ~cells.grow(broad)
    if not thin.any():
        return thin, thin
    pieces = Pieces(cells.grow(thin), cells.um)
    lengths = pieces.lengths_mm()
    is_line = lengths >= LINE_LENGTH_MM
    is_edge = is_line & (pieces.reach_border() | pieces.overlap(outside))
    is_edge &= np.any(lengths[is_edge] >= EDGE_LENGTH_MM)
    # Following takes in the corners where two edges meet, which are broad.
    edges = cells.grow(cells.grow_within(pieces.select(is_edge) & thin, grey, LINE_WIDTH_UM))
    return edges, pieces.select(is_line) & ~edges
