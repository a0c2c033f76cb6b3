"""Find files of the user's that lie where a run would write its own."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import h5py
from PIL import Image

from slidewise.engine.core.errors import SlidewiseError, reading
from slidewise.engine.core.text import some
from slidewise.engine.inputs.source import Source
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.store import OVERLAYS, RECORDS, existing_store, names_below

OVERLAY_COMMENT = b"Slidewise"


def refuse_foreign_files(root: Path, sources: Iterable[Source], encoders: list[str]) -> None:
    """Refuse the folder, before anything is written to it, if the run would replace a file that is not ours.

    Args:
        root: The store, or the folder that is to become one.
        sources: The run's inputs.
        encoders: The names of the run's encoders.
    """
    if not os.path.isdir(root):  # noqa: PTH112 - pathlib raises for a folder that is out of reach
        return
    store = existing_store(root)
    stored_encoders = store.encoders if store else []
    records = _names(root / RECORDS, ".json")
    overlays = _names(root / OVERLAYS, ".jpg")
    features = {encoder: _names(root / encoder, ".h5") for encoder in {*encoders, *stored_encoders}}
    not_yet_ours = [name for name in encoders if features[name] and not (store and store.settings_of(name))]
    foreign = []
    for source in sources:
        record = root / RECORDS / f"{source.id}.json"
        if source.id in records and _is_record(record, source.id):
            # A file of this slide that we cannot read is a damaged one of ours, unless it is sound HDF5.
            unread = [root / name / f"{source.id}.h5" for name in not_yet_ours if source.id in features[name]]
            foreign += [path for path in unread if _is_other_hdf5(path)]
            continue
        files = {name: root / name / f"{source.id}.h5" for name, ids in features.items() if source.id in ids}
        ours = [encoder for encoder, path in files.items() if _is_feature_file(path)]
        if source.id in records:
            foreign.append(record)
        foreign += [path for encoder, path in files.items() if encoder in encoders and encoder not in ours]
        overlay = root / OVERLAYS / f"{source.id}.jpg"
        if source.id in overlays and not ours and not _is_overlay(overlay):
            foreign.append(overlay)
    if foreign:
        names = some([path.relative_to(root) for path in foreign])
        raise SlidewiseError(
            f"Writing to {root} would replace files that Slidewise has no record of writing: {names}. "
            "Move them away, or give --out another folder."
        )


def _names(folder: Path, suffix: str) -> set[str]:
    return set(names_below(folder, suffix)) if os.path.isdir(folder) else set()  # noqa: PTH112


def _is_record(path: Path, slide_id: str) -> bool:
    """A power cut may leave a record of ours cut short, or filled with zeros."""
    with reading(path):
        try:
            content = path.read_bytes().rstrip(b"\0")
        except FileNotFoundError:  # another job has just dropped it
            return True
    start = f'{{"id": {json.dumps(slide_id)}, "source": '.encode()
    return content.startswith(start) or start.startswith(content)


def _is_feature_file(path: Path) -> bool:
    try:
        SlideFeatures(path, path.stem)
    except SlidewiseError:
        return False
    return True


def _is_other_hdf5(path: Path) -> bool:
    try:
        with h5py.File(path, "r", locking=False) as file:
            return "provenance" not in file.attrs
    except OSError:
        return False


def _is_overlay(path: Path) -> bool:
    try:
        with Image.open(path, formats=["JPEG"]) as image:
            return image.info.get("comment") == OVERLAY_COMMENT
    except (OSError, Image.DecompressionBombError):
        return False
