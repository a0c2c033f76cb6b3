"""A backbone with its projector, the heads that go on it, and its momentum copy."""

import copy
from collections.abc import Sequence
from itertools import groupby, pairwise

import torch
from timm.layers import DropPath
from torch import Tensor, nn


def mlp(
    *widths: int, norm: bool = True, bias: bool = True, last_norm: bool = False, activation: type[nn.Module] = nn.ReLU
) -> nn.Sequential:
    """Hidden layers have batch norm if `norm`; `last_norm` ends it in one without parameters."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers.append(nn.Linear(inputs, outputs, bias))
        if norm:
            layers.append(nn.BatchNorm1d(outputs))
        layers.append(activation())
    layers.append(nn.Linear(widths[-2], widths[-1], bias))
    if last_norm:
        layers.append(nn.BatchNorm1d(widths[-1], affine=False))
    return nn.Sequential(*layers)


def spread(rows: Tensor) -> Tensor:
    """How far the rows' directions lie from their mean: 0 when they are all the same, and near 1 when unrelated."""
    return nn.functional.normalize(rows.detach().float()).var(0, correction=0).sum().sqrt()


class Branch(nn.Module):
    """Runs in `dtype` where that is a half precision, and gives float32."""

    def __init__(self, backbone: nn.Module, projector: nn.Module, predictor: nn.Module | None = None) -> None:
        super().__init__()
        self.backbone = backbone
        self.projector = projector
        self.predictor = predictor
        self.dtype = torch.float32
        self.spread = torch.ones(())  # of the latest batch: the lesser of its features' and its projections'

    def forward(self, images: Tensor) -> Tensor:
        """(b, 3, S, S) -> (b, width): the projections."""
        with self._precision(images):
            features = self.backbone(images)
            projections = self.projector(features).float()
        self.spread = torch.minimum(spread(features), spread(projections))
        return projections

    def of_crops(self, views: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Views of one size pass through the backbone together, and all of them through the projector."""
        with self._precision(views[0]):
            sized = [self.backbone(torch.cat(list(group))) for _, group in groupby(views, lambda view: view.shape)]
            features = torch.cat(sized)
            projections = self.projector(features).float().chunk(len(views))
        self.spread = torch.minimum(spread(features[: len(views[0])]), spread(projections[0]))
        return projections

    def predict(self, projections: Tensor) -> Tensor:
        assert self.predictor is not None
        with self._precision(projections):
            return self.predictor(projections).float()

    def compile_backbone(self) -> None:
        """Compile it, once for each size of view."""
        self.backbone.compile(dynamic=False)

    def _precision(self, inputs: Tensor) -> torch.autocast:
        return torch.autocast(inputs.device.type, self.dtype, enabled=self.dtype != torch.float32)


def target_of(online: Branch) -> Branch:
    """A copy without the predictor, gradients or dropped paths."""
    target = Branch(copy.deepcopy(online.backbone), copy.deepcopy(online.projector)).requires_grad_(False)
    for module in target.modules():
        if isinstance(module, DropPath):
            module.drop_prob = 0.0
    return target


@torch.no_grad()
def ema_update(target: Branch, online: Branch, momentum: float) -> None:
    """Move the target's parameters, and not its buffers, towards the online branch's."""
    sources: list[Tensor] = [*online.backbone.parameters(), *online.projector.parameters()]
    torch._foreach_lerp_(list(target.parameters()), sources, 1 - momentum)
