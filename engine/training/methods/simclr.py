"""SimCLR (Chen et al. 2020): tell each view's partner from the other images of the batch."""

from torch import Tensor, nn
from torch.nn import functional as F

from slidewise.engine.training import losses
from slidewise.engine.training.branches import Branch, mlp
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.defaults import PUBLISHED
from slidewise.engine.training.methods.base import Method

TEMPERATURE = 0.1


class SimClr(Method):
    defaults = PUBLISHED["simclr"]

    def build(self, backbone: nn.Module, width: int) -> None:
        self.online = Branch(backbone, mlp(width, self.schedule.hidden(2048), 128, norm=bool(self.schedule.adapting)))

    def forward(self, batch: ViewBatch, step: int) -> Tensor:
        first, second = map(F.normalize, self.online.of_crops(batch.views))
        return losses.nt_xent(first, second, self.schedule.temperature(TEMPERATURE))
