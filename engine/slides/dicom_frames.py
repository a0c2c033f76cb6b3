"""DICOM levels that wsidicom reads: JPEG XL and other rare codecs, z-stacks, and levels split over several files."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
from wsidicom.config import Settings, use_settings
from wsidicom.errors import WsiDicomNotFoundError
from wsidicom.file import WsiDicomFileSource
from wsidicom.geometry import Point
from wsidicom.instance import WsiDicomImageData

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.progress import Notice
from slidewise.engine.slides.base import Level, unreadable
from slidewise.engine.slides.colours import holds_ycbcr
from slidewise.engine.slides.planes import default_plane, plane_warnings
from slidewise.engine.slides.stored import jpeg2000_is_ycbcr, jpeg_is_ycbcr, spread
from slidewise.kernels import jpeg, jpeg2000

NO_CACHES = Settings(decoded_frame_cache_size=0, encoded_frame_cache_size=0)  # callers keep what they need again

Plane = tuple[WsiDicomImageData, float]  # the frames of one or more files, and a depth of focus among them


@dataclass(eq=False)
class FramesLevel(Level):
    """wsidicom finds each frame. JPEG and JPEG 2000 go to our own decoders, which are strict and mend colour tags."""

    # Nearest to the default plane first. A scanner that follows the tissue's focus gives each frame its own depth.
    planes: list[Plane]
    optical_path: str
    codec: str | None
    ycbcr: bool

    def is_absent(self, index: int) -> bool:
        return self._plane_of(index) is None

    def stream(self, index: int) -> bytes:
        """A frame that is not absent, as it is stored."""
        plane = self._plane_of(index)
        assert plane is not None
        frames, depth = plane
        try:
            return frames.get_encoded_tile(self._point(index), depth, self.optical_path)
        except OSError as error:  # a fault of the disk fails the slide, not a tile
            raise unreadable(error) from error

    def decode(self, index: int) -> np.ndarray:
        stream = self.stream(index)
        if self.codec == "jpeg":
            return jpeg.decode(jpeg.header(None, self.ycbcr) + jpeg.body(stream), self.chunk_px)
        if self.codec == "jpeg2000":
            return jpeg2000.decode(stream, self.ycbcr, self.chunk_px)
        pixels = np.array(self.planes[0][0].decoder.decode(stream))
        return jpeg2000.ycbcr_to_rgb(*np.moveaxis(pixels, -1, 0)) if self.ycbcr else pixels

    def _point(self, index: int) -> Point:
        row, column = divmod(index, self.columns)
        return Point(column, row)

    def _plane_of(self, index: int) -> Plane | None:
        point = self._point(index)
        for frames, depth in self.planes:
            if not frames.is_sparse(point, depth, self.optical_path):
                return frames, depth
        return None


def open_frames(files: list[Path], codec: str | None, resources: ExitStack) -> tuple[Level, list[str]]:
    """The level that some files of one size hold, and what the user should know of it.

    Args:
        files: The level's files.
        codec: `jpeg` or `jpeg2000`, or None to leave the decoding to wsidicom.
        resources: Takes the open files.
    """
    images = read_images(files, resources)
    first = images[0]
    optical_path = first.default_path
    planes = [(image, z) for image in images if optical_path in image.optical_paths for z in image.focal_planes]
    depths = sorted({z for _, z in planes})
    if len(depths) < len(planes):
        raise SlideError(f"it holds {len(images)} images of one size and depth; save each as a series of its own")
    chosen = default_plane(len(depths))
    planes.sort(key=lambda plane: abs(plane[1] - depths[chosen]))
    doubts = plane_warnings(len(depths), chosen)
    optical_paths = {name for image in images for name in image.optical_paths}
    if len(optical_paths) > 1:
        doubts.append(Notice("unused-images", f"it has {len(optical_paths)} optical paths, and only one was read"))

    geometry = (first.image_size.width, first.image_size.height, first.tile_size.width, first.tile_size.height)
    as_stored = FramesLevel(*geometry, (1.0, 1.0), planes, optical_path, codec, ycbcr=False)
    return replace(as_stored, ycbcr=is_ycbcr(as_stored, first.photometric_interpretation.startswith("YBR"))), doubts


def read_images(files: list[Path], resources: ExitStack) -> list[WsiDicomImageData]:
    """One for each file, or for each set of files that continue one another."""
    refusal = SlideError(f"wsidicom cannot read {files[0].name}: its compression or its attributes are not supported")
    with use_settings(NO_CACHES):
        try:
            source = WsiDicomFileSource.open([file.absolute() for file in files])  # which cannot be taken for URLs
        except WsiDicomNotFoundError as error:
            raise refusal from error
        resources.callback(source.close)
        instances = list(source.level_instances)
    if sum(len(instance.datasets) for instance in instances) < len(files):  # it passes over files that it cannot read
        raise refusal
    return [cast(WsiDicomImageData, instance.image_data) for instance in instances]


def is_ycbcr(level: FramesLevel, tagged_ycbcr: bool) -> bool:
    """Whether frames decode to YCbCr. Under that tag some codecs, such as JPEG XL, give RGB by themselves."""
    witnesses = spread([index for index in range(level.chunks) if not level.is_absent(index)])
    if level.codec == "jpeg":
        return jpeg_is_ycbcr(level.stream, witnesses, tagged_ycbcr, level.chunk_px)
    if level.codec == "jpeg2000":
        return tagged_ycbcr and jpeg2000_is_ycbcr(level.stream, witnesses, level.chunk_px)
    return tagged_ycbcr and holds_ycbcr(level.decode, witnesses)
