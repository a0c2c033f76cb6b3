"""Three ways to turn chunks into pixels, behind one method."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.errors import BrokenChunkError, SlidewiseError, missing_extra
from slidewise.engine.core.settings import DecoderName, usable_cores
from slidewise.engine.slides.stored import CodedLevel
from slidewise.kernels import jpeg, jpeg2000

Pixels = np.ndarray | Tensor  # (h, w, 3) uint8, on the host or on the device
ZEROED = bytes(128)  # what a failed copy or a bad sector leaves, and compressed pixels hardly ever hold
NV_DECODERS = 3
NO_GPU = -99999  # nvImageCodec's device id for its CPU mode


class Decoder(Protocol):
    name: ClassVar[str]
    group: ClassVar[int]  # how many chunks it is best given at once

    def decode(self, chunks: Sequence[int]) -> list[Pixels | None]:
        """None for a chunk that is broken. Safe to call from many threads."""


@dataclass
class CpuDecoder:
    """The reference, and the only one that reads every format."""

    name: ClassVar[str] = "cpu"
    group: ClassVar[int] = 32
    read: Callable[[int], np.ndarray]
    broken: dict[int, str] = field(default_factory=dict)  # with the cause

    def decode(self, chunks: Sequence[int]) -> list[Pixels | None]:
        return [self.decode_one(index) for index in chunks]

    def decode_one(self, index: int) -> np.ndarray | None:
        try:
            return self.read(index)
        except BrokenChunkError as error:
            self.broken[index] = str(error)
            return None


@dataclass
class LibraryDecoder(ABC):
    """NVIDIA's decoders pass over damage in silence, so whatever looks odd goes to the strict CPU decoder."""

    name: ClassVar[str]
    group: ClassVar[int] = 256
    path: Path
    level: CodedLevel
    number: int
    device: torch.device
    cpu: CpuDecoder

    def decode(self, chunks: Sequence[int]) -> list[Pixels | None]:
        usual = [index for index in chunks if self.looks_whole(index)]
        decoded = dict(zip(usual, self.decode_whole(usual), strict=True)) if usual else {}
        shape = (self.level.chunk_height, self.level.chunk_width, 3)
        return [
            pixels
            if (pixels := decoded.get(index)) is not None and pixels.shape == shape
            else self.cpu.decode_one(index)
            for index in chunks
        ]

    def looks_whole(self, index: int) -> bool:
        stream, (x, y) = self.level.extents[index], self.level.origin(index)
        inside = x + self.level.chunk_width <= self.level.width and y + self.level.chunk_height <= self.level.height
        framed = stream.startswith((jpeg.SOI, jpeg2000.CODESTREAM)) and jpeg.EOI in stream[-3:]
        return inside and framed and ZEROED not in stream

    @abstractmethod
    def decode_whole(self, chunks: list[int]) -> Sequence[Pixels | None]:
        """By the library alone."""


class NvImageCodecDecoder(LibraryDecoder):
    """Takes the stored tiles that we read ourselves, so it serves every format that has them."""

    name: ClassVar[str] = "nvimgcodec"

    @staticmethod
    def library() -> Any:
        os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")  # its CPU mode would warn of every JPEG 2000 tile
        try:
            import nvidia.nvimgcodec as nvimgcodec
        except ImportError as error:
            raise missing_extra("nvImageCodec", "gpu") from error
        return nvimgcodec

    def decode_whole(self, chunks: list[int]) -> Sequence[Pixels | None]:
        nv, on_gpu = self.library(), self.device.type == "cuda"
        streams = [nv.CodeStream(self.level.stream(index)) for index in chunks]
        idle = idle_decoders(self.device)
        decoder = idle.get()
        try:
            cuda_stream = torch.cuda.current_stream().cuda_stream if on_gpu else 0
            images = decoder.decode(
                streams, params=nv.DecodeParams(apply_exif_orientation=False), cuda_stream=cuda_stream
            )
        finally:
            idle.put(decoder)
        convert = torch.from_dlpack if on_gpu else np.array
        return [None if image is None else convert(image) for image in images]


@cache
def idle_decoders(device: torch.device) -> SimpleQueue:
    """An nvImageCodec decoder takes one call at a time, and is slow to build."""
    nv, idle = NvImageCodecDecoder.library(), SimpleQueue[Any]()
    device_id, backends = (
        (device.index, None) if device.type == "cuda" else (NO_GPU, [nv.Backend(nv.BackendKind.CPU_ONLY)])
    )
    for _ in range(NV_DECODERS):
        idle.put(nv.Decoder(device_id, -(-usable_cores() // NV_DECODERS), backends, ":fancy_upsampling=1"))
    return idle


class CuCimDecoder(LibraryDecoder):
    """Opens the file itself, and is asked for regions that are exactly its stored tiles."""

    name: ClassVar[str] = "cucim"
    _image: Any = None

    @staticmethod
    def library() -> Any:
        os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)  # or it leaves a log in the current folder
        try:
            from cucim.clara import CuImage
        except ImportError as error:
            raise missing_extra("cuCIM", "gpu") from error
        return CuImage

    def decode_whole(self, chunks: list[int]) -> Sequence[Pixels | None]:
        if self.device.type == "cuda" and self.level.codec != "jpeg":  # it would hand them to nvJPEG all the same
            raise ValueError("on a GPU it decodes only JPEG")
        if self._image is None:
            self._image = self.library()(str(self.path))
        pyramid = self._image.resolutions
        if pyramid["level_dimensions"][self.number] != (self.level.width, self.level.height):
            raise ValueError("cuCIM sees another pyramid in this file")
        # cuCIM divides a level-0 place by its own factor and rounds down, so aim at the middle of the pixel.
        factor = pyramid["level_downsamples"][self.number]
        places = [[int((at + 0.5) * factor) for at in self.level.origin(index)] for index in chunks]
        size = (self.level.chunk_width, self.level.chunk_height)
        regions = self._image.read_region(places, size, self.number, 2, len(chunks), device=self.device.type)
        region = next(iter(regions))
        if self.device.type == "cpu":
            return list(np.array(region).reshape(len(chunks), *size[::-1], 3))
        torch.cuda.default_stream().synchronize()  # cuCIM works there, and frees its buffer with `regions`
        pixels = torch.as_tensor(region, device=self.device).reshape(len(chunks), *size[::-1], 3).clone()
        torch.cuda.current_stream().synchronize()
        return list(pixels)


LIBRARY_DECODERS: dict[str, type[NvImageCodecDecoder | CuCimDecoder]] = {
    "nvimgcodec": NvImageCodecDecoder,
    "cucim": CuCimDecoder,
}


def libraries_to_try(asked: DecoderName, device: torch.device) -> list[str]:
    """The one that was asked for; under `auto` on a GPU, those that are installed."""
    names: list[str] = [asked] if asked in LIBRARY_DECODERS else []
    if asked == "auto" and device.type == "cuda":
        for name, decoder in LIBRARY_DECODERS.items():
            with suppress(SlidewiseError):
                decoder.library()
                names.append(name)
    return names
