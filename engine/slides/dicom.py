"""DICOM series. Common frames are read as stored tiles, and wsidicom reads the rest."""

from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

import numpy as np
import pydicom
from pydicom import uid

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.progress import Notice
from slidewise.engine.slides.base import (
    XY,
    Level,
    Slide,
    have_same_shape,
    is_dicom,
)
from slidewise.engine.slides.dicom_files import (
    Instance,
    IrregularFramesError,
    check_instance,
    first_item,
    frame_extents,
    frame_places,
    is_plain_rgb,
)
from slidewise.engine.slides.libraries import quiet_parsers
from slidewise.engine.slides.planes import plane_warnings
from slidewise.engine.slides.stored import CodedLevel, Extents, StoredLevel, most
from slidewise.kernels import jpeg2000

JPEG2000 = (uid.JPEG2000, uid.JPEG2000Lossless, uid.HTJ2K, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL)
CODECS: dict[str, Literal["jpeg", "jpeg2000"]] = {uid.JPEGBaseline8Bit: "jpeg", **dict.fromkeys(JPEG2000, "jpeg2000")}


@dataclass(eq=False)
class UncompressedLevel(StoredLevel):
    """Frames of plain RGB bytes."""

    def decode(self, index: int) -> np.ndarray:
        return np.frombuffer(self.extents[index], np.uint8).reshape(self.chunk_height, self.chunk_width, 3).copy()


def series_of(path: Path) -> str:
    """What the files of one slide share. A file too damaged to say is a slide by itself, and fails as one."""
    try:
        with quiet_parsers:
            header = pydicom.dcmread(path, stop_before_pixels=True, specific_tags=["SeriesInstanceUID"])
            return str(header.SeriesInstanceUID)
    except Exception:
        return str(path)


def series_in(folder: Path) -> dict[str, list[Path]]:
    """The DICOM files in a folder, by series."""
    return _series_in(folder, folder.stat().st_mtime_ns)


@lru_cache(maxsize=8)
def _series_in(folder: Path, changed_ns: int) -> dict[str, list[Path]]:
    series = defaultdict(list)
    for path in sorted(folder.iterdir()):
        with suppress(OSError):
            if not path.name.startswith(".") and path.name != "DICOMDIR" and path.is_file() and is_dicom(path):
                series[series_of(path)].append(path)
    return dict(series)


def open_dicom(files: tuple[Path, ...], resources: ExitStack) -> Slide:
    """Open a series from all of its files, or from one, in which case the others are looked for beside it."""
    path = files[0]
    if len(files) == 1:
        series = series_in(path.absolute().parent).get(series_of(path), [])
        if path.absolute() in series:
            files = tuple(series)
    by_size = pyramid_files(files, resources)
    base = by_size[0][0]
    levels: list[Level] = []
    doubts: list[str] = []
    for instances in by_size:
        downsample = level_factor(instances[0], base)
        if downsample is None:
            doubts.append(Notice("unused-images", f"{instances[0].path.name} shows another area, and was not used"))
            continue
        try:
            level, notices = open_level(instances, resources)
        except IrregularFramesError:
            from slidewise.engine.slides.vendors import open_vendor

            planes = base.header.get("TotalPixelMatrixFocalPlanes") or 1
            return replace(open_vendor(path, resources), doubts=plane_warnings(planes, None))
        if instances[0] is base:
            doubts += notices
        levels.append(replace(level, downsample=downsample))
    profile = first_item(base.header, "OpticalPathSequence").get("ICCProfile") or None
    return Slide(path, "dicom", levels, base.scale, profile, doubts)


