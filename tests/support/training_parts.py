"""Methods on a toy backbone, and batches of noise. As a script, it takes a few steps of each, under torchrun or not."""

import sys

import torch
from torch import nn

from slidewise.engine.training import ranks
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.methods import METHODS, barlow_twins, byol, dino, moco_v3
from slidewise.engine.training.methods.base import Schedule
from slidewise.engine.training.runs.trainer import Trainer
from slidewise.engine.training.settings import Hardware, Training, views_of

WIDTH = 12
NARROW = [(barlow_twins, "WIDTH", 256), (dino, "OUTPUTS", 512)]  # at full width the heads take seconds a step
NARROW += [(module, "HIDDEN", 256) for module in (byol, dino, moco_v3)]


def toy_method(name, tiles=32, search="auto", **settings):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, WIDTH, 5, 4), nn.Tanh(), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    training = Training(name, **{"epochs": 4, "batch": 8} | settings)
    return METHODS[name](backbone, WIDTH, Schedule(training, tiles, search))


def noise_batch(name, step, tiles=32, batch=8, device="cpu"):
    """This process's share. The ids pass through the tiles in turn."""
    generator = torch.Generator().manual_seed(step)
    base = torch.randn(batch, 3, 1, 1, generator=generator)
    views = [base + torch.randn(batch, 3, view.size, view.size, generator=generator) for view in views_of(name, 40)]
    ids = (step * batch + torch.arange(batch)) % tiles
    return ViewBatch(ranks.local_rows(ids).to(device), [ranks.local_rows(view).to(device) for view in views])


def a_few_steps(name, device="cpu", precision="float32"):
    """The losses, and a sample of the last step's gradients. By then every queue and bank is in use."""
    hardware = Hardware(precision=precision, compile=False)
    trainer = Trainer(toy_method(name, tiles=16, lr=1e-6), torch.device(device), hardware)
    losses = [ranks.mean(trainer.step(noise_batch(name, n, 16, device=device), n)["loss"]) for n in range(4)]
    gradients = [weight.grad.flatten()[:5000].cpu() for weight in trainer.method.parameters() if weight.requires_grad]
    return torch.stack(losses).cpu(), gradients


if __name__ == "__main__":
    for module, constant, value in NARROW:
        setattr(module, constant, value)
    with ranks.joined("cpu"):
        found = {name: a_few_steps(name) for name in METHODS}
        if not ranks.rank():
            torch.save(found, sys.argv[1])
