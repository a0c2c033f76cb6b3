"""What an embedding worker's child process runs. The caller imports this too, so torch is imported only when used."""

import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import TYPE_CHECKING

from slidewise.engine.core.errors import SlideError, writing
from slidewise.engine.core.settings import Precision, Runtime
from slidewise.engine.core.threads import in_background
from slidewise.engine.inputs.fingerprint import fingerprint, selection_fingerprint
from slidewise.engine.inputs.source import Source
from slidewise.engine.pipeline.task import Loaded, OnProgress, Outcome, Request, Task
from slidewise.engine.store.store import create_store

if TYPE_CHECKING:
    import torch

    from slidewise.engine.encoders.load import Encoder
    from slidewise.engine.pipeline.choose import DecoderChooser
    from slidewise.engine.pipeline.runner import Runner

CONTROL_SIDE_PX = 768
SWITCH_INTERVAL_S = 1e-4  # at Python's 5 ms, a thread that imports would hold up each of another's calls to torch


class _State:
    """What `load` and `start` leave in the process for `embed`."""

    runtime: Runtime
    device: "torch.device"
    encoders: dict[str, "Encoder"]
    runner: "Runner"
    chooser: "DecoderChooser"


_state = _State()


@contextmanager
def _starting_up() -> Iterator[None]:
    """Put off collecting garbage, of which imports make none, and let threads take turns quickly."""
    usual_interval = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        sys.setswitchinterval(usual_interval)


@_starting_up()
def load(specs: list[str], runtime: Runtime) -> Loaded:
    """Load the encoders, which is all that a run with nothing left to do needs."""
    import torch

    from slidewise.engine.core.devices import usable_gpus
    from slidewise.engine.encoders.load import load_encoders

    torch.set_num_threads(1)  # each stream has one core
    gpus = usable_gpus(runtime.device)
    if runtime.decoder not in ("auto", "cpu"):
        from slidewise.engine.pipeline.decoders import LIBRARY_DECODERS

        LIBRARY_DECODERS[runtime.decoder].library()
    _state.runtime = runtime
    _state.device = torch.device("cuda:0" if gpus else "cpu")
    _state.encoders = load_encoders(specs)
    gc.freeze()  # or every full collection would walk through all of torch
    identities = {name: encoder.identity() for name, encoder in _state.encoders.items()}
    presets = {name: encoder.preset for name, encoder in _state.encoders.items()}
    return Loaded(identities, _state.device.type, gpus, presets)


@_starting_up()
def start(threads: int) -> None:
    """Tune the encoders for the device."""
    from slidewise.engine.pipeline.choose import DecoderChooser
    from slidewise.engine.pipeline.cpu import CpuRunner

    encoders = list(_state.encoders.values())
    runtime = _state.runtime
    if _state.device.type == "cuda":
        from slidewise.engine.pipeline.cuda import CudaRunner

        _state.runner = CudaRunner(encoders, threads, _state.device, runtime.batch, runtime.compile)
    else:
        loading = in_background(_load_for_slides)  # tuning is nearly all torch's work, which leaves Python free
        _state.runner = CpuRunner(encoders, threads, runtime.batch)
        loading.result()
    _state.chooser = DecoderChooser(runtime.decoder, _state.runner)


def _load_for_slides() -> None:
    """Load what the first slide would otherwise wait for. Numba is first, so that SciPy has one importer at a time."""
    import numpy as np

    from slidewise.kernels.resample import resize_packed

    resize_packed(np.zeros((1, 1, 3), np.uint8), 1, "bilinear")
    import_module("scipy.ndimage")
    import_module("slidewise.engine.pipeline.job")


def prepare(precision: Precision) -> None:
    """Get the encoders ready for a precision."""
    _state.runner.prepare(precision)


def embed(task: Task, on_progress: OnProgress) -> Outcome:
    """Embed one source."""
    from slidewise.engine.pipeline.job import Job

    return Job(task, _state.encoders, _state.runner, _state.chooser, on_progress).run()


def embed_control(like: Task, on_progress: OnProgress) -> None:
    """Embed a small synthetic slide that is known to be sound, with the same settings, into a store of its own."""
    from slidewise.engine.sample.kidney import draw_kidney
    from slidewise.engine.slides.svs import write_svs

    settings = like.request.settings
    pixels = draw_kidney(CONTROL_SIDE_PX, CONTROL_SIDE_PX, 0.5, seed=0).pixels
    side = max(CONTROL_SIDE_PX, 2 * settings.tile)
    with ExitStack() as stack:
        with writing(Path(gettempdir())):
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="slidewise-", ignore_cleanup_errors=True)))
            path = write_svs(folder / "control.svs", pixels, settings.mpp, size=(side, side))
        task = Task(Source("control", path), Request(settings), create_store(folder), like.encoders, "", None)
        embed(task, on_progress)


def can_see(path: Path) -> bool:
    """Whether this machine finds a file at `path`."""
    try:
        return path.exists()
    except OSError:
        return False


def fingerprints(source: Source) -> tuple[str, str | None] | None:
    """The fingerprints of a source and its mask as this machine finds them, if it can read them."""
    try:
        return fingerprint(source), selection_fingerprint(source)
    except SlideError:
        return None
