"""The tiles of slides as a torch dataset, with the very pixels that `embed` would give an encoder."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal, Self, TypedDict

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from slidewise.engine.core.errors import SlideError, SlidewiseError
from slidewise.engine.core.progress import Notice, Observer, as_observer
from slidewise.engine.core.settings import MICROSCOPE_MPP, Settings, reading_threads
from slidewise.engine.core.text import counted, some
from slidewise.engine.core.validation import check_choice, check_range
from slidewise.engine.inputs.collect import Inputs, collect
from slidewise.engine.inputs.source import Source
from slidewise.engine.store.notices import summarise
from slidewise.engine.store.records import Record
from slidewise.engine.store.store import Store, as_store
from slidewise.engine.store.tiles import MAX_PICTURE_SIDE_PX, SlideTiles, TileReader, find_tiles
from slidewise.engine.workers.worker import Worker
from slidewise.kernels.resample import resize_to_planes

Interpolation = Literal["bilinear", "bicubic"]


class TileItem(TypedDict):
    """One tile of a `TileDataset`."""

    image: Any  # (3, size, size) uint8, or whatever `transform` returns
    slide: str
    row: int  # the tile's number within its slide, which for a store is its row in the features
    x: int  # its top left corner, in level-0 pixels
    y: int


class TileDataset(Dataset[TileItem]):
    """Tiles, slide after slide. Make one with `from_slides` or `from_store`.

    Each process opens the slides for itself, so it works in a DataLoader with any number of workers. It is quickest
    in order, where neighbouring tiles share the decoding of the file's own tiles.

    Args:
        slides: Where the tiles are.
        size: The side of the images in pixels. By default, the tiles' own.
        interpolation: The filter that resizes them, exactly as Pillow's of that name would.
        transform: A function of a Pillow image, such as a torchvision or timm transform.

    Attributes:
        slide_ids: The slides, in order.
        left_out: For each input that gives no tiles, the reason.
    """

    def __init__(
        self,
        slides: Sequence[SlideTiles],
        size: int | None = None,
        interpolation: Interpolation = "bicubic",
        transform: Callable[[Image.Image], Any] | None = None,
    ) -> None:
        check_range("size", size, 1, MAX_PICTURE_SIDE_PX)
        check_choice("interpolation", interpolation, Interpolation)
        if not slides:
            raise SlidewiseError("There are no tiles to give.")
        sizes = sorted({tiles.size for tiles in slides})
        if size is None and len(sizes) > 1:
            raise SlidewiseError(f"These slides' tiles have several sizes ({some(sizes)} px). Give one as `size`.")
        self.size = size or sizes[0]
        self.interpolation = interpolation
        self.transform = transform
        self.slide_ids = [tiles.source.id for tiles in slides]
        self.left_out: dict[str, str] = {}
        self._slides = list(slides)
        self._starts = np.cumsum([0, *(len(tiles.coords) for tiles in slides)])
        self._readers: dict[int, TileReader] = {}  # by process id, since a forked child must not share open slides

    @classmethod
    def from_slides(
        cls,
        inputs: Inputs,
        settings: Settings = Settings(),
        *,
        size: int | None = None,
        interpolation: Interpolation = "bicubic",
        transform: Callable[[Image.Image], Any] | None = None,
        slide_mpp: float | None = None,
        masks: str | Path | None = None,
        observer: Observer | None = None,
    ) -> Self:
        """Find the tissue of some slides, and give the tiles that `embed` would cut. Nothing is written.

        Args:
            inputs: One or more slides, folders of slides, or manifest tables.
            settings: The tiles' scale, size and overlap, and how much tissue each needs.
            size: The side of the images in pixels. By default, `settings.tile`.
            interpolation: The filter that resizes them.
            transform: A function of a Pillow image, such as a torchvision or timm transform.
            slide_mpp: The microns per pixel of slides that state no believable scale.
            masks: A folder of your own tissue masks, named by slide id.
            observer: Hears of the slides that were left out, and of the warnings of the others.
        """
        check_range("slide_mpp", slide_mpp, *MICROSCOPE_MPP)
        sources = collect(inputs, "slides", masks).sources

        def tile(source: Source) -> tuple[SlideTiles | None, Record]:
            try:
                if source.problem:
                    raise SlideError(source.problem)
                tiles, doubts = worker.call(find_tiles, source, settings, slide_mpp)
            except SlideError as error:
                return None, Record(source.id, "").failed(str(error))
            return tiles, Record(source.id, "", "done", doubts=doubts)

        with ThreadPoolExecutor(reading_threads()) as pool, Worker() as worker:
            found = list(pool.map(tile, sources))
        left_out = {record.id: str(record.reason) for tiles, record in found if tiles is None}
        warnings = summarise(record for _, record in found)
        _report(left_out, len(sources), warnings, observer)
        dataset = cls([tiles for tiles, _ in found if tiles], size, interpolation, transform)
        dataset.left_out = left_out
        return dataset

    @classmethod
    def from_store(
        cls,
        store: Store | str | Path,
        encoder: str | None = None,
        *,
        slide_ids: Sequence[str] | None = None,
        size: int | None = None,
        interpolation: Interpolation = "bicubic",
        transform: Callable[[Image.Image], Any] | None = None,
        observer: Observer | None = None,
    ) -> Self:
        """Give the tiles behind a store's features, in the order of their rows. Every slide must be within reach.

        Args:
            store: The store, or its folder.
            encoder: The encoder's folder in the store. It may be left out where the store has only one.
            slide_ids: The slides to give, in this order. By default, all that are up to date, in order of id.
            size: The side of the images in pixels. By default, the tiles' own.
            interpolation: The filter that resizes them.
            transform: A function of a Pillow image, such as a torchvision or timm transform.
            observer: Hears of the slides that have no features.
        """
        store = as_store(store)
        files = store.chosen_slides(slide_ids, encoder, observer)
        return cls(
            [SlideTiles.of_stored(file, store.record(file.id)) for file in files], size, interpolation, transform
        )

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> TileItem:
        index = range(len(self))[index]
        number = int(self._starts.searchsorted(index, "right")) - 1
        tiles = self._slides[number]
        row = index - int(self._starts[number])
        if os.getpid() not in self._readers:
            self._readers[os.getpid()] = TileReader()
        planes = self._planes(self._readers[os.getpid()].read(tiles, row))
        x, y = tiles.coords[row].tolist()
        if self.transform:
            image = self.transform(Image.merge("RGB", [Image.fromarray(plane) for plane in planes]))
        else:
            image = torch.from_numpy(planes)
        return TileItem(image=image, slide=tiles.source.id, row=row, x=x, y=y)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_readers": {}}

    def _planes(self, pixels: np.ndarray) -> np.ndarray:
        """(H, W, 3) -> (3, size, size)."""
        if pixels.shape[:2] == (self.size, self.size):
            return np.ascontiguousarray(pixels.transpose(2, 0, 1))
        return resize_to_planes(pixels, self.size, self.interpolation)


def _report(left_out: dict[str, str], inputs: int, warnings: list[Notice], observer: Observer | None) -> None:
    reasons = some([f"{slide_id} ({reason})" for slide_id, reason in left_out.items()], 3, "; ")
    if len(left_out) == inputs:
        raise SlidewiseError(f"No slide gives any tiles: {reasons}.")
    if left_out:
        warnings = [Notice("left-out", f"Left out {counted(len(left_out), 'slide')}: {reasons}."), *warnings]
    for warning in warnings:
        as_observer(observer).warn(warning)
