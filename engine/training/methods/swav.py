"""SwAV (Caron et al. 2020): predict, from every crop, the prototypes that a global crop is assigned to."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from slidewise.engine.training import losses, ranks
from slidewise.engine.training.branches import Branch, mlp
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.defaults import PUBLISHED
from slidewise.engine.training.memory_bank import MemoryBank
from slidewise.engine.training.methods.base import Method, Schedule

TEMPERATURE = 0.1
PROTOTYPES = 3000
TILES_A_PROTOTYPE = 4  # at least, when adapting
FEWEST_PROTOTYPES = 10
WIDTH = 128
FROZEN_EPOCHS = 1
QUEUE = 3840
QUEUE_EPOCH = 15
QUEUE_BATCH = 256  # larger batches need none


def count_prototypes(schedule: Schedule) -> int:
    """With more prototypes than tiles, as the published number would give on a small set, nothing is grouped."""
    if not schedule.adapting:
        return PROTOTYPES
    return min(PROTOTYPES, max(FEWEST_PROTOTYPES, schedule.tiles // TILES_A_PROTOTYPE))


class Swav(Method):
    defaults = PUBLISHED["swav"]

    @staticmethod
    def chance(schedule: Schedule) -> float:
        return math.log(count_prototypes(schedule))

    def build(self, backbone: nn.Module, width: int) -> None:
        self.online = Branch(backbone, mlp(width, self.schedule.hidden(2048), WIDTH))
        self.prototypes = nn.Parameter(F.normalize(torch.randn(count_prototypes(self.schedule), WIDTH)))
        tiles = self.schedule.tiles
        batch = self.schedule.training.batch
        self.queues = [MemoryBank(QUEUE, tiles, batch, WIDTH) for _ in range(2)]
        self.memories = nn.ModuleList(self.queues)
        full = self.schedule.step_at(QUEUE_EPOCH) + self.queues[0].size / batch
        self.queue_step = full if batch <= QUEUE_BATCH and not self.schedule.adapting else math.inf

    def forward(self, batch: ViewBatch, step: int) -> Tensor:
        crops = [F.normalize(crop) for crop in self.online.of_crops(batch.views)]
        codes = [self.codes(crops[i], batch.ids, queue, step) for i, queue in enumerate(self.queues)]
        return losses.cross_view(codes, [crop @ self.prototypes.T / TEMPERATURE for crop in crops])

    @torch.no_grad()
    def codes(self, crop: Tensor, ids: Tensor, queue: MemoryBank, step: int) -> Tensor:
        """The queue joins the assignment, less its entries of the batch's own tiles."""
        rows = ranks.gather(crop)
        count = len(rows)
        counted = torch.ones_like(rows[:, 0], dtype=torch.bool)
        if step >= self.queue_step:
            others = ~queue.same_image(ranks.gather(ids)).any(0)
            rows = torch.cat([rows, queue.rows])
            counted = torch.cat([counted, others])
        queue.push(crop, ids, step)
        return ranks.local_rows(losses.sinkhorn(rows @ self.prototypes.T, counted)[:count])

    def before_update(self, step: int) -> None:
        if step < self.schedule.step_at(FROZEN_EPOCHS):
            self.prototypes.grad = None

    @torch.no_grad()
    def after_update(self, step: int) -> None:
        self.prototypes.copy_(F.normalize(self.prototypes))
