"""A stand-in for CUDA that computes on the CPU, and reports every use of memory that a real card could get wrong.

The code under test runs unchanged, with `cuda:0` as its device. Work is computed at once, but it counts as unfinished
until something waits for its stream. A fault is therefore found on every run, however the threads happen to be timed:
- memory is used on one stream, or by the host, while another stream's conflicting work on it is unfinished;
- memory is freed while a stream other than its own still has work on it, without `record_stream`.
"""

import sys
import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda:0")
HOST_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "nonzero"}
UNINITIALISED = {"empty", "new_empty", "empty_like"}


class RaceError(BaseException):
    """Not an `Exception`, so that no fall-back in the code under test can swallow it."""


class Stream:
    def __init__(self, card):
        self.card = card
        self.queued = 0
        self.finished = 0
        self.cuda_stream = len(card.streams) + 1
        card.streams.append(self)

    def synchronize(self):
        if self.card.obeys():
            self.finished = self.queued


class Event:
    def __init__(self, card):
        self.card = card

    def record(self):
        self.stream = self.card.current_stream()
        self.position = self.stream.queued

    def synchronize(self):
        if self.card.obeys():
            self.stream.finished = max(self.stream.finished, self.position)


@dataclass
class Memory:
    """What is known of one allocation. `home` is None for one on the host, which a queued copy writes to."""

    home: Stream | None
    reads: dict = field(default_factory=dict)  # by stream, the position of its last
    writes: dict = field(default_factory=dict)
    recorded: set = field(default_factory=set)


