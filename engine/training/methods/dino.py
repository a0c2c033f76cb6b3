"""DINO (Caron et al. 2021): from every crop, predict the teacher's centred and sharpened output for a global one."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from slidewise.engine.training import losses, ranks
from slidewise.engine.training.branches import Branch, mlp
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.defaults import PUBLISHED
from slidewise.engine.training.methods.base import MomentumMethod, Schedule

STUDENT_TEMPERATURE = 0.1
TEACHER_TEMPERATURE = 0.04
CENTRE_MOMENTUM = 0.9
HIDDEN = 2048
WIDTH = 256
OUTPUTS = 65_536
FROZEN_EPOCHS = 1
CLIP = 3.0


class Cosines(nn.Module):
    """The last layer: (n, WIDTH) -> (n, OUTPUTS), between unit inputs and unit rows."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(OUTPUTS, WIDTH).uniform_(-1, 1) / WIDTH**0.5)

    def forward(self, rows: Tensor) -> Tensor:
        return F.linear(F.normalize(rows), F.normalize(self.weight))


class Dino(MomentumMethod):
    defaults = PUBLISHED["dino"]
    momentum = (0.996, 1.0)
    drop_path = 0.1
    centre: Tensor

    @staticmethod
    def chance(schedule: Schedule) -> float:
        return math.log(OUTPUTS)

    def build(self, backbone: nn.Module, width: int) -> None:
        projector = mlp(width, HIDDEN, HIDDEN, WIDTH, norm=False, activation=nn.GELU)
        for layer in projector[::2]:  # the reference's initialisation
            nn.init.trunc_normal_(layer.get_parameter("weight"), std=0.02)
            nn.init.zeros_(layer.get_parameter("bias"))
        self.online = Branch(backbone, projector.append(Cosines()))
        self.register_buffer("centre", torch.zeros(OUTPUTS))

    def forward(self, batch: ViewBatch, step: int) -> Tensor:
        with torch.no_grad():
            teacher = self.target.of_crops(batch.views[:2])
            targets = [((logits - self.centre) / TEACHER_TEMPERATURE).softmax(1) for logits in teacher]
            self.centre.lerp_(ranks.mean(torch.cat(teacher).mean(0)), 1 - CENTRE_MOMENTUM)
        student = self.online.of_crops(batch.views)
        return losses.cross_view(targets, [logits / STUDENT_TEMPERATURE for logits in student])

    def before_update(self, step: int) -> None:
        gradients = [weight.grad for weight in self.parameters() if weight.grad is not None]
        factors = (CLIP / (torch.stack(torch._foreach_norm(gradients)) + 1e-6)).clamp(max=1)
        torch._foreach_mul_(gradients, factors.unbind())
        if step < self.schedule.step_at(FROZEN_EPOCHS):
            last_layer = list(self.online.projector.parameters())[-1]
            last_layer.grad = None

    @property
    def encoder(self) -> nn.Module:
        return self.target.backbone
