"""One unit of work, a slide or a part of a patch folder, and the rules for its id."""

import re
from dataclasses import dataclass
from pathlib import Path

PATCH_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
# The last ones cannot be read. They are listed so that they are reported, not passed over.
SLIDE_SUFFIXES = (
    *PATCH_SUFFIXES,
    *(".svs", ".btf", ".tf8", ".tf2", ".qptiff", ".ndpi", ".vms", ".vmu", ".mrxs", ".scn", ".bif", ".czi", ".avs"),
    *(".svslide", ".dcm", ".dicom"),
    *(".isyntax", ".i2syntax", ".vsi", ".kfb", ".sdpc", ".mds", ".mdsx", ".lif", ".nd2", ".jp2", ".zvi", ".zarr"),
)
SUFFIX = re.compile(rf"(?<=[^/])(\.ome)?({'|'.join(map(re.escape, SLIDE_SUFFIXES))})$", re.IGNORECASE)
MAX_NAME_BYTES = 200  # leaves room for a temporary file's suffix within a file system's 255


@dataclass(frozen=True)
class Source:
    id: str
    path: Path  # a slide's main file, or the folder of the patches
    companions: tuple[Path, ...] = ()  # the other files of a DICOM series or an MRXS
    patches: tuple[str, ...] = ()  # paths below `path`
    patient: str | None = None
    mpp: float | None = None  # from a manifest
    mask: Path | None = None
    problem: str | None = None  # why it fails before any work

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(self.path / name for name in self.patches) or (self.path, *self.companions)


def without_suffix(name: str) -> str:
    """Only the format's suffix goes: `case.1.HE.ome.tif` is `case.1.HE`."""
    return SUFFIX.sub("", name)


def id_problem(slide_id: str) -> str | None:
    """Why `slide_id` cannot name a file inside a store, if it cannot."""
    parts = slide_id.split("/")
    if "\0" in slide_id or any(part in ("", ".", "..") for part in parts):
        return "it would lead outside its folder in the store"
    if any(len(part.encode(errors="replace")) > MAX_NAME_BYTES for part in parts):
        return f"a part of it is longer than {MAX_NAME_BYTES} bytes"
    return None
