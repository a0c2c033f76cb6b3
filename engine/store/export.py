"""Write a store's features as other tools read them."""

import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from shutil import copyfileobj
from typing import Any

import h5py
import numpy as np

from slidewise.engine.core.claim import claims_in
from slidewise.engine.core.errors import SlidewiseError, reading
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.run_folder import MANIFEST, RunFolder, Staging
from slidewise.engine.core.settings import ExportFormat
from slidewise.engine.core.tables import TableSource
from slidewise.engine.core.text import as_utf8
from slidewise.engine.core.validation import check_choice, check_range
from slidewise.engine.store.export_anndata import to_anndata
from slidewise.engine.store.export_tiles import to_tiles
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.store import Store, as_store

ROWS_A_GROUP = 8192


def export(
    store: Store | str | Path,
    to: ExportFormat,
    out: str | Path,
    encoder: str | None = None,
    *,
    slide_ids: str | Sequence[str] = (),
    tiles: TableSource | None = None,
    per_slide: int | None = None,
) -> int:
    """Write an encoder's features or tiles for another tool. No file takes its name until all are written.

    Args:
        store: The store, or its folder.
        to: `clam`, `stamp`, `parquet` or `anndata` for the tiles' features, `slides` for one vector a slide, or
            `tiles` for pictures of tiles.
        out: A new or empty folder outside the store.
        encoder: The encoder's folder in the store. It may be left out where the store has only one.
        slide_ids: The slides to export. By default, all.
        tiles: For `tiles`: a table of the tiles to write, with the columns `slide_id`, `x` and `y`.
        per_slide: For `tiles`: at most so many of each slide, drawn at random, and the same on every run.

    Returns:
        The number of slides that were written.
    """
    check_choice("to", to, ExportFormat)
    check_range("per_slide", per_slide, 1)
    store = as_store(store)
    out = user_path(out)
    encoder = store.choose_encoder(encoder)
    slide_ids = [slide_ids] if isinstance(slide_ids, str) else list(dict.fromkeys(slide_ids))
    chooses_tiles = tiles is not None or per_slide is not None
    if chooses_tiles and to != "tiles":
        raise SlidewiseError("--tiles and --per-slide choose the pictures of --to tiles, and apply to no other export.")
    if to == "tiles" and not chooses_tiles and not slide_ids:
        raise SlidewiseError("Choose the tiles to export, with --tiles TABLE, --per-slide N or --slide ID.")
    if out.resolve().is_relative_to(store.root.resolve()):
        raise SlidewiseError(f"{out} is inside the store; export to a folder of its own.")
    with RunFolder(out, "export") as folder:
        _refuse_unless_empty(folder)
        slides = store.chosen_slides(slide_ids or None, encoder)
        patch_parts = [slide.id for slide in slides if slide.holds_patches]
        if patch_parts and to not in ("parquet", "anndata"):
            raise SlidewiseError(
                f"--to {to} takes slides, and {patch_parts[0]} holds patches. Parquet and AnnData take both."
            )
        with folder.staging() as staging:
            if to == "tiles":
                return to_tiles(store, slides, staging, tiles, per_slide)
            EXPORTERS[to](store, slides, encoder, staging)
    return len(slides)


def _refuse_unless_empty(folder: RunFolder) -> None:
    """What an interrupted export left does not count, since it is replaced."""
    ours = {MANIFEST, *(claim.name for claim in claims_in(folder.path))}
    if folder.earlier and not folder.earlier.finished:
        ours.update(Path(name).parts[0] for name in folder.earlier.published)
    with reading(folder.path):
        if any(path.name not in ours for path in folder.path.iterdir()):
            raise SlidewiseError(
                f"{folder.path} is not an empty folder, and an export never mixes with or replaces other files."
            )


def to_clam(store: Store, slides: list[SlideFeatures], encoder: str, staging: Staging) -> None:
    """A tensor, a copy of the feature file and a file of patches. A slide without coordinates gets only the tensor."""
    import torch

    for slide in slides:
        features = slide.rows[:]
        tensor_file = io.BytesIO()  # torch would hide a full disk behind an error of its own
        torch.save(torch.from_numpy(features), tensor_file)
        with staging.open(f"pt_files/{slide.id}.pt") as file:
            file.write(tensor_file.getbuffer())
        if not slide.has_coords:
            continue
        with staging.open(f"h5_files/{slide.id}.h5") as file, slide.path.open("rb") as original:
            copyfileobj(original, file)
        coords = slide.placed_coords()  # read after the copy, so that a file replaced meanwhile is refused
        patches = io.BytesIO()
        with h5py.File(patches, "w") as target:
            target.create_dataset("coords", data=coords).attrs.update(_clam_attributes(slide))
        with staging.open(f"patches/{slide.id}.h5") as file:
            file.write(patches.getbuffer())


