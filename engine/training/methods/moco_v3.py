"""MoCo v3 (Chen et al. 2021): tell each view's key from the keys of the batch."""

from torch import Tensor, nn

from slidewise.engine.training import losses
from slidewise.engine.training.branches import Branch, mlp
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.methods.base import MomentumMethod
from slidewise.engine.training.settings import PUBLISHED

TEMPERATURE = 0.2
HIDDEN = 4096
WIDTH = 256


class MocoV3(MomentumMethod):
    defaults = PUBLISHED["moco-v3"]
    momentum = (0.99, 1.0)

    def build(self, backbone: nn.Module, width: int) -> None:
        projector = mlp(width, HIDDEN, HIDDEN, WIDTH, bias=False, last_norm=True)
        self.online = Branch(backbone, projector, mlp(WIDTH, HIDDEN, WIDTH, bias=False, last_norm=True))

    def forward(self, batch: ViewBatch, step: int) -> Tensor:
        q1, q2 = map(self.query, batch.views)
        k1, k2 = map(self.key, batch.views)
        return (
            2 * TEMPERATURE * (losses.batch_info_nce(q1, k2, TEMPERATURE) + losses.batch_info_nce(q2, k1, TEMPERATURE))
        )
