"""A manifest: a table of slides with their `path`, and optionally `slide_id`, `patient_id`, `split` and `mpp`."""

import math
import os
from dataclasses import replace
from pathlib import Path

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import MICROSCOPE_MPP
from slidewise.engine.core.tables import Column, Row, Table, column_key, column_name, read_table
from slidewise.engine.core.text import some
from slidewise.engine.inputs import columns
from slidewise.engine.inputs.folders import Finder
from slidewise.engine.inputs.patients import id_in, patient_in
from slidewise.engine.inputs.source import Source, id_problem
from slidewise.engine.inputs.splits import split_named
from slidewise.engine.slides.base import number


def read_manifest(path: Path, finder: Finder) -> tuple[list[Source], list[str]]:
    """The slides of a manifest, and notes on what the table lacks or holds besides.

    Args:
        path: The table. Relative paths in it start at its folder.
        finder: Turns each path into a slide.
    """
    table = read_table(path, columns.PATH)
    if not table:
        raise SlidewiseError(f"{path} lists no slides.")
    used, notes = _choose_columns(table)
    sources = [_row_source(row, used, path.parent, finder) for row in table]
    if "split" in used:
        splits = _splits(table.values(used["split"]))
        sources = [replace(source, split=split) for source, split in zip(sources, splits, strict=True)]

    unused = [column_name(column.header) for column in table.columns if column.header and column not in used.values()]
    if unused:
        notes.append(f"Columns of {path.name} that are not used: {', '.join(unused)}.")
    if "patient_id" in used and column_key(used["patient_id"].header) != "patientid":
        notes.append(f"The patients of {path.name} are read from its column {used['patient_id'].header!r}.")
    nameless = sum(source.patient is None for source in sources)
    if 0 < nameless < len(sources):
        notes.append(f"{nameless:,} of the {len(sources):,} rows of {path.name} name no patient.")
    return sources, notes


def _choose_columns(table: Table) -> tuple[dict[str, Column], list[str]]:
    """The columns that are read, by their usual names."""
    found = {
        "path": table.find(*columns.PATH),
        "slide_id": table.find("slide_id"),
        "patient_id": columns.patient_column(table, "Remove or rename the wrong one.") or columns.case_column(table),
        "mpp": table.find(*columns.MPP),
    }
    for column in table.columns:
        for name, own in found.items():
            if own is None and column_key(column.header).startswith(column_key(name)):
                raise SlidewiseError(
                    f"{table.name} has a column {column_name(column.header)}: name it {name} if that is what it holds."
                )
    notes = []
    candidates = columns.split_columns(table, list(found.values()))
    if len(candidates) == 1 and any(map(split_named, table.values(candidates[0]))):
        found["split"] = candidates[0]
    elif candidates:  # only `train` and `study` use a manifest's split, so this must not stop `embed`
        headers = some([repr(column.header) for column in candidates])
        notes.append(f"No split is read from {headers}. To give one, fill a column split with train, val and test.")
    return {name: column for name, column in found.items() if column}, notes


def _splits(cells: list[str]) -> list[str | None]:
    """Where some rows say train, any other word, such as `external`, names a set that is not trained on."""
    splits = list(map(split_named, cells))
    if "train" not in splits:
        return splits
    return [split or id_in(cell) for split, cell in zip(splits, cells, strict=True)]


def _row_source(row: Row, used: dict[str, Column], folder: Path, finder: Finder) -> Source:
    cells = {name: row[column] for name, column in used.items()}
    text = cells["path"]
    if not text or "\0" in text:
        raise SlidewiseError(f"{row.place} has no path.")
    path = absolute(folder / os.path.expanduser(text.replace("\\", "/")))  # noqa: PTH111 - a file may be named ~old.svs
    inside = finder.in_folder(path) if os.path.isdir(path) else []  # noqa: PTH112 - pathlib raises where access is denied
    if len(inside) == 1 and not inside[0].patches:
        source = inside[0]  # a DICOM series, named by its folder
    else:
        source = finder.slide(path, folder if path.is_relative_to(folder) else path.parent)

    slide_id = cells.get("slide_id", "")
    problem = slide_id and id_problem(slide_id)
    if problem:
        raise SlidewiseError(f"{row.place}: the slide_id {slide_id!r} cannot be used, since {problem}.")
    return replace(
        source,
        id=slide_id or source.id,
        patient=patient_in(cells.get("patient_id"), row.place),
        mpp=mpp_in(cells.get("mpp", ""), row.place),
        has_mpp_cell="mpp" in cells,
    )


def mpp_in(cell: str, place: str) -> float | None:
    """The microns per pixel in a table's cell, or None if it is empty. `place` names the row in a refusal."""
    if id_in(cell) is None:
        return None
    low, high = MICROSCOPE_MPP
    mpp = number(cell)
    if math.isnan(mpp) or not low <= mpp < high:
        raise SlidewiseError(f"{place}: mpp is {cell!r}; it must be microns per pixel, from {low:g} to under {high:g}.")
    return mpp


def absolute(path: str | Path) -> Path:
    """Links are kept, since their names are the user's ids; `..` is resolved as the system would."""
    path = Path(path).absolute()
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name if ".." in path.parts else path
