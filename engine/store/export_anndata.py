"""Write features as the `.h5ad` file that anndata and scanpy read, in bounded memory and without either of them."""

from collections.abc import Sequence

import h5py
import numpy as np

from slidewise.engine.core.run_folder import Staging
from slidewise.engine.core.text import as_utf8
from slidewise.engine.store.features import SlideFeatures, tile_level0
from slidewise.engine.store.store import Store
from slidewise.engine.store.writer import Rows, write_hdf5

# Each element of the file names its kind, and the version of that kind's layout.
VERSIONS = {"anndata": "0.1.0", "dict": "0.1.0"} | dict.fromkeys(
    ("array", "string-array", "string", "categorical", "dataframe"), "0.2.0"
)


def to_anndata(store: Store, slides: list[SlideFeatures], encoder: str, staging: Staging) -> None:
    """One file with an observation for each tile or patch. `obsm["spatial"]` holds the tiles' centres."""
    width = slides[0].rows.shape[1]
    counts = [len(slide) for slide in slides]

    def describe(file: h5py.File) -> None:
        _mark(file, "anndata")
        _mark(file["X"], "array")
        _frame(file, "var", np.array([f"{encoder}_{number}" for number in range(width)], object), {})
        names = np.array([f"{as_utf8(slide.id)}:{row}" for slide in slides for row in range(len(slide))], object)
        obs = _frame(file, "obs", names, _columns(slides), first=("slide_id", "patient_id"))
        _categorical(obs, "slide_id", [slide.id for slide in slides], counts)
        _categorical(obs, "patient_id", [store.patient(slide.id) for slide in slides], counts)
        obsm = _mark(file.create_group("obsm"), "dict")
        if all(slide.has_coords for slide in slides):
            centres = [slide.placed_coords() + np.divide(tile_level0(slide.attrs), 2) for slide in slides]
            _array(obsm, "spatial", np.concatenate(centres))
        uns = _mark(file.create_group("uns"), "dict")
        _mark(uns.create_dataset("encoder", data=encoder), "string")

    blocks = (block for slide in slides for block in slide.rows.blocks())
    with staging.open("features.h5ad") as file:
        write_hdf5(file, "X", Rows((sum(counts), width), np.dtype(np.float32), blocks), describe)


def _columns(slides: list[SlideFeatures]) -> dict[str, np.ndarray]:
    """Those that any slide has. The other slides get NaN, or an empty path."""
    columns = {"row": np.concatenate([np.arange(len(slide)) for slide in slides])}

    def add(name: str, of_slides: list, missing: object) -> None:
        if any(values is not None for values in of_slides):
            pairs = zip(slides, of_slides, strict=True)
            columns[name] = np.concatenate([[missing] * len(slide) if own is None else own for slide, own in pairs])

    coords = [slide.coords for slide in slides]
    for axis, name in enumerate("xy"):
        add(name, [None if own is None else own[:, axis] for own in coords], np.nan)
    for name in ("tissue_share", "focus"):
        add(name, [slide.dataset(name) for slide in slides], np.nan)
    paths = [slide.paths if slide.holds_patches else None for slide in slides]
    add("path", [own and np.array([as_utf8(path) for path in own], object) for own in paths], "")
    return columns


def _mark(node: h5py.HLObject, kind: str) -> h5py.HLObject:
    node.attrs.update({"encoding-type": kind, "encoding-version": VERSIONS[kind]})
    return node


def _array(group: h5py.Group, name: str, values: np.ndarray) -> None:
    if values.dtype == object:
        _mark(group.create_dataset(name, data=values, dtype=h5py.string_dtype()), "string-array")
    else:
        _mark(group.create_dataset(name, data=values), "array")


def _frame(
    file: h5py.File, name: str, index: np.ndarray, columns: dict[str, np.ndarray], first: Sequence[str] = ()
) -> h5py.Group:
    """A data frame. The caller adds the columns that are named in `first`."""
    frame = _mark(file.create_group(name), "dataframe")
    frame.attrs["_index"] = "_index"
    frame.attrs.create("column-order", np.array([*first, *columns], object), dtype=h5py.string_dtype())
    for column, values in {"_index": index, **columns}.items():
        _array(frame, column, values)
    return frame


def _categorical(frame: h5py.Group, name: str, of_slides: Sequence[str | None], counts: list[int]) -> None:
    codes = {text: code for code, text in enumerate(dict.fromkeys(filter(None, of_slides)))}
    group = _mark(frame.create_group(name), "categorical")
    group.attrs["ordered"] = False
    _array(group, "categories", np.array([as_utf8(text) for text in codes], object))
    _array(group, "codes", np.repeat([codes[text] if text else -1 for text in of_slides], counts).astype(np.int32))
