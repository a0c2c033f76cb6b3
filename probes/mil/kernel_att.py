"""Kernel self-attention (Rymarczyk et al. 2021): tiles attend to each other by a Gaussian kernel, then are pooled."""

import torch
from torch import Generator, Tensor, nn

from slidewise.kernels.products import Dense
from slidewise.probes.mil.layers import tanh
from slidewise.probes.mil.network import HIDDEN, Network, Output, softmax_over_tiles
from slidewise.probes.mil.objectives import Label
from slidewise.probes.mil.settings import Mil

KEY = HIDDEN // 8
GATE = 128
MAX_KEYS = 1024  # in a larger bag the tiles attend to this many, evenly spread, so that time grows only as the bag does


class KernelAtt(Network):
    """One residual layer of self-attention, whose weight starts at zero, before attention pooling."""

    title = "Kernel-ATT"
    training_bytes = 16_384

    def __init__(self, width: int, outputs: int, settings: Mil) -> None:
        super().__init__(width, outputs, settings)
        self.embed = Dense(width, HIDDEN)
        self.query = Dense(HIDDEN, KEY)
        self.key = Dense(HIDDEN, KEY)
        self.value = Dense(HIDDEN, HIDDEN)
        self.sharpness = nn.Parameter(torch.ones(()))
        self.mix = nn.Parameter(torch.zeros(()))
        self.gate = Dense(HIDDEN, GATE)
        self.attend = nn.Linear(GATE, 1)
        nn.init.zeros_(self.attend.weight)  # random attention may turn from the tiles that matter, and never come back
        self.classify = nn.Linear(HIDDEN, outputs)

    def forward(self, bag: Tensor, label: Label = None) -> Output:
        count = min(len(bag), MAX_KEYS)
        spread = torch.arange(count, device=bag.device) * len(bag) // count
        keys, values = self.each_tile(self._key_and_value, bag[spread])

        def score(rows: Tensor, _: Generator | None) -> tuple[Tensor, Tensor]:
            hidden = self.embed(rows).relu_()
            queries = self.query(hidden)
            distances = queries.square().sum(1, keepdim=True) - 2 * queries @ keys.T + keys.square().sum(1)
            kernel = (-self.sharpness.relu() * distances.relu()).exp()
            hidden = hidden + self.mix * (kernel.softmax(1) @ values)
            return hidden, self.attend(tanh(self.gate(hidden)))

        hidden, scores = self.each_tile(score, bag)
        attention = softmax_over_tiles(scores)
        return self.output(self.classify(attention[:, 0] @ hidden), attention, label)

    def _key_and_value(self, rows: Tensor, _: Generator | None) -> tuple[Tensor, Tensor]:
        hidden = self.embed(rows).relu_()
        return self.key(hidden), self.value(hidden)
