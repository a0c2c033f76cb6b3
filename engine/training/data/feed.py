"""Batches of views, made ahead of the training step by a pool of threads."""

import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Self

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.devices import to_device
from slidewise.engine.core.errors import SlidewiseError, StoppedError
from slidewise.engine.core.settings import DecoderName, reading_threads
from slidewise.engine.core.validation import check_range
from slidewise.engine.pipeline.batches import ahead
from slidewise.engine.pipeline.decoders import LIBRARY_DECODERS, Pixels
from slidewise.engine.training.data.augmenters import choose_augmenter
from slidewise.engine.training.data.corpus import Corpus
from slidewise.engine.training.data.draws import NUMBERS, Purpose, draw, generator, uniform
from slidewise.engine.training.data.neighbours import read_around, views_around
from slidewise.engine.training.data.order import EpochOrder
from slidewise.engine.training.data.reader import Damage, TileReader
from slidewise.engine.training.data.recipes import Augment, View, plain
from slidewise.engine.training.data.tile_map import AROUND

AHEAD = 2  # batches
TASK_TILES = 16  # at least, where there are so many to read
SUBSTITUTES = 64  # tried for one damaged tile, before the data counts as gone
TRIED_SLIDES = 8  # before a decoder that was asked for counts as unusable

PendingTile = tuple[Future, int]  # a task that reads tiles, and where one of them is in its result


@dataclass(frozen=True)
class ViewBatch:
    """One rank's share of a step. Images are normalised and channels-last, and all is on the feed's device."""

    ids: Tensor  # (b,) int64: the tiles' numbers in the corpus
    views: list[Tensor]  # (b, 3, size, size) for each View
    neighbours: Tensor | None = None  # (b, S, 3, size, size), as large as the first view
    has_neighbour: Tensor | None = None  # (b, S) bool; where False, the tile itself stands in