def pyramid_files(files: tuple[Path, ...], resources: ExitStack) -> list[list[Instance]]:
    """The files of each level, finest first. Labels, overviews, thumbnails and second copies are left out."""
    by_size: dict[tuple[int, int], dict[str, Instance]] = defaultdict(dict)
    for path in files:
        file = resources.enter_context(path.open("rb"))
        header = pydicom.dcmread(file, stop_before_pixels=True)
        if not file.peek(1):
            raise SlideError(f"it is truncated, or DICOM without an image: {path.name} has no pixels")
        if header.get("SOPClassUID") != uid.VLWholeSlideMicroscopyImageStorage:
            raise SlideError("it is DICOM, but not a whole-slide image")
        if not header.get("ImageType"):
            raise SlideError(
                f"{path.name} has no ImageType, which tells the specimen from its label. "
                "If it was removed to anonymise the slide, export the slide again and keep that attribute"
            )
        if "VOLUME" in header.ImageType:
            instance = Instance(path, file, header)
            check_instance(instance)
            by_size[instance.size].setdefault(header.get("SOPInstanceUID") or str(path), instance)
    if not by_size:
        raise SlideError("it holds only a label, overview or thumbnail: no file of the series has ImageType VOLUME")
    return [list(by_size[size].values()) for size in sorted(by_size, reverse=True)]


def level_factor(instance: Instance, base: Instance) -> XY | None:
    """Level-0 pixels per pixel. None where the file does not show the area that level 0 does."""
    by_size = (base.size[0] / instance.size[0], base.size[1] / instance.size[1])
    own_mpp = instance.scale.mpp
    base_mpp = base.scale.mpp
    if own_mpp is None or base_mpp is None or (own_mpp == base_mpp and instance is not base):
        return by_size if have_same_shape(instance.size, base.size) else None  # the spacing says nothing of the level
    by_spacing = np.divide(own_mpp, base_mpp)
    excess_px = np.array(instance.size) - base.size / by_spacing
    if have_same_shape(instance.size, base.size) and (abs(excess_px) <= 1 + 0.005 * np.array(instance.size)).all():
        return by_size
    is_padded = (excess_px > -1).all() and (excess_px < 2 * max(instance.header.Columns, instance.header.Rows)).all()
    return (round(by_spacing.item(0), 4), round(by_spacing.item(1), 4)) if is_padded else None


def open_level(instances: list[Instance], resources: ExitStack) -> tuple[Level, list[str]]:
    """The level that the files hold, and what the user should know of it."""
    first = instances[0]
    places = [frame_places(instance) for instance in instances]
    listed = sum(instance.frames for instance in instances)
    needed = first.grid[0] * first.grid[1] if first.is_full else 1
    if listed < needed or len(instances) < (first.header.get("InConcatenationTotalNumber") or 1):
        raise SlideError(f"it is incomplete: a file that continues {first.path.name} is missing")
    extents = [frame_extents(instance) for instance in instances]

    header = first.header
    codec = CODECS.get(header.file_meta.TransferSyntaxUID)
    colours = header.PhotometricInterpretation
    is_one_plane = len(instances) == 1 and len(np.unique(places[0])) == first.frames
    if not is_one_plane or extents[0] is None or (codec is None and not is_plain_rgb(header)):
        from slidewise.engine.slides.dicom_frames import open_frames  # wsidicom takes half a second

        return open_frames([instance.path for instance in instances], codec, resources)

    table = np.zeros((2, first.grid[0] * first.grid[1]), np.int64)
    table[:, places[0]] = extents[0].offsets, extents[0].lengths
    geometry = (*first.size, header.Columns, header.Rows, (1.0, 1.0))
    stored = Extents(first.file.fileno(), table[0], table[1])
    if codec is None:
        return UncompressedLevel(*geometry, stored), []
    if codec == "jpeg2000" and says_jpeg2000_gives_rgb(colours, stored):
        return CodedLevel(*geometry, stored, codec, ycbcr=False), []
    return CodedLevel(*geometry, stored, codec, colours.startswith("YBR")).with_true_colours(), []


def says_jpeg2000_gives_rgb(colours: str, frames: Extents) -> bool:
    """Whether the tag and the frames agree that they decode to RGB, which spares decoding some to see."""
    if colours in ("YBR_ICT", "YBR_RCT"):
        return most([frames.head(index) for index in frames.witnesses()], jpeg2000.transforms_colour)
    return not colours.startswith("YBR")
