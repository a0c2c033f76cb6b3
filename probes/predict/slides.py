"""Apply a fine-tuned model to one open slide or image."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import shapely
from scipy import ndimage

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.settings import Settings
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.provenance import check_dropped
from slidewise.engine.slides.base import Slide
from slidewise.engine.slides.images import MAX_PATCH_PX
from slidewise.engine.tissue.overview import read_overview
from slidewise.engine.tissue.quality import sampled_focus_warning
from slidewise.engine.tissue.scale import Scale, choose_level, resolve_scale
from slidewise.engine.tissue.tiling import Tiling, tile_slide
from slidewise.probes.dense.classifying import classify_patches
from slidewise.probes.dense.model import TaskModel
from slidewise.probes.dense.regions import regions
from slidewise.probes.dense.scaled import ScaledImage
from slidewise.probes.dense.segmenting import whole_mask
from slidewise.probes.dense.windows import Cell, Windows, detect, segment
from slidewise.probes.predict.outputs import SlideOutputs, TileScores, class_shares
from slidewise.probes.report.overlays import Overlay

WINDOWS = Windows()


class NothingToPredictError(SlideError):
    """The slide has no tissue, which is not a failure."""


class TissueMask:
    """Where on a slide the model is applied.

    `widen` adds a pixel of the overview to the tissue's coarse outline, and all that the tissue encloses: a gland's
    lumen looks like glass, but is part of the gland.
    """

    def __init__(self, tiling: Tiling, widen: bool) -> None:
        self.mask = tiling.mask
        if widen:
            self.mask = _with_holes_filled(ndimage.maximum_filter(tiling.mask, 3)) & ~tiling.removed
        self.downsample = tiling.overview.downsample

    def at(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Whether there is tissue at these level-0 positions, which are broadcast against each other."""
        height, width = self.mask.shape
        columns = np.minimum(x / self.downsample[0], width - 1).astype(int)
        rows = np.minimum(y / self.downsample[1], height - 1).astype(int)
        return self.mask[rows, columns]


