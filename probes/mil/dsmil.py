"""DSMIL (Li et al. 2021): for each class, attend to the tiles that resemble its highest-scoring one."""

import torch
from torch import Generator, Tensor, nn

from slidewise.kernels.products import Dense
from slidewise.probes.mil.layers import tanh
from slidewise.probes.mil.network import Network, Output, softmax_over_tiles
from slidewise.probes.mil.objectives import Classes, Label
from slidewise.probes.mil.settings import Mil

QUERY = 128


class Dsmil(Network):
    """A tile classifier finds each class's critical tile, and a bag classifier pools the tiles that resemble it."""

    title = "DSMIL"
    learning_rate = 1e-4
    attends_by_class = True

    def __init__(self, width: int, outputs: int, settings: Mil) -> None:
        super().__init__(width, outputs, settings)
        self.classify_tile = nn.Linear(width, outputs)
        self.query = nn.Sequential(Dense(width, QUERY), nn.ReLU(), Dense(QUERY, QUERY))
        self.classify = nn.Linear(outputs * width, outputs)

    def forward(self, bag: Tensor, label: Label = None) -> Output:
        scores, queries = self.each_tile(self._score, bag)
        highest, critical = scores.max(0)
        attention = softmax_over_tiles(queries @ queries[critical].T / QUERY**0.5)
        # Attention sums to 1, so standardising the pooled tiles equals pooling the standardised ones.
        pooled = self.standardised(attention.T @ bag)
        bag_scores = self.classify(pooled.flatten())
        # The classes' probabilities are their sigmoids, as shares of their sum.
        logits = nn.functional.logsigmoid(bag_scores) if isinstance(self.objective, Classes) else bag_scores
        if label is None:
            return Output(logits, attention)
        return Output(logits, attention, self.loss_of_each_output(torch.stack([bag_scores, highest]), label))

    def _score(self, rows: Tensor, _: Generator | None) -> tuple[Tensor, Tensor]:
        return self.classify_tile(rows), tanh(self.query(rows))
