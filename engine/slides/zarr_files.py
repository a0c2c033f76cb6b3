"""A Zarr folder is one slide made of very many files. This recognises and lists it without loading Zarr."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path

GROUP_FILES = ("zarr.json", ".zgroup")
METADATA_FILES = (*GROUP_FILES, ".zarray", ".zattrs", "METADATA.ome.xml")
SAMPLED_CHUNKS = 64


def is_zarr(path: Path) -> bool:
    """Whether `path` is a Zarr folder, by its suffix or by its files."""
    if path.suffix.lower() == ".zarr":
        return os.path.isdir(path)  # noqa: PTH112 - pathlib raises where access is denied
    return any(os.access(path / name, os.F_OK) for name in GROUP_FILES)


def is_zarr_content(path: str) -> bool:
    """Whether a path inside a Zarr folder is the slide's own, and not something that a file browser left behind."""
    *folders, name = path.split("/")
    if any(folder.startswith(".") for folder in folders):
        return False
    return name in METADATA_FILES or not (name.startswith(".") or name in ("Thumbs.db", "desktop.ini"))


def zarr_sizes(folder: Path) -> dict[str, int]:
    """The size of each file, by its path below `folder`, in order."""
    sizes = {}
    waiting = [""]
    while waiting:
        below = waiting.pop()
        with os.scandir(folder / below) as entries:
            for entry in entries:
                if not is_zarr_content(entry.name):
                    continue
                if entry.is_dir():
                    waiting.append(f"{below}{entry.name}/")
                else:
                    sizes[below + entry.name] = entry.stat().st_size
    return dict(sorted(sizes.items()))


def stored_bytes(path: Path) -> int:
    """The size of a file, or of all that a Zarr folder holds."""
    return sum(zarr_sizes(path).values()) if path.is_dir() else path.stat().st_size


def zarr_hash(
    sizes: dict[str, int], read: Callable[[str], bytes], hash_chunk: Callable[[str], bytes], every_chunk: bool = False
) -> bytes:
    """A hash of every file's name and size, all of the metadata, and some chunks. The folder's own name does not count.

    Args:
        sizes: What `zarr_sizes` gives.
        read: Gives the content of the file with one of those paths.
        hash_chunk: Hashes the file with one of those paths.
        every_chunk: Hash all chunks, not only a few evenly spaced ones.
    """
    step = 1 if every_chunk else max(1, len(sizes) // SAMPLED_CHUNKS)
    digest = hashlib.sha256()
    for number, (name, size) in enumerate(sizes.items()):
        digest.update(os.fsencode(f"{name}\0{size}\0"))
        if name.rpartition("/")[2] in METADATA_FILES and size:
            digest.update(read(name))
        elif number % step == 0:
            digest.update(hash_chunk(name))
    return digest.digest()


def zarr_folder_hash(folder: Path, hash_chunk: Callable[[Path], bytes], every_chunk: bool = False) -> bytes:
    """The `zarr_hash` of a folder on a disk."""
    sizes = zarr_sizes(folder)
    return zarr_hash(
        sizes, lambda name: (folder / name).read_bytes(), lambda name: hash_chunk(folder / name), every_chunk
    )
