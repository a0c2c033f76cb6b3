"""Barlow Twins (Zbontar et al. 2021): make the two views' cross-correlation the identity."""

from torch import Tensor, nn

from slidewise.engine.training import losses
from slidewise.engine.training.branches import Branch, mlp
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.defaults import PUBLISHED
from slidewise.engine.training.methods.base import Method

OFF_DIAGONAL = 0.0051
WIDTH = 8192
SCALE = 0.024  # VISSL's form, in place of a lower rate for biases and norms


class BarlowTwins(Method):
    defaults = PUBLISHED["barlow-twins"]

    def build(self, backbone: nn.Module, width: int) -> None:
        hidden = self.schedule.hidden(WIDTH)
        widths = (hidden, hidden // 2) if self.schedule.adapting else (WIDTH, WIDTH, WIDTH)
        self.online = Branch(backbone, mlp(width, *widths, bias=False))

    def forward(self, batch: ViewBatch, step: int) -> Tensor:
        first, second = map(self.online, batch.views)
        return SCALE * losses.barlow_twins_loss(first, second, OFF_DIAGONAL)