class Graph:
    def __init__(self, card):
        self.card = card
        self.calls = []

    def replay(self):
        """The same calls on the same memory."""
        self.card.replays += 1
        for function, arguments, options, recorded in self.calls:
            for old, new in zip(tensors_in(recorded), tensors_in(function(*arguments, **options)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def is_gpu(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


class Card:
    """The simulated GPU.

    Args:
        left_out: The file and line of a wait or a `record_stream`, which is ignored as if it had been deleted.
    """

    def __init__(self, left_out=None):
        self.left_out = left_out
        self.faults = []
        self.replays = 0
        self.streams = []
        self.memory = {}
        self.forbids_waits = False
        self.default = Stream(self)
        self.local = threading.local()
        self.lock = threading.RLock()

    def obeys(self):
        frame = sys._getframe(1)
        while frame.f_code.co_filename == __file__:
            frame = frame.f_back
        place = (Path(frame.f_code.co_filename).resolve(), frame.f_lineno)
        return place != self.left_out

    def current_stream(self, device=None):
        return getattr(self.local, "stream", self.default)

    def set_stream(self, stream):
        self.local.stream = stream

    @contextmanager
    def stream(self, stream):
        before = self.current_stream()
        self.set_stream(stream)
        try:
            yield
        finally:
            self.set_stream(before)

    @contextmanager
    def capture(self, graph):
        self.synchronize()
        self.local.graph = graph
        yield
        self.local.graph = None

    def synchronize(self, device=None):
        for stream in self.streams:
            stream.finished = stream.queued

    def wait_implicitly(self):
        """As a copy to the host does, unless it is told not to block."""
        if self.forbids_waits or getattr(self.local, "graph", None):
            raise RuntimeError("called a synchronizing CUDA operation")
        self.current_stream().finished = self.current_stream().queued

    def record_stream(self, tensor, stream):
        if self.obeys():
            self.memory_of(tensor).recorded.add(stream)

    def memory_of(self, tensor):
        return self.memory.get(tensor.untyped_storage()._cdata)

    def holds(self, tensor):
        memory = self.memory_of(tensor)
        return memory is not None and memory.home is not None

    def allocate(self, tensor, home):
        storage = tensor.untyped_storage()
        self.memory[storage._cdata] = Memory(home)
        weakref.finalize(storage, self.free, storage._cdata)

    def free(self, key):
        memory = self.memory.pop(key)
        for stream, position in (memory.reads | memory.writes).items():
            if memory.home not in (None, stream) and stream not in memory.recorded and position > stream.finished:
                self.faults.append("memory was freed while another stream still had work on it")

    def use(self, stream, read, written, what):
        """Queue work on `stream`, or do it on the host if that is None."""
        if stream:
            stream.queued += 1
        for tensors, is_write in ((read, False), (written, True)):
            for memory in filter(None, map(self.memory_of, tensors)):
                conflicts = [*memory.writes.items(), *(memory.reads.items() if is_write else ())]
                if any(other is not stream and position > other.finished for other, position in conflicts):
                    self.faults.append(f"{what} used memory on which another stream had unfinished work")
                if stream:
                    (memory.writes if is_write else memory.reads)[stream] = stream.queued
        if self.faults:
            raise RaceError(self.faults[0])

    def move(self, tensor, *arguments, copy=False, **options):
        """`Tensor.to`."""
        if arguments and isinstance(arguments[0], Tensor):
            arguments = (GPU if self.holds(arguments[0]) else "cpu", arguments[0].dtype)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
        source_is_gpu = self.holds(tensor)
        target_is_gpu = source_is_gpu if device is None else is_gpu(device)
        crosses = source_is_gpu != target_is_gpu
        moved = tensor.to(dtype=dtype, copy=copy or crosses, memory_format=layout or torch.preserve_format)
        if moved is not tensor and (source_is_gpu or target_is_gpu):
            self.allocate(moved, self.current_stream() if target_is_gpu else None)
            self.use(self.current_stream(), [tensor], [moved], "a copy")
            if crosses and not non_blocking:
                self.wait_implicitly()
        return moved

    def call(self, function, arguments, options):
        """Any call into torch."""
        name = getattr(function, "__name__", "")
        given = tensors_in(arguments, options)
        on_gpu = any(map(self.holds, given))
        if name == "__get__" and on_gpu and function.__self__.__name__ in ("device", "is_cuda"):
            return GPU if function.__self__.__name__ == "device" else True
        if name == "pin_memory":
            return arguments[0].clone()
        if name == "to":
            return self.move(*arguments, **options)
        if name == "cpu":
            return self.move(arguments[0], "cpu")
        if name in ("numpy", "__array__") and on_gpu:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")

        options = {key: value for key, value in options.items() if key != "pin_memory"}
        if name != "_parse_to" and is_gpu(options.get("device")):
            on_gpu = True
            options["device"] = "cpu"
        versions = [tensor._version for tensor in given]
        result = function(*arguments, **options)
        changed = [tensor for tensor, version in zip(given, versions, strict=True) if tensor._version != version]
        known = {tensor.untyped_storage()._cdata for tensor in given}
        made = [tensor for tensor in tensors_in(result) if tensor.untyped_storage()._cdata not in known]
        if not on_gpu:
            if made or changed or name in {*HOST_READS, "numpy", "__array__"}:
                self.use(None, given, changed, f"the host's {name}")
            return result
        for tensor in made:
            self.allocate(tensor, self.current_stream())
        if name not in UNINITIALISED and (made or changed or name in HOST_READS):
            self.use(self.current_stream(), given, made + changed, name)
        if name in HOST_READS or (name in ("tensor", "as_tensor") and made):
            self.wait_implicitly()
        return result

    def run_kernel(self, launch, *arguments, **options):
        """A Triton kernel, in its interpreter. What it has changed counts as written."""
        with self.lock, DisableTorchFunction():
            given = tensors_in(arguments)
            assert all(map(self.holds, given)), "a kernel was given memory of the host"
            before = [tensor.numpy().tobytes() for tensor in given]
            launch(*arguments, **options)
            changed = [tensor for tensor, old in zip(given, before, strict=True) if tensor.numpy().tobytes() != old]
            self.use(self.current_stream(), given, changed, "a kernel")

    def nvimgcodec(self, real):
        """The library's CPU mode, made to write to the card's memory on the stream that it is given."""

        def as_images(rows, handle):
            with DisableTorchFunction():
                return list(zip(real.as_images([row.numpy() for row in rows]), rows, strict=True))

        def decoder(device_id, threads, backends, options):
            on_cpu = real.Decoder(real.NVIMGCODEC_DEVICE_CPU_ONLY, threads, [real.Backend(real.CPU_ONLY)], options)

            def decode(streams, images, params, cuda_stream):
                with self.lock, DisableTorchFunction():
                    self.use(self.streams[cuda_stream - 1], [], [row for _, row in images], "nvImageCodec")
                return on_cpu.decode(streams, images=[image for image, _ in images], params=params)

            return SimpleNamespace(decode=decode)

        return SimpleNamespace(**vars(real) | {"as_images": as_images, "Decoder": decoder})


class OnCard(TorchFunctionMode):
    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, types, arguments=(), options=None):
        with self.card.lock:
            result = self.card.call(function, arguments, options or {})
        graph = getattr(self.card.local, "graph", None)
        if graph:
            graph.calls.append((function, arguments, options or {}, result))
        return result


@contextmanager
def simulated_gpu(left_out=None):
    """Within the block, `cuda:0` is a `Card`, on this thread and those that it starts. A fault raises `RaceError`."""
    import pytest
    from triton.runtime.interpreter import GridExecutor

    from slidewise.engine.pipeline import nvimgcodec
    from slidewise.kernels import gather

    card = Card(left_out)
    start_thread = threading.Thread.run
    launch = GridExecutor.__call__
    real_library = nvimgcodec.library

    def run_thread(thread):
        with OnCard(card):
            start_thread(thread)

    def forget_tensors():
        for cached in (gather.banded_filter, gather.affine_on, nvimgcodec.idle_decoders):
            cached.cache_clear()

    replaced = {
        "Stream": lambda *_, **__: Stream(card),
        "Event": lambda: Event(card),
        "CUDAGraph": lambda: Graph(card),
        "graph": card.capture,
        "stream": card.stream,
        "set_stream": card.set_stream,
        "current_stream": card.current_stream,
        "default_stream": lambda: card.default,
        "synchronize": card.synchronize,
        "set_sync_debug_mode": lambda mode: setattr(card, "forbids_waits", mode == "error"),
        "set_device": lambda device: None,
        "device": lambda device: card.stream(card.current_stream()),
        "get_device_name": lambda *_: "simulated",
    }
    with pytest.MonkeyPatch.context() as patch, OnCard(card):
        for name, replacement in replaced.items():
            patch.setattr(torch.cuda, name, replacement)
        patch.setattr(Tensor, "record_stream", lambda tensor, stream: card.record_stream(tensor, stream))
        patch.setattr(threading.Thread, "run", run_thread)
        patch.setattr(GridExecutor, "__call__", lambda *given, **options: card.run_kernel(launch, *given, **options))
        patch.setattr(nvimgcodec, "library", lambda: card.nvimgcodec(real_library()))
        patch.setattr(torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
        forget_tensors()
        try:
            yield card
        finally:
            forget_tensors()
    if card.faults:
        raise RaceError(card.faults[0])
