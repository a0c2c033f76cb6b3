"""The baseline: ABMIL with every tile weighed alike."""

from torch import Generator, Tensor, nn

from slidewise.kernels.products import Dense
from slidewise.probes.mil.layers import dropout
from slidewise.probes.mil.network import HIDDEN, Network, Output
from slidewise.probes.mil.objectives import Label
from slidewise.probes.mil.settings import Mil


class MeanPooling(Network):
    """The mean of the tiles' embeddings, followed by a linear classifier."""

    title = "Mean pooling"
    attends = False

    def __init__(self, width: int, outputs: int, settings: Mil) -> None:
        super().__init__(width, outputs, settings)
        self.embed = Dense(width, HIDDEN)
        self.classify = nn.Linear(HIDDEN, outputs)

    def forward(self, bag: Tensor, label: Label = None) -> Output:
        (hidden,) = self.each_tile(self._embed, bag)
        logits = self.classify(hidden.mean(0))
        attention = hidden.new_full((len(bag), 1), 1 / len(bag))
        return self.output(logits, attention, label)

    def _embed(self, rows: Tensor, noise: Generator | None) -> tuple[Tensor]:
        return (dropout(self.embed(rows).relu_(), noise),)
