"""A table of slides: `path`, and optionally `slide_id`, `patient_id` and `mpp`."""

import math
import os
from dataclasses import replace
from pathlib import Path

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import MICROSCOPE_MPP
from slidewise.engine.core.tables import Row, read_table
from slidewise.engine.inputs.folders import Finder
from slidewise.engine.inputs.source import Source, id_problem
from slidewise.engine.slides.base import number

PATH_COLUMNS = ("path", "wsi")
PATIENT_COLUMNS = ("patient_id", "patient", "case_id")
KNOWN_COLUMNS = (*PATH_COLUMNS, *PATIENT_COLUMNS, "slide_id", "mpp")
NO_VALUE = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")  # in a column of numbers; an id may be any of these


def read_manifest(path: Path, finder: Finder) -> tuple[list[Source], list[str]]:
    """The slides, and notes on what the table lacks or holds besides. Relative paths start at the manifest's folder."""
    rows = read_table(path, PATH_COLUMNS)
    if not rows:
        raise SlidewiseError(f"{path} lists no slides.")
    unused = [name for name in rows[0].cells if name and name not in KNOWN_COLUMNS]
    for name in unused:
        for known in ("mpp", "patient_id", "slide_id"):
            if name.replace("_", "").startswith(known.replace("_", "")) and known not in rows[0].cells:
                raise SlidewiseError(f"{path} has a column {name}: name it {known} if that is what it holds.")
    sources = [row_source(row, path.parent, finder) for row in rows]
    notes = [f"Columns of {path.name} that are not used: {', '.join(unused)}."] if unused else []
    if 0 < (nameless := sum(source.patient is None for source in sources)) < len(sources):  # as merged cells leave it
        notes.append(f"{nameless:,} of the {len(sources):,} rows of {path.name} name no patient.")
    return sources, notes


def first_of(row: Row, columns: tuple[str, ...]) -> str:
    return next((row.cells[name] for name in columns if name in row.cells), "")


def row_source(row: Row, folder: Path, finder: Finder) -> Source:
    if not (text := first_of(row, PATH_COLUMNS)) or "\0" in text:
        raise SlidewiseError(f"{row.place} has no path.")
    path = absolute(folder / os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111 - a file may be named ~old.svs
    inside = finder.in_folder(path) if os.path.isdir(path) else []  # noqa: PTH112 - pathlib raises where access is denied
    if len(inside) == 1 and not inside[0].patches:
        source = inside[0]  # a DICOM series, named by its folder
    else:
        source = finder.slide(path, folder if path.is_relative_to(folder) else path.parent)
    slide_id = row.cells.get("slide_id", "")
    if slide_id and (problem := id_problem(slide_id)):
        raise SlidewiseError(f"{row.place}: the slide_id {slide_id!r} cannot be used, since {problem}.")
    patient = " ".join(first_of(row, PATIENT_COLUMNS).split()) or None  # a no-break space makes no second patient
    return replace(source, id=slide_id or source.id, patient=patient, mpp=row_mpp(row), has_mpp_cell="mpp" in row.cells)


def row_mpp(row: Row) -> float | None:
    text = row.cells.get("mpp", "")
    if text.lower() in NO_VALUE:
        return None
    low, high = MICROSCOPE_MPP
    if math.isnan(mpp := number(text)) or not low <= mpp < high:
        raise SlidewiseError(
            f"{row.place}: mpp is {text!r}; it must be microns per pixel, from {low:g} to under {high:g}."
        )
    return mpp


def absolute(path: str | Path) -> Path:
    """Links are kept, since their names are the user's ids; `..` is resolved as the system would."""
    path = Path(path).absolute()
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name if ".." in path.parts else path
