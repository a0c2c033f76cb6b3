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


def zarr_sizes(folder: Path) -> dict[str, int]:
    """The size of each file, by its path below `folder`, in order. What file browsers leave behind is passed over."""
    sizes = {}
    waiting = [""]
    while waiting:
        below = waiting.pop()
        with os.scandir(folder / below) as entries:
            for entry in entries:
                if entry.name.startswith(".") and entry.name not in METADATA_FILES:
                    continue
                if entry.is_dir():
                    waiting.append(f"{below}{entry.name}/")
                elif entry.name not in ("Thumbs.db", "desktop.ini"):
                    sizes[below + entry.name] = entry.stat().st_size
    return dict(sorted(sizes.items()))


def stored_bytes(path: Path) -> int:
    """The size of a file, or of all that a Zarr folder holds."""
    return sum(zarr_sizes(path).values()) if path.is_dir() else path.stat().st_size


def zarr_hash(folder: Path, hash_chunk: Callable[[Path], bytes], every_chunk: bool = False) -> bytes:
    """A hash of every file's name and size, all of the metadata, and some chunks. The folder's own name does not count.

    Args:
        folder: The Zarr folder.
        hash_chunk: Hashes one chunk's file.
        every_chunk: Hash all chunks, not only a few evenly spaced ones.
    """
    sizes = zarr_sizes(folder)
    step = 1 if every_chunk else max(1, len(sizes) // SAMPLED_CHUNKS)
    digest = hashlib.sha256()
    for number, (name, size) in enumerate(sizes.items()):
        digest.update(os.fsencode(f"{name}\0{size}\0"))
        if name.rpartition("/")[2] in METADATA_FILES and size:
            digest.update((folder / name).read_bytes())
        elif number % step == 0:
            digest.update(hash_chunk(folder / name))
    return digest.digest()