def _clam_attributes(slide: SlideFeatures) -> dict[str, Any]:
    """CLAM reads `patch_size` pixels of `patch_level`, without resizing. Only level 0 has one number in all readers."""
    attrs = slide.attrs
    size = (attrs["level0_width"], attrs["level0_height"])
    return {
        **{key: attrs[key] for key in ("name", "patch_size_level0", "patch_height_level0") if key in attrs},
        "patch_level": 0,
        "patch_size": attrs["patch_size_level0"],
        "downsample": (1.0, 1.0),
        "level_dim": size,
        "downsampled_level_dim": size,
    }


def to_stamp(store: Store, slides: list[SlideFeatures], encoder: str, staging: Staging) -> None:
    """An HDF5 file for each slide, with float16 features and coordinates in microns."""
    for slide in slides:
        with np.errstate(over="ignore"):
            features = slide.features.astype(np.float16)
        if not np.isfinite(features).all():
            raise SlidewiseError(f"The features of {slide.id} do not fit float16, which STAMP reads.")
        coords = slide.placed_coords()
        attrs = slide.attrs
        if "mpp" not in attrs:
            raise SlidewiseError(
                f"STAMP's coordinates are microns, and the scale of {slide.id} is not known. "
                "Run `slidewise import` again with --slides or --slide-mpp."
            )
        content = io.BytesIO()  # HDF5 does not recover from a full disk
        with h5py.File(content, "w") as target:
            target["feats"] = features
            target["coords"] = (coords * slide.provenance["slide_mpp"]).astype(np.float32)
            target.attrs.update(
                extractor=encoder,
                unit="um",
                tile_size_um=float(attrs["mpp"] * attrs["patch_size"]),
                tile_size_px=int(attrs["patch_size"]),
                feat_type="tile",
            )
        with staging.open(f"{slide.id}.h5") as file:
            file.write(content.getbuffer())


def to_parquet(store: Store, slides: list[SlideFeatures], encoder: str, staging: Staging) -> None:
    """One table with a row for each tile or patch."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    width = slides[0].rows.shape[1]
    columns = {
        "slide_id": pa.string(),
        "patient_id": pa.string(),
        "x": pa.int64(),
        "y": pa.int64(),
        "path": pa.string(),
    }
    schema = pa.schema(columns | {"features": pa.list_(pa.float32(), width)}, metadata={"encoder": encoder})

    def groups(slide: SlideFeatures) -> Iterator[pa.Table]:
        coords = slide.coords
        record = store.record(slide.id)
        paths = [as_utf8(path) for path in slide.paths or ()] if coords is None else []
        for start in range(0, len(slide), ROWS_A_GROUP):
            rows = slice(start, start + ROWS_A_GROUP)
            values = slide.rows[rows]
            nothing = [None] * len(values)
            x, y = (nothing, nothing) if coords is None else coords[rows].T
            slide_ids = [as_utf8(slide.id)] * len(values)
            patients = [record.patient if record else None] * len(values)
            vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), width)
            yield pa.table([slide_ids, patients, x, y, paths[rows] or nothing, vectors], schema=schema)

    ids = ["slide_id", "patient_id"]
    with (
        staging.open("features.parquet") as file,
        ParquetWriter(file, schema, use_dictionary=ids, write_statistics=list(columns), compression="none") as writer,
    ):
        for slide in slides:
            for group in groups(slide):
                writer.write_table(group)


def to_slides(store: Store, slides: list[SlideFeatures], encoder: str, staging: Staging) -> None:
    """One table with a row for each slide, whose vector is the mean of its tiles' features."""
    import pyarrow as pa
    from pyarrow.parquet import write_table

    means = np.empty((len(slides), slides[0].rows.shape[1]), np.float32)
    for mean, slide in zip(means, slides, strict=True):
        mean[:] = sum(block.sum(axis=0, dtype=np.float64) for block in slide.rows.blocks()) / len(slide)
    columns = {
        "slide_id": pa.array([as_utf8(slide.id) for slide in slides], pa.string()),
        "patient_id": pa.array([store.patient(slide.id) for slide in slides], pa.string()),
        "tiles": pa.array([len(slide) for slide in slides], pa.int64()),
        "features": pa.FixedSizeListArray.from_arrays(means.ravel(), means.shape[1]),
    }
    with staging.open("slides.parquet") as file:
        write_table(pa.table(columns, metadata={"encoder": encoder}), file)


EXPORTERS: dict[str, Callable[[Store, list[SlideFeatures], str, Staging], None]] = {
    "clam": to_clam,
    "stamp": to_stamp,
    "parquet": to_parquet,
    "slides": to_slides,
    "anndata": to_anndata,
}
