"""ABMIL: a weighted mean of the tiles, by gated attention (Ilse et al. 2018), in CLAM's sizes."""

from torch import Generator, Tensor, nn

from slidewise.kernels.products import Dense
from slidewise.probes.mil.layers import dropout, tanh
from slidewise.probes.mil.network import HIDDEN, Network, Output, softmax_over_tiles
from slidewise.probes.mil.objectives import Label
from slidewise.probes.mil.settings import Mil

GATE = 256


class Abmil(Network):
    """Gated attention pooling, followed by a linear classifier."""

    title = "ABMIL"

    def __init__(self, width: int, outputs: int, settings: Mil) -> None:
        super().__init__(width, outputs, settings)
        self.embed = Dense(width, HIDDEN)
        self.gates = Dense(HIDDEN, 2 * GATE)  # V above U, as one product
        self.attend = nn.Linear(GATE, outputs if self.attends_by_class else 1, bias=False)
        self.classify = nn.Linear(HIDDEN, outputs)

    def forward(self, bag: Tensor, label: Label = None) -> Output:
        _, output = self.pool(bag, label)
        return output

    def pool(self, bag: Tensor, label: Label) -> tuple[Tensor, Output]:
        """The tiles' (N, HIDDEN) embeddings, and the bag's output."""
        hidden, scores = self.each_tile(self._score, bag)
        attention = softmax_over_tiles(scores)
        # One pooled vector serves every class's classifier, or each class has its own.
        pooled = attention.T @ hidden
        logits = (pooled * self.classify.weight).sum(1) + self.classify.bias
        return hidden, self.output(logits, attention, label)

    def _score(self, rows: Tensor, noise: Generator | None) -> tuple[Tensor, Tensor]:
        hidden = dropout(self.embed(rows).relu_(), noise)
        value, gate = self.gates(hidden).chunk(2, 1)
        gated = dropout(tanh(value), noise) * dropout(gate.sigmoid(), noise)
        return hidden, self.attend(gated)
