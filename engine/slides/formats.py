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
from slidewise.engine.slides.zarr_files import is_zarr

TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
IMAGE_MAGIC = (b"\x89PNG", b"\xff\xd8", b"BM", b"RIFF")
VENDOR_TIFF_SUFFIXES = (".ndpi", ".scn", ".bif", ".avs")  # read as plain TIFF, these would give the wrong picture
CZI_MAGIC = b"ZISRAWFILE"
WITH_BIO_FORMATS = "Convert it to OME-TIFF with QuPath, or with bioformats2raw and raw2ometiff"
WITH_SCANNER = "Export it as SVS, TIFF or DICOM with the scanner's software"
NO_READER = {
    ".vsi": "it is an Olympus VSI slide, which is not supported: the file holds only previews, and the slide is in "
    f"the folder _NAME_ beside it. {WITH_BIO_FORMATS}",
    ".lif": f"it is a Leica LIF file, which is not supported. {WITH_BIO_FORMATS}",
    ".nd2": f"it is a Nikon ND2 file, which is not supported. {WITH_BIO_FORMATS}",
    ".zvi": f"it is a Zeiss ZVI file, which is not supported. {WITH_BIO_FORMATS}",
    ".isyntax": f"it is a Philips iSyntax slide, which is not supported. {WITH_SCANNER}",
    ".i2syntax": f"it is a Philips iSyntax slide, which is not supported. {WITH_SCANNER}",
    ".kfb": f"it is a KFBio slide, which is not supported. {WITH_SCANNER}",
    ".sdpc": f"it is an SDPC slide, which is not supported. {WITH_SCANNER}",
    ".mds": f"it is a Motic slide, which is not supported. {WITH_SCANNER}",
    ".mdsx": f"it is a Motic slide, which is not supported. {WITH_SCANNER}",
}


def open_slide(path: str | os.PathLike[str], *companions: str | os.PathLike[str]) -> Slide:
    """Open a slide of any supported format. Close it when you are done, or use it in a `with` block.

    Args:
        path: The slide's file, an OME-Zarr folder, or the folder or any file of a DICOM series.
        companions: The other files of a DICOM series, if they are not to be looked for beside the first.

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
    """Hand the slide to its reader. Readers whose libraries load slowly are imported only when they are needed."""
    path = files[0]
    suffix = path.suffix.lower()
    if path.is_dir():
        return open_folder(path, resources)
    with path.open("rb") as file:
        magic = file.read(len(CZI_MAGIC))
    if not magic:
        raise SlideError("the file is empty")
    if suffix == ".mrxs" and not (path.with_suffix("") / "Slidedat.ini").exists():
        raise SlideError(f"an MRXS slide needs its folder {path.stem}/ beside it, with Slidedat.ini and the data")
    if is_dicom(path):
        from slidewise.engine.slides.dicom import open_dicom

        return open_dicom(files, resources)
    if suffix in NO_READER:  # before the TIFFs, since a VSI file is a TIFF of previews
        raise SlideError(NO_READER[suffix])
    if magic == CZI_MAGIC:
        from slidewise.engine.slides.czi import open_czi

        return open_czi(path, resources)

    is_tiff = magic.startswith(TIFF_MAGIC)
    vendor = OpenSlide.detect_format(path)
    if is_tiff and vendor != "hamamatsu" and suffix != ".ndpi":  # NDPI has offsets of its own kind
        check_directories(path)
    if vendor == "philips":
        return open_philips(path, resources)
    if vendor not in (None, "aperio", "generic-tiff"):
        return open_vendor(path, resources)
    if suffix in VENDOR_TIFF_SUFFIXES and is_tiff:
        raise SlideError(f"it is truncated or damaged: OpenSlide does not recognise it as {suffix[1:].upper()}")
    if is_tiff:
        return open_tiff(path, resources)
    if magic.startswith(IMAGE_MAGIC) and suffix != ".mrxs":
        return open_image(path)
    raise SlideError(f"its format is not supported, or it is damaged: no reader recognises this {suffix} file")


def open_folder(folder: Path, resources: ExitStack) -> Slide:
    """An OME-Zarr folder, or the folder of one DICOM series."""
    if is_zarr(folder):
        from slidewise.engine.slides.ome_zarr import open_zarr

        return open_zarr(folder, resources)
    from slidewise.engine.slides.dicom import open_dicom, series_in

    series = list(series_in(folder).values())
    if len(series) != 1:
        raise SlideError(f"it is a folder that is not OME-Zarr, and holds {len(series)} DICOM series instead of one")
    return open_dicom(tuple(series[0]), resources)
