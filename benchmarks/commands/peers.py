"""What a user would write in place of the commands that read slides and stores. None of it checks or reports."""

import shutil
from functools import cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np

BATCH = 8  # with channels last and no workers: the plain loop's best in `python -m benchmarks`


def feature_files(store: Path) -> list[Path]:
    return sorted(store.glob("*/*.h5"))


def read(path: Path, name: str = "features") -> np.ndarray:
    with h5py.File(path) as file:
        return file[name][:]


def inspect(given: Path, out: Path) -> None:
    """Otsu's threshold on a thumbnail's saturation, and the tiles that are half tissue."""
    from openslide import OpenSlide
    from skimage.filters import threshold_otsu
    from skimage.measure import block_reduce

    for path in sorted(given.glob("*.svs")):
        with OpenSlide(path) as slide:
            mpp = float(slide.properties["openslide.mpp-x"])
            thumbnail = slide.get_thumbnail([round(side * mpp / 8) for side in slide.dimensions])
        saturation = np.asarray(thumbnail.convert("HSV"))[..., 1]
        print(path.name, mpp, (block_reduce(saturation > threshold_otsu(saturation), 16, np.mean) > 0.5).sum())


@cache
def loaded(encoder: str) -> Any:
    import torch

    from slidewise.engine.encoders.load import load_encoder

    found = load_encoder(encoder)
    found.module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return found


def encode(encoder: str, batches: Any, path: Path) -> None:
    import torch

    with torch.inference_mode():
        features = [loaded(encoder).module(x.contiguous(memory_format=torch.channels_last)) for x in batches]
    with h5py.File(path, "w") as file:
        file["features"] = torch.cat(features).numpy()


def embed(given: Path, out: Path, encoder: str, **tiling: Any) -> None:
    """It is given the tiles that the command found."""
    from torch.utils.data import DataLoader

    from benchmarks.plain_loop import Tiles

    out.mkdir()
    for slide in sorted(given.glob("*.svs")):
        tiles = Tiles(slide, out.with_name("command"), loaded(encoder))
        encode(encoder, DataLoader(tiles, BATCH), out / f"{slide.stem}.h5")


def image_folder(given: Path, *more: Any) -> Any:
    from torchvision import datasets, transforms

    steps = [transforms.Resize(224), *more, transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
    return datasets.ImageFolder(given, transforms.Compose(steps))


def embed_patches(given: Path, out: Path, encoder: str) -> None:
    from torch.utils.data import DataLoader

    encode(encoder, (images for images, _ in DataLoader(image_folder(given), BATCH)), out)


def status(given: Path, out: Path) -> None:
    for path in feature_files(given):
        with h5py.File(path) as file:
            print(path.stem, len(file["features"]))


def to_clam(given: Path, out: Path, to: str) -> None:
    import torch

    out.mkdir()
    for path in feature_files(given):
        torch.save(torch.from_numpy(read(path)), out / f"{path.stem}.pt")
        shutil.copyfile(path, out / path.name)


def to_parquet(given: Path, out: Path, to: str) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    tables = []
    for path in feature_files(given):
        features, (x, y) = read(path), read(path, "coords").T
        vectors = pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
        tables.append(pa.table({"slide_id": [path.stem] * len(x), "x": x, "y": y, "features": vectors}))
    parquet.write_table(pa.concat_tables(tables), out, use_dictionary=False, compression="none")


def to_stamp(given: Path, out: Path, to: str) -> None:
    out.mkdir()
    for path in feature_files(given):
        with h5py.File(out / path.name, "w") as file:
            file["feats"], file["coords"] = read(path).astype(np.float16), read(path, "coords") * np.float32(0.5)


def to_slides(given: Path, out: Path, to: str) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    paths = feature_files(given)
    means = np.stack([read(path).mean(0) for path in paths])
    vectors = pa.FixedSizeListArray.from_arrays(means.ravel(), means.shape[1])
    parquet.write_table(pa.table({"slide_id": [path.stem for path in paths], "features": vectors}), out)


def to_anndata(given: Path, out: Path, to: str) -> None:
    from anndata import AnnData, settings

    settings.allow_write_nullable_strings = True
    paths = feature_files(given)
    coords = [read(path, "coords") for path in paths]
    slide_ids = np.repeat([path.stem for path in paths], list(map(len, coords)))
    features = np.concatenate([read(path) for path in paths])
    tiles = AnnData(features, {"slide_id": slide_ids}, obsm={"spatial": np.concatenate(coords)})
    tiles.write_h5ad(out.with_suffix(".h5ad"))


def to_tiles(given: Path, out: Path, to: str, per_slide: int) -> None:
    from openslide import OpenSlide

    out.mkdir()
    for path in feature_files(given / "store"):
        with h5py.File(path) as file, OpenSlide(given / f"{path.stem}.svs") as slide:
            side = int(file["coords"].attrs["patch_size_level0"])
            for x, y in np.random.default_rng(0).permutation(file["coords"][:])[:per_slide].tolist():
                tile = slide.read_region((x, y), 0, (side, side)).convert("RGB").resize((256, 256))
                tile.save(out / f"{path.stem}_{x}_{y}.png", compress_level=1)


def import_features(given: Path, out: Path) -> None:
    """TRIDENT's chunked files, written again so that they can be memory-mapped."""
    out.mkdir()
    for path in sorted(given.glob("features/*.h5")):
        with h5py.File(out / path.name, "w") as file:
            file["features"], file["coords"] = read(path), read(path, "coords")


def search_image(given: Path, out: Path) -> None:
    """It builds the network for each query, as a new `Archive` does."""
    import torch
    from PIL import Image
    from torchvision import models, transforms

    image = transforms.functional.to_tensor(Image.open(given / "query.png").resize((224, 224)))
    model = models.resnet18().eval()
    model.fc = torch.nn.Identity()
    with torch.inference_mode():
        query = model(image[None])[0].numpy()
    rows = np.concatenate([read(path) for path in feature_files(given / "store")])
    print(np.argsort(-(rows @ query) / np.linalg.norm(rows, axis=1))[:10])
