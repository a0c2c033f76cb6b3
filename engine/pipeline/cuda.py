"""The GPU path: threads decode and upload on streams of their own while the device resamples and encodes.

Pixels stay uint8 until the kernel that cuts the tiles. Without a GPU, the same code is tested under Triton's
interpreter, and against a simulated device that reports any missing wait between the streams.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.devices import to_device
from slidewise.engine.encoders.cuda.replay import Features, HalfEncoder
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.pipeline.batches import Batch, ahead
from slidewise.engine.pipeline.decoders import Decoder, Stack
from slidewise.engine.pipeline.runner import Encoded, Runner, Work
from slidewise.kernels.filters import InputFormat
from slidewise.kernels.gather import gather_resample

BATCH = 256
DECODE_AHEAD = 3  # batches


class ChunkPool:
    """The chunks of one slide that batches still need, in slots of one tensor that grows to about a row of tiles."""

    def __init__(self) -> None:
        self.pixels = torch.empty(0)
        self.slots = np.full(0, -1, np.int32)  # by chunk; -1 for one that is not here
        self.free = np.zeros(0, np.int64)

    def put(self, stacks: list[Stack]) -> None:
        """Queue the copy of a batch's new chunks into free slots."""
        indices = [index for stack in stacks for index in stack.indices]
        if not indices:
            return
        if len(indices) > len(self.free):
            self._grow(len(indices) - len(self.free), stacks[0].pixels)
        slots, self.free = np.split(self.free, [len(indices)])
        self._cover(max(indices))
        self.slots[indices] = slots
        slots_of_stacks = to_device(slots, self.pixels.device).split([len(stack.indices) for stack in stacks])
        for stack, own_slots in zip(stacks, slots_of_stacks, strict=True):
            self.pixels.index_copy_(0, own_slots, stack.pixels)

    def look_up(self, chunks: np.ndarray) -> np.ndarray:
        """The slots of `chunks`; -1 for a broken one."""
        self._cover(chunks.max())
        return self.slots[chunks]

    def release(self, chunks: list[int]) -> None:
        """Work on one stream runs in order, so a slot can be given away while its last reader is still queued."""
        indices = np.array(chunks, np.int64)
        slots = self.slots[indices]
        self.free = np.concatenate([self.free, slots[slots >= 0]])
        self.slots[indices] = -1

    def _grow(self, at_least: int, like: Tensor) -> None:
        before = len(self.pixels)
        grown = like.new_empty(2 * before + at_least, *like.shape[1:])
        if before:
            grown[:before] = self.pixels
        self.pixels = grown
        self.free = np.concatenate([self.free, np.arange(before, len(grown))])

    def _cover(self, chunk: int) -> None:
        """Make `slots` long enough to have a place for this chunk."""
        if chunk >= len(self.slots):
            self.slots = np.pad(self.slots, (0, chunk + 1), constant_values=-1)


