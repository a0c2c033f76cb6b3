"""The tiles that all of a store's encoders have, aligned by slide and place, and read only when needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.text import some
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.store import Store
from slidewise.probes.cohort.dataset import Origin

OPEN_MAPS = 32


@lru_cache(OPEN_MAPS)
def _mapped(slide: SlideFeatures) -> np.ndarray:
    return slide.features


class StoredRows:
    """Rows of many feature files as one matrix."""

    def __init__(self, files: Sequence[SlideFeatures], rows: Sequence[np.ndarray]) -> None:
        self._files, self._rows = files, np.concatenate(rows)
        self._ends = np.cumsum([len(each) for each in rows])
        self.shape: tuple[int, ...] = len(self._rows), _mapped(files[0]).shape[1]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        rows = np.arange(*rows.indices(self.shape[0])) if isinstance(rows, slice) else rows
        files = np.searchsorted(self._ends, rows, "right")
        order = np.argsort(files, kind="stable")
        found = np.empty((len(rows), self.shape[1]), np.float32)
        for run in np.split(order, np.flatnonzero(np.diff(files[order])) + 1) if len(rows) else ():
            found[run] = _mapped(self._files[files[run[0]]])[self._rows[rows[run]]]
        return found


@dataclass(frozen=True)
class Tiles:
    """The tiles of one slide, or the patches of one part, that every encoder has."""

    origin: Origin
    files: list[SlideFeatures]  # one for each encoder, as are `rows`
    rows: list[np.ndarray]
    places: np.ndarray  # (n, 2)
    size: tuple[int, int]  # of the slide

    @property
    def patient(self) -> str | None:
        return (self.origin.record and self.origin.record.patient) or None

    def patch_names(self) -> list[str]:
        """With the name of the input folder, which may itself be a class or a split."""
        folder = Path(self.origin.record.source).name if self.origin.record else ""
        return [f"{folder}/{path}".lstrip("/") for path in self.origin.patches or ()]


def align(store: Store, encoders: list[str]) -> tuple[list[Tiles], list[str]]:
    """In order of id, with notes on what not every encoder has."""
    stored = [{slide.id: slide for slide in store.slides(encoder)} for encoder in encoders]
    ids = sorted(set().union(*stored))
    shared = [_share(store, [each[name] for each in stored]) for name in ids if all(name in each for each in stored)]
    notes = []
    if partial := [name for name in ids if not all(name in each for each in stored)]:
        notes.append(f"Left out, since not every encoder has them: {some(partial)}.")
    if uneven := [source.origin.id for source in shared if len(source.places) < max(map(len, source.files))]:
        notes.append(f"Only the tiles that every encoder has are used, in {some(uneven)}.")
    if not (shared := [source for source in shared if len(source.places)]):
        raise SlidewiseError(f"No tile is stored for all of {some(encoders)}: choose among them with --encoder.")
    return shared, notes


def _share(store: Store, files: list[SlideFeatures]) -> Tiles:
    name, attrs = files[0].id, [file.attrs for file in files]
    tiles = [(int(a.get("patch_size_level0", 0)), int(a.get("patch_height_level0", 0))) for a in attrs]
    if len(set(tiles)) > 1 or len({file.provenance["fingerprint"] for file in files}) > 1:
        sizes = some([f"{file.provenance['encoder']}: {tile[0]} px" for file, tile in zip(files, tiles, strict=True)])
        raise SlidewiseError(
            f"The encoders did not see the same tiles of {name} ({sizes}), so they cannot be compared row by row. "
            "Choose among them with --encoder."
        )
    is_slide = "patch_size_level0" in attrs[0]
    keys = [np.asarray(file.coords) @ [1, 1 << 32] if is_slide else np.array(file.paths) for file in files]
    common = keys[0]
    for other in keys[1:]:
        common = common[np.isin(common, other)]
    rows = [(order := each.argsort())[np.searchsorted(each, common, sorter=order)] for each in keys]
    origin = Origin(name, store.record(name), tiles[0], None if is_slide else common.tolist())
    y, x = np.divmod(common if is_slide else np.arange(len(common)), 1 << 32)
    size = int(attrs[0].get("level0_width", 0)), int(attrs[0].get("level0_height", 0))
    return Tiles(origin, files, rows, np.stack([x, y], 1), size)
