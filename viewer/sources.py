"""Open the file behind an entry, if it is still the one that was embedded, and keep a few such files open."""

import weakref
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import XY, Slide
from slidewise.engine.slides.formats import open_slide
from slidewise.engine.slides.images import ArrayLevel
from slidewise.engine.store.sources import checked_source, recorded_source
from slidewise.engine.tissue.scale import resolve_scale
from slidewise.viewer.cache import Cache
from slidewise.viewer.catalog import Entry, stamp

MAX_OPEN = 8
MAX_IMAGE_BYTES = 1 << 30  # plain images are decoded as a whole


@dataclass(frozen=True, eq=False)
class Opened:
    """Its files close when the last request that uses it has ended."""

    key: tuple[str, ...]
    slide: Slide
    mpp: XY | None
    profile: bytes | None  # the ICC profile, where the features were made through it


class Sources:
    def __init__(self) -> None:
        self._opened = Cache[Opened](MAX_OPEN, places_taken)

    def open(self, entry: Entry) -> Opened:
        """The fingerprint is checked again whenever a file's size, times or inode have changed."""
        record = entry.record
        if entry.problem:
            raise SlideError(entry.problem)
        if not record.source:
            raise SlideError("The store has lost this slide's record. Run `slidewise embed` on the slide again.")
        key = (*entry.key, stamp(recorded_source(record).files))
        return self._opened.get(key, lambda: open_checked(key, entry))


def places_taken(opened: Opened) -> float:
    base = opened.slide.levels[0]
    return max(1, base.pixels.nbytes / MAX_IMAGE_BYTES * MAX_OPEN) if isinstance(base, ArrayLevel) else 1


def open_checked(key: tuple[str, ...], entry: Entry) -> Opened:
    record, provenance = entry.record, entry.stored.provenance if entry.stored is not None else {}
    source = checked_source(record, provenance.get("fingerprint"))
    resources = ExitStack()
    try:
        slide = resources.enter_context(open_slide(*source.files))
    except SlideError as error:
        raise SlideError(f"{source.path} cannot be opened: {error}.") from error
    mpp = provenance.get("slide_mpp")
    with suppress(SlideError):
        mpp = mpp or resolve_scale(slide.scale, record.mpp, record.slide_mpp).mpp
    opened = Opened(key, slide, mpp, slide.icc_profile if provenance.get("icc", {}).get("applied") else None)
    weakref.finalize(opened, resources.close)
    return opened
