"""Write a store's features as other tools read them."""

from collections.abc import Callable, Iterator
from pathlib import Path
from shutil import copyfileobj, rmtree

import h5py
import numpy as np

from slidewise.engine.core.atomic import atomic_file
from slidewise.engine.core.errors import SlidewiseError, writing
from slidewise.engine.core.paths import user_path
from slidewise.engine.core.settings import ExportFormat
from slidewise.engine.core.text import as_utf8
from slidewise.engine.core.validation import check_choice
from slidewise.engine.store.features import SlideFeatures
from slidewise.engine.store.store import Store, as_store

ROWS_A_GROUP = 8192


def export(store: Store | str | Path, to: ExportFormat, out: str | Path, encoder: str | None = None) -> int:
    """Export one encoder's features into the new or empty folder `out`. Returns the number of slides."""
    check_choice("to", to, ExportFormat)
    store, out = as_store(store), user_path(out)
    encoder = store.choose_encoder(encoder)
    with writing(out):
        taken = out.exists() and (not out.is_dir() or any(out.iterdir()))
    if taken:
        raise SlidewiseError(f"{out} is not an empty folder, and an export never mixes with or replaces other files.")
    if out.resolve().is_relative_to(store.root.resolve()):
        raise SlidewiseError(f"{out} is inside the store; export to a folder of its own.")
    slides = list(store.slides(encoder))
    if to != "parquet" and (parts := [slide.id for slide in slides if slide.holds_patches]):
        raise SlidewiseError(f"{to.upper()} takes slides, and {parts[0]} holds patches. Parquet takes both.")
    if not slides:
        raise SlidewiseError(f"{store.root / encoder} has no slide that is up to date.")
    try:
        EXPORTERS[to](store, slides, encoder, out)
    except BaseException:  # half an export would pass for a smaller cohort; all that `out` holds is ours
        for path in out.glob("*"):
            rmtree(path) if path.is_dir() else path.unlink()
        raise
    return len(slides)


def to_clam(store: Store, slides: list[SlideFeatures], encoder: str, out: Path) -> None:
    import torch

    for slide in slides:
        with atomic_file(out / f"pt_files/{slide.id}.pt") as file:
            torch.save(torch.from_numpy(np.array(slide.features, np.float32)), file)
        with atomic_file(out / f"h5_files/{slide.id}.h5") as file, slide.path.open("rb") as original:
            copyfileobj(original, file)


def to_stamp(store: Store, slides: list[SlideFeatures], encoder: str, out: Path) -> None:
    for slide in slides:
        with np.errstate(over="ignore"):
            features = slide.features.astype(np.float16)
        if not np.isfinite(features).all():
            raise SlidewiseError(f"The features of {slide.id} do not fit float16, which STAMP reads.")
        attrs, (mpp_x, mpp_y) = slide.attrs, slide.provenance["slide_mpp"]
        with atomic_file(out / f"{slide.id}.h5") as file, h5py.File(file, "w") as target:
            target["feats"] = features
            target["coords"] = (np.asarray(slide.coords) * (mpp_x, mpp_y)).astype(np.float32)
            target.attrs.update(
                extractor=encoder,
                unit="um",
                tile_size_um=float(attrs["mpp"] * attrs["patch_size"]),
                tile_size_px=int(attrs["patch_size"]),
                feat_type="tile",
            )


def to_parquet(store: Store, slides: list[SlideFeatures], encoder: str, out: Path) -> None:
    """One table with a row for each tile or patch."""
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    width = slides[0].features.shape[1]
    columns = {
        "slide_id": pa.string(),
        "patient_id": pa.string(),
        "x": pa.int64(),
        "y": pa.int64(),
        "path": pa.string(),
    }
    schema = pa.schema(columns | {"features": pa.list_(pa.float32(), width)}, metadata={"encoder": encoder})

    def groups(slide: SlideFeatures) -> Iterator[pa.Table]:
        features, coords, record = slide.features, slide.coords, store.record(slide.id)
        paths = [as_utf8(path) for path in slide.paths or ()] if coords is None else []
        for start in range(0, len(slide), ROWS_A_GROUP):
            rows = slice(start, start + ROWS_A_GROUP)
            values = np.asarray(features[rows], np.float32)
            nothing = [None] * len(values)
            x, y = (nothing, nothing) if coords is None else coords[rows].T
            ids = ([as_utf8(slide.id)] * len(values), [record and record.patient] * len(values))
            vectors = pa.FixedSizeListArray.from_arrays(values.ravel(), width)
            yield pa.table([*ids, x, y, paths[rows] or nothing, vectors], schema=schema)

    ids = ["slide_id", "patient_id"]
    with (
        atomic_file(out / "features.parquet") as file,
        ParquetWriter(file, schema, use_dictionary=ids, write_statistics=list(columns), compression="none") as writer,
    ):
        for slide in slides:
            for group in groups(slide):
                writer.write_table(group)


EXPORTERS: dict[str, Callable[[Store, list[SlideFeatures], str, Path], None]] = {
    "clam": to_clam,
    "stamp": to_stamp,
    "parquet": to_parquet,
}
