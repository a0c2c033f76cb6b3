"""Three ways to turn chunks into pixels, behind one interface."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.errors import BrokenChunkError, SlideError, SlidewiseError, missing_extra
from slidewise.engine.core.settings import DecoderName
from slidewise.engine.pipeline import nvimgcodec
from slidewise.engine.pipeline.tile_streams import Streams, in_strips, jpeg_streams, sound_streams
from slidewise.engine.slides.stored import CodedLevel
from slidewise.engine.workers.pool import in_background
from slidewise.kernels import jpeg

Pixels = np.ndarray | Tensor  # (h, w, 3) uint8, on the host or on the device
USUAL_CHUNK_PX = 256 * 256  # a group of larger chunks has fewer of them, so that it takes the same memory
CPU_STRIP_TILES = 32  # decoded in one call, and decoded again one by one if any of them is damaged
GPU_STRIP_TILES = 8  # few, so that a group has images enough for all the card's JPEG engines
CUCIM_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class Stack:
    """Decoded chunks of one size, on the device."""

    indices: list[int]
    pixels: Tensor  # (n, h, w, 3) uint8


class Decoder(Protocol):
    """Its methods are safe to call from many threads."""

    name: ClassVar[str]

    @property
    def group(self) -> int:
        """The most chunks that it should be given at once."""

    def decode(self, chunks: Sequence[int]) -> list[Pixels | None]:
        """Each chunk's pixels, or None for one that is broken."""

    def decode_stacks(self, chunks: Sequence[int], device: torch.device) -> list[Stack]:
        """The chunks that are not broken, in any order. Their upload may still be queued on the current stream."""


