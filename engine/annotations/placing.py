"""Lay a file's regions on their slide, and notice when they do not seem to belong there."""

import numpy as np
import shapely
from shapely import Geometry

from slidewise.engine.annotations.classes import FRAME
from slidewise.engine.annotations.outlines import AnnotationFile, Outline
from slidewise.engine.annotations.reader import AnnotationError
from slidewise.engine.core.progress import Notice
from slidewise.engine.slides.base import XY

Box = tuple[int, int, int, int]  # x, y, width and height in level-0 pixels

SAMPLES = 4000
FITS = 0.99  # the share of the regions' area that lies within the scanned area, counted from the right corner
# Below this share the tool's own corner is doubted. QuPath shows nothing outside the scanned area to draw on.
MISFITS = {"bounds": 0.9, "image": 0.5}
CORNERS = {"bounds": "the scanned area", "image": "the whole image"}
FACTORS = (2.0, 0.5, 4.0, 0.25)


def place(file: AnnotationFile, size: tuple[int, int], bounds: Box | None) -> tuple[list[Outline], list[Notice]]:
    """The regions in level-0 pixels of the whole image, and warnings.

    Args:
        file: The annotations.
        size: The slide's width and height.
        bounds: The scanned area, where the slide states one.
    """
    outlines = file.outlines
    warnings = []
    if outlines and bounds and any(bounds[:2]):
        origin = file.origin
        other = "image" if origin == "bounds" else "bounds"
        points = _sample(file.shapes)
        shares = {"image": _share_within(points, bounds), "bounds": _share_within(points + bounds[:2], bounds)}
        if not file.origin_is_stated and shares[origin] < MISFITS[origin] and shares[other] >= FITS:
            text = f"{file.path.name} is read from the corner of {CORNERS[other]}, since only then does it fit"
            warnings.append(Notice("annotation-origin", text))
            origin = other  # type: ignore[assignment]
        if origin == "bounds":
            moved = shapely.transform(file.shapes, lambda corners: corners + bounds[:2])
            outlines = [Outline(name, shape) for (name, _), shape in zip(outlines, moved, strict=True)]
    if outlines and not shapely.intersects([shape for _, shape in outlines], shapely.box(0, 0, *size)).any():
        raise AnnotationError(file.path, "it has no region on its slide; coordinates must be level-0 pixels")
    return outlines, warnings


def check_on_tissue(
    name: str, outlines: list[Outline], tissue: np.ndarray, downsample: XY, size: tuple[int, int]
) -> list[Notice]:
    """Warn of regions that miss the tissue, as they do when their coordinates are of another level or slide.

    Args:
        name: The file's name, for the message.
        outlines: Its regions, once placed and without their holes.
        tissue: (H, W) bool.
        downsample: Level-0 pixels per pixel of `tissue`.
        size: The slide's width and height.
    """
    shapes = [shape for own, shape in outlines if own != FRAME]
    if not shapes or not tissue.any():
        return []
    points = _sample(shapes)
    if not len(points):
        return []
    share = _share_on(points, tissue, downsample)
    scaled = {factor: _share_on(points * factor, tissue, downsample) for factor in FACTORS}
    # A loose outline also lands on more tissue when it is shrunk, so that alone proves nothing. Enlarging is telling.
    fits_enlarged = share < 0.75 and max(scaled[2], scaled[4]) >= 0.95
    leaves_slide = _share_within(points, (0, 0, *size)) < 0.75
    if not (share < 0.5 or fits_enlarged or leaves_slide) or _encloses(shapes, tissue, downsample):
        return []

    text = f"only {share:.0%} of the area annotated in {name} lies on tissue"
    best = max(scaled, key=lambda factor: round(scaled[factor], 1))
    if scaled[best] >= max(share + 0.2, 0.75):
        text += f", and {scaled[best]:.0%} would if its coordinates were multiplied by {best:g}"
    return [Notice("annotations-miss-tissue", f"{text}; they must be level-0 pixels of this slide")]


def _sample(shapes: list[Geometry]) -> np.ndarray:
    """(N, 2): points spread evenly over the shapes, the same on every run."""
    rng = np.random.default_rng(0)
    geometries = np.array(shapes, object)
    corners = shapely.bounds(geometries)
    sides = corners[:, 2:] - corners[:, :2]
    areas = sides.prod(axis=1)
    chosen = rng.choice(len(shapes), SAMPLES, p=areas / areas.sum())
    points = corners[chosen, :2] + rng.random((SAMPLES, 2)) * sides[chosen]
    shapely.prepare(geometries[chosen])
    return points[shapely.contains_xy(geometries[chosen], points)]


def _share_within(points: np.ndarray, box: Box) -> float:
    inside = (points >= box[:2]) & (points <= np.add(box[:2], box[2:]))
    return float(inside.all(axis=1).sum() / max(len(points), 1))


def _share_on(points: np.ndarray, mask: np.ndarray, downsample: XY) -> float:
    cells = np.floor(points / downsample).astype(int)
    cells = cells[((cells >= 0) & (cells < mask.shape[::-1])).all(axis=1)]
    return float(mask[cells[:, 1], cells[:, 0]].sum() / len(points))


def _encloses(shapes: list[Geometry], tissue: np.ndarray, downsample: XY) -> bool:
    """Whether the regions hold nearly all the tissue, as a box drawn around a biopsy does."""
    cells = np.argwhere(tissue)[:, ::-1]
    cells = cells[:: -(-len(cells) // SAMPLES)]
    tree = shapely.STRtree(shapely.points((cells + 0.5) * downsample))
    _, held = tree.query(shapes, "intersects")
    return len(np.unique(held)) >= 0.9 * len(cells)
