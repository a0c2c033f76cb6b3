"""CLAM (Lu et al. 2021): ABMIL, and a loss that separates the most attended tiles from the least."""

import torch
from torch import Tensor, nn

from slidewise.probes.mil.abmil import Abmil
from slidewise.probes.mil.network import HIDDEN, Output
from slidewise.probes.mil.objectives import Label
from slidewise.probes.mil.settings import Mil

SAMPLED_TILES = 8
BAG_WEIGHT = 0.7


def smooth_hinge(scores: Tensor, label: int) -> Tensor:
    """The mean over (n, 2) scores of log Σ_j exp(s_j - s_label + [j ≠ label])."""
    return nn.functional.softplus(scores[:, 1 - label] - scores[:, label] + 1).mean()


class ClamSb(Abmil):
    """CLAM with a single attention branch, which all classes share."""

    title = "CLAM-SB"

    def __init__(self, width: int, outputs: int, settings: Mil) -> None:
        super().__init__(width, outputs, settings)
        has_subtypes = settings.target == "class" and outputs > 2
        self.subtyping = has_subtypes if settings.subtyping is None else settings.subtyping
        self.instance_heads = nn.ModuleList(nn.Linear(HIDDEN, 2) for _ in range(outputs))

    def forward(self, bag: Tensor, label: Label = None) -> Output:
        hidden, output = self.pool(bag, label)
        if label is None or output.loss is None:
            return output
        own = self.objective.output_of(label)
        instance_loss = self._instance_loss(hidden, output.attention.detach(), own) if len(bag) > 1 else 0
        return output._replace(loss=BAG_WEIGHT * output.loss + (1 - BAG_WEIGHT) * instance_loss)

    def _instance_loss(self, hidden: Tensor, attention: Tensor, own: int) -> Tensor:
        count = min(SAMPLED_TILES, len(hidden) // 2)
        branch = own if self.attends_by_class else 0
        most = attention.T.topk(count).indices  # (branches, count)
        least = attention[:, branch].topk(count, largest=False).indices
        chosen = torch.cat([most, least[None]])
        tiles = hidden.index_select(0, chosen.flatten()).view(-1, count, HIDDEN)
        head = self.instance_heads[own]
        loss = (smooth_hinge(head(tiles[branch]), 1) + smooth_hinge(head(tiles[-1]), 0)) / 2
        if not self.subtyping:
            return loss
        for other, head in enumerate(self.instance_heads):
            if other != own:
                loss = loss + smooth_hinge(head(tiles[other if self.attends_by_class else 0]), 0)
        return loss / len(self.instance_heads)


class ClamMb(ClamSb):
    """CLAM with an attention branch for each class."""

    title = "CLAM-MB"
    attends_by_class = True
