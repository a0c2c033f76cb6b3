"""The steps of `gpu_training` that ask whether training is right. They use a tiny encoder, which is not compiled."""

import json
import platform
from contextlib import ExitStack
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.gpu_case import TINY, Case, of_kind
from benchmarks.gpu_profile import profiled
from benchmarks.gpu_training_case import TRAINING_KIND
from benchmarks.schedule import is_installed, record
from slidewise.engine import Hardware, Observer, Settings, SlidewiseError, Training, train
from slidewise.engine.core.settings import usable_cores
from slidewise.engine.training.data.corpus import Corpus, open_corpus
from slidewise.engine.training.methods import barlow_twins, dino
from slidewise.engine.training.runs.report import LogEntry, Run

BACK_ENDS = {
    "DALI": "nvidia-dali",
    "faiss-gpu": "faiss-gpu",
    "cuML": "cuml",
    "cuCIM": "cucim",
    "nvImageCodec": "nvidia-nvimgcodec",
}
DECODERS = {"cpu": "slidewise", "nvimgcodec": "nvidia.nvimgcodec", "cucim": "cucim"}
TILE = 128
TILES = 128
BATCH = 32
EPOCHS = 8
RATES = {"lars": 3.0, "sgd": 0.03, "adamw": 3e-4}  # with so few steps, higher than the published ones
LEAST_FALL = 0.02
TINY_VIT = "timm:test_vit@random"  # for dinov2
MOST_RETURNED = 0.001  # of the bytes of the pixels: a decoder may fetch its verdicts


class Enough(Exception):
    """Ends a run."""


class Watcher(Observer):
    """Lets a run take `readings` readings, profiles `steps` more steps, and ends it."""

    def __init__(self, device: str, readings: int, steps: int) -> None:
        self.device = device
        self.wanted = readings
        self.left = steps
        self.readings: list[LogEntry] = []
        self.profile: dict[str, Any] | None = None
        self._profiling = ExitStack()

    def note(self, message: str) -> None:
        print(message)

    def stepped(self, done: int, steps: int, latest: LogEntry | None) -> None:
        if self.profile is not None:
            self.left -= 1
            if not self.left:
                raise Enough
        elif latest and latest["step"] == done:
            self.readings.append(latest)
            if len(self.readings) == self.wanted:
                self.measured()
                self.profile = self._profiling.enter_context(profiled(self.device))

    def measured(self) -> None:
        """The readings are in, and the profile is still to come."""

    def watch(self, *arguments: Any, **options: Any) -> dict[str, Any]:
        """Takes `train`'s arguments, and returns the profile."""
        with self._profiling:
            try:
                train(*arguments, **options, observer=self)
            except Enough:
                self._profiling.close()
        assert self.profile, "the run ended before it was profiled"
        return self.profile


def small_corpus(case: Case, name: str) -> Corpus:
    return open_corpus(of_kind(case.bench(name), TRAINING_KIND, TILES), Settings(tile=TILE), max_tiles=TILES)


def back_ends_of(run: Path) -> dict[str, str]:
    facts = json.loads((run / "run.json").read_text())
    return {key: facts[key] for key in ("precision", "decoder", "augment")}


def losses_fall(methods: list[str], case: dict) -> None:
    """From a slide, in bfloat16. A rehearsal has two narrower heads, and on a CPU it runs in float32."""
    this = Case(**case)
    if this.rehearse:
        barlow_twins.WIDTH = 256
        dino.OUTPUTS = 512
    corpus = small_corpus(this, methods[0])
    precision = "bfloat16" if this.device == "cuda" else "float32"  # most CPUs emulate bfloat16, far too slowly
    hardware = Hardware(device=this.device, precision=precision, compile=False)

    def by_epoch(method: str, lr: float) -> tuple[Run, np.ndarray]:
        own = {"mining_warm_up": 0} if method == "srcl" else {}
        out = this.bench(f"{method}-{lr}").folder
        epochs = EPOCHS * (4 if method == "moco-v2" else 1)  # its rate falls tenfold after a quarter of the run
        training = Training(method, epochs=epochs, batch=BATCH, size=32, lr=lr, warm_up=0.5, recipe="srcl", **own)
        run = train(corpus, out, TINY_VIT if method == "dinov2" else TINY, training, hardware=hardware)
        return run, np.reshape([reading["loss"] for reading in run.history], (epochs, -1)).mean(1)

    for method in methods:
        try:
            run, losses = by_epoch(method, RATES[Training(method).method_defaults.optimiser])
            # Filling a memory changes the task, and the first epoch does so.
            against = {"first": losses[int(method in ("moco-v2", "moby", "srcl"))]}
            if method in ("dino", "dinov2"):  # the loss rises while the centre settles, whether it learns or not
                against["without_learning"] = by_epoch(method, 1e-9)[1][-1]
        except (RuntimeError, SlidewiseError) as error:  # a loss that is not finite stops a run
            record(method, ok=False, why=str(error)[:500])
            continue
        ok = bool(losses[-1] < against.get("without_learning", against["first"]) - LEAST_FALL and not run.collapsed)
        record(method, ok=ok, **against, last=losses[-1], collapsed=run.collapsed, **back_ends_of(run.root))


def record_profile(what: str, profile: dict[str, Any], case: Case, pixel_bytes: int) -> None:
    if case.device != "cuda":
        return record(what, not_judged="there is no card", **profile)
    ok = profile["sees_copies"] and profile["bytes_to_the_host"] < MOST_RETURNED * pixel_bytes
    return record(what, ok=ok, pixel_bytes=pixel_bytes, **profile)


def pixels_stay(case: dict) -> None:
    """With each decoder, through a whole epoch after the first: a slide's first read tries the decoder on the host."""
    this = Case(**case)
    versions = {each.name.replace("_", "-").lower(): each.version for each in reversed(list(distributions()))}
    card = torch.cuda.get_device_name() if this.device == "cuda" else "none"
    software = {name: versions.get(name) for name in ("torch", "torchvision", "triton", "timm", "scikit-learn")}
    record("machine", card=card, cores=usable_cores(), python=platform.python_version(), **software)
    for title, prefix in BACK_ENDS.items():
        found = [version for name, version in versions.items() if name.startswith(prefix)]
        record(title, installed=bool(found), **{"version": found[0]} if found else {})

    corpus = small_corpus(this, "pixels")
    steps = TILES // BATCH
    training = Training("srcl", epochs=100, batch=BATCH, size=32, mining_warm_up=0)  # which takes one reading an epoch
    for decoder in (name for name, module in DECODERS.items() if is_installed(module)):
        hardware = Hardware(device=this.device, decoder=decoder, compile=False)
        out = this.bench(f"pixels-{decoder}").folder
        try:
            profile = Watcher(this.device, 1, steps).watch(corpus, out, TINY, training, hardware=hardware)
        except SlidewiseError as error:
            if "--decoder" not in str(error):
                raise
            record(f"--decoder {decoder}", refused_by_the_trial=str(error))
            continue
        del profile["longest"], profile["busy"]  # other steps share the card
        record_profile(f"--decoder {decoder}", profile | back_ends_of(out), this, TILES * TILE * TILE * 3)
