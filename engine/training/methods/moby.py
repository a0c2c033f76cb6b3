"""MoBY (Xie et al. 2021): BYOL's branches with MoCo's loss, and a queue for each view."""

import torch
from torch import Tensor, nn

from slidewise.engine.training import losses
from slidewise.engine.training.data.feed import Batch
from slidewise.engine.training.memory import Memory
from slidewise.engine.training.methods.byol import WIDTH, Byol

TEMPERATURE, QUEUE = 0.2, 4096


class Moby(Byol):
    momentum = (0.99, 1.0)
    drop_path = 0.2

    def build(self, backbone: nn.Module, width: int) -> None:
        super().build(backbone, width)
        self.queues = [Memory(QUEUE, self.course.tiles, self.course.training.batch, WIDTH) for _ in range(2)]
        self.memories = nn.ModuleList(self.queues)

    def forward(self, batch: Batch, step: int) -> Tensor:
        terms = []
        for queried, keyed, queue in zip(batch.views, reversed(batch.views), self.queues, strict=True):
            queries, keys = self.query(queried), self.key(keyed)
            terms.append(losses.queue_nce(queries, keys, queue.rows, queue.same_image(batch.ids), TEMPERATURE))
            queue.push(keys, batch.ids, step)
        return torch.stack(terms).sum()
