"""Apply a fine-tuned classifier to patch images, which share one table."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from slidewise.engine.encoders.snapshots import Seen
from slidewise.engine.errors import SlideError, SlidewiseError
from slidewise.engine.inputs.fingerprint import fingerprint
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.report import Observer
from slidewise.engine.slides.images import read_patch
from slidewise.engine.store.atomic import write_atomically
from slidewise.engine.text import printable
from slidewise.probes.dense.applying import shares
from slidewise.probes.dense.classifying import probabilities
from slidewise.probes.dense.model import Model
from slidewise.probes.predict.folder import PATCHES
from slidewise.probes.report.files import csv_bytes

Entry = dict[str, Any]  # a row of predictions.csv, with the input's doubts and what it was read from


def classify_patches(model: Model, images: list[Source], seen: Seen, out: Path, observer: Observer) -> list[Entry]:
    """One entry for those that were read, and one for each that was not."""
    classes, read, failed = model.blueprint.classes, list[Source](), list[Entry]()

    def patches() -> Iterator[np.ndarray]:
        for number, image in enumerate(images):
            observer.progress(number, 0, 1, number / len(images))
            try:
                yield read_patch(image.path)
                read.append(image)
            except SlideError as error:
                failed.append({"slide_id": str(image.path), "status": "failed", "reason": str(error)})
                observer.note(f"{image.path}: failed: {error}")

    others = _other_rows(out / PATCHES, images)
    chances = probabilities(model, patches()).astype(float).round(6)
    best, header = chances.argmax(1), ("path", "predicted", *(f"p_{name}" for name in classes))
    rows = ([str(each.path), classes[code], *p] for each, code, p in zip(read, best, chances.tolist(), strict=True))
    write_atomically(out / PATCHES, csv_bytes(header, [*others, *rows]))
    known = any(seen.holds(fingerprint(image)) for image in read)
    whole = {"slide_id": PATCHES, "status": "done", "seen_in_training": known, "totals": shares(best, classes)}
    return [whole, *failed] if read else failed


def _other_rows(table: Path, images: list[Source]) -> list[list[Any]]:
    """Those of earlier runs, for patches that are not among these."""
    if not table.exists():
        return []
    try:
        _, *rows = csv.reader(table.read_text("utf-8").splitlines(), quoting=csv.QUOTE_NONNUMERIC)
    except (OSError, ValueError, csv.Error) as error:
        raise SlidewiseError(f"{table} has been changed, so cannot be added to: choose another --out.") from error
    now = {printable(str(image.path)) for image in images}
    return [row for row in rows if row and row[0] not in now]