class SlideJob:
    """A model on one slide's tissue, or on the whole of a plain image. It raises `SlideError` if it cannot be done.

    Args:
        model: The fine-tuned model.
        slide: The open slide or image.
        source: Its mask and its scale, where the user gave them.
        slide_mpp: The scale of a slide that states none.
        is_plain_image: Whether to predict everywhere, without looking for tissue.
        on_progress: Hears the share of the slide that is done.
    """

    def __init__(
        self,
        model: TaskModel,
        slide: Slide,
        source: Source,
        slide_mpp: float | None,
        is_plain_image: bool,
        on_progress: Callable[[float], None],
    ) -> None:
        self.model = model
        self.slide = slide
        self.on_progress = on_progress
        self.scale: Scale | None = None
        self.tissue: TissueMask | None = None
        self.warnings = list(slide.doubts)
        spec = model.spec
        if spec.mpp:
            self.scale = _usable_scale(slide, resolve_scale(slide.scale, source.mpp, slide_mpp), spec.mpp)
            if not is_plain_image:
                self._find_tissue(self.scale, Settings(mpp=spec.mpp, tile=spec.tile or Settings().tile), source)
        elif not is_plain_image:
            options = "--mpp and --tile" if spec.task == "classify" else "--mpp"
            raise SlideError(
                f"the model does not know the scale that it was fitted at: give that with {options}, "
                "or take images as they are with --as patches"
            )
        self.image = ScaledImage(slide, self.scale, spec.mpp)

    def run(self, outputs: SlideOutputs) -> dict[str, Any]:
        """Write the slide's files, and return its values for predictions.csv."""
        outputs.bounds = self.slide.bounds
        tasks = {"classify": self._classify, "detect": self._detect, "segment": self._segment}
        totals = tasks[self.model.spec.task](outputs, Overlay.of_slide(self.slide))
        reader = self.image.reader
        readable = np.array([index not in reader.broken for index in reader.touched], bool)
        self.warnings += check_dropped(readable, "stored tiles", next(iter(reader.broken.values()), ""))
        return totals

    def _find_tissue(self, scale: Scale, settings: Settings, source: Source) -> None:
        """The tissue and the tiles are those that `embed` would find."""
        overview = read_overview(self.slide, scale, choose_level(self.slide, scale, settings.mpp))
        tiling = tile_slide(self.slide, scale, overview, settings, source.mask, regions=source.regions)
        if not tiling.mask.any():
            raise NothingToPredictError(tiling.why_empty or "no tissue was found")
        self.tissue = TissueMask(tiling, widen=not (source.mask or source.regions))
        self.grid = tiling.grid
        self.warnings = list(tiling.doubts)
        blur = sampled_focus_warning(self.slide, tiling, settings.tile * settings.mpp)
        if blur:
            self.warnings.append(blur)

    def _classify(self, outputs: SlideOutputs, overlay: Overlay) -> dict[str, Any]:
        spec = self.model.spec
        grid = self.grid
        if not len(grid):
            raise NothingToPredictError("it has no whole tile of tissue")
        intact = np.ones(len(grid), bool)

        def tiles() -> Iterator[np.ndarray]:
            for row, (x, y) in enumerate(grid.corners.tolist()):
                self.on_progress(row / len(grid))
                yield self.image.reader.read(x, y, grid.tile_width, grid.tile_height)
                intact[row] = not self.image.reader.is_damaged(x, y, grid.tile_width, grid.tile_height)

        probabilities = classify_patches(self.model, tiles())[intact]
        width, height = np.rint(grid.tile_level0).astype(int).tolist()
        scores = TileScores.of_classes(probabilities, spec.classes)
        outputs.write_tiles(grid.coords[intact], (width, height), scores, overlay)
        return class_shares(probabilities, spec.classes)

    def _detect(self, outputs: SlideOutputs, overlay: Overlay) -> dict[str, Any]:
        classes = self.model.spec.classes
        boxes = detect(self.model, self.image, self.model.threshold, WINDOWS, self._is_wanted)
        if self.tissue:
            boxes = boxes[self.tissue.at(*boxes.centres.T)]
        outputs.write_detections(boxes.corners, boxes.classes, boxes.scores, classes, overlay)
        return {f"count_{name}": int((boxes.classes == code).sum()) for code, name in enumerate(classes)}

    def _segment(self, outputs: SlideOutputs, overlay: Overlay) -> dict[str, Any]:
        cells: Iterable[Cell] = self._cells_on_tissue()
        if self.slide.width * self.slide.height <= MAX_PATCH_PX:
            cells = list(cells)
            outputs.write_mask(whole_mask(cells, self.image))
        found = (
            shapely.transform(region, lambda points: (points * self.image.downsample).round(3))
            for region in regions(cells)
        )
        pixel_um2 = float(np.prod(self.scale.mpp)) if self.scale else None
        areas = outputs.write_regions(found, self.model.spec.classes[0], pixel_um2, overlay)
        area_mm2 = round(sum(areas) * pixel_um2 / 1e6, 6) if pixel_um2 else None
        return {"regions": len(areas), "area_px": round(sum(areas)), "area_mm2": area_mm2}

    def _cells_on_tissue(self) -> Iterator[Cell]:
        for x, y, probabilities in segment(self.model, self.image, WINDOWS, self._is_wanted):
            if self.tissue:
                height, width = probabilities.shape
                probabilities = probabilities * self._tissue_in(self.tissue, x, y, width, height)
            yield x, y, probabilities

    def _is_wanted(self, x: int, y: int, width: int, height: int) -> bool:
        """Whether a window touches tissue. Every window is asked about, so this also reports the progress."""
        rows_done = y + WINDOWS.step * x / self.image.width
        self.on_progress(rows_done / (self.image.height + WINDOWS.step))
        return self.tissue is None or bool(self._tissue_in(self.tissue, x, y, width, height).any())

    def _tissue_in(self, tissue: TissueMask, x: int, y: int, width: int, height: int) -> np.ndarray:
        """(height, width) bool, in pixels at the model's scale."""
        across = (x + np.arange(width) + 0.5) * self.image.downsample[0]
        down = (y + np.arange(height) + 0.5) * self.image.downsample[1]
        return tissue.at(across, down[:, None])


def _with_holes_filled(mask: np.ndarray) -> np.ndarray:
    """As `ndimage.binary_fill_holes`, which makes many passes over an overview."""
    gaps, _ = ndimage.label(np.pad(~mask, 1, constant_values=True))
    return gaps[1:-1, 1:-1] != gaps[0, 0]


def _usable_scale(slide: Slide, scale: Scale, mpp: float) -> Scale:
    try:
        choose_level(slide, scale, mpp)
    except SlideError as error:  # its advice is for `embed`
        raise SlideError(
            f"it is too coarse: {max(scale.mpp):.4g} µm/px, and the model was fitted at {mpp:.4g}"
        ) from error
    return scale
