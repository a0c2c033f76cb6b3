"""Methods on a toy backbone, and batches of noise. As a script, it takes a few steps of each, under torchrun or not."""

import sys

import timm
import torch
from torch import nn

from slidewise.engine.encoders.networks import randomise
from slidewise.engine.training import ranks
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.methods import METHODS, barlow_twins, byol, dino, moco_v3
from slidewise.engine.training.methods.base import Schedule
from slidewise.engine.training.runs.trainer import Trainer
from slidewise.engine.training.settings import Hardware, Training, views_of

WIDTH = 12
NARROW = [(barlow_twins, "WIDTH", 256), (dino, "OUTPUTS", 512)]  # at full width the heads take seconds a step
NARROW += [(module, "HIDDEN", 256) for module in (byol, dino, moco_v3)]


# What two processes are held against one for. They alone use gradient checkpointing, in the cases that name it.
UNDER_TORCHRUN = {name: {"name": name} for name in METHODS} | {
    "dinov2 with odd shares, checkpointing": {"name": "dinov2", "batch": 10},
    "dinov2 adapting": {"name": "dinov2", "batch": 10, "defaults": "adapting"},
    "batch norm, checkpointing": {"name": "simclr", "network": "resnet"},
}


def toy_backbone(network):
    if network == "vit":
        shape = {"img_size": 40, "patch_size": 8, "embed_dim": WIDTH, "depth": 2, "num_heads": 2, "reg_tokens": 2}
        vit = timm.models.VisionTransformer(**shape, num_classes=0, dynamic_img_size=True)
        randomise(vit)
        return vit
    if network == "resnet":
        shape = {"layers": (1, 1, 1, 1), "channels": (4, 4, 8, WIDTH), "act_layer": "silu", "zero_init_last": False}
        # Without avg_down, the backward pass of so narrow a strided shortcut corrupts memory in torch 2.14 on a CPU.
        return timm.models.ResNet(timm.models.resnet.BasicBlock, **shape, avg_down=True, num_classes=0)
    return nn.Sequential(nn.Conv2d(3, WIDTH, 5, 4), nn.Tanh(), nn.AdaptiveMaxPool2d(1), nn.Flatten())


def toy_method(name, tiles=32, search="auto", network=None, **settings):
    torch.manual_seed(0)
    backbone = toy_backbone("vit" if name == "dinov2" else network)
    training = Training(name, **{"epochs": 4, "batch": 8} | settings)
    return METHODS[name](backbone, WIDTH, Schedule(training, tiles, search))


def assert_same_loss(method, ours, theirs):
    """In value, and in the gradients of the method's weights."""
    weights = [weight for weight in method.parameters() if weight.requires_grad]
    torch.testing.assert_close(ours, theirs.reshape(()), rtol=1e-4, atol=1e-6)
    one, other = (torch.cat([g.flatten() for g in torch.autograd.grad(loss, weights)]) for loss in (ours, theirs))
    assert (one - other).norm() < 1e-4 * other.norm()


def noise_batch(name, step, tiles=32, batch=8, device="cpu"):
    """This process's share. The ids pass through the tiles in turn."""
    generator = torch.Generator().manual_seed(step)
    base = torch.randn(batch, 3, 1, 1, generator=generator)
    views = [base + torch.randn(batch, 3, view.size, view.size, generator=generator) for view in views_of(name, 40)]
    ids = (step * batch + torch.arange(batch)) % tiles
    return ViewBatch(ranks.local_rows(ids).to(device), [ranks.local_rows(view).to(device) for view in views])


def a_few_steps(name, device="cpu", precision="float32", checkpointing=False, batch=8, **settings):
    """The losses, a sample of the last step's gradients, and the encoder's buffers. By then every queue is in use."""
    hardware = Hardware(precision=precision, compile=False, gradient_checkpointing=checkpointing)
    trainer = Trainer(toy_method(name, tiles=16, lr=1e-6, batch=batch, **settings), torch.device(device), hardware)
    losses = [ranks.mean(trainer.step(noise_batch(name, n, 16, batch, device), n)["loss"]) for n in range(4)]
    gradients = [weight.grad.flatten()[:5000].cpu() for weight in trainer.method.parameters() if weight.requires_grad]
    return torch.stack(losses).cpu(), gradients, list(trainer.method.encoder.buffers())


if __name__ == "__main__":
    for module, constant, value in NARROW:
        setattr(module, constant, value)
    with ranks.joined("cpu"):
        found = {
            title: a_few_steps(**case, checkpointing="checkpointing" in title) for title, case in UNDER_TORCHRUN.items()
        }
        if not ranks.rank():
            torch.save(found, sys.argv[1])
