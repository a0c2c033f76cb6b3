"""Give each tile the annotated class that covers most of it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from shapely import Geometry

from slidewise.engine.annotations.classes import FRAME, UNGROUPED, is_exclusion, is_ignored, without_holes
from slidewise.engine.annotations.cover import class_shares
from slidewise.engine.annotations.outlines import Outline
from slidewise.engine.annotations.placing import Box, check_on_tissue, place
from slidewise.engine.annotations.reader import ANNOTATION_SUFFIXES, annotation_files, read_annotations
from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Notice
from slidewise.engine.core.text import some
from slidewise.engine.core.validation import check_range, checked
from slidewise.engine.inputs.names import Names
from slidewise.engine.inputs.source import SUFFIXES_WITH_BOUNDS
from slidewise.engine.store.features import NO_COORDS
from slidewise.engine.store.sources import recorded_source, scanned_bounds
from slidewise.probes.cohort.aligned import Tiles
from slidewise.probes.cohort.settings import MIN_COVER

if TYPE_CHECKING:
    from slidewise.engine.slides.base import Slide

ROUNDING = 1e-9
NO_CLASS = "None"  # how --map names the regions that have no class
DROPPED = ""  # the class of the regions that --drop names
SUMMARIES = {
    "annotations-unmatched": "Annotation files that match no slide",
    "annotations-empty": "These annotation files hold no region",
    "annotations-not-regions": "These annotation files hold only points, lines or cells, so their slides get no labels",
    "annotations-unclassified": "Regions without a class label nothing, unless --map None=CLASS gives them one",
    "annotations-excluded": "These classes are read as holes in the regions around them, unless --map renames them",
}
MAX_WARNINGS = 5  # of each kind that is worded for its slide


@dataclass(frozen=True)
class Annotations:
    """A folder of annotations, with one file for each slide, named by its id.

    Args:
        folder: The folder.
        min_cover: The share of a tile that a class must cover to label it.
        background: The class of the tiles of an annotated slide that no region touches.
    """

    folder: str | Path
    min_cover: float = MIN_COVER
    background: str | None = None

    def __post_init__(self) -> None:
        checked("folder", self.folder, Path)
        checked("background", self.background, str | None)
        check_range("min_cover", checked("min_cover", self.min_cover, float), 0.01, 1)

    def files(self, slides: Iterable[str]) -> tuple[dict[str, Path], list[str]]:
        """The file of each of these slides that has one, and the names of the files that match no slide."""
        folder = user_path(self.folder)
        if not folder.is_dir():
            raise SlidewiseError(f"The folder of annotations {folder} does not exist.")
        names = Names(slides)
        files: dict[str, Path] = {}
        unmatched = []
        for name, path in annotation_files(folder):
            slide = names.find(name, str(path))
            if slide is None:
                unmatched.append(path.name)
            elif files.setdefault(slide, path) != path:
                raise SlidewiseError(f"Both {files[slide]} and {path} annotate {slide}: keep one.")
        if not files:
            raise SlidewiseError(
                f"No file in {folder} is named after a slide of the store ({some(names.ids) or 'it has none'}) "
                f"and ends in {', '.join(ANNOTATION_SUFFIXES)}."
            )
        return files, unmatched


class Annotator:
    """Labels the tiles of one slide after another, and gathers what the user should hear.

    Args:
        annotations: The folder, and the rules for labelling.
        slides: The ids of all the slides.
        rename: Gives a class its new name, or None if the class is dropped.
    """

    def __init__(
        self, annotations: Annotations, slides: Iterable[str], rename: Callable[[str], str | None] | None = None
    ) -> None:
        self.annotations = annotations
        self.rename = rename or (lambda name: name)
        self.files, unmatched = annotations.files(slides)
        self._listed: dict[str, list[str]] = {code: [] for code in SUMMARIES} | {"annotations-unmatched": unmatched}
        self._warnings: dict[str, list[str]] = {}

    @property
    def notes(self) -> list[str]:
        """The warnings so far, one of each kind."""
        notes: list[str] = []
        for code, names in self._listed.items():
            if names:
                notes.append(Notice(code, f"{SUMMARIES[code]}: {some(dict.fromkeys(names))}."))
        for code, texts in self._warnings.items():
            notes.append(Notice(code, f"Check the annotations: {some(texts, MAX_WARNINGS, '. Also, ')}."))
        return notes

    def label(self, slide: Tiles) -> list[str | None] | None:
        """The class of each of a slide's tiles, or None if the slide is not annotated."""
        path = self.files.get(slide.origin.id)
        if path is None:
            return None
        if slide.origin.lacks_coords:
            raise SlidewiseError(f"{path.name} cannot label the tiles of {slide.origin.id}. {NO_COORDS}")
        corners = slide.places
        file = read_annotations(path)
        if not file.outlines:
            self._listed["annotations-not-regions" if file.passed_over else "annotations-empty"].append(path.name)
            return None if file.passed_over else [self.annotations.background] * len(corners)

        tile = slide.origin.tile_level0
        outlines, warnings = place(file, slide.size, _bounds(slide))
        outlines = self._renamed(outlines, path)
        regions = [outline for outline in without_holes(outlines) if outline.name != FRAME]
        if slide.files and not slide.files[0].provenance.get("mask"):  # with a mask, the tiles are not all the tissue
            warnings += check_on_tissue(path.name, regions, _tile_mask(corners, tile), tile, slide.size)
        for warning in warnings:
            self._warnings.setdefault(warning.code, []).append(warning)
        ignored = [shape for name, shape in outlines if is_ignored(name)]
        return self._classes(regions, ignored, np.hstack([corners, corners + tile]))

    def _renamed(self, outlines: list[Outline], path: Path) -> list[Outline]:
        new_names: dict[str | None, str | None] = {}
        for name in dict.fromkeys(name for name, _ in outlines):
            written = NO_CLASS if name is None or name == UNGROUPED else name
            new = self.rename(written)
            new_names[name] = name if new == written else DROPPED if new is None else new
        renamed = [Outline(new_names[name], shape) for name, shape in outlines]
        unclassified = sum(name in (None, UNGROUPED) for name, _ in renamed)
        if unclassified:
            self._listed["annotations-unclassified"].append(f"{unclassified:,} in {path.name}")
        self._listed["annotations-excluded"] += [name for name in new_names if name and is_exclusion(new_names[name])]
        return renamed

    def _classes(self, regions: list[Outline], ignored: list[Geometry], tiles: np.ndarray) -> list[str | None]:
        classed = [(name, shape) for name, shape in regions if name is not None]
        names = {name: code for code, name in enumerate(dict.fromkeys(name for name, _ in classed))}
        codes = np.array([names[name] for name, _ in classed], int)
        # Two empty columns more give every tile a best and a second-best share.
        shares = class_shares([shape for _, shape in classed], codes, len(names) + 2, tiles)
        second, best = np.sort(shares, axis=1)[:, -2:].T
        decided = (best >= self.annotations.min_cover - ROUNDING) & (best - second > ROUNDING)
        choices = np.array([*(name or None for name in names), None], object)
        classes = choices[np.where(decided, shares.argmax(axis=1), -1)]
        if self.annotations.background:
            others = ignored + [shape for name, shape in regions if name is None]
            touched = shares.sum(axis=1) + class_shares(others, np.zeros(len(others), int), 1, tiles)[:, 0]
            classes[touched <= ROUNDING] = self.annotations.background
        return classes.tolist()


def _bounds(slide: Tiles) -> Box | None:
    """The slide's scanned area: from its features or, before it has any, from its file."""
    record = slide.origin.record
    try:
        if slide.files:
            return scanned_bounds(slide.files[0], record, _open_in_child)
        if record is None or not record.source.lower().endswith(SUFFIXES_WITH_BOUNDS):
            return None
        return _open_in_child(*recorded_source(record).files).bounds
    except SlideError as error:
        raise SlidewiseError(
            f"To place its annotations, the scanned area of {slide.origin.id} is needed. {error}"
        ) from error


def _open_in_child(*files: Path) -> "Slide":
    """A slide's description, without its pixels. A crash of its library is then only an error."""
    from slidewise.engine.slides.supervised import SlideReader

    with SlideReader() as reader:
        return reader.open(*files)


def _tile_mask(corners: np.ndarray, tile: tuple[int, int]) -> np.ndarray:
    """(H, W) bool, with a pixel the size of a tile: where the tiles are."""
    columns, rows = np.rint(corners / tile).astype(int).T
    mask = np.zeros((rows.max() + 1, columns.max() + 1), bool)
    mask[rows, columns] = True
    return mask
