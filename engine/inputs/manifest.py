"""A manifest: a table of slides with their `path`, and optionally their id, patient, split, label and `mpp`."""

import math
import os
import posixpath
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote

from slidewise.engine.core.errors import SlidewiseError, writing
from slidewise.engine.core.settings import MICROSCOPE_MPP
from slidewise.engine.core.tables import MAX_TABLE_BYTES, Column, Row, Table, column_key, column_name, read_table
from slidewise.engine.core.text import some
from slidewise.engine.core.urls import is_url, public_url
from slidewise.engine.inputs import columns
from slidewise.engine.inputs.buckets import BucketFinder
from slidewise.engine.inputs.folders import Finder
from slidewise.engine.inputs.patients import id_in, is_missing, patient_in
from slidewise.engine.inputs.source import Source, id_problem, without_suffix
from slidewise.engine.inputs.splits import split_named
from slidewise.engine.slides.base import number


def read_manifest(location: Path | str, finder: Finder, buckets: BucketFinder) -> tuple[list[Source], list[str]]:
    """The slides of a manifest, and notes on what the table lacks or holds besides.

    Args:
        location: The table's file or URL. Relative paths in it start at its folder.
        finder: Turns each path into a slide.
        buckets: Turns each URL into a slide.
    """
    if isinstance(location, Path):
        table = read_table(location, columns.PATH)
        folder: Path | str = location.parent
    else:
        url = buckets.checked(location)
        table = _fetch_table(url, buckets)
        folder = url.partition("?")[0].rpartition("/")[0]  # a login serves the whole host, and a signature one file
    path = Path(table.name)
    if not table:
        raise SlidewiseError(f"{table.name} lists no slides.")
    used, notes = _choose_columns(table)
    slides = _slides(table, used["path"], folder, finder, buckets)
    sources = [_with_cells(slide, row, used) for slide, row in zip(slides, table, strict=True)]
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


def _fetch_table(url: str, buckets: BucketFinder) -> Table:
    shown = public_url(url)
    content = buckets.content(url, MAX_TABLE_BYTES)
    with TemporaryDirectory(prefix="slidewise-") as folder:
        copy = Path(folder, "manifest" + "".join(Path(shown).suffixes[-2:]))
        with writing(copy):
            copy.write_bytes(content)
        try:
            table = read_table(copy, columns.PATH)
        except SlidewiseError as error:
            raise SlidewiseError(str(error).replace(str(copy), shown)) from None
    table.name = shown
    return table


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
    with suppress(SlidewiseError):  # nor must two columns of labels, which only `train` watches
        found["label"] = table.find(*columns.LABEL)
    return {name: column for name, column in found.items() if column}, notes


def _splits(cells: list[str]) -> list[str | None]:
    """Where some rows say train, any other word, such as `external`, names a set that is not trained on."""
    splits = list(map(split_named, cells))
    if "train" not in splits:
        return splits
    return [split or id_in(cell) for split, cell in zip(splits, cells, strict=True)]


def _slides(table: Table, column: Column, folder: Path | str, finder: Finder, buckets: BucketFinder) -> list[Source]:
    """The slide of each row. All the URLs are looked up together."""
    slides = {}
    urls = {}
    for index, row in enumerate(table):
        if not row[column] or "\0" in row[column]:
            raise SlidewiseError(f"{row.place} has no path.")
        text = row.values[column.number]  # with any credentials
        if not is_url(text):
            text = text.replace("\\", "/")
            if isinstance(folder, Path) or text.startswith("/"):
                slides[index] = _local_slide(text, Path(folder), finder)
                continue
            text = _url_below(folder, text, row.place)
        try:
            urls[index] = buckets.checked(text)
        except SlidewiseError as error:
            raise SlidewiseError(f"{row.place}: {error}") from error
    for index, slide in zip(urls, buckets.slides(list(urls.values())), strict=True):
        slides[index] = _named_below(slide, public_url(folder)) if isinstance(folder, str) else slide
    return [slides[index] for index in range(len(table))]


def _url_below(folder: str, relative: str, place: str) -> str:
    """The URL of a path that starts at the URL `folder`. It is always in the same bucket, or on the same host."""
    scheme, _, rest = folder.partition("://")
    host, _, below = rest.partition("/")
    path, mark, query = relative.partition("?")
    path = posixpath.normpath(posixpath.join(below, path))
    if path.partition("/")[0] == "..":
        raise SlidewiseError(f"{place}: its path leads out of the manifest's bucket or host. Give the slide's URL.")
    return f"{scheme}://{host}/{path}{mark}{query}"


def _local_slide(text: str, folder: Path, finder: Finder) -> Source:
    path = absolute(folder / os.path.expanduser(text))  # noqa: PTH111 - a file may be named ~old.svs
    inside = finder.in_folder(path) if os.path.isdir(path) else []  # noqa: PTH112 - pathlib raises where access is denied
    if len(inside) == 1 and not inside[0].patches:
        return inside[0]  # a DICOM series, named by its folder
    return finder.slide(path, folder if path.is_relative_to(folder) else path.parent)


def _named_below(slide: Source, folder: str) -> Source:
    """A file below the folder of a manifest that is itself at a URL has its path from there for an id."""
    below = slide.location.removeprefix(f"{folder}/")
    if below == slide.location:
        return slide
    below = without_suffix(unquote(below) if folder.startswith("http") else below)
    return replace(slide, id=below) if below.endswith(f"/{slide.id}") else slide


def _with_cells(source: Source, row: Row, used: dict[str, Column]) -> Source:
    cells = {name: row[column] for name, column in used.items()}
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
        label=None if is_missing(cells.get("label", "")) else cells["label"],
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
