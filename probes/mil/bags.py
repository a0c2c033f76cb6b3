"""Bags of tiles, read from the store each time that they are needed, or kept on a GPU while it has room."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.errors import SlidewiseError, reading
from slidewise.engine.pipeline.batches import ahead
from slidewise.engine.store.features import SlideFeatures

GPU_MEMORY_SHARE = 0.6  # of a GPU's free memory, for keeping bags
READERS = 4  # threads that read ahead for a GPU


class Piece:
    """A slide's features or, with `rows`, some of those of a part of a patch folder.

    It is mapped without HDF5, which takes longer than a small bag's step and lets in one thread at a time.
    """

    def __init__(self, file: SlideFeatures, rows: np.ndarray | None = None) -> None:
        self.file, self.rows, self._stamp = file, rows, _stamp(file.path)
        features = file.features
        self._offset = features.offset if isinstance(features, np.memmap) else None
        self._dtype, self.shape = features.dtype, features.shape

    def __len__(self) -> int:
        return self.shape[0] if self.rows is None else len(self.rows)

    def read(self) -> np.ndarray:
        if _stamp(path := self.file.path) != self._stamp:
            raise SlidewiseError(f"{path} was replaced while it was in use. Run this again.")
        with reading(path):
            if self._offset is None:
                features = self.file.features
            else:  # torch takes no read-only array, and nothing written to this one would reach the file
                features = np.memmap(path, self._dtype, "c", self._offset, self.shape)
        return features if self.rows is None else features[self.rows]

    def announce(self) -> None:
        """Have the system start to read it from the disk, unless it is in memory."""
        if self.rows is None and hasattr(os, "posix_fadvise"):
            with reading(self.file.path), self.file.path.open("rb", 0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


def _stamp(path: Path) -> tuple[int, int]:
    with reading(path):
        return (status := path.stat()).st_size, status.st_mtime_ns


class Bag:
    """The tiles of one slide, of one folder of patches, or of all those of a patient, as one encoder sees them."""

    def __init__(self, name: str, pieces: Sequence[Piece]) -> None:
        self.name, self.pieces = name, pieces
        self.shape: tuple[int, int] = sum(map(len, pieces)), pieces[0].shape[1]

    def read(self) -> Tensor:
        """(N, D) float32, on the CPU. One slide's float32 file is not copied."""
        arrays = [piece.read() for piece in self.pieces]
        return torch.from_numpy(arrays[0] if len(arrays) == 1 else np.concatenate(arrays, dtype=np.float32)).float()


class BagLoader:
    """Hands out one encoder's bags on a device. All folds share it, so a GPU gets each bag that it keeps only once."""

    def __init__(self, bags: Sequence[Bag], device: torch.device) -> None:
        self.bags, self.device = bags, device
        self._kept: dict[int, Tensor] = {}
        self._room = GPU_MEMORY_SHARE * _free_bytes(device) if device.type == "cuda" else 0

    def __call__(self, order: Iterable[int]) -> Iterator[Tensor]:
        return self._uploaded(order) if self.device.type == "cuda" else self._mapped(order)

    def _mapped(self, order: Iterable[int]) -> Iterator[Tensor]:
        def announced(number: int) -> Bag:
            for piece in self.bags[number].pieces:
                piece.announce()
            return self.bags[number]

        return (bag.read() for bag in ahead(map(announced, order), 1))

    def _uploaded(self, order: Iterable[int]) -> Iterator[Tensor]:
        """Threads fill pinned memory, which torch reuses only once its copy to the card has ended."""

        def pinned(number: int) -> Tensor:
            return self.bags[number].read().pin_memory()

        with ThreadPoolExecutor(READERS) as pool:
            started = ((number, None if number in self._kept else pool.submit(pinned, number)) for number in order)
            for number, read in ahead(started, READERS):
                if read is None or number in self._kept:
                    yield self._kept[number]
                    continue
                bag = read.result().to(self.device, non_blocking=True)
                if bag.nbytes <= self._room:
                    self._kept[number], self._room = bag, self._room - bag.nbytes
                yield bag


def _free_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()  # of the bags of the last encoder
    return torch.cuda.mem_get_info(device)[0]
