"""Feature files in the layouts that TRIDENT, CLAM and STAMP write, as read from those tools' source."""

import json

import h5py
import numpy as np
import torch


def save_by_rows(path, arrays, attributes=None, batch=None):
    """As CLAM and TRIDENT do: growable datasets with a chunk for each row, which CLAM fills batch by batch."""
    path.parent.mkdir(parents=True, exist_ok=True)
    count = max(map(len, arrays.values()))
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            rest = values.shape[1:]
            dataset = file.create_dataset(name, (0, *rest), values.dtype, maxshape=(None, *rest), chunks=(1, *rest))
            dataset.attrs.update((attributes or {}).get(name, {}))
        for start in range(0, count, batch or count or 1):
            for name, values in arrays.items():
                rows = values[start : start + (batch or count)]
                file[name].resize(len(file[name]) + len(rows), axis=0)
                file[name][start:] = rows
            file.flush()
    return path


def write_trident(job, name, features, coords, slide_size=None, scanned_at=20, mag=20, tile=256, saveas="h5"):
    """Returns the folder of the features. Early versions record neither the slide's size nor the encoder."""
    folder = job / f"{mag}x_{tile}px_0px_overlap"
    of_coords = {
        "patch_size": tile,
        "patch_size_level0": tile * scanned_at // mag,
        "level0_magnification": scanned_at,
        "target_magnification": mag,
        "overlap": 0,
        "name": name,
        "savetodir": str(folder),
    }
    of_features = {"name": name, "savetodir": str(folder / "features_uni_v1")}
    if slide_size:
        of_coords |= {"level0_width": slide_size[0], "level0_height": slide_size[1]}
        of_features["encoder"] = "uni_v1"
    coords = np.asarray(coords, np.int64)
    save_by_rows(folder / f"patches/{name}_patches.h5", {"coords": coords}, {"coords": of_coords})
    path = folder / f"features_uni_v1/{name}.{saveas}"
    if saveas == "h5":
        save_by_rows(path, {"features": features, "coords": coords}, {"features": of_features, "coords": of_coords})
    else:
        path.parent.mkdir(exist_ok=True)
        torch.save(features, path)  # a NumPy array, not a tensor
    return path.parent


def write_clam(root, name, features, coords, slide_size, level=0, downsample=1.0, tile=256, older=False):
    """Writes root/features and root/results. `coords` are level-0 pixels; `older` is create_patches.py."""
    level_size = tuple(int(side / downsample) for side in slide_size)
    attributes = {"patch_level": level, "downsample": (downsample,) * 2}
    attributes |= {"level_dim": level_size, "downsampled_level_dim": level_size}
    coords = np.asarray(coords, np.int64)
    patches = root / f"results/patches/{name}.h5"
    if older:
        coords = (coords // int(downsample)).astype(np.int32)
        images = np.zeros((len(coords), tile, tile, 3), np.uint8)
        save_by_rows(patches, {"imgs": images, "coords": coords}, {"imgs": attributes | {"wsi_name": name}})
    else:
        attributes |= {"patch_size": tile, "name": name, "save_path": str(patches.parent)}
        save_by_rows(patches, {"coords": coords}, {"coords": attributes})
    arrays = {"features": features, "coords": coords.astype(np.int32)}
    save_by_rows(root / f"features/h5_files/{name}.h5", arrays, batch=4 if len(coords) < 256 else 256)
    (root / "features/pt_files").mkdir(exist_ok=True)
    torch.save(torch.from_numpy(np.array(features)), root / f"features/pt_files/{name}.pt")
    return root / "features"


def write_stamp(folder, name, features, microns, tile_um=256.0, version="2.4", tile=224, cached=False):
    """`microns` are the corners. Version 1 writes y before x when it has read its `cached` picture of the slide."""
    (path := folder / f"{name}.h5").parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["feats"] = features.astype(np.float16)
        if version == "1":
            pixels = np.rint(np.asarray(microns) / tile_um * tile).astype(np.int64)
            file["coords"] = pixels[:, ::-1] if cached else pixels
            file["augmented"] = np.zeros(len(features), bool)
            file.attrs["extractor"] = "STAMP-extract-1.1.1_xiyuewang-ctranspath-7c998680"
            info = {"extractor": file.attrs["extractor"], "normalized": False, "microns": tile_um, "patch_size": tile}
            (folder / "info.json").write_text(json.dumps(info))
            return folder
        file["coords"] = np.asarray(microns, np.float32)
        file.attrs.update(extractor="uni", unit="um")
        if version == "2.0":
            file.attrs["tile_size"] = tile_um
        else:
            file.attrs.update(stamp_version="2.4.0", tile_size_um=tile_um, tile_size_px=tile, feat_type="tile")
    return folder
