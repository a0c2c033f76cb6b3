"""SimSiam (Chen and He 2021): predict the other view's projection, with no gradient through it."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn import functional as F

from slidewise.engine.training import losses
from slidewise.engine.training.branches import Branch, mlp
from slidewise.engine.training.data.feed import ViewBatch
from slidewise.engine.training.defaults import PUBLISHED
from slidewise.engine.training.methods.base import Method


class SimSiam(Method):
    defaults = PUBLISHED["simsiam"]

    def build(self, backbone: nn.Module, width: int) -> None:
        projector = mlp(width, width, width, 2048, bias=False, last_norm=True)
        self.online = Branch(backbone, projector, mlp(2048, 512, 2048))

    def forward(self, batch: ViewBatch, step: int) -> Tensor:
        z1, z2 = map(self.online, batch.views)
        q1, q2 = (F.normalize(self.online.predict(z)) for z in (z1, z2))
        return (losses.negative_cosine(q1, F.normalize(z2)) + losses.negative_cosine(q2, F.normalize(z1))) / 2

    def constant_lr_parameters(self) -> Iterable[nn.Parameter]:
        return self.online.get_submodule("predictor").parameters()
