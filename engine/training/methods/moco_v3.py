"""MoCo v3 (Chen et al. 2021): tell each view's key from the keys of the batch."""

from torch import Tensor, nn

from slidewise.engine.training import losses
from slidewise.engine.training.branches import Branch, mlp
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.defaults import PUBLISHED
from slidewise.engine.training.methods.base import MomentumMethod

TEMPERATURE = 0.2
HIDDEN = 4096
WIDTH = 256


class MocoV3(MomentumMethod):
    defaults = PUBLISHED["moco-v3"]
    momentum = (0.99, 1.0)

    def build(self, backbone: nn.Module, width: int) -> None:
        self.temperature = self.schedule.temperature(TEMPERATURE)
        hidden = self.schedule.hidden(HIDDEN)
        projector = mlp(width, hidden, hidden, WIDTH, bias=False, last_norm=True)
        self.online = Branch(backbone, projector, mlp(WIDTH, hidden, WIDTH, bias=False, last_norm=True))

    def forward(self, batch: ViewBatch, step: int) -> Tensor:
        q1, q2 = map(self.query, batch.views)
        k1, k2 = map(self.key, batch.views)
        both_ways = losses.batch_info_nce(q1, k2, self.temperature) + losses.batch_info_nce(q2, k1, self.temperature)
        return 2 * self.temperature * both_ways
