"""One unit of work, a slide or a part of a patch folder, and the rules for its id."""

import hashlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slidewise.engine.annotations.regions import SlideRegions
    from slidewise.engine.inputs.remote import RemoteSlide

PATCH_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
# The last ones cannot be read. They are listed so that they are reported, not passed over.
SLIDE_SUFFIXES = (
    *PATCH_SUFFIXES,
    *(".svs", ".btf", ".tf8", ".tf2", ".qptiff", ".ndpi", ".vms", ".vmu", ".mrxs", ".scn", ".bif", ".czi", ".avs"),
    *(".svslide", ".dcm", ".dicom"),
    *(".isyntax", ".i2syntax", ".vsi", ".kfb", ".sdpc", ".mds", ".mdsx", ".lif", ".nd2", ".jp2", ".zvi", ".zarr"),
)
SUFFIXES_WITH_BOUNDS = (".mrxs", ".scn", ".bif")  # their scanned area may lie inside a larger image
SUFFIX = re.compile(rf"(?<=[^/])(\.ome)?({'|'.join(map(re.escape, SLIDE_SUFFIXES))})$", re.IGNORECASE)
STORE_SUFFIX = re.compile(r"\.(h5|json|jpg)/")
MAX_NAME_BYTES = 200  # leaves room for a temporary file's suffix within a file system's 255


@dataclass(frozen=True)
class Source:
    """A slide, or one part of a folder of patches. Each is stored as one file for each encoder."""

    id: str
    path: Path  # a slide's main file, or the folder of the patches
    companions: tuple[Path, ...] = field(default=(), hash=False)  # the other files of a DICOM series or an MRXS
    patches: tuple[str, ...] = ()  # paths below `path`
    patient: str | None = None
    mpp: float | None = None  # from a manifest
    mask: Path | None = None
    problem: str | None = None  # why it fails before any work
    has_mpp_cell: bool = field(default=False, compare=False)  # an empty one withdraws an earlier manifest's value
    origin: Path | str | None = field(default=None, compare=False)  # the folder, manifest, file or URL that was named
    split: str | None = field(default=None, compare=False)  # from a manifest
    label: str | None = field(default=None, compare=False)  # from a manifest
    regions: "SlideRegions | None" = None
    remote: "RemoteSlide | None" = None  # for a URL. `path` then names no file until `Scratch` has fetched the slide

    @property
    def location(self) -> str:
        """Its path, or its URL without credentials."""
        return self.remote.url if self.remote else str(self.path)

    @property
    def files(self) -> tuple[Path, ...]:
        """All the files that it is made of."""
        return tuple(self.path / name for name in self.patches) or (self.path, *self.companions)

    @property
    def spare_id(self) -> str:
        """The name under which it is reported when it cannot have its id."""
        told_apart = os.fsencode(f"{self.path}\0{self.id}\0{self.patient}\0{self.mpp}")
        return f"{self.path.name.lstrip('.')[:40]} ({hashlib.sha256(told_apart).hexdigest()[:8]})"


def part_id(folder_name: str, number: int) -> str:
    """The id of one part of a folder of patches."""
    return f"{folder_name}.part-{number:05d}"


def part_of(slide_id: str) -> str | None:
    """The name of the patch folder, where `slide_id` is that of a part."""
    found = re.fullmatch(r"(.*)\.part-\d{5,}", slide_id, re.DOTALL)
    return found[1] if found else None


def without_suffix(name: str) -> str:
    """Only the format's suffix goes: `case.1.HE.ome.tif` is `case.1.HE`."""
    return SUFFIX.sub("", name)


def ids_in_the_way(slide_id: str) -> list[str]:
    """Those with a file in a store where this one needs a folder: `x` for `x.json/y`."""
    return [slide_id[: found.start()] for found in STORE_SUFFIX.finditer(slide_id)]


def id_problem(slide_id: str) -> str | None:
    """Why `slide_id` cannot name a file inside a store, if it cannot."""
    parts = slide_id.split("/")
    if "\0" in slide_id:
        return "it holds a NUL character"
    if any(part in ("", ".", "..") for part in parts):
        return "it would lead outside its folder in the store"
    if any(part.startswith("._") for part in parts):
        return "a name that starts with ._ is taken for one of macOS's hidden files"
    if any(len(part.encode(errors="replace")) > MAX_NAME_BYTES for part in parts):
        return f"a part of it is longer than {MAX_NAME_BYTES} bytes"
    return None
