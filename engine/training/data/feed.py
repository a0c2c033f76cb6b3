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

from slidewise.engine.core.errors import SlidewiseError, StoppedError
from slidewise.engine.core.settings import DecoderName, usable_cores
from slidewise.engine.core.validation import check_range
from slidewise.engine.pipeline.batches import ahead
from slidewise.engine.pipeline.decoders import LIBRARY_DECODERS, Pixels
from slidewise.engine.training.data.augmenters import choose_augmenter
from slidewise.engine.training.data.corpus import Corpus
from slidewise.engine.training.data.draws import NUMBERS, Purpose, draw, generator, uniform
from slidewise.engine.training.data.neighbours import read_around, views_around
from slidewise.engine.training.data.order import Order
from slidewise.engine.training.data.places import AROUND
from slidewise.engine.training.data.reader import Damage, Reader
from slidewise.engine.training.data.recipes import Augment, View, plain

AHEAD = 2  # batches
MAX_THREADS = 16
TASK_TILES = 16  # at least, where there are so many to read
SUBSTITUTES = 64  # tried for one damaged tile, before the data counts as gone
TRIED_SLIDES = 8  # before a decoder that was asked for counts as unusable

Held = tuple[Future, int]  # a task that reads tiles, and where one of them is in its result


@dataclass(frozen=True)
class Batch:
    """One rank's share of a step. Images are normalised and channels-last, and all is on the feed's device."""

    ids: Tensor  # (b,) int64: the tiles' numbers in the corpus
    views: list[Tensor]  # (b, 3, size, size) for each View
    neighbours: Tensor | None = None  # (b, S, 3, size, size), as large as the first view
    has_neighbour: Tensor | None = None  # (b, S) bool; where False, the tile itself stands in


