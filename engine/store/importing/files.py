"""Find the feature files in the folders that TRIDENT, CLAM and STAMP write, and the files of patches beside them."""

import os
from dataclasses import dataclass
from pathlib import Path

from slidewise.engine.core.errors import SlidewiseError, reading
from slidewise.engine.core.text import some
from slidewise.engine.store.store import RECORDS, names_below

SUFFIXES = (".pt", ".h5")  # of a slide that has both, the last is taken, since it holds the coordinates
CLAM_FOLDERS = ("pt_files", "h5_files")
PATCHES = "patches"


@dataclass(frozen=True)
class FoundFile:
    """One slide's features, as another tool left them."""

    name: str  # its path below the folder of features, without the suffix
    path: Path
    patches: Path | None  # the file that lists the tiles that were cut from the slide
    problem: str | None = None  # why it cannot be trusted


def find_files(features: Path, patches: Path | None) -> tuple[Path, list[FoundFile]]:
    """The folder that holds the features, and its files in order of name.

    Args:
        features: One file, a folder of them, or the folder that the tool was told to write to.
        patches: The folder of the tool's files of patches, or the one above it. By default it is sought nearby.
    """
    for given in filter(None, (features, patches)):
        if not os.access(given, os.R_OK):
            raise SlidewiseError(f"{given} does not exist, or is out of reach.")
    with reading(features):
        if features.is_dir():
            folder = _features_folder(features)
            paths = _paths_by_name(folder)
        else:
            folder = features.parent
            paths = {features.stem: features} if features.suffix in SUFFIXES else {}
        if not paths:
            raise SlidewiseError(f"{features} holds no features: it has no .h5 or .pt files.")
        nearby = [patches / PATCHES, patches] if patches else [folder / PATCHES, folder.parent / PATCHES]
        patch_folder = next((each for each in nearby if each.is_dir()), None)
        clam_tensors = set(names_below(folder / "pt_files", ".pt"))
        found = []
        for name, path in sorted(paths.items()):
            found.append(FoundFile(name, path, _patches_of(name, patch_folder), _problem(name, path, clam_tensors)))
    if patches and not any(file.patches for file in found):
        raise SlidewiseError(f"{patches} has no file of patches for any of these features, such as {found[0].name}.h5.")
    return folder, found


def _features_folder(given: Path) -> Path:
    """TRIDENT's job folder holds a folder for each tiling, and each of those holds one for each encoder."""
    if (given / RECORDS).is_dir():
        raise SlidewiseError(f"{given} is a Slidewise store already. Give the folder of the other tool's features.")
    candidates = sorted([*given.glob("features_*/"), *given.glob("*x_*px*/features_*/")])
    candidates = [each for each in candidates if each.is_dir()]
    if len(candidates) > 1:
        names = some([each.relative_to(given) for each in candidates])
        raise SlidewiseError(f"{given} holds several sets of features ({names}). Import them one by one.")
    return candidates[0] if candidates else given


def _paths_by_name(folder: Path) -> dict[str, Path]:
    is_clam = any((folder / name).is_dir() for name in CLAM_FOLDERS)
    paths = {}
    for suffix, clam_folder in zip(SUFFIXES, CLAM_FOLDERS, strict=True):
        own = folder / clam_folder if is_clam else folder
        for name in names_below(own, suffix):
            if not name.startswith(f"{PATCHES}/"):
                paths[name] = own / f"{name}{suffix}"
    return paths


def _patches_of(name: str, folder: Path | None) -> Path | None:
    """CLAM names the file after the slide, and TRIDENT adds `_patches`."""
    candidates = [folder / f"{name}_patches.h5", folder / f"{name}.h5"] if folder else []
    return next((path for path in candidates if path.is_file()), None)


def _problem(name: str, path: Path, clam_tensors: set[str]) -> str | None:
    """CLAM appends to its HDF5 file batch by batch, so one that was cut short looks whole. The tensor comes last."""
    if path.with_name(f"{path.name}.lock").exists():
        return f"TRIDENT has not finished it: {path.name}.lock is still there"
    if clam_tensors and name not in clam_tensors:
        return "CLAM has not finished it: pt_files lacks it. If it is whole all the same, import h5_files by itself"
    return None
