"""BYOL (Grill et al. 2020): predict the target branch's projection of the other view."""

from torch import Tensor, nn

from slidewise.engine.training import losses
from slidewise.engine.training.branches import Branch, mlp
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.defaults import PUBLISHED
from slidewise.engine.training.methods.base import MomentumMethod

HIDDEN = 4096
WIDTH = 256


class Byol(MomentumMethod):
    defaults = PUBLISHED["byol"]
    momentum = (0.996, 1.0)

    def build(self, backbone: nn.Module, width: int) -> None:
        hidden = self.schedule.hidden(HIDDEN)
        self.online = Branch(backbone, mlp(width, hidden, WIDTH), mlp(WIDTH, hidden, WIDTH))

    def forward(self, batch: ViewBatch, step: int) -> Tensor:
        q1, q2 = map(self.query, batch.views)
        k1, k2 = map(self.key, batch.views)
        return 4 + 2 * (losses.negative_cosine(q1, k2) + losses.negative_cosine(q2, k1))