class Feed:
    """What a place in the global batch gets depends only on the corpus, the seed, the epoch and the step."""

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
        if neighbours and any(seen.patches for seen in corpus.sources):
            raise SlidewiseError("Spatial neighbours need slides: a patch image does not say what lay beside it.")
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.corpus, self.views, self.batch, self.seed = corpus, list(views), batch, seed
        self.device, self.neighbours, self.steps = device, neighbours, len(corpus) // batch
        self.places = range(rank * batch // world, (rank + 1) * batch // world)
        self.waited_s = 0.0
        self.damaged: dict[str, str] = {}  # by name, why each tile that could not be read could not
        self.substituted = 0  # times that another tile took the place of one

        largest, tried = len(self.places) * max(1, neighbours), self.views + [plain(views[0].size)] * bool(neighbours)
        self._augmenter, self.notes = choose_augmenter(augment, tried, mean, std, dtype, device, largest)
        self._reader = Reader(corpus, decoder, device)
        threads = threads or min(usable_cores(), MAX_THREADS)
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
        self._pool.shutdown(cancel_futures=True)
        self._reader.shelf.close()

    @property
    def backends(self) -> dict[str, str]:
        """The decoders that have been used so far, and what makes the views."""
        reader = self._reader
        names = sorted({*reader.decoders.copy().values(), *(["cpu"] if reader.refusals else [])})
        return {"decoder": " and ".join(names) or "cpu", "augment": self._augmenter.name}

    def batches(self, epoch: int, start: int = 0) -> Generator[Batch, None, None]:
        """The steps of one epoch, from `start` on."""
        with closing(self._start(epoch, start)) as started:
            resumed = time.perf_counter()
            for making in ahead(started, AHEAD):
                batch, damage, substituted = making.result()
                self.damaged.update((fault.name, fault.reason) for fault in damage)
                self.substituted += substituted
                for tensor in (batch.ids, *batch.views, batch.neighbours, batch.has_neighbour):
                    if tensor is not None and tensor.is_cuda:
                        tensor.record_stream(torch.cuda.current_stream(self.device))
                self.waited_s += time.perf_counter() - resumed
                yield batch
                resumed = time.perf_counter()

    def _prepare_thread(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.cuda.set_stream(torch.cuda.Stream(priority=-1))

    def _try_decoder(self, asked: DecoderName) -> None:
        """A slide that a library cannot decode goes to the CPU decoder. The user hears if the first few all do."""
        reader, firsts = self._reader, np.cumsum([0, *(seen.tiles for seen in self.corpus.sources)])
        slides = (first for first, seen in zip(firsts, self.corpus.sources, strict=False) if not seen.patches)
        for first in islice(slides, TRIED_SLIDES if reader.libraries else 0):
            reader.run(first)
            if reader.decoders:
                return
        for slide, problem in islice(reader.refusals.items(), 1):
            if asked in LIBRARY_DECODERS:
                raise SlidewiseError(f"--decoder {asked} cannot be used on {slide}: {problem}.")
            self.notes.append(f"Slides like {slide} are decoded on the CPU. A GPU decoder was tried: {problem}.")

    def _start(self, epoch: int, start: int) -> Generator[Future, None, None]:
        """The pool takes its work in order, so the reading that a batch waits for has always started before it."""
        order = Order(self.corpus.block_starts, self.corpus.block_sizes, self.batch, self.seed, epoch)
        held: dict[int, Held] = {}  # by the first id of each run that is in use
        for step in range(start, self.steps):
            picks = order.picks(step, self.places)
            firsts, task, size = picks.first.tolist(), [], 0
            fresh = [run for run in zip(firsts, picks.count.tolist(), strict=True) if run[0] not in held]
            for run in fresh:
                task.append((*run, size))
                size += run[1]
                if size >= TASK_TILES or run is fresh[-1]:
                    reading = self._pool.submit(self._read, task)
                    held.update((first, (reading, offset)) for first, _, offset in task)
                    task, size = [], 0
            within = (picks.ids - picks.first).tolist()
            tiles = [(held[first][0], held[first][1] + nth) for first, nth in zip(firsts, within, strict=True)]
            for first in picks.first[picks.last].tolist():
                del held[first]
            around = [self._pool.submit(read) for read in self._neighbourhoods(epoch, step, picks.ids)]
            yield self._pool.submit(self._make, order, epoch, step, picks.ids, tiles, around)

    def _read(self, runs: list[tuple[int, int, int]]) -> list[Pixels | Damage]:
        return [tile for first, count, _ in runs for tile in self._reader.run(first, count)]

    def _neighbourhoods(self, epoch: int, step: int, ids: np.ndarray) -> list[Callable[[], list[Pixels | Damage]]]:
        """For each tile, what reads its neighbours."""
        if not self.neighbours:
            return []
        numbers = uniform(self.seed, Purpose.NEIGHBOURS, (epoch, step), self.places, len(AROUND))
        return [partial(read_around, self._reader, self.neighbours, *each) for each in zip(ids, numbers, strict=True)]

    def _make(
        self, order: Order, epoch: int, step: int, ids: np.ndarray, held: list[Held], around: list[Future]
    ) -> tuple[Batch, list[Damage], int]:
        tiles, damage, beside = [], [], [reading.result() for reading in around]
        for row, (reading, nth) in enumerate(held):
            read = reading.result()
            tile, read[nth] = read[nth], None  # its memory goes with this batch, not with the last of its run
            if isinstance(tile, Damage):
                damage.append(tile)
                ids[row], tile = self._substitute(order, epoch, step, self.places[row], tile)
                if beside:
                    beside[row] = self._neighbourhoods(epoch, step, ids)[row]()
            tiles.append(tile)
        substituted, shapes = len(damage), np.array([tile.shape[:2] for tile in tiles])

        loaded, views = self._augmenter.load(tiles), []
        for number, view in enumerate(self.views):
            numbers = uniform(self.seed, Purpose.VIEWS, (epoch, step, number), self.places, NUMBERS)
            views.append(self._augmenter.make(loaded, draw(view, shapes, numbers), view))
        damage += (tile for some in beside for tile in some if isinstance(tile, Damage))
        near = views_around(self._augmenter, self.neighbours, self.views[0].size, tiles, beside) if beside else ()
        batch = Batch(torch.from_numpy(ids).to(self.device), views, *near)
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        return batch, damage, substituted

    def _substitute(self, order: Order, epoch: int, step: int, place: int, fault: Damage) -> tuple[int, Pixels]:
        """A random tile, and where there is a choice, none that is in the global batch already."""
        candidates = generator(self.seed, Purpose.SUBSTITUTES, epoch, step, place).integers(
            len(self.corpus), size=SUBSTITUTES
        )
        taken = np.isin(candidates, order.picks(step, range(self.batch)).ids)
        for candidate in candidates[taken.argsort(kind="stable")].tolist():
            if not isinstance(tile := self._reader.run(candidate)[0], Damage):
                return candidate, tile
        raise StoppedError(
            f"{fault.name} cannot be read ({fault.reason}), and nor can {SUBSTITUTES} other tiles taken at random. "
            "Is the data still in reach?"
        )
