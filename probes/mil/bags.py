"""Bags of tiles, read from the store each time that they are needed, or kept on a GPU while it has room."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from slidewise.engine.pipeline.batches import ahead
from slidewise.engine.store.features import SlideFeatures

if TYPE_CHECKING:  # `predict` reads bags for a linear probe without torch
    import torch
    from torch import Tensor

GPU_MEMORY_SHARE = 0.6  # of a GPU's free memory, for keeping bags
READERS = 4  # threads that read ahead for a GPU


class Piece:
    """A bag's share of one feature file: a whole slide or, with `rows`, some of the file's patches."""

    def __init__(self, file: SlideFeatures, rows: np.ndarray | None = None) -> None:
        self.file = file
        self.rows = rows
        self.features = file.rows

    def __len__(self) -> int:
        return len(self.features) if self.rows is None else len(self.rows)

    def read(self) -> np.ndarray:
        """(n, D). A whole slide is memory-mapped, and not copied."""
        return self.features.mapped(writable=True) if self.rows is None else self.features[self.rows]

    def patch_fingerprints(self) -> list[str]:
        """Those of its patches. A whole slide has none."""
        stored = self.file.patch_fingerprints
        return [] if stored is None else stored[self.rows].astype(str).tolist()

    def prefetch(self) -> None:
        """Have the system start to read a whole slide from the disk."""
        if self.rows is None:
            self.features.prefetch()


class Bag:
    """The tiles of one slide, of one folder of patches, or of all those of a patient, as one encoder sees them."""

    def __init__(self, name: str, pieces: Sequence[Piece]) -> None:
        self.name = name
        self.pieces = pieces
        self.shape = (sum(map(len, pieces)), pieces[0].features.shape[1])

    @property
    def is_patches(self) -> bool:
        """Whether it is a folder of patch images, which has no fingerprint."""
        return self.pieces[0].rows is not None

    def array(self) -> np.ndarray:
        """(N, D) float32. One slide's float32 file is not copied."""
        arrays = [piece.read() for piece in self.pieces]
        return np.asarray(arrays[0], np.float32) if len(arrays) == 1 else np.concatenate(arrays, dtype=np.float32)

    def read(self) -> "Tensor":
        """The same as a tensor, on the CPU."""
        import torch

        return torch.from_numpy(self.array())


class BagLoader:
    """Hands out one encoder's bags on a device. All folds share it, so a GPU gets each bag that it keeps only once."""

    def __init__(self, bags: Sequence[Bag], device: "torch.device") -> None:
        self.bags = bags
        self.device = device
        self._kept: dict[int, Tensor] = {}
        self._room = GPU_MEMORY_SHARE * _free_bytes(device) if device.type == "cuda" else 0

    def __call__(self, order: Iterable[int]) -> Iterator["Tensor"]:
        """The bags with these numbers, each read a little before it is needed."""
        return self._uploaded(order) if self.device.type == "cuda" else self._mapped(order)

    def _mapped(self, order: Iterable[int]) -> Iterator["Tensor"]:
        def prefetched(number: int) -> Bag:
            for piece in self.bags[number].pieces:
                piece.prefetch()
            return self.bags[number]

        return (bag.read() for bag in ahead(map(prefetched, order), 1))

    def _uploaded(self, order: Iterable[int]) -> Iterator["Tensor"]:
        """Threads fill pinned memory, which torch reuses only once its copy to the GPU has ended."""

        def pinned(number: int) -> "Tensor":
            return self.bags[number].read().pin_memory()

        with ThreadPoolExecutor(READERS) as pool:
            started = ((number, None if number in self._kept else pool.submit(pinned, number)) for number in order)
            for number, read in ahead(started, READERS):
                if read is None or number in self._kept:
                    yield self._kept[number]
                    continue
                bag = read.result().to(self.device, non_blocking=True)
                if bag.nbytes <= self._room:
                    self._kept[number] = bag
                    self._room -= bag.nbytes
                yield bag


def _free_bytes(device: "torch.device") -> int:
    import torch

    torch.cuda.empty_cache()  # of the bags of the last encoder
    return torch.cuda.mem_get_info(device)[0]