class Feed:
    """Batches of augmented views of a corpus, like torch's DataLoader. Use it in a `with` block.

    What a slot (a row) of the global batch gets depends only on the corpus, the seed, the epoch and the step.

    Args:
        corpus: The tiles, from `open_corpus`.
        views: The views to make of each tile, as `recipe` gives them.
        mean: The red, green and blue means to normalise with, on a scale from 0 to 1.
        std: The standard deviations to normalise with.
        batch: The number of tiles in a step, over all processes.
        seed: The seed of the order and of the views.
        rank: This process's number.
        world: The number of processes.
        device: Where the batches are wanted.
        dtype: The type of the views.
        augment: The library that makes the views.
        decoder: The library that decodes the slides.
        neighbours: How many of the tiles around each one to give with it, up to 8.
        threads: The number of threads that read and augment. By default, one for each core, up to 16.
    """

    def __init__(
        self,
        corpus: Corpus,
        views: Sequence[View],
        *,
        mean: Sequence[float],
        std: Sequence[float],
        batch: int,
        seed: int,
        rank: int = 0,
        world: int = 1,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        augment: Augment = "auto",
        decoder: DecoderName = "auto",
        neighbours: int = 0,
        threads: int | None = None,
    ) -> None:
        check_range("batch", batch, 1)
        check_range("rank", rank, 0, world - 1)
        check_range("neighbours", neighbours, 0, len(AROUND))
        check_range("threads", threads, 1, 1024)
        if batch % world:
            raise SlidewiseError(f"A batch of {batch:,} cannot be shared equally among {world} processes.")
        if batch > len(corpus):
            raise SlidewiseError(
                f"A batch of {batch:,} is more than the {len(corpus):,} tiles; give a smaller --batch."
            )
        if neighbours and any(info.patches for info in corpus.sources):
            raise SlidewiseError("Spatial neighbours need slides: a patch image does not say what lay beside it.")
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.corpus = corpus
        self.views = list(views)
        self.batch = batch
        self.seed = seed
        self.device = device
        self.neighbours = neighbours
        self.steps = len(corpus) // batch
        self.slots = range(rank * batch // world, (rank + 1) * batch // world)
        self.waited_s = 0.0
        self.damaged: dict[str, str] = {}  # by name, why each tile that could not be read could not
        self.failed: dict[str, str] = {}  # the same of whole slides, and of patch files that have gone
        self.tiles_out_of_reach = 0  # those of the files that have gone or changed
        self.substituted = 0  # times that another tile was used for one that could not be read

        largest = len(self.slots) * max(1, neighbours)
        tried = [*views, plain(views[0].size)] if neighbours else self.views
        self._augmenter, self.notes = choose_augmenter(augment, tried, mean, std, dtype, device, largest)
        self._reader = TileReader(corpus, decoder, device)
        threads = threads or reading_threads()
        self._pool = ThreadPoolExecutor(threads, "feed", self._prepare_thread)
        try:
            self._pool.submit(self._try_decoder, decoder).result()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the threads and the child process."""
        self._reader.worker.close()  # first, or a thread that waits for a hung decoder would keep us waiting
        self._pool.shutdown(cancel_futures=True)
        self._reader.close()

    @property
    def backends(self) -> dict[str, str]:
        """The decoders that have been used so far, and what makes the views."""
        reader = self._reader
        names = set(reader.decoders.copy().values())
        if reader.refusals:
            names.add("cpu")
        return {"decoder": " and ".join(sorted(names)) or "cpu", "augment": self._augmenter.name}

    def batches(self, epoch: int, start: int = 0) -> Generator[ViewBatch, None, None]:
        """The batches of one epoch.

        Args:
            epoch: The epoch's number, from 0. It decides the order and the views.
            start: The step within it to begin at.
        """
        with closing(self._start(epoch, start)) as started:
            resumed = time.perf_counter()
            for making in ahead(started, AHEAD):
                batch, damage, substituted = making.result()
                self._record(damage)
                self.substituted += substituted
                for tensor in (batch.ids, *batch.views, batch.neighbours, batch.has_neighbour):
                    if tensor is not None and tensor.is_cuda:
                        tensor.record_stream(torch.cuda.current_stream(self.device))
                self.waited_s += time.perf_counter() - resumed
                yield batch
                resumed = time.perf_counter()

    def _record(self, damage: list[Damage]) -> None:
        for fault in damage:
            if not fault.whole_file:
                self.damaged[fault.name] = fault.reason
            elif fault.name not in self.failed:
                self.failed[fault.name] = fault.reason
                self.tiles_out_of_reach += fault.tiles_out_of_reach

    def _prepare_thread(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(torch.cuda.Stream(priority=-1))

    def _try_decoder(self, asked: DecoderName) -> None:
        """A slide that a library cannot decode goes to the CPU decoder. The user hears if the first few all do."""
        reader = self._reader
        if not reader.libraries:
            return
        firsts = np.cumsum([0, *(info.tiles for info in self.corpus.sources)])
        slides = (first for first, info in zip(firsts, self.corpus.sources, strict=False) if not info.patches)
        for first in islice(slides, TRIED_SLIDES):
            reader.read_tile(first)
            if reader.decoders:
                return
        for slide, problem in islice(reader.refusals.items(), 1):
            if asked in LIBRARY_DECODERS:
                raise SlidewiseError(f"--decoder {asked} cannot be used on {slide}: {problem}.")
            self.notes.append(f"Slides like {slide} are decoded on the CPU. A GPU decoder was tried: {problem}.")

    def _start(self, epoch: int, start: int) -> Generator[Future, None, None]:
        """The pool takes its work in order, so the reading that a batch waits for has always started before it."""
        order = EpochOrder(self.corpus.block_starts, self.corpus.block_sizes, self.batch, self.seed, epoch)
        in_use: dict[int, PendingTile] = {}  # the first tile of each run that has been asked for, by its id
        for step in range(start, self.steps):
            chosen = order.tiles_at(step, self.slots)
            runs = zip(chosen.first.tolist(), chosen.count.tolist(), strict=True)
            in_use |= self._start_reading([run for run in runs if run[0] not in in_use])
            tiles = []
            for tile, first in zip(chosen.ids.tolist(), chosen.first.tolist(), strict=True):
                reading, offset = in_use[first]
                tiles.append((reading, offset + tile - first))
            for first in chosen.first[chosen.last].tolist():
                del in_use[first]
            around = [self._pool.submit(read) for read in self._neighbourhoods(epoch, step, chosen.ids)]
            yield self._pool.submit(self._make, order, epoch, step, chosen.ids, tiles, around)

    def _start_reading(self, runs: list[tuple[int, int]]) -> dict[int, PendingTile]:
        """Read these runs, several to a task. Returns where the first tile of each will be, by its id."""
        pending: dict[int, PendingTile] = {}
        task: list[tuple[int, int]] = []
        offsets = [0]
        for run in runs:
            task.append(run)
            offsets.append(offsets[-1] + run[1])
            if offsets[-1] >= TASK_TILES or run is runs[-1]:
                reading = self._pool.submit(self._reader.read_runs, task)
                for (first, _), offset in zip(task, offsets, strict=False):
                    pending[first] = (reading, offset)
                task = []
                offsets = [0]
        return pending

    def _neighbourhoods(self, epoch: int, step: int, ids: np.ndarray) -> list[Callable[[], list[Pixels | Damage]]]:
        """For each tile, what reads its neighbours."""
        if not self.neighbours:
            return []
        numbers = uniform(self.seed, Purpose.NEIGHBOURS, (epoch, step), self.slots, len(AROUND))
        return [partial(read_around, self._reader, self.neighbours, *each) for each in zip(ids, numbers, strict=True)]

    def _make(
        self,
        order: EpochOrder,
        epoch: int,
        step: int,
        ids: np.ndarray,
        pending: list[PendingTile],
        around: list[Future],
    ) -> tuple[ViewBatch, list[Damage], int]:
        tiles = []
        damage = []
        beside = [reading.result() for reading in around]
        for row, (reading, nth) in enumerate(pending):
            read = reading.result()
            tile = read[nth]
            read[nth] = None  # its memory goes with this batch, not with the last of its run
            if isinstance(tile, Damage):
                damage.append(tile)
                ids[row], tile = self._substitute(order, epoch, step, self.slots[row], tile)
                if beside:
                    beside[row] = self._neighbourhoods(epoch, step, ids)[row]()
            tiles.append(tile)
        substituted = len(damage)

        shapes = np.array([tile.shape[:2] for tile in tiles])
        loaded = self._augmenter.load(tiles)
        views = []
        for number, view in enumerate(self.views):
            numbers = uniform(self.seed, Purpose.VIEWS, (epoch, step, number), self.slots, NUMBERS)
            views.append(self._augmenter.make(loaded, draw(view, shapes, numbers), view))
        damage += (tile for some in beside for tile in some if isinstance(tile, Damage))
        near = views_around(self._augmenter, self.neighbours, self.views[0].size, tiles, beside) if beside else ()
        batch = ViewBatch(to_device(ids, self.device), views, *near)
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return batch, damage, substituted

    def _substitute(self, order: EpochOrder, epoch: int, step: int, slot: int, fault: Damage) -> tuple[int, Pixels]:
        """A random tile, and where there is a choice, none that is in the global batch already."""
        rng = generator(self.seed, Purpose.SUBSTITUTES, epoch, step, slot)
        candidates = rng.integers(len(self.corpus), size=SUBSTITUTES)
        taken = np.isin(candidates, order.tiles_at(step, range(self.batch)).ids)
        for candidate in candidates[taken.argsort(kind="stable")].tolist():
            tile = self._reader.read_tile(candidate)
            if not isinstance(tile, Damage):
                return candidate, tile
        raise StoppedError(
            f"{fault.name} cannot be read ({fault.reason}), and nor can {SUBSTITUTES} other tiles taken at random. "
            "Is the data still in reach?"
        )
