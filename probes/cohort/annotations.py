"""Give each tile the annotated class that covers most of it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from shapely import Geometry

from slidewise.engine.annotations.outlines import SUFFIXES, Outline, read_outlines
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.text import some
from slidewise.engine.core.validation import check_range
from slidewise.probes.cohort.names import Names
from slidewise.probes.cohort.settings import MIN_COVER

ROUNDING = 1e-9


@dataclass(frozen=True)
class Annotations:
    """A folder with one file for each slide, named by its id."""

    folder: str | Path
    min_cover: float = MIN_COVER
    background: str | None = None  # the class of an annotated slide's tiles that no region touches

    def __post_init__(self) -> None:
        check_range("min_cover", self.min_cover, 0.01, 1)

    def files(self, slides: Iterable[str]) -> tuple[dict[str, Path], list[str]]:
        """Each slide's file, and a note on the files that match no slide."""
        folder, names = user_path(self.folder), Names(slides)
        if not folder.is_dir():
            raise SlidewiseError(f"The folder of annotations {folder} does not exist.")
        files: dict[str, Path] = {}
        unmatched = []
        for path in sorted(folder.rglob("[!.]*")):
            if path.suffix.lower() in SUFFIXES and path.is_file():
                name = path.relative_to(folder).with_suffix("").as_posix()
                if (slide := names.find(name.removesuffix(".geo"), str(path))) is None:
                    unmatched.append(path.name)
                elif files.setdefault(slide, path) != path:
                    raise SlidewiseError(f"Both {files[slide]} and {path} annotate {slide}: keep one.")
        if not files:
            raise SlidewiseError(
                f"No file in {folder} is named after a slide of the store ({some(names.ids) or 'it has none'}) "
                f"and ends in {', '.join(SUFFIXES)}."
            )
        return files, [f"Annotation files that match no slide: {some(unmatched)}."] if unmatched else []

    def label(
        self, path: Path, corners: np.ndarray, tile: tuple[int, int], slide: tuple[int, int]
    ) -> tuple[list[str | None], int]:
        """The class of each tile at `corners` (N, 2), and the number of regions that have none. Sizes are level-0."""
        outlines = read_outlines(path)
        if outlines and not shapely.intersects([shape for _, shape in outlines], shapely.box(0, 0, *slide)).any():
            raise SlidewiseError(f"{path} has no region on its slide; coordinates must be level-0 pixels.")
        tiles = shapely.STRtree(shapely.box(*corners.T, *(corners + tile).T))
        regions = exclusive_regions(outlines)
        names = [name for name in regions if not name.endswith("*")]  # QuPath's mark for classes to ignore
        shares = np.stack([*(covered(regions[name], tiles) for name in names), *np.zeros((2, len(corners)))], 1)
        second, first = np.sort(shares, 1)[:, -2:].T
        decided = (first >= self.min_cover - ROUNDING) & (first - second > ROUNDING)
        classes = np.array([*names, None, None], object)[np.where(decided, shares.argmax(1), -1)]
        if self.background:
            drawn = [shape for name, shape in outlines if name != "Region*"]  # that one only frames the work
            classes[covered(drawn, tiles) <= ROUNDING] = self.background
        return classes.tolist(), sum(name is None for name, _ in outlines)


def exclusive_regions(outlines: list[Outline]) -> dict[str, list[Geometry]]:
    """Where classes overlap the smaller region wins, as a glomerulus does within an outline of the cortex."""
    classed = [(name, shape) for name, shape in outlines if name is not None and name != "Region*"]
    tree = shapely.STRtree([shape for _, shape in classed])
    areas = shapely.area(tree.geometries)
    regions = defaultdict(list)
    for (name, shape), area in zip(classed, areas, strict=True):
        inner = [other for other in tree.query(shape) if classed[other][0] != name and areas[other] < area]
        regions[name].append(shape.difference(shapely.union_all(tree.geometries[inner])) if inner else shape)
    return regions


def covered(shapes: list[Geometry], tiles: shapely.STRtree) -> np.ndarray:
    """(N,): the share of each tile that lies within any of `shapes`."""
    parts = shapely.get_parts(shapely.union_all(shapes))
    shapely.prepare(parts)
    part, tile = tiles.query(parts, "intersects")
    boxes, shares = tiles.geometries[tile], np.ones(len(tile))
    edge = ~shapely.contains_properly(parts[part], boxes)
    shares[edge] = shapely.area(shapely.intersection(parts[part[edge]], boxes[edge])) / shapely.area(boxes[edge])
    return np.bincount(tile, shares, len(tiles.geometries))
