"""Show a user's own scores for the tiles of a stored slide: as a picture, in QuPath, or as a layer of the viewer."""

import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image

from slidewise.engine.core.atomic import write_atomically
from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.progress import Notice, Observer, as_observer
from slidewise.engine.slides.supervised import SlideReader
from slidewise.engine.store.features import SlideFeatures, tile_level0
from slidewise.engine.store.layers import Layer, write_layer
from slidewise.engine.store.sources import scanned_bounds
from slidewise.engine.store.store import Store, as_store
from slidewise.probes.predict.geojson import Shape, write_geojson
from slidewise.probes.report.overlays import Overlay

MAX_CLASSES = 256


def paint_scores(
    store: Store | str | Path,
    slide_id: str,
    scores: Any,
    *,
    encoder: str | None = None,
    classes: Sequence[str] | None = None,
    limits: tuple[float, float] | None = None,
    overlay: str | Path | None = None,
    geojson: str | Path | None = None,
    layer: str | Path | None = None,
    observer: Observer | None = None,
) -> Image.Image:
    """Paint one score for each tile on a small picture of its slide, and write the files that are asked for.

    Args:
        store: The store, or its folder.
        slide_id: The slide's id, as `status` shows it.
        scores: One for each row of the slide's features, as an array, a tensor or a list. They may be numbers or the
            names of classes; NaN and None leave a tile out. A dictionary gives several columns of numbers by name, of
            which the picture shows the first.
        encoder: Whose tiles are meant. It may be left out where the store has only one encoder.
        classes: The names of all classes, which keep their colours the same on every slide. `scores` may then also be
            each tile's class by its number, or (N, classes) probabilities.
        limits: The numbers at the two ends of the colour scale. By default, the slide's lowest and highest.
        overlay: A file to write the picture to, such as `case-1.jpg` or `case-1.png`.
        geojson: A file to write the tiles to, with their scores, for QuPath.
        layer: A folder to add the scores to, which `slidewise view STORE --layer FOLDER` shows.
        observer: Is warned if the picture cannot show the slide's tissue.

    Returns:
        The picture, which a notebook shows by itself.
    """
    store = as_store(store)
    file = store.slide(slide_id, encoder)
    corners = file.placed_coords()
    scored = _as_layer(scores, file, classes, limits)
    picture_format = overlay and Image.registered_extensions().get(Path(overlay).suffix.lower())
    if overlay and picture_format not in ("JPEG", "PNG"):
        raise SlidewiseError(f"The name of the overlay {overlay} must end in .jpg or .png.")
    record = store.record(slide_id)
    with SlideReader() as reader:
        canvas = Overlay.of_stored(file, record, reader)
        bounds = scanned_bounds(file, record, reader.open) if geojson else None
    if not canvas.has_tissue:
        text = f"The picture shows no tissue, since the slide of {slide_id} is unknown, has moved or cannot be read."
        as_observer(observer).warn(Notice("source-gone", text))

    _paint(canvas, corners, tile_level0(file.attrs), scored)
    content = io.BytesIO(canvas.jpeg())
    picture = Image.open(content).convert("RGB")
    if overlay:
        if picture_format == "PNG":
            content = io.BytesIO()
            picture.save(content, "PNG")
        write_atomically(user_path(overlay), content.getvalue())
    if geojson:
        shapes = _shapes(corners, tile_level0(file.attrs), scored)
        write_geojson(user_path(geojson), shapes, scored.columns if scored.is_classes else (), bounds)
    if layer:
        write_layer(layer, file, scored)
    return picture


