"""Apply a fine-tuned model to one image or slide, and write its table, overlay and GeoJSON."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image
from scipy import ndimage

from slidewise.engine.core.atomic import write_atomically
from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.settings import Settings
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.provenance import check_dropped
from slidewise.engine.slides.base import XY, Slide
from slidewise.engine.slides.images import MAX_PATCH_PX
from slidewise.engine.tissue.grid import lay_grid
from slidewise.engine.tissue.masks import read_mask, within_regions
from slidewise.engine.tissue.overview import read_overview
from slidewise.engine.tissue.rule import find_tissue
from slidewise.engine.tissue.scale import Scale, choose_level
from slidewise.probes.dense.canvas import Canvas
from slidewise.probes.dense.classifying import probabilities
from slidewise.probes.dense.model import Model
from slidewise.probes.dense.pictures import GREEN, Colour, Picture
from slidewise.probes.dense.regions import regions
from slidewise.probes.dense.segmenting import whole_mask
from slidewise.probes.dense.windows import Cell, Windows, detect, segment
from slidewise.probes.predict.folder import GEOJSON, OVERLAYS, TILES
from slidewise.probes.predict.geojson import Shape, class_colours, write_geojson
from slidewise.probes.report.files import csv_bytes

DETECTIONS, REGIONS, SEGMENTATIONS = "detections", "regions", "segmentations"
FILES = {
    GEOJSON: ".geojson",
    OVERLAYS: ".jpg",
    TILES: ".csv",
    DETECTIONS: ".csv",
    REGIONS: ".csv",
    SEGMENTATIONS: ".png",
}

Totals = dict[str, float | None]


@dataclass(frozen=True)
class Tissue:
    mask: np.ndarray  # (H, W) bool, on the overview
    downsample: XY
    doubts: tuple[str, ...]

    @classmethod
    def of(cls, slide: Slide, scale: Scale, mpp: float, source: Source, rim: bool) -> "Tissue":
        overview = read_overview(slide, scale, choose_level(slide, scale, mpp))
        doubts: list[str] = []
        if source.mask:
            mask, warnings = read_mask(source.mask, slide, overview)
            doubts += warnings
        else:
            found = find_tissue(overview.pixels, overview.mpp)
            mask = found.mask | overview.unreadable  # so that damage is met and counted
            if rim:
                mask = ndimage.maximum_filter(mask, 3) & ~found.removed  # a pixel wider, as its outline is coarse
            doubts += found.doubts
        if source.regions:
            mask, warnings, _ = within_regions(source.regions, mask, slide, overview)
            doubts += warnings
        return cls(mask, overview.downsample, tuple(doubts))

    def cells(self, level0: np.ndarray, axis: int) -> np.ndarray:
        """The mask's columns (axis 0) or rows (axis 1) at these places."""
        return np.minimum(level0 / self.downsample[axis], self.mask.shape[1 - axis] - 1).astype(int)


