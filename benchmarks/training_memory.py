"""`python -m benchmarks.training_memory PATCHES`: the memory that `train` expects of short runs, and what they take."""

import multiprocessing
import resource
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from slidewise.engine import Hardware, Training, allow_memory_recycling, train
from slidewise.engine.training.data.corpus import open_corpus
from slidewise.engine.training.runs.memory import MemoryCheck
from slidewise.engine.training.runs.start import load_start

CPU = Hardware(device="cpu")
CASES = [
    ("resnet18", Training("simclr", epochs=4, batch=16, size=224, defaults="published")),
    ("resnet50", Training("srcl", epochs=4, batch=8, size=128, defaults="published")),
    ("timm:vit_tiny_patch16_224", Training("simclr", epochs=4, batch=16, size=160, defaults="published")),
]


def measure(patches: Path, encoder: str, training: Training, recycles: bool) -> None:
    """Train for one step an epoch, and print the estimates beside this process's peak, in GB."""
    names = [name for source in open_corpus(patches).sources for name in source.patches]
    if recycles:
        allow_memory_recycling()
    spec = f"{encoder}@random"
    with TemporaryDirectory() as out:
        train(patches, out, spec, training, hardware=CPU, keep=names[: training.batch])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    need = MemoryCheck(load_start(spec, training)[0], CPU, torch.device("cpu"), False).need(training, training.batch)
    assert need
    estimates = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in need._asdict().items())
    print(f"{encoder} {training.method_name}, recycling {recycles}: peak {peak / 1e9:.2f}; {estimates}", flush=True)


if __name__ == "__main__":
    for case in CASES:
        for recycling in (False, True):
            process = multiprocessing.get_context("fork").Process(
                target=measure, args=(Path(sys.argv[1]), *case, recycling)
            )
            process.start()
            process.join()
