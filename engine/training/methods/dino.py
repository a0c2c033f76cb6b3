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
FEWEST_OUTPUTS = 1024  # when adapting
FROZEN_EPOCHS = 1
CLIP = 3.0


def count_outputs(schedule: Schedule) -> int:
    """How many prototypes the head ends in. When adapting, about one for each tile."""
    return min(OUTPUTS, max(FEWEST_OUTPUTS, schedule.tiles)) if schedule.adapting else OUTPUTS


class Cosines(nn.Module):
    """The last layer: (n, WIDTH) -> (n, outputs), between unit inputs and unit rows."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, WIDTH).uniform_(-1, 1) / WIDTH**0.5)

    def forward(self, rows: Tensor) -> Tensor:
        return F.linear(F.normalize(rows, dim=-1), F.normalize(self.weight))


class Dino(MomentumMethod):
    defaults = PUBLISHED["dino"]
    momentum = (0.996, 1.0)
    drop_path = 0.1
    centre: Tensor

    @staticmethod
    def chance(schedule: Schedule) -> float | None:
        return math.log(count_outputs(schedule))

    def build(self, backbone: nn.Module, width: int) -> None:
        self.online = Branch(backbone, self.make_head(width))
        self.register_buffer("centre", torch.zeros(count_outputs(self.schedule)))

    def make_head(self, width: int) -> nn.Sequential:
        """(n, width) -> (n, outputs)."""
        hidden = self.schedule.hidden(HIDDEN)
        head = mlp(width, hidden, hidden, WIDTH, norm=False, activation=nn.GELU)
        for layer in head[::2]:  # the reference's initialisation
            nn.init.trunc_normal_(layer.get_parameter("weight"), std=0.02)
            nn.init.zeros_(layer.get_parameter("bias"))
        return head.append(Cosines(count_outputs(self.schedule)))

    def forward(self, batch: ViewBatch, step: int) -> Tensor:
        with torch.no_grad():
            teacher = torch.cat(self.target.of_crops(batch.views[:2]))
            targets = self.targets(teacher, self.centre, TEACHER_TEMPERATURE)
        student = self.online.of_crops(batch.views)
        return losses.cross_view(targets.chunk(2), [logits / STUDENT_TEMPERATURE for logits in student])

    def targets(self, logits: Tensor, centre: Tensor, temperature: float, counted: Tensor | None = None) -> Tensor:
        """The teacher's (n, outputs) logits as probabilities, kept from all going to the same few outputs.

        The published way is to subtract a moving `centre`, which this updates. When adapting, the teacher changes
        faster than a centre can follow, so the batch shares the outputs equally instead, as in SwAV. Only the rows
        that are (n,) `counted` have a say.
        """
        if counted is None:
            counted = torch.ones_like(logits[:, 0], dtype=torch.bool)
        if self.schedule.adapting:
            return losses.sinkhorn(logits, counted, temperature, local=True)
        probabilities = ((logits - centre) / temperature).softmax(1)
        mean = ranks.mean(counted.float() @ logits) / ranks.mean(counted.float().sum())
        centre.lerp_(mean, 1 - CENTRE_MOMENTUM)
        return probabilities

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
