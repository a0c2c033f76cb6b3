"""What a search returns."""

from collections.abc import Collection
from dataclasses import dataclass

from slidewise.engine.core.progress import Notice
from slidewise.probes.search.settings import Exclude


@dataclass(frozen=True)
class Hit:
    """A tile, patch or whole slide that resembles the query.

    Attributes:
        slide: The slide's id, or the id of the part of a patch folder.
        x: The tile's left edge in level-0 pixels. None for a patch, a whole slide, or a tile without coordinates.
        y: Its top edge, likewise.
        score: The exact cosine between its features and the query's.
        patient: The slide's patient, if it is known.
        row: The tile's row in the slide's features.
        path: A patch's path below its folder.
        source: The slide's file, if it is there and is still the one that was embedded.
    """

    slide: str
    x: int | None
    y: int | None
    score: float
    patient: str | None = None
    row: int | None = None
    path: str | None = None
    source: str | None = None


def patient_doubts(hits: Collection[Hit], exclude: Exclude | None) -> list[str]:
    """A warning if the query's patient was to be left out, and some hits have no known patient."""
    unknown = {hit.slide for hit in hits if hit.patient is None}
    if exclude != "patient" or not unknown:
        return []
    text = f"{len(unknown):,} slide(s) among the hits have no recorded patient, so they may be the query's patient's."
    return [Notice("unknown-patient", text)]
