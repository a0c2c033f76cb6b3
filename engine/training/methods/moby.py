"""MoBY (Xie et al. 2021): BYOL's branches with MoCo's loss, and a queue for each view."""

import torch
from torch import Tensor, nn

from slidewise.engine.training import losses
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.defaults import PUBLISHED
from slidewise.engine.training.memory_bank import MemoryBank
from slidewise.engine.training.methods.byol import WIDTH, Byol

TEMPERATURE = 0.2
QUEUE = 4096


class Moby(Byol):
    defaults = PUBLISHED["moby"]
    momentum = (0.99, 1.0)
    drop_path = 0.2

    def build(self, backbone: nn.Module, width: int) -> None:
        super().build(backbone, width)
        self.temperature = self.schedule.temperature(TEMPERATURE)
        length = self.schedule.queue(QUEUE)
        self.queues = [MemoryBank(length, self.schedule.tiles, self.schedule.training.batch, WIDTH) for _ in range(2)]
        self.memories = nn.ModuleList(self.queues)

    def forward(self, batch: ViewBatch, step: int) -> Tensor:
        terms = []
        for queried, keyed, queue in zip(batch.views, reversed(batch.views), self.queues, strict=True):
            queries = self.query(queried)
            keys = self.key(keyed)
            same_image = queue.same_image(batch.ids)
            terms.append(losses.queue_info_nce(queries, keys, queue.rows, same_image, self.temperature))
            queue.push(keys, batch.ids, step)
        return torch.stack(terms).sum()