def _as_layer(
    scores: Any, file: SlideFeatures, classes: Sequence[str] | None, limits: tuple[float, float] | None
) -> Layer:
    if limits is not None and not -np.inf < limits[0] < limits[1] < np.inf:
        raise SlidewiseError(f"limits must be a lower number and then a higher one, not {limits}.")
    if isinstance(scores, Mapping):
        if not scores or classes is not None:
            raise SlidewiseError("A dictionary of scores needs at least one column of numbers, and takes no classes.")
        columns = [_numbers(_per_tile(column, file), 1) for column in scores.values()]
        return Layer(np.hstack(columns), tuple(map(str, scores)), limits=limits)

    values = _per_tile(scores, file)
    is_names = values.ndim == 1 and any(isinstance(value, str) for value in values.tolist())
    if classes is None and not is_names:
        return Layer(_numbers(values, 1), ("score",), limits=limits)
    if classes is None:
        classes = sorted({value for value in values.tolist() if isinstance(value, str)})
    names = tuple(map(str, classes))
    if not 0 < len(set(names)) == len(names) <= MAX_CLASSES:
        raise SlidewiseError(f"There must be 1 to {MAX_CLASSES} classes, each with a name of its own.")
    return Layer(_one_hot(values, names) if values.ndim == 1 else _numbers(values, len(names)), names, is_classes=True)


def _per_tile(scores: Any, file: SlideFeatures) -> np.ndarray:
    if hasattr(scores, "detach"):  # a tensor, which may be on a GPU or of a type that NumPy lacks
        scores = scores.detach().cpu().double()
    values = np.asarray(scores, object if isinstance(scores, list | tuple) else None)
    if values.ndim not in (1, 2) or len(values) != len(file):
        raise SlidewiseError(
            f"{file.id} has {len(file):,} tiles, but the scores have the shape {values.shape}. "
            "Give one for each row of its features, with NaN for a tile that has none."
        )
    return values


def _numbers(values: np.ndarray, columns: int) -> np.ndarray:
    """(N, columns) float32."""
    if values.size != len(values) * columns:
        raise SlidewiseError(
            f"The scores have {values.shape[1]} columns, not {columns}. "
            "Name each with `classes`, or give a dictionary of columns."
        )
    try:
        with np.errstate(over="ignore"):
            numbers = values.astype(np.float32).reshape(-1, columns)
    except (TypeError, ValueError) as error:
        raise SlidewiseError(f"The scores are not all numbers: {error}.") from error
    if np.isinf(numbers).any():
        raise SlidewiseError("Some scores are infinite, or too large. Give NaN for a tile that has none.")
    return numbers


def _one_hot(values: np.ndarray, names: tuple[str, ...]) -> np.ndarray:
    codes: dict[object, int] = {key: code for code, name in enumerate(names) for key in (name, code)}
    one_hot = np.full((len(values), len(names)), np.nan, np.float32)
    for row, value in enumerate(values.tolist()):
        if value in codes:
            one_hot[row] = np.arange(len(names)) == codes[value]
        elif value is not None and not (isinstance(value, float) and np.isnan(value)):
            raise SlidewiseError(f"The score {value!r} in row {row} is neither a class's name nor its number.")
    return one_hot


def _paint(canvas: Overlay, corners: np.ndarray, tile: tuple[int, int], scored: Layer) -> None:
    values = scored.values if scored.is_classes else scored.values[:, :1]
    known = ~np.isnan(values).any(axis=1)
    if not known.any():
        return
    if scored.is_classes:
        shares = values[known] - min(0, values[known].min() - 1)  # logits too: the painter looks for the highest over 0
        canvas.class_map(corners[known], tile, shares, scored.columns)
        return
    column = values[known, 0].astype(float)
    low, high = scored.limits or (column.min(), column.max())
    canvas.heatmap(corners[known], tile, ((column - low) / (high - low or 1)).clip(0, 1))
    highest, lowest = canvas.key.values()
    canvas.key = {f"{high:.4g}: {scored.columns[0]}": highest, f"{low:.4g}: {scored.columns[0]}": lowest}


def _shapes(corners: np.ndarray, tile: tuple[int, int], scored: Layer) -> Iterator[Shape]:
    boxes = shapely.box(*corners.T, *(corners + tile).T)
    for box, values in zip(boxes, scored.values, strict=True):
        pairs = zip(scored.columns, values.tolist(), strict=True)
        measurements = {name: value for name, value in pairs if not np.isnan(value)}
        if measurements:
            label = scored.columns[int(np.nanargmax(values))] if scored.is_classes else None
            yield Shape(box, "tile", label, measurements)
