"""A store's features as a torch dataset, with one bag for each slide."""

from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
import torch
from torch.utils.data import Dataset

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.progress import Observer, as_observer
from slidewise.engine.core.validation import check_range
from slidewise.engine.store.store import Store, as_store


class BagItem(TypedDict):
    """One slide of a `BagDataset`."""

    features: torch.Tensor  # (n, D) float32
    rows: torch.Tensor  # (n,) int64: the tiles' rows in the slide's features
    coords: NotRequired[torch.Tensor]  # (n, 2) int64, in level-0 pixels; only where every slide has them
    slide: str


class BagDataset(Dataset[BagItem]):
    """The features of a store's slides. No file stays open, so it works in a DataLoader with any number of workers.

    Bags differ in length, so give the DataLoader `batch_size=None`, or `collate_fn=list` for several at a time.

    Args:
        store: The store, or its folder.
        encoder: The encoder's folder in the store. It may be left out where the store has only one.
        slide_ids: The slides to give, in this order. By default, all that are up to date, in order of id.
        max_tiles: A larger bag is cut to so many tiles, drawn anew each time by torch's random generator.
        observer: Hears of the slides that were left out, and of the warnings of the others.

    Attributes:
        slide_ids: The slide of each bag.
        patients: The patient of each bag, or None where the store does not know.
        width: The length of a tile's features.
    """

    def __init__(
        self,
        store: Store | str | Path,
        encoder: str | None = None,
        *,
        slide_ids: Sequence[str] | None = None,
        max_tiles: int | None = None,
        observer: Observer | None = None,
    ) -> None:
        check_range("max_tiles", max_tiles, 1)
        store = as_store(store)
        self._files = store.chosen_slides(slide_ids, encoder, observer)
        for file in self._files:
            if file.holds_patches:
                raise SlidewiseError(f"{file.id} holds patches, and a bag is a slide. Choose slides with slide_ids.")
        self.max_tiles = max_tiles
        self.slide_ids = [file.id for file in self._files]
        self.patients = [store.patient(slide_id) for slide_id in self.slide_ids]
        self.width = self._files[0].rows.shape[1]
        self._has_coords = all(file.has_coords for file in self._files)
        for warning in store.warnings(self.slide_ids):
            as_observer(observer).warn(warning)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, number: int) -> BagItem:
        file = self._files[number]
        rows = np.arange(len(file))
        if self.max_tiles is not None and len(file) > self.max_tiles:
            rows = np.sort(torch.randperm(len(file))[: self.max_tiles].numpy())
        item = BagItem(features=torch.from_numpy(file.rows[rows]), rows=torch.from_numpy(rows), slide=file.id)
        if self._has_coords:
            item["coords"] = torch.from_numpy(file.placed_coords()[rows])
        return item
