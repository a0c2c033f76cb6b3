"""Turn the inputs of a command into sources, each with an id of its own or the reason why it has none."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.settings import InputKind
from slidewise.engine.core.tables import is_table_file
from slidewise.engine.core.text import counted
from slidewise.engine.core.urls import is_url, public_url
from slidewise.engine.core.validation import check_choice
from slidewise.engine.inputs.buckets import BucketFinder
from slidewise.engine.inputs.folders import Finder
from slidewise.engine.inputs.manifest import absolute, read_manifest
from slidewise.engine.inputs.regions import with_regions
from slidewise.engine.inputs.source import Source, id_problem
from slidewise.engine.tissue.masks import MASK_SUFFIXES

Inputs = str | Path | Iterable[str | Path]


@dataclass(frozen=True)
class Collected:
    """What a command's inputs turned out to hold."""

    sources: list[Source]
    notes: list[str]  # what was taken for what, and what was passed over


def collect(
    inputs: Inputs,
    kind: InputKind = "auto",
    masks: str | Path | None = None,
    skip: Collection[Path] = (),
    regions: str | Path | None = None,
    region_classes: tuple[str, ...] | None = None,
    urls: bool = False,
) -> Collected:
    """List the sources in a command's inputs.

    Args:
        inputs: One or more slides, folders of slides or of patches, or manifest tables.
        kind: Whether small plain images are `slides` or `patches`. `auto` decides by their headers.
        masks: A folder of tissue masks, named by slide id.
        skip: Folders among the inputs that are to be passed over.
        regions: A folder of annotations, named by slide id.
        region_classes: The classes of annotation that count as regions. By default, all do.
        urls: Whether the caller can fetch slides, with `Scratch`. If not, URLs are refused before anyone is asked.
    """
    check_choice("kind", kind, InputKind)
    masks = None if masks is None else user_path(masks)
    if masks is not None and not os.path.isdir(masks):  # noqa: PTH112 - pathlib raises where access is denied
        raise SlidewiseError(f"The folder of masks {masks} does not exist, or is out of reach.")
    finder = Finder(kind, skip, masks)
    buckets = BucketFinder(kind, finder.ignored, urls)
    sources: list[Source] = []
    notes = []
    if isinstance(inputs, str | Path):
        inputs = [inputs]
    for given in inputs:
        if is_url(given):
            url = str(given)
            if is_table_file(Path(public_url(url))):
                found, remarks = read_manifest(url, finder, buckets)
                notes += remarks
            else:
                found = buckets.named(url)
            sources += (replace(source, origin=public_url(url).rstrip("/")) for source in found)
            continue
        path = absolute(os.path.expanduser(given))  # noqa: PTH111 - a file may be named ~old.svs
        if not str(given) or not os.access(path, os.F_OK):
            raise SlidewiseError(f"{str(given)!r} does not exist, or is out of reach.")
        if path.is_dir():
            found = finder.in_folder(path)
            if not found:
                raise SlidewiseError(f"{given} holds no slides and no patch images.")
        elif is_table_file(path):
            found, remarks = read_manifest(path, finder, buckets)
            notes += remarks
        else:
            found = [finder.file(path)]
        sources += (replace(source, origin=path) for source in found)
    if not sources:
        raise SlidewiseError("No input was given.")

    sources = with_unique_ids(list(dict.fromkeys(sources)))
    if masks is not None:
        sources = [source if source.patches or source.problem else with_mask(source, masks) for source in sources]
    if regions is not None:
        sources = with_regions(sources, user_path(regions), region_classes or ())
    if finder.ignored:
        kinds = ", ".join(f"{count} {suffix}" for suffix, count in finder.ignored.most_common(6))
        notes.append(f"Passed over, as not images: {kinds}{', ...' if len(finder.ignored) > 6 else ''}.")
    if buckets.pictures:
        pictures = counted(len(buckets.pictures), "plain picture")
        notes.append(f"Passed over {pictures} in a bucket, such as {min(buckets.pictures)}. --as slides takes them.")
    return Collected(sources, [summary(sources), *notes])


def summary(sources: list[Source]) -> str:
    """A sentence that says how many slides and patches were found."""
    slides = sum(not source.patches for source in sources)
    patches = sum(len(source.patches) for source in sources)
    found = []
    if slides:
        found.append(counted(slides, "slide"))
    if patches:
        found.append(f"{counted(patches, 'patch image')}, taken as they are")
    return f"Found {' and '.join(found)}."


def with_unique_ids(sources: list[Source]) -> list[Source]:
    """Sources that would share an id, or have no usable one, are refused under a name that tells them apart."""
    by_id = defaultdict(list)
    for source in sources:
        by_id[source.id].append(source)
    unique = []
    for slide_id, rivals in by_id.items():
        problem = id_problem(slide_id)
        if problem:
            problem = f"its name cannot be an id, since {problem}; give it a slide_id in a manifest"
        elif len(rivals) > 1:
            names = ", ".join(rival.location for rival in rivals[:4])
            problem = (
                f"{len(rivals)} inputs would share the id {slide_id} ({names}); rename them, or give ids in a manifest"
            )
        if problem:
            suffixes = Counter(rival.path.suffix for rival in rivals)
            rivals = [replace(rival, id=refused_id(rival, suffixes, by_id), problem=problem) for rival in rivals]
        unique += rivals
    return unique


def refused_id(source: Source, suffixes: Counter[str], taken: Collection[str]) -> str:
    """Its id with the suffix left on, where that tells it from its rivals."""
    name = source.id + source.path.suffix
    return source.spare_id if suffixes[source.path.suffix] > 1 or name in taken or id_problem(name) else name


def with_mask(source: Source, folder: Path) -> Source:
    """The source with its mask from `folder`, or with the problem that it has none or several."""
    names = (absolute(folder) / (source.id + suffix) for suffix in MASK_SUFFIXES)
    found = [path for path in names if path != source.path and os.access(path, os.F_OK)]
    if len(found) == 1:
        return replace(source, mask=found[0])
    expected = f"{folder / source.id} with one of {', '.join(MASK_SUFFIXES)}"
    has = counted(len(found), "mask") if found else "no mask"
    return replace(source, problem=f"it has {has}: expected {expected}")
