"""Choose a decoder for each kind of slide, by trying each against the CPU decoder on that slide's own tissue."""

import threading
import time
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from slidewise.engine.core.errors import SlideError, cause
from slidewise.engine.core.settings import DecoderName
from slidewise.engine.pipeline.batches import chunks_under, slide_batches
from slidewise.engine.pipeline.decoders import LIBRARY_DECODERS, CpuDecoder, Decoder, LibraryDecoder, libraries_to_try
from slidewise.engine.pipeline.runner import Runner, Stopwatch, Work
from slidewise.engine.slides.base import Slide
from slidewise.engine.slides.stored import CodedLevel
from slidewise.engine.tissue.grid import Grid

TRIAL_TILES = {"cuda": 256, "cpu": 32}
TRIAL_CHUNKS, RECHECKED_CHUNKS = 512, 8
# In grey levels, for every chunk. Another rounding in the inverse DCT passes; chroma without interpolation does not.
MAX_MEAN_ERROR, MAX_ERROR = 0.6, 6
# One grey level can move a pale tile's features by more than the fidelity bound, so features are compared as well.
# A decoder may use up half of the bound.
MIN_COSINE = {"cuda": 0.9995, "cpu": 0.99995}


@dataclass(frozen=True)
class Trial:
    seconds: float = np.inf
    problem: str | None = None


class DecoderChooser:
    def __init__(self, asked: DecoderName, runner: Runner) -> None:
        self.asked, self.runner, self.device = asked, runner, runner.device
        self.candidates = libraries_to_try(asked, self.device)
        self._trials: dict[tuple[str, str], Trial] = {}
        self._lock = threading.Lock()

    def choose(self, slide: Slide, grid: Grid, cpu: CpuDecoder) -> Decoder:
        level = slide.levels[grid.level]
        if not self.candidates:
            return cpu
        if not isinstance(level, CodedLevel):
            return self._fall_back(cpu, "its tiles are not stored as JPEG or JPEG 2000")
        libraries = [
            LIBRARY_DECODERS[name](slide.path, level, grid.level, self.device, cpu) for name in self.candidates
        ]
        # Neighbours, as in a real batch: cuCIM copies all of the file between the first and last chunk asked for.
        count = TRIAL_TILES[self.device.type]
        tiles = grid.subset(np.arange(len(grid))[max(0, (len(grid) - count) // 2) :][:count])
        under = np.unique(chunks_under(level, tiles, tiles.corners)).tolist()
        chunks = list(islice(filter(libraries[0].looks_whole, under), TRIAL_CHUNKS))
        if not chunks:
            return cpu

        kind = f"{slide.format} {level.kind} level {grid.level}"
        decoders: list[Decoder] = [*libraries, cpu] if self.asked == "auto" else [*libraries]
        with self._lock:
            for decoder in decoders:
                if (kind, decoder.name) not in self._trials:
                    self._trials[kind, decoder.name] = self._try(decoder, chunks, tiles)
        best = min(decoders, key=lambda decoder: self._trials[kind, decoder.name].seconds)
        problem = self._trials[kind, best.name].problem
        if not problem and isinstance(best, LibraryDecoder):  # a kind cannot capture all that differs between files
            problem = pixel_mismatch(best, chunks[:RECHECKED_CHUNKS])
        return self._fall_back(cpu, problem) if problem else best

    def _try(self, decoder: Decoder, chunks: list[int], tiles: Grid) -> Trial:
        if isinstance(decoder, LibraryDecoder) and (
            problem := pixel_mismatch(decoder, chunks) or self._feature_mismatch(decoder, tiles)
        ):
            return Trial(problem=problem)
        self.runner.decode_only(decoder, chunks)
        start = time.perf_counter()
        self.runner.decode_only(decoder, chunks)
        return Trial(time.perf_counter() - start)

    def _feature_mismatch(self, library: LibraryDecoder, tiles: Grid) -> str | None:
        def features(decoder: Decoder) -> list[torch.Tensor]:
            batches = slide_batches(library.level, tiles, self.runner.batch)
            results = self.runner.encode(Work(batches, decoder, list(self.runner.formats), Stopwatch()))
            return [torch.from_numpy(rows) for encoded in results for rows in encoded.features.values()]

        ours, expected = features(library), features(library.cpu)
        if [rows.shape for rows in ours] != [rows.shape for rows in expected]:
            return "it passes over a damaged tile"
        worst = min((torch.cosine_similarity(a, b).min() for a, b in zip(ours, expected, strict=True)), default=1)
        return None if worst >= MIN_COSINE[self.device.type] else f"its features keep a cosine of only {worst:.5f}"

    def _fall_back(self, cpu: CpuDecoder, problem: str) -> CpuDecoder:
        if self.asked != "auto":
            raise SlideError(f"--decoder {self.asked} cannot be used: {problem}")
        return cpu


def pixel_mismatch(library: LibraryDecoder, chunks: list[int]) -> str | None:
    """How a library's own pixels differ from the CPU decoder's, if they do."""
    try:
        decoded = library.decode_whole(chunks)
    except Exception as error:  # each library has errors of its own
        return f"it fails on this kind of slide: {cause(error)}"
    for pixels, expected in zip(decoded, library.cpu.decode(chunks), strict=True):
        if expected is None:
            continue
        if pixels is None or pixels.shape != expected.shape:
            return "it cannot decode this kind of tile"
        errors = (torch.as_tensor(pixels).cpu().float() - torch.as_tensor(expected)).abs()
        if errors.mean() > MAX_MEAN_ERROR or errors.max() > MAX_ERROR:
            return f"its pixels are off by {errors.mean():.2f} grey levels on average, and {errors.max():.0f} at most"
    return None
