"""A slide's annotations, read and placed as the probes do, as outlines for the page."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import shapely

from slidewise.engine.annotations.classes import UNGROUPED
from slidewise.engine.annotations.placing import place
from slidewise.engine.annotations.reader import read_annotations
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Notice, Observer
from slidewise.engine.core.text import as_utf8, some
from slidewise.engine.store.sources import scanned_bounds
from slidewise.probes.cohort.annotations import NO_CLASS, SUMMARIES, Annotations
from slidewise.probes.cohort.classes import ClassMap
from slidewise.viewer.catalog import Catalog, Entry
from slidewise.viewer.pictures import Pictures

TOLERANCE_PX = 1.0  # an outline is drawn within this of its place
MAX_POINTS = 1_000_000


class SlideAnnotations:
    """The annotation files of a store's slides. A file is read each time that its slide is opened.

    Args:
        catalog: The slides, and the options that rename or drop classes.
        folder: The annotations, with a file for each slide.
        classes: Classes that already have a colour, in order, such as those of a probe.
        observer: Hears of files that match no slide.
    """

    def __init__(self, catalog: Catalog, folder: str | Path, classes: Sequence[str], observer: Observer) -> None:
        self._files, unmatched = Annotations(folder).files(catalog.scan())
        self._classes = ClassMap(catalog.options)
        self._numbers = {name: number for number, name in enumerate(classes)}  # a class's colour, on every slide
        self._lock = Lock()
        if unmatched:
            code = "annotations-unmatched"
            observer.warn(Notice(code, f"{SUMMARIES[code]}: {some(unmatched)}."))

    def outlines(self, entry: Entry, pictures: Pictures) -> dict[str, Any]:
        """Each class with its rings, which are lists of level-0 x, y. The `notes` say what is doubtful."""
        path = self._files.get(as_utf8(entry.record.id))
        if path is None:
            return {"classes": [], "notes": ["This slide has no annotations."]}
        try:
            file = read_annotations(path)
            if entry.stored is None:
                slide = pictures.reader.open(*pictures.sources.open(entry).files.paths)
                size = (slide.width, slide.height)
                bounds = slide.bounds
            else:
                size = entry.size
                bounds = scanned_bounds(entry.features, entry.record, pictures.reader.open)
            outlines, warnings = place(file, size, bounds)
        except SlidewiseError as error:
            return {"classes": [], "notes": [str(error)]}

        shapes = shapely.simplify(np.array([outline.shape for outline in outlines], object), TOLERANCE_PX)
        if shapely.get_num_coordinates(shapes).sum() > MAX_POINTS:
            return {"classes": [], "notes": [f"{path.name} has more than {MAX_POINTS:,} points, too many to draw."]}
        rings = defaultdict(list)
        for outline, shape in zip(outlines, shapes, strict=True):
            name = self._classes.apply(NO_CLASS if outline.name in (None, UNGROUPED) else outline.name)
            if name is not None:
                for ring in shapely.get_rings(shapely.get_parts(shape)):
                    rings[name].append(shapely.get_coordinates(ring).round(1).tolist())
        classes = [{"name": name, "number": self._number(name), "rings": rings[name]} for name in sorted(rings)]
        notes = [f"{warning}." for warning in warnings]
        if file.passed_over:
            notes.append(f"{file.passed_over:,} point(s), line(s) or cell(s) are not drawn.")
        return {"classes": classes, "notes": notes}

    def _number(self, name: str) -> int:
        with self._lock:
            return self._numbers.setdefault(name, len(self._numbers))
