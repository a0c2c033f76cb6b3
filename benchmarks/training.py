"""Time SimCLR's training beside lightly's: `python -m benchmarks.training PATCHES`.

Each contender has a process of its own, and the same network, head, views and batch. The clock starts after warm-up.
"""

import argparse
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from benchmarks.harness import last_json

WARM_UP = 2  # steps


def rate(times: list[float], batch: int) -> float:
    return batch * (len(times) - WARM_UP) / (times[-1] - times[WARM_UP - 1])


def slidewise(inputs: str, steps: int, batch: int, size: int, precision: str) -> float:
    from slidewise.engine import Hardware, Observer, Training, allow_memory_recycling, train

    times = []

    allow_memory_recycling()  # as the command does

    class Clock(Observer):
        def stepped(self, done: int, *_: object) -> None:
            times.append(time.perf_counter())
            if done == WARM_UP + 1 + steps:
                raise StopIteration

    with tempfile.TemporaryDirectory() as out, suppress(StopIteration):
        training = Training("simclr", batch=batch, size=size)
        train(
            inputs,
            out,
            "resnet18@random",
            training,
            hardware=Hardware(device="cpu", precision=precision),
            observer=Clock(),
        )
    return rate(times[1:], batch)  # its heap takes a step more to reach its size


def lightly(inputs: str, steps: int, batch: int, size: int, workers: int, channels_last: bool) -> float:
    import torch
    import torchvision
    from lightly.data import LightlyDataset
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform
    from lightly.utils.lars import LARS

    layout = torch.channels_last if channels_last else torch.contiguous_format
    network = torchvision.models.resnet18()
    network.fc = SimCLRProjectionHead(512, 2048, 128, batch_norm=False)
    network.to(memory_format=layout)
    optimiser, loss = LARS(network.parameters(), lr=0.075, momentum=0.9, weight_decay=1e-6), NTXentLoss(0.1)
    dataset = LightlyDataset(inputs, SimCLRTransform(input_size=size))
    loader: Iterator = iter(torch.utils.data.DataLoader(dataset, batch, True, num_workers=workers, drop_last=True))
    times = []
    for _ in range(WARM_UP + steps):
        loss(*(network(view.contiguous(memory_format=layout)) for view in next(loader)[0])).backward()
        optimiser.step()
        optimiser.zero_grad()
        times.append(time.perf_counter())
    return rate(times, batch)


CONTENDERS: dict[str, tuple[Callable[..., float], dict]] = {
    "Slidewise": (slidewise, {"precision": "float32"}),
    "lightly, in a plain loop": (lightly, {"workers": 2, "channels_last": False}),
    "lightly, channels-last": (lightly, {"workers": 1, "channels_last": True}),
    "Slidewise, --precision bfloat16": (slidewise, {"precision": "bfloat16"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patches", help="a folder of 1,000 patches or more, in class folders")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.contender:
        function, options = CONTENDERS[given.contender]
        found = function(given.patches, given.steps, given.batch, given.size, **options)
        return print(json.dumps([found, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6]))
    ours = None
    for name in CONTENDERS:
        pairs, gigabytes = last_json([sys.executable, "-m", __spec__.name, *sys.argv[1:], "--contender", name], {})
        ours = ours or pairs
        print(f"{name:<36}{pairs:>7.1f} pairs/s{gigabytes:>6.1f} GB   Slidewise is {ours / pairs:.2f}x", flush=True)
    return None


if __name__ == "__main__":
    main()
