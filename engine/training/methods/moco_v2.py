"""MoCo v2 (Chen et al. 2020): tell each view's key from a queue of past keys."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from slidewise.engine.training import losses
from slidewise.engine.training.branches import Branch, mlp
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.defaults import PUBLISHED
from slidewise.engine.training.memory_bank import MemoryBank
from slidewise.engine.training.methods.base import MomentumMethod, Schedule

TEMPERATURE = 0.2
QUEUE = 65_536
WIDTH = 128
KEY_BATCH = 32


class MocoV2(MomentumMethod):
    defaults = PUBLISHED["moco-v2"]
    momentum = (0.999, 0.999)
    sync_batch_norm = False

    @staticmethod
    def chance(schedule: Schedule) -> float:
        return math.log(min(max(schedule.queue(QUEUE), schedule.training.batch), schedule.tiles))

    def build(self, backbone: nn.Module, width: int) -> None:
        schedule = self.schedule
        adapts = bool(schedule.adapting)
        self.online = Branch(backbone, mlp(width, schedule.hidden(2048), WIDTH, norm=adapts, last_norm=adapts))
        self.queue = MemoryBank(schedule.queue(QUEUE), schedule.tiles, schedule.training.batch, WIDTH)
        self.temperature = schedule.temperature(TEMPERATURE)

    def forward(self, batch: ViewBatch, step: int) -> Tensor:
        queries = F.normalize(self.online(batch.views[0]))
        keys = self.shuffled_keys(batch.views[1])
        if self.schedule.adapting:  # the target moves quickly, so a key could be told from older ones by its age alone
            self.queue.push(keys, batch.ids, step)
        loss = losses.queue_info_nce(queries, keys, self.queue.rows, self.queue.same_image(batch.ids), self.temperature)
        if not self.schedule.adapting:
            self.queue.push(keys, batch.ids, step)
        return loss

    def shuffled_keys(self, images: Tensor) -> Tensor:
        """In random sub-batches: batch norm's statistics, if shared with the queries, would give the answer away."""
        order = torch.randperm(len(images), device=images.device)
        parts = order.tensor_split(min(max(2, len(images) // KEY_BATCH), len(images) // 2))
        return torch.cat([self.key(images[part]) for part in parts])[order.argsort()]
