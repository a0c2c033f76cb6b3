"""The GPU path: threads decode and upload on streams of their own while the device resamples and encodes.

Pixels stay uint8 until the kernel that cuts the tiles. The same code runs on a CPU under Triton's interpreter,
which is how it is tested without a GPU.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.devices import to_device
from slidewise.engine.encoders.cuda.replay import HalfEncoder
from slidewise.engine.encoders.load import Encoder
from slidewise.engine.pipeline.batches import Batch, ahead
from slidewise.engine.pipeline.decoders import Decoder
from slidewise.engine.pipeline.runner import Encoded, Runner, Work
from slidewise.kernels.filters import InputFormat
from slidewise.kernels.gather import gather_resample

BATCH = 256
DECODE_AHEAD = 3  # batches


@dataclass(frozen=True)
class Stack:
    """Decoded chunks of one size, on the device."""

    indices: list[int]
    pixels: Tensor  # (n, h, w, 3) uint8


class ChunkPool:
    """The chunks of one slide that batches still need, in slots of one tensor that grows to about a row of tiles."""

    def __init__(self) -> None:
        self.pixels = torch.empty(0)
        self.slots: dict[int, int] = {}
        self.free: list[int] = []

    def put(self, stack: Stack) -> None:
        if (short := len(stack.indices) - len(self.free)) > 0:
            before = len(self.pixels)
            grown = stack.pixels.new_empty(2 * before + short, *stack.pixels.shape[1:])
            if before:
                grown[:before] = self.pixels
            self.pixels = grown
            self.free += range(before, len(grown))
        slots = [self.free.pop() for _ in stack.indices]
        self.slots.update(zip(stack.indices, slots, strict=True))
        self.pixels.index_copy_(0, to_device(np.array(slots, np.int64), stack.pixels.device), stack.pixels)

    def look_up(self, chunks: np.ndarray) -> np.ndarray:
        """The slots of `chunks`; -1 for a broken one."""
        unique, inverse = np.unique(chunks, return_inverse=True)
        return np.array([self.slots.get(index, -1) for index in unique.tolist()], np.int32)[inverse].reshape(
            chunks.shape
        )

    def release(self, chunks: list[int]) -> None:
        """Work on one stream runs in order, so a slot can be given away while its last reader is still queued."""
        self.free += (self.slots.pop(index) for index in chunks if index in self.slots)


class CudaRunner(Runner):
    depth = 2

    def __init__(
        self,
        encoders: Sequence[Encoder],
        threads: int,
        device: torch.device,
        batch: int | None = None,
        compile: bool = True,
    ) -> None:
        self.device, self.batch = device, batch or BATCH
        self.on_gpu, self.driver = device.type == "cuda", torch.get_device_module(device)
        super().__init__(encoders, threads)
        self.compute = self.driver.Stream()
        with self.driver.stream(self.compute):
            self.networks = {e.name: HalfEncoder(e, device, self.batch, compile) for e in encoders}
        self.driver.synchronize()

    def prepare_thread(self) -> None:
        super().prepare_thread()
        if self.on_gpu:  # torch hands out 32 streams of each priority in turn, so these are never `compute`
            torch.cuda.set_stream(torch.cuda.Stream(priority=-1))

    def start(self, work: Work, submit: Callable[..., Future]) -> Iterator[Callable[[], Encoded]]:
        pool, formats = ChunkPool(), {self.formats[name] for name in work.encoders}
        decoding = ((batch, self._decode(work.decoder, batch.fresh, submit)) for batch in work.batches)
        for number, (batch, uploads) in enumerate(ahead(decoding, DECODE_AHEAD)):
            with work.stopwatch("decode"):
                stacks = [stack for upload in uploads for stack in upload.result()]
            with work.stopwatch("launch"), self.driver.stream(self.compute), torch.no_grad():
                for stack in stacks if self.on_gpu else ():
                    stack.pixels.record_stream(self.compute)
                if batch.shape is None:
                    readable, inputs = self._patch_inputs(batch, stacks, formats)
                else:
                    readable, inputs = self._tile_inputs(batch, batch.shape, stacks, formats, pool)
                scores = work.score(inputs)
                if scores is not None:  # queued before the encoders, so it has arrived once their features have
                    scores = scores.to("cpu", non_blocking=True)
                names = work.encoders if inputs else []
                launched = {
                    name: self.networks[name].launch(inputs[self.formats[name]], check=number == 0) for name in names
                }
            yield partial(self._collect, readable, launched, scores, work)

    def decode_only(self, decoder: Decoder, chunks: Sequence[int]) -> None:
        for upload in self._decode(decoder, chunks, self.pool.submit):
            upload.result()

    def _decode(self, decoder: Decoder, chunks: Sequence[int], submit: Callable[..., Future]) -> list[Future]:
        groups = (chunks[start : start + decoder.group] for start in range(0, len(chunks), decoder.group))
        return [submit(self._upload, decoder, group) for group in groups]

    def _upload(self, decoder: Decoder, chunks: Sequence[int]) -> list[Stack]:
        """Returns once the pixels are on the device, so that no other stream need wait for them."""
        alike: dict[tuple, dict[int, Any]] = defaultdict(dict)
        for index, pixels in zip(chunks, decoder.decode(chunks), strict=True):
            if pixels is not None:
                alike[isinstance(pixels, Tensor), tuple(pixels.shape)][index] = pixels
        stacks = []
        for (on_device, shape), group in alike.items():
            if on_device:
                stacks.append(Stack(list(group), torch.stack(list(group.values()))))
            else:
                pinned = torch.empty(len(group), *shape, dtype=torch.uint8, pin_memory=self.on_gpu)
                np.stack(list(group.values()), out=pinned.numpy())
                stacks.append(Stack(list(group), pinned.to(self.device, non_blocking=True)))
        if self.on_gpu:
            torch.cuda.current_stream().synchronize()
        return stacks

    def _tile_inputs(
        self, batch: Batch, shape: tuple[int, int], stacks: list[Stack], formats: set[InputFormat], pool: ChunkPool
    ) -> tuple[np.ndarray, dict[InputFormat, Tensor]]:
        for stack in stacks:
            pool.put(stack)
        slots = pool.look_up(batch.chunks)
        pool.release(batch.spent)
        readable = slots.min((1, 2)) >= 0
        if not readable.any():
            return readable, {}
        table, offsets = (to_device(each[readable].astype(np.int32), self.device) for each in (slots, batch.offsets))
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
        launched: dict[str, Callable[[], tuple[np.ndarray, str]]],
        scores: Tensor | None,
        work: Work,
    ) -> Encoded:
        with work.stopwatch("encode"), self.driver.stream(self.compute), torch.no_grad():
            results = {name: result() for name, result in launched.items()}
        features = {name: result[0] for name, result in results.items()}
        precisions = {name: result[1] for name, result in results.items()}
        return Encoded(readable, features, precisions, scores=None if scores is None else scores.numpy().copy())
