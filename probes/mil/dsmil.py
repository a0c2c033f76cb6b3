"""DSMIL (Li et al. 2021): for each class, attend to the tiles that resemble its highest-scoring one."""

import torch
from torch import Generator, Tensor, nn

from slidewise.kernels.products import Dense
from slidewise.probes.mil.layers import tanh
from slidewise.probes.mil.network import Network, Output, over_tiles
from slidewise.probes.mil.settings import Mil

QUERY = 128


class Dsmil(Network):
    title = "DSMIL"
    learning_rate = 1e-4
    attends_by_class = True

    def __init__(self, width: int, classes: int, settings: Mil) -> None:
        super().__init__(width, classes, settings)
        self.classify_tile = nn.Linear(width, classes)
        self.query = nn.Sequential(Dense(width, QUERY), nn.ReLU(), Dense(QUERY, QUERY))
        self.classify = nn.Linear(classes * width, classes)

    def forward(self, bag: Tensor, label: int | None = None) -> Output:
        scores, queries = self.each_tile(self._score, bag)
        highest, top = scores.max(0)
        attention = over_tiles(queries @ queries[top].T / QUERY**0.5)
        # Attention sums to 1, so standardising the pooled tiles equals pooling the standardised ones.
        of_bag = self.classify(self.standardised(attention.T @ bag).flatten())
        logits = nn.functional.logsigmoid(of_bag)  # the classes' sigmoids, as shares of their sum
        if label is None:
            return Output(logits, attention)
        both = torch.stack([of_bag, highest])
        truth = (torch.arange(len(of_bag), device=bag.device) == label).float().expand_as(both)
        return Output(logits, attention, nn.functional.binary_cross_entropy_with_logits(both, truth))

    def _score(self, rows: Tensor, _: Generator | None) -> tuple[Tensor, Tensor]:
        return self.classify_tile(rows), tanh(self.query(rows))
