"""Find the file behind an entry, and check that it is still the one that was embedded."""

from contextlib import suppress
from dataclasses import dataclass

from slidewise.engine.core.cache import Cache
from slidewise.engine.core.errors import SlideError
from slidewise.engine.slides.base import XY
from slidewise.engine.slides.supervised import SlideFiles, SlideReader
from slidewise.engine.store.sources import checked_source, recorded_source
from slidewise.engine.store.store import Store
from slidewise.engine.tissue.scale import resolve_scale
from slidewise.viewer.catalog import Entry, stamp
from slidewise.viewer.rendering import size_and_scale

MAX_REMEMBERED = 64


@dataclass(frozen=True)
class CheckedSlide:
    """A slide that has its recorded fingerprint, and that the child process could open."""

    key: tuple[str, ...]
    files: SlideFiles
    size: tuple[int, int]  # in level-0 pixels
    mpp: XY | None
    icc: bool  # whether the features were made through its ICC profile


class Sources:
    """The slides of `store` that have been checked lately. `reader` opens them."""

    def __init__(self, reader: SlideReader, store: Store) -> None:
        self._store = store
        self._reader = reader
        self._checked = Cache[CheckedSlide](MAX_REMEMBERED)

    def open(self, entry: Entry) -> CheckedSlide:
        """The entry's slide. Its fingerprint is checked again whenever a file's size, times or inode have changed."""
        record = entry.record
        if entry.problem:
            raise SlideError(entry.problem)
        key = (*entry.key, stamp(recorded_source(record).files))
        return self._checked.get(key, lambda: self._check(key, entry))

    def _check(self, key: tuple[str, ...], entry: Entry) -> CheckedSlide:
        record = entry.record
        provenance = entry.stored.provenance if entry.stored is not None else {}
        source = checked_source(record, provenance.get("fingerprint"), self._store.root)
        try:
            files = SlideFiles.of(source.files)
            size, stated = self._reader.call(files, size_and_scale)
        except SlideError as error:
            raise SlideError(f"{source.path} cannot be opened: {error}.") from error
        mpp = provenance.get("slide_mpp")
        if not mpp:
            with suppress(SlideError):
                mpp = resolve_scale(stated, record.mpp, record.slide_mpp).mpp
        return CheckedSlide(key, files, size, mpp, bool(provenance.get("icc", {}).get("applied")))
