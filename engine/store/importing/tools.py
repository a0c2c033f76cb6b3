"""Read one file of TRIDENT, CLAM or STAMP: which tool wrote it, and what it says. `units.py` says what that means."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np

from slidewise.engine.core.errors import SlideError
from slidewise.engine.core.settings import UNKNOWN_WEIGHTS
from slidewise.engine.core.text import some
from slidewise.engine.store.importing.files import FoundFile
from slidewise.engine.store.importing.matrices import Matrix, hdf5_matrix, open_hdf5, torch_matrix
from slidewise.engine.store.layout import MPP_AT_1X

Tool = Literal["TRIDENT", "CLAM", "STAMP"]
STAMP_1 = re.compile(r"STAMP-extract-[^_]*_")  # how version 1 begins the name of its extractor


@dataclass(frozen=True)
class ToolFile:
    """One slide's features, with all that the tool recorded of their tiles, in the tool's own words and units."""

    tool: Tool
    features: Matrix
    coords: np.ndarray | None = None
    attrs: dict[str, Any] = field(default_factory=dict)
    encoder: str | None = None  # the tool's name for it
    scale: dict[str, Any] = field(default_factory=dict)  # `mpp` and `tile`, where the feature file itself states them

    @property
    def dtype(self) -> np.dtype:
        """The type in which the features are stored: their own, if a store has it."""
        is_half = self.features.dtype.kind == "f" and self.features.dtype.itemsize == 2
        return np.dtype(np.float16 if is_half else np.float32)

    def settings(self, name: str) -> dict[str, Any]:
        """What all the files of the folder `name` share. A saved model is applied only to features that agree on it."""
        made_by = f"{self.tool}'s {self.encoder}" if self.encoder else self.tool
        return {
            "architecture": f"{name}, {self.features.shape[1]} wide, from {made_by}",
            "weights_hash": UNKNOWN_WEIGHTS,
            **self.scale,
            "tissue": "imported",
            "dtype": self.dtype.name,
        }


def read_file(found: FoundFile) -> ToolFile:
    """Read a feature file and, where it does not describe its tiles itself, the file of patches that does."""
    if found.problem:
        raise SlideError(found.problem)
    if found.path.suffix == ".pt":
        features, is_numpy = torch_matrix(found.path)
        file = ToolFile("TRIDENT" if is_numpy else "CLAM", features)
    else:
        file = _read_hdf5(found.path)
    count = file.features.shape[0]
    if count and file.features.dtype.kind != "f":
        raise SlideError(f"its features are {file.features.dtype}, not floating-point numbers")
    if file.coords is not None and len(file.coords) != count:
        raise SlideError(f"it has {count:,} rows of features, but {len(file.coords):,} coordinates")
    states_scale = "target_magnification" in file.attrs or "patch_level" in file.attrs
    if found.patches and file.tool != "STAMP" and not (states_scale and "patch_size" in file.attrs):
        return _with_patches(file, found.patches)
    return file


def _read_hdf5(path: Path) -> ToolFile:
    with open_hdf5(path) as file:
        if "feats" in file:
            return _read_stamp(path, file)
        if "features" not in file:
            raise SlideError(f"it has neither `features` nor `feats`, but only {some(list(file)) or 'attributes'}")
        features = hdf5_matrix(path, file, "features")
        coords = _read_coords(path, file)
        attrs = _attributes(file["coords"]) if coords is not None else {}
        of_features = _attributes(file["features"])
    magnification = number(attrs, "target_magnification")
    tile = number(attrs, "patch_size")
    if not magnification and "savetodir" not in of_features:
        return ToolFile("CLAM", features, coords, attrs)
    scale = {"mpp": round(MPP_AT_1X / magnification, 4), "tile": round(tile)} if magnification and tile else {}
    encoder = str(of_features.get("encoder"))
    return ToolFile("TRIDENT", features, coords, attrs, None if encoder == "None" else encoder, scale)


def _read_stamp(path: Path, file: h5py.File) -> ToolFile:
    attrs = _attributes(file)
    if attrs.get("feat_type", "slide" if "encoder" in attrs else "tile") != "tile":
        raise SlideError("it holds the vector of a whole slide or patient; import the tiles' features")
    if "augmented" in file and file["augmented"][:].any():
        raise SlideError("some of its rows are of augmented copies of tiles")
    extractor = str(attrs.get("extractor", ""))
    if STAMP_1.match(extractor):  # it keeps the tiles' size in one file for the whole folder
        with suppress(OSError, ValueError, LookupError, TypeError):
            info = json.loads(path.with_name("info.json").read_bytes())
            attrs |= {key: info[key] for key in ("microns", "patch_size")}
    microns = stamp_tile_microns(attrs)
    tile = number(attrs, "tile_size_px")
    scale = {"mpp": round(microns / tile, 4), "tile": round(tile)} if microns and tile else {}
    features = hdf5_matrix(path, file, "feats")
    return ToolFile("STAMP", features, _read_coords(path, file), attrs, STAMP_1.sub("", extractor) or None, scale)


def stamp_tile_microns(attrs: Mapping[str, Any]) -> float | None:
    """A tile's side in a file of STAMP 2, whose version 2.1 renamed the attribute."""
    return number(attrs, "tile_size_um") or (number(attrs, "tile_size") if attrs.get("unit") == "um" else None)


def _with_patches(file: ToolFile, path: Path) -> ToolFile:
    with open_hdf5(path) as patches:
        coords = _read_coords(path, patches)
        if coords is None:
            raise SlideError(f"{path} has no `coords`")
        attrs = _attributes(patches["coords"])
        if "imgs" in patches:  # from CLAM's older create_patches.py
            attrs |= _attributes(patches["imgs"]) | {"image_side": patches["imgs"].shape[1]}
    count = file.features.shape[0]
    if len(coords) != count:
        raise SlideError(
            f"it has {count:,} rows, but {path} lists {len(coords):,} tiles: it is unfinished, or not theirs"
        )
    if file.coords is not None and not np.array_equal(file.coords, coords):
        raise SlideError(f"its coordinates are not those in {path}, which must be of another run")
    return replace(file, coords=coords, attrs=attrs)


def _read_coords(path: Path, file: h5py.File) -> np.ndarray | None:
    if "coords" not in file:
        return None
    matrix = hdf5_matrix(path, file, "coords")
    if matrix.shape[1] != 2:
        raise SlideError(f"its `coords` has the shape {matrix.shape}, and not an x and a y for each tile")
    coords = matrix.read().astype(np.float64)
    if not (np.isfinite(coords) & (coords >= 0)).all():
        raise SlideError("some of its coordinates are negative, or are not numbers")
    return coords


def _attributes(node: h5py.HLObject) -> dict[str, Any]:
    found = dict(node.attrs)
    return {key: value.decode(errors="replace") if isinstance(value, bytes) else value for key, value in found.items()}


def number(attrs: Mapping[str, Any], key: str) -> float | None:
    """An attribute that is a positive number. TRIDENT writes a missing one as the text `None`."""
    try:
        value = float(attrs[key])
    except (KeyError, TypeError, ValueError):
        return None
    return value if 0 < value < math.inf else None


def pair(attrs: Mapping[str, Any], key: str) -> np.ndarray | None:
    """An attribute that is two positive numbers, for x and y."""
    values = np.asarray(attrs.get(key, ()))
    is_pair = values.shape == (2,) and values.dtype.kind in "fiu"
    return values.astype(float) if is_pair and (np.isfinite(values) & (values > 0)).all() else None
