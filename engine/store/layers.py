"""A layer holds the user's own scores for the tiles of many slides: a folder with one file for each slide."""

import hashlib
import io
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from slidewise.engine.core.atomic import write_atomically
from slidewise.engine.core.errors import SlidewiseError, cause, check_format
from slidewise.engine.core.paths import user_path
from slidewise.engine.store.features import SlideFeatures, tile_level0

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Layer:
    """The scores of one slide's tiles."""

    values: np.ndarray  # (N, columns) float32, in the order of the slide's coords; NaN leaves a tile unpainted
    columns: tuple[str, ...]
    is_classes: bool = False  # the columns are classes, and a tile is painted as its highest
    limits: tuple[float, float] | None = None  # the ends of the colour scale; by default, the range of the values


def layer_path(folder: str | Path, slide_id: str) -> Path:
    """Where a layer keeps the scores of this slide."""
    return user_path(folder) / f"{slide_id}.npz"


def write_layer(folder: str | Path, slide: SlideFeatures, layer: Layer) -> Path:
    """Add the slide's scores to the layer in `folder`, or replace them. Returns their file."""
    content = io.BytesIO()
    np.savez(
        content,
        format_version=FORMAT_VERSION,
        tiles=_tiles_hash(slide),
        fingerprints=np.array(slide.fingerprints),
        values=layer.values.astype(np.float32),
        columns=np.array(layer.columns),
        is_classes=layer.is_classes,
        limits=np.array(layer.limits or (), float),
    )
    path = layer_path(folder, slide.id)
    write_atomically(path, content.getvalue())
    return path


def read_layer(folder: str | Path, slide: SlideFeatures) -> Layer | None:
    """The slide's scores, or None if the layer has none. Scores of other tiles or another slide are refused."""
    path = layer_path(folder, slide.id)
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            check_format(path, int(stored["format_version"]), FORMAT_VERSION)
            is_same_slide = not set(slide.fingerprints).isdisjoint(stored["fingerprints"].tolist())
            if not is_same_slide or str(stored["tiles"]) != _tiles_hash(slide):
                raise SlidewiseError(f"{path} scores other tiles than {slide.id} has now. Save its scores again.")
            columns = tuple(stored["columns"].tolist())
            values = stored["values"].astype(np.float32).reshape(len(slide), len(columns))
            limits = stored["limits"].tolist()
            return Layer(values, columns, bool(stored["is_classes"]), (limits[0], limits[1]) if limits else None)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, EOFError, LookupError, ValueError, TypeError, zipfile.BadZipFile) as error:
        raise SlidewiseError(f"{path} is not a readable file of a layer: {cause(error)}") from error


def _tiles_hash(slide: SlideFeatures) -> str:
    places = np.vstack([slide.placed_coords(), tile_level0(slide.attrs)]).astype("<i8")
    return hashlib.sha256(places.tobytes()).hexdigest()[:32]
