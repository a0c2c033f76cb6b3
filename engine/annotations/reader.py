"""Find annotation files, and read each in the format that its content shows."""

import json
from pathlib import Path
from xml.etree import ElementTree

import shapely

from slidewise.engine.annotations.aperio import read_aperio
from slidewise.engine.annotations.asap import read_asap
from slidewise.engine.annotations.geojson import read_geojson
from slidewise.engine.annotations.halo import read_halo
from slidewise.engine.annotations.outlines import AnnotationFile
from slidewise.engine.core.decoding import decode_text
from slidewise.engine.core.errors import SlidewiseError, cause

ANNOTATION_SUFFIXES = (".geojson", ".json", ".xml", ".annotations")
MAX_BYTES = 256_000_000
MALFORMED = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    ElementTree.ParseError,
    shapely.errors.ShapelyError,
)


class AnnotationError(SlidewiseError):
    """One annotation file cannot be used."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path} cannot be read as annotations: {self.reason}."


def annotation_files(folder: Path) -> list[tuple[str, Path]]:
    """The annotation files in and below a folder, each with its path from there, less the suffix."""
    found = []
    for path in sorted(folder.rglob("[!.]*")):
        if path.suffix.lower() in ANNOTATION_SUFFIXES and path.is_file():
            name = path.relative_to(folder).with_suffix("").as_posix()
            found.append((name.removesuffix(".geo"), path))
    return found


def read_annotations(path: Path, with_detections: bool = False) -> AnnotationFile:
    """Read the regions of a file. Points and lines are passed over, and so are cells unless `with_detections`."""
    try:
        size = path.stat().st_size
        if size > MAX_BYTES:
            raise ValueError(f"it holds {size:,} bytes, and the limit is {MAX_BYTES:,}")
        text = decode_text(path.read_bytes(), path).lstrip()
        if not text:
            raise ValueError("it is empty")
        if text.startswith("<"):
            return _read_xml(path, ElementTree.fromstring(text))
        return read_geojson(path, json.loads(text), with_detections)
    except (*MALFORMED, SlidewiseError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else cause(error)
        if isinstance(error, json.JSONDecodeError):
            reason = f"it is not valid JSON ({reason})"
        raise AnnotationError(path, reason.rstrip(".")) from error


def _read_xml(path: Path, root: ElementTree.Element) -> AnnotationFile:
    if root.tag == "ASAP_Annotations":
        return read_asap(path, root)
    if root.tag != "Annotations":
        raise ValueError(f"it begins with <{root.tag}>, so it is not the XML of ASAP, Aperio or HALO")
    if root.find(".//Annotation//Region//V") is not None:
        return read_halo(path, root)
    has_points = any("X" in element.attrib or "x" in element.attrib for element in root.iter())
    if has_points and root.find(".//Annotation//Region//Vertex") is None:
        raise ValueError("its points are not laid out as in the XML of ASAP, Aperio or HALO")
    return read_aperio(path, root)
