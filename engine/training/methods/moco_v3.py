"""MoCo v3 (Chen et al. 2021): tell each view's key from the keys of the batch."""

from torch import Tensor, nn

from slidewise.engine.training import losses
from slidewise.engine.training.branches import Branch, mlp
from slidewise.engine.training.data.feed import Batch
from slidewise.engine.training.methods.base import MomentumMethod

TEMPERATURE, HIDDEN, WIDTH = 0.2, 4096, 256


class MocoV3(MomentumMethod):
    momentum = (0.99, 1.0)

    def build(self, backbone: nn.Module, width: int) -> None:
        projector = mlp(width, HIDDEN, HIDDEN, WIDTH, bias=False, last_norm=True)
        self.online = Branch(backbone, projector, mlp(WIDTH, HIDDEN, WIDTH, bias=False, last_norm=True))

    def forward(self, batch: Batch, step: int) -> Tensor:
        (q1, q2), (k1, k2) = map(self.query, batch.views), map(self.key, batch.views)
        return 2 * TEMPERATURE * (losses.batch_nce(q1, k2, TEMPERATURE) + losses.batch_nce(q2, k1, TEMPERATURE))
