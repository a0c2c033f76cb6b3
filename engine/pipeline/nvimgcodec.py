"""Call nvImageCodec, on a GPU or in its CPU mode, with as little work in Python for each tile as it allows."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from slidewise.engine.core.errors import missing_extra
from slidewise.engine.core.settings import usable_cores

DECODERS = 3  # for each device. Each takes one call at a time, and is slow to build
NO_GPU = -99999  # the library's device id for its CPU mode
OPTIONS = ":fancy_upsampling=1"  # interpolate chroma, as the CPU decoder does


def library() -> Any:
    """The module, or an error that names the extra."""
    os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")  # its CPU mode would warn of every JPEG 2000 tile
    try:
        import nvidia.nvimgcodec as nvimgcodec
    except ImportError as error:
        raise missing_extra("nvImageCodec", "gpu") from error
    return nvimgcodec


class BufferedDecoder:
    """One of the library's decoders, and a tensor that it decodes into again and again.

    Args:
        device: Where the pixels are wanted.
        hardware_only: Whether to allow nothing but the card's JPEG engine, to find out what that engine takes.
    """

    def __init__(self, device: torch.device, hardware_only: bool = False) -> None:
        nv = library()
        self.device = device
        self.on_gpu = device.type == "cuda"
        if self.on_gpu:
            backends = [nv.Backend(nv.BackendKind.HW_GPU_ONLY)] if hardware_only else None
        else:
            backends = [nv.Backend(nv.BackendKind.CPU_ONLY)]
        threads = -(-usable_cores() // DECODERS)
        self._decoder = nv.Decoder(device.index if self.on_gpu else NO_GPU, threads, backends, OPTIONS)
        self._parameters = nv.DecodeParams(apply_exif_orientation=False)
        self._code_stream = nv.CodeStream
        # The images stay tied to one CUDA stream, whichever thread calls.
        self._stream = torch.cuda.Stream(device, priority=-1) if self.on_gpu else None
        self._stream_handle = self._stream.cuda_stream if self._stream else 0
        self._buffer = torch.empty(0)
        self._images: list[Any] = []  # the library's view of each row of the buffer

    def decode(self, streams: Sequence[np.ndarray], shape: tuple[int, int, int]) -> tuple[list[bool], Tensor]:
        """Whether each stream could be decoded, and the finished pixels (n, *shape) of those that could."""
        if self._buffer.shape[1:] != shape or len(self._buffer) < len(streams):
            self._make_buffer(len(streams), shape)
        images = self._decoder.decode(
            list(map(self._code_stream, streams)),
            images=self._images[: len(streams)],
            params=self._parameters,
            cuda_stream=self._stream_handle,
        )
        decoded = [image is not None for image in images]
        if self._stream:
            self._stream.synchronize()
        rows = self._buffer[: len(streams)]
        pixels = rows.clone() if all(decoded) else rows[np.flatnonzero(decoded)]
        if self.on_gpu:
            torch.cuda.current_stream().synchronize()  # before the next call writes over the buffer
        return decoded, pixels

    def _make_buffer(self, count: int, shape: tuple[int, int, int]) -> None:
        with torch.get_device_module(self.device).stream(self._stream):
            self._buffer = torch.empty(count, *shape, dtype=torch.uint8, device=self.device)
        rows = self._buffer if self.on_gpu else self._buffer.numpy()
        self._images = library().as_images(list(rows), self._stream_handle)


@cache
def idle_decoders(device: torch.device) -> SimpleQueue[BufferedDecoder]:
    """The device's decoders that no thread is using."""
    idle = SimpleQueue[BufferedDecoder]()
    for _ in range(DECODERS):
        idle.put(BufferedDecoder(device))
    return idle


@contextmanager
def borrowed_decoder(device: torch.device) -> Iterator[BufferedDecoder]:
    """Wait for one of the device's decoders, and have it until the block ends."""
    idle = idle_decoders(device)
    decoder = idle.get()
    try:
        yield decoder
    finally:
        idle.put(decoder)
