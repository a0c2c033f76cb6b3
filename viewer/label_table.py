"""The clicked labels as a table that `probe linear --labels` takes, and the way back from such a table."""

from codecs import BOM_UTF8
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from slidewise.engine.core.errors import SlidewiseError, writing
from slidewise.engine.core.tables import TABLE_SUFFIXES, csv_bytes
from slidewise.engine.core.text import counted
from slidewise.probes.cohort.identity import Item
from slidewise.probes.cohort.join import Joined, read_cohort
from slidewise.probes.cohort.settings import TableOptions
from slidewise.viewer.catalog import Catalog
from slidewise.viewer.examples import tile_of
from slidewise.viewer.journal import Tile

MAX_UPLOAD_BYTES = 10_000_000
ONLY_LABELS = TableOptions(patient_column="none", site_column="none", split_column="none", patient_pattern="none")


def write_table(labels: Mapping[Tile, str], catalog: Catalog) -> bytes:
    """A CSV file of the labels. It gives the patients that are known, so that a probe can keep them apart."""
    patients = {name: catalog.patient_of_slide(name) for name in {tile.slide for tile in labels}}
    header = ["slide_id", "x", "y", "label"]
    if any(patients.values()):
        header.append("patient_id")
    rows = [(tile.slide, tile.x, tile.y, label, patients[tile.slide]) for tile, label in sorted(labels.items())]
    return BOM_UTF8 + csv_bytes(header, (row[: len(header)] for row in rows))  # Excel needs the mark to read UTF-8


def read_uploaded_table(name: str, content: bytes, catalog: Catalog) -> tuple[dict[Tile, str], list[str]]:
    """The labels in a table, read as `probe linear` reads them, and sentences on the rows that match no tile.

    Args:
        name: The file's name, which tells its format.
        content: The file.
        catalog: The slides.
    """
    joined = _join(name, content, catalog)
    if not joined.tile_labels:
        raise SlidewiseError(f"{name} labels no tiles. It needs the columns slide_id, x, y and label.")
    labels = {}
    misplaced = 0
    for slide, by_corner in joined.tile_labels.items():
        entry = catalog.entry(slide)
        if entry.stored is None or entry.problem:
            misplaced += len(by_corner)
            continue
        for (corner, label), row in zip(by_corner.items(), entry.rows_at(list(by_corner)), strict=True):
            if row < 0:
                misplaced += 1
            elif label:
                labels[tile_of(entry, *corner)] = label
    notes = [str(note) for note in joined.cohort.notes]
    if misplaced:
        notes.append(f"Left out {counted(misplaced, 'row')} whose x and y are no stored tile's top-left corner.")
    return labels, notes


def _join(name: str, content: bytes, catalog: Catalog) -> Joined:
    """The table reader takes a file, so the upload gets one for a moment. Only its suffix comes from the page."""
    suffix = next((suffix for suffix in TABLE_SUFFIXES if name.lower().endswith(suffix)), ".csv")
    with writing("a temporary file"), TemporaryDirectory() as folder:
        path = Path(folder, f"table{suffix}")
        path.write_bytes(content)
        try:
            return read_cohort([Item(slide) for slide in catalog.scan()], [path], ONLY_LABELS)
        except SlidewiseError as error:
            raise SlidewiseError(str(error).replace(str(path), name).replace(path.name, name)) from error
