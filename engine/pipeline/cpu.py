"""The CPU path: one stream on each core, which takes a small batch from pixels to features by itself."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import torch

from slidewise.engine.core.settings import FAITHFUL, Precision
from slidewise.engine.encoders.cpu.lossy import Lossy, approximate
from slidewise.engine.encoders.cpu.rewrite import tune_for_cpu
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.pipeline.batches import Batch, ahead, cut
from slidewise.engine.pipeline.decoders import Decoder, Pixels
from slidewise.engine.pipeline.runner import Encoded, Runner, Work
from slidewise.kernels.filters import InputFormat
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
        self._lossy: dict[Precision, dict[str, Lossy]] = {}

    def prepare(self, precision: Precision) -> None:
        with self._preparing:
            if precision != FAITHFUL and precision not in self._lossy:
                self._lossy[precision] = {e.name: approximate(e, precision, self.batch) for e in self._encoders}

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
            tiles = (cut(batch, row, chunks) for row in rows)
            inputs = resample(tiles, len(rows), {self.formats[name] for name in work.encoders})
        scores = None
        if work.scoring:
            with work.stopwatch("score"):
                scores = np.asarray(work.score(inputs))
        if work.precision != FAITHFUL:
            sampled = [at for at, row in enumerate(rows) if first + row in work.sampled]
            return replace(self._encode_lossily(readable, inputs, sampled, work), scores=scores)
        with work.stopwatch("encode"):
            features = {name: self.networks[name](inputs[self.formats[name]]).numpy() for name in work.encoders}
        return Encoded(readable, features, dict.fromkeys(features, "float32"), scores=scores)

    def _encode_lossily(
        self, readable: np.ndarray, inputs: dict[InputFormat, torch.Tensor], sampled: list[int], work: Work
    ) -> Encoded:
        encoded = Encoded(readable, {}, {})
        for name in work.encoders:
            lossy = self._lossy[work.precision][name]
            tiles = inputs[self.formats[name]]
            with work.stopwatch("encode"):
                features = lossy.module(tiles)
            encoded.features[name] = features.numpy()
            encoded.precision[name] = lossy.precision
            if sampled:
                with work.stopwatch("compare"):
                    exact = self.networks[name](tiles[sampled]).double()
                    encoded.cosines[name] = torch.cosine_similarity(features[sampled].double(), exact).tolist()
        return encoded
