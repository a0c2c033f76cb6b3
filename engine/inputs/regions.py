"""Give each slide its file in the folder of `--regions`."""

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from slidewise.engine.annotations.reader import ANNOTATION_SUFFIXES, annotation_files
from slidewise.engine.annotations.regions import SlideRegions, check_classes_occur
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import some
from slidewise.engine.inputs.names import Names
from slidewise.engine.inputs.source import Source


def with_regions(sources: list[Source], folder: Path, classes: tuple[str, ...]) -> list[Source]:
    """The sources with their regions. A slide that has no file, or several, is refused.

    A file names its slide as a table's row does: by its id, the last parts of its id, or its TCGA barcode.
    """
    if not os.path.isdir(folder):  # noqa: PTH112 - pathlib raises where access is denied
        raise SlidewiseError(f"The folder of regions {folder} does not exist, or is out of reach.")
    listed = list(annotation_files(folder.absolute()))
    names = Names(source.id for source in sources if not source.patches)
    files = defaultdict(list)
    for name, path in listed:
        with suppress(SlidewiseError):  # a name that fits several slides belongs to none of them
            files[names.find(name, str(path))].append(path)

    placed = []
    for source in sources:
        if source.patches or source.problem:
            placed.append(source)
            continue
        found = files[source.id]
        if len(found) == 1:
            source = replace(source, regions=SlideRegions(found[0], classes))
        elif found:
            source = replace(source, problem=f"it has several files of regions: {some(found)}")
        else:
            expected = f"{folder / source.id} with one of {', '.join(ANNOTATION_SUFFIXES)}"
            source = replace(source, problem=f"it has no file of regions: expected {expected}")
        placed.append(source)
    if any(source.regions for source in placed):
        check_classes_occur(classes, (path for _, path in listed))
    return placed
