"""COCO JSON, whose boxes are x, y, width, height, and MIDOG's form of it, whose boxes are two corners."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slidewise.engine.core.errors import SlidewiseError, cause, reading
from slidewise.engine.core.text import some
from slidewise.probes.dense.settings import BoxForm

MAX_BYTES = 1_000_000_000
LOOK_ALIKE = re.compile(r"\b(not|non)[\s_-]*mito|hard[\s_-]*negative|impost[eo]r|look[\s_-]*alike", re.IGNORECASE)
OVERHANG_PX = 32  # MIDOG's boxes are 50 px around a point, which may lie on the edge
CLEAR_SHARE = 0.1  # of the boxes must be impossible in the form that is ruled out
FORMS = {"corners": "corner pairs (x1, y1, x2, y2), as MIDOG's", "coco": "x, y, width and height, as COCO's"}


@dataclass(frozen=True)
class Listed:
    """One image of a file."""

    name: str
    size: tuple[int, int]
    boxes: np.ndarray  # (N, 4) corners
    categories: list[str]
    file: Path


def read_coco(path: Path, form: BoxForm = "auto") -> tuple[list[Listed], str]:
    """The images, and the form that the boxes were read in."""
    with reading(path):
        if (size := path.stat().st_size) > MAX_BYTES:
            raise SlidewiseError(f"{path} holds {size:,} bytes, and the limit is {MAX_BYTES:,}.")
        content = path.read_bytes()
    try:
        document = json.loads(content)
        images, kinds = _by_id(document["images"], "image"), _by_id(document["categories"], "category")
        marks = list(document["annotations"])
        owners = [_known(mark["image_id"], images, "image") for mark in marks]
        names = [str(kinds[_known(mark["category_id"], kinds, "category")]["name"]).strip() for mark in marks]
        sizes = {key: (int(image["width"]), int(image["height"])) for key, image in images.items()}
        files = {key: str(image["file_name"]) for key, image in images.items()}
        if any(not isinstance(mark["bbox"], list) or len(mark["bbox"]) != 4 for mark in marks):
            raise ValueError("a bbox is not a list of four numbers")
        numbers = np.array([mark["bbox"] for mark in marks], float).reshape(-1, 4)
    except KeyError as error:
        raise SlidewiseError(f"{path} is not COCO JSON: the key {error} is missing.") from error
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise SlidewiseError(f"{path} is not COCO JSON: {cause(error)}.") from error
    boxes, form = _corners(path, numbers, np.array([sizes[owner] for owner in owners], float).reshape(-1, 2), form)
    rows = defaultdict(list)
    for row, owner in enumerate(owners):
        rows[owner].append(row)
    return [Listed(files[k], sizes[k], boxes[rows[k]], [names[row] for row in rows[k]], path) for k in images], form


def choose_classes(found: Sequence[str], asked: Sequence[str]) -> tuple[str, ...]:
    """The categories to detect. The others are background."""
    if unknown := [name for name in asked if name not in found]:
        raise SlidewiseError(f"No box has the category {unknown[0]!r}. Theirs are: {some(found, 20)}.")
    if not (classes := tuple(name for name in found if (name in asked if asked else not LOOK_ALIKE.search(name)))):
        raise SlidewiseError(f"There is no box to learn from. Categories in use: {some(found) or 'none'}.")
    return classes


def _key(value: Any) -> str:
    return str(value).removesuffix(".0")


def _by_id(entries: Any, what: str) -> dict[str, Any]:
    found = {_key(entry["id"]): entry for entry in entries}
    if len(found) < len(entries):
        raise ValueError(f"one {what} id is used twice")
    return found


def _known(value: Any, entries: dict[str, Any], what: str) -> str:
    if (key := _key(value)) not in entries:
        raise ValueError(f"an annotation names the {what} {value!r}, which is not listed")
    return key


def _corners(path: Path, numbers: np.ndarray, sizes: np.ndarray, form: BoxForm) -> tuple[np.ndarray, BoxForm]:
    """A form is taken only where every box is possible in it, and a clear share is not in the other."""
    if len(numbers) and np.abs(numbers).max() <= 1:
        raise SlidewiseError(f"The boxes of {path} are all within 0 and 1: they must be in pixels.")
    readings: dict[BoxForm, np.ndarray] = {
        "corners": numbers,
        "coco": np.hstack([numbers[:, :2], numbers[:, :2] + numbers[:, 2:]]),
    }
    wrong = {name: ~_possible(boxes, sizes) for name, boxes in readings.items()}
    if form == "auto":
        form, other = sorted(wrong, key=lambda name: wrong[name].sum())
        if wrong[other].sum() < CLEAR_SHARE * len(numbers):
            raise SlidewiseError(
                f"The boxes of {path} could be {FORMS['corners']}, or {FORMS['coco']}. "
                "Say which with --boxes corners or --boxes coco."
            )
    if wrong[form].any():
        row = int(wrong[form].argmax())
        raise SlidewiseError(
            f"Read as {FORMS[form]}, {wrong[form].sum():,} of the {len(numbers):,} boxes of {path} are empty or off "
            f"their image. The first is {numbers[row].tolist()}, on {sizes[row, 0]:g} x {sizes[row, 1]:g} px."
        )
    return readings[form], form


def _possible(boxes: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    start, end = boxes[:, :2], boxes[:, 2:]
    inside = (start >= -OVERHANG_PX) & (end <= sizes + OVERHANG_PX) & (start < sizes) & (end > 0)
    return (inside & (end > start)).all(1)
