"""SRCL (Wang et al. 2022): MoCo v3, with the tiles most like each image as further positives."""

import torch
from torch import Tensor, nn

from slidewise.engine.training import losses
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.defaults import PUBLISHED
from slidewise.engine.training.memory_bank import MemoryBank
from slidewise.engine.training.methods.moco_v3 import WIDTH, MocoV3
from slidewise.engine.training.settings import MINING_WARM_UP
from slidewise.kernels.topk import choose_search

BANK = 65_536


class Srcl(MocoV3):
    defaults = PUBLISHED["srcl"]

    def build(self, backbone: nn.Module, width: int) -> None:
        super().build(backbone, width)
        training = self.schedule.training
        self.bank = MemoryBank(BANK, self.schedule.tiles, training.batch, WIDTH)
        self.mining_step = self.schedule.step_at(MINING_WARM_UP, training.mining_warm_up)

    def forward(self, batch: ViewBatch, step: int) -> Tensor:
        q1, q2 = map(self.query, batch.views[:2])
        k1, k2 = map(self.key, batch.views[:2])
        extras = k2.new_empty(len(k2), 0, WIDTH)
        present = k2.new_empty(len(k2), 0, dtype=torch.bool)
        if self.schedule.training.positives and step >= self.mining_step:
            spatial = self.schedule.training.positives_from == "spatial"
            extras, present = self.adjacent(batch) if spatial else self.mined(batch, step)
        self.metrics["positives"] = present.sum(1).float().mean()
        self.bank.push(k2, batch.ids, step)
        pairs = ((q1, k2), (q2, k1))
        return torch.stack([losses.srcl_loss(q, k, extras, present, self.temperature) for q, k in pairs]).mean()

    def mined(self, batch: ViewBatch, step: int) -> tuple[Tensor, Tensor]:
        """The third branch: the target's view of the unaugmented tile searches the bank."""
        search = choose_search(self.schedule.search, batch.ids.device)
        count = self.schedule.training.positives
        indices, present = self.bank.nearest(self.key(batch.views[2]), batch.ids, count, step, search)
        return self.bank.rows[indices], present

    def adjacent(self, batch: ViewBatch) -> tuple[Tensor, Tensor]:
        """The ablation: the tiles beside each one on its slide."""
        assert batch.neighbours is not None and batch.has_neighbour is not None
        return torch.stack([self.key(each) for each in batch.neighbours.unbind(1)], 1), batch.has_neighbour