def group_size(level: CodedLevel, usual: int) -> int:
    """How many of the level's chunks to take at once, where `usual` is the number for chunks of the usual size."""
    return max(1, min(usual, usual * USUAL_CHUNK_PX // level.chunk_px))


def without(chunks: Sequence[int], done: list[int]) -> list[int]:
    """The chunks that are not among `done`, which is usually all of them."""
    return [] if len(done) == len(chunks) else sorted(set(chunks).difference(done))


def pinned_stack(count: int, shape: Sequence[int], device: torch.device) -> Tensor:
    """Room on the host for `count` chunks, from which `device` can fetch them without the host's help."""
    return torch.empty(count, *shape, dtype=torch.uint8, pin_memory=device.type == "cuda")


@dataclass
class CpuDecoder:
    """The reference, and the only one that reads every format."""

    name: ClassVar[str] = "cpu"
    read: Callable[[int], np.ndarray]
    broken: dict[int, str] = field(default_factory=dict)  # with the cause
    jpeg_level: CodedLevel | None = None  # set where `read` does no more than decode this level's JPEG tiles

    @property
    def group(self) -> int:
        return group_size(self.jpeg_level, 256) if self.jpeg_level else 32

    def decode(self, chunks: Sequence[int]) -> list[Pixels | None]:
        return [self.decode_one(index) for index in chunks]

    def decode_one(self, index: int) -> np.ndarray | None:
        """One chunk, or None if it is broken. `broken` then has the cause."""
        try:
            return self.read(index)
        except BrokenChunkError as error:
            self.broken[index] = str(error)
            return None

    def decode_stacks(self, chunks: Sequence[int], device: torch.device) -> list[Stack]:
        stacks = []
        if self.jpeg_level and chunks:
            stacks.append(self._decode_in_place(self.jpeg_level, chunks, device))
            chunks = without(chunks, stacks[0].indices)
        by_shape: dict[tuple[int, ...], dict[int, np.ndarray]] = defaultdict(dict)
        for index in chunks:
            pixels = self.decode_one(index)
            if pixels is not None:
                by_shape[pixels.shape][index] = pixels
        for shape, alike in by_shape.items():
            pinned = pinned_stack(len(alike), shape, device)
            np.stack(list(alike.values()), out=pinned.numpy())
            stacks.append(Stack(list(alike), pinned.to(device, non_blocking=True)))
        return [stack for stack in stacks if stack.indices]

    def _decode_in_place(self, level: CodedLevel, chunks: Sequence[int], device: torch.device) -> Stack:
        """Read the group in runs, and decode it straight into pinned memory. Whatever is odd is left out."""
        strips = in_strips(level, jpeg_streams(level, chunks), CPU_STRIP_TILES)
        height = level.chunk_height
        pinned = pinned_stack(len(chunks), (height, level.chunk_width, 3), device)
        lines = pinned.numpy().reshape(-1, level.chunk_width, 3)
        done: list[int] = []
        for number, image in enumerate(strips.images()):
            own = strips.indices[number * strips.tiles_each : (number + 1) * strips.tiles_each]
            top = len(done) * height
            if jpeg.decode_into(image, lines[top : top + len(own) * height]):
                done += own
        return Stack(done, pinned[: len(done)].to(device, non_blocking=True))


@dataclass
class LibraryDecoder(ABC):
    """NVIDIA's decoders pass over damage in silence, so they get only chunks that have been found sound.

    The others, and any that the library turns down, go to the strict CPU decoder.
    """

    name: ClassVar[str]
    usual_group: ClassVar[int] = 256
    path: Path
    level: CodedLevel
    number: int  # of the level
    device: torch.device
    cpu: CpuDecoder

    @property
    def group(self) -> int:
        return group_size(self.level, self.usual_group)

    def decode(self, chunks: Sequence[int]) -> list[Pixels | None]:
        decoded: dict[int, Pixels] = {}
        for stack in self.decode_alone(chunks):
            pixels = stack.pixels if stack.pixels.is_cuda else stack.pixels.numpy()
            decoded.update(zip(stack.indices, pixels, strict=True))
        return [decoded[index] if index in decoded else self.cpu.decode_one(index) for index in chunks]

    def decode_stacks(self, chunks: Sequence[int], device: torch.device) -> list[Stack]:
        stacks = self.decode_alone(chunks)
        done = [index for stack in stacks for index in stack.indices]
        return stacks + self.cpu.decode_stacks(without(chunks, done), device)

    def decode_alone(self, chunks: Sequence[int]) -> list[Stack]:
        """Those of the chunks that the library itself decodes."""
        stacks = []
        for start in range(0, len(chunks), self.group):
            streams = self.sound_streams(chunks[start : start + self.group])
            if streams.indices:
                stacks.append(self.decode_streams(streams))
        return [stack for stack in stacks if stack.indices]

    def sound_streams(self, chunks: Sequence[int]) -> Streams:
        """Those of the chunks that the library may be given."""
        return sound_streams(self.level, chunks)

    @abstractmethod
    def decode_streams(self, streams: Streams) -> Stack:
        """Decode one group of `sound_streams`, leaving out those that the library turns down."""


class NvImageCodecDecoder(LibraryDecoder):
    """Takes the stored tiles that we read ourselves, so it serves every format that has them."""

    name: ClassVar[str] = "nvimgcodec"
    library = staticmethod(nvimgcodec.library)

    def decode_streams(self, streams: Streams) -> Stack:
        with nvimgcodec.borrowed_decoder(self.device) as decoder:
            return self.decode_with(decoder, streams)

    def decode_with(self, decoder: nvimgcodec.BufferedDecoder, streams: Streams) -> Stack:
        """`decode_streams`, by a decoder of the caller's."""
        strips = in_strips(self.level, streams, GPU_STRIP_TILES, fill_last=True)
        height = self.level.chunk_height
        width = self.level.chunk_width
        decoded, pixels = decoder.decode(strips.images(), (strips.tiles_each * height, width, 3))
        indices = list(compress(strips.indices, np.repeat(decoded, strips.tiles_each).tolist()))
        return Stack(indices, pixels.view(-1, height, width, 3)[: len(indices)])


class CuCimDecoder(LibraryDecoder):
    """Opens the file itself, and is asked for regions that are exactly its stored tiles.

    Its loader waits for ever when nvJPEG fails, so each call runs on a thread that can be abandoned.
    """

    name: ClassVar[str] = "cucim"
    usual_group: ClassVar[int] = 1024  # it sets up for so many on every call
    _image: Any = None
    _has_hung = False

    @staticmethod
    def library() -> Any:
        """The class that opens a slide, or an error that names the extra."""
        os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)  # or it leaves a log in the current folder
        try:
            from cucim.clara import CuImage
        except ImportError as error:
            raise missing_extra("cuCIM", "gpu") from error
        return CuImage

    def sound_streams(self, chunks: Sequence[int]) -> Streams:
        """Without those that reach past the level's edge, which are no region of the image."""
        level = self.level
        rows, columns = np.divmod(np.asarray(chunks, np.int64), level.columns)
        inside = (rows < level.height // level.chunk_height) & (columns < level.width // level.chunk_width)
        return super().sound_streams(list(compress(chunks, inside)))

    def decode_streams(self, streams: Streams) -> Stack:
        if self.device.type == "cuda" and self.level.codec != "jpeg":  # it would hand them to nvJPEG all the same
            raise ValueError("on a GPU it decodes only JPEG")
        chunks = streams.indices
        if not self._has_hung:
            with suppress(TimeoutError):
                return Stack(chunks, in_background(partial(self._read_regions, chunks)).result(CUCIM_TIMEOUT_S))
        self._has_hung = True
        raise SlideError(f"cuCIM hung on it for {CUCIM_TIMEOUT_S:g} s; use --decoder auto")

    def _read_regions(self, chunks: list[int]) -> Tensor:
        """(n, h, w, 3) uint8, finished."""
        if self._image is None:
            self._image = self.library()(str(self.path))
        pyramid = self._image.resolutions
        if pyramid["level_dimensions"][self.number] != (self.level.width, self.level.height):
            raise ValueError("cuCIM sees another pyramid in this file")
        # cuCIM divides a level-0 place by its own factor and rounds down, so aim at the middle of the pixel.
        factor = pyramid["level_downsamples"][self.number]
        places = [[int((at + 0.5) * factor) for at in self.level.origin(index)] for index in chunks]
        size = (self.level.chunk_width, self.level.chunk_height)
        shape = (len(chunks), self.level.chunk_height, self.level.chunk_width, 3)
        on_gpu = self.device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(self.device)
        regions = self._image.read_region(places, size, self.number, 2, len(chunks), device=self.device.type)
        region = next(iter(regions))
        if not on_gpu:
            return torch.from_numpy(np.array(region).reshape(shape))
        # A new thread is on the default stream, where cuCIM works too.
        pixels = torch.as_tensor(region, device=self.device).reshape(shape).clone()
        torch.cuda.default_stream().synchronize()  # cuCIM frees its buffer with `regions`
        return pixels


LIBRARY_DECODERS: dict[str, type[NvImageCodecDecoder | CuCimDecoder]] = {
    "nvimgcodec": NvImageCodecDecoder,
    "cucim": CuCimDecoder,
}


def libraries_to_try(asked: DecoderName, device: torch.device) -> list[str]:
    """The one that was asked for, or under `auto` on a GPU, nvImageCodec if it is installed.

    `auto` never tries cuCIM, which can hang, sets itself up anew on every call, and does not interpolate chroma.
    """
    if asked in LIBRARY_DECODERS:
        return [asked]
    if asked == "auto" and device.type == "cuda":
        with suppress(SlidewiseError):
            NvImageCodecDecoder.library()
            return [NvImageCodecDecoder.name]
    return []
