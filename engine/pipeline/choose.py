"""Choose a decoder for each kind of slide, by trying each against the CPU decoder on that slide's own tissue."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from slidewise.engine.errors import SlideError, SlidewiseError, cause
from slidewise.engine.grid import Grid
from slidewise.engine.pipeline.batches import chunks_under
from slidewise.engine.pipeline.decoders import LIBRARY_DECODERS, CpuDecoder, Decoder, LibraryDecoder
from slidewise.engine.settings import DecoderName
from slidewise.engine.slides.base import Slide
from slidewise.engine.slides.stored import CodedLevel

TRIAL_TILES, TRIAL_CHUNKS = 256, 512
# In grey levels, for every chunk. Another rounding in the inverse DCT passes; chroma without interpolation does not.
MAX_MEAN_ERROR, MAX_ERROR = 0.6, 6

Rate = Callable[[Decoder, Sequence[int]], None]


@dataclass(frozen=True)
class Trial:
    seconds: float = np.inf
    problem: str | None = None


class DecoderChooser:
    """`run` decodes chunks as the pipeline will, on all its threads and up to the device, so that timings are fair."""

    def __init__(self, asked: DecoderName, device: torch.device, run: Rate) -> None:
        self.asked, self.device, self.run = asked, device, run
        self.candidates: list[str] = []
        if asked in LIBRARY_DECODERS:
            LIBRARY_DECODERS[asked].library()
            self.candidates.append(asked)
        elif asked == "auto" and device.type == "cuda":
            for name, decoder in LIBRARY_DECODERS.items():
                with suppress(SlidewiseError):
                    decoder.library()
                    self.candidates.append(name)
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
        spread = grid.corners[:: max(1, len(grid) // 8)]  # the corners of the tissue too, not only its first rows
        run_of_tiles = grid.corners[len(grid) // 2 :][:TRIAL_TILES]
        near, far = (
            [i for i in np.unique(chunks_under(level, grid, c)).tolist() if libraries[0].looks_whole(i)]
            for c in (run_of_tiles, spread)
        )
        if not far:
            return cpu

        kind = f"{slide.format} {level.kind} level {grid.level}"
        decoders: list[Decoder] = [*libraries, cpu] if self.asked == "auto" else [*libraries]
        with self._lock:
            for decoder in decoders:
                if (kind, decoder.name) not in self._trials:
                    self._trials[kind, decoder.name] = self._try(decoder, cpu, (near or far)[:TRIAL_CHUNKS])
        best = min(decoders, key=lambda decoder: self._trials[kind, decoder.name].seconds)
        # Each slide is checked again on a few chunks, since a kind cannot capture all that may differ between files.
        problem = self._trials[kind, best.name].problem or mismatch(best, cpu, far[:: max(1, len(far) // 8)])
        return self._fall_back(cpu, problem) if problem else best

    def _try(self, decoder: Decoder, cpu: CpuDecoder, chunks: list[int]) -> Trial:
        if problem := mismatch(decoder, cpu, chunks):
            return Trial(problem=problem)
        self.run(decoder, chunks)
        start = time.perf_counter()
        self.run(decoder, chunks)
        return Trial(time.perf_counter() - start)

    def _fall_back(self, cpu: CpuDecoder, problem: str) -> CpuDecoder:
        if self.asked != "auto":
            raise SlideError(f"--decoder {self.asked} cannot be used: {problem}")
        return cpu


def mismatch(decoder: Decoder, cpu: CpuDecoder, chunks: list[int]) -> str | None:
    """How a library's own pixels differ from the CPU decoder's, if they do."""
    if not isinstance(decoder, LibraryDecoder):
        return None
    try:
        decoded = decoder.decode_whole(chunks)
    except Exception as error:  # each library has errors of its own
        return f"it fails on this kind of slide: {cause(error)}"
    for pixels, expected in zip(decoded, cpu.decode(chunks), strict=True):
        if expected is None:
            continue
        if pixels is None or pixels.shape != expected.shape:
            return "it cannot decode this kind of tile"
        errors = (torch.as_tensor(pixels).cpu().float() - torch.as_tensor(expected)).abs()
        if errors.mean() > MAX_MEAN_ERROR or errors.max() > MAX_ERROR:
            return f"its pixels are off by {errors.mean():.2f} grey levels on average, and {errors.max():.0f} at most"
    return None
