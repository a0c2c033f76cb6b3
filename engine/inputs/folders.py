"""Find the slides and patches in a folder."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from PIL import Image
from tifffile import TiffFile

from slidewise.engine.errors import cause
from slidewise.engine.inputs.source import PATCH_SUFFIXES, SLIDE_SUFFIXES, Source, without_suffix
from slidewise.engine.scale import is_believable
from slidewise.engine.settings import InputKind
from slidewise.engine.slides.dicom import is_dicom, series_of
from slidewise.engine.slides.images import FORMATS, image_scale
from slidewise.engine.slides.tiff_scale import base_scale

MAX_PATCH_SIDE_PX = 2048
PATCHES_A_PART = 2048
ALWAYS_PATCHES = (".png", ".jpg", ".jpeg")
SIDECAR_SUFFIXES = (".xml", ".json", ".geojson", ".txt", ".csv", ".tsv", ".xlsx", ".md", ".ini", ".dat", ".h5", ".pt")


@dataclass
class Finder:
    """Walks inputs, and remembers what it passed over and which DICOM files belong together."""

    kind: InputKind = "auto"
    skip: Collection[Path] = ()  # folders that hold no inputs: the store, the masks
    ignored: Counter[str] = field(default_factory=Counter)  # files that are no images, by suffix

    def __post_init__(self) -> None:
        self._series = cache(dicom_series)

    def in_folder(self, root: Path) -> list[Source]:
        sources, images = [], []
        for path, problem in self._walk(root, {root.resolve(), *(folder.resolve() for folder in self.skip)}):
            if problem is not None:
                sources.append(
                    Source(path.relative_to(root).as_posix() if path != root else root.name, path, problem=problem)
                )
            elif path.suffix.lower() in PATCH_SUFFIXES:
                images.append(path)
            else:
                sources.append(self.slide(path, root))
        patches = self._patches_among(images, alone=not sources)
        sources += (self.slide(path, root) for path in sorted(set(images).difference(patches)))
        return list(dict.fromkeys(sources)) + patch_parts(root, root.name, patches)

    def file(self, path: Path) -> Source:
        if path.suffix.lower() in PATCH_SUFFIXES and self._patches_among([path], alone=False):
            return Source(without_suffix(path.name), path.parent, patches=(path.name,))
        return self.slide(path, path.parent)

    def slide(self, path: Path, root: Path) -> Source:
        """The slide that `path` is, or is a part of, with its id below `root`."""
        companions: list[Path] = []
        named = path
        if path.suffix.lower() == ".mrxs":
            companions = sorted(
                file for file in path.with_suffix("").glob("*") if file.suffix.lower() in (".dat", ".ini")
            )
        elif may_be_dicom(path) and (files := (folder := self._series(path.parent)).get(path)):
            path, *companions = files
            named = path.parent if companions and len(files) == len(folder) else path
        name = named.relative_to(root).as_posix() if named != root else root.name
        return Source(without_suffix(name), path, tuple(companions))

    def _patches_among(self, images: list[Path], alone: bool) -> list[Path]:
        if self.kind != "auto":
            return images if self.kind == "patches" else []
        verdicts = {path: looks_like_patch(path) for path in images}
        if alone and False not in verdicts.values() and True in verdicts.values():
            return images  # an unreadable one among patches is a broken patch, not a reason to take all for slides
        return [path for path, verdict in verdicts.items() if verdict and path.suffix.lower() in ALWAYS_PATCHES]

    def _walk(self, folder: Path, visited: set[Path]) -> Iterator[tuple[Path, str | None]]:
        """Images in order of name, and folders that cannot be listed with the reason. Links are followed once."""
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            yield folder, f"the folder cannot be listed: {cause(error)}"
            return
        names = {entry.name.lower() for entry in entries}
        has_vms = any(name.endswith((".vms", ".vmu")) for name in names)  # whose JPEGs are its own pieces
        for entry in entries:
            path, suffix = folder / entry.name, Path(entry.name).suffix.lower()
            if entry.name.startswith(".") or entry.name == "__MACOSX":
                continue
            if entry.is_dir() and suffix != ".zarr":
                if f"{entry.name.lower()}.mrxs" in names or (real := path.resolve()) in visited or is_store(path):
                    continue
                visited.add(real)
                if (path / "Slidedat.ini").exists():
                    yield path, f"it is the data folder of an MRXS slide, and {entry.name}.mrxs is not beside it"
                else:
                    yield from self._walk(path, visited)
            elif (suffix in SLIDE_SUFFIXES and not (has_vms and suffix == ".jpg")) or may_be_dicom(path):
                yield path, None
            else:
                self.ignored[suffix or entry.name] += 1


def is_store(folder: Path) -> bool:
    """Its overlays are no patches."""
    return (folder / "records").is_dir() and (folder / "overlays").is_dir()


def may_be_dicom(path: Path) -> bool:
    """DICOM files often have no suffix, or a number for one."""
    suffix = path.suffix.lower()
    if suffix in (".dcm", ".dicom"):
        return True
    known = suffix in SLIDE_SUFFIXES or suffix in SIDECAR_SUFFIXES or path.name == "DICOMDIR"
    return not known and path.is_file() and os.access(path, os.R_OK) and is_dicom(path)


def dicom_series(folder: Path) -> dict[Path, list[Path]]:
    """For each DICOM file in `folder`, all the files of its series."""
    series = defaultdict(list)
    for path in sorted(folder.glob("[!.]*")):
        if may_be_dicom(path):
            series[series_of(path)].append(path)
    return {path: files for files in series.values() for path in files}


def looks_like_patch(path: Path) -> bool | None:
    """Small, untiled and without a scale. None where the header cannot be read."""
    try:
        if path.suffix.lower() in (".tif", ".tiff"):
            with TiffFile(path) as file:
                page = file.pages.first
                if page.is_tiled or len(file.pages) > 1:
                    return False
                size, scale = (page.imagewidth, page.imagelength), base_scale(page)
        else:
            with Image.open(path, formats=FORMATS) as image:
                size, scale = image.size, image_scale(image)
    except Exception:  # its reader names the cause when its turn comes
        return None
    return max(size) <= MAX_PATCH_SIDE_PX and not is_believable(scale)


def patch_parts(root: Path, name: str, patches: list[Path]) -> list[Source]:
    below = [path.relative_to(root).as_posix() for path in patches]
    return [
        Source(f"{name}.part-{number:05d}", root, patches=tuple(below[start : start + PATCHES_A_PART]))
        for number, start in enumerate(range(0, len(below), PATCHES_A_PART))
    ]
