"""The file behind a record, and whether it is still the slide that was embedded."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.urls import is_url
from slidewise.engine.inputs.fingerprint import fingerprint
from slidewise.engine.inputs.source import Source
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.ledger import is_there
from slidewise.engine.store.records import Record

if TYPE_CHECKING:
    from slidewise.engine.slides.base import Slide

FORMATS_WITH_BOUNDS = ("mirax", "leica", "ventana")
NO_SLIDE = (
    "The store does not say where the slide is. Run `slidewise import` again with --slides if its features were "
    "imported, or else `slidewise embed` on the slide."
)


class ChangedSourceError(SlideError):
    """The file is there, and holds something else."""


def recorded_source(record: Record) -> Source:
    """The slide's files, where the record last saw them."""
    return Source(record.id, Path(record.source), tuple(map(Path, record.companions)))


def checked_source(record: Record, embedded: str | None = None, store: Path | None = None) -> Source:
    """The slide's files, or a SlideError if they are out of reach or have changed.

    Args:
        record: The slide's record.
        embedded: The fingerprint in its features' provenance. By default, the record's.
        store: The store's folder, so that the advice on a moved slide can name it.
    """
    if not record.source:
        raise SlideError(NO_SLIDE)
    command = f"slidewise relink {shlex.quote(str(store or 'STORE'))} FOLDER"
    if is_url(record.source):  # to open a store must not be to contact whatever host it names
        raise SlideError(
            f"The slide is at {record.source}, and is fetched only to be embedded. To use its pixels, copy it to a "
            f"disk or mount its bucket. Then run `{command}` with that folder."
        )
    if not is_there(record):
        raise SlideError(f"The slide is no longer at {record.source}. Run `{command}` with its new folder.")
    source = recorded_source(record)
    if fingerprint(source) != (embedded or record.fingerprint):
        raise ChangedSourceError(
            f"{record.source} has changed since it was embedded. "
            "Put the old file back, or run `slidewise embed --overwrite`."
        )
    return source


def scanned_bounds(
    features: SlideFeatures, record: Record | None, opener: "Callable[..., Slide] | None" = None
) -> tuple[int, int, int, int] | None:
    """The x, y, width and height of a stored slide's scanned area, or None if it states none.

    Version 0.2.0 did not store it, so the slide is then opened: by `opener`, such as `SlideReader.open`, or else in
    this process. Raises SlideError if the slide is out of reach.
    """
    provenance = features.provenance
    if "bounds" in provenance:
        return provenance["bounds"] and tuple(provenance["bounds"])
    if provenance.get("format") not in FORMATS_WITH_BOUNDS:
        return None
    if record is None:
        raise SlideError(NO_SLIDE)
    from slidewise.engine.slides.formats import open_slide

    with (opener or open_slide)(*checked_source(record, provenance["fingerprint"]).files) as slide:
        return slide.bounds
