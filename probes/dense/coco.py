"""COCO JSON, whose boxes are x, y, width, height, and MIDOG's form of it, whose boxes are two corners."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slidewise.engine.core.decoding import decode_text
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
    """One image that a COCO file lists, with its boxes."""

    name: str
    size: tuple[int, int]
    boxes: np.ndarray  # (N, 4) corners
    categories: list[str]  # one for each box
    file: Path


def read_coco(path: Path, form: BoxForm = "auto") -> tuple[list[Listed], str]:
    """The images that the file lists, and the form that its boxes were read in."""
    with reading(path):
        size = path.stat().st_size
        if size > MAX_BYTES:
            raise SlidewiseError(f"{path} holds {size:,} bytes, and the limit is {MAX_BYTES:,}.")
        text = decode_text(path.read_bytes(), path)
    try:
        document = json.loads(text)
        images = _by_id(document["images"], "image")
        sizes = {key: (int(image["width"]), int(image["height"])) for key, image in images.items()}
        file_names = {key: str(image["file_name"]) for key, image in images.items()}
        categories = _by_id(document["categories"], "category")
        image_ids = []
        names = []
        bboxes = []
        for annotation in document["annotations"]:
            image_ids.append(_known(annotation["image_id"], images, "image"))
            category = categories[_known(annotation["category_id"], categories, "category")]
            names.append(str(category["name"]).strip())
            if not isinstance(annotation["bbox"], list) or len(annotation["bbox"]) != 4:
                raise ValueError("a bbox is not a list of four numbers")
            bboxes.append(annotation["bbox"])
        numbers = np.array(bboxes, float).reshape(-1, 4)
    except KeyError as error:
        raise SlidewiseError(f"{path} is not COCO JSON: the key {error} is missing.") from error
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise SlidewiseError(f"{path} is not COCO JSON: {cause(error)}.") from error

    image_sizes = np.array([sizes[key] for key in image_ids], float).reshape(-1, 2)
    boxes, form = _corners(path, numbers, image_sizes, form)
    rows = defaultdict(list)
    for row, key in enumerate(image_ids):
        rows[key].append(row)
    listed = [
        Listed(file_names[key], sizes[key], boxes[rows[key]], [names[row] for row in rows[key]], path) for key in images
    ]
    return listed, form


def choose_classes(found: Sequence[str], asked: Sequence[str]) -> tuple[str, ...]:
    """The categories to detect: those asked for, or else all but look-alikes. The others are background."""
    for name in asked:
        if name not in found:
            raise SlidewiseError(f"No box has the category {name!r}. Theirs are: {some(found, 20)}.")
    if asked:
        return tuple(name for name in found if name in asked)
    classes = tuple(name for name in found if not LOOK_ALIKE.search(name))
    if not classes:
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
    key = _key(value)
    if key not in entries:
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
    start = boxes[:, :2]
    end = boxes[:, 2:]
    inside = (start >= -OVERHANG_PX) & (end <= sizes + OVERHANG_PX) & (start < sizes) & (end > 0)
    return (inside & (end > start)).all(1)
