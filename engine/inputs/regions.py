"""Give each slide its file in the folder of `--regions`."""

import os
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path, PurePosixPath

from slidewise.engine.annotations.reader import ANNOTATION_SUFFIXES, annotation_files
from slidewise.engine.annotations.regions import SlideRegions, check_classes_occur
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import some
from slidewise.engine.inputs.source import Source, without_suffix


def with_regions(sources: list[Source], folder: Path, classes: tuple[str, ...]) -> list[Source]:
    """The sources with their regions. A slide that has no file, or several, is refused.

    A file is named by the slide's id, or by the last part of that id where no other slide shares it.
    """
    if not os.path.isdir(folder):  # noqa: PTH112 - pathlib raises where access is denied
        raise SlidewiseError(f"The folder of regions {folder} does not exist, or is out of reach.")
    files = defaultdict(list)
    for name, path in annotation_files(folder.absolute()):
        files[without_suffix(name)].append(path)
    last_parts = Counter(PurePosixPath(source.id).name for source in sources)

    placed = []
    for source in sources:
        if source.patches or source.problem:
            placed.append(source)
            continue
        last_part = PurePosixPath(source.id).name
        found = files[source.id] or (files[last_part] if last_parts[last_part] == 1 else [])
        if len(found) == 1:
            source = replace(source, regions=SlideRegions(found[0], classes))
        elif found:
            source = replace(source, problem=f"it has several files of regions: {some(found)}")
        else:
            expected = f"{folder / source.id} with one of {', '.join(ANNOTATION_SUFFIXES)}"
            source = replace(source, problem=f"it has no file of regions: expected {expected}")
        placed.append(source)
    if any(source.regions for source in placed):
        check_classes_occur(classes, (path for paths in files.values() for path in paths))
    return placed
