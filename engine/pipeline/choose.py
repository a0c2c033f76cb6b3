"""Choose a decoder for each kind of slide, by trying a library against the CPU decoder on that slide's own tissue."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch

from slidewise.engine.core.errors import SlideError, cause
from slidewise.engine.core.settings import DecoderName
from slidewise.engine.core.timings import fastest
from slidewise.engine.pipeline.batches import chunks_under, slide_batches
from slidewise.engine.pipeline.decoders import (
    LIBRARY_DECODERS,
    CpuDecoder,
    Decoder,
    LibraryDecoder,
    group_size,
    libraries_to_try,
)
from slidewise.engine.pipeline.runner import Runner, Stopwatch, Work
from slidewise.engine.slides.base import Slide
from slidewise.engine.slides.stored import CodedLevel
from slidewise.engine.tissue.grid import Grid

TRIAL_TILES = {"cuda": 256, "cpu": 32}
TRIAL_CHUNKS = 512
RECHECKED_CHUNKS = 8
TIMED_CHUNKS = 2048  # about as many as are under way at once in a real run
# In grey levels, for every chunk. Another rounding in the inverse DCT passes; chroma without interpolation does not.
MAX_MEAN_ERROR = 0.6
MAX_ERROR = 6
# One grey level can move a pale tile's features by more than the fidelity bound, so features are compared as well.
# A decoder may use up half of the bound.
MIN_COSINE = {"cuda": 0.9995, "cpu": 0.99995}


@dataclass(frozen=True)
class Trial:
    """How a library did on one kind of slide."""

    problem: str | None = None
    is_slower: bool = False  # than the CPU decoder


class DecoderChooser:
    """Gives each slide its decoder. The slides that are under way may call it at the same time."""

    def __init__(self, asked: DecoderName, runner: Runner) -> None:
        self.asked = asked
        self.runner = runner
        self.device = runner.device
        self.library_name = next(iter(libraries_to_try(asked, self.device)), None)
        self._trials: dict[str, Trial] = {}  # by kind of slide
        self._told: set[str] = set()
        self._lock = threading.Lock()

    def choose(self, slide: Slide, grid: Grid, cpu: CpuDecoder, notes: list[str]) -> Decoder:
        """The decoder for a slide's tiles.

        Args:
            slide: The open slide.
            grid: Its tiles.
            cpu: The strict decoder of the grid's level, which must leave the colours as they are stored.
            notes: Gets the reason, the first time that `auto` refuses the library for a kind of slide.

        Raises:
            SlideError: The library was asked for by name, and cannot be used.
        """
        level = slide.levels[grid.level]
        if isinstance(level, CodedLevel) and level.codec == "jpeg":
            cpu = replace(cpu, jpeg_level=level)
        if not self.library_name:
            return cpu
        if not isinstance(level, CodedLevel):
            self._refuse(slide.format, "its tiles are not stored as JPEG or JPEG 2000", notes)
            return cpu

        library = LIBRARY_DECODERS[self.library_name](slide.path, level, grid.level, self.device, cpu)
        kind = f"{slide.format} {level.kind} level {grid.level}"
        tiles = middle_tiles(grid, TRIAL_TILES[self.device.type])
        under = np.unique(chunks_under(level, tiles, tiles.corners)).tolist()[: group_size(level, TRIAL_CHUNKS)]
        # A kind cannot capture all that differs between files, so every slide has a few of its chunks checked.
        rechecked = first_sound(library, under, RECHECKED_CHUNKS)
        if not rechecked:
            if self.asked == "auto":
                self._refuse(kind, "the tiles that were tried are of a form that it is not trusted with", notes)
            return cpu
        with self._lock:
            if kind not in self._trials:
                self._trials[kind] = self._try(library, kind, under, tiles)
        trial = self._trials[kind]
        if trial.is_slower:
            return cpu
        problem = trial.problem or pixel_mismatch(library, rechecked)
        if problem:
            self._refuse(kind, problem, notes)
        return cpu if problem else library

    def _try(self, library: LibraryDecoder, kind: str, chunks: list[int], tiles: Grid) -> Trial:
        problem = pixel_mismatch(library, chunks) or self._feature_mismatch(library, tiles)
        if problem or self.asked != "auto":
            return Trial(problem)
        timed = list(islice(cycle(chunks), group_size(library.level, TIMED_CHUNKS)))
        decoders: list[Decoder] = [library, library.cpu]
        contenders = {decoder.name: partial(self.runner.decode_only, decoder, timed) for decoder in decoders}
        job = f"decode {kind} on {self.runner.threads} threads"
        return Trial(is_slower=fastest(job, contenders, self.device, self._pool_held_still) != library.name)

    @contextmanager
    def _pool_held_still(self) -> Iterator[None]:
        """Keep every thread of the runner's pool idle, so that the other slides do not disturb a timing."""
        all_idle = threading.Barrier(self.runner.threads + 1)
        released = threading.Event()

        def idle() -> None:
            all_idle.wait()
            released.wait()

        for _ in range(self.runner.threads):
            self.runner.pool.submit(idle)
        try:
            all_idle.wait()
            yield
        finally:
            released.set()

    def _feature_mismatch(self, library: LibraryDecoder, tiles: Grid) -> str | None:
        def features(decoder: Decoder) -> list[torch.Tensor]:
            batches = slide_batches(library.level, tiles, self.runner.batch)
            results = self.runner.encode(Work(batches, decoder, list(self.runner.formats), Stopwatch()))
            return [torch.from_numpy(rows) for encoded in results for rows in encoded.features.values()]

        ours = features(library)
        expected = features(library.cpu)
        if [rows.shape for rows in ours] != [rows.shape for rows in expected]:
            return "it passes over a damaged tile"
        worst = min((torch.cosine_similarity(a, b).min() for a, b in zip(ours, expected, strict=True)), default=1)
        return None if worst >= MIN_COSINE[self.device.type] else f"its features keep a cosine of only {worst:.5f}"

    def _refuse(self, kind: str, problem: str, notes: list[str]) -> None:
        if self.asked != "auto":
            raise SlideError(f"--decoder {self.asked} cannot be used: {problem}")
        if kind not in self._told:
            self._told.add(kind)
            notes.append(f"Slides of its kind are decoded on the CPU. {self.library_name} cannot be used: {problem}.")