@dataclass
class Application:
    """Without `tissue`, the whole image is predicted."""

    model: Model
    canvas: Canvas
    scale: Scale | None
    tissue: Tissue | None
    paths: dict[str, Path]  # by the keys of FILES
    on_progress: Callable[[float], None]
    windows: Windows = Windows()

    def run(self) -> tuple[Totals, list[str]]:
        """The figures for predictions.csv, and doubts."""
        self.classes, self.picture = self.model.blueprint.classes, Picture.of(self.canvas.slide)
        several = class_colours(len(self.classes)).tolist()
        self.colours: list[Colour] = [(r, g, b) for r, g, b in several] if self.classes[1:] else [GREEN]
        totals = {"classify": self._classify, "detect": self._detect, "segment": self._segment}[
            self.model.blueprint.task
        ]()
        key = list(zip(self.classes, self.colours, strict=True))
        write_atomically(self.paths[OVERLAYS], self.picture.jpeg(key if key[1:] else ()))
        broken, read = self.canvas.broken, np.arange(len(self.canvas.touched))
        damage = check_dropped(read >= len(broken), "stored tiles", next(iter(broken.values()), ""))
        return totals, [*self.canvas.slide.doubts, *(self.tissue.doubts if self.tissue else ()), *damage]

    def _wanted(self, x: int, y: int, width: int, height: int) -> bool:
        self.on_progress((y + x / self.canvas.width * self.windows.step) / (self.canvas.height + self.windows.step))
        return self.tissue is None or bool(self._on_tissue(x, y, width, height).any())

    def _on_tissue(self, x: int, y: int, width: int, height: int) -> np.ndarray:
        assert self.tissue
        columns, rows = (
            self.tissue.cells((start + np.arange(side) + 0.5) * self.canvas.factor[axis], axis)
            for axis, (start, side) in enumerate(((x, width), (y, height)))
        )
        return self.tissue.mask[rows][:, columns]

    def _detect(self) -> Totals:
        boxes = detect(self.model, self.canvas, self.model.threshold, self.windows, self._wanted)
        if tissue := self.tissue:
            boxes = boxes[tissue.mask[tissue.cells(boxes.centres[:, 1], 1), tissue.cells(boxes.centres[:, 0], 0)]]
        corners, names = boxes.corners.round(2), [self.classes[code] for code in boxes.classes]
        numbers = np.column_stack([boxes.centres.round(2), corners, boxes.scores.astype(float).round(4)])
        lines = ([name, *line.tolist()] for name, line in zip(names, numbers, strict=True))
        write_atomically(self.paths[DETECTIONS], csv_bytes(("class", "x", "y", "x1", "y1", "x2", "y2", "score"), lines))
        shapes = (
            Shape(shapely.box(*box), "detection", name, {"score": score})
            for box, name, score in zip(corners, names, boxes.scores, strict=True)
        )
        write_geojson(self.paths[GEOJSON], shapes, self.classes, self.canvas.slide.bounds)
        for code, colour in enumerate(self.colours):
            self.picture.boxes(corners[boxes.classes == code], colour)
        return {f"count_{name}": int((boxes.classes == code).sum()) for code, name in enumerate(self.classes)}

    def _cells(self) -> Iterator[Cell]:
        for x, y, chances in segment(self.model, self.canvas, self.windows, self._wanted):
            yield x, y, chances * self._on_tissue(x, y, *chances.shape[::-1]) if self.tissue else chances

    def _segment(self) -> Totals:
        cells: Iterator[Cell] = self._cells()
        if self.canvas.native.prod() <= MAX_PATCH_PX:
            mask = whole_mask(kept := list(cells), self.canvas)
            Image.fromarray(mask * np.uint8(255)).save(png := io.BytesIO(), "PNG")
            write_atomically(self.paths[SEGMENTATIONS], png.getvalue())
            cells = iter(kept)
        um2, lines = float(np.prod(self.scale.mpp)) if self.scale else None, list[tuple[Any, ...]]()

        def shapes() -> Iterator[Shape]:
            for region in regions(cells):
                polygon = shapely.transform(region, lambda points: (points * self.canvas.factor).round(3))
                self.picture.polygon(polygon, GREEN)
                centre, area = np.round(polygon.centroid.coords[0], 1).tolist(), polygon.area
                lines.append((*centre, round(area, 1), um2 and round(area * um2, 1)))
                yield Shape(polygon, "detection", self.classes[0], {"area_um2": area * um2} if um2 else {})

        write_geojson(self.paths[GEOJSON], shapes(), self.classes, self.canvas.slide.bounds)
        write_atomically(self.paths[REGIONS], csv_bytes(("x", "y", "area_px", "area_um2"), lines))
        area = sum(line[2] for line in lines)
        return {"regions": len(lines), "area_px": round(area), "area_mm2": um2 and round(area * um2 / 1e6, 6)}

    def _classify(self) -> Totals:
        """The tiles are those that `embed` would lay."""
        plan, slide, scale, tissue = self.model.blueprint, self.canvas.slide, self.scale, self.tissue
        assert plan.mpp and plan.tile and scale and tissue
        level = choose_level(slide, scale, plan.mpp)
        grid = lay_grid(slide, scale, level, Settings(mpp=plan.mpp, tile=plan.tile), tissue.mask, tissue.downsample)
        if not len(grid):
            raise EmptyError("it has no whole tile of tissue")
        whole = np.ones(len(grid), bool)

        def tiles() -> Iterator[np.ndarray]:
            for row, (x, y) in enumerate(grid.corners.tolist()):
                self.on_progress(row / len(grid))
                yield self.canvas.read_level(x, y, grid.tile_width, grid.tile_height)
                whole[row] = not self.canvas.is_damaged(x, y, grid.tile_width, grid.tile_height)

        chances = probabilities(self.model, tiles())[whole].astype(float).round(6)
        best, size = chances.argmax(1), np.rint(grid.tile_level0).astype(int)
        corners, measures = np.hstack([grid.coords, grid.coords + size])[whole], [f"p_{name}" for name in self.classes]
        rows = list(zip(corners.tolist(), (self.classes[code] for code in best), chances.tolist(), strict=True))
        lines = ([*box[:2], *size.tolist(), name, *values] for box, name, values in rows)
        write_atomically(self.paths[TILES], csv_bytes(("x", "y", "width", "height", "predicted", *measures), lines))
        shapes = (Shape(shapely.box(*box), "tile", name, dict(zip(measures, p, strict=True))) for box, name, p in rows)
        write_geojson(self.paths[GEOJSON], shapes, self.classes, self.canvas.slide.bounds)
        for code, colour in enumerate(self.colours):
            self.picture.boxes(corners[best == code], colour, fill=True)
        return shares(best, self.classes)


class EmptyError(SlideError):
    """There is nothing to predict on, which is no failure."""


def shares(best: np.ndarray, classes: tuple[str, ...]) -> Totals:
    counts = np.bincount(best, minlength=len(classes)).tolist()
    return {"tiles": len(best)} | {f"share_{c}": n / max(len(best), 1) for c, n in zip(classes, counts, strict=True)}
