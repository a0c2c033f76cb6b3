"""The baseline: ABMIL with every tile weighed alike."""

from torch import Tensor, nn

from slidewise.kernels.products import Dense
from slidewise.probes.mil.layers import dropout
from slidewise.probes.mil.network import HIDDEN, Network, Output, cross_entropy
from slidewise.probes.mil.settings import Mil


class MeanPooling(Network):
    title = "Mean pooling"
    attends = False

    def __init__(self, width: int, classes: int, settings: Mil) -> None:
        super().__init__(width, classes, settings)
        self.embed, self.classify = Dense(width, HIDDEN), nn.Linear(HIDDEN, classes)

    def forward(self, bag: Tensor, label: int | None = None) -> Output:
        (hidden,) = self.each_tile(lambda rows, noise: (dropout(self.embed(rows).relu_(), noise),), bag)
        logits = self.classify(hidden.mean(0))
        return Output(logits, hidden.new_full((len(bag), 1), 1 / len(bag)), cross_entropy(logits, label))