def middle_tiles(grid: Grid, count: int) -> Grid:
    """Neighbours, as in a real batch: cuCIM copies all of the file between the first and last chunk asked for."""
    first = max(0, (len(grid) - count) // 2)
    return grid.subset(np.arange(first, min(first + count, len(grid))))


def first_sound(library: LibraryDecoder, chunks: list[int], count: int) -> list[int]:
    """Up to `count` of the chunks that the library may be given, found without reading many more."""
    found: list[int] = []
    for start in range(0, len(chunks), count):
        found += library.sound_streams(chunks[start : start + count]).indices
        if len(found) >= count:
            break
    return found[:count]


def pixel_mismatch(library: LibraryDecoder, chunks: list[int]) -> str | None:
    """How a library's own pixels differ from the CPU decoder's, if they do, on the sound ones among these chunks."""
    sound = library.sound_streams(chunks).indices
    try:
        stacks = library.decode_alone(sound)
        decoded = {
            index: rows for stack in stacks for index, rows in zip(stack.indices, stack.pixels.cpu(), strict=True)
        }
    except Exception as error:  # each library has errors of its own
        return f"it fails on this kind of slide: {cause(error)}"
    for index, expected in zip(sound, library.cpu.decode(sound), strict=True):
        if expected is None:
            continue
        if index not in decoded:
            return "it cannot decode this kind of tile"
        errors = (decoded[index].float() - torch.as_tensor(expected)).abs()
        if errors.mean() > MAX_MEAN_ERROR or errors.max() > MAX_ERROR:
            return f"its pixels are off by {errors.mean():.2f} grey levels on average, and {errors.max():.0f} at most"
    return None
