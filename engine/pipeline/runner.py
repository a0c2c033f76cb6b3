"""What the CPU and GPU paths have in common: batches go in, and features come out in the same order."""

import threading
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch

from slidewise.engine.core.errors import SlidewiseError
from slidewise.engine.core.settings import LOSSY, Precision
from slidewise.engine.pipeline.batches import Batch, ahead
from slidewise.engine.pipeline.decoders import Decoder
from slidewise.engine.tissue.quality import score_tiles
from slidewise.engine.tissue.rule import Colour
from slidewise.kernels.filters import InputFormat

if TYPE_CHECKING:
    from slidewise.engine.encoders.load import Encoder


class Stopwatch:
    """Where one slide's time went: seconds by stage, summed over the threads that worked on it."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._lock = threading.Lock()

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        with self._lock:
            self.seconds[stage] += time.perf_counter() - start


@dataclass(frozen=True)
class Encoded:
    """The result of one batch."""

    readable: np.ndarray  # (n,) bool: False for a tile that touches a broken chunk
    features: dict[str, np.ndarray]  # by encoder, (readable.sum(), D) float32
    precision: dict[str, str]
    cosines: dict[str, list[float]] = field(default_factory=dict)  # to float32, of the sampled tiles in this batch
    scores: np.ndarray | None = None  # (readable.sum(), 2): each tile's share of tissue and its focus


@dataclass
class Work:
    """One slide's passage through a runner."""

    batches: Iterable[Batch]
    decoder: Decoder
    encoders: list[str]
    stopwatch: Stopwatch
    precision: Precision = "auto"
    sampled: frozenset[int] = frozenset()  # the tiles on which a CPU's lower precision measures its error
    scoring: bool = False  # whether to score each tile's tissue and focus
    glass: Colour | None = None  # the colour that the tissue is told from
    notes: list[str] | None = None  # gets what the user should hear of how the work was done; None in a trial

    def score(self, inputs: dict[InputFormat, torch.Tensor]) -> torch.Tensor | None:
        """(n, 2) on the inputs' device: the tiles' scores, from the smallest of the encoders' inputs."""
        if not self.scoring or not inputs:
            return None
        smallest = min(inputs, key=lambda each: (each.size, each.interpolation))
        return score_tiles(inputs[smallest], smallest, self.glass)


class Runner(ABC):
    """Decodes, resamples and encodes on one device. The slides that are under way share its threads."""

    device: torch.device
    batch: int
    depth: int  # batches under way at once

    def __init__(self, encoders: Sequence["Encoder"], threads: int) -> None:
        self.threads = threads
        self.formats = {encoder.name: encoder.input_format for encoder in encoders}
        self.pool = ThreadPoolExecutor(threads, initializer=self.prepare_thread)
        self._turn = threading.Lock()

    def prepare_thread(self) -> None:
        """Set up one of the pool's threads."""
        torch.set_grad_enabled(False)

    def prepare(self, precision: Precision) -> None:
        """Get ready for work in `precision`, unless that has been done."""
        if precision in LOSSY:
            raise SlidewiseError(f"{precision} runs only on a CPU.")

    @abstractmethod
    def start(self, work: Work, submit: Callable[..., Future]) -> Iterator[Callable[[], Encoded]]:
        """Start each batch in turn, giving a function that waits for its result."""

    @abstractmethod
    def decode_only(self, decoder: Decoder, chunks: Sequence[int]) -> None:
        """Decode as `start` would, and throw the pixels away."""

    @contextmanager
    def submitting(self) -> Iterator[Callable[..., Future]]:
        """Submit to the pool. All that was submitted has ended on leaving, so that nothing reads a closed slide."""
        submitted: set[Future] = set()

        def submit(function: Callable, *arguments: object) -> Future:
            future = self.pool.submit(function, *arguments)
            submitted.add(future)
            future.add_done_callback(submitted.discard)
            return future

        try:
            yield submit
        finally:
            wait(submitted.copy())

    def encode(self, work: Work) -> Generator[Encoded, None, None]:
        """Slides take turns to start their batches, so that the next one starts while this one drains."""

        def in_turn(submit: Callable[..., Future]) -> Generator[Callable[[], Encoded], None, None]:
            with self._turn:
                self.prepare(work.precision)
                yield from self.start(work, submit)

        with self.submitting() as submit, closing(in_turn(submit)) as started:
            for result in ahead(started, self.depth):
                yield result()
