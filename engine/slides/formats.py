"""Choose the reader for a file, by its content."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from openslide import OpenSlide

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import Slide, is_dicom, unreadable
from slidewise.engine.slides.images import open_image
from slidewise.engine.slides.philips import open_philips
from slidewise.engine.slides.tiff import open_tiff
from slidewise.engine.slides.tiff_directories import check_directories
from slidewise.engine.slides.vendors import open_vendor

TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
IMAGE_MAGIC = (b"\x89PNG", b"\xff\xd8", b"BM", b"RIFF")
VENDOR_TIFF_SUFFIXES = (".ndpi", ".scn", ".bif", ".avs")  # read as plain TIFF, these would give the wrong picture


@contextmanager
def open_slide(*files: Path) -> Iterator[Slide]:
    """Open a slide by its main file; for a DICOM series, give all of its files."""
    with ExitStack() as resources:
        try:
            slide = open_by_content(files, resources)
        except SlideError:
            raise
        except Exception as error:  # parsers raise anything at all on a damaged file
            raise unreadable(error) from error
        yield slide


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
