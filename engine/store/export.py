"""Write a store's features as other tools read them."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from shutil import copyfileobj

import h5py
import numpy as np

from slidewise.engine.core.claim import claims_in
from slidewise.engine.core.errors import SlidewiseError, reading
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.run_folder import MANIFEST, RunFolder, Staging
from slidewise.engine.core.settings import ExportFormat
from slidewise.engine.core.text import as_utf8
from slidewise.engine.core.validation import check_choice
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.rows import check_unchanged
from slidewise.engine.store.store import Store, as_store

ROWS_A_GROUP = 8192


def export(store: Store | str | Path, to: ExportFormat, out: str | Path, encoder: str | None = None) -> int:
    """Write one encoder's features in another tool's layout. No file takes its name until all are written.

    Args:
        store: The store, or its folder.
        to: The layout: `clam`, `stamp` or `parquet`.
        out: A new or empty folder outside the store.
        encoder: The encoder's folder in the store. It may be left out where the store has only one.

    Returns:
        The number of slides that were written.
    """
    check_choice("to", to, ExportFormat)
    store = as_store(store)
    out = user_path(out)
    encoder = store.choose_encoder(encoder)
    if out.resolve().is_relative_to(store.root.resolve()):
        raise SlidewiseError(f"{out} is inside the store; export to a folder of its own.")
    with RunFolder(out, "export") as folder:
        _refuse_unless_empty(folder)
        slides = list(store.slides(encoder))
        patch_parts = [slide.id for slide in slides if slide.holds_patches]
        if patch_parts and to != "parquet":
            raise SlidewiseError(f"{to.upper()} takes slides, and {patch_parts[0]} holds patches. Parquet takes both.")
        if not slides:
            raise SlidewiseError(f"{store.root / encoder} has no slide that is up to date.")
        with folder.staging() as staging:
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
    """A tensor and a copy of the feature file for each slide."""
    import torch

    for slide in slides:
        tensor_file = io.BytesIO()  # torch would hide a full disk behind an error of its own
        torch.save(torch.from_numpy(slide.rows[:]), tensor_file)
        with staging.open(f"pt_files/{slide.id}.pt") as file:
            file.write(tensor_file.getbuffer())
        with staging.open(f"h5_files/{slide.id}.h5") as file, slide.path.open("rb") as original:
            copyfileobj(original, file)
            check_unchanged(slide.path, slide.rows.stamp, original.fileno())


def to_stamp(store: Store, slides: list[SlideFeatures], encoder: str, staging: Staging) -> None:
    """An HDF5 file for each slide, with float16 features and coordinates in microns."""
    for slide in slides:
        with np.errstate(over="ignore"):
            features = slide.features.astype(np.float16)
        if not np.isfinite(features).all():
            raise SlidewiseError(f"The features of {slide.id} do not fit float16, which STAMP reads.")
        attrs = slide.attrs
        content = io.BytesIO()  # HDF5 does not recover from a full disk
        with h5py.File(content, "w") as target:
            target["feats"] = features
            target["coords"] = (np.asarray(slide.coords) * slide.provenance["slide_mpp"]).astype(np.float32)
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


EXPORTERS: dict[str, Callable[[Store, list[SlideFeatures], str, Staging], None]] = {
    "clam": to_clam,
    "stamp": to_stamp,
    "parquet": to_parquet,
}