class CudaRunner(Runner):
    """Encodes on one GPU, with `threads` cores to read and decode for it.

    Args:
        encoders: The loaded encoders.
        threads: The number of threads that decode.
        device: The GPU, or the CPU for tests.
        batch: The number of tiles in a batch.
        compile: Whether to compile the encoders.
    """

    depth = 2

    def __init__(
        self,
        encoders: Sequence[Encoder],
        threads: int,
        device: torch.device,
        batch: int | None = None,
        compile: bool = True,
    ) -> None:
        self.device = device
        self.batch = batch or BATCH
        self.on_gpu = device.type == "cuda"
        self.driver = torch.get_device_module(device)
        super().__init__(encoders, threads)
        self._timing_pool = ThreadPoolExecutor(threads, initializer=self.prepare_thread)
        self.compute = self.driver.Stream()
        with self.driver.stream(self.compute):
            self.networks = {encoder.name: HalfEncoder(encoder, device, self.batch, compile) for encoder in encoders}

    def prepare_thread(self) -> None:
        super().prepare_thread()
        if self.on_gpu:  # torch hands out 32 streams of each priority in turn, so these are never `compute`
            torch.cuda.set_stream(torch.cuda.Stream(priority=-1))

    def start(self, work: Work, submit: Callable[..., Future]) -> Iterator[Callable[[], Encoded]]:
        pool = ChunkPool()
        formats = {self.formats[name] for name in work.encoders}
        in_float32 = work.precision == "float32"
        encoders = {name: self.networks[name].for_slide(work.notes, in_float32) for name in work.encoders}
        decoding = ((batch, self._decode(work.decoder, batch.fresh, submit)) for batch in work.batches)
        for batch, uploads in ahead(decoding, DECODE_AHEAD):
            with work.stopwatch("decode"):
                stacks = [stack for upload in uploads for stack in upload.result()]
            with work.stopwatch("launch"), self.driver.stream(self.compute), torch.no_grad():
                if self.on_gpu:
                    for stack in stacks:  # or its own stream could reuse its memory while `compute` still reads it
                        stack.pixels.record_stream(self.compute)
                if batch.shape is None:
                    readable, inputs = self._patch_inputs(batch, stacks, formats)
                else:
                    readable, inputs = self._tile_inputs(batch, batch.shape, stacks, formats, pool)
                scores = work.score(inputs)
                if scores is not None:  # queued before the encoders, so it has arrived once their features have
                    scores = scores.to("cpu", non_blocking=True)
                launched = {}
                if inputs:
                    launched = {name: encoder.launch(inputs[self.formats[name]]) for name, encoder in encoders.items()}
            yield partial(self._collect, readable, launched, scores, work)

    def decode_only(self, decoder: Decoder, chunks: Sequence[int]) -> None:
        """On threads of its own, so that it can be timed while those that serve the slides stand still."""
        for upload in self._decode(decoder, chunks, self._timing_pool.submit):
            upload.result()

    def _decode(self, decoder: Decoder, chunks: Sequence[int], submit: Callable[..., Future]) -> list[Future]:
        """Large groups spare the interpreter lock, but the batches that are under way must have one for each thread."""
        for_all_threads = len(chunks) * (DECODE_AHEAD + 1) // self.threads
        size = min(decoder.group, max(for_all_threads, decoder.group // 4, 1))
        return [submit(self._upload, decoder, chunks[start : start + size]) for start in range(0, len(chunks), size)]

    def _upload(self, decoder: Decoder, chunks: Sequence[int]) -> list[Stack]:
        """Returns once the pixels are on the device, so that no other stream need wait for them."""
        stacks = decoder.decode_stacks(chunks, self.device)
        if self.on_gpu:
            torch.cuda.current_stream().synchronize()
        return stacks

    def _tile_inputs(
        self, batch: Batch, shape: tuple[int, int], stacks: list[Stack], formats: set[InputFormat], pool: ChunkPool
    ) -> tuple[np.ndarray, dict[InputFormat, Tensor]]:
        """Which tiles can be read, and those tiles in each of the encoders' formats."""
        pool.put(stacks)
        slots = pool.look_up(batch.chunks)
        pool.release(batch.spent)
        readable = slots.min((1, 2)) >= 0
        if not readable.any():
            return readable, {}
        table = to_device(slots[readable], self.device)
        offsets = to_device(batch.offsets[readable].astype(np.int32), self.device)
        return readable, {to: gather_resample(pool.pixels, table, offsets, shape, to) for to in formats}

    def _patch_inputs(
        self, batch: Batch, stacks: list[Stack], formats: set[InputFormat]
    ) -> tuple[np.ndarray, dict[InputFormat, Tensor]]:
        """Patches may differ in size, so each stack is resampled by itself and the rows are put back in order."""
        decoded = np.array([index for stack in stacks for index in stack.indices], np.int64)
        if not stacks:
            return np.zeros(len(batch), bool), {}
        slots = torch.arange(len(batch), dtype=torch.int32, device=self.device)[:, None, None]
        offsets = slots.new_zeros(len(batch), 2)

        def whole(pixels: Tensor, to: InputFormat) -> Tensor:
            return gather_resample(pixels, slots[: len(pixels)], offsets, (pixels.shape[1], pixels.shape[2]), to)

        order = to_device(decoded.argsort(), self.device)
        inputs = {to: torch.cat([whole(stack.pixels, to) for stack in stacks])[order] for to in formats}
        return np.isin(batch.fresh, decoded), inputs

    def _collect(
        self,
        readable: np.ndarray,
        launched: dict[str, Callable[[], Features]],
        scores: Tensor | None,
        work: Work,
    ) -> Encoded:
        with work.stopwatch("encode"), self.driver.stream(self.compute), torch.no_grad():
            results = {name: result() for name, result in launched.items()}
        features = {name: result.rows for name, result in results.items()}
        precisions = {name: result.precision for name, result in results.items()}
        return Encoded(readable, features, precisions, scores=None if scores is None else scores.numpy().copy())
