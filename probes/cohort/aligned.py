"""The tiles that all of a store's encoders have, aligned by slide and place."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import NoteObserver
from slidewise.engine.core.text import some
from slidewise.engine.inputs.splits import class_of, split_of
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.records import lacks_slide
from slidewise.engine.store.store import Store
from slidewise.probes.cohort.dataset import Origin
from slidewise.probes.cohort.identity import Item

ROW_STEP = 1 << 32  # x + y * ROW_STEP is one number for a tile's place


@dataclass(frozen=True)
class Tiles:
    """The tiles of one slide, or the patches of one feature file, that every encoder has."""

    origin: Origin
    files: list[SlideFeatures]  # one for each encoder, as are `rows`
    rows: list[np.ndarray]
    places: np.ndarray  # (n, 2)
    size: tuple[int, int]  # of the slide
    fingerprint: str | None = None
    split: str | None = None  # from a manifest

    def items(self) -> list[Item]:
        """The slide, or each patch. A patch's id starts with the input folder, which may be a class or a split."""
        record = self.origin.record
        patient = record.patient if record else None
        if self.origin.patches is None:
            split = self.split or split_of(self.origin.id, is_slide=True)
            return [Item(self.origin.id, None, patient, split, fingerprint=self.fingerprint)]
        folder = Path(record.source).name if record else ""
        names = {patch: f"{folder}/{patch}".lstrip("/") for patch in self.origin.patches}
        return [Item(name, patch, patient, split_of(name), class_of(name)) for patch, name in names.items()]


def align(store: Store, encoders: list[str]) -> tuple[list[Tiles], list[str]]:
    """The shared tiles in order of id, and warnings on what is left out."""
    notes: list[str] = []
    observer = NoteObserver(notes.append)
    stored = [{slide.id: slide for slide in store.slides(encoder, observer)} for encoder in encoders]
    shared = []
    partial = []
    for name in sorted(set().union(*stored)):
        if all(name in each for each in stored):
            shared.append(_shared_tiles(store, [each[name] for each in stored]))
        else:
            partial.append(name)
    if partial:  # each encoder has warned of these as well, with its own reasons
        notes.insert(0, f"Left out, since not every encoder has them: {some(partial)}.")
    uneven = [tiles.origin.id for tiles in shared if len(tiles.places) < max(map(len, tiles.files))]
    if uneven:
        notes.append(f"Only the tiles that every encoder has are used, in {some(uneven)}.")
    shared = [tiles for tiles in shared if len(tiles.places)]
    if not shared:
        raise SlidewiseError(f"No tile is stored for all of {some(encoders)}: choose among them with --encoder.")
    return shared, notes


def _shared_tiles(store: Store, files: list[SlideFeatures]) -> Tiles:
    name = files[0].id
    attrs = [file.attrs for file in files]
    tiles = [(int(own.get("patch_size_level0", 0)), int(own.get("patch_height_level0", 0))) for own in attrs]
    fingerprints = {file.provenance["fingerprint"] for file in files if not lacks_slide(file.provenance)}
    is_slide = not files[0].holds_patches
    unplaced = [file.provenance["encoder"] for file in files if is_slide and not file.has_coords]
    if unplaced and len(files) > 1:
        raise SlidewiseError(
            f"{some(unplaced)} of {name} was imported without coordinates, so its tiles cannot be matched with another "
            "encoder's. Choose one with --encoder."
        )
    if len(set(tiles)) > 1 or len(fingerprints) > 1:
        sizes = some([f"{file.provenance['encoder']}: {tile[0]} px" for file, tile in zip(files, tiles, strict=True)])
        raise SlidewiseError(
            f"The encoders did not see the same tiles of {name} ({sizes}), so they cannot be compared row by row. "
            "Choose among them with --encoder."
        )
    keys = [_keys(file) for file in files]
    common = keys[0]
    for other in keys[1:]:
        common = common[np.isin(common, other)]
    rows = []
    for own in keys:
        order = own.argsort()
        rows.append(order[np.searchsorted(own, common, sorter=order)])
    marks = tuple(mark for file in files for mark in file.fingerprints)
    patch_marks = files[0].patch_fingerprints
    if patch_marks is not None:
        patch_marks = patch_marks[rows[0]]
    origin = Origin(name, store.record(name), tiles[0], None if is_slide else common.tolist(), marks, patch_marks)
    y, x = np.divmod(common if is_slide else np.arange(len(common)), ROW_STEP)
    size = int(attrs[0].get("level0_width", 0)), int(attrs[0].get("level0_height", 0))
    return Tiles(origin, files, rows, np.stack([x, y], 1), size, marks[0])


def _keys(file: SlideFeatures) -> np.ndarray:
    """(N,): what tells a file's rows apart. That is a tile's place, a patch's path, or else the row's number."""
    if file.has_coords:
        return file.placed_coords() @ [1, ROW_STEP]
    return np.array(file.paths) if file.holds_patches else np.arange(len(file))
