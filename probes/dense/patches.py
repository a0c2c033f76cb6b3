"""Apply a fine-tuned classifier to patch images, which share one table."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from slidewise.engine.core.atomic import write_atomically
from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.progress import Observer
from slidewise.engine.core.text import printable
from slidewise.engine.encoders.snapshots import Seen
from slidewise.engine.inputs.fingerprint import fingerprint
from slidewise.engine.inputs.source import Source
from slidewise.engine.slides.images import read_patch
from slidewise.probes.dense.applying import shares
from slidewise.probes.dense.classifying import SAME_SIZE, probabilities
from slidewise.probes.dense.model import Model
from slidewise.probes.predict.folder import PATCHES
from slidewise.probes.report.files import csv_bytes

Entry = dict[str, Any]  # a row of predictions.csv, with the input's doubts and what it was read from


def classify_patches(
    model: Model, images: list[Source], mpp: float | None, seen: Seen, out: Path, observer: Observer
) -> list[Entry]:
    """One entry for those that were read, and one for each that was not. `mpp` is theirs, where the user gave it."""
    plan, read, failed = model.blueprint, list[Source](), list[Entry]()
    classes, microns = plan.classes, plan.mpp and plan.tile and plan.mpp * plan.tile

    def patches() -> Iterator[np.ndarray]:
        for number, image in enumerate(images):
            observer.progress(number, 0, 1, number / len(images))
            try:
                pixels = read_patch(image.path)
                if microns and mpp:
                    _check_span(pixels, mpp, microns)
                yield pixels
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
    if microns and not mpp:
        whole["doubts"] = [f"these hold only if each patch is {microns:.4g} µm wide; --slide-mpp has that checked"]
    return [whole, *failed] if read else failed


def _check_span(pixels: np.ndarray, mpp: float, microns: float) -> None:
    """A patch is resized whole to the encoder's input, so its span decides the scale."""
    height, width = (side * mpp for side in pixels.shape[:2])
    if max(height, width, microns) > SAME_SIZE * min(height, width, microns):
        raise SlideError(f"it spans {width:.4g} x {height:.4g} µm, and the model's patches {microns:.4g}")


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
