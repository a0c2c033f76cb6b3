"""MIL-RNN (Campanella et al. 2019): a recurrent network reads the ten tiles that a tile classifier ranks highest."""

import torch
from torch import Generator, Tensor, nn

from slidewise.probes.mil.network import Network, Output, softmax_over_tiles
from slidewise.probes.mil.objectives import Label
from slidewise.probes.mil.settings import Mil

TOP_TILES = 10
STATE = 128


class MilRnn(Network):
    """Each output ranks the tiles for itself, so no class has to be named as the positive one."""

    title = "MIL-RNN"
    attends_by_class = True

    def __init__(self, width: int, outputs: int, settings: Mil) -> None:
        super().__init__(width, outputs, settings)
        self.classify_tile = nn.Linear(width, outputs)
        nn.init.normal_(self.classify_tile.weight, std=1e-4)  # so that the data decide the ranks after a few steps
        self.rnn = nn.RNN(width, STATE, nonlinearity="relu")
        self.classify = nn.Linear(STATE, outputs)

    def forward(self, bag: Tensor, label: Label = None) -> Output:
        with torch.no_grad():  # only the chosen tiles get a gradient
            (scores,) = self.each_tile(self._score, bag)
        ranked = scores.topk(min(TOP_TILES, len(bag)), dim=0).indices
        tiles = self.standardised(bag[ranked])  # (steps, outputs, width)
        _, state = self.rnn(tiles.flip(0))  # the highest comes last, where it is best remembered
        logits = (state[0] * self.classify.weight).sum(1) + self.classify.bias
        attention = softmax_over_tiles(scores)
        if label is None:
            return Output(logits, attention)
        highest = (tiles[0] * self.classify_tile.weight).sum(1) + self.classify_tile.bias
        return Output(logits, attention, self.objective.loss(logits, label) + self.loss_of_each_output(highest, label))

    def _score(self, rows: Tensor, _: Generator | None) -> tuple[Tensor]:
        with torch.autocast(rows.device.type, enabled=False):  # bfloat16 would tie the ranks
            return (self.classify_tile(rows),)
