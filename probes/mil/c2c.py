"""Cluster-to-Conquer (Sharma et al. 2021): train on a few tiles from each cluster of a bag, and predict from all."""

import torch
from torch import Generator, Tensor, nn

from slidewise.kernels.products import Dense
from slidewise.probes.mil.layers import tanh
from slidewise.probes.mil.network import Network, Output, softmax_over_tiles
from slidewise.probes.mil.objectives import Label
from slidewise.probes.mil.settings import Mil

EMBEDDING = 64
CLUSTERS = 8
CLUSTER_TILES = 8
KMEANS_STEPS = 10
FEWEST_FOR_KL = 5  # tiles of a cluster
TILE_WEIGHT = 0.01
KL_WEIGHT = 0.01


def kmeans(rows: Tensor, count: int, noise: Generator) -> Tensor:
    """(count, N) bool: the members of each cluster, by Lloyd's steps from centres drawn among the rows."""
    centres = rows[torch.randperm(len(rows), generator=noise, device=rows.device)[:count]]
    numbers = torch.arange(count, device=rows.device)[:, None]
    for _ in range(KMEANS_STEPS):
        members = (rows @ centres.T - centres.square().sum(1) / 2).argmax(1) == numbers
        sizes = members.sum(1, keepdim=True)
        centres = torch.where(sizes > 0, members.float() @ rows / sizes, centres)
    return members


def uneven_attention(scores: Tensor, present: Tensor) -> Tensor:
    """The sum over clusters of KL(uniform, attention within the cluster). Both are (clusters, tiles)."""
    sizes = present.sum(1).clamp(min=1)
    log_attention = scores.masked_fill(~present, -1e9).log_softmax(1)
    divergences = -(log_attention * present).sum(1) / sizes - sizes.log()
    return (divergences * (sizes >= FEWEST_FOR_KL)).sum()


class C2c(Network):
    """Attention pooling, with small losses on each tile's own answer and on uneven attention within a cluster."""

    title = "C2C"
    learning_rate = 1e-4

    def __init__(self, width: int, outputs: int, settings: Mil) -> None:
        super().__init__(width, outputs, settings)
        self.embed = nn.Sequential(Dense(width, 256), nn.ReLU(), Dense(256, EMBEDDING), nn.ReLU())
        self.gate = nn.Linear(EMBEDDING, EMBEDDING // 2)
        self.attend = nn.Linear(EMBEDDING // 2, 1)
        self.classify = nn.Linear(EMBEDDING, outputs)
        self.classify_tile = nn.Linear(EMBEDDING, outputs)

    def forward(self, bag: Tensor, label: Label = None) -> Output:
        with torch.no_grad():
            hidden, scores = self.each_tile(self._score, bag)
        attention = softmax_over_tiles(scores)
        if label is None:
            return Output(self.classify(attention[:, 0] @ hidden), attention)

        chosen, present = self.sample(hidden)
        hidden, scores = self.each_tile(self._score, bag[chosen.flatten()])
        weights = scores[:, 0].masked_fill(~present.flatten(), -torch.inf).softmax(0)
        logits = self.classify(weights @ hidden)
        tile_losses = self.objective.loss(self.classify_tile(hidden), label)
        loss = self.objective.loss(logits, label)
        loss = loss + TILE_WEIGHT * (tile_losses * present.flatten()).sum() / present.sum()
        loss = loss + KL_WEIGHT * uneven_attention(scores.view_as(present), present)
        return Output(logits, attention, loss)

    def sample(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """(clusters, tiles) rows drawn from each cluster, and which of those places a small cluster fills.

        The shape does not depend on the clusters' sizes, so a GPU is never waited for.
        """
        noise = Generator(hidden.device).manual_seed(self.seeds.getrandbits(32))
        members = kmeans(nn.functional.normalize(hidden), min(CLUSTERS, len(hidden)), noise)
        lots = 1 + torch.rand(len(hidden), generator=noise, device=hidden.device)
        drawn = (lots * members).topk(min(CLUSTER_TILES, len(hidden)))
        return drawn.indices, drawn.values > 0

    def _score(self, rows: Tensor, _: Generator | None) -> tuple[Tensor, Tensor]:
        hidden = self.embed(rows)
        return hidden, self.attend(tanh(self.gate(hidden)))
