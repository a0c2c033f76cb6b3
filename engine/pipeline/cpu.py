"""The CPU path: one stream on each core, which takes a small batch from pixels to features by itself."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

import numpy as np
import torch

from slidewise.engine.core.settings import LOSSY, Precision
from slidewise.engine.encoders.cpu.calibration import calibration_inputs
from slidewise.engine.encoders.cpu.lossy import Lowered, approximate
from slidewise.engine.encoders.cpu.mixed import CALIBRATION_TILES, mix_precisions
from slidewise.engine.encoders.cpu.rewrite import tune_for_cpu
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.pipeline.batches import Batch, ahead, cut
from slidewise.engine.pipeline.decoders import Decoder, Pixels
from slidewise.engine.pipeline.runner import Encoded, Runner, Work
from slidewise.kernels.resample import resample

BATCH = 8


class CpuRunner(Runner):
    """Encodes on `threads` cores, `batch` tiles at a time on each."""

    device = torch.device("cpu")

    def __init__(self, encoders: Sequence[Encoder], threads: int, batch: int | None = None) -> None:
        super().__init__(encoders, threads)
        self.batch = batch or BATCH
        self.depth = 2 * threads
        self.networks = {encoder.name: tune_for_cpu(encoder, self.batch) for encoder in encoders}
        resample([np.zeros((1, 1, 3), np.uint8)], 1, self.formats.values())  # loads the kernel, or compiles it once
        self._encoders = encoders
        self._preparing = threading.Lock()
        self._lowered: dict[Precision, dict[str, Lowered | None]] = {"float32": {}}

    def prepare(self, precision: Precision) -> None:
        with self._preparing:
            if precision not in self._lowered:
                self._lowered[precision] = {encoder.name: self._lower(encoder, precision) for encoder in self._encoders}

    def _lower(self, encoder: Encoder, precision: Precision) -> Lowered | None:
        """The encoder in this precision. None if `auto` leaves it in float32."""
        if precision in LOSSY:
            return approximate(encoder, precision, self.batch)
        mixed = mix_precisions(self.networks[encoder.name], calibration_inputs(encoder, CALIBRATION_TILES))
        return None if mixed is None else Lowered(mixed, "int16")

    def start(self, work: Work, submit: Callable[..., Future]) -> Iterator[Callable[[], Encoded]]:
        def decode(chunks: list[int]) -> dict[int, Pixels | None]:
            with work.stopwatch("decode"):
                return dict(zip(chunks, work.decoder.decode(chunks), strict=True))

        # The pool takes its work in order, so the decoding that a batch waits for has always started before it.
        holders: dict[int, Future] = {}
        first = 0
        started = ((batch, submit(decode, batch.fresh)) for batch in work.batches)
        for batch, decoding in ahead(started, self.threads):
            holders.update(dict.fromkeys(batch.fresh, decoding))
            needed = {index: holders[index] for index in np.unique(batch.chunks).tolist()}
            yield submit(self._encode, batch, first, needed, work).result
            first += len(batch)
            for index in batch.spent:
                del holders[index]

    def decode_only(self, decoder: Decoder, chunks: Sequence[int]) -> None:
        decoder.decode(chunks)

    def _encode(self, batch: Batch, first: int, needed: dict[int, Future], work: Work) -> Encoded:
        """Cut, resample, score and encode one batch. `first` is the number of the batch's first tile in its slide."""
        chunks = {index: holder.result()[index] for index, holder in needed.items()}
        readable = np.ones(len(batch), bool)
        broken = [index for index, pixels in chunks.items() if pixels is None]
        if broken:
            readable = np.isin(batch.chunks, broken).sum((1, 2)) == 0
        if not readable.any():
            return Encoded(readable, {}, {})
        with work.stopwatch("resample"):
            rows = readable.nonzero()[0].tolist()
            pixels = (cut(batch, row, chunks) for row in rows)
            inputs = resample(pixels, len(rows), {self.formats[name] for name in work.encoders})
        scores = None
        if work.scoring:
            with work.stopwatch("score"):
                scores = np.asarray(work.score(inputs))
        encoded = Encoded(readable, {}, {}, scores=scores)
        # A sampled tile that cannot be read gives way to the nearest in its batch that can.
        wanted = [row for row in range(len(batch)) if first + row in work.sampled]
        sampled = sorted({int(np.abs(np.subtract(rows, row)).argmin()) for row in wanted})
        for name in work.encoders:
            tiles = inputs[self.formats[name]]
            lowered = self._lowered[work.precision].get(name)
            if lowered and sampled:
                with work.stopwatch("compare"):
                    exact = self.networks[name](tiles[sampled]).double()
            with work.stopwatch("encode"):
                features = (lowered.module if lowered else self.networks[name])(tiles)
            encoded.features[name] = features.numpy()
            encoded.precision[name] = lowered.precision if lowered else "float32"
            if lowered and sampled:
                encoded.cosines[name] = torch.cosine_similarity(features[sampled].double(), exact).tolist()
        return encoded
