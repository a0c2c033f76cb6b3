"""Choose the reader for a file, by its content."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from openslide import OpenSlide

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import OpenFiles, Slide, is_dicom, unreadable
from slidewise.engine.slides.images import open_image
from slidewise.engine.slides.libraries import quiet_parsers
from slidewise.engine.slides.philips import open_philips
from slidewise.engine.slides.tiff import open_tiff
from slidewise.engine.slides.tiff_directories import check_directories
from slidewise.engine.slides.vendors import open_vendor

TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
IMAGE_MAGIC = (b"\x89PNG", b"\xff\xd8", b"BM", b"RIFF")
VENDOR_TIFF_SUFFIXES = (".ndpi", ".scn", ".bif", ".avs")  # read as plain TIFF, these would give the wrong picture


def open_slide(path: str | os.PathLike[str], *companions: str | os.PathLike[str]) -> Slide:
    """Open a slide of any supported format. Close it when you are done, or use it in a `with` block.

    Args:
        path: The slide's file.
        companions: The other files of a DICOM series.

    Raises:
        SlideError: The file is missing, damaged, of an unsupported format, or not a brightfield image.
    """
    files = tuple(Path(file) for file in (path, *companions))
    open_files = OpenFiles()
    with ExitStack() as on_failure:
        on_failure.enter_context(open_files)
        try:
            with quiet_parsers:
                slide = open_by_content(files, open_files)
        except SlideError:
            raise
        except Exception as error:  # parsers raise anything at all on a damaged file
            raise unreadable(error) from error
        on_failure.pop_all()
    return replace(slide, open_files=open_files)


def open_by_content(files: tuple[Path, ...], resources: ExitStack) -> Slide:
    path, suffix = files[0], files[0].suffix.lower()
    with path.open("rb") as file:
        magic = file.read(4)
    if not magic:
        raise SlideError("the file is empty")
    if suffix == ".mrxs" and not (path.with_suffix("") / "Slidedat.ini").exists():
        raise SlideError(f"an MRXS slide needs its folder {path.stem}/ beside it, with Slidedat.ini and the data")
    if is_dicom(path):
        from slidewise.engine.slides.dicom import open_dicom  # pydicom takes a tenth of a second

        return open_dicom(files, resources)

    vendor = OpenSlide.detect_format(path)
    if magic in TIFF_MAGIC and vendor != "hamamatsu" and suffix != ".ndpi":  # NDPI has offsets of its own kind
        check_directories(path)
    if vendor == "philips":
        return open_philips(path, resources)
    if vendor not in (None, "aperio", "generic-tiff"):
        return open_vendor(path, resources)
    if suffix in VENDOR_TIFF_SUFFIXES and magic in TIFF_MAGIC:
        raise SlideError(f"it is truncated or damaged: OpenSlide does not recognise it as {suffix[1:].upper()}")
    if magic in TIFF_MAGIC:
        return open_tiff(path, resources)
    if magic.startswith(IMAGE_MAGIC) and suffix != ".mrxs":
        return open_image(path)
    raise SlideError(f"its format is not supported, or it is damaged: no reader recognises this {suffix} file")
