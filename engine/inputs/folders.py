"""Find the slides and patches in a folder."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from slidewise.engine.core.errors import cause
from slidewise.engine.core.settings import InputKind
from slidewise.engine.inputs.source import PATCH_SUFFIXES, SLIDE_SUFFIXES, Source, part_id, without_suffix
from slidewise.engine.slides.base import is_dicom
from slidewise.engine.slides.libraries import quiet_parsers
from slidewise.engine.slides.zarr_files import is_zarr
from slidewise.engine.tissue.scale import is_believable

MAX_PATCH_SIDE_PX = 2048
PATCHES_A_PART = 2048
STORE_FOLDERS = ("records", "overlays")  # a store among the inputs: its overlays are no patches
ALWAYS_PATCHES = (".png", ".jpg", ".jpeg")
SIDECAR_SUFFIXES = (
    ".xml",
    ".json",
    ".geojson",
    ".annotations",
    ".txt",
    ".csv",
    ".tsv",
    ".xlsx",
    ".md",
    ".ini",
    ".dat",
    ".h5",
    ".pt",
)


@dataclass
class Finder:
    """Walks inputs, and remembers what it passed over and which DICOM files belong together."""

    kind: InputKind = "auto"
    skip: Collection[Path] = ()  # folders that hold no inputs
    masks: Path | None = None
    ignored: Counter[str] = field(default_factory=Counter)  # files that are no images, by suffix

    def __post_init__(self) -> None:
        self._series = cache(dicom_series)

    def in_folder(self, root: Path) -> list[Source]:
        """The slides below `root` in order of id, then the parts that its patches make."""
        if is_zarr(root):
            return [self.slide(root, root.parent)]
        sources = []
        images = []
        masks = self.masks and self.masks.resolve()
        beside = masks == root.resolve()  # the masks lie beside their slides
        visited = {root.resolve(), *(folder.resolve() for folder in self.skip), *([masks] if masks else [])}
        for path, problem in self._walk(root, visited):
            if beside and path.suffix in (".png", ".bmp"):
                continue
            if problem is not None:
                sources.append(
                    Source(path.relative_to(root).as_posix() if path != root else root.name, path, problem=problem)
                )
            elif path.suffix.lower() in PATCH_SUFFIXES:
                images.append(path)
            elif self._files_of_series(path)[:1] in ([], [path]):  # a series is named once, by its first file
                sources.append(self.slide(path, root))
        patches = self._patches_among(images, alone=not sources)
        sources += (self.slide(path, root) for path in set(images).difference(patches))
        return sorted(sources, key=lambda source: source.id) + patch_parts(root, root.name, patches)

    def file(self, path: Path) -> Source:
        """The slide or the single patch that the user named."""
        if path.suffix.lower() in PATCH_SUFFIXES and self._patches_among([path], alone=False):
            return Source(without_suffix(path.name), path.parent, patches=(path.name,))
        return self.slide(path, path.parent)

    def slide(self, path: Path, root: Path) -> Source:
        """The slide that `path` is, or is a part of, with its id below `root`."""
        companions: list[Path] = []
        named = path
        files = self._files_of_series(path)
        if path.suffix.lower() == ".mrxs":
            companions = [file for file in listing(path.with_suffix("")) if file.suffix.lower() in (".dat", ".ini")]
        elif files:
            path, *companions = files
            named = path.parent if companions and len(files) == len(self._series(path.parent)) else path
        name = named.relative_to(root).as_posix() if named != root else root.name
        return Source(without_suffix(name), path, tuple(companions))

    def _files_of_series(self, path: Path) -> list[Path]:
        return self._series(path.parent).get(path, []) if may_be_dicom(path) else []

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
        if "slidedat.ini" in names:
            yield folder, f"it is the data folder of an MRXS slide, and {folder.name}.mrxs is not beside it"
            return
        has_vms = any(name.endswith((".vms", ".vmu")) for name in names)  # whose JPEGs are its own pieces
        hidden = {"__MACOSX"}
        if names.issuperset(STORE_FOLDERS):
            hidden.update(STORE_FOLDERS)
        for entry in entries:
            if entry.name.startswith(".") or entry.name in hidden:
                continue
            path = folder / entry.name
            suffix = path.suffix.lower()
            if is_folder(entry):
                real = path.resolve()
                if is_zarr(path):
                    yield path, None
                elif f"{entry.name.lower()}.mrxs" not in names and real not in visited:
                    visited.add(real)
                    yield from self._walk(path, visited)
            elif (suffix in SLIDE_SUFFIXES and not (has_vms and suffix == ".jpg")) or may_be_dicom(path):
                yield path, None
            else:
                self.ignored[suffix or entry.name] += 1


def listing(folder: Path) -> list[Path]:
    """A folder's entries. One that is missing or out of reach has none, so that its slide fails alone, later."""
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def is_folder(entry: os.DirEntry) -> bool:
    """Whether the entry is a folder, or a link that leads to one."""
    try:
        return entry.is_dir()
    except OSError:  # a link that leads round in a circle, or out of reach
        return False


def may_be_dicom(path: Path) -> bool:
    """DICOM files often have no suffix, or a number for one."""
    suffix = path.suffix.lower()
    if suffix in (".dcm", ".dicom"):
        return True
    known = suffix in SLIDE_SUFFIXES or suffix in SIDECAR_SUFFIXES or path.name == "DICOMDIR"
    return not known and os.access(path, os.R_OK) and path.is_file() and is_dicom(path)


def dicom_series(folder: Path) -> dict[Path, list[Path]]:
    """For each DICOM file in `folder`, all the files of its series."""
    series = defaultdict(list)
    for path in listing(folder):
        if not path.name.startswith(".") and may_be_dicom(path):
            from slidewise.engine.slides.dicom import series_of  # pydicom takes a tenth of a second

            series[series_of(path)].append(path)
    return {path: files for files in series.values() for path in files}


def looks_like_patch(path: Path) -> bool | None:
    """Whether an image is small, untiled and without a scale. None where the header cannot be read."""
    from tifffile import TiffFile  # the readers are slow to import, and most callers have no small images

    from slidewise.engine.slides.images import image_scale, open_picture
    from slidewise.engine.slides.tiff_directories import check_directories
    from slidewise.engine.slides.tiff_scale import base_scale

    try:
        if path.suffix.lower() in (".tif", ".tiff"):
            check_directories(path)
            with quiet_parsers, TiffFile(path) as file:
                page = file.pages.first
                if page.is_tiled or len(file.pages) > 1:
                    return False
                size = (page.imagewidth, page.imagelength)
                scale = base_scale(page)
        else:
            with open_picture(path) as image:
                size = image.size
                scale = image_scale(image)
    except Exception:  # its reader names the cause when its turn comes
        return None
    return max(size) <= MAX_PATCH_SIDE_PX and not is_believable(scale)


def patch_parts(root: Path, name: str, patches: list[Path]) -> list[Source]:
    """The patches below `root` as the numbered parts of a folder called `name`."""
    below = ["/".join(path.parts[len(root.parts) :]) for path in patches]
    return [Source(part_id(name, number), root, patches=part) for number, part in enumerate(split_into_parts(below))]


def split_into_parts(patches: list[str]) -> list[tuple[str, ...]]:
    """The patches in order, in groups that are each stored as one file."""
    return [tuple(patches[start : start + PATCHES_A_PART]) for start in range(0, len(patches), PATCHES_A_PART)]
