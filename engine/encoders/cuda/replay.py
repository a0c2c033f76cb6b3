"""Run an encoder on a GPU: folded, in half precision, compiled, and replayed as a CUDA graph of one shape."""

import copy
import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from slidewise.engine.core.errors import SlidewiseError, cause
from slidewise.engine.encoders.folding import fold_batch_norms
from slidewise.engine.encoders.load import Encoder

CHECKED_TILES = 8  # which is also the size of a batch in float32
MIN_COSINE = 0.9997  # on the tiles checked, which leaves room for the others to keep 0.999
WARM_UP_RUNS = 3

Network = Callable[[Tensor], Tensor]


class Features(NamedTuple):
    """One batch's result, on the host."""

    rows: np.ndarray  # (n, D) float32
    precision: str


class Replay:
    """A network with an input of one shape, recorded as a CUDA graph where it can be.

    A replay needs no planning by cuDNN, which keeps its plans for each thread, and hardly holds the interpreter lock.
    Any thread may call it, but all must be on the same stream.
    """

    def __init__(self, network: Network, batch: int, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self._network = network
        self._input = torch.zeros(batch, size, size, 3, dtype=dtype, device=device).permute(0, 3, 1, 2)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._lock = threading.Lock()
        if device.type != "cuda":
            return
        with torch.no_grad():
            for _ in range(WARM_UP_RUNS):
                network(self._input)
            if not self._waits_for_the_card():
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph):
                    self._output = network(self._input)

    @property
    def is_recorded(self) -> bool:
        """Whether it runs as a CUDA graph."""
        return self._graph is not None

    def __call__(self, inputs: Tensor) -> Tensor:
        """Queue (n, 3, S, S), of any n and type -> (n, D) float32."""
        return torch.cat([self._run(part) for part in inputs.split(len(self._input))])

    def _run(self, inputs: Tensor) -> Tensor:
        with self._lock:
            self._input[: len(inputs)] = inputs
            if self._graph:
                self._graph.replay()
            else:
                self._output = self._network(self._input)
            return self._output[: len(inputs)].to(torch.float32, copy=True)

    def _waits_for_the_card(self) -> bool:
        """Such a network cannot be recorded, and an attempt that fails leaves CUDA's state in doubt."""
        with warnings.catch_warnings(action="ignore"):  # torch says that this mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            self._network(self._input)
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return False


class HalfEncoder:
    """An encoder in float16, beside its float32 form, which checks it and stands in for it.

    Args:
        encoder: The loaded encoder. Its module is moved to the device.
        device: A GPU, or the CPU for tests.
        batch: The most tiles in a batch.
        compile: Whether to compile the float16 form.
    """

    def __init__(self, encoder: Encoder, device: torch.device, batch: int, compile: bool) -> None:
        self.name = encoder.name
        self._untold: list[str] = []  # what the user is still to hear of this encoder
        torch.backends.cudnn.allow_tf32 = False  # float32 is the reference here, and TF32 is no finer than float16
        try:
            module = encoder.module.to(device)
            self.full = Replay(module, CHECKED_TILES, encoder.size, torch.float32, device)
            self.half = self._in_float16(encoder, device, batch, compile)
        except torch.OutOfMemoryError as error:
            raise SlidewiseError(
                f"The GPU has too little memory for {self.name} with batches of {batch}; give a smaller --batch."
            ) from error
        if device.type == "cuda" and self.half and not self.half.is_recorded:
            self._untold.append(f"{self.name} reads values back from the GPU, so it runs without a CUDA graph.")

    def for_slide(self, notes: list[str] | None, in_float32: bool = False) -> "SlideEncoder":
        """Start a slide afresh, whatever happened on the others. `notes` gets what the user should hear of it."""
        if notes is None or in_float32:
            return SlideEncoder(self, [], in_float32)
        notes += self._untold
        self._untold = []
        return SlideEncoder(self, notes)

    def _in_float16(self, encoder: Encoder, device: torch.device, batch: int, compile: bool) -> Replay | None:
        """A user's own network may fail to compile, or to run in float16 at all. It then runs more slowly."""
        half = fold_batch_norms(copy.deepcopy(encoder.module)).half().to(memory_format=torch.channels_last)
        forms: dict[str, Network] = {"compiled": torch.compile(half, dynamic=False)} if compile else {}
        forms["run in float16"] = half
        for form, network in forms.items():
            try:
                torch.backends.cudnn.benchmark = True
                return Replay(network, batch, encoder.size, torch.float16, device)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the compiler and the network have errors of their own
                self._untold.append(f"{self.name} cannot be {form}, and so is slower: {cause(error)}.")
            finally:
                torch.backends.cudnn.benchmark = False
        return None


class SlideEncoder:
    """One slide's use of a `HalfEncoder`. Results must be waited for in the order of their launches.

    The first batch is checked against float32, and if it fails, the whole slide is encoded in float32. A later batch
    that overflows is redone alone.
    """

    def __init__(self, encoder: HalfEncoder, notes: list[str], in_float32: bool = False) -> None:
        self._encoder = encoder
        self._notes = notes
        self._half = None if in_float32 else encoder.half  # None once the slide has fallen back
        self._is_first = True
        self._has_overflowed = False

    def launch(self, inputs: Tensor) -> Callable[[], Features]:
        """Queue (n, 3, S, S) float16 on the current stream, and return a function that waits for the result."""
        if self._half is None:
            return self._launch_in_float32(inputs)
        features = self._half(inputs)
        is_checked = self._is_first
        self._is_first = False
        if is_checked:
            rows = slice(None, None, -(-len(inputs) // CHECKED_TILES))
            cosines = cosine_similarity(features[rows], self._encoder.full(inputs[rows]))
        else:
            cosines = features.new_ones(1)
        arrived = fetch(features, features.isfinite().all(), cosines.min())

        def result() -> Features:
            rows, is_finite, worst_cosine = arrived()
            if is_checked and not (is_finite and worst_cosine >= MIN_COSINE):
                fault = f"kept a cosine of only {worst_cosine:.5f} to float32" if is_finite else "overflowed"
                self._notes.append(f"{self._encoder.name} ran in float32, which is slower, because float16 {fault}.")
                self._half = None
            if self._half and is_finite:
                return Features(rows, "float16")
            if self._half and not self._has_overflowed:
                self._notes.append(f"{self._encoder.name} redid some batches in float32, because float16 overflowed.")
                self._has_overflowed = True
            return self._launch_in_float32(inputs)()

        return result

    def _launch_in_float32(self, inputs: Tensor) -> Callable[[], Features]:
        arrived = fetch(self._encoder.full(inputs))
        return lambda: Features(arrived()[0], "float32")


def fetch(*tensors: Tensor) -> Callable[[], list[np.ndarray]]:
    """Queue copies to the host on the current stream, and return a function that waits for them."""
    on_host = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # in pinned memory, which torch reuses
    copied = torch.get_device_module(tensors[0].device).Event()
    copied.record()

    def arrived() -> list[np.ndarray]:
        copied.synchronize()
        return [tensor.numpy() for tensor in on_host]

    return arrived
